"""Decoding under a score rule.

The cache holds keys and values turned, so each turns once, and for each query head. The CPU kernel
turns them by position faster than it could read those copies, so for it they stay as they came.
"""

import math
from collections.abc import Callable

from arrayattn._calls.cache import Cache
from arrayattn._calls.call import Call
from arrayattn._engines.arrays import nonzero, widen
from arrayattn._engines.rotation import rotate
from arrayattn._engines.times import phases, positions, whole_times
from arrayattn._mechanisms import dropping
from arrayattn._mechanisms.clock import engine_times, first_times
from arrayattn._rules.recording import KEY_INDEX
from arrayattn_backends.problems import Array, Attended, Pairwise
from arrayattn_backends.protocols import Arrays, Backend
from arrayattn_backends.tiles import counted, repeat_heads

_UNTURNED = "unturned k"


def with_history(
    call: Call,
    arrays: Arrays,
    cache: Cache,
    new_tokens: Callable[[Array | None, Array | None], Pairwise],
    beyond_horizon: Callable[[Call, Pairwise], Array],
    kinds: dropping.Kinds | None,
) -> Attended:
    """Attend from the new tokens to all that the cache holds, once they have joined it.

    `new_tokens` gives their problem among themselves, from their keys' and queries' times. A user's
    rule gives its operands' `kinds`, and the cache then drops the keys that it hides for good.
    """
    backend, xp, (batch, heads, count, _) = call.backend, call.backend.xp, arrays["q"].shape
    key_times = query_times = None
    if timed := "times" in arrays or "query_times" in arrays:
        origin = _origin(backend, cache, arrays) if "times" in arrays else None
        key_times, query_times = engine_times(backend, arrays, 0, None, cache.length, origin)
    new = new_tokens(key_times, query_times)
    key_times, query_times = new.key_times, new.query_times
    if cache.horizon is not None and new.left is not None:
        raise ValueError("give a window or a horizon, not both")
    keep = new.left if cache.horizon is None else cache.horizon

    q, k, v = new.q, new.k, new.v
    stays_unturned = new.omega is not None and _stays_unturned(call, arrays, cache)
    turns = new.omega is not None and not stays_unturned
    if turns:
        q, k, v = widen(xp, q), widen(xp, k), widen(xp, v)
        at = key_times if timed else positions(backend, cache.length, count, new.q)
        key_cos, key_sin = cos, sin = phases(backend, at, new.omega, q.dtype)
        if "query_times" in arrays:
            cos, sin = phases(backend, query_times, new.omega, q.dtype)
        q, k = rotate(xp, q, cos, -sin), rotate(xp, repeat_heads(xp, k, heads), key_cos, -key_sin)
        if new.rotate_values:
            v = rotate(xp, repeat_heads(xp, v, heads), key_cos, -key_sin)
    k = cache.extend(backend, _UNTURNED if stays_unturned else "k", k, keep)
    v = cache.extend(backend, "v", v, keep)
    held = k.shape[2]

    places = None  # the held keys' (B, held) positions, if they are not simply the latest
    if cache.gaps is not None:
        latest = counted(backend, cache.length, count, q)[:, None, :, None]
        latest = xp.broadcast_to(latest, (batch, 1, count, 1))
        places = cache.extend(backend, dropping.POSITIONS, latest)[:, 0, :, 0]

    operands = list(new.operands)
    for place, operand in enumerate(new.formula.operands):
        if operand.kind == "pair":
            operands[place] = _held_columns(backend, operands[place], held, places)
        elif places is not None and operand == KEY_INDEX:
            operands[place] = places[:, None, :]
        elif operand.kind == "key":
            tokens = xp.broadcast_to(operands[place], (batch, heads, count))[..., None]
            operands[place] = cache.extend(backend, f"operand {operand.name}", tokens, keep)[..., 0]
    if key_times is not None and "times" in arrays:
        key_times = cache.extend(backend, "times", key_times[:, None, ...], keep)[:, 0, ...]
    elif places is not None and (timed or stays_unturned):
        key_times = whole_times(backend, places, new.q)
        query_times = query_times if timed else key_times[:, held - count :, :]
    elif timed:
        key_times = positions(backend, cache.length + count - held, held, new.q)
    problem = new._replace(
        q=q,
        k=k,
        v=v,
        operands=tuple(operands),
        query_start=held - count,
        left=keep,
        key_mask=cache.extend_mask(backend, new.key_mask, k, keep),
        mask=None if new.mask is None else _held_columns(backend, new.mask, held, places),
        omega=None if turns else new.omega,
        rotate_values=new.rotate_values and not turns,
        key_times=key_times,
        query_times=query_times,
        needs_statistics=new.needs_statistics or cache.horizon is not None,
    )
    attended = call.pairwise(problem)
    if kinds is not None:
        attended = dropping.checked(backend, cache, problem, kinds, attended)
        dropping.drop_hidden_keys(backend, cache, problem, kinds)
    if cache.horizon is not None:
        far_logit = beyond_horizon(call, problem._replace(q=widen(xp, q)))
        attended = _with_far_keys(backend, cache, problem, attended, far_logit)
    if turns and new.rotate_values:
        attended = attended._replace(out=rotate(xp, attended.out, cos, sin))
    return attended


