"""From the caller's times to an engine's, which count from each document's first real token."""

from arrayattn._engines.arrays import cast, sum_to
from arrayattn._engines.documents import key_indices, running_sums, totals
from arrayattn._engines.times import elapsed, positions, whole_times
from arrayattn_backends.problems import Array, Gradients, Pairwise, Segments
from arrayattn_backends.protocols import Arrays, Backend
from arrayattn_backends.spoiled import finite_part
from arrayattn_backends.tiles import tokens_from


def is_first(backend: Backend, key_mask: Array, segments: Segments | None) -> Array:
    """(B, N, 1): which tokens are their documents' first unmasked ones."""
    xp = backend.xp
    counts = running_sums(backend, xp.astype(key_mask, xp.int32)[:, None, :, None], segments)
    return key_mask[:, :, None] & (counts[:, 0, :, :] == 1)


def first_times(
    backend: Backend, times: Array, key_mask: Array | None, segments: Segments | None = None
) -> Array:
    """The time of the first real token in each token's document, or zero if there is none."""
    xp = backend.xp
    if key_mask is None and segments is None:
        return times[:, :1, :] if times.shape[1] else xp.sum(times, axis=1, keepdims=True)
    if key_mask is None:
        chosen = key_indices(backend, segments, times.shape[1], times)[:, :, None] == 0
    else:
        chosen = is_first(backend, key_mask, segments)
    return totals(backend, xp.where(chosen, times, 0.0)[:, None, ...], segments)[:, 0, ...]


def engine_times(
    backend: Backend,
    arrays: Arrays,
    query_start: int | Array,
    segments: Segments | None = None,
    first_position: int = 0,
    origin: Array | None = None,
) -> tuple[Array, Array]:
    """The keys' and the queries' times, as `elapsed` since the origin.

    Keys without times count from `first_position`. Queries without times take their positions'.
    """
    xp, q, keys = backend.xp, arrays["q"], arrays["k"].shape[2]
    times, key_mask = arrays.get("times"), arrays.get("key_mask")
    if times is not None:
        origin = first_times(backend, times, key_mask, segments) if origin is None else origin
        origin = finite_part(xp, origin)  # or one token's NaN would be every token's
        key_times = elapsed(xp, times, origin, key_mask)
    elif segments is None:
        key_times = positions(backend, first_position, keys, q)
    else:
        key_times = whole_times(backend, key_indices(backend, segments, keys, q), q)
    if "query_times" not in arrays:
        return key_times, tokens_from(backend, key_times, query_start, q.shape[2], 0.0)
    if origin is not None and segments is not None:
        origin = tokens_from(backend, origin, query_start, q.shape[2], 0.0)
    return key_times, elapsed(xp, arrays["query_times"], origin)


def time_gradients(
    backend: Backend, arrays: Arrays, problem: Pairwise, d_keys: Array, d_queries: Array
) -> Gradients:
    """Those of the caller's times, from the (B, N) gradients of the engine's."""
    xp, key_mask, segments = backend.xp, problem.key_mask, problem.segments
    found = {}
    if "query_times" in arrays:
        found["query_times"] = d_queries[:, :, None]
    else:
        d_keys = d_keys + tokens_from(
            backend, d_queries, -problem.query_start, d_keys.shape[1], 0.0
        )
    if "times" in arrays:
        found["times"] = d_keys = d_keys[:, :, None]
        if key_mask is not None:  # a padded query stands at the first real token's time
            real = key_mask[:, :, None]
            lent = totals(backend, xp.where(real, 0.0, d_keys)[:, None, ...], segments)[:, 0, ...]
            borrowed = xp.where(is_first(backend, key_mask, segments), lent, 0.0)
            found["times"] = xp.where(real, d_keys, 0.0) + borrowed
    return {name: by_part(backend, arrays[name], x) for name, x in found.items()}


def by_part(backend: Backend, parts: Array, gradient: Array) -> Array:
    """A (B, N, 1) gradient of times as that of their parts."""
    xp = backend.xp
    summed = sum_to(xp, cast(xp, gradient, parts.dtype), (*parts.shape[:2], 1))
    return xp.broadcast_to(summed, tuple(parts.shape))
