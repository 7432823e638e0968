"""Attention over a union of keys, from the attention over each part."""

import math
from collections.abc import Sequence
from typing import Any

from arrayattn._calls.data import check_kind
from arrayattn._engines.arrays import at_least, cast, lowest, nonzero, working_dtype
from arrayattn._routing.dispatch import backend_of
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend


def merge_attention(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """The `(out, lse)` of one call over all the keys, from those of calls over parts of them.

    Args:
        outs: a list of (..., H, Nq, Dv) results, for the same queries and keys that do not overlap.
        lses: their (..., H, Nq) log-sum-exps, as `return_lse=True` gives. Give `sinks` to one part.
    """
    backend = _checked(outs, lses)
    with backend.scope(outs[0]):
        values, shares, lse = _parts(backend.xp, outs, lses)
        return cast(backend.xp, _mixed(values, shares), outs[0].dtype), lse


def merge_attention_backward(
    outs: Sequence[Array], lses: Sequence[Array], d_out: Array | None, d_lse: Array | None
) -> tuple[list[Array], list[Array]]:
    xp = backend_of(outs=outs[0]).xp
    d_out = xp.zeros_like(outs[0]) if d_out is None else d_out
    d_lse = xp.zeros_like(lses[0]) if d_lse is None else d_lse
    for name, d, like in (("out", d_out, outs[0]), ("lse", d_lse, lses[0])):
        backend_of(**{name: like, f"the cotangent of {name}": d})
        if tuple(d.shape) != tuple(like.shape):
            raise ValueError(f"the cotangent of {name} has shape {d.shape}; expected {like.shape}")
    values, shares, lse = _parts(xp, outs, lses)
    out, d_out, d_lse = (
        _mixed(values, shares),
        cast(xp, d_out, lse.dtype),
        cast(xp, d_lse, lse.dtype),
    )
    pulls = [xp.sum(d_out * (x - out), axis=-1) + d_lse for x in values]
    return (
        [cast(xp, share[..., None] * d_out, outs[0].dtype) for share in shares],
        [
            cast(xp, share * pull, x.dtype)
            for share, pull, x in zip(shares, pulls, lses, strict=True)
        ],
    )


def _mixed(values: list[Array], shares: list[Array]) -> Array:
    first, *others = (x * share[..., None] for x, share in zip(values, shares, strict=True))
    return sum(others, first)


def _parts(
    xp: Any, outs: Sequence[Array], lses: Sequence[Array]
) -> tuple[list[Array], list[Array], Array]:
    """Each part's values and share of the softmax, and the merged log-sum-exp."""
    dtype = working_dtype(xp, outs[0].dtype)
    logs = xp.stack([cast(xp, x, dtype) for x in lses])
    peak = at_least(xp, xp.max(logs, axis=0), lowest(xp, dtype))
    weights = xp.exp(logs - peak)
    total = xp.sum(weights, axis=0)
    lse = xp.where(total == 0, -math.inf, peak + xp.log(nonzero(xp, total)))
    # Other libraries give NaN for a query with no key.
    pairs = zip(outs, lses, strict=True)
    values = [xp.where((x == -math.inf)[..., None], 0.0, cast(xp, out, dtype)) for out, x in pairs]
    return values, [weights[part, ...] / nonzero(xp, total) for part in range(len(outs))], lse


def _checked(outs: Sequence[Array], lses: Sequence[Array]) -> Backend:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list of arrays, not {type(parts).__name__}")
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"there are {len(outs)} outs and {len(lses)} lses; expected as many, and at least one"
        )
    named = {f"outs[{i}]": x for i, x in enumerate(outs)}
    named.update({f"lses[{i}]": x for i, x in enumerate(lses)})
    backend, first = backend_of(**named), outs[0]
    for name, x in named.items():
        check_kind(backend.kind(x), name, x, ["float"])
        expected = tuple(first.shape if name.startswith("outs") else first.shape[:-1])
        if tuple(x.shape) != expected or first.ndim < 2:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected {expected}: each out is "
                "(..., Nq, Dv) and each lse is (..., Nq)"
            )
        if name.startswith("outs") and x.dtype != first.dtype:
            raise TypeError(f"{name} has dtype {x.dtype}, but outs[0] has {first.dtype}")
        if (device := backend.device(x)) != backend.device(first):
            raise ValueError(f"{name} is on {device}, but outs[0] is on {backend.device(first)}")
    return backend
