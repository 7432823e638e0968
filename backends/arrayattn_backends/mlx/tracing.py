"""What MLX's transforms are doing with an array. MLX has no function that tells."""

from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx

from arrayattn_backends.problems import Array

_MARK, _RUNS = mx.array(0), [0]


def _is_refused(evaluate: Callable[[Any], None], arrays: Any) -> bool:
    try:
        evaluate(arrays)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return True
    return False


def _count(x: Array) -> Array:
    _RUNS[0] += 1
    return x


_compiled_count = mx.compile(_count)


def is_followed(arrays: Collection[Array], stream: Any = mx.cpu) -> bool:
    """Whether any transform follows one of these."""
    joined, runs = mx.depends(mx.stop_gradient(_MARK, stream=stream), [*arrays]), _RUNS[0]
    # A compiled function's Python runs again for a followed array, and seldom for another. That is
    # asked first, since the sure sign wakes MLX's thread, which takes longer than a small call.
    _compiled_count(joined)
    return _RUNS[0] != runs and _is_refused(mx.async_eval, joined)


def have_values(arrays: Collection[Array]) -> bool:
    """Compute them, unless `mx.compile` or `mx.vmap` is tracing one. Derivatives allow it."""
    return not _is_refused(mx.eval, [*arrays])


def is_going_backward() -> bool:
    """Only then does MLX follow even an array that is made from no input."""
    return is_followed([])


def tells_of_transforms() -> bool:
    """Whether `is_followed` works on this version of MLX. Gradients rest on it."""
    found: list[bool] = []

    def look(x: Array) -> Array:
        found.append(is_followed([x]))
        return x

    mx.grad(look)(look(mx.array(0.0)))
    return found[-1]
