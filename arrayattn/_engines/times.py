"""Times and phases that keep their precision on devices without float64.

A time is held as the sum of a few floats along a last axis, its *parts*. Float32 alone cannot tell
Unix times a minute apart, and loses a phase's last digits after a few turns.
"""

import itertools
import math
from typing import Any

import numpy as np

from arrayattn._engines.arrays import cast
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend

_DIGIT_BITS = 24  # float32 holds every integer of this many bits


def exact_parts(backend: Backend, times: Array, dtype: Any) -> Array:
    """Split times of any dtype into two float64 or three float32 parts, losing nothing."""
    xp, count = backend.xp, 2 if dtype == backend.xp.float64 else 3
    parts: list[Array] = []
    if backend.kind(times) == "integer":
        for place in range(_DIGIT_BITS, xp.iinfo(times.dtype).bits, _DIGIT_BITS)[: count - 1]:
            # The remainder towards zero. On Apple GPUs, torch takes % and abs through float32.
            digit = times & (2**place - 1)
            digit = xp.where((times < 0) & (digit != 0), digit - 2**place, digit)
            parts.insert(0, xp.astype(digit, dtype))
            times = times - digit
        parts.insert(0, xp.astype(times, dtype))
    elif dtype == xp.float64 or times.dtype != xp.float64:
        parts.append(cast(xp, times, dtype))
    else:
        with backend.scope(times):  # padding may hold anything
            for _ in range(count):
                parts.append(xp.astype(times, dtype))
                times = times - xp.astype(parts[-1], times.dtype)
    return xp.stack(parts + [xp.zeros_like(parts[0])] * (count - len(parts)), axis=-1)


def positions(backend: Backend, start: int, stop: int, like: Array) -> Array:
    """start, start + 1, ... as times of shape (1, N, parts)."""
    xp, dtype, device = backend.xp, backend.widest_float(like), backend.device(like)
    if dtype == xp.float64:
        return xp.arange(start, stop, dtype=dtype, device=device)[None, :, None]
    counted = xp.arange(start, stop, device=device)
    return elapsed(xp, exact_parts(backend, counted[None, :], dtype))