def _held_columns(backend: Backend, x: Array, held: int, places: Array | None) -> Array:
    """From an array of pairs that has a column for every key so far, or one for them all."""
    if x.shape[3] in (1, held):
        return x
    if places is None or places.shape[0] == 0:
        return x[:, :, :, x.shape[3] - held :]
    return backend.xp.take(x, places[0, :], axis=3)


def _stays_unturned(call: Call, arrays: Arrays, cache: Cache) -> bool:
    """The first call decides."""
    if cache.runs:
        return _UNTURNED in cache.runs
    if call.impl == "portable" or "times" in arrays or "query_times" in arrays:
        return False
    kernels = call.backend.kernels(arrays["q"])
    return not isinstance(kernels, str) and kernels[0].turns_as_it_reads


def _origin(backend: Backend, cache: Cache, arrays: Arrays) -> Array:
    """Each item's first unmasked time. With left padding it may come in any call."""
    xp, times, key_mask = backend.xp, arrays["times"], arrays.get("key_mask")
    if key_mask is None:
        shape = (arrays["q"].shape[0], times.shape[1])
        key_mask = xp.ones(shape, dtype=xp.bool, device=backend.device(times))
    origin = first_times(backend, times, key_mask)
    # Its position, or the length while there is none. A truncated state may have lost it again.
    seen = xp.cumulative_sum(xp.astype(key_mask, xp.int32), axis=1)
    place = cache.length + xp.sum(xp.astype(seen == 0, xp.int32), axis=1)[:, None, None]
    if "origin" in cache.fixed:
        started = cache.fixed["origin's place"] < cache.length
        origin = xp.where(started, cache.fixed["origin"], origin)
        place = xp.where(started, cache.fixed["origin's place"], place)
    cache.fixed.update({"origin": origin, "origin's place": place})
    return origin


def _with_far_keys(
    backend: Backend, cache: Cache, problem: Pairwise, near: Attended, far_logit: Array
) -> Attended:
    """With the share of the softmax that keys past the horizon take, though they add nothing."""
    xp, q, key_mask = backend.xp, problem.q, problem.key_mask
    (batch, _, queries, _), keys = q.shape, problem.k.shape[2]
    assert cache.horizon is not None
    horizon = min(cache.horizon, keys)
    # Counts stay integers, which float32 would stop adding to at 2²⁴.
    like = {"dtype": xp.int32, "device": backend.device(q)}
    real = xp.ones((batch, keys), **like) if key_mask is None else xp.astype(key_mask, xp.int32)
    dropped = cache.fixed.get("dropped", xp.zeros((batch, 1), **like))
    before = xp.concat([dropped, dropped + xp.cumulative_sum(real, axis=1, dtype=xp.int32)], axis=1)
    leaving = keys - horizon
    cache.fixed["dropped"] = before[:, leaving : leaving + 1] + 0
    first_near = xp.arange(keys - queries, keys, device=like["device"]) - horizon
    far_keys = xp.take(before, xp.where(first_near < 0, 0, first_near), axis=1)

    far_count = xp.astype(far_keys, near.total.dtype)[:, None, :]
    far_logit = xp.where(far_count == 0, -math.inf, far_logit)
    peak = xp.maximum(near.peak, far_logit)
    near_total = near.total * xp.exp(near.peak - peak)
    total = near_total + far_count * xp.exp(far_logit - peak)
    return Attended(near.out * (near_total / nonzero(xp, total))[..., None], peak, total)
