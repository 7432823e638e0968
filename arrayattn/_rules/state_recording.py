"""A traced state rule, and the recurrence that it becomes once its operands' types are known.

Like a score rule's recording it is JSON, so it crosses `torch.compile` and `torch.export` as text.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from arrayattn._rules.arithmetic import ON_CONDITIONS, converted, operate
from arrayattn._rules.tape import Step, pruned
from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.graph import ACROSS, AXES, Node, Operand
from arrayattn_backends.formulas.recurrence import (
    CARRIED,
    WIDTHS,
    Basis,
    Recurrence,
    Role,
    read_leaf,
    token_leaf,
)

DATA = {"q": "like_k", "k": "like_k", "v": "like_v"}

ON_BOOLEAN_MATRICES = (
    "it takes + or @ of boolean matrices, which NumPy sums with `or`. Multiply one by 1.0 to count"
)


class StateRecording(NamedTuple):
    """Steps are ("constant", x), ("operand", name), ("width", axis), ("read", n), (op, *steps)."""

    name: str
    kinds: dict[str, str]  # of the operands after q, k and v, in order
    steps: list[Step]
    terms: list[tuple[str, int, int]]  # a role, and its step
    output: int
    never_all_boolean: Sequence[Sequence[str]] = ()  # or it would sum boolean matrices

    def as_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @property
    def shaping_state(self) -> frozenset[str]:
        """The arrays that the new state depends on."""
        needed = [step for role, _, step in self.terms if role not in ("before", "after")]
        return frozenset(x[1] for x in pruned(self.steps, needed)[0] if x[0] == "operand")


def on_token(op: str, args: list[Node]) -> Node:
    """What NumPy's function would give, except that every number is a float or a condition."""
    if op == "as_float":
        return _as_float(args[0])
    if op == "dot":  # that of two conditions is one too
        product = on_token("multiply", args)
        total = on_token(f"sum_{product.scope}", [product])
        return converted(total, "bool") if product.type == "bool" else total
    if op == "series":
        return graph.apply(op, _as_float(args[0]), args[1])
    if op in ACROSS:
        axis = op.removeprefix("sum_") if op.startswith("sum") else "like_k"
        args = [_as_float(x) if op.startswith("spread") else _spread(x, axis) for x in args]
        return graph.apply(op, *args)
    first = int(op == "where")
    if op not in (*ON_CONDITIONS, "where") or any(x.type != "bool" for x in args[first:]):
        args = [*args[:first], *map(_as_float, args[first:])]
    if (axis := graph.joint_scope(args)) in AXES:
        args = [_spread(x, axis) if x.type == "float" and x.op != "constant" else x for x in args]
    found = operate(op, *args)
    # A vector stays one, even where it turns out not to depend on the features.
    is_lost = axis in AXES and found.scope != axis
    return converted(_spread(found, axis), found.type) if is_lost else found


def _as_float(x: Node) -> Node:
    return converted(x, "float")


def _spread(x: Node, axis: str) -> Node:
    return _as_float(x) if x.scope == axis else graph.apply(f"spread_{axis}", _as_float(x))


@lru_cache(maxsize=256)
def state_recording(text: str) -> StateRecording:
    return StateRecording(*json.loads(text))


@lru_cache(maxsize=512)
def recurrence_of(text: str, given: tuple[Operand, ...], basis: Basis = ()) -> Recurrence:
    """The recurrence for these operands, which follow q, k and v."""
    recording = state_recording(text)
    operands = (*(Operand(name, kind, "float") for name, kind in DATA.items()), *given)
    places = {operand.name: place for place, operand in enumerate(operands)}
    for names in recording.never_all_boolean:
        if all(operands[places[name]].type == "bool" for name in names):
            raise TypeError(
                f"{recording.name} was given booleans for {', '.join(names)}: {ON_BOOLEAN_MATRICES}"
            )
    nodes: list[Node] = []
    for op, *args in recording.steps:
        if op == "constant":
            nodes.append(graph.constant(args[0]))
        elif op == "operand":
            nodes.append(token_leaf(operands, places[args[0]]))
        elif op in ("width", "read"):
            nodes.append(WIDTHS[args[0]] if op == "width" else read_leaf(args[0]))
        else:
            try:
                nodes.append(on_token(op, [nodes[index] for index in args]))
            except TypeError as error:
                floats = ", ".join(x.name for x in given if x.type == "float")
                raise TypeError(
                    f"{recording.name} was given floats for {floats}: {error}"
                ) from None

    def term(role: str, x: Node) -> Node:
        if role == "decay":
            return _as_float(x)
        return _spread(x, "like_v" if role == "value" else "like_k")

    terms = {Role(role, n): term(role, nodes[step]) for role, n, step in recording.terms}
    carries = any(step[0] in CARRIED for step in recording.steps)
    output = _spread(nodes[recording.output], "like_v")
    return Recurrence(recording.name, operands, terms, output, carries, basis)
