"""AGF's penalty, which makes its factors behave like singular vectors.

A factor F is a softmax, so no entry of FᵀF is negative. Their sum is Σ_j (Σ_d F_jd)², and then

    Σ|FᵀF − I| = D + Σ_j (Σ_d F_jd)² − 2·Σ_d min(Σ_j F_jd², 1)

So the penalty takes O(N·D) time, and no matrix product.
"""

import math
from dataclasses import dataclass

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.call import Call, Operation, Results
from arrayattn._calls.public import mechanism
from arrayattn._engines.arrays import (
    at_least,
    cast,
    hide,
    lowest,
    nonzero,
    softmax,
    widen,
    working_dtype,
)
from arrayattn._engines.packed_blocks import PackedBlocks
from arrayattn._routing.choice import choose_tokenwise, tokenwise_impl
from arrayattn_backends.problems import Array, Cotangents, Gradients, Segments, SoftmaxFactor
from arrayattn_backends.protocols import Arrays, Backend
from arrayattn_backends.tiles import counted, gather


@mechanism
def agf_orthogonality(
    u: Array,
    k: Array,
    *,
    key_mask: Array | None = None,
    segments: Array | None = None,
    impl: str = "auto",
) -> Checked:
    """mean|UᵀU − I| + mean|RᵀR − I|, over heads and entries, with padded tokens left out.

    It gives one value for each batch item. Training adds it to the loss, with a weight between
    1e-4 and 0.5, so that U and R behave like singular vectors.

    Args:
        segments: as in `softmax_attention`. The value is then the mean over a row's documents,
            leaving out those that are all padding.
        impl: as in `softmax_attention`. The only kernel is for NumPy, torch and MLX on a CPU.
    """
    arguments = Arguments(u=u, k=k)
    arguments.require_same("width", "u", "k")
    by_token = key_mask is not None or segments is not None
    if by_token and arguments.length("u") > arguments.length("k"):
        arguments.require_same("length", "k", "u")
    arguments.key_mask(key_mask)
    arguments.segments(segments)
    return arguments.checked(Orthogonality(), tokenwise_impl(arguments.backend, impl))


class _Factor:
    """U or R in array operations. Its methods mirror the kernel's."""

    def __init__(self, backend: Backend, problem: SoftmaxFactor) -> None:
        self.backend, self.problem, xp = backend, problem, backend.xp
        x = hide(xp, widen(xp, problem.x), problem.key_mask, -math.inf)
        if problem.segments is not None:
            self.documents = PackedBlocks(backend, problem.segments.first[:, None, :, None])
        if problem.over_tokens and problem.segments is not None:
            peak = at_least(xp, self.documents.reduce(xp.maximum, x), lowest(xp, x.dtype))
            weights = xp.exp(x - peak)
            self.value = weights / nonzero(xp, self._over_tokens(weights))
        else:
            self.value = softmax(xp, x, -2 if problem.over_tokens else -1)
        self.rows = xp.sum(self.value, axis=-1, keepdims=True)
        self.squares = self._over_tokens(self.value * self.value)

    def _over_tokens(self, x: Array) -> Array:
        xp = self.backend.xp
        if self.problem.segments is None:
            return xp.sum(x, axis=-2, keepdims=True)
        return self.documents.reduce(xp.add, x)

    def excess(self) -> Array:
        xp, segments = self.backend.xp, self.problem.segments
        diagonal = xp.sum(xp.where(self.squares > 1, 1.0, self.squares), axis=-1)
        if segments is not None:  # every token holds its document's
            diagonal = xp.where(_opens(self.backend, segments)[:, None, :], diagonal, 0.0)
        return xp.sum(self.rows[..., 0] ** 2, axis=-1) - 2 * xp.sum(diagonal, axis=-1)

    def gradient(self, d_excess: Array) -> Array:
        xp, factor = self.backend.xp, self.value
        d_factor = (xp.sign(self.squares - 1) - 1) * factor
        if self.problem.over_tokens:
            d_factor = d_factor + self.rows
            mean = self._over_tokens(factor * d_factor)
        else:  # which cancels anything that a whole row shares
            mean = xp.sum(factor * d_factor, axis=-1, keepdims=True)
        return (2 * d_excess)[:, :, None, None] * factor * (d_factor - mean)


