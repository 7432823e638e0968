"""Scaled Attention (Teo and Nguyen 2024, arXiv 2406.13762).

Kernel PCA centres the values before attention mixes them. Here that centring, I − S, is learned.
Centring cancels the values' leading digits, so all of it runs in the working dtype.
"""

import math
from dataclasses import dataclass

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.cache import Cache
from arrayattn._calls.call import BY_TOKEN, Call, Operation, Results
from arrayattn._calls.operands import add_dropout
from arrayattn._calls.options import flag, optional_scale
from arrayattn._calls.public import mechanism
from arrayattn._engines.arrays import (
    cast,
    hide,
    last_tokens,
    long_matmul,
    pulled,
    sum_heads,
    widen,
)
from arrayattn._mechanisms.softmax import plain_softmax
from arrayattn_backends.problems import Array, Attended, Cotangents, Dropout, Gradients, Pairwise
from arrayattn_backends.protocols import Arrays, Axes
from arrayattn_backends.spoiled import finite_part
from arrayattn_backends.tiles import repeat_heads


@mechanism
def scaled_attention(
    q: Array,
    k: Array,
    v: Array,
    s: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    key_mask: Array | None = None,
    impl: str = "auto",
    segments: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
) -> Checked:
    """softmax_attention(q, k, (I − S)·v).

    Args:
        s: with two or more axes, S itself: it broadcasts to (..., H, Nk, Nk), and entries that the
            masks forbid count as zero. A scalar, or (H,), gives S = s·softmax(scale·k·kᵀ) under
            the same masks, which is never built.
        segments: a matrix S keeps its place in the row, and is zero across documents.
        dropout: it applies to the outer attention alone.

    The other arguments are those of `softmax_attention`.
    """
    arguments = Arguments(q=q, k=k, v=v)
    arguments.require_keys_and_values()
    if getattr(s, "ndim", 0) >= 2:
        form: type[Scaled] = ScaledByMatrix
        # Decoding passes all of S with each few tokens, so the operation checks its size.
        arguments.square("s", s)
    else:
        form = ScaledByAttention
        arguments.per_head("s", s)
    arguments.key_mask(key_mask)
    arguments.segments(segments)
    arguments.require_places()
    rate = add_dropout(arguments, dropout, seed)
    return arguments.checked(form(optional_scale(scale), flag("causal", causal), rate), impl)


@dataclass(frozen=True)
class Scaled(Operation):
    """Attention over centred values. Each subclass is one form of S."""

    scale: float | None
    causal: bool
    dropout: float

    def centre(self, call: Call, plain: Pairwise, s: Array, rows: int) -> Results:
        """The last `rows` of (I − S)·v, then whatever `centre_backward` wants kept."""
        raise NotImplementedError

    def centre_backward(
        self, call: Call, plain: Pairwise, s: Array, kept: Results, d: Array, wanted: frozenset[str]
    ) -> Gradients:
        """The gradients that come from `d`, that of the centred values."""
        raise NotImplementedError

    def _plain(self, call: Call, arrays: Arrays) -> Pairwise:
        """The attention over the values as they come."""
        q, k, v = arrays["q"], arrays["k"], arrays["v"]
        if (wide := widen(call.backend.xp, q)) is not q:
            q, k, v = wide, widen(call.backend.xp, k), widen(call.backend.xp, v)
        key_mask, segments = arrays.get("key_mask"), call.segments(arrays)
        dropout = Dropout(self.dropout, arrays["seed"]) if self.dropout else None
        return plain_softmax(q, k, v, self.scale, self.causal, key_mask, segments, dropout)

    def problem(self, call: Call, arrays: Arrays) -> Pairwise:
        return self._plain(call, arrays)

    def forward(self, call: Call, arrays: Arrays) -> Results:
        plain, dtype = self.problem(call, arrays), arrays["q"].dtype
        centred, *kept = self.centre(call, plain, arrays["s"], plain.k.shape[2])
        out, peak, total = call.pairwise(plain._replace(v=centred))
        narrow = [] if out.dtype == dtype else [cast(call.backend.xp, out, dtype)]
        return *narrow, out, peak, total, centred, *kept

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        xp, plain, wanted = call.backend.xp, self._plain(call, arrays), cotangents.wanted
        out, peak, total, centred, *kept = results[arrays["q"].dtype != plain.q.dtype :]
        outer, attended = plain._replace(v=centred), Attended(out, peak, total)
        dq, dk, d_centred = call.data_gradients(outer, attended, widen(xp, cotangents.out))
        found = self.centre_backward(call, plain, arrays["s"], kept, d_centred, wanted)
        return {**found, "q": dq, "k": dk + found["k"] if "k" in found else dk}

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        backend, new = call.backend, self._plain(call, arrays)
        k, v = cache.extend(backend, "k", new.k), cache.extend(backend, "v", new.v)
        key_mask = cache.extend_mask(backend, new.key_mask, k)
        plain = new._replace(k=k, v=v, key_mask=key_mask, query_start=cache.length)
        centred = self.centre(call, plain, arrays["s"], new.k.shape[2])[0]
        attended = call.pairwise(plain._replace(v=cache.extend(backend, "centred", centred)))
        return [cast(backend.xp, attended.out, arrays["q"].dtype)]


