"""Checks and small array steps that the analysis tools share."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from arrayattn._calls.data import check_kind
from arrayattn._engines.arrays import cast, nonzero
from arrayattn._routing.dispatch import backend_of, find_backend
from arrayattn_backends.problems import Array

P = ParamSpec("P")
R = TypeVar("R")


def full_precision(tool: Callable[P, R]) -> Callable[P, R]:
    """Keep autocast and its like from narrowing a tool's matrix products."""

    @functools.wraps(tool)
    def scoped(*args: P.args, **options: P.kwargs) -> R:
        for x in (*args, *options.values()):
            if (backend := find_backend(x)) is not None:
                with backend.scope(x):
                    return tool(*args, **options)
        return tool(*args, **options)

    return scoped


def widened(**arrays: Array) -> tuple[Any, list[Array]]:
    """The namespace of some floating matrices, and the matrices in at least float32."""
    backend = backend_of(**arrays)
    xp = backend.xp
    for name, x in arrays.items():
        check_kind(backend.kind(x), name, x, ["float"])
        if x.ndim < 2 or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} must end in two axes that are not empty, got shape {tuple(x.shape)}"
            )
    dtype = xp.float64 if any(x.dtype == xp.float64 for x in arrays.values()) else xp.float32
    return xp, [cast(xp, x, dtype) for x in arrays.values()]


def kept_tokens(x: Array, key_mask: Array | None, *, head_axis: bool = True) -> Array:
    """`key_mask` as a boolean column (..., N, 1) that broadcasts to `x`; all True without one."""
    backend = backend_of(x=x) if key_mask is None else backend_of(x=x, key_mask=key_mask)
    xp, length = backend.xp, x.shape[-2]
    if key_mask is None:
        return xp.ones((length, 1), dtype=xp.bool, device=backend.device(x))
    check_kind(backend.kind(key_mask), "key_mask", key_mask, ["bool"])
    batch = tuple(x.shape[: -3 if head_axis else -2])
    given = tuple(key_mask.shape[:-1])
    fits = len(given) <= len(batch) and all(
        size in (1, full) for size, full in zip(reversed(given), reversed(batch), strict=False)
    )
    if key_mask.ndim == 0 or key_mask.shape[-1] != length or not fits:
        raise ValueError(
            f"key_mask must broadcast to {(*batch, length)}, got shape {tuple(key_mask.shape)}"
        )
    return key_mask[..., None, :, None] if head_axis and given else key_mask[..., None]


def kept_queries(xp: Any, keys: Array, count: int) -> Array:
    """The column of `kept_tokens` for the queries, which are the last `count` positions."""
    extra = count - keys.shape[-2]
    if extra <= 0:
        return keys[..., -extra:, :]
    earlier = xp.broadcast_to(xp.ones_like(keys[..., :1, :]), (*keys.shape[:-2], extra, 1))
    return xp.concat([earlier, keys], axis=-2)


def per_query_head(xp: Any, x: Array, out: Array) -> Array:
    """Keys or values with the batch axes and heads of an attention's output."""
    if x.ndim > 2 and 1 < x.shape[-3] < out.shape[-3]:
        x = xp.repeat(x, out.shape[-3] // x.shape[-3], axis=-3)
    return xp.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:]))


def keep(xp: Any, kept: Array, x: Array, otherwise: float = 0.0) -> Array:
    return xp.where(kept, x, otherwise)


def ratio(xp: Any, top: Array, bottom: Array) -> Array:
    """top / bottom, and zero where both are zero. NaN stays NaN."""
    return top / nonzero(xp, bottom)


def token_mean(xp: Any, x: Array, kept: Array) -> Array:
    """The mean of the kept rows, as one row."""
    count = xp.sum(xp.astype(kept, x.dtype), axis=-2, keepdims=True)
    return ratio(xp, xp.sum(keep(xp, kept, x), axis=-2, keepdims=True), count)


def centred(xp: Any, x: Array, kept: Array) -> Array:
    """The kept rows less their mean, and zeros for the others."""
    return keep(xp, kept, x - token_mean(xp, x, kept))


def norm(xp: Any, x: Array, axis: int | tuple[int, int], *, keepdims: bool = False) -> Array:
    return xp.sqrt(xp.sum(x * x, axis=axis, keepdims=keepdims))


def unit(xp: Any, x: Array, axis: int | tuple[int, int]) -> Array:
    """`x` with norm one along `axis`, even where its squares would overflow or underflow."""
    x = ratio(xp, x, xp.max(xp.abs(x), axis=axis, keepdims=True))
    return ratio(xp, x, norm(xp, x, axis, keepdims=True))
