"""The MLX adapter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from typing import Any

import mlx.core as mx
import numpy as np

from arrayattn_backends import cpu
from arrayattn_backends.metal import DTYPES, MetalKernel
from arrayattn_backends.mlx.autodiff import differentiable, mappable
from arrayattn_backends.mlx.fast import FastAttention, FastStrips
from arrayattn_backends.mlx.host import HOST, OnHost, from_numpy
from arrayattn_backends.mlx.metal import MlxRuntime
from arrayattn_backends.mlx.namespace import xp
from arrayattn_backends.mlx.tracing import (
    have_values,
    is_followed,
    is_going_backward,
    tells_of_transforms,
)
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Backend, Differentiable, Host, Job, PairwiseKernel
from arrayattn_backends.standard import StandardBackend

_HAS_HOST = tells_of_transforms()


def _gpu_is_default() -> bool:
    return bool(mx.default_device().type == mx.DeviceType.gpu)


class MlxBackend(StandardBackend):
    is_lazy = True

    def __init__(self, chains_tiles: bool = True) -> None:
        super().__init__("mlx", xp, mx.array)
        self.chains_tiles = chains_tiles
        self._one_call, self._strips = FastAttention(), FastStrips(self)
        self._metal = MetalKernel(MlxRuntime(self))

    def kind(self, x: Array) -> str:
        return "float" if x.dtype == mx.float32 else super().kind(x)

    def device(self, x: Array) -> Any:
        return None

    def on_accelerator(self, x: Array) -> bool:
        return x.dtype != mx.float64 and _gpu_is_default()

    def widest_float(self, x: Array) -> Any:
        # Only the CPU has float64, and only float64 data is worth going there for.
        return mx.float64 if x.dtype == mx.float64 else mx.float32

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        return from_numpy(host, dtype)

    def to_numpy(self, x: Array) -> Array:
        return np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x)

    def host_copy(self, x: Array) -> Array | None:
        return self.to_numpy(x) if have_values([x]) else None

    def random_seed(self, like: Array) -> Array | None:
        if is_going_backward():
            raise RuntimeError(
                "mx.checkpoint repeats this call for the backward pass, where dropout would draw "
                "another mask and give its gradients: pass a seed= that is drawn outside the "
                "checkpoint, or keep a layer that has dropout out of it"
            )
        return mx.random.randint(0, 2**16, (2, 2)).astype(mx.uint16).view(mx.int32)[:, 0]

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        # A GPU cannot even narrow float64, as times must be.
        needs_cpu = like.dtype == mx.float64 and _gpu_is_default()
        return mx.stream(mx.cpu) if needs_cpu else nullcontext()

    def after(self, arrays: Sequence[Array], earlier: Sequence[Array]) -> Sequence[Array]:
        # Without this chain, lazy evaluation holds every tile at once.
        if earlier and self.chains_tiles:
            return list(mx.depends(list(arrays), list(earlier)))
        return arrays

    def traceable(self) -> Backend:
        # mx.depends has neither a jvp nor a vmap.
        return MlxBackend(chains_tiles=False)

    def uncompiled(self, function: Callable[..., Array], arrays: Arrays) -> Callable[..., Array]:
        on_gpu = _gpu_is_default() and all(x.dtype != mx.float64 for x in arrays.values())
        if is_followed(arrays.values(), None if on_gpu else mx.cpu):
            raise RuntimeError(
                "decoding changes its state in place, and mx.compile would replay the first step: "
                "call it outside MLX's transforms"
            )
        return function

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        if self.on_accelerator(like) and mx.metal.is_available():
            return self._one_call, self._metal, self._strips
        return self._one_call, self._strips

    def host(self, like: Array) -> Host | None:
        return HOST if _HAS_HOST and not (self.on_accelerator(like) or cpu.absence()) else None

    def directly(
        self,
        compute: Callable[[Arrays], Sequence[Array]],
        arrays: Arrays,
        likes: Sequence[Array] = (),
    ) -> Sequence[Array]:
        step = mappable(lambda x: compute(dict(zip(arrays, x, strict=True))), len(arrays))
        return step(list(arrays.values()))

    def run(self, job: Job, arrays: Arrays) -> Sequence[Array]:
        if job.impl == "portable" or not self.host(next(iter(arrays.values()))):
            return self._linked(job, arrays)
        if not is_followed(arrays.values()):
            return OnHost(job, ()).output(arrays)
        # NumPy would compute every gradient, where MLX leaves out those that nobody reads.
        lead, *others = job.variables
        followed = (lead, *(x for x in others if is_followed([arrays[x]])))
        return self._linked(OnHost(job, followed), arrays)

    def _linked(self, job: Differentiable, arrays: Arrays) -> Sequence[Array]:
        names = (*job.variables, *(name for name in arrays if name not in job.variables))
        inputs = [arrays[name] for name in names]
        # On a CPU, mx.compile calls a C++ compiler for each fused group, which costs seconds.
        forward = differentiable(job, names, on_gpu=self.on_accelerator(inputs[0]))
        return forward(inputs)[: job.outputs]

    def describe(self) -> str:
        return f"{metadata.version('mlx')}, {mx.default_device().type.name}"


BACKEND: Backend = MlxBackend()


def metal_subjects() -> list[tuple[PairwiseKernel, Array]]:
    """The Metal kernel with an array of each of its dtypes, if it runs here."""
    likes = [mx.zeros(1, getattr(mx, dtype)) for dtype in DTYPES]
    return [
        (x, like) for like in likes for x in BACKEND.kernels(like) if isinstance(x, MetalKernel)
    ]
