"""The factorised engine: left·(rightᵀ·v), over a whole row or within its documents.

Inside, arrays are (B, Hk, G, N, D): the G query heads of a group broadcast against their one key
head. A summary's peak and total are (B, Hk, 1, 1, D), and its values (B, Hk, 1, D, Dv).
"""

import math
from typing import Any

from arrayattn._engines import factors
from arrayattn._engines.arrays import (
    group_heads,
    hide,
    lowest,
    nonzero,
    sum_to,
    ungroup_heads,
    widen,
)
from arrayattn._engines.packed_blocks import PackedBlocks
from arrayattn_backends.problems import Array, Factorised, FactorisedGradients, Segments, Summary
from arrayattn_backends.protocols import Backend
from arrayattn_backends.tiles import LONGEST_INNER_AXIS, join, spans

_SHORTEST_STRIP = 128  # tokens
_CPU_STRIP = 2**18  # elements in a strip, so that its passes stay in cache


class _Operands:
    """A problem's arrays, grouped and in the working dtype."""

    def __init__(self, backend: Backend, problem: Factorised) -> None:
        self.xp = xp = backend.xp
        self.filter = problem.filter
        (batch, groups, _, width), value_width = problem.k.shape, problem.v.shape[3]
        self.q, self.s = group_heads(xp, widen(xp, problem.q), groups), None
        self.v = hide(xp, widen(xp, problem.v), problem.key_mask)[:, :, None, ...]
        logits = self.k = widen(xp, problem.k)
        if problem.filter is None:
            self.k = hide(xp, self.k, problem.key_mask)
            logits = factors.log_feature(xp, self.k)
        else:
            self.s = group_heads(xp, widen(xp, problem.filter.s), groups)
            self.theta = xp.reshape(problem.filter.theta, (*self.q.shape[1:3], 1, 1, -1))
        self.logits = hide(xp, logits, problem.key_mask, -math.inf)[:, :, None, ...]

        like = {"dtype": self.q.dtype, "device": backend.device(self.q)}
        total = xp.zeros((batch, groups, 1, 1, width), **like)
        values = xp.zeros((batch, groups, 1, width, value_width), **like)
        self.empty = Summary(total + lowest(xp, total.dtype), total, values)

    def queries(self, rows: slice) -> tuple[Array, Array | None]:
        return self.q[..., rows, :], None if self.s is None else self.s[..., rows, :]

    def left(self, q: Array, s: Array | None, peak: Array, total: Array) -> factors.Left:
        if self.filter is None:
            return factors.linear_left(self.xp, q, peak, total)
        total = nonzero(self.xp, total)
        return factors.graph_filter_left(self.xp, q, s, self.theta, self.filter.recurrence, total)

    def gradients(
        self, dq: Array, d_logits: Array, dv: Array, *d_filter: Array
    ) -> FactorisedGradients:
        xp = self.xp
        if self.filter is None:
            d_logits = d_logits * factors.log_feature_slope(xp, self.k)[:, :, None, ...]
        return FactorisedGradients(*(ungroup_heads(xp, x) for x in (dq, d_logits, dv, *d_filter)))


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


def _strips(backend: Backend, tokens: Array) -> list[slice]:
    batch, heads, length, width = tokens.shape
    if backend.compiles_loops:  # which would trace each strip, and fuses the passes anyway
        return [slice(0, length)]
    if backend.on_accelerator(tokens):  # a lazy library would hold every strip at once
        return spans(length, max(length, 1) if backend.is_lazy else LONGEST_INNER_AXIS)
    return spans(length, max(_CPU_STRIP // (batch * heads * width), _SHORTEST_STRIP))


def forward(backend: Backend, problem: Factorised) -> tuple[Array, Summary]:
    x = _Operands(backend, problem)
    if problem.segments is not None:
        out, summary = _WithinDocuments(backend, problem.segments, x).forward(), x.empty
    else:
        out, summary = _whole_forward(backend, problem, x)
    return ungroup_heads(backend.xp, out), _ungrouped(summary)


def backward(
    backend: Backend, problem: Factorised, summary: Summary, cotangent: Array
) -> FactorisedGradients:
    xp, x = backend.xp, _Operands(backend, problem)
    d_out = group_heads(xp, widen(xp, cotangent), problem.k.shape[1])
    if problem.segments is not None:
        return _WithinDocuments(backend, problem.segments, x).backward(d_out)
    return _whole_backward(backend, problem, x, _grouped(summary), d_out)


def _whole_forward(backend: Backend, problem: Factorised, x: _Operands) -> tuple[Array, Summary]:
    summary = x.empty
    for rows in _strips(backend, problem.k):
        summary = _absorb(x.xp, summary, x.logits[..., rows, :], x.v[..., rows, :])
    outs = [
        x.left(*x.queries(rows), summary.peak, summary.total).value @ summary.values
        for rows in _strips(backend, problem.q)
    ]
    return join(x.xp, outs, -2), summary


def _whole_backward(
    backend: Backend, problem: Factorised, x: _Operands, summary: Summary, d_out: Array
) -> FactorisedGradients:
    xp, d_lefts = x.xp, []
    d_total = d_values = 0.0
    for rows in _strips(backend, problem.q):
        left, pull_back = x.left(*x.queries(rows), summary.peak, summary.total)
        d_left = pull_back(d_out[..., rows, :] @ summary.values.mT)
        share = _read_backward(xp, summary, left, d_left.total, d_out[..., rows, :])
        d_total, d_values = d_total + share.total, d_values + share.values
        d_lefts.append((d_left.q, *d_left.filter))
    d_summary = Summary(summary.peak, d_total, d_values)
    d_keys = [
        _absorb_backward(xp, x.logits[..., rows, :], x.v[..., rows, :], d_summary)
        for rows in _strips(backend, problem.k)
    ]
    dq, *d_filter = zip(*d_lefts, strict=True)
    if d_filter:
        d_filter = [join(xp, d_filter[0], -2), xp.sum(xp.stack(d_filter[1]), axis=0)]
    d_logits, dv = (join(xp, parts, -2) for parts in zip(*d_keys, strict=True))
    return x.gradients(join(xp, dq, -2), d_logits, dv, *d_filter)


class _WithinDocuments:
    """The whole form of a packed row. Each token holds its own document's peak and total."""

    def __init__(self, backend: Backend, segments: Segments, x: _Operands) -> None:
        xp, self.x = x.xp, x
        self.documents = documents = PackedBlocks(backend, segments.first[:, None, None, :, None])
        peak = xp.maximum(documents.reduce(xp.maximum, x.logits), x.empty.peak)
        self.keys = xp.exp(x.logits - peak)
        self.left, self.pull_back = x.left(x.q, x.s, peak, documents.reduce(xp.add, self.keys))

    def forward(self) -> Array:
        return self.documents.mix(self.left, self.keys, self.x.v)

    def backward(self, d_out: Array) -> FactorisedGradients:
        x, documents = self.x, self.documents
        d_left = self.pull_back(documents.mix(d_out, x.v, self.keys))
        d_keys = documents.mix(x.v, d_out, self.left) + documents.reduce(x.xp.add, d_left.total)
        dv = documents.mix(self.keys, self.left, d_out)
        return x.gradients(d_left.q, self.keys * d_keys, dv, *d_left.filter)
