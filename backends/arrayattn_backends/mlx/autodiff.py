"""The link to MLX's function transforms.

A first derivative is the job's closed-form backward. Anything further differentiates the portable
code afresh: treating the saved softmax statistics as constants would be silently wrong.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx

from arrayattn_backends.folding import folded
from arrayattn_backends.mlx.namespace import xp
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Differentiable

Arrays = Sequence[Array]
Step = Callable[[Arrays], Arrays]
Fold = Callable[[Arrays, Sequence[bool]], Arrays | None]  # from the inputs, and which are mapped


def _tuple(arrays: Any) -> tuple[Array, ...]:
    """MLX unwraps a lone array."""
    return tuple(arrays) if isinstance(arrays, tuple | list) else (arrays,)


def _each_item(step: Step, inputs: Arrays, axes: Sequence[int | None]) -> Arrays:
    placed = list(zip(inputs, axes, strict=True))
    size = next(x.shape[axis] for x, axis in placed if axis is not None)
    if size == 0:  # one item of zeros gives the shapes
        zeros = [x if axis is None else x.sum(axis).astype(x.dtype) for x, axis in placed]
        return tuple(x[None][:0] for x in step(zeros))
    results = [
        step([x if axis is None else mx.take(x, n, axis) for x, axis in placed])
        for n in range(size)
    ]
    return tuple(mx.stack(list(parts)) for parts in zip(*results, strict=True))


def mappable(compute: Step, primals: int) -> Step:
    """`compute`, which `mx.vmap` calls for each item if it maps any of the first `primals` inputs.

    MLX's own rule for &, | and ^ gives wrong numbers where only one side is mapped. The other
    inputs are tangents or cotangents, which reach none of those.
    """

    def vmap(given: Any, in_axes: Any) -> tuple[Arrays, tuple[int, ...]]:
        inputs, axes = _tuple(given), _tuple(in_axes)
        if any(axis is not None for axis in axes[:primals]):
            outputs = _each_item(run, inputs, axes)
        else:
            mapped = mx.vmap(lambda *x: tuple(compute(x)), in_axes=axes)
            outputs = mappable(lambda x: mapped(*x), primals)(inputs)
        return outputs, (0,) * len(outputs)

    def run(inputs: Arrays) -> Arrays:
        return _tuple(custom(*inputs))

    custom: Any = mx.custom_function(lambda *inputs: tuple(compute(inputs)))
    custom.vmap(vmap)
    return run


def _with_derivatives(
    compute: Step,
    trace: Step,
    fold: Fold,
    variables: int,
    pull_back: Callable[..., Arrays] | None = None,
) -> Step:
    """`compute`, with derivatives in its first `variables` inputs taken from its twin `trace`."""

    def derivative(transform: Callable[..., Any], inputs: Arrays, seeds: Arrays) -> Arrays:
        count = len(inputs)

        def of_twin(x: Arrays) -> Arrays:
            def twin(*varied: Array) -> list[Array]:
                return list(trace((*varied, *x[variables:count])))

            return tuple(transform(twin, list(x[:variables]), list(x[count:]))[1])

        return mappable(of_twin, count)((*inputs, *seeds))

    def vjp(primals: Any, cotangents: Any, outputs: Any) -> Arrays:
        inputs = _tuple(primals)
        if pull_back is None:
            gradients = derivative(mx.vjp, inputs, _tuple(cotangents))
        else:
            gradients = pull_back(inputs, _tuple(outputs), _tuple(cotangents))
        return (*gradients, *map(mx.zeros_like, inputs[variables:]))

    def jvp(primals: Any, tangents: Any) -> Arrays:
        inputs = _tuple(primals)
        pairs = zip(inputs[:variables], _tuple(tangents), strict=False)
        filled = [mx.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]
        return derivative(mx.jvp, inputs, filled)

    def vmap(primals: Any, in_axes: Any) -> tuple[Arrays, tuple[int, ...]]:
        inputs, axes = _tuple(primals), _tuple(in_axes)
        placed = zip(inputs, axes, strict=True)
        in_front = [x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in placed]
        outputs = fold(in_front, [axis is not None for axis in axes])
        outputs = _each_item(run, inputs, axes) if outputs is None else outputs
        return tuple(outputs), (0,) * len(outputs)

    def run(inputs: Arrays) -> Arrays:
        return _tuple(custom(*inputs))

    custom: Any = mx.custom_function(lambda *inputs: tuple(compute(inputs)))
    custom.vjp(vjp)
    custom.jvp(jvp)
    custom.vmap(vmap)
    return run


def _forward(job: Differentiable, names: tuple[str, ...], inputs: Arrays) -> Arrays:
    return job.forward(dict(zip(names, inputs, strict=True)))


@lru_cache(maxsize=256)
def differentiable(job: Differentiable, names: tuple[str, ...], on_gpu: bool) -> Step:
    """The job's forward, as a function of the named arrays. Its variables must come first."""

    def forward(inputs: Arrays) -> Arrays:
        return _forward(job, names, inputs)

    def again(job: Differentiable, inputs: Arrays) -> Arrays:
        return differentiable(job, names, on_gpu)(inputs)

    return _with_derivatives(
        # MLX skips a compile inside a transform, so one around the backward would never apply.
        mx.compile(forward) if on_gpu else forward,
        lambda inputs: _forward(job.traceable(), names, inputs),
        lambda inputs, mapped: folded(xp, job, names, inputs, mapped, None, again),
        len(job.variables),
        lambda inputs, results, cotangents: _gradients(job, names, on_gpu)(
            (*cotangents[: job.outputs], *inputs, *map(mx.stop_gradient, results))
        ),
    )


@lru_cache(maxsize=256)
def _gradients(job: Differentiable, names: tuple[str, ...], on_gpu: bool) -> Step:
    """(*cotangents, *arrays, *results) → the gradients of the job's variables."""
    outputs, stop = job.outputs, job.outputs + len(names)

    def backward(job: Differentiable, operands: Arrays, results: Arrays) -> Arrays:
        # MLX does not say which gradients it wants, but never evaluates the others.
        arrays = dict(zip(names, operands[outputs:stop], strict=True))
        return job.backward(arrays, results, operands[:outputs], job.variables)

    def trace(operands: Arrays) -> Arrays:
        traceable = job.traceable()
        return backward(traceable, operands, _forward(traceable, names, operands[outputs:stop]))

    def again(job: Differentiable, operands: Arrays) -> Arrays:
        return _gradients(job, names, on_gpu)(operands)

    def fold(operands: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        labels = [*[None] * outputs, *names, *[None] * (len(operands) - stop)]
        return folded(xp, job, labels, operands, mapped, job.variables, again)

    variables = outputs + len(job.variables)
    return _with_derivatives(lambda x: backward(job, x, x[stop:]), trace, fold, variables)
