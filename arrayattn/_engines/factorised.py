"""The factorised engine: left·(rightᵀ·v), whole or as a causal scan over blocks.

Inside, arrays are (B, Hk, G, N, D): the G query heads of a group broadcast against their one key
head. A summary's peak and total are (B, Hk, 1, 1, D), and its values (B, Hk, 1, D, Dv).
"""

import math
from typing import Any

from arrayattn._engines import factors
from arrayattn._engines.arrays import (
    LONGEST_INNER_AXIS,
    group_heads,
    hide,
    lowest,
    sum_to,
    ungroup_heads,
    widen,
)
from arrayattn._engines.causal_block import CausalBlock
from arrayattn._engines.tiles import join, spans
from arrayattn_backends.problems import Array, Factorised, FactorisedGradients, Summary
from arrayattn_backends.protocols import Backend

_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024  # tokens in a block of the causal form
_CPU_STRIP = 2**18  # elements in a strip of the whole form, so that its passes stay in cache


class _Operands:
    """A problem's arrays, grouped and in the working dtype."""

    def __init__(self, backend: Backend, problem: Factorised) -> None:
        self.xp = xp = backend.xp
        self.filter = problem.filter
        (batch, groups, _, width), value_width = problem.k.shape, problem.v.shape[3]
        self.q = group_heads(xp, widen(xp, problem.q), groups)
        self.v = hide(xp, widen(xp, problem.v), problem.key_mask)[:, :, None, ...]
        logits = self.k = widen(xp, problem.k)
        if problem.filter is None:
            self.k = hide(xp, self.k, problem.key_mask)
            logits = factors.log_feature(xp, self.k)
        else:
            self.s = group_heads(xp, widen(xp, problem.filter.s), groups)
            self.theta = xp.reshape(problem.filter.theta, (*self.q.shape[1:3], 1, 1, -1))
        self.logits = hide(xp, logits, problem.key_mask, -math.inf)[:, :, None, ...]

        if problem.past is None:
            like = {"dtype": self.q.dtype, "device": backend.device(self.q)}
            total = xp.zeros((batch, groups, 1, 1, width), **like)
            values = xp.zeros((batch, groups, 1, width, value_width), **like)
            self.past = Summary(total + lowest(xp, total.dtype), total, values)
        else:
            self.past = _grouped(problem.past)

    def left(self, rows: slice, peak: Array, total: Array) -> factors.Left:
        q = self.q[..., rows, :]
        if self.filter is None:
            return factors.linear_left(self.xp, q, peak, total)
        s, recurrence = self.s[..., rows, :], self.filter.recurrence
        return factors.graph_filter_left(self.xp, q, s, self.theta, recurrence, total)

    def gradients(
        self, lefts: list[factors.LeftGradients], d_logits: Array, dv: Array
    ) -> FactorisedGradients:
        xp = self.xp
        dq = join(xp, [x.q for x in lefts], -2)
        if self.filter is None:
            d_logits = d_logits * factors.log_feature_slope(xp, self.k)[:, :, None, ...]
            return FactorisedGradients(*(ungroup_heads(xp, x) for x in (dq, d_logits, dv)))
        ds, d_theta = join(xp, [x.s for x in lefts], -2), xp.stack([x.theta for x in lefts])
        grouped = (dq, d_logits, dv, ds, xp.sum(d_theta, axis=0))
        return FactorisedGradients(*(ungroup_heads(xp, x) for x in grouped))


def _grouped(summary: Summary) -> Summary:
    peak, total, values = summary
    return Summary(peak[:, :, None, None, :], total[:, :, None, None, :], values[:, :, None, ...])


def _ungrouped(summary: Summary) -> Summary:
    peak, total, values = summary
    return Summary(peak[:, :, 0, 0, :], total[:, :, 0, 0, :], values[:, :, 0, ...])


def _absorb(xp: Any, past: Summary, logits: Array, v: Array) -> Summary:
    """The summary of the past and of these keys."""
    peak = xp.maximum(past.peak, xp.max(logits, axis=-2, keepdims=True))
    keys, rescale = xp.exp(logits - peak), xp.exp(past.peak - peak)
    total = past.total * rescale + xp.sum(keys, axis=-2, keepdims=True)
    return Summary(peak, total, past.values * rescale.mT + keys.mT @ v)


def _absorb_backward(xp: Any, logits: Array, v: Array, d_summary: Summary) -> tuple[Array, Array]:
    """The gradients of the logits and values. `d_summary.peak` is the summary's own peak."""
    keys = xp.exp(logits - d_summary.peak)
    return keys * (v @ d_summary.values.mT + d_summary.total), keys @ d_summary.values


def _read_backward(xp: Any, summary: Summary, left: Array, d_total: Array, d_out: Array) -> Summary:
    """The gradient of a summary that rows read as left @ values, beside its peak."""
    d_values = sum_to(xp, left.mT @ d_out, summary.values.shape)
    return Summary(summary.peak, sum_to(xp, d_total, summary.total.shape), d_values)


