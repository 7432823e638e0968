"""The operations of users' rules."""

from dataclasses import dataclass, replace

from arrayattn._calls.cache import Cache
from arrayattn._calls.call import Call, Results
from arrayattn._engines.arrays import cast, working_dtype
from arrayattn._mechanisms import spans
from arrayattn._mechanisms.pairwise import Layout, PairwiseOperation
from arrayattn._rules.differences import SIDES, SUM_PARTS, low_part, sum_part
from arrayattn._rules.recording import across_gaps, formula_of, from_text, operands_of
from arrayattn_backends.formulas.graph import Formula
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.protocols import Arrays
from arrayattn_backends.spoiled import finite_part


@dataclass(frozen=True)
class Rule(PairwiseOperation):
    rule: str  # its recording

    def formula(self, timed: bool) -> Formula:
        return formula_of(self.rule, operands_of(self.operands), timed)

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        rule = self if cache.gaps is None else replace(self, rule=across_gaps(self.rule))
        return rule._decode(call, arrays, cache, from_text(self.rule).kinds)


class RuleInParts(Rule):
    """A rule with "span" or float64 operands, which reach the engine as their parts."""

    @property
    def _spans(self) -> list[str]:
        return [x.name for x in operands_of(self.operands) if x.kind == "span"]

    def _problem(
        self, call: Call, arrays: Arrays, layout: Layout, wide_out: bool, cache: Cache | None
    ) -> Pairwise:
        backend, given = call.backend, operands_of(self.operands)
        problem = super()._problem(call, arrays, layout, wide_out, cache)
        if call.impl == "blank":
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
            found |= _span_parts(call, problem, name, arrays[name], ordinary, cache)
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
                found[name] = spans.terms_gradient(call.backend, problem, arrays[name], *sides)
        return found


def _span_parts(
    call: Call, problem: Pairwise, name: str, terms: Array, ordinary: bool, cache: Cache | None
) -> Arrays:
    backend, start, q = call.backend, problem.query_start, problem.q
    if cache is None:
        at_keys = spans.sum_parts(backend, problem, terms, ordinary)
    else:
        at_keys = spans.continued_parts(backend, problem, terms, cache, name)
    if backend.owns(start):  # so that both sides' gradients come for each batch item
        at_keys = backend.xp.broadcast_to(at_keys, (q.shape[0], *at_keys.shape[1:]))
    at_queries = spans.at_positions(backend, at_keys, start, q.shape[2])
    return {
        sum_part(name, side, part): x[..., place]
        for side, x in zip(SIDES, (at_queries, at_keys), strict=True)
        for place, part in enumerate(SUM_PARTS[: x.shape[3]])
    }
