"""A "span" operand's running sums, in the parts that `_rules/differences.py` subtracts."""

import math

from arrayattn._calls.cache import Cache
from arrayattn._engines.arrays import cast, working_dtype
from arrayattn._engines.documents import key_indices, running_sums
from arrayattn._engines.times import two_sum
from arrayattn_backends.problems import Array, Pairwise, Segments
from arrayattn_backends.protocols import Backend
from arrayattn_backends.spoiled import is_at_hand
from arrayattn_backends.tiles import tokens_from

# Below minus this a term counts as −∞. In the sums, it would take the digits of all that follow.
_LARGEST = 2.0**24


def known_ordinary(backend: Backend, terms: Array) -> bool:
    """Whether all are of ordinary size. False unless their values are at hand."""
    if not is_at_hand(backend, terms) or 0 in terms.shape:
        return False
    host = backend.host_copy(terms)
    return host is not None and float(abs(host).max()) <= _LARGEST


def _real(backend: Backend, terms: Array, key_mask: Array | None) -> Array:
    return terms if key_mask is None else backend.xp.where(key_mask[:, None, :], terms, 0.0)


def _exact_sums(backend: Backend, x: Array, segments: Segments | None, count: int) -> list[Array]:
    """Running sums of (B, H, N, 1) terms, then `count` − 1 more of what rounding has left out."""
    xp, sums = backend.xp, [running_sums(backend, x, segments)]
    for _ in range(count - 1 if x.shape[2] else 0):
        begun = key_indices(backend, segments, x.shape[2], x)[:, None, :, None] > 0
        before = xp.concat([sums[-1][:, :, :1, :], sums[-1][:, :, :-1, :]], axis=2)
        step, error = two_sum(sums[-1], xp.where(begun, -before, 0.0))
        x = (x - step) - error
        sums.append(running_sums(backend, x, segments))
    return sums


def sum_parts(
    backend: Backend,
    problem: Pairwise,
    terms: Array,
    ordinary: bool,
    earlier: Array | None = None,
) -> list[Array]:
    """Each (B or 1, H or 1, N, 1): the sums of the terms up to each token of its document.

    They go on from the parts of an `earlier` token. `ordinary` terms need only the first two.
    """
    q, key_mask, segments = problem.q, problem.key_mask, problem.segments
    xp, wide, working = backend.xp, backend.widest_float(q), working_dtype(backend.xp, q.dtype)
    x, counts = cast(xp, _real(backend, terms, key_mask), wide)[..., None], []
    if not ordinary:
        is_nan = ~(x < math.inf)
        stops = is_nan | (x < -_LARGEST)
        marks = xp.astype(xp.concat([stops, is_nan], axis=3), working)
        x, counts = xp.where(stops, 0.0, x), [running_sums(backend, marks, segments)]
    passes = 3 if wide == xp.float32 else 1 if ordinary and working != wide else 2
    high, *others = _exact_sums(backend, x, segments, passes)
    if earlier is not None:
        others += [cast(xp, earlier[..., n : n + 1], wide) for n in (0, 1)]
        counts = [counts[0] + earlier[..., 2:]]
    low = 0.0
    for part in others:
        high, error = two_sum(high, part)
        low = low + error
    rounded = cast(xp, high + low if others else high, working)
    rest = high - cast(xp, rounded, wide)
    rest = cast(xp, rest + low if others else rest, working)
    return [rounded, rest, *(x[..., n : n + 1] for x in counts for n in (0, 1))]


def continued_parts(
    backend: Backend, problem: Pairwise, terms: Array, cache: Cache, name: str
) -> list[Array]:
    """`sum_parts` of a decoding step's new tokens. The cache keeps them, for the next step."""
    run, q, left = f"sum of {name}", problem.q, problem.left
    earlier = cache.runs[run].view()[:, :, -1:, :] if cache.held(run) else None
    terms = backend.xp.broadcast_to(terms, (*q.shape[:2], terms.shape[2]))
    parts = sum_parts(backend, problem, terms, False, earlier)
    cache.extend(backend, run, backend.xp.concat(parts, axis=3), None if left is None else left + 1)
    return parts


def at_positions(backend: Backend, x: Array, start: int | Array, count: int) -> Array:
    """`tokens_from` for (B, H, N, parts), with zeros for the tokens that it lacks."""
    xp, order = backend.xp, (0, 2, 1, 3)
    return xp.permute_dims(
        tokens_from(backend, xp.permute_dims(x, order), start, count, 0.0), order
    )


def terms_gradient(
    backend: Backend, problem: Pairwise, terms: Array, d_queries: Array | None, d_keys: Array | None
) -> Array:
    """From the (B, H, N) gradients of the running sums at the queries and at the keys."""
    xp, wide = backend.xp, backend.widest_float(problem.q)
    sides = [cast(xp, d, wide)[..., None] for d in (d_queries, d_keys) if d is not None]
    if d_queries is not None:
        sides[0] = at_positions(backend, sides[0], -problem.query_start, terms.shape[2])
    # The two sides nearly cancel, so they meet before they are summed.
    d_sums = sum(sides[1:], sides[0])
    total = running_sums(backend, d_sums, problem.segments, reverse=True)[..., 0]
    return _real(backend, xp.where(terms < -_LARGEST, 0.0, total), problem.key_mask)
