"""One opaque torch operator for a job's forward, and one for its backward.

Tile loops written in Python would otherwise be unrolled, and recompiled for every length. A job
comes as its `encode` gave it, and names as one text with spaces between them.
"""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Job


def rebuild(
    text: str, floats: list[float], integers: list[int], names: str, tensors: list[Tensor]
) -> tuple[Job, Arrays]:
    job = pkgutil.resolve_name(text.split(maxsplit=1)[0])(text, floats, integers, tensors[0])
    return job, dict(zip(names.split(), tensors, strict=True))


def _owned(results: Sequence[Array], others: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results have the strides that its fake gave, and alias nothing."""
    taken = {x.untyped_storage().data_ptr() for x in others}
    owned = []
    for x in results:
        fresh = x.untyped_storage().data_ptr() not in taken and x.storage_offset() == 0
        owned.append(x.contiguous() if fresh else x.clone(memory_format=torch.contiguous_format))
        taken.add(owned[-1].untyped_storage().data_ptr())
    return owned


@torch.library.custom_op("arrayattn::forward", mutates_args=())
def forward(
    text: str, floats: list[float], integers: list[int], names: str, tensors: list[Tensor]
) -> list[Tensor]:
    job, arrays = rebuild(text, floats, integers, names, tensors)
    return _owned(job.forward(arrays), tensors)


@forward.register_fake
def _(
    text: str, floats: list[float], integers: list[int], names: str, tensors: list[Tensor]
) -> list[Tensor]:
    job, arrays = rebuild(text, floats, integers, names, tensors)
    return [x.new_empty(x.shape) for x in job.shapes_only().forward(arrays)]


@torch.library.custom_op("arrayattn::backward", mutates_args=())
def backward(
    text: str,
    floats: list[float],
    integers: list[int],
    names: str,
    tensors: list[Tensor],
    wanted: str,
    results: list[Tensor],
    cotangents: list[Tensor],
) -> list[Tensor]:
    job, arrays = rebuild(text, floats, integers, names, tensors)
    gradients = job.backward(arrays, results, cotangents, wanted.split())
    return _owned(gradients, [*tensors, *results, *cotangents])


@backward.register_fake
def _(
    text: str,
    floats: list[float],
    integers: list[int],
    names: str,
    tensors: list[Tensor],
    wanted: str,
    *_: Any,
) -> list[Tensor]:
    arrays = dict(zip(names.split(), tensors, strict=True))
    return [arrays[name].new_empty(arrays[name].shape) for name in wanted.split()]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *ctx.call, tensors = inputs
    ctx.needed = [x.requires_grad for x in tensors]
    ctx.save_for_backward(*tensors, *output)


def _pull_back(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    (text, floats, integers, names), saved = ctx.call, list(ctx.saved_tensors)
    tensors, results = saved[: len(ctx.needed)], saved[len(ctx.needed) :]
    wanted = " ".join(x for x, needed in zip(names.split(), ctx.needed, strict=True) if needed)
    outputs = rebuild(text, floats, integers, names, tensors)[0].outputs
    found = iter(
        backward(text, floats, integers, names, tensors, wanted, results, cotangents[:outputs])
    )
    # torch takes an empty list of numbers for a list of tensors, and wants a list back.
    of_numbers: list[Any] = [None if x else [] for x in (floats, integers)]
    return None, *of_numbers, None, [next(found) if x else None for x in ctx.needed]


forward.register_autograd(_pull_back, setup_context=_keep)