class ScaledByMatrix(Scaled):
    """S is given."""

    def problem(self, call: Call, arrays: Arrays) -> Pairwise:
        found, expected = tuple(arrays["s"].shape[2:]), (arrays["k"].shape[2],) * 2
        if found != expected:
            raise ValueError(f"s ends in shape {found}; expected {expected}, (Nk, Nk)")
        return self._plain(call, arrays)

    def _allowed(self, call: Call, s: Array, plain: Pairwise) -> Array:
        """The last rows of S, with zeros where the masks forbid."""
        xp, (rows, keys), key_mask = call.backend.xp, s.shape[2:], plain.key_mask
        if self.causal:
            position = xp.arange(keys, device=call.backend.device(s))
            s = xp.where(position[keys - rows :, None] >= position[None, :], s, 0.0)
        if key_mask is not None:
            real = key_mask[:, None, keys - rows :, None] & key_mask[:, None, None, :]
            s = xp.where(real, s, 0.0)
        if plain.segments is not None:
            first = plain.segments.first
            s = xp.where(first[:, None, :, None] == first[:, None, None, :], s, 0.0)
        return s

    def _operands(self, call: Call, plain: Pairwise, s: Array) -> tuple[Array, Array]:
        """The last rows of S, and v for each query head."""
        xp, key_mask = call.backend.xp, plain.key_mask
        v = repeat_heads(xp, hide(xp, plain.v, key_mask), plain.q.shape[1])
        return self._allowed(call, cast(xp, s, v.dtype), plain), v

    def centre(self, call: Call, plain: Pairwise, s: Array, rows: int) -> Results:
        keys = plain.k.shape[2]
        if keys > s.shape[3]:
            raise ValueError(f"s covers {s.shape[3]} tokens, so it cannot decode token {keys}")
        matrix, v = self._operands(call, plain, last_tokens(s[:, :, :keys, :keys], rows))
        # A query that sees any token that S mixes a value into also sees that value's own token.
        return (last_tokens(v, rows) - long_matmul(matrix, finite_part(call.backend.xp, v)),)

    def centre_backward(
        self, call: Call, plain: Pairwise, s: Array, kept: Results, d: Array, wanted: frozenset[str]
    ) -> Gradients:
        xp, (matrix, v) = call.backend.xp, self._operands(call, plain, s)
        dv = d - long_matmul(matrix.mT, finite_part(xp, d))
        found = {"v": sum_heads(xp, dv, plain.v.shape[1])}
        if "s" in wanted:
            found["s"] = self._allowed(call, -d @ finite_part(xp, v).mT, plain)
        return found


class ScaledByAttention(Scaled):
    """S = s·softmax(scale·k·kᵀ), so S·v is s times a second attention."""

    def axes(self) -> Axes:
        return Axes(("s",), BY_TOKEN)

    def _among_keys(self, call: Call, plain: Pairwise, rows: int) -> Pairwise:
        """The attention of the last `rows` keys to all of them."""
        xp, k, key_mask = call.backend.xp, plain.k, plain.key_mask
        own_mask = None if key_mask is None else key_mask[:, k.shape[2] - rows :]
        q = hide(xp, last_tokens(k, rows), own_mask)
        q = repeat_heads(xp, q, math.lcm(k.shape[1], plain.v.shape[1]))
        return plain._replace(q=q, query_start=k.shape[2] - rows, dropout=None)

    def centre(self, call: Call, plain: Pairwise, s: Array, rows: int) -> Results:
        xp, heads = call.backend.xp, plain.q.shape[1]
        means = call.pairwise(self._among_keys(call, plain, rows))
        v = repeat_heads(xp, last_tokens(plain.v, rows), heads)
        return v - s[:, None, None] * repeat_heads(xp, means.out, heads), *means

    def centre_backward(
        self, call: Call, plain: Pairwise, s: Array, kept: Results, d: Array, wanted: frozenset[str]
    ) -> Gradients:
        xp, (q, k, v), means = call.backend.xp, plain[:3], Attended(*kept)
        among = self._among_keys(call, plain, k.shape[2])
        d_means = sum_heads(xp, -s[:, None, None] * d, among.q.shape[1])
        dq, dk, dv = call.data_gradients(among, means, d_means)
        found = {"k": dk + sum_heads(xp, dq, k.shape[1]), "v": sum_heads(xp, d, v.shape[1]) + dv}
        if "s" in wanted:
            own_means = repeat_heads(xp, means.out, q.shape[1])
            found["s"] = -xp.sum(pulled(xp, d, own_means), axis=(0, 2, 3))
        return found
