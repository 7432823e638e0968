"""Interval bounds of a graph, as another graph, from one table.

The bounds hold for what a kernel computes, rounding included, if they are computed in its working
dtype. Sums, products and quotients round monotonically, so only the other functions need slack.
An integer's ends are floats, so that they can be infinite.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from arrayattn_backends.formulas.graph import (
    FALSE,
    ONE,
    ZERO,
    Node,
    apply,
    constant,
    in_order,
    leaf,
    plain,
    rewritten,
)

End = TypeVar("End")


class Interval(NamedTuple, Generic[End]):
    """A condition's `low` says that it surely holds, and its `high` that it may."""

    low: End
    high: End
    wild: End  # it may be NaN, or an integer that has wrapped around; the ends then mean nothing


Bound = Interval[Node]

_INFINITY, _MINUS_ONE = constant(math.inf), constant(-1.0)
_WRAPS_AT = 2.0**31, 2.0**63


def _operation(op: str) -> Callable[..., Node]:
    return lambda *args: functools.reduce(lambda a, b: apply(op, a, b), args)


_plus, _minus, _times = _operation("add"), _operation("subtract"), _operation("multiply")
_all, _any = _operation("logical_and"), _operation("logical_or")
_less, _at_most, _equal = _operation("less"), _operation("less_equal"), _operation("equal")
_not, _where = functools.partial(apply, "logical_not"), functools.partial(apply, "where")


def _least(*ends: Node) -> Node:
    return _operation("minimum")(*dict.fromkeys(ends))


def _most(*ends: Node) -> Node:
    return _operation("maximum")(*dict.fromkeys(ends))


def _size(a: Bound) -> Node:
    return _most(apply("negative", a.low), a.high)


def _has_zero(a: Bound) -> Node:
    return _all(_at_most(a.low, ZERO), _at_most(ZERO, a.high))


def _is_endless(a: Bound) -> Node:
    return _equal(_size(a), _INFINITY)


def _between(low: Node, high: Node, *wild: Node) -> Bound:
    return Interval(low, high, _any(FALSE, *wild))


def _corners(op: Callable[[Node, Node], Node], a: Bound, b: Bound, *wild: Node) -> Bound:
    """Of a function that is monotonic in each argument."""
    values = [op(x, y) for x in a[:2] for y in b[:2]]
    return _between(_least(*values), _most(*values), *wild)


def _rising(op: str, *args: Bound) -> Bound:
    return _between(apply(op, *(x.low for x in args)), apply(op, *(x.high for x in args)))


def _negative(a: Bound) -> Bound:
    return Interval(apply("negative", a.high), apply("negative", a.low), a.wild)


def _abs(a: Bound) -> Bound:
    return _between(_most(a.low, apply("negative", a.high), ZERO), _size(a))


def _add(a: Bound, b: Bound) -> Bound:
    crossed = (_plus(x, y) for x, y in ((a.low, b.high), (a.high, b.low)))  # ∞ − ∞
    return _rising("add", a, b)._replace(wild=_any(*(_not(_equal(x, x)) for x in crossed)))


def _multiply(a: Bound, b: Bound) -> Bound:
    if a is b:
        low, high, _ = _abs(a)
        return _between(_times(low, low), _times(high, high))
    undefined = (_all(_has_zero(x), _is_endless(y)) for x, y in ((a, b), (b, a)))
    return _corners(_times, a, b, *undefined)


def _remainder(a: Bound, b: Bound) -> Bound:
    first, last = (apply("remainder", x, b.low) for x in a[:2])
    lost = _minus(_minus(a.high, a.low), _minus(last, first))  # a whole number of periods
    is_tight = _all(_equal(b.low, b.high), _less(_plus(lost, lost), _size(b)), _not(a.wild))
    low, high = _least(b.low, ZERO), _most(b.high, ZERO)
    return _between(_where(is_tight, first, low), _where(is_tight, last, high))


def _whole_remainder(a: Bound, b: Bound) -> Bound:
    low, high, _ = _remainder(a, b)
    low = _most(low, _least(_plus(b.low, ONE), ZERO))
    return _between(low, _least(high, _most(_minus(b.high, ONE), ZERO)), b.wild)


def _whole_product(x: Node, y: Node) -> Node:
    return _where(_any(_equal(x, ZERO), _equal(y, ZERO)), ZERO, _times(x, y))


def _floor_divide(a: Bound, b: Bound) -> Bound:
    low, high, _ = _corners(lambda x, y: apply("floor", apply("divide", x, y)), a, b)
    is_loose, size = _any(_has_zero(b), _is_endless(b)), _size(a)
    return _between(_where(is_loose, apply("negative", size), low), _where(is_loose, size, high))


def _invert(a: Bound) -> Bound:
    return _between(_minus(_MINUS_ONE, a.high), _minus(_MINUS_ONE, a.low))


