"""The operations of users' rules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from arrayattn._calls.cache import Cache
from arrayattn._calls.call import Call, Results
from arrayattn._engines.arrays import cast, working_dtype
from arrayattn._mechanisms import spans
from arrayattn._mechanisms.pairwise import Layout, PairwiseOperation
from arrayattn._routing.dispatch import NUMPY
from arrayattn._rules.differences import SIDES, SUM_PARTS, low_part, sum_part
from arrayattn._rules.recording import across_gaps, formula_of, from_text, operands_of
from arrayattn_backends.formulas.graph import Formula
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.protocols import Arrays, Backend
from arrayattn_backends.spoiled import finite_part, is_at_hand


@dataclass(frozen=True)
class ScoreRule(PairwiseOperation):
    rule: str  # its recording

    def formula(self, timed: bool) -> Formula:
        return formula_of(self.rule, operands_of(self.operands), timed)

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        rule = self if cache.gaps is None else replace(self, rule=across_gaps(self.rule))
        return rule._decode(call, arrays, cache, from_text(self.rule).kinds)


class ScoreRuleInParts(ScoreRule):
    """A rule with "span" or float64 operands, which reach the engine as their parts."""

    @property
    def _spans(self) -> list[str]:
        return [x.name for x in operands_of(self.operands) if x.kind == "span"]

    def _problem(
        self, call: Call, arrays: Arrays, layout: Layout, wide_out: bool, cache: Cache | None
    ) -> Pairwise:
        backend, given = call.backend, operands_of(self.operands)
        problem = super()._problem(call, arrays, layout, wide_out, cache)
        if call.blank:
            return problem
        # A cache has to hold every part, since any later token may need them.
        ordinary = cache is None and all(
            spans.known_ordinary(backend, arrays[x]) for x in self._spans
        )
        formula = formula_of(self.rule, given, problem.key_times is not None, ordinary)
        names = [x.name for x in formula.operands]
        found = dict(zip((x.name for x in problem.formula.operands), problem.operands, strict=True))
        for name, kind, _ in (x for x in given if x.type == "wide"):
            xp, x, is_split = backend.xp, arrays[name], low_part(name) in names
            if is_split or kind != "pair":  # a kernel may read a dense one where it lies
                found[name] = high = cast(xp, x, working_dtype(xp, problem.q.dtype))
            if is_split:
                low = finite_part(xp, x - xp.astype(high, x.dtype))
                found[low_part(name)] = xp.astype(low, high.dtype)
        for name in self._spans:
            parts = partial(_span_parts, name=name, ordinary=ordinary, cache=cache)
            if cache is None:
                found |= _on_host_if_quicker(call, parts, problem, arrays[name])
            else:
                found |= parts(backend, problem, arrays[name])
        return problem._replace(formula=formula, operands=tuple(found[name] for name in names))

    def _engine_gradients(
        self, call: Call, arrays: Arrays, problem: Pairwise, attended: Attended, start: Cotangents
    ) -> Gradients:
        # The high parts carry the whole gradient.
        highs = {
            name: [sum_part(name, side, "high") for side in SIDES]
            for name in self._spans
            if name in start.wanted
        }
        read = {x.name for x in problem.formula.operands}
        parts = (x for both in highs.values() for x in both if x in read)
        wanted = start.wanted.difference(highs).union(parts)
        found = call.pairwise_backward(problem, attended, start._replace(wanted=wanted))
        for name, both in highs.items():
            if found.keys() & both:
                sides = (found.pop(x, None) for x in both)
                gradient = partial(_span_gradient, name=name)
                found |= _on_host_if_quicker(call, gradient, problem, arrays[name], *sides)
        return found


def _on_host_if_quicker(
    call: Call, work: Callable[..., Arrays], problem: Pairwise, *arrays: Array | None
) -> Arrays:
    """`work(backend, problem, *arrays)`, by NumPy where a library's small operations would show."""
    backend, q = call.backend, problem.q
    is_plain = problem.segments is None and isinstance(problem.query_start, int)
    if backend.is_quicker_in_numpy and not call.traced and is_plain and is_at_hand(backend, q):
        given = (problem.key_mask, *arrays)
        copies = [x if x is None else backend.host_copy(x) for x in given]
        if all(x is None or y is not None for x, y in zip(given, copies, strict=True)):
            like = np.empty((*q.shape[:3], 0), np.float64 if q.dtype.itemsize == 8 else np.float32)
            with np.errstate(all="ignore"):
                found = work(NUMPY, problem._replace(q=like, key_mask=copies[0]), *copies[1:])
            return {name: backend.xp.asarray(x, device=q.device) for name, x in found.items()}
    return work(backend, problem, *arrays)


def _span_gradient(backend: Backend, problem: Pairwise, *arrays: Array, name: str) -> Arrays:
    return {name: spans.terms_gradient(backend, problem, *arrays)}


def _span_parts(
    backend: Backend,
    problem: Pairwise,
    terms: Array,
    name: str,
    ordinary: bool,
    cache: Cache | None,
) -> Arrays:
    start, q = problem.query_start, problem.q
    if cache is None:
        at_keys = spans.sum_parts(backend, problem, terms, ordinary)
    else:
        at_keys = spans.continued_parts(backend, problem, terms, cache, name)
    found = {}
    for part, x in zip(SUM_PARTS, at_keys, strict=False):
        if backend.owns(start):  # so that both sides' gradients come for each batch item
            x = backend.xp.broadcast_to(x, (q.shape[0], *x.shape[1:]))
        found[sum_part(name, "key", part)] = own = x[..., 0]
        if not isinstance(start, int) or (start, q.shape[2]) != (0, x.shape[2]):
            own = spans.at_positions(backend, x, start, q.shape[2])[..., 0]
        found[sum_part(name, "query", part)] = own
    return found
