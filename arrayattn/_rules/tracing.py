"""Runs a score rule once on stand-ins for its values, and records what it does with them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from arrayattn._rules.recording import Recording, formula_of, operands_of
from arrayattn._rules.tape import Namespace, RuleError, Tape, Traced, pruned
from arrayattn_backends.formulas.graph import Formula

_FIELDS = {
    **dict.fromkeys(["dot", "score", "query_norm2", "key_norm2", "lag"], "float"),
    **dict.fromkeys(["query_index", "key_index", "width"], "int"),
}
_INDICES = [("pair", "query_index"), ("pair", "key_index")]
_OF_A_DIFFERENCE = ("subtract", "less", "less_equal", "equal", "not_equal")


class _PairTape(Tape):
    on_length = (
        "Compute what depends on one token or one lag beforehand, and pass it as a "
        '"query", "key" or "lag" operand'
    )
    on_arrays = 'score_rule(table="lag")'
    on_indexing = (
        "A score rule sees single numbers, and an operand's kind picks its entry: "
        '"head", "batch", "query", "key", "pair" or, for a table, a "lag" operand'
    )
    on_mistakes = "A rule works on single numbers, with operators and the functions of xp"

    def apply(self, op: str, *given: Any) -> Traced:
        steps = [self.traced(x)._step for x in given]
        if op in _OF_A_DIFFERENCE and steps in (_INDICES, _INDICES[::-1]):
            # What depends on the indices' difference alone is then computed once a lag.
            offset = self.input("pair", "offset", "int")
            difference = offset if steps == _INDICES else -offset
            return difference if op == "subtract" else self.apply(op, difference, 0)
        return super().apply(op, *given)


class Pair:
    """A rule's `pair`."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise RuleError(
                f"pair has no {name}; it has {', '.join(_FIELDS)}. Pass anything else as an operand"
            )
        return self._tape.input("pair", name, _FIELDS[name])


def trace(
    function: Callable[..., Any],
    name: str,
    kinds: dict[str, str],
    *,
    softmax: bool = True,
    built_in: bool = False,
) -> Recording:
    """Record `function(xp, pair, **operands)`."""
    tape = _PairTape()
    operands = {operand: tape.input("operand", operand, "bool") for operand in kinds}
    with tape.recording(name, function):
        returned = function(Namespace(tape), Pair(tape), **operands)
        parts = list(returned) if isinstance(returned, tuple) else [returned]
        if returned is None or len(parts) not in ((1, 2) if softmax else (1,)):
            expected = "a logit, or (logit, gain)" if softmax else "one weight, with softmax=False"
            raise RuleError(f"it must return {expected}")
        results = [tape.traced(x)._index for x in parts]
    steps, results = pruned([x._step for x in tape.values.values()], results)
    logit, gain = [*results, None][:2] if softmax else (None, results[0])
    return Recording(name, kinds, steps, logit, gain, built_in)


@cache
def own_formula(rule: Callable[..., Any], described: str, timed: bool, **fixed: bool) -> Formula:
    """The formula of one of our rules, which is traced when it is first used."""
    operands = operands_of(described)
    kinds = {operand.name: operand.kind for operand in operands}
    recording = trace(partial(rule, **fixed), rule.__name__, kinds, built_in=True)
    return formula_of(recording.as_text(), operands, timed)
