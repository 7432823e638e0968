"""The JAX adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend, Task
from arrayattn_backends.standard import StandardBackend


class JaxBackend(StandardBackend):
    def device(self, x: Array) -> Any:
        # Traced arrays have no device, and arrays made without one follow their operands.
        return None

    def on_accelerator(self, x: Array) -> bool:
        return jax.default_backend() != "cpu"

    def widest_float(self, x: Array) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.float64)

    def to_numpy(self, x: Array) -> Array:
        return np.asarray(x, dtype=np.float32 if x.dtype == jnp.bfloat16 else None)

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

    def tracks_gradients(self, arrays: Sequence[Array]) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in arrays)

    def write(self, buffer: Array, start: int, tokens: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(buffer, tokens, start, axis=2)

    def run(self, task: Task, arrays: Sequence[Array]) -> Array:
        count = task.differentiable
        constants = jax.lax.stop_gradient(tuple(arrays[count:]))
        if task.impl == "portable":
            # A custom_vjp rules out forward mode, so here JAX differentiates the forward itself.
            return task.output((*arrays[:count], *constants))

        def forward(*arrays: Array) -> tuple[Array, Any]:
            results = task.forward(arrays)
            return results[0], (arrays, results)

        def backward(kept: Any, cotangent: Array) -> tuple[Array, ...]:
            return (*task.backward(kept[0], kept[1], cotangent), *[None] * len(constants))

        function = jax.custom_vjp(lambda *arrays: task.output(arrays))
        function.defvjp(forward, backward)
        return function(*arrays[:count], *constants)

    def describe(self) -> str:
        return f"{jax.__version__}, {jax.default_backend()}"


BACKEND: Backend = JaxBackend("jax", jnp, jax.Array)
