"""The link to JAX's transforms.

A first derivative is the task's closed-form backward. Anything further differentiates the portable
code afresh, since JAX cannot see into a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from arrayattn_backends.jax.sharding import varying_like
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Task


def _with_twin(compute: Callable[..., Any], trace: Callable[..., Any]) -> Callable[..., Any]:
    """`compute`, with the derivatives of `trace`."""
    function = jax.custom_jvp(compute)
    function.defjvp(lambda primals, tangents: jax.jvp(trace, primals, tangents))
    return function


def run_differentiable(task: Task, arrays: Arrays) -> Sequence[Array]:
    names, traceable = tuple(arrays), task.traceable()

    def named(inputs: Sequence[Array]) -> Arrays:
        return dict(zip(names, inputs, strict=True))

    def forward(*given: Any) -> tuple[Any, Any]:
        inputs = tuple(x.value for x in given)
        perturbed = [name for name, x in zip(names, given, strict=True) if x.perturbed]
        wanted = [name for name in perturbed if name in task.variables]
        twins = _with_twin(lambda x: task.forward(named(x)), lambda x: traceable.forward(named(x)))
        results = twins(inputs)
        # A dictionary's keys are static, so they carry what this trace wants to its backward.
        return results[: task.outputs], (inputs, results, dict.fromkeys(wanted, ()))

    def backward(kept: Any, given: Sequence[Array]) -> tuple[Array | None, ...]:
        inputs, results, wanted = kept
        cotangents = [None if isinstance(x, SymbolicZero) else x for x in given]

        def compute(inputs: Any, results: Any, cotangents: Any) -> Any:
            return task.backward(named(inputs), results, cotangents, list(wanted))

        def trace(inputs: Any, _: Any, cotangents: Any) -> Any:
            results = traceable.forward(named(inputs))
            return traceable.backward(named(inputs), results, cotangents, list(wanted))

        gradients = varying_like(_with_twin(compute, trace)(inputs, results, cotangents), inputs)
        return tuple(map(dict(zip(wanted, gradients, strict=True)).get, names))

    function = jax.custom_vjp(lambda *inputs: tuple(task.output(named(inputs))))
    function.defvjp(forward, backward, symbolic_zeros=True)
    outputs: Sequence[Array] = function(*arrays.values())
    return outputs