def _blocks(backend: Backend, problem: Factorised) -> list[slice]:
    """Spans that cover the tokens, each a power of two long."""
    longest = _ACCELERATOR_BLOCK if backend.on_accelerator(problem.q) else _CPU_BLOCK
    start, length, blocks = 0, problem.q.shape[2], []
    while start < length:
        size = min(longest, 1 << ((length - start).bit_length() - 1))
        blocks.append(slice(start, start + size))
        start += size
    return blocks


def _strips(backend: Backend, tokens: Array) -> list[slice]:
    batch, heads, length, width = tokens.shape
    if backend.on_accelerator(tokens):
        return spans(length, LONGEST_INNER_AXIS)
    return spans(length, max(_CPU_STRIP // (batch * heads * width), _CPU_BLOCK))


def _open_block(
    x: _Operands, rows: slice, logits: Array, past: Summary
) -> tuple[CausalBlock, Array, factors.Left]:
    """A block, the factor by which each of its rows scales the past, and its left factor."""
    block = CausalBlock(x.xp, logits, x.v[..., rows, :], past.peak)
    reach = x.xp.exp(past.peak - block.peak)
    return block, reach, x.left(rows, block.peak, block.totals() + reach * past.total)


def forward(backend: Backend, problem: Factorised) -> tuple[Array, Summary]:
    xp, x = backend.xp, _Operands(backend, problem)
    summary = x.past
    outs: list[Array] = []
    if not problem.causal:
        for rows in _strips(backend, problem.k):
            summary = _absorb(xp, summary, x.logits[..., rows, :], x.v[..., rows, :])
        for rows in _strips(backend, problem.q):
            outs.append(x.left(rows, summary.peak, summary.total).value @ summary.values)
        return ungroup_heads(xp, join(xp, outs, -2)), _ungrouped(summary)

    for rows in _blocks(backend, problem):
        (logits,) = backend.after([x.logits[..., rows, :]], outs[-1:])
        block, reach, (left, _) = _open_block(x, rows, logits, summary)
        outs.append(block.mix(left) + (left * reach) @ summary.values)
        summary = _absorb(xp, summary, logits, block.v)
    return ungroup_heads(xp, join(xp, outs, -2)), _ungrouped(summary)


def backward(
    backend: Backend, problem: Factorised, summary: Summary, cotangent: Array
) -> FactorisedGradients:
    xp, x = backend.xp, _Operands(backend, problem)
    d_out = group_heads(xp, widen(xp, cotangent), problem.k.shape[1])
    if problem.causal:
        return _causal_backward(backend, x, _blocks(backend, problem), d_out)
    summary, d_lefts = _grouped(summary), []
    d_total = d_values = 0.0
    for rows in _strips(backend, problem.q):
        left, pull_back = x.left(rows, summary.peak, summary.total)
        d_left = pull_back(d_out[..., rows, :] @ summary.values.mT)
        share = _read_backward(xp, summary, left, d_left.total, d_out[..., rows, :])
        d_total, d_values = d_total + share.total, d_values + share.values
        d_lefts.append(d_left._replace(total=None))
    d_summary = Summary(summary.peak, d_total, d_values)
    strips = [
        _absorb_backward(xp, x.logits[..., rows, :], x.v[..., rows, :], d_summary)
        for rows in _strips(backend, problem.k)
    ]
    return x.gradients(d_lefts, *(join(xp, parts, -2) for parts in zip(*strips, strict=True)))


def _causal_backward(
    backend: Backend, x: _Operands, blocks: list[slice], cotangent: Array
) -> FactorisedGradients:
    xp, pasts = x.xp, [x.past]
    for rows in blocks[:-1]:
        pasts.append(_absorb(xp, pasts[-1], x.logits[..., rows, :], x.v[..., rows, :]))

    d_lefts, d_logits, d_values = [], [], []
    d_later: Summary | None = None  # of the summary that the block hands on
    earlier: list[Array] = []
    for rows, past in zip(reversed(blocks), reversed(pasts), strict=True):
        logits, d_out = backend.after([x.logits[..., rows, :], cotangent[..., rows, :]], earlier)
        block, reach, (left, pull_back) = _open_block(x, rows, logits, past)
        d_left = pull_back(block.left_gradient(d_out) + reach * (d_out @ past.values.mT))
        inside = block.key_gradients(left, d_left.total, d_out)
        d_logit, dv = (xp.sum(part, axis=2, keepdims=True) for part in inside)
        d_past = _read_backward(xp, past, left * reach, d_left.total * reach, d_out)
        if d_later is not None:
            d_logit_later, dv_later = _absorb_backward(xp, logits, block.v, d_later)
            d_logit, dv = d_logit + d_logit_later, dv + dv_later
            rescale = xp.exp(past.peak - d_later.peak)
            d_total = d_past.total + d_later.total * rescale
            d_past = Summary(past.peak, d_total, d_past.values + d_later.values * rescale.mT)
        d_later, earlier = d_past, [d_logit, dv, d_left.q]
        d_lefts.append(d_left._replace(total=None))
        d_logits.append(d_logit)
        d_values.append(dv)
    return x.gradients(d_lefts[::-1], join(xp, d_logits[::-1], -2), join(xp, d_values[::-1], -2))
