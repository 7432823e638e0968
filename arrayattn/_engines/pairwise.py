"""The pairwise engine: a streaming softmax over tiles, under any score rule."""

import math
from typing import Any

from arrayattn._engines.arrays import lowest, nonzero, shared_gradient, shared_matmul, widen
from arrayattn._engines.robust_filter import RobustFilterRule
from arrayattn._engines.rules import DotProductRule, Rule, Scores
from arrayattn._engines.tiles import BlockSum, Tile, Tiling, join
from arrayattn_backends.problems import Array, Attended, DotProduct, Pairwise, PairwiseGradients
from arrayattn_backends.protocols import Backend


def rule_of(backend: Backend, problem: Pairwise) -> Rule:
    if isinstance(problem.rule, DotProduct):
        return DotProductRule(backend, problem, problem.rule)
    return RobustFilterRule(backend, problem, problem.rule)


def masked_scores(xp: Any, rule: Rule, tiling: Tiling, tile: Tile, q: Array) -> Scores:
    """The scores of a tile whose queries are q, with logits of −inf where they may not attend."""
    scores = rule.score(shared_matmul(xp, q, rule.k[:, :, tile.columns, :].mT), tile)
    allowed = tiling.allowed(tile)
    if allowed is None:
        return scores
    return scores._replace(logits=xp.where(allowed, scores.logits, -math.inf))


def forward(backend: Backend, problem: Pairwise) -> Attended:
    xp, rule, tiling = backend.xp, rule_of(backend, problem), Tiling(backend, problem)
    blocks: list[tuple[Array, Array, Array]] = []
    earlier: list[Array] = []
    for rows in tiling.rows:
        q = rule.q[:, :, rows, :]
        total = xp.zeros((*q.shape[:3], 1), dtype=q.dtype, device=backend.device(q))
        peak = total + lowest(xp, q.dtype)
        mixed = xp.broadcast_to(total, (*q.shape[:3], rule.v.shape[3]))
        for columns in tiling.live_columns(rows):
            tile = tiling.tile(rows, columns, earlier)
            logits, gain, _ = masked_scores(xp, rule, tiling, tile, *backend.after([q], earlier))
            new_peak = xp.maximum(peak, xp.max(logits, axis=-1, keepdims=True))
            weights, rescale = xp.exp(logits - new_peak), xp.exp(peak - new_peak)
            total = total * rescale + xp.sum(weights, axis=-1, keepdims=True)
            if gain is not None:
                weights = weights * gain
            mixed = mixed * rescale + shared_matmul(xp, weights, rule.v[:, :, columns, :])
            peak, earlier = new_peak, [mixed, total]
        blocks.append((mixed / nonzero(xp, total), peak[..., 0], total[..., 0]))
    mixed, peak, total = (join(xp, parts, 2) for parts in zip(*blocks, strict=True))
    return Attended(rule.to_output(mixed), peak, total)


def backward(
    backend: Backend, problem: Pairwise, attended: Attended, cotangent: Array
) -> PairwiseGradients:
    xp, rule, tiling = backend.xp, rule_of(backend, problem), Tiling(backend, problem)
    mixed, d_mixed = (rule.from_output(widen(xp, x)) for x in (attended.out, cotangent))
    # Dividing the cotangent by the total spares dividing every tile of weights.
    d_sum = d_mixed / nonzero(xp, attended.total)[..., None]
    baseline = xp.sum(d_sum * mixed, axis=-1, keepdims=True)

    dq = BlockSum(xp, rule.q, tiling.rows)
    dk, dv = BlockSum(xp, rule.k, tiling.columns), BlockSum(xp, rule.v, tiling.columns)
    d_terms = [BlockSum(xp, term, tiling.rows, tiling.columns) for term in rule.terms]
    d_frame = None
    earlier: list[Array] = []
    for rows in tiling.rows:
        for columns in tiling.live_columns(rows):
            tile = tiling.tile(rows, columns, earlier)
            q, d_rows = backend.after([rule.q[:, :, rows, :], d_sum[:, :, rows, :]], earlier)
            k, v = rule.k[:, :, columns, :], rule.v[:, :, columns, :]
            logits, gain, pull_back = masked_scores(xp, rule, tiling, tile, q)
            weights = xp.exp(logits - attended.peak[:, :, rows, None])
            d_weights, d_gain, gained = shared_matmul(xp, d_rows, v.mT), None, weights
            if gain is not None:
                d_weights, d_gain, gained = d_weights * gain, d_weights * weights, weights * gain
            d_dots, shares = pull_back(weights * (d_weights - baseline[:, :, rows, :]), d_gain)
            earlier = [
                dq.add(shared_matmul(xp, d_dots, k), rows),
                dk.add(shared_gradient(xp, d_dots, q, k.shape[1]), columns),
                dv.add(shared_gradient(xp, gained, d_rows, v.shape[1]), columns),
                *(x.add(share, rows, columns) for x, share in zip(d_terms, shares, strict=True)),
            ]
            if (share := rule.frame_gradient(tile, q, d_dots, gained, d_rows)) is not None:
                d_frame = share if d_frame is None else d_frame + share
                earlier.append(d_frame)
    sums = PairwiseGradients(dq.total(), dk.total(), dv.total())
    return rule.gradients(sums, [x.total() for x in d_terms], d_frame)
