"""Keeps NaN and infinity from the rows that cannot see them.

A token that holds one is *spoiled*. A weight of zero would not hide it from a product, so its
numbers are replaced, and the rows that do count it are set to NaN. Going back, a row that is not
finite gives NaN to the keys that it counts, unless its cotangent is zero. The C++, CUDA and Metal
kernels do the same.
"""

import math
from typing import Any

from arrayattn_backends.formulas.graph import DOT, Formula
from arrayattn_backends.formulas.hiding import counting_spoiled
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.protocols import Backend
from arrayattn_backends.tiles import counted, repeat_heads, tokens_from


def may_hide(formula: Formula) -> bool:
    """Whether a logit may be −inf, or a weight zero. Of our own formulas, only a bias does that."""
    return not formula.built_in or any(x.kind != "head" for x in formula.operands)


def hides_pairs(problem: Pairwise) -> bool:
    """Whether some query may not count a key that `key_mask` allows."""
    start, left, right = problem.query_start, problem.left, problem.right
    if problem.mask is not None or problem.segments is not None or may_hide(problem.formula):
        return True
    if not isinstance(start, int):
        return left is not None or right is not None
    cuts_left = left is not None and start + problem.q.shape[2] - 1 > left
    return cuts_left or (right is not None and start + right < problem.k.shape[2] - 1)


def is_at_hand(backend: Backend, x: Array) -> bool:
    """Whether reading x would neither wait for a device nor make a lazy library keep its graph."""
    return not (backend.is_lazy or backend.on_accelerator(x))


def known_finite(backend: Backend, *arrays: Array) -> bool:
    """False unless they are at hand, and where a trace has no values."""
    if not is_at_hand(backend, arrays[0]):
        return False
    xp = backend.xp
    total = backend.host_copy(sum(xp.sum(x) for x in arrays))
    return total is not None and math.isfinite(total)


def finite_part(xp: Any, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0.0)


def stand_in(formula: Formula) -> float:
    """For a query's or a key's spoiled numbers. Zeros would make a weight like q·k look hidden."""
    return 0.0 if formula.softmax else 1.0


def cleared(xp: Any, tokens: Array, fill: float = 0.0) -> tuple[Array, Array]:
    """(B, H, N, D) tokens with `fill` for what is not finite, and which of them were spoiled."""
    finite = xp.isfinite(tokens)
    return xp.where(finite, tokens, fill), ~xp.all(finite, axis=3)


def with_clear_keys(xp: Any, problem: Pairwise) -> tuple[Pairwise, Array]:
    """The problem with `cleared` keys and values, and the (B, H, Nk) unmasked spoiled ones."""
    k, of_k = cleared(xp, problem.k, stand_in(problem.formula))
    v, of_v = cleared(xp, problem.v)
    heads = problem.q.shape[1]
    spoiled = repeat_heads(xp, of_k, heads) | repeat_heads(xp, of_v, heads)
    if problem.key_mask is not None:
        spoiled = spoiled & problem.key_mask[:, None, :]
    return problem._replace(k=k, v=v), spoiled


def with_clear_times(backend: Backend, problem: Pairwise) -> Pairwise:
    """A time that is not finite becomes zero and spoils its token, which is where engines look."""
    xp, times = backend.xp, (problem.query_times, problem.key_times)
    if DOT not in problem.formula.leaves or known_finite(backend, *times):
        return problem
    of_q, of_k = map(xp.isfinite, times)
    return problem._replace(
        q=xp.where(xp.all(of_q, axis=2)[:, None, :, None], problem.q, math.nan),
        k=xp.where(xp.all(of_k, axis=2)[:, None, :, None], problem.k, math.nan),
        query_times=xp.where(of_q, problem.query_times, 0.0),
        key_times=xp.where(of_k, problem.key_times, 0.0),
    )


def with_spoiled_counted(backend: Backend, problem: Pairwise) -> Pairwise:
    """The problem, with a rule that its own test on a spoiled query or key cannot mislead."""
    formula = counting_spoiled(problem.formula)
    if formula is None or known_finite(backend, problem.q, problem.k):
        return problem
    xp = backend.xp
    of_q, of_k = (~xp.all(xp.isfinite(x), axis=3) for x in problem[:2])
    flags = of_q, repeat_heads(xp, of_k, problem.q.shape[1])
    return problem._replace(formula=formula, operands=(*problem.operands, *flags))


def within_sight(backend: Backend, problem: Pairwise, marked: Array) -> Array:
    """(B, H, Nq): which queries have a `marked` key, (B, H, Nk), in their window and document."""
    xp, queries, keys = backend.xp, problem.q.shape[2], marked.shape[2]
    positions = counted(backend, problem.query_start, queries, problem.q)
    most = xp.iinfo(positions.dtype).max // 4  # no two positions are further apart
    first = positions - (most if problem.left is None else min(problem.left, most))
    stop = positions + 1 + (most if problem.right is None else min(problem.right, most))
    if problem.segments is not None:
        edges = (tokens_from(backend, x, problem.query_start, queries, 0) for x in problem.segments)
        opens, closes = (xp.astype(x, positions.dtype) for x in edges)
        first, stop = xp.maximum(first, opens), xp.minimum(stop, closes)
    counts = xp.cumulative_sum(xp.astype(marked, xp.int32), axis=2, dtype=xp.int32)

    def before(places: Array) -> Array:
        places = xp.broadcast_to(places[:, None, :], (*marked.shape[:2], queries))
        found = xp.take_along_axis(counts, xp.clip(places - 1, 0, keys - 1), axis=2)
        return xp.where(places > 0, found, 0)

    return before(stop) > before(first)


def causal_reach(xp: Any, sizes: Array, q: Array) -> Array:
    """(B, H, Nq, 1): the causal rows that see a key whose size, in (B, Hv, Nk), is not finite."""
    counts = xp.cumsum(~xp.isfinite(sizes), 2)[:, :, sizes.shape[2] - q.shape[2] :]
    return repeat_heads(xp, counts > 0, q.shape[1])[..., None]
