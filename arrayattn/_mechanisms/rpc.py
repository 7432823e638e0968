"""RPC-Attention (Teo and Nguyen 2024, arXiv 2406.13762).

Attention projects onto the keys' principal components, so corrupt keys corrupt it. Principal
Attention Pursuit splits K into a low-rank L and a sparse S by ADMM, with attention in place of the
SVD. From L = Z = 0, where Z is the multiplier over the penalty:

    S = shrink(K − L + Z, t)
    C = K − S − Z
    L = softmax_attention(C, C, V)
    Z = Z + K − L − S

Iteration amplifies rounding, so all of it runs in the working dtype.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.cache import Cache
from arrayattn._calls.call import Call, Operation, Results
from arrayattn._calls.operands import add_dropout
from arrayattn._calls.options import choice, count, flag, number, optional_scale
from arrayattn._calls.public import mechanism
from arrayattn._engines.arrays import cast, hide, nonzero, pulled, sum_to, widen
from arrayattn._engines.documents import running_sums, totals
from arrayattn._mechanisms.softmax import plain_softmax
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Dropout,
    Gradients,
    Pairwise,
    Pursued,
    Pursuit,
)
from arrayattn_backends.protocols import Arrays, PursuitKernel
from arrayattn_backends.spoiled import finite_part, known_finite

RULES = ("released", "admm")
MOST_ITERATIONS = 10_000  # the paper uses up to 6, and a backward keeps three arrays for each


@mechanism
def rpc_attention(
    k: Array,
    v: Array,
    *,
    iterations: int = 4,
    lam: float = 4.0,
    rule: str = "released",
    scale: float | None = None,
    causal: bool = False,
    key_mask: Array | None = None,
    impl: str = "auto",
    segments: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
) -> Checked:
    """The low-rank part L that `iterations` of Principal Attention Pursuit find.

    Args:
        k, v: both (..., H, N, D). The attention is symmetric, so there are no queries.
        iterations: at most 10,000.
        lam: the weight of sparsity.
        rule: how the threshold t follows from m, the mean of |k| over a head's unmasked tokens.
            "released" is lam·H/(4m), as in the authors' current code, so it depends on the number
            of heads. "admm" is 4·lam·m, as in principal component pursuit.
        causal: row i also takes m from the tokens up to i. This is not in the paper.
        segments: each document has a threshold of its own.
        dropout: each iteration drops independently.
        scale, key_mask, impl, seed: as in `softmax_attention`.
    """
    arguments = Arguments(k=k, v=v)
    arguments.require_same_shape("k", "v")
    arguments.require_keys_and_values()
    arguments.key_mask(key_mask)
    arguments.segments(segments)
    operation = Rpc(
        iterations=count("iterations", iterations, most=MOST_ITERATIONS),
        lam=number("lam", lam, least=0),
        released=choice("rule", rule, RULES) == "released",
        scale=optional_scale(scale),
        causal=flag("causal", causal),
        dropout=add_dropout(arguments, dropout, seed),
    )
    return arguments.checked(operation, impl)


def shrink(xp: Any, x: Array, threshold: Array) -> Array:
    """sign(x)·max(|x| − threshold, 0)."""
    return x - xp.minimum(xp.maximum(x, -threshold), threshold)


def _add_into(own: Array, x: Array) -> Array:
    """Add in place: a fresh array would cost more than the sum."""
    own += x
    return own


def pursuit_forward(xp: Any, step: Pursuit) -> tuple[Array, Array]:
    """C, and Z + K − S: the next Z, pending the subtraction of the next L."""
    k, low, pending, threshold = step
    if low is None:
        cleaned = k - shrink(xp, k, threshold)
        return cleaned, cleaned
    z = pending - low
    kept = k - shrink(xp, k - low + z, threshold)
    return kept - z, kept + z


def pursuit_backward(xp: Any, step: Pursuit, d_cleaned: Array, d_next: Array | None) -> Pursuit:
    k, low, pending, threshold = step
    x = k if low is None else k - low + (pending - low)
    d_kept = d_cleaned if d_next is None else d_cleaned + d_next
    dx = xp.where(xp.abs(x) > threshold, -d_kept, 0.0)
    d_threshold = sum_to(xp, xp.where(x < 0, dx, -dx), tuple(threshold.shape))
    if low is None:
        return Pursuit(d_kept + dx, None, None, d_threshold)
    dz = dx - d_cleaned if d_next is None else dx - d_cleaned + d_next
    return Pursuit(d_kept + dx, -dx - dz, dz, d_threshold)


class _Kept(NamedTuple):
    """What the backward needs of one iteration."""

    cleaned: Array  # C
    low: Array  # L, with its softmax's statistics
    peak: Array
    total: Array
    pending: Array


@dataclass(frozen=True)
class Rpc(Operation):
    iterations: int
    lam: float
    released: bool
    scale: float | None
    causal: bool
    dropout: float

    def problem(self, call: Call, arrays: Arrays) -> Pairwise:
        xp, key_mask = call.backend.xp, arrays.get("key_mask")
        k, v = hide(xp, widen(xp, arrays["k"]), key_mask), widen(xp, arrays["v"])
        segments = call.segments(arrays)
        dropout = Dropout(self.dropout, arrays["seed"]) if self.dropout else None
        return plain_softmax(k, k, v, self.scale, self.causal, key_mask, segments, dropout)

    def _magnitudes(self, call: Call, problem: Pairwise) -> tuple[Array, Array]:
        """Σ|K| and its number of entries, for the document or, if causal, up to each row."""
        backend, xp, k = call.backend, call.backend.xp, problem.k
        if problem.key_mask is None:
            real = xp.ones((1, 1, k.shape[2], 1), dtype=k.dtype, device=backend.device(k))
        else:
            real = xp.astype(problem.key_mask, k.dtype)[:, None, :, None]
        add_up = partial(
            running_sums if self.causal else totals, backend, segments=problem.segments
        )
        return add_up(xp.sum(xp.abs(k), axis=3, keepdims=True)), add_up(real) * k.shape[3]

    def _weight(self, heads: int) -> float:
        """The threshold is this over the mean of |K| by the released rule, and else times it."""
        return self.lam * heads / 4 if self.released else 4 * self.lam

    def _threshold(self, xp: Any, size: Array, entries: Array) -> Array:
        mean, largest = nonzero(xp, size) / nonzero(xp, entries), float(xp.finfo(size.dtype).max)
        weight = self._weight(size.shape[1])
        threshold = weight / mean if self.released else weight * mean
        return xp.where((size == 0) | (threshold > largest), largest, threshold)

    def pursue(
        self,
        call: Call,
        problem: Pairwise,
        magnitudes: tuple[Array, Array] | None = None,
        with_earlier: Callable[[int, Pairwise], Pairwise] = lambda _, attention: attention,
    ) -> Iterator[tuple[Pairwise, Attended, Array]]:
        """Each iteration's attention over the cleaned keys, its result L, and the pending Z.

        Decoding gives the `magnitudes` so far, and adds the earlier tokens to each attention.
        """
        xp, fused = call.backend.xp, call.kernel(problem).pursuit
        clean = partial(pursuit_forward, xp) if fused is None else fused.pursuit_forward
        threshold = self._threshold(xp, *(magnitudes or self._magnitudes(call, problem)))
        low = pending = None
        for index in range(self.iterations):
            cleaned, pending = clean(Pursuit(problem.k, low, pending, threshold))
            attention = with_earlier(index, _attention(problem, cleaned, index))
            attended = call.pairwise(attention)
            low = attended.out
            yield attention, attended, pending

    def _in_one_call(
        self, call: Call, problem: Pairwise, keeps: bool
    ) -> tuple[PursuitKernel, Pursued] | None:
        """The kernel that can run all the iterations itself, and its problem."""
        fused = call.kernel(problem).pursuit
        if fused is None or problem.segments is not None or problem.dropout is not None:
            return None
        if keeps and self.iterations > fused.most_kept_iterations:
            return None
        weight = self._weight(problem.k.shape[1])
        return fused, Pursued(problem, self.iterations, weight, self.released)

    def output(self, call: Call, arrays: Arrays) -> Results:
        problem = self.problem(call, arrays)
        if whole := self._in_one_call(call, problem, keeps=False):
            low = whole[0].pursuit_output(whole[1])
        else:
            for _, attended, _ in self.pursue(call, problem):
                low = attended.out
        return [cast(call.backend.xp, low, arrays["k"].dtype)]

    def forward(self, call: Call, arrays: Arrays) -> Results:
        problem, saved = self.problem(call, arrays), list[Array]()
        if whole := self._in_one_call(call, problem, keeps=True):
            saved += whole[0].pursuit_kept(whole[1])
        else:
            for attention, attended, pending in self.pursue(call, problem):
                saved += [attention.k, *attended, pending]  # a _Kept
        last = _Kept(*saved[-len(_Kept._fields) :])
        return cast(call.backend.xp, last.low, arrays["k"].dtype), *saved

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        backend, xp, problem = call.backend, call.backend.xp, self.problem(call, arrays)
        if whole := self._in_one_call(call, problem, keeps=True):
            dk, dv = whole[0].pursuit_gradients(whole[1], results[1:], cotangents.out)
            return {"k": hide(xp, dk, problem.key_mask), "v": dv}
        fused = call.kernel(problem).pursuit
        unclean = partial(pursuit_backward, xp) if fused is None else fused.pursuit_backward
        k, (size, entries) = problem.k, self._magnitudes(call, problem)
        threshold = self._threshold(xp, size, entries)
        fields = len(_Kept._fields)
        steps = [_Kept(*results[i : i + fields]) for i in range(1, len(results), fields)]

        d_low, d_pending = widen(xp, cotangents.out), None
        sums: list[Array] = []
        for index in reversed(range(self.iterations)):
            cleaned, *attended, _ = steps[index]
            attention = _attention(problem, cleaned, index)
            dq, dk, dv = call.data_gradients(attention, Attended(*attended), d_low)
            before = steps[index - 1]
            low, pending = (before.low, before.pending) if index else (None, None)
            step = Pursuit(k, low, pending, threshold)
            dk, d_low, d_pending, d_threshold = unclean(step, _add_into(dq, dk), d_pending)
            shares = [dk, dv, d_threshold]
            sums = list(map(_add_into, sums, shares)) if sums else shares
            del dq, dk, dv, shares  # so that the next iteration can reuse their memory

        dk, dv, d_threshold = sums
        # t is a multiple of Σ|K| or of its reciprocal.
        d_size = pulled(xp, d_threshold, threshold / nonzero(xp, -size if self.released else size))
        if self.causal:
            d_size = running_sums(backend, d_size, problem.segments, reverse=True)
        elif problem.segments is not None:
            d_size = totals(backend, d_size, problem.segments)
        if not known_finite(backend, size):
            k = finite_part(xp, k)
        return {"k": hide(xp, _add_into(dk, d_size * xp.sign(k)), problem.key_mask), "v": dv}

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        backend, xp, new = call.backend, call.backend.xp, self.problem(call, arrays)
        size, entries = self._magnitudes(call, new)
        # They are kept for each token, so that a state can be truncated.
        both = xp.concat([size, xp.broadcast_to(entries, size.shape)], axis=3)
        if cache.length:
            both = both + cache.runs["magnitudes"].view()[:, :, -1:, :]
        cache.extend(backend, "magnitudes", both)
        v = cache.extend(backend, "v", new.v)
        key_mask = cache.extend_mask(backend, new.key_mask, v)

        def with_earlier(index: int, attention: Pairwise) -> Pairwise:
            keys = cache.extend(backend, f"cleaned {index}", attention.k)
            return attention._replace(k=keys, v=v, key_mask=key_mask, query_start=cache.length)

        for _, attended, _ in self.pursue(call, new, (both[..., :1], both[..., 1:]), with_earlier):
            low = attended.out
        return [cast(xp, low, arrays["k"].dtype)]


def _attention(problem: Pairwise, cleaned: Array, iteration: int) -> Pairwise:
    dropout = problem.dropout and Dropout(problem.dropout.rate, problem.dropout.seed + iteration)
    return problem._replace(q=cleaned, k=cleaned, dropout=dropout)