def first_unmasked(xp: Any, times: Array, key_mask: Array | None) -> Array:
    """The (B, 1, parts) time of each item's first real token, or zero if it has none."""
    if key_mask is None:
        return times[:, :1, :] if times.shape[1] else xp.sum(times, axis=1, keepdims=True)
    is_first = key_mask & (xp.cumulative_sum(xp.astype(key_mask, xp.int32), axis=1) == 1)
    return xp.sum(xp.where(is_first[:, :, None], times, 0.0), axis=1, keepdims=True)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b rounded, and the error of that rounding (Knuth)."""
    total = a + b
    b_kept = total - a
    return total, (a - (total - b_kept)) + (b - b_kept)


def elapsed(
    xp: Any, times: Array, origin: Array | None = None, key_mask: Array | None = None
) -> Array:
    """times − origin in one float64 part or two float32 parts, and zero for padding."""
    if key_mask is not None:
        times = xp.where(key_mask[:, :, None], times, 0.0 if origin is None else origin)
    if times.dtype == xp.float64:
        return xp.sum(times if origin is None else times - origin, axis=-1, keepdims=True)
    high = low = xp.zeros_like(times[..., 0])
    for part in range(times.shape[-1]):
        term = times[..., part]
        if origin is not None:
            term, error = _two_sum(term, -origin[..., part])
            low = low + error
        high, error = _two_sum(high, term)
        low = low + error
    return xp.stack(_two_sum(high, low), axis=-1)


def key_and_query_times(
    backend: Backend,
    q: Array,
    k: Array,
    times: Array | None,
    query_times: Array | None,
    key_mask: Array | None,
    start: int = 0,
    origin: Array | None = None,
) -> tuple[Array, Array]:
    """Both as `elapsed` since `origin`, which is by default the first unmasked time.

    Keys without times count from `start`, and queries without times take the last keys'.
    """
    xp = backend.xp
    if times is None:
        key_times = positions(backend, start, start + k.shape[2], q)
    else:
        origin = first_unmasked(xp, times, key_mask) if origin is None else origin
        key_times = elapsed(xp, times, origin, key_mask)
    if query_times is not None:
        return key_times, elapsed(xp, query_times, origin)
    extra = k.shape[2] - q.shape[2]
    return key_times, key_times[:, extra:, :] if extra else key_times


def lags(xp: Any, query_times: Array, key_times: Array, dtype: Any) -> Array:
    """t_i − t_j with shape (B, 1, Nq, Nk), subtracted before it is narrowed."""
    difference = query_times[:, None, :, None, 0] - key_times[:, None, None, :, 0]
    if key_times.shape[-1] == 2:
        difference = difference + (
            query_times[:, None, :, None, 1] - key_times[:, None, None, :, 1]
        )
    return cast(xp, difference, dtype)


def gaps(xp: Any, query_times: Array, key_times: Array, dtype: Any) -> Array:
    return xp.abs(lags(xp, query_times, key_times, dtype))


def _halves(x: Array) -> tuple[Array, Array]:
    """Split float32 into two 12-bit numbers, whose products are exact (Veltkamp)."""
    # Not x * 4097: a compiler could fuse that product into the subtractions, and skip its rounding.
    scaled = x * 4096 + x
    leading = scaled - (scaled - x)
    return leading, x - leading


def _turns_in_float32(xp: Any, times: Array, omega: Array, omega_error: Array | float) -> Array:
    """ω·t/2π, less whole turns, from products that float32 holds exactly."""
    # 1/2π = 2608/2¹⁴ − 3321/2²⁷ + rest. Whole numbers survive being printed into a compiled kernel.
    rest = 1 / math.tau - 2608 / 2**14 + 3321 / 2**27
    leading, trailing = _halves(omega)
    rate, first_error = _two_sum(leading * 2608 / 2**14, trailing * 2608 / 2**14)
    rate, second_error = _two_sum(rate, leading * -3321 / 2**14 / 2**13)
    rate_error = first_error + second_error - trailing * (3321 / 2**27)
    rate_error = rate_error + omega * rest + omega_error / math.tau

    time, time_error = times[:, None, :, 0:1], times[:, None, :, 1:2]
    turns = time * rate_error + time_error * rate
    for time_half, rate_half in itertools.product(_halves(time), _halves(rate)):
        product = time_half * rate_half
        turns = turns + (product - xp.round(product))
    return turns


def _narrowed(backend: Backend, omega: Array, like: Array) -> tuple[Array, Array | float]:
    """ω in float32 beside `like`, and what that leaves out."""
    xp = backend.xp
    if not backend.owns(omega):
        both = np.stack([omega, omega - omega.astype(np.float32)])
        both = backend.from_numpy(both, like, xp.float32)
        return both[0, ...], both[1, ...]
    narrow = cast(xp, omega, xp.float32)
    return narrow, xp.astype(omega - narrow, xp.float32) if omega.dtype == xp.float64 else 0.0


def phases(backend: Backend, times: Array, omega: Array, dtype: Any) -> tuple[Array, Array]:
    """cos and sin of ω·t, shape (B, H, N, d), from `elapsed` times and (H, d) frequencies.

    Beside float32 times, `omega` may be a float64 NumPy array on any backend.
    """
    xp = backend.xp
    if times.dtype == xp.float64:
        angle = times[:, None, :, :] * cast(xp, omega, xp.float64)[None, :, None, :]
        if dtype == xp.float64:
            return xp.cos(angle), xp.sin(angle)
        turns = angle / math.tau
    else:
        narrow, error = _narrowed(backend, omega[None, :, None, :], times)
        turns = _turns_in_float32(xp, times, narrow, error)
    angle = cast(xp, (turns - xp.round(turns)) * math.tau, dtype)
    return xp.cos(angle), xp.sin(angle)
