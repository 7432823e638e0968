"""A `vmap` as one larger call.

The items join the batch axis. That cannot give each item its own value of a parameter, nor its own
gradient of one, so then they join the heads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Axes, Differentiable

Shape = tuple[int, ...]
# The axis of an array that the items join, and each item's size on it. None leaves the array alone.
_Place = tuple[int, int] | None

# What the items share is repeated for each. The copies may have this many entries, or this many
# times those of the mapped arrays.
_MOST_COPIED, _MOST_GROWTH = 2**24, 4


def folded(
    xp: Any,
    job: Differentiable,
    names: Sequence[str | None],
    inputs: Sequence[Array | None],
    mapped: Sequence[bool],
    wanted: Sequence[str] | None,
    run: Callable[[Differentiable, list[Array]], Sequence[Array]],
) -> list[Array] | None:
    """`run(job, inputs)` for every item at once, or None if no single call can do that.

    The mapped inputs have the items on their first axis, and so has each array that comes back.
    An input with no name is a result or a cotangent. `run` gives the gradients that are `wanted`
    or, if that is None, results.
    """
    given = [
        (name, x, m) for name, x, m in zip(names, inputs, mapped, strict=True) if x is not None
    ]
    count = next(x.shape[0] for _, x, is_mapped in given if is_mapped)
    shapes = {name: tuple(x.shape[m:]) for name, x, m in given if name}
    own = {name for name, _, is_mapped in given if is_mapped and name}.union(wanted or ())
    axes = job.axes(shapes)
    if axes is None or count == 0:
        return None
    if own.isdisjoint(axes.parameters):
        axis, places = 0, _in_batch(axes, shapes, own)
    elif own.isdisjoint(axes.headless):
        axis, places, job = 1, _in_heads(axes, shapes, own), job.with_heads(int(count))
    else:
        return None

    def place(name: str | None, x: Array, is_mapped: bool) -> _Place:
        return places[name] if name else (axis, x.shape[axis + is_mapped])

    copied = mapped_size = 0
    for name, x, is_mapped in given:
        mapped_size += is_mapped * math.prod(x.shape)
        if at := place(name, x, is_mapped):
            size = count * math.prod(_resized(tuple(x.shape[is_mapped:]), *at))
            copied += size - math.prod(x.shape)
    if copied > _MOST_COPIED and copied > _MOST_GROWTH * mapped_size:
        return None

    joined = [
        x if x is None else _joined(xp, x, count, is_mapped, place(name, x, is_mapped))
        for name, x, is_mapped in zip(names, inputs, mapped, strict=True)
    ]
    found = run(job, joined)
    if wanted is None:
        return [_parted(xp, x, count, axis) for x in found]
    return [
        _gradients(xp, x, count, places[name], shapes[name])
        for name, x in zip(wanted, found, strict=True)
    ]


def _in_batch(axes: Axes, shapes: dict[str, Shape], own: set[str]) -> dict[str, _Place]:
    batch = next(iter(shapes.values()))[0]

    def stays(name: str) -> bool:
        return name in axes.parameters or (shapes[name][0] != batch and name not in own)

    return {name: None if stays(name) else (0, batch) for name in shapes}


def _in_heads(axes: Axes, shapes: dict[str, Shape], own: set[str]) -> dict[str, _Place]:
    heads = next(iter(shapes.values()))[1]

    def place(name: str, shape: Shape) -> _Place:
        if name in axes.parameters:
            return 0, shape[0]
        if name in axes.broadcast:
            return None if shape[1] == 1 and name not in own else (1, heads)
        return None if name in axes.headless else (1, shape[1])

    return {name: place(name, shape) for name, shape in shapes.items()}


def _resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _swapped(xp: Any, x: Array) -> Array:
    return xp.permute_dims(x, (1, 0, *range(2, x.ndim)))


def _joined(xp: Any, x: Array, count: int, is_mapped: bool, place: _Place) -> Array:
    if place is None:
        return x
    (axis, size), shape = place, tuple(x.shape[is_mapped:])
    if tuple(x.shape) != (full := (count, *_resized(shape, axis, size))):
        x = xp.broadcast_to(x, full)
    return xp.reshape(_swapped(xp, x) if axis else x, _resized(shape, axis, count * size))


def _parted(xp: Any, x: Array, count: int, axis: int) -> Array:
    x = xp.reshape(x, _resized(tuple(x.shape), axis, count, x.shape[axis] // count))
    return _swapped(xp, x) if axis else x


def _gradients(xp: Any, x: Array, count: int, place: _Place, shape: Shape) -> Array:
    """Each item's, of an array of that shape."""
    assert place is not None
    (axis, size), x = place, _parted(xp, x, count, place[0])
    return x if shape[axis] == size else xp.sum(x, axis=1 + axis, keepdims=True)
