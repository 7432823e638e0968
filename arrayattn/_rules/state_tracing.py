"""Runs a state rule once, on stand-ins for one token's arrays, and records its step."""

import math
from collections.abc import Callable
from typing import Any

from arrayattn._rules.state_algebra import Sum, is_same
from arrayattn._rules.state_arrays import Array, StateTape, shapes_text, users_line
from arrayattn._rules.state_decay import log_decay
from arrayattn._rules.state_recording import DATA, StateRecording
from arrayattn._rules.state_writes import writes_of
from arrayattn._rules.tape import FUNCTIONS, MOST_STEPS, Namespace, RuleError, Traced, pruned
from arrayattn_backends.formulas.graph import AXES

MOST_WRITES = MOST_READS = 16


class StateNamespace(Namespace):
    """A state rule's `xp`."""

    _names = (*FUNCTIONS, "outer", "sum", "diag", "eye")

    def __init__(self, tape: StateTape) -> None:
        super().__init__(tape)
        self._tape = tape

    def outer(self, a: Any, b: Any, /) -> Traced:
        return self._tape.outer(a, b)

    def sum(self, x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        return self._tape.sum(x, axis, keepdims)

    def diag(self, x: Any, /) -> Traced:
        vector = self._tape.array(x)
        if vector.axes != ("like_k",):
            raise RuleError("xp.diag takes a vector like k")
        return self._diagonal(vector.held, vector.boolean_if)

    def eye(self, size: Any, /) -> Traced:
        if size is not self._tape.width("like_k"):
            raise RuleError("a rule serves every width, so write xp.eye(k.shape[0])")
        return self._diagonal(self._tape.algebra.one)

    def _diagonal(self, entries: Traced, boolean_if: frozenset[str] | None = None) -> Array:
        terms = Sum(entries, (), "like_k", users_line())
        return Array(self._tape, terms, ("like_k", "like_k"), boolean_if)


def trace_state(
    function: Callable[..., Any],
    name: str,
    kinds: dict[str, str],
    namespace: type[StateNamespace] = StateNamespace,
) -> StateRecording:
    """Record `function(xp, state, q, k, v, **operands)`. Only users have a limit on steps."""
    tape = StateTape(MOST_STEPS if namespace is StateNamespace else math.inf)
    algebra = tape.algebra
    old = Sum(algebra.one, (), "like_v")

    def operand(name: str, kind: str) -> Array:
        # Only sure mistakes of type are errors, so an operand is taken for a boolean.
        type, boolean_if = ("float", None) if name in DATA else ("bool", frozenset([name]))
        held = tape.input("operand", name, type, kind if kind in AXES else "token")
        return Array(tape, held, (kind,) if kind in AXES else (), boolean_if)

    data = [operand(*x) for x in DATA.items()]
    operands = {name: operand(name, kind) for name, kind in kinds.items()}
    with tape.recording(name, function):
        returned = function(namespace(tape), Array(tape, old, AXES), *data, **operands)
        new, output = _state_and_output(tape, returned)
        tape.most_steps = math.inf  # the rest is our own work
        decay, writes = log_decay(algebra, new), writes_of(algebra, new)
        output = algebra.of_either_state(output, old, new)
        steps = [x._step for x in tape.values.values()]
        numbers = [x[1] for x in pruned(steps, [output._index])[0] if x[0] == "read"]
        if len(writes) > MOST_WRITES or len(numbers) > MOST_READS:
            raise RuleError(
                f"it writes {len(writes)} times a token and reads {len(numbers)} times, where "
                f"{MOST_WRITES} and {MOST_READS} are the limits. Spread the steps over more tokens"
            )

    terms = {("decay", 0): decay}
    for number, write in enumerate(writes):
        terms |= {(role, number): x for role, x in write._asdict().items()}
    for number, (vector, matrix) in enumerate(algebra.reads[x] for x in numbers):
        terms["before" if is_same(matrix, old) else "after", number] = vector
    present = {role: x._index for role, x in terms.items() if x is not None}
    steps = [
        ("read", numbers.index(x[1])) if x[0] == "read" and x[1] in numbers else x for x in steps
    ]
    steps, (result, *places) = pruned(steps, [output._index, *present.values()])
    roles = [(*role, place) for role, place in zip(present, places, strict=True)]
    never_all_boolean = sorted(map(sorted, tape.never_all_boolean))
    return StateRecording(name, kinds, steps, roles, result, never_all_boolean)


def _state_and_output(tape: StateTape, returned: Any) -> tuple[Sum, Traced]:
    expected = "it must return (state, output), with shapes (D, Dv) and (Dv,)"
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise RuleError(expected)
    state, output = map(tape.array, returned)
    if (state.axes, output.axes) != (AXES, ("like_v",)):
        raise RuleError(f"{expected}, not {shapes_text(state, output)}")
    return state.held, output.held