def _bitwise_and(a: Bound, b: Bound) -> Bound:
    """It only clears bits, and a & b = a + b − (a | b)."""
    low, high = _plus(a.low, b.low), _most(a.high, b.high)
    low = _where(_less(_least(a.high, b.high), ZERO), low, _least(low, ZERO))
    low = _where(_at_most(ZERO, _most(a.low, b.low)), _most(low, ZERO), low)
    for x, y in ((a, b), (b, a)):
        keeps_sign = _any(_at_most(ZERO, x.low), _less(y.high, ZERO))
        high = _where(keeps_sign, _least(high, x.high), high)
    return _between(low, high)


def _compared(op: str, a: Bound, b: Bound) -> Bound:
    if op == "not_equal":
        return _logical_not(_compared("equal", a, b))
    if op == "equal":
        surely = _all(_at_most(a.high, b.low), _at_most(b.high, a.low))
        maybe = _all(_at_most(a.low, b.high), _at_most(b.low, a.high))
    else:
        surely, maybe = apply(op, a.high, b.low), apply(op, a.low, b.high)
    wild = _any(a.wild, b.wild)
    return _between(_all(surely, _not(wild)), _any(maybe, wild))


def _logical_not(a: Bound) -> Bound:
    return _between(_not(a.high), _not(a.low))


def _chosen(test: Bound, yes: Bound, no: Bound) -> Bound:
    def end(hull: Callable[..., Node], x: Node, y: Node) -> Node:
        return _where(test.low, x, _where(test.high, hull(x, y), y))

    wild = _any(_all(test.high, yes.wild), _all(_not(test.low), no.wild))
    return Interval(end(_least, yes.low, no.low), end(_most, yes.high, no.high), wild)


# These say for themselves whether an argument makes them wild. Any other is wild if one is.
_CHOOSING: dict[str, Callable[..., Bound]] = {
    "where": _chosen,
    "logical_not": _logical_not,
    **{op: functools.partial(_rising, op) for op in ("logical_and", "logical_or")},
    **{op: functools.partial(_compared, op) for op in ("less", "less_equal", "equal", "not_equal")},
}
_ON_NUMBERS: dict[str, Callable[..., Bound]] = {
    "negative": _negative,
    "abs": _abs,
    **{op: functools.partial(_rising, op) for op in ("maximum", "minimum")},
}
_ON_INTS: dict[str, Callable[..., Bound]] = {
    **_ON_NUMBERS,
    "add": functools.partial(_rising, "add"),
    "subtract": lambda a, b: _rising("add", a, _negative(b)),
    "multiply": lambda a, b: _multiply(a, a) if a is b else _corners(_whole_product, a, b),
    "floor_divide": _floor_divide,
    "bitwise_invert": _invert,
    "bitwise_and": _bitwise_and,
    "bitwise_or": lambda a, b: _invert(_bitwise_and(_invert(a), _invert(b))),
}
_ON_FLOATS: dict[str, Callable[..., Bound]] = {
    **_ON_NUMBERS,
    "add": _add,
    "subtract": lambda a, b: _add(a, _negative(b)),
    "multiply": _multiply,
    "divide": lambda a, b: _corners(_operation("divide"), a, b, _has_zero(b)),
    "remainder": lambda a, b: _remainder(a, b)._replace(wild=_any(_has_zero(b), _is_endless(a))),
    "floor": functools.partial(_rising, "floor"),
    "nonnegative": functools.partial(_rising, "nonnegative"),
    "to_float": lambda a: a,
}


class _Table:
    """The rules that depend on how numbers round."""

    def __init__(self, dtype: Any, wide_ints: bool) -> None:
        info = np.finfo(dtype)
        self.eps, self.tiny = float(info.eps), constant(2 * float(info.tiny))
        self.wraps_at = constant(_WRAPS_AT[wide_ints] * (1 - 4 * self.eps))

    def bound(self, node: Node, args: list[Bound]) -> Bound:
        op = node.op
        if op in _CHOOSING:
            return _CHOOSING[op](*args)
        if node.type == "int" and op == "remainder":
            return self.whole(_whole_remainder(*args))
        found = self.whole(_ON_INTS[op](*args)) if node.type == "int" else self._float(op, *args)
        if op in ("divide", "pow", "sqrt", "log", "log1p", "logaddexp"):
            found = _between(*found, _not(_at_most(found.low, found.high)))
        return _between(*found, *(x.wild for x in args))

    def whole(self, a: Bound) -> Bound:
        """With room for the rounding of integers that are too large to be exact."""
        loose, ends, wraps = self._widened(a, 8), [], []
        for end, wider in zip(a[:2], loose[:2], strict=True):
            size = apply("abs", end)
            ends.append(_where(_less(size, constant(1 / self.eps)), end, wider))
            wraps.append(_all(_at_most(self.wraps_at, size), _less(size, _INFINITY)))
        return _between(*ends, a.wild, *wraps)

    def _widened(self, a: Bound, ulps: int = 128, slack: Node = ZERO) -> Bound:
        factors = [constant(1 + sign * ulps * self.eps) for sign in (-1, 1)]
        low, high = ([_times(end, x) for x in factors] for end in a[:2])
        if slack is ZERO:
            return Interval(_least(*low), _most(*high), a.wild)
        return Interval(_minus(_least(*low), slack), _plus(_most(*high), slack), a.wild)

    def _float(self, op: str, *args: Bound) -> Bound:
        if op in _ON_FLOATS:
            return _ON_FLOATS[op](*args)
        a = args[0]
        if op == "multiply_add":
            product = self._widened(_multiply(*args[:2]), 2)
            return _between(*_add(product, args[2]), product.wild)
        if op in ("sin", "cos"):
            return self._widened(_between(_MINUS_ONE, ONE, _is_endless(a)))
        if op in ("log", "logaddexp"):  # near a zero, their error is absolute
            return self._widened(_rising(op, *args), slack=constant(8 * self.eps))
        if op == "pow":
            at_a_pole = _all(_equal(a.low, ZERO), _less(args[1].low, ZERO))
            exact = _corners(_operation("pow"), a, args[1], _less(a.low, ZERO), at_a_pole)
        else:
            exact = _rising(op, a)
        if op not in ("exp", "pow"):
            low, high, wild = self._widened(exact)
            if op == "tanh":  # a sigmoid made from it comes to exactly zero
                low = _where(_less(constant(20.0), a.low), ONE, _most(low, _MINUS_ONE))
                high = _where(_less(a.high, constant(-20.0)), _MINUS_ONE, _least(high, ONE))
            return Interval(low, high, wild)
        low, high, wild = self._widened(exact, slack=self.tiny)  # a kernel may flush to zero
        if op == "exp":
            high = _where(_less(a.high, constant(-800.0)), ZERO, high)
        return Interval(_most(low, ZERO), high, wild)


