"""Torch's flash attention as a kernel, for plain softmax on an NVIDIA GPU when no backward follows.

Its backward adds with atomics, and rebuilds the weights from a rounded log-sum-exp. So it would not
repeat bit for bit, nor bear large logits, and a call that wants gradients stays on our kernels.
"""

import math
from typing import NamedTuple

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from arrayattn_backends.formulas.graph import DOT
from arrayattn_backends.problems import Attended, Pairwise
from arrayattn_backends.protocols import UsualTraits
from arrayattn_backends.spoiled import causal_reach

# Not `scaled_dot_product_attention`: on an H100 that prefers cuDNN, which plans anew for each
# length. Nor `sdpa_kernel` around it, which would change the choice for every thread.
_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
_LONGEST_GRID_SIDE = 2**16 - 1  # its launch has the batch along one side, and the heads along one


def _is_causal(problem: Pairwise) -> bool | None:
    """Torch's `is_causal` for the problem's window, or None if neither value gives it."""
    start, queries, keys = problem.query_start, problem.q.shape[2], problem.k.shape[2]
    if not isinstance(start, int):
        return None
    if problem.left is not None and start + queries - 1 > problem.left:
        return None
    if problem.right is None or start + problem.right >= keys - 1:
        return False
    return True if start + problem.right == 0 and queries == keys else None


class Variant(NamedTuple):
    dtype: torch.dtype
    width: int
    is_causal: bool
    device: torch.device

    def __str__(self) -> str:
        form = "causal" if self.is_causal else "whole"
        return (
            f"torch's flash attention, {form}, {self.dtype}, width {self.width}, on {self.device}"
        )


class FlashAttention(UsualTraits):
    name, engines = "torch.sdpa", (Pairwise,)
    compiled_on_use = True  # by torch's makers, in fact, but it is checked in the same way
    has_backward = False
    error: type[Exception] = RuntimeError

    def variant(self, problem: Pairwise) -> Variant:
        q = problem.q
        return Variant(q.dtype, q.shape[3], bool(_is_causal(problem)), q.device)

    def refusal(self, problem: Pairwise) -> str | None:
        if not _is_plain(problem):
            return "torch's flash kernel has plain softmax only, whole or causal"
        if problem.wide_out or problem.needs_statistics:
            return "torch's flash kernel is used only for an output that needs no gradient"
        q, k, v = problem[:3]
        is_causal, shares_heads = bool(_is_causal(problem)), k.shape[1] != q.shape[1]
        if max(q.shape[:2]) > _LONGEST_GRID_SIDE:
            return f"torch's flash kernel takes up to {_LONGEST_GRID_SIDE} batch items or heads"
        if not can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, is_causal, shares_heads)):
            return "torch's flash kernel does not take this dtype, shape or layout"
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        q, k, v = (x.detach() for x in problem[:3])
        is_causal = bool(_is_causal(problem))
        # Torch overwrites a hidden logit, so only the values need care: see spoiled.py.
        values = v.nan_to_num(0.0, 0.0, 0.0) if is_causal else v
        out = _flash_attention(q, k, values, is_causal=is_causal, scale=problem.scale)[0]
        if is_causal:
            sizes = torch.linalg.vector_norm(v, math.inf, dim=3)
            out.masked_fill_(causal_reach(torch, sizes, q), math.nan)
        unknown = q.new_full((), math.nan, dtype=torch.float32).expand(q.shape[:3])
        return Attended(out, unknown, unknown)


def _is_plain(problem: Pairwise) -> bool:
    formula = problem.formula
    options = (problem.key_mask, problem.mask, problem.segments, problem.dropout, problem.sinks)
    return (
        formula.logit is DOT
        and all(x is None for x in (formula.gain, problem.omega, *options))
        and problem.scale > 0  # it finds each row's peak before it scales
        and problem.k.shape[1] == problem.v.shape[1]
        and _is_causal(problem) is not None
        and all(_is_aligned(x) for x in problem[:3])
    )


def _is_aligned(x: torch.Tensor) -> bool:
    """The flash kernel reads 16 bytes at a time, and torch does not check that it can."""
    steps = [x.storage_offset(), *x.stride()[:3], x.shape[3]]
    return all(step * x.itemsize % 16 == 0 for step in steps)
