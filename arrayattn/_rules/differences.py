"""Differences of large numbers, taken before they are rounded.

A float64 operand beside float32 data, and the running sum of a "span" operand, reach a kernel as
several plain operands, their *parts*. The high parts cancel exactly, and then the low ones count.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from arrayattn._rules.arithmetic import operate
from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.graph import ZERO, Node, Operand, apply, constant

SIDES = ("query", "key")
# Of a running sum: two floats for its ordinary terms, and the numbers of those that are left out
# of them. `stops` counts them all, and `nans` those that do not stand for −∞.
SUM_PARTS = ("high", "low", "stops", "nans")
SUMS = ("add", "subtract", "negative")
_MOST_TERMS = 64  # a sum that is added to itself again and again has too many to list

_Path = tuple[int, ...]  # from a sum to one of its terms, by argument


def low_part(name: str) -> str:
    return f"{name}.low"


def sum_part(name: str, side: str, part: str) -> str:
    return f"{name}.{side}.{part}"


def is_count(name: str) -> bool:
    """Whether an operand is one of the two parts that count a running sum's terms."""
    return name.endswith(tuple(f".{part}" for part in SUM_PARTS[2:]))


def running_sum(name: str, side: str) -> Node:
    """Stands for a "span" operand's sum up to the query or the key, until it is `resolved`."""
    return graph.leaf(f"sum of {name}", "float", side)


def _summed(node: Node) -> str | None:
    return node.op.removeprefix("sum of ") if node.op.startswith("sum of ") else None


def _is_sum(node: Node) -> bool:
    return node.op in SUMS and node.type == "float"


def _terms(node: Node, sign: int = 1, path: _Path = ()) -> Iterator[tuple[_Path, int, Node]]:
    if not _is_sum(node):
        yield path, sign, node
        return
    for place, arg in enumerate(node.args):
        flips = node.op == "negative" or (node.op, place) == ("subtract", 1)
        yield from _terms(arg, -sign if flips else sign, (*path, place))


def _replaced(node: Node, new: dict[_Path, Node | None], path: _Path = ()) -> Node | None:
    """The sum with some terms replaced, or left out if None."""
    if not _is_sum(node):
        return new.get(path, node)
    args = [_replaced(x, new, (*path, place)) for place, x in enumerate(node.args)]
    kept = [x for x in args if x is not None]
    if len(kept) == len(args):
        return apply(node.op, *kept)
    if node.op == "subtract" and args[1] is not None:
        return apply("negative", args[1])
    return kept[0] if kept else None


class Differences:
    """Rewrites a formula. `operand` gives the leaf of a part, and `wide` names the float64 leaves.

    If the sums are `ordinary`, no term is left out of them.
    """

    def __init__(
        self, operand: Callable[[Operand], Node], wide: dict[Node, str], ordinary: bool
    ) -> None:
        self.operand, self.wide, self.ordinary = operand, wide, ordinary

    def resolved(self, output: Node) -> Node:
        def change(node: Node, args: list[Node]) -> Node | None:
            if _is_sum(node) or not args:
                return None
            if node.op in graph.COMPARISONS and self._affinity(*args) in (1, 2):
                return self._compared(node.op, *args)
            return apply(node.op, *map(self._cancelled, args))

        def alone(node: Node, _: list[Node]) -> Node | None:
            return self.between(node, None) if _summed(node) else None

        output = self._cancelled(graph.rewritten([output], change)[output])
        return graph.rewritten([output], alone)[output]

    def _affinity(self, a: Node, b: Node) -> int:
        """How surely two terms are meant to cancel. Zero if their parts would not help."""
        if _summed(a) or _summed(b):
            return 3 * (a.op == b.op)
        if any(x.op not in ("operand", "constant") or x.type != "float" for x in (a, b)):
            return 0
        return 0 if ZERO in (a, b) else (a in self.wide) + (b in self.wide)

    def _cancelled(self, node: Node) -> Node:
        """The sum, with each two terms that cancel replaced by their difference."""
        terms = list(islice(_terms(node), _MOST_TERMS + 1))
        new: dict[_Path, Node | None] = {}
        for affinity in (3, 2, 1) if len(terms) <= _MOST_TERMS else ():
            for place, (path, sign, a) in enumerate(terms):
                for other, other_sign, b in terms[place + 1 :]:
                    is_free = path not in new and other not in new
                    if is_free and sign != other_sign and self._affinity(a, b) == affinity:
                        new[path], new[other] = self._difference(a, b), None
        return (_replaced(node, new) or node) if new else node

    def _part(self, node: Node, part: str) -> Node:
        if name := _summed(node):
            return self.operand(Operand(sum_part(name, node.scope, part), node.scope, "float"))
        if node in self.wide and part == "low":
            return self.operand(Operand(low_part(self.wide[node]), node.scope, "float"))
        if node.op == "constant" and abs(node.value) < 2.0**127:
            high = float(np.float32(node.value))
            return constant(high if part == "high" else node.value - high)
        return node if part == "high" else ZERO

    def _apart(self, a: Node, b: Node | None, part: str) -> Node:
        x, y = self._part(a, part), ZERO if b is None else self._part(b, part)
        return x if y is ZERO else apply("subtract", x, y)

    def _finite(self, a: Node, b: Node | None) -> Node:
        """a − b, as one chain of steps, which the CPU's interpreter keeps in registers."""
        total = self._apart(a, b, "high")
        for op, x in (("add", a), ("subtract", b)):
            low = ZERO if x is None else self._part(x, "low")
            total = total if low is ZERO else apply(op, total, low)
        return total

    def _difference(self, a: Node, b: Node) -> Node:
        return self.between(a, b) if _summed(a) else self._finite(a, b)

    def between(self, a: Node, b: Node | None) -> Node:
        """One running sum less another, if there is one."""
        finite = self._finite(a, b)
        if self.ordinary:
            return finite
        stops, nans = self._apart(a, b, "stops"), self._apart(a, b, "nans")
        endless = apply("multiply", stops, graph.MINUS_INFINITY)
        return operate("where", stops, operate("where", nans, constant(math.nan), endless), finite)

    def _compared(self, op: str, a: Node, b: Node) -> Node:
        highs, lows = ([self._part(x, part) for x in (a, b)] for part in ("high", "low"))
        return operate("where", apply("equal", *highs), apply(op, *lows), apply(op, *highs))
