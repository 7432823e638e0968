"""The link to torch.compile: one opaque operator for a forward, and one for a backward.

Tile loops written in Python would otherwise be unrolled, and recompiled for every length.
"""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Task


def run_in_graph(task: Task, arrays: Sequence[Array]) -> Array:
    text, numbers = task.encode()
    # Autograd does not look inside a list that may hold None, so the gaps travel apart.
    given = [x is not None for x in arrays]
    return _forward(text, numbers, given, [x for x in arrays if x is not None])[0]


def _rebuild(
    text: str, numbers: list[float], given: list[bool], tensors: list[Tensor]
) -> tuple[Task, list[Array]]:
    remaining = iter(tensors)
    task = pkgutil.resolve_name(text.split()[0])(text, numbers, tensors[0])
    return task, [next(remaining) if present else None for present in given]


def _owned(results: Sequence[Array], others: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results have the strides that its fake gave, and alias nothing."""
    taken = {x.untyped_storage().data_ptr() for x in others}
    owned = []
    for x in results:
        if x is not None:
            fresh = x.untyped_storage().data_ptr() not in taken and x.storage_offset() == 0
            owned.append(
                x.contiguous() if fresh else x.clone(memory_format=torch.contiguous_format)
            )
            taken.add(owned[-1].untyped_storage().data_ptr())
    return owned


@torch.library.custom_op("arrayattn::forward", mutates_args=())
def _forward(
    text: str, numbers: list[float], given: list[bool], tensors: list[Tensor]
) -> list[Tensor]:
    task, arrays = _rebuild(text, numbers, given, tensors)
    return _owned(task.forward(arrays), tensors)


@_forward.register_fake
def _(text: str, numbers: list[float], given: list[bool], tensors: list[Tensor]) -> list[Tensor]:
    task, arrays = _rebuild(text, numbers, given, tensors)
    return [x.new_empty(x.shape) for x in task.shapes_only().forward(arrays)]


@torch.library.custom_op("arrayattn::backward", mutates_args=())
def _backward(
    text: str,
    numbers: list[float],
    given: list[bool],
    tensors: list[Tensor],
    results: list[Tensor],
    cotangent: Tensor,
) -> list[Tensor]:
    task, arrays = _rebuild(text, numbers, given, tensors)
    return _owned(task.backward(arrays, results, cotangent), [*tensors, *results, cotangent])


@_backward.register_fake
def _(
    text: str, numbers: list[float], given: list[bool], tensors: list[Tensor], *_: Any
) -> list[Tensor]:
    task, arrays = _rebuild(text, numbers, given, tensors)
    return [x.new_empty(x.shape) for x in arrays[: task.differentiable] if x is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *ctx.call, tensors = inputs
    ctx.tensor_count = len(tensors)
    ctx.save_for_backward(*tensors, *output)


def _pull_back(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), ctx.tensor_count
    gradients = _backward(*ctx.call, saved[:count], saved[count:], cotangents[0])
    # torch takes an empty list of numbers for a list of tensors, and wants a list back.
    return None, None if ctx.call[1] else [], None, [*gradients, *[None] * (count - len(gradients))]


_forward.register_autograd(_pull_back, setup_context=_keep)
