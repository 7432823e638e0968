"""Causal AGF and causal linear attention, as rules of the recurrent engine.

The state sums exp(logit − peak)·v over the keys so far, with a peak and a total for each feature
carried beside it. The peak only keeps exponents small, so it can rise in steps, and then the state
hardly ever has to decay.
"""

from functools import lru_cache, partial
from typing import Any

from arrayattn._engines import factors
from arrayattn._rules.state_recording import recurrence_of
from arrayattn._rules.state_tracing import StateNamespace, trace_state
from arrayattn._rules.tape import Traced
from arrayattn_backends.formulas.graph import Operand
from arrayattn_backends.formulas.recurrence import Basis, Recurrence
from arrayattn_backends.problems import Array, Factorised, Recurrent

_PEAK_STEP = 16.0
_NO_KEYS = 2.0**-60  # stands for a total of zero; any other is at least exp(−_PEAK_STEP / 2)


def _rule(
    xp: Any,
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    polynomials: Basis | None,
    s: Array = None,
    theta: Array = None,
    live: Array = None,
) -> tuple[Array, Array]:
    logits = k
    if polynomials is None:
        logits = xp._with_slope(factors.log_feature(xp, k), k, factors.log_feature_slope(xp, k))
    if live is not None:
        logits, v = xp.where(live, logits, -xp.inf), xp.where(live, v, 0.0)
    level = _PEAK_STEP * xp.floor(logits * (1 / _PEAK_STEP) + 0.5)
    earlier = xp.earlier_peak(level)
    peak = xp.maximum(earlier, level)
    key = xp.exp(logits - peak)
    total = xp.running_total(earlier - peak, key)
    state = xp.exp(earlier - peak)[:, None] * state + xp.outer(key, v)
    if polynomials is None:
        # Without what all features share, a very negative peak adds to q without rounding.
        features, growth = factors.query_features(xp, q, peak - xp.max(peak, -1, True))
        left = factors.normalised(xp, xp._with_slope(features, q, features / growth), total)
    else:
        total = xp._with_slope(xp.maximum(total, _NO_KEYS), total, 1.0)
        left = factors.graph_filter_left(xp, q, s, theta, polynomials, total).value
    return state, left @ state


class _OwnNamespace(StateNamespace):
    """With the scans of `graph.ACROSS`, and what `factors` asks of an array library."""

    def earlier_peak(self, x: Traced) -> Traced:
        return self._apply("earlier_peak", x)

    def running_total(self, g: Traced, x: Traced) -> Traced:
        return self._apply("running_total", g, x)

    def series(self, table: Traced, x: Traced) -> Traced:
        return self._apply("series", table, x)

    def zero_row(self, x: Traced) -> float:
        return 0.0

    def max(self, x: Traced, axis: int, keepdims: bool) -> Traced:
        return self._apply("largest", x)

    def softmax(self, x: Traced, axis: int) -> Traced:
        powers = self.exp(x - self.max(x, axis, True))
        found: Traced = powers * (1 / self.sum(powers))
        return found

    def sigmoid(self, x: Traced) -> Traced:
        odds = self.exp(self.minimum(-x, 80.0))  # which float32 still holds
        value = 1 / (1 + odds)
        return self._with_slope(value, x, value * odds * value)


@lru_cache(maxsize=64)
def causal_formula(polynomials: Basis | None, is_masked: bool) -> Recurrence:
    operands = [Operand("s", "like_k", "float"), Operand("theta", "head", "float")]
    operands = operands * (polynomials is not None) + [Operand("live", "token", "bool")] * is_masked
    name = "linear_attention" if polynomials is None else "agf_attention"
    kinds = {x.name: x.kind for x in operands}
    recording = trace_state(partial(_rule, polynomials=polynomials), name, kinds, _OwnNamespace)
    return recurrence_of(recording.as_text(), tuple(operands), polynomials or ())


def as_recurrent(problem: Factorised) -> Recurrent:
    """The problem's causal form. It must have as many queries as keys."""
    q, k, v, graph_filter, key_mask, segments = problem
    operands = () if graph_filter is None else graph_filter[:2]
    if key_mask is not None:  # unlike the engine's own mask, it leaves the token's query
        operands = (*operands, key_mask[:, None, :])
    return Recurrent(
        q,
        k,
        v,
        formula=causal_formula(graph_filter and graph_filter.recurrence, key_mask is not None),
        operands=operands,
        heads=q.shape[1],
        state_heads=k.shape[1],
        wants_last=True,
        segments=segments,
    )
