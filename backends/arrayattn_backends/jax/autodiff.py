"""The link to JAX's transforms.

A first derivative is the job's closed-form backward. Anything further differentiates the portable
code afresh, since JAX cannot see into a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from arrayattn_backends.folding import folded
from arrayattn_backends.jax.sharding import is_spread, varying_like
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Differentiable


def _with_twin(compute: Callable[..., Any], trace: Callable[..., Any]) -> Callable[..., Any]:
    """`compute`, with the derivatives of `trace`."""
    function = jax.custom_jvp(compute)
    function.defjvp(lambda primals, tangents: jax.jvp(trace, primals, tangents))
    return function


def _foldable(
    compute: Callable[[Differentiable, Sequence[Array]], Sequence[Array]],
    job: Differentiable,
    names: Sequence[str | None],
    wanted: Sequence[str] | None,
    inputs: Sequence[Array],
) -> tuple[Array, ...]:
    """`compute(job, inputs)`, which `vmap` makes one call of. The rest is as `folded` takes it."""

    def plain(inputs: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(compute(job, inputs))

    # With no trace, custom_vmap would start one, and a callback would be compiled for each call.
    if not any(isinstance(x, jax.core.Tracer) for x in inputs) or is_spread(inputs):
        return plain(inputs)

    def again(job: Differentiable, joined: Sequence[Array]) -> Sequence[Array]:
        return _foldable(compute, job, names, wanted, joined)

    def rule(_: int, batched: Sequence[Any], inputs: Sequence[Array]) -> tuple[Any, Any]:
        mapped = [bool(x) for x in batched[0]]
        found: Sequence[Array] | None = folded(jnp, job, names, inputs, mapped, wanted, again)
        if found is None:
            found = jax.vmap(plain, ([0 if x else None for x in mapped],))(inputs)
        return tuple(found), (True,) * len(found)

    function = custom_vmap(plain)
    function.def_vmap(rule)
    results: tuple[Array, ...] = function(list(inputs))
    return results


def run_differentiable(job: Differentiable, arrays: Arrays) -> Sequence[Array]:
    names, traceable = tuple(arrays), job.traceable()

    def named(inputs: Sequence[Array]) -> Arrays:
        return dict(zip(names, inputs, strict=True))

    def output(*inputs: Array) -> tuple[Array, ...]:
        return _foldable(lambda job, x: job.output(named(x)), job, names, None, inputs)

    def with_kept(inputs: Sequence[Array]) -> tuple[Array, ...]:
        return _foldable(lambda job, x: job.forward(named(x)), job, names, None, inputs)

    def forward(*given: Any) -> tuple[Any, Any]:
        inputs = tuple(x.value for x in given)
        perturbed = [name for name, x in zip(names, given, strict=True) if x.perturbed]
        wanted = [name for name in perturbed if name in job.variables]
        results = _with_twin(with_kept, lambda x: traceable.forward(named(x)))(inputs)
        # A dictionary's keys are static, so they carry what this trace wants to its backward.
        return results[: job.outputs], (inputs, results, dict.fromkeys(wanted, ()))

    def backward(kept: Any, given: Sequence[Array]) -> tuple[Array | None, ...]:
        inputs, results, wanted = kept
        cotangents = [None if isinstance(x, SymbolicZero) else x for x in given]

        def pull_back(job: Differentiable, operands: Sequence[Array]) -> Sequence[Array]:
            arrays, rest = named(operands[: len(names)]), operands[len(names) :]
            return job.backward(arrays, rest[job.outputs :], rest[: job.outputs], list(wanted))

        def compute(inputs: Any, results: Any, cotangents: Any) -> Any:
            rest = [*cotangents, *results]
            labels = [*names, *[None] * len(rest)]
            return _foldable(pull_back, job, labels, list(wanted), [*inputs, *rest])

        def trace(inputs: Any, _: Any, cotangents: Any) -> Any:
            results = traceable.forward(named(inputs))
            return traceable.backward(named(inputs), results, cotangents, list(wanted))

        gradients = varying_like(_with_twin(compute, trace)(inputs, results, cotangents), inputs)
        return tuple(map(dict(zip(wanted, gradients, strict=True)).get, names))

    function = jax.custom_vjp(output)
    function.defvjp(forward, backward, symbolic_zeros=True)
    outputs: Sequence[Array] = function(*arrays.values())
    return outputs
