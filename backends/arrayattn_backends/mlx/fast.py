"""MLX's own attention as a kernel: the forward alone, in one call or in strips of queries."""

import math
from functools import lru_cache, partial

import mlx.core as mx

from arrayattn_backends.formulas.evaluation import Evaluator
from arrayattn_backends.formulas.graph import DOT, Formula, Node, in_order
from arrayattn_backends.mlx.namespace import xp
from arrayattn_backends.problems import Array, Attended, Pairwise
from arrayattn_backends.protocols import Backend, UsualTraits
from arrayattn_backends.skipping.boxes import Boxes
from arrayattn_backends.spoiled import causal_reach, hides_pairs, with_clear_keys
from arrayattn_backends.tiles import Tiling, join

_MOST_SCORES = 2**22  # on a CPU, where MLX computes them all at once


@lru_cache(maxsize=64)
def _only_adds_to_dot(formula: Formula) -> bool:
    def reads_dot(node: Node) -> bool:
        return DOT in in_order([node])

    node = formula.logit
    while node.op in ("add", "subtract") and not reads_dot(node.args[1]):
        node = node.args[0]
    return node is DOT and formula.gain is None and formula.built_in


def _refusal(problem: Pairwise) -> str | None:
    if not _only_adds_to_dot(problem.formula):
        return "mx.fast has softmax attention only, which serves RPC and Scaled too"
    if problem.dropout is not None or problem.needs_statistics:
        return "mx.fast has no dropout, and does not give the log-sum-exp that sinks need too"
    return None


def _on_gpu() -> bool:
    return bool(mx.default_device().type == mx.DeviceType.gpu)


def _attend(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    if mask is not None and mask.dtype != mx.bool_ and _on_gpu():
        # Metal multiplies a bias by log₂e, so a row of the lowest float would overflow to NaN.
        # This draws in those below half of it, in order, and leaves −inf and all others alone.
        mask = mx.maximum(mask, mask / 4 + 0.375 * mx.finfo(mask.dtype).min)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0, mask=mask)


def _is_plain(problem: Pairwise) -> bool:
    """Whether every query sees all keys, or all up to its own with the last query at the last."""
    start, extra = problem.query_start, problem.k.shape[2] - problem.q.shape[2]
    options = (problem.left, problem.key_mask, problem.mask, problem.segments)
    return (
        problem.formula.logit is DOT
        and all(x is None for x in options)
        and problem.k.shape[1] == problem.v.shape[1]
        and (
            problem.right is None
            or (isinstance(start, int) and start + problem.right == extra >= 0)
        )
    )


def _in_one_call(problem: Pairwise, v: Array) -> Array | None:
    """The output, not yet computed, or None if one call would hold too many scores at once."""
    q, k = problem[:2]
    mask = None if problem.right is None else "causal"
    attend = partial(mx.fast.scaled_dot_product_attention, scale=problem.scale, mask=mask)
    try:
        return attend(q, k, v, force_fused=True)
    except ValueError:  # MLX has no kernel for this device or shape
        if _on_gpu() or math.prod(q.shape[:3]) * k.shape[2] > _MOST_SCORES:
            return None
    # Without one it keeps the scores in the data's dtype, and 16 bits are too few.
    return attend(*(x.astype(mx.float32) for x in (q, k, v)))


class FastAttention(UsualTraits):
    """Plain softmax, in one call."""

    name, engines = "mx.fast", (Pairwise,)
    has_backward = False

    def refusal(self, problem: Pairwise) -> str | None:
        if reason := _refusal(problem):
            return reason
        fits = problem.q.dtype != mx.float64 and _is_plain(problem)
        if not fits or _in_one_call(problem, problem.v) is None:
            return "mx.fast cannot take it in one call"
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        unknown = mx.full(problem.q.shape[:3], math.nan, mx.float32)
        if not hides_pairs(problem):
            return Attended(_in_one_call(problem, problem.v), unknown, unknown)
        # MLX overwrites a hidden logit, so only the values need care.
        out: Array = _in_one_call(problem, mx.nan_to_num(problem.v, 0.0, 0.0, 0.0))
        spoiled = causal_reach(xp, mx.abs(problem.v).max(axis=3), problem.q)
        return Attended(mx.where(spoiled, math.nan, out), unknown, unknown)


def _in_sight(tiling: Tiling) -> list[slice]:
    """For each strip, a run of keys outside which it sees none. It may be empty."""
    problem = tiling.problem
    readable = problem.segments or () if len(tiling.rows) * len(tiling.columns) > 1 else ()

    def read(x: Array) -> Array | None:
        return tiling.backend.host_copy(x) if any(x is own for own in readable) else None

    boxes = Boxes(problem, read, *tiling.tile_shape, by_head=False)
    ends = zip(boxes.first.min(0).tolist(), boxes.stop.max(0).tolist(), strict=True)
    return [slice(first, max(first, stop)) for first, stop in ends]


class FastStrips(FastAttention):
    """Softmax with any masks and biases, in strips so that memory stays linear."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def refusal(self, problem: Pairwise) -> str | None:
        return _refusal(problem)

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        backend, logit = self.backend, problem.formula.logit
        dtype = mx.float64 if problem.q.dtype == mx.float64 else mx.float32
        spoiled = None
        if hides_pairs(problem):
            problem, spoiled = with_clear_keys(xp, problem)
        tiling, evaluator = Tiling(backend, problem), Evaluator(backend, problem, dtype)
        heads = math.lcm(problem.k.shape[1], problem.v.shape[1])

        def prepared(x: Array) -> Array:
            if problem.key_mask is not None:
                x = mx.where(problem.key_mask[:, None, :, None], x, 0)
            x = x.astype(dtype)
            return x if x.shape[1] == heads else mx.repeat(x, heads // x.shape[1], axis=1)

        scaled = problem.q.astype(dtype) * mx.array(problem.scale, dtype)
        k, v = prepared(problem.k), prepared(problem.v)
        strips: list[Array] = []
        for rows, columns in zip(tiling.rows, _in_sight(tiling), strict=True):
            (q,) = backend.after([scaled[:, :, rows, :]], strips[-1:])
            if columns.start == columns.stop:
                strips.append(mx.zeros((*q.shape[:3], v.shape[3]), dtype))
                continue
            tile = tiling.tile(rows, columns, strips[-1:])
            mask = allowed = tiling.allowed(tile)
            if logit is not DOT:
                (addend,) = evaluator.values((logit,), tile, {DOT: mx.array(0, dtype)})
                mask = addend if allowed is None else mx.where(allowed, addend, -math.inf)
                allowed = mask != -math.inf
            if mask is not None:
                mask = mx.broadcast_to(mask, (*mask.shape[:-2], *tile.shape))
            out = _attend(q, k[:, :, columns, :], v[:, :, columns, :], mask)
            if allowed is not None:  # MLX gives a query with no key the mean of the values
                out = mx.where(mx.any(allowed, axis=-1, keepdims=True), out, 0.0)
            if spoiled is not None:
                seen = spoiled[:, :, None, columns]
                seen = seen if allowed is None else seen & allowed
                out = mx.where(mx.any(seen, axis=-1, keepdims=True), math.nan, out)
            strips.append(out)
        unknown = mx.full(problem.q.shape[:3], math.nan, dtype)
        return Attended(join(backend.xp, strips, 2), unknown, unknown)