def ends_of(node: Node) -> tuple[Node, Node]:
    """The leaves that stand for a leaf's least and greatest value. NaN in either makes it wild."""
    kind = "bool" if node.type == "bool" else "float"
    return leaf("low", kind, node.scope, node), leaf("high", kind, node.scope, node)


@functools.lru_cache(maxsize=512)
def bounded(outputs: tuple[Node, ...], dtype: Any, wide_ints: bool = True) -> tuple[Bound, ...]:
    """Each output's interval, as graphs over the `ends_of` its leaves.

    `dtype` is NumPy's name for the working dtype. Without `wide_ints`, integers have 32 bits. An
    integer's infinite end stands for numbers without limit that do not wrap around.
    """
    table, simple = _Table(dtype, wide_ints), rewritten(outputs, plain)
    found: dict[Node, Bound] = {}
    for node in in_order(simple[x] for x in outputs):
        if node.args:
            found[node] = table.bound(node, [found[x] for x in node.args])
            continue
        low, high = ends_of(node)
        if node.op == "constant":
            low = high = node if node.type == "bool" else _number(node.value, dtype)
        given = _between(low, high, FALSE if node.type == "bool" else _not(_at_most(low, high)))
        found[node] = table.whole(given) if node.type == "int" else given
    return tuple(found[simple[x]] for x in outputs)


def _number(value: float, dtype: Any) -> Node:
    with np.errstate(over="ignore"):
        return constant(float(np.asarray(float(value), dtype)))


_NUMPY: dict[str, Callable[..., Any]] = {"nonnegative": lambda x: np.maximum(x, 0)}


@functools.lru_cache(maxsize=512)
def _steps(outputs: tuple[Node, ...]) -> list[tuple[Node, Any, list[Node]]]:
    """Each node, with its function and the nodes that nothing later needs."""
    nodes = in_order(outputs)
    last = {x: node for node in nodes for x in node.args if x not in outputs}
    return [
        (
            node,
            node.args and (_NUMPY.get(node.op) or getattr(np, node.op)),
            [x for x in set(node.args) if last.get(x) is node],
        )
        for node in nodes
    ]


def computed(outputs: tuple[Node, ...], given: Mapping[Node, Any], dtype: Any) -> list[Any]:
    """Graphs of floats and conditions, by NumPy. What is `given` broadcasts together.

    The `ends_of` a leaf come from its (least, greatest), and may be infinite. Without those, the
    leaf may be anything, NaN included.
    """
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node, function, spent in _steps(outputs):
            if function:
                values[node] = function(*[values[x] for x in node.args])
                for x in spent:
                    del values[x]
                continue
            if node.op in ("low", "high"):
                unknown = (False, True) if node.type == "bool" else (math.nan, math.nan)
                value = given.get(node.value, unknown)[node.op == "high"]
            else:
                value = node.value if node.op == "constant" else given[node]
            values[node] = np.asarray(value, bool if node.type == "bool" else dtype)
    return [values[x] for x in outputs]


def intervals(
    outputs: Sequence[Node],
    given: Mapping[Node, tuple[Any, Any]],
    dtype: Any = np.float64,
    wide_ints: bool = True,
) -> list[Interval[Any]]:
    """`bounded`, and `computed` from the leaves' (least, greatest)."""
    results = bounded(tuple(outputs), np.dtype(dtype), wide_ints)
    found = computed(tuple(x for bound in results for x in bound), given, dtype)
    return [Interval(*found[i : i + 3]) for i in range(0, len(found), 3)]
