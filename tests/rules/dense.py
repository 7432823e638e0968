"""A score rule as a dense formula, in torch float64. Nothing here comes from the library."""

import math
from types import SimpleNamespace

import numpy as np
import torch

from tests.references import per_query_head, turn, zero_padding


def tensor(x):
    if isinstance(x, torch.Tensor):
        return x
    return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)


def _on_floats(function):
    return lambda *args: function(*(tensor(x).double() for x in args))


def _promoting(function):
    def apply(*args):
        *conditions, a, b = map(tensor, args)
        dtype = torch.promote_types(a.dtype, b.dtype)
        return function(*conditions, a.to(dtype), b.to(dtype))

    return apply


_ON_FLOATS = ("cos", "exp", "expm1", "log", "log1p", "logaddexp", "sin", "sqrt", "tanh")
XP = SimpleNamespace(
    **{name: _on_floats(getattr(torch, name)) for name in _ON_FLOATS},
    **{name: _promoting(getattr(torch, name)) for name in ("maximum", "minimum", "where")},
    **{name: getattr(torch, name) for name in ("abs", "clip", "floor", "square")},
    inf=math.inf,
    pi=math.pi,
)


def kept_weights(seed, rate, batch, heads, query_positions, key_positions):
    """Dropout's hash, as hashing.py describes it, on unsigned words."""

    def word(x):
        return np.asarray(np.asarray(x, np.int64) % 2**32, np.uint32)

    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
        return x ^ (x >> 16)

    offset, low, high = np.uint32(0x9E3779B9), word([seed % 2**32]), word([seed // 2**32 % 2**32])
    items = word(np.arange(batch))[:, None, None, None]
    stream = mix(mix(mix(mix(low + offset) + high) + items) + word(np.arange(heads))[:, None, None])
    row = mix(mix(word(query_positions)) ^ stream)
    x = (row ^ mix(mix(word(key_positions)) ^ mix(stream + offset))) * np.uint32(0x7FEB352D)
    return ((x ^ (x >> 15)) * np.uint32(0x846CA68B)) >> 8 >= round(rate * 2**24)


def _seen(kind, x, offset, real):
    """What the rule sees of an operand."""
    x = tensor(x)
    if kind == "span":  # each pair adds up its own terms, from token m on the last axis
        x = torch.where(real[:, None, :], x, 0.0)[:, :, None, None, :]
        upto_query, upto_key = (
            offset[..., None, :] >= 0,
            torch.ones(*offset.shape[3:] * 2).tril() > 0,
        )
        forward, back = upto_query & ~upto_key, upto_key & ~upto_query
        return torch.where(forward, x, 0.0).sum(-1) - torch.where(back, x, 0.0).sum(-1)
    if kind == "lag":
        radius, table = x.shape[-1] // 2, x.reshape(-1, x.shape[-1])
        return table[:, radius + offset[:, 0].clamp(-radius, radius)].transpose(0, 1)
    if x.ndim == 0 or kind == "pair":
        return x
    if kind == "batch":
        return x[:, None, None, None]
    return x[:, None, None] if kind == "head" else x.unsqueeze(-1 if kind == "query" else -2)


def attention(
    formula, kinds, q, k, v, operands, *, softmax=True, scale=None, times=None, query_times=None,
    omega=None, rotate_values=False, causal=False, key_mask=None, mask=None, window=None,
    sinks=None, segments=None, query_start=None, dropout=0.0, seed=None, return_lse=False,
):  # fmt: skip
    """`formula(xp, pair, **operands)` over all pairs of (B, H, N, D) data."""
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    k, v = (per_query_head(zero_padding(x, key_mask), heads) for x in (k, v))
    start = tensor(keys - queries if query_start is None else query_start).reshape(-1, 1)
    places = (start + torch.arange(queries)).expand(batch, queries)
    offset = (places[:, :, None] - torch.arange(keys))[:, None]
    real = torch.ones(batch, keys, dtype=torch.bool) if key_mask is None else key_mask
    real, labels = (
        real.expand(batch, keys),
        torch.zeros(batch, keys) if segments is None else segments,
    )

    # Each key's document's first position, and first real token.
    first, origin = torch.zeros((2, batch, keys), dtype=torch.int64)
    for item, row in enumerate(labels.expand(batch, keys).tolist()):
        edges = [0, *(j for j in range(1, keys) if row[j] != row[j - 1]), keys]
        for a, b in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            first[item, a:b], origin[item, a:b] = a, a + int(real[item, a:b].int().argmax())
    key_index = torch.arange(keys) - first
    query_index = places if segments is None else key_index.gather(1, places)

    key_times, at = key_index.double(), query_index.double()
    if times is not None:
        times = times.expand(batch, keys)
        key_times = torch.where(real, times, times.gather(1, origin))
        at = key_times.gather(1, places) if query_times is None else None
    if query_times is not None:
        at = query_times.expand(batch, queries)
    lag = (at[:, None, :, None] - key_times[:, None, None, :]).double()
    if omega is not None:
        query_angle, key_angle = (
            t[:, None, :, None] * omega[..., None, :] for t in (at, key_times)
        )
        q, k = turn(q, -query_angle), turn(k, -key_angle)
        v = turn(v, -key_angle) if rotate_values else v

    allowed = real[:, None, None, :] & (offset >= 0 if causal else True)
    if window is not None:
        allowed = allowed & (offset <= window[0]) & (-offset <= window[1])
    if segments is not None:
        allowed = allowed & (first.gather(1, places)[:, None, :, None] == first[:, None, None, :])
    allowed = (allowed if mask is None else allowed & mask).expand(batch, heads, queries, keys)

    dot = q @ k.mT
    pair = SimpleNamespace(
        dot=dot,
        score=dot * (width**-0.5 if scale is None else scale),
        query_norm2=q.square().sum(-1)[..., None],
        key_norm2=k.square().sum(-1)[:, :, None, :],
        lag=lag,
        query_index=query_index[:, None, :, None],
        key_index=key_index[:, None, None, :],
        width=torch.tensor(width),
    )
    seen = {name: _seen(kind, operands[name], offset, real) for name, kind in kinds.items()}
    default, _ = torch.get_default_dtype(), torch.set_default_dtype(torch.float64)
    try:  # so that an integer times a Python float is float64
        result = formula(XP, pair, **seen)
    finally:
        torch.set_default_dtype(default)
    if softmax:
        logits, gain = result if isinstance(result, tuple) else (result, 1.0)
        allowed = allowed & (logits != -math.inf)
        logits = torch.where(allowed, tensor(logits).double(), -math.inf)
        extra = -math.inf if sinks is None else sinks.reshape(-1, 1, 1)
        logits = torch.cat([logits, extra + torch.zeros_like(dot[..., :1])], -1)
        is_live = (logits != -math.inf).any(-1, keepdim=True)
        logits = torch.where(is_live, logits, 0.0)
        lse = torch.where(is_live[..., 0], logits.logsumexp(-1), -math.inf)
        result = logits.softmax(-1)[..., :-1] * gain
    weights = torch.where(allowed, tensor(result).double(), 0.0)
    if dropout:
        where = (places[:, None, :, None].numpy(), np.arange(keys))
        kept = torch.from_numpy(kept_weights(int(seed), dropout, batch, heads, *where))
        weights = weights * kept / (1 - dropout)
    out = turn(weights @ v, query_angle) if rotate_values else weights @ v
    return (out, lse) if return_lse else out
