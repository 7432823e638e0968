"""The CPU kernel for JAX arrays, through a callback where they are traced.

JAX must know a callback's shapes beforehand, so each gradient is summed to its array's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from arrayattn_backends.cpu import CpuKernel
from arrayattn_backends.jax.sharding import is_spread, varying_like
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Factorised,
    FactorisedGradients,
    Gradients,
    Pairwise,
    Recurrent,
    StateCotangents,
    Summary,
    gradient_shapes,
)
from arrayattn_backends.protocols import UsualTraits
from arrayattn_backends.skipping.live import LiveTiles

_CPU_KERNEL = CpuKernel()


def _on_host(x: Array) -> Array:
    host = np.asarray(x)
    return host.astype(np.float32) if host.dtype == jnp.bfloat16 else host


def _widened(problem: Pairwise) -> Pairwise:
    """With the float64 times and int64 integers that JAX may lack."""
    operands = (x.astype(np.int64) if x.dtype.kind == "i" else x for x in problem.operands)
    problem = problem._replace(operands=tuple(operands))
    if not isinstance(problem.query_start, int):
        problem = problem._replace(query_start=problem.query_start.astype(np.int64))
    if problem.key_times is None:
        return problem
    both: tuple[Array, Array] = (problem.key_times, problem.query_times)
    keys, queries = (np.sum(x, axis=-1, dtype=np.float64, keepdims=True) for x in both)
    return problem._replace(key_times=keys, query_times=queries)


def _summed(x: Array, like: Any) -> Array:
    """Over extra axes in front, and over the entries of an axis that share one of `like`."""
    if x.shape != like.shape:
        x = x.sum(axis=tuple(range(x.ndim - like.ndim)))
        groups = [
            n for own, size in zip(like.shape, x.shape, strict=True) for n in (own, size // own)
        ]
        x = x.reshape(groups).sum(axis=tuple(range(1, len(groups), 2)))
    return x.astype(like.dtype, copy=False)


def _call(work: Callable[..., Any], shapes: Any, *records: Any) -> Any:
    """`work(*records)` on NumPy views of their arrays. Its results are shaped as `shapes` says."""
    leaves, structure = jax.tree.flatten(records)
    arrays = {place: x for place, x in enumerate(leaves) if isinstance(x, jax.Array)}
    others = [None if place in arrays else x for place, x in enumerate(leaves)]

    def on_host(arrays: dict[int, Array]) -> Any:
        filled = [_on_host(arrays[i]) if i in arrays else x for i, x in enumerate(others)]
        with np.errstate(all="ignore"):
            return jax.tree.map(_summed, work(*jax.tree.unflatten(structure, filled)), shapes)

    def fill(_: Any, buffers: Any, arrays: dict[int, Array]) -> None:
        jax.tree.map(lambda to, x: np.copyto(np.asarray(to), x), buffers, on_host(arrays))

    if any(isinstance(x, jax.core.Tracer) for x in arrays.values()):
        # Not pure_callback: it queues copies of its inputs on the thread pool that it is running
        # on, and so waits for ever if that has one thread.
        found = buffer_callback(fill, shapes, vmap_method="sequential")(arrays)
        return varying_like(found, arrays)
    # A callback would be compiled for each call.
    device = next((x.devices().pop() for x in arrays.values() if x.committed), None)
    return jax.device_put(on_host(arrays), device)


def _shaper(data: Array) -> Callable[..., Any]:
    dtype = jnp.promote_types(data.dtype, jnp.float32)
    return lambda *shape: jax.ShapeDtypeStruct(shape, dtype)


def _gradients(
    work: Callable[..., Gradients], shapes: dict[str, tuple[int, ...]], problem: Any, *rest: Any
) -> Gradients:
    """`_call`, with zeros for those that the kernel leaves out."""

    def every(*records: Any) -> Gradients:
        found = work(*records)
        return {name: found[name] if name in found else np.zeros(x) for name, x in shapes.items()}

    shaped = _shaper(problem.q)
    gradients: Gradients = _call(
        every, {name: shaped(*x) for name, x in shapes.items()}, problem, *rest
    )
    return gradients


class HostKernel(UsualTraits):
    name, engines = _CPU_KERNEL.name, _CPU_KERNEL.engines

    def refusal(self, problem: Pairwise | Recurrent | Factorised) -> str | None:
        if is_spread(problem):
            return "the arrays lie on several devices, and a kernel serves one: use jax.shard_map"
        return _CPU_KERNEL.refusal(problem)

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        shaped, rows = _shaper(problem.q), problem.q.shape[:3]
        shapes = Attended(shaped(*rows, problem.v.shape[3]), shaped(*rows), shaped(*rows))
        found: Attended = _call(
            lambda x: _CPU_KERNEL.pairwise_forward(_widened(x)), shapes, problem
        )
        return found

    def live_tiles(self, problem: Pairwise) -> LiveTiles | None:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(problem)):
            return None
        on_host = jax.tree.map(lambda x: _on_host(x) if isinstance(x, jax.Array) else x, problem)
        return _CPU_KERNEL.live_tiles(_widened(on_host))

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        def work(problem: Pairwise, *rest: Any) -> Gradients:
            return _CPU_KERNEL.pairwise_backward(_widened(problem), *rest)

        shapes = gradient_shapes(problem, cotangents.wanted)
        return _gradients(work, shapes, problem, attended, cotangents)

    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, tuple[Array, ...]]:
        shaped, (batch, _, tokens, width) = _shaper(problem.q), problem.k.shape
        rows, value_width = (batch, problem.state_heads, width), problem.v.shape[3]
        last = (shaped(*rows, value_width), *[shaped(*rows)] * (2 * problem.formula.carries))
        shapes = shaped(batch, problem.heads, tokens, value_width), last * problem.wants_last
        found: tuple[Array, tuple[Array, ...]] = _call(
            _CPU_KERNEL.recurrent_forward, shapes, problem
        )
        return found

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients:
        lanes = problem.q.shape[0], problem.heads
        named = zip(problem.formula.operands, (*problem[:3], *problem.operands), strict=True)
        tails = {own.name: x.shape[1 if own.kind == "head" else 2 :] for own, x in named}
        tails["initial_state"] = problem.k.shape[3], problem.v.shape[3]
        shapes = {name: (*lanes, *x) for name, x in tails.items() if name in cotangents.wanted}
        return _gradients(_CPU_KERNEL.recurrent_backward, shapes, problem, cotangents)

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        shaped, (batch, heads, _, width) = _shaper(problem.q), problem.k.shape
        features, value_width = (batch, heads, width), problem.v.shape[3]
        summary = Summary(shaped(*features), shaped(*features), shaped(*features, value_width))
        shapes = shaped(*problem.q.shape[:3], value_width), summary
        found: tuple[Array, Summary] = _call(_CPU_KERNEL.factorised_forward, shapes, problem)
        return found

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        shaped, arrays = _shaper(problem.q), (*problem[:3], *(problem.filter or ())[:2])
        shapes = FactorisedGradients(*(shaped(*x.shape) for x in arrays))
        work = _CPU_KERNEL.factorised_backward
        found: FactorisedGradients = _call(work, shapes, problem, summary, cotangent)
        return found
