"""The link to eager autograd and to torch.func.

A first derivative is the job's closed-form backward, on a kernel where one applies. Anything
further differentiates the portable code afresh from the inputs: treating the saved softmax
statistics as constants would be silently wrong.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import array_api_compat.torch
import torch
from torch.autograd import forward_ad

from arrayattn_backends.folding import folded
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Differentiable

Tensors = Sequence[Array]


def has_tangent(arrays: Iterable[Array]) -> bool:
    return any(forward_ad.unpack_dual(x).tangent is not None for x in arrays)


def is_transformed(arrays: Iterable[Array]) -> bool:
    """Whether forward mode or a torch.func transform is following any of these."""
    may_be_dual = getattr(forward_ad, "_current_level", 0) >= 0  # spares most calls the unpacking
    for x in arrays:
        if x is not None and (
            torch.func.debug_unwrap(x) is not x
            or (may_be_dual and forward_ad.unpack_dual(x).tangent is not None)
        ):
            return True
    return False


def run_recorded(job: Differentiable, arrays: Arrays) -> Tensors:
    return _record(_Forward(job, tuple(arrays)), *arrays.values())[: job.outputs]


@dataclass(frozen=True)
class _Forward:
    """arrays → (*outputs, *saved)."""

    job: Differentiable
    names: tuple[str, ...]

    @property
    def variables(self) -> int:
        """How many of the leading inputs may have derivatives."""
        return len(self.names)

    def compute(self, inputs: Tensors) -> Tensors:
        return self.job.forward(dict(zip(self.names, inputs, strict=True)))

    def trace(self, inputs: Tensors) -> Tensors:
        """The outputs that have derivatives, in operations that autograd can follow."""
        return self.job.traceable().output(dict(zip(self.names, inputs, strict=True)))


@dataclass(frozen=True)
class _Backward:
    """(*cotangents, *arrays, *outputs, *saved) → the wanted gradients."""

    job: Differentiable
    names: tuple[str, ...]
    wanted: tuple[str, ...]

    @property
    def variables(self) -> int:
        return self.job.outputs + len(self.names)

    def _split(self, inputs: Tensors) -> tuple[Tensors, Arrays, Tensors]:
        start, stop = self.job.outputs, self.variables
        return inputs[:start], dict(zip(self.names, inputs[start:stop], strict=True)), inputs[stop:]

    def compute(self, inputs: Tensors) -> Tensors:
        cotangents, arrays, results = self._split(inputs)
        return self.job.backward(arrays, results, cotangents, self.wanted)

    def trace(self, inputs: Tensors) -> Tensors:
        job, (cotangents, arrays, _) = self.job.traceable(), self._split(inputs)
        return job.backward(arrays, job.forward(arrays), cotangents, self.wanted)


def _scatter(values: Tensors, slots: Sequence[int], rest: Tensors) -> tuple[Array, ...]:
    """`rest`, with `values` in the given slots."""
    placed = dict(zip(slots, values, strict=True))
    return tuple(placed.get(slot, x) for slot, x in enumerate(rest))


def _traced_pullback(
    step: _Forward | _Backward, inputs: Tensors, slots: Sequence[int]
) -> tuple[Tensors, Callable[..., Tensors]]:
    traced = torch.func.vjp(
        lambda *variables: tuple(step.trace(_scatter(variables, slots, inputs))),
        *(inputs[slot] for slot in slots),
    )
    return traced[0], traced[1]


def _or_zeros(arrays: Tensors, likes: Tensors) -> tuple[Array, ...]:
    pairs = zip(arrays, likes, strict=True)
    return tuple(torch.zeros_like(like) if x is None else x for x, like in pairs)


def _as_one_call(
    step: _Forward | _Backward, inputs: Tensors, in_dims: Sequence[int | None]
) -> Tensors | None:
    before, wanted = (0, None) if isinstance(step, _Forward) else (step.job.outputs, step.wanted)
    pairs = zip(inputs, in_dims, strict=True)
    return folded(
        array_api_compat.torch,
        step.job,
        [*[None] * before, *step.names, *[None] * (len(inputs) - step.variables)],
        [x if axis is None else x.movedim(axis, 0) for x, axis in pairs],
        [axis is not None for axis in in_dims],
        wanted,
        lambda job, joined: _record(replace(step, job=job), *joined),
    )


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(step: _Forward | _Backward, *inputs: Array) -> Tensors:
        # Autograd forbids in-place changes to a view that a Function returns.
        return tuple(x.detach() for x in step.compute(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.step, *arrays = inputs
        ctx.input_count, ctx.output_count = len(arrays), len(output)
        is_forward = isinstance(ctx.step, _Forward)
        ctx.mark_non_differentiable(*(output[ctx.step.job.outputs :] if is_forward else ()))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays, *(output if is_forward else ()))
        ctx.save_for_forward(*arrays)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Tensors:
        step, saved = ctx.step, ctx.saved_tensors
        inputs, nothing = saved[: ctx.input_count], [None] * ctx.input_count
        slots = [slot for slot in range(step.variables) if ctx.needs_input_grad[1 + slot]]
        if not slots or all(x is None for x in cotangents):
            return (None, *nothing)
        if isinstance(step, _Forward):
            backward = _Backward(step.job, step.names, tuple(step.names[slot] for slot in slots))
            operands = (*cotangents[: step.job.outputs], *saved)
            if torch.is_grad_enabled() or is_transformed(operands):
                gradients = _record(backward, *operands)
            else:
                gradients = backward.compute(operands)
        else:
            outputs, pullback = _traced_pullback(step, inputs, slots)
            gradients = pullback(_or_zeros(cotangents, outputs))
        return (None, *_scatter(gradients, slots, nothing))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array) -> Tensors:
        inputs = ctx.saved_tensors
        slots = [slot for slot in range(ctx.step.variables) if tangents[slot] is not None]
        # Forward mode does not nest, but a pullback is linear and its own pullback is the jvp.
        outputs, pullback = _traced_pullback(ctx.step, inputs, slots)
        transposed = torch.func.vjp(pullback, tuple(torch.zeros_like(x) for x in outputs))[1]
        (pushed,) = transposed(tuple(tangents[slot] for slot in slots))
        return (*pushed, *[None] * (ctx.output_count - len(pushed)))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Any) -> tuple[Tensors, Any]:
        def item(index: int) -> list[Any]:
            pairs = zip(inputs, in_dims, strict=True)
            return [x if axis is None else x.select(axis, index) for x, axis in pairs]

        if (together := _as_one_call(inputs[0], inputs[1:], in_dims[1:])) is not None:
            outputs = tuple(together)
        elif info.batch_size:
            items = [_record(*item(index)) for index in range(info.batch_size)]
            outputs = tuple(torch.stack(parts) for parts in zip(*items, strict=True))
        else:  # one item of zeros gives the shapes
            pairs = zip(inputs, in_dims, strict=True)
            zeros = [x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs]
            outputs = tuple(x[None][:0] for x in _record(*zeros))
        return outputs, (0,) * len(outputs)


# `apply` asks for this in every call, and finding it anew would slow a short one by a few percent.
vars(_Recorded.forward)["__signature__"] = inspect.signature(_Recorded.forward)


@cache
def _hidden_apply() -> Callable[..., Tensors]:
    hidden: Callable[..., Tensors] = torch.compiler.disable(_Recorded.apply)
    return hidden


def _record(*inputs: Any) -> Tensors:
    # Where torch.compile gives up on a frame, it still tries those below, kernels' glue included.
    return (_hidden_apply() if "torch._dynamo" in sys.modules else _Recorded.apply)(*inputs)
