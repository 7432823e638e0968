"""The MLX adapter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from typing import Any

import mlx.core as mx
import numpy as np

from arrayattn_backends.mlx.autodiff import differentiable
from arrayattn_backends.mlx.namespace import xp
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend, Task
from arrayattn_backends.standard import StandardBackend


def _gpu_is_default() -> bool:
    return bool(mx.default_device().type == mx.DeviceType.gpu)


def _fast_attention(q: Array, k: Array, v: Array, scale: float, mask: Array | None) -> Array:
    if mask is not None and mask.dtype != mx.bool_ and _gpu_is_default():
        # Metal multiplies a bias by log₂e, so a row of the lowest float would overflow to NaN.
        # This draws in those below half of it, in order, and leaves −inf and all others alone.
        mask = mx.maximum(mask, mask / 4 + 0.375 * mx.finfo(mask.dtype).min)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


class MlxBackend(StandardBackend):
    def __init__(self, chains_tiles: bool = True) -> None:
        super().__init__("mlx", xp, mx.array)
        self.chains_tiles = chains_tiles
        self.builtin_attention = _fast_attention

    def device(self, x: Array) -> Any:
        return None

    def on_accelerator(self, x: Array) -> bool:
        return x.dtype != mx.float64 and _gpu_is_default()

    def widest_float(self, x: Array) -> Any:
        # Only the CPU has float64, and only float64 data is worth going there for.
        return mx.float64 if x.dtype == mx.float64 else mx.float32

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        # Left to itself, MLX narrows float64.
        return mx.array(host, dtype=dtype or (mx.float64 if host.dtype == np.float64 else None))

    def to_numpy(self, x: Array) -> Array:
        return np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x)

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

    def uncompiled(self, function: Callable[..., Array], like: Array) -> Callable[..., Array]:
        try:
            mx.async_eval(like)  # MLX's one sign of a trace, and it does not wait
        except ValueError as error:
            if "transformation" not in str(error):
                raise
            raise RuntimeError(
                "decoding changes its state in place, and mx.compile would replay the first step: "
                "call it outside MLX's transforms"
            ) from None
        return function

    def run(self, task: Task, arrays: Sequence[Array]) -> Array:
        given = tuple(x is not None for x in arrays)
        # On a CPU, mx.compile calls a C++ compiler for each fused group, which costs seconds.
        forward = differentiable(task, given, compiled=self.on_accelerator(arrays[0]))
        return forward([x for x in arrays if x is not None])[0]

    def describe(self) -> str:
        return f"{metadata.version('mlx')}, {mx.default_device().type.name}"


BACKEND: Backend = MlxBackend()
