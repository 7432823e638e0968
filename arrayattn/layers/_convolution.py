"""The short causal convolution ahead of a recurrence. Tokens are (B, N, channels).

Like the recurrence, it passes over padding as if that were not there, and starts each document from
zeros. `earlier` holds the last taps − 1 real tokens of the calls before.
"""

from typing import Any

from arrayattn._engines.arrays import cast, widen
from arrayattn._routing.dispatch import backend_of
from arrayattn_backends.problems import Array


def convolve(
    earlier: Array, tokens: Array, weight: Array, key_mask: Array | None, segments: Array | None
) -> Array:
    """Each channel under its row of `weight`, whose last tap is for the token itself."""
    backend = backend_of(tokens=tokens)
    xp, length, reach = backend.xp, tokens.shape[1], earlier.shape[1]
    line, order = _lined_up(earlier, tokens, key_mask)
    line, documents = widen(xp, line), None
    if segments is not None:
        labels = xp.broadcast_to(segments, tokens.shape[:2])
        labels = xp.concat([labels[:, :1]] * (reach + 1) + [labels], axis=1)
        changes = cast(xp, labels[:, 1:] != labels[:, :-1], backend.index_dtype)
        documents = xp.cumulative_sum(changes, axis=1)[..., None]
        documents = documents if order is None else _rows(xp, documents, order)
    out = backend.short_convolution(line, weight) if documents is None and length > 1 else None
    if out is None:
        out = _by_taps(xp, line, weight, documents)
    if order is None:
        return out
    places = xp.argsort(order, axis=1)[:, reach:]
    return _rows(xp, out, xp.where(places < reach, reach, places) - reach)


def _by_taps(xp: Any, line: Array, weight: Array, documents: Array | None) -> Array:
    # Contiguous rows, since a product with a column of `weight` is not vectorised.
    *taps, last = xp.unstack(xp.reshape(xp.reshape(weight.T, (-1,)), weight.T.shape))
    reach, length = len(taps), line.shape[1] - len(taps)
    out = line[:, reach:] * last
    for place, tap in enumerate(taps):
        seen = line[:, place : place + length]
        if documents is not None:
            seen = xp.where(documents[:, place : place + length] == documents[:, reach:], seen, 0.0)
        out = out + seen * tap
    return out


def latest(earlier: Array, tokens: Array, key_mask: Array | None) -> Array:
    """The next call's `earlier`: a copy, since a view would keep the whole prompt alive."""
    return _lined_up(earlier, tokens, key_mask)[0][:, tokens.shape[1] :] + 0.0


def _lined_up(earlier: Array, tokens: Array, key_mask: Array | None) -> tuple[Array, Array | None]:
    """Both in one row, with the padding zeroed and moved to the front; and the order of that."""
    backend = backend_of(tokens=tokens)
    xp, device = backend.xp, backend.device(tokens)
    line = xp.concat([earlier, tokens], axis=1)
    if key_mask is None:
        return line, None
    known = xp.ones(earlier.shape[:2], dtype=xp.bool, device=device)
    real = xp.concat([known, xp.broadcast_to(key_mask, tokens.shape[:2])], axis=1)
    places = xp.arange(line.shape[1], device=device)
    order = xp.argsort(xp.where(real, places + line.shape[1], places), axis=1)
    return _rows(xp, xp.where(real[..., None], line, 0.0), order), order


def _rows(xp: Any, x: Array, places: Array) -> Array:
    """Each batch item's tokens at its (B, M) places."""
    (batch, length, channels), count = x.shape, places.shape[1]
    starts = length * xp.arange(batch, device=backend_of(x=x).device(x))
    flat = xp.reshape(cast(xp, places, starts.dtype) + starts[:, None], (batch * count,))
    found = xp.take(xp.reshape(x, (batch * length, channels)), flat, axis=0)
    return xp.reshape(found, (batch, count, channels))
