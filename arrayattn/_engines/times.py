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
from arrayattn_backends.tiles import counted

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


def whole_times(backend: Backend, counts: Array, like: Array) -> Array:
    """(B, N) integers as `elapsed` times."""
    xp, dtype = backend.xp, backend.widest_float(like)
    if dtype == xp.float64:
        return xp.astype(counts, dtype)[:, :, None]
    return elapsed(xp, exact_parts(backend, counts, dtype))


def positions(backend: Backend, start: int | Array, count: int, like: Array) -> Array:
    """start, start + 1, ... as times of shape (B or 1, count, parts)."""
    return whole_times(backend, counted(backend, start, count, like), like)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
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
            term, error = two_sum(term, -origin[..., part])
            low = low + error
        high, error = two_sum(high, term)
        low = low + error
    return xp.stack(two_sum(high, low), axis=-1)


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


def _halves(x: Array, bits: int = 12) -> tuple[Array, Array]:
    """Split float32 in two, or float64 at 27 bits, so that products are exact (Veltkamp)."""
    # Not x * 4097: a compiler could fuse that product into the subtractions, and skip its rounding.
    scaled = x * 2**bits + x
    leading = scaled - (scaled - x)
    return leading, x - leading


def _turns_in_float32(xp: Any, times: Array, omega: Array, omega_error: Array | float) -> Array:
    """ω·t/2π, less whole turns, from products that float32 holds exactly."""
    # 1/2π = 2608/2¹⁴ − 3321/2²⁷ + rest. Whole numbers survive being printed into a compiled kernel.
    rest = 1 / math.tau - 2608 / 2**14 + 3321 / 2**27
    leading, trailing = _halves(omega)
    rate, first_error = two_sum(leading * 2608 / 2**14, trailing * 2608 / 2**14)
    rate, second_error = two_sum(rate, leading * -3321 / 2**14 / 2**13)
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


def distant_phases(backend: Backend, parts: Array, omega: Array, dtype: Any) -> tuple[Array, Array]:
    """`phases` from `exact_parts`, so that two times differ by the right angle wherever they lie.

    ω/2π is rounded once. Its products with the times are exact, and lose only whole turns. `omega`
    is float64: a NumPy array if the parts are float32.
    """
    xp, rate = backend.xp, omega[None, :, None, :] / math.tau
    if parts.dtype == xp.float64:
        bits, rates = 27, list(_halves(rate, 27))
    else:
        leading = rate.astype(np.float32)
        pieces = np.stack([*_halves(leading), *_halves((rate - leading).astype(np.float32))])
        on_device = backend.from_numpy(pieces, parts, xp.float32)
        bits, rates = 12, [on_device[index, ...] for index in range(len(pieces))]
    turns = 0.0
    for part in range(parts.shape[-1]):
        for time, piece in itertools.product(_halves(parts[:, None, :, part, None], bits), rates):
            product = time * piece
            turns = turns + (product - xp.round(product))
            turns = turns - xp.round(turns)
    angle = cast(xp, turns * math.tau, dtype)
    return xp.cos(angle), xp.sin(angle)
