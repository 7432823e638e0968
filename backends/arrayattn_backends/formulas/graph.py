"""An expression graph about one query and one key, or about one token of a recurrence.

Every node has a type, "float" (the working dtype), "int" (64 bits) or "bool", and no operation
mixes types. Its scope says what it depends on, and so how often it has to be computed.
"""

import hashlib
import math
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

HOISTED_SCOPES = ("head", "query", "key", "lag")  # a score rule's others are "constant" and "pair"
# A recurrence's values are numbers, of scope "constant" or "token", and vectors of these scopes.
AXES = ("like_k", "like_v")

# The operations mean what NumPy's functions of these names do. An integer divisor is never zero.
ON_NUMBERS = ("add", "subtract", "multiply", "remainder", "negative", "abs", "maximum", "minimum")
ON_FLOATS = (
    *("divide", "pow", "floor", "sqrt", "exp", "expm1", "log", "log1p", "logaddexp"),
    *("sin", "cos", "tanh"),
    "multiply_add",  # a·b + c, rounded once if the processor can
    "nonnegative",  # max(x, 0) to mend rounding, so the gradient passes through
)
ON_INTS = ("floor_divide", "bitwise_and", "bitwise_or", "bitwise_invert", "to_float")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
ON_BOOLS = ("logical_and", "logical_or", "logical_not")
OPERATIONS = (*ON_NUMBERS, *ON_FLOATS, *ON_INTS, *COMPARISONS, *ON_BOOLS, "where")

# Operations of a recurrence that are not elementwise, with the scope of their results.
ACROSS = {
    **{f"spread_{axis}": axis for axis in AXES},  # a number, for each feature
    **{f"sum_{axis}": "token" for axis in AXES},
    "largest": "token",  # of a vector like k. It only keeps exponents small, so it has no gradient
    # These run along a document, feature by feature. A recurrence has at most one of each.
    "earlier_peak": "like_k",  # the maximum of x before this token; no gradient either
    "running_total": "like_k",  # of (g, x): y = exp(g)·(the last y) + x; g gets no gradient
    "later_total": "like_k",  # of (g, dy): the gradient of that x
    # Σ_n table_n·T_n(x) in the recurrence's basis. As one operation it costs no more graph, and no
    # more compiled code, at a higher order.
    "series": "like_k",  # of (table, x)
    "series_slope": "like_k",
    "series_moments": "token",  # of (table, x, dy): the table's gradient, summed over everything
}

