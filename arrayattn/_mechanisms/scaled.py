"""Scaled Attention (Teo and Nguyen 2024, arXiv 2406.13762).

Kernel PCA centres the values before attention mixes them. Here that centring, I − S, is learned.
"""

import math
from dataclasses import dataclass

from arrayattn._arguments import Arguments
from arrayattn._cache import Cache
from arrayattn._call import Call, mechanism
from arrayattn._engines.arrays import (
    cast,
    hide,
    last_tokens,
    repeat_heads,
    sum_heads,
    sum_to,
    widen,
)
from arrayattn._mechanisms.softmax import dot_product
from arrayattn._operation import Arrays, Operation
from arrayattn._options import flag, optional_scale
from arrayattn._routing import Engines
from arrayattn_backends.problems import Array, Attended, Pairwise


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
) -> Call:
    """softmax_attention(q, k, (I − S)·v).

    Args:
        s: with two or more axes, S itself: it broadcasts to (..., H, Nk, Nk), and entries that the
            masks forbid count as zero. A scalar, or (H,), gives S = s·softmax(scale·k·kᵀ) under
            the same masks, which is never built.

    The other arguments are those of `softmax_attention`.
    """
    arguments = Arguments(q=q, k=k, v=v)
    arguments.require_keys_and_values()
    is_matrix = getattr(s, "ndim", 0) >= 2
    if is_matrix:
        # Decoding passes all of S with each few tokens, so the operation checks its size.
        if s.shape[-2] != s.shape[-1]:
            raise ValueError(f"s has shape {tuple(s.shape)}; a matrix must end in (Nk, Nk)")
        arguments.per_pair("s", s, "float", rows=s.shape[-1])
    else:
        arguments.per_head("s", s)
    arguments.key_mask(key_mask)
    return Call(Scaled(optional_scale(scale), flag("causal", causal), is_matrix), arguments, impl)


@dataclass(frozen=True)
class Scaled(Operation):
    scale: float | None
    causal: bool
    is_matrix: bool

    differentiable = 4

    def _attention(self, q: Array, k: Array, v: Array, key_mask: Array | None) -> Pairwise:
        rule = dot_product(self.scale, k)
        return Pairwise(q, k, v, rule, None, 0 if self.causal else None, key_mask)

    def problem(self, engines: Engines, arrays: Arrays) -> Pairwise:
        q, k, v, s, key_mask = arrays
        if self.is_matrix and s.shape[3] != k.shape[2]:
            expected = (k.shape[2], k.shape[2])
            raise ValueError(f"s ends in shape {tuple(s.shape[2:])}; expected {expected}, (Nk, Nk)")
        return self._attention(q, k, v, key_mask)

    def _among_keys(
        self, engines: Engines, new_k: Array, k: Array, v: Array, key_mask: Array | None
    ) -> Pairwise:
        """The attention of the last keys, `new_k`, to all of them."""
        new_mask = None if key_mask is None else key_mask[:, k.shape[2] - new_k.shape[2] :]
        queries = repeat_heads(engines.xp, new_k, math.lcm(k.shape[1], v.shape[1]))
        # CuPy's `where` widens bfloat16, and a problem's data must have one dtype.
        queries = cast(engines.xp, hide(engines.xp, queries, new_mask), k.dtype)
        return self._attention(queries, k, v, key_mask)

    def _allowed(self, engines: Engines, s: Array, key_mask: Array | None) -> Array:
        """The last rows of S, with zeros where the masks forbid."""
        xp, (rows, keys) = engines.xp, s.shape[2:]
        if self.causal:
            position = xp.arange(keys, device=engines.backend.device(s))
            s = xp.where(position[keys - rows :, None] >= position[None, :], s, 0.0)
        if key_mask is not None:
            real = key_mask[:, None, keys - rows :, None] & key_mask[:, None, None, :]
            s = xp.where(real, s, 0.0)
        return s

    def _centre(self, engines: Engines, arrays: Arrays, rows: int) -> tuple[Array, Arrays]:
        """The last `rows` of (I − S)·v, and the attention among keys if there was one."""
        xp, (q, k, v, s, key_mask) = engines.xp, arrays
        heads = q.shape[1]
        if self.is_matrix:
            values = repeat_heads(xp, hide(xp, widen(xp, v), key_mask), heads)
            matrix = self._allowed(engines, cast(xp, last_tokens(s, rows), values.dtype), key_mask)
            return cast(xp, last_tokens(values, rows) - matrix @ values, v.dtype), ()
        smoothed = engines.pairwise(self._among_keys(engines, last_tokens(k, rows), k, v, key_mask))
        values = repeat_heads(xp, widen(xp, last_tokens(v, rows)), heads)
        means = repeat_heads(xp, widen(xp, smoothed.out), heads)
        return cast(xp, values - xp.reshape(s, (heads, 1, 1)) * means, v.dtype), smoothed

    def forward(self, engines: Engines, arrays: Arrays) -> Arrays:
        problem = self.problem(engines, arrays)
        centred, smoothed = self._centre(engines, arrays, problem.k.shape[2])
        return *engines.pairwise(problem._replace(v=centred)), centred, *smoothed

    def backward(self, engines: Engines, arrays: Arrays, results: Arrays, d_out: Array) -> Arrays:
        xp, (q, k, v, s, key_mask) = engines.xp, arrays
        problem = self._attention(q, k, results[3], key_mask)
        d = engines.pairwise_backward(problem, Attended(*results[:3]), d_out)
        d_centred, heads = widen(xp, d.v), q.shape[1]
        if self.is_matrix:
            values = repeat_heads(xp, hide(xp, widen(xp, v), key_mask), heads)
            matrix = self._allowed(engines, cast(xp, s, values.dtype), key_mask)
            ds = self._allowed(engines, sum_to(xp, -d_centred @ values.mT, tuple(s.shape)), None)
            return d.q, d.k, sum_heads(xp, d_centred - matrix.mT @ d_centred, v.shape[1]), ds

        smoothed, among = Attended(*results[4:]), self._among_keys(engines, k, k, v, key_mask)
        ds = -xp.sum(d_centred * repeat_heads(xp, widen(xp, smoothed.out), heads), axis=(0, 2, 3))
        d_means = sum_heads(xp, -s[:, None, None] * d_centred, among.q.shape[1])
        inner = engines.pairwise_backward(among, smoothed, cast(xp, d_means, v.dtype))
        dk = widen(xp, d.k) + widen(xp, inner.k) + sum_heads(xp, widen(xp, inner.q), k.shape[1])
        return d.q, dk, sum_heads(xp, d_centred, v.shape[1]) + widen(xp, inner.v), ds

    def decode(self, engines: Engines, arrays: Arrays, cache: Cache) -> Array:
        backend, (q, new_k, new_v, s, new_mask) = engines.backend, arrays
        length = cache.length + q.shape[2]
        if self.is_matrix:
            if length > s.shape[3]:
                raise ValueError(
                    f"s covers {s.shape[3]} tokens, so it cannot decode token {length}"
                )
            s = s[:, :, :length, :length]
        k, v = cache.extend(backend, "k", new_k), cache.extend(backend, "v", new_v)
        key_mask = cache.extend_mask(backend, new_mask, k)
        centred = self._centre(engines, (q, k, v, s, key_mask), rows=q.shape[2])[0]
        centred = cache.extend(backend, "centred", centred)
        return engines.pairwise(self._attention(q, k, centred, key_mask)).out