def _opens(backend: Backend, segments: Segments) -> Array:
    """Whether each token is the first of its document."""
    places = counted(backend, 0, segments.first.shape[1], segments.first)
    return cast(backend.xp, segments.first, places.dtype) == places


def _documents(backend: Backend, keys: SoftmaxFactor, dtype: object) -> Array:
    """How many documents of each row have an unmasked token, or one if none has."""
    xp, segments, key_mask = backend.xp, keys.segments, keys.key_mask
    if segments is None:
        return 1
    if key_mask is None:
        counts = _opens(backend, segments)
    else:
        live = xp.astype(key_mask, backend.index_dtype)
        earlier = xp.cumulative_sum(live, axis=1) - live
        counts = key_mask & (earlier == gather(backend, earlier, segments.first))
    return nonzero(xp, xp.sum(xp.astype(counts, dtype), axis=1))


def _entries(x: Array) -> int:
    """The divisor of a batch item's mean, such that the mean of nothing is zero."""
    return max(x.shape[1] * x.shape[3] ** 2, 1)


@dataclass(frozen=True)
class Orthogonality(Operation):
    def problem(self, call: Call, arrays: Arrays) -> SoftmaxFactor:
        return SoftmaxFactor(arrays["k"], True, arrays.get("key_mask"), call.segments(arrays))

    def _factors(self, call: Call, arrays: Arrays) -> dict[str, SoftmaxFactor]:
        """U's tokens are the last of R's."""
        xp, keys = call.backend.xp, self.problem(call, arrays)
        (_, _, key_mask, segments), extra = keys, keys.x.shape[2] - arrays["u"].shape[2]
        if key_mask is not None:
            key_mask = key_mask[:, extra:]
        if segments is not None and extra:
            first, stop = (edge[:, extra:] - extra for edge in segments)
            segments = Segments(xp.where(first < 0, xp.zeros_like(first), first), stop)
        return {"u": SoftmaxFactor(arrays["u"], False, key_mask, segments), "k": keys}

    def _excess(self, call: Call, problem: SoftmaxFactor) -> Array:
        """Summed over the heads."""
        kernel = choose_tokenwise(call.backend, call.impl, problem)[0]
        if call.blank or 0 in problem.x.shape:
            return 0.0
        excess = kernel.gram_forward(problem) if kernel else _Factor(call.backend, problem).excess()
        return call.backend.xp.sum(excess, axis=1)

    def forward(self, call: Call, arrays: Arrays) -> Results:
        backend, xp, factors = call.backend, call.backend.xp, self._factors(call, arrays)
        dtype, device = working_dtype(xp, arrays["u"].dtype), backend.device(arrays["u"])
        documents = _documents(backend, factors["k"], dtype)
        penalty = xp.zeros(arrays["u"].shape[:1], dtype=dtype, device=device)
        for problem in factors.values():
            _, heads, _, width = problem.x.shape
            error = heads * width + self._excess(call, problem) / documents
            penalty = penalty + error / _entries(problem.x)
        return [cast(xp, penalty, arrays["u"].dtype)]

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        backend, factors, gradients = call.backend, self._factors(call, arrays), {}
        d_out = widen(backend.xp, cotangents.out)
        d_out = d_out / _documents(backend, factors["k"], d_out.dtype)
        for name, problem in factors.items():
            if name not in cotangents.wanted or call.blank or 0 in problem.x.shape:
                continue
            d_excess = d_out[:, None] / _entries(problem.x)
            if kernel := choose_tokenwise(backend, call.impl, problem)[0]:
                gradients[name] = kernel.gram_backward(problem, d_excess)
            else:
                gradients[name] = _Factor(backend, problem).gradient(d_excess)
        return gradients