# These differ from a plain operation in their derivatives alone, and no plan holds one.
# with_slope(value, x, slope) is value, with that derivative in x and no other.
_PLAIN_TWINS = {"at_least": "maximum", "at_most": "minimum"}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Equal nodes are one object, so make them with `constant`, `leaf` and `apply`."""

    op: str
    type: str
    scope: str
    args: tuple["Node", ...] = ()
    value: Any = None  # a constant's number, or an operand's place among its formula's

    def __repr__(self) -> str:
        return f"<{self.scope} {self.type} {self.op}{'' if self.value is None else self.value}>"


_NODES: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def _shared(node: Node) -> Node:
    # repr tells 0.0 from −0.0, and makes NaN equal to itself.
    return _NODES.setdefault((node.op, node.type, node.scope, node.args, repr(node.value)), node)


def constant(value: bool | int | float) -> Node:
    return _shared(Node("constant", type(value).__name__, "constant", value=value))


def leaf(op: str, type: str, scope: str, value: Hashable = None) -> Node:
    return _shared(Node(op, type, scope, value=value))


TRUE, FALSE = constant(True), constant(False)
ZERO, ONE, MINUS_INFINITY = constant(0.0), constant(1.0), constant(-math.inf)

DOT = leaf("dot", "float", "pair")  # of the scaled and rotated query, and the rotated key
QUERY_NORM2 = leaf("query_norm2", "float", "query")  # of the same query
KEY_NORM2 = leaf("key_norm2", "float", "key")
OFFSET = leaf("offset", "int", "lag")  # the query's position less the key's
TIME_LAG = leaf("time_lag", "float", "pair")  # the query's time less the key's
WIDTH = leaf("width", "int", "head")


def joint_scope(nodes: Iterable[Node]) -> str:
    scopes = {node.scope for node in nodes} - {"constant"}
    if len(scopes) > 1:
        scopes -= {"head", "token"}
    return "constant" if not scopes else scopes.pop() if len(scopes) == 1 else "pair"


def apply(op: str, *args: Node) -> Node:
    """The operation's node, or a simpler one that has exactly the same value."""
    if op in ACROSS:
        return _shared(Node(op, "float", ACROSS[op], args))
    if (simpler := _simplified(op, args)) is not None:
        return simpler
    is_bool = op in COMPARISONS or op in ON_BOOLS
    kind = "bool" if is_bool else "float" if op == "to_float" else args[-1].type
    return _shared(Node(op, kind, joint_scope(args), args))


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    if all(x.op == "constant" for x in args):
        return constant(_folded(op, [np.asarray(x.value) for x in args]).item())
    if op == "where" and (args[0].op == "constant" or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if op == "logical_not" and args[0].op == op:
        return args[0].args[0]
    if op in ("logical_and", "logical_or"):
        neutral, decisive = (TRUE, FALSE) if op == "logical_and" else (FALSE, TRUE)
        for a, b in (args, args[::-1]):
            if a is neutral or a is b:
                return b
            if a is decisive or (a.op == "logical_not" and a.args[0] is b):
                return decisive
    return None


def _folded(op: str, values: list[Any]) -> Any:
    first = values[0]
    with np.errstate(all="ignore"):
        if op == "multiply_add":
            return first * values[1] + values[2]
        if op == "nonnegative":
            return np.maximum(first, 0.0)
        if op in ("to_float", "with_slope"):
            return first.astype(float)
        return getattr(np, _PLAIN_TWINS.get(op, op))(*values)


def in_order(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """All that the outputs need, each node after its arguments.

    A `known` node is listed, but not what it is made of.
    """
    listed: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready or node in known:
            listed[node] = None
        elif node not in listed:
            stack += [(node, True), *((x, False) for x in reversed(node.args))]
    return list(listed)


def rewritten(
    outputs: Iterable[Node], change: Callable[[Node, list[Node]], Node | None]
) -> dict[Node, Node]:
    """Each node's counterpart: `change(node, new arguments)`, or if None the same operation."""
    new: dict[Node, Node] = {}
    for node in in_order(outputs):
        args = [new[x] for x in node.args]
        new[node] = change(node, args) or (apply(node.op, *args) if args else node)
    return new


def plain(node: Node, args: list[Node]) -> Node | None:
    """For `rewritten`: drops what only the derivatives need."""
    if node.op == "with_slope":
        return args[0]
    return apply(_PLAIN_TWINS[node.op], *args) if node.op in _PLAIN_TWINS else None


class Operand(NamedTuple):
    name: str
    kind: str  # a score rule's "head", "query", "key", "lag" or "pair" is also its node's scope
    type: str


def operand_leaf(operands: tuple[Operand, ...], place: int) -> Node:
    return leaf("operand", operands[place].type, operands[place].kind, place)


@dataclass(frozen=True, eq=False)
class Formula:
    """A rule for one set of operand types: out_i = Σ_j softmax_j(logit)·gain·v_j.

    Without `softmax` the logit is zero and nothing is normalised: out_i = Σ_j gain·v_j.

    A `built_in` formula is one of ours. It promises that a hidden pair's gain and derivatives are
    finite, that `exp` gets nothing above zero, `log` nothing but positive numbers and `log1p`
    nothing below zero, and that no quotient that it uses has a zero or infinite divisor.
    """

    name: str  # a user's text, for messages and never for source
    operands: tuple[Operand, ...]
    logit: Node
    gain: Node | None = None
    softmax: bool = True
    built_in: bool = False

    @cached_property
    def leaves(self) -> frozenset[Node]:
        return frozenset(x for x in self._nodes if not x.args and x.op != "constant")

    @cached_property
    def fingerprint(self) -> str:
        """The same in every process for formulas that compute the same way, whatever the names."""
        place = {node: index for index, node in enumerate(self._nodes)}
        steps = [(x.op, x.type, x.scope, x.value, [place[a] for a in x.args]) for x in self._nodes]
        outputs = (place[self.logit], self.gain and place[self.gain], self.softmax, self.built_in)
        text = repr((steps, outputs, [x[1:] for x in self.operands]))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def _nodes(self) -> list[Node]:
        return in_order([self.logit, self.gain or self.logit])
