"""The JAX adapter."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arrayattn_backends.jax.autodiff import run_differentiable
from arrayattn_backends.jax.host import HostKernel
from arrayattn_backends.jax.sharding import (
    is_in_shard_map,
    placed_like,
    varying_like,
    without_explicit_axes,
)
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Backend, Job, PairwiseKernel
from arrayattn_backends.standard import StandardBackend

_HOST_KERNEL = HostKernel()


class JaxBackend(StandardBackend):
    compiles_loops = True

    @property
    def index_dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.int64)

    def device(self, x: Array) -> Any:
        # Traced arrays have no device, and arrays made without one follow their operands.
        return None

    def on_accelerator(self, x: Array) -> bool:
        return jax.default_backend() != "cpu"

    def widest_float(self, x: Array) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.float64)

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        x = jnp.asarray(host, dtype=dtype)
        # What is not a result for the tokens of `like` stays free to follow its operands.
        is_result = x.shape[:3] == like.shape[:3] and not self.tracks_gradients([x, like])
        return placed_like(x, like) if is_result else x

    def to_numpy(self, x: Array) -> Array:
        return np.asarray(x, dtype=np.float32 if x.dtype == jnp.bfloat16 else None)

    def host_copy(self, x: Array) -> Array | None:
        return None if isinstance(x, jax.core.Tracer) else self.to_numpy(x)

    def scan(
        self, step: Callable[[Any, Any], Any], carry: Any, inputs: Any, reverse: bool = False
    ) -> tuple[Any, Any]:
        if is_in_shard_map():  # the carry must start with the type that a step gives it
            carry = varying_like(carry, step(carry, jax.tree.map(lambda x: x[0], inputs)))
        # Without the checkpoint, JAX's own backward would keep every step's work.
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), carry, inputs, reverse=reverse)

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        precision: AbstractContextManager[Any] = jax.default_matmul_precision("highest")
        return precision

    def after(self, arrays: Sequence[Array], earlier: Sequence[Array]) -> Sequence[Array]:
        # Left to itself, XLA computes every tile before it frees any. On a CPU it drops an
        # optimization_barrier before scheduling, so the order rests on a test that always holds.
        if not self.tracks_gradients(earlier):
            return arrays
        probe = sum(x[(0,) * x.ndim] for x in earlier)
        always = (probe < 1) | ~(probe < 0)
        return [jnp.where(always, x, 0) for x in arrays]

    def tracks_gradients(self, arrays: Collection[Array]) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in arrays)

    def write(self, buffer: Array, start: int, tokens: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(buffer, tokens, start, axis=2)

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        if (platform := jax.default_backend()) != "cpu":
            return f"there is no kernel for JAX's {platform} device"
        return (_HOST_KERNEL,)

    def directly(
        self,
        compute: Callable[[Arrays], Sequence[Array]],
        arrays: Arrays,
        likes: Sequence[Array] = (),
    ) -> Sequence[Array]:
        return without_explicit_axes(compute, arrays, likes)

    def run(self, job: Job, arrays: Arrays) -> Sequence[Array]:
        return without_explicit_axes(partial(self._run, job), arrays)

    def _run(self, job: Job, arrays: Arrays) -> Sequence[Array]:
        # Going back, this sums the gradient of an array that a `shard_map`'s devices share.
        arrays = dict(zip(arrays, varying_like([*arrays.values()], arrays), strict=True))
        if not self.tracks_gradients(arrays.values()):
            return job.output(arrays)
        if job.impl == "portable":
            # A custom_vjp rules out forward mode, so here JAX differentiates the forward itself.
            return job.traceable().output(arrays)
        return run_differentiable(job, arrays)

    def describe(self) -> str:
        return f"{jax.__version__}, {jax.default_backend()}"


BACKEND: Backend = JaxBackend("jax", jnp, jax.Array)
