"""Reverse-mode differentiation of a graph, from one table.

A branch that is not taken may hold infinities and NaN, and zero times those is not zero. So each
gradient carries the condition under which it counts, and is cut off by a `where` at the end.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from arrayattn_backends.formulas.graph import (
    ACROSS,
    AXES,
    FALSE,
    HOISTED_SCOPES,
    ONE,
    TRUE,
    ZERO,
    Node,
    apply,
    constant,
    in_order,
    rewritten,
)

_MINUS_ONE, _HALF = constant(-1.0), constant(0.5)


def times(a: Node, b: Node) -> Node:
    """A product for a gradient, where the last bit does not matter."""
    for x, y in ((a, b), (b, a)):
        if x is ONE:
            return y
        if x is _MINUS_ONE:
            return _minus(y)
        if x.op == "divide" and x.args[0] is ONE and x.scope == "pair":
            return apply("divide", y, x.args[1])
    return apply("multiply", a, b)


def _minus(x: Node) -> Node:
    return x.args[0] if x.op == "negative" else apply("negative", x)


def _plus(a: Node, b: Node) -> Node:
    return apply("subtract", a, b.args[0]) if b.op == "negative" else apply("add", a, b)


def _over(a: Node, b: Node) -> Node:
    return apply("divide", a, b)


def _sign(x: Node) -> Node:
    below = apply("where", apply("less", x, ZERO), _MINUS_ONE, ZERO)
    return apply("where", apply("less", ZERO, x), ONE, below)


def _halved_if_tied(a: Node, b: Node) -> Node:
    return apply("where", apply("equal", a, b), _HALF, ONE)


def _logistic(a: Node, b: Node) -> Node:
    return _over(ONE, _plus(ONE, apply("exp", apply("subtract", b, a))))


# For y = op(a, b, ...), the derivative in each argument, or None where there is none.
_SLOPES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda y, a, b: (ONE, ONE),
    "subtract": lambda y, a, b: (ONE, _MINUS_ONE),
    "multiply": lambda y, a, b: (b, a),
    "multiply_add": lambda y, a, b, c: (b, a, ONE),
    "divide": lambda y, a, b: (_over(ONE, b), _minus(_over(y, b))),
    "remainder": lambda y, a, b: (ONE, _over(apply("subtract", y, a), b)),
    "negative": lambda y, a: (_MINUS_ONE,),
    "abs": lambda y, a: (_sign(a),),
    "floor": lambda y, a: (None,),
    "pow": lambda y, a, b: (
        times(b, apply("pow", a, _plus(b, _MINUS_ONE))),
        times(y, apply("log", a)),
    ),
    "sqrt": lambda y, a: (_over(_HALF, y),),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (apply("exp", a),),
    "log": lambda y, a: (_over(ONE, a),),
    "log1p": lambda y, a: (_over(ONE, _plus(ONE, a)),),
    "logaddexp": lambda y, a, b: (_logistic(a, b), _logistic(b, a)),
    "sin": lambda y, a: (apply("cos", a),),
    "cos": lambda y, a: (_minus(apply("sin", a)),),
    "tanh": lambda y, a: (apply("subtract", ONE, times(y, y)),),
    "maximum": lambda y, a, b: (_halved_if_tied(a, b),) * 2,
    "minimum": lambda y, a, b: (_halved_if_tied(a, b),) * 2,
    "at_least": lambda y, a, b: (ONE, ONE),
    "at_most": lambda y, a, b: (ONE, ONE),
    "nonnegative": lambda y, a: (ONE,),
    "where": lambda y, c, a, b: (None, ONE, ONE),
    "with_slope": lambda y, value, x, slope: (None, slope, None),
}


# For an operation that is not elementwise, the gradient of each argument from that of y.
_ADJOINTS: dict[str, Callable[..., Sequence[Node | None]]] = {
    **{f"spread_{axis}": lambda y, dy, a: (apply(f"sum_{y.scope}", dy),) for axis in AXES},
    **{f"sum_{axis}": lambda y, dy, a: (dy,) for axis in AXES},
    "running_total": lambda y, dy, g, x: (None, apply("later_total", g, dy)),
    "series": lambda y, dy, table, x: (
        apply("series_moments", table, x, dy),
        times(dy, apply("series_slope", table, x)),
    ),
}


def _reaching(node: Node, condition: Node) -> Node:
    """When the arguments of such an operation count, given when its result does."""
    if node.op in ("earlier_peak", "running_total", "later_total", "series"):
        return TRUE
    if node.op.startswith("spread") and condition.scope in AXES:
        features = apply(f"sum_{node.scope}", apply("where", condition, ONE, ZERO))
        return apply("not_equal", features, ZERO)
    return condition


def _not(x: Node) -> Node:
    return apply("logical_not", x)


def _less(a: Node, b: Node) -> Node:
    return apply("less", a, b)


# When each argument's derivative counts, if not always. NaN counts, so that it spreads.
_CONDITIONS: dict[str, Callable[..., Sequence[Node]]] = {
    "where": lambda c, a, b: (TRUE, c, _not(c)),
    "maximum": lambda a, b: (_not(_less(a, b)), _not(_less(b, a))),
    "minimum": lambda a, b: (_not(_less(b, a)), _not(_less(a, b))),
    "at_least": lambda a, b: (_not(_less(a, b)), _less(a, b)),
    "at_most": lambda a, b: (_not(_less(b, a)), _less(b, a)),
    "pow": lambda a, b: (
        apply("not_equal", b, ZERO),
        apply("logical_or", apply("not_equal", a, ZERO), _less(b, ZERO)),
    ),
}


def _conditions(node: Node) -> Sequence[Node]:
    return _CONDITIONS[node.op](*node.args) if node.op in _CONDITIONS else (TRUE,) * len(node.args)


def _any(conditions: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: apply("logical_or", a, b), conditions)


# A gradient is a sum of factor·coefficient, each under a condition: (factor, condition) →
# coefficient. Coefficients do not vary by pair, so the work on them is hoisted.
_Sum = dict[tuple[Node, Node], Node]


def _total(terms: _Sum) -> tuple[Node, Node]:
    """One value, and the condition outside which it is not to be used."""
    groups: dict[Node, dict[Node, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for (factor, condition), coefficient in terms.items():
        groups[condition][coefficient].append(factor)
    parts = []
    for condition, group in groups.items():
        products = (times(functools.reduce(_plus, x), c) for c, x in group.items())
        part = functools.reduce(_plus, products)
        parts.append(part if len(groups) == 1 else apply("where", condition, part, ZERO))
    return functools.reduce(_plus, parts), _any(groups)


def gradients(seeds: Iterable[tuple[Node, Node]], leaves: Collection[Node]) -> dict[Node, Node]:
    """The gradient of each leaf that the outputs depend on, from (output, its gradient) pairs."""
    sums: dict[Node, _Sum] = defaultdict(dict)

    def add(node: Node, factor: Node, condition: Node, coefficient: Node) -> None:
        terms, key = sums[node], (factor, condition)
        terms[key] = _plus(terms[key], coefficient) if key in terms else coefficient

    for output, seed in seeds:
        add(output, seed, TRUE, ONE)
    nodes = in_order(sums)
    reached: dict[Node, frozenset[Node]] = {}  # the leaves that each node passes a gradient to
    for node in nodes:
        below = [reached[x] for x in node.args if x.type == "float"]
        reached[node] = frozenset([node] if node in leaves else []).union(*below)

    found = {}
    for node in reversed(nodes):
        terms = sums.pop(node, None)
        if not terms or not reached[node]:
            continue
        if node in leaves:
            value, condition = _total(terms)
            found[node] = apply("where", condition, value, ZERO)
            continue
        if node.op in ACROSS:
            if node.op in _ADJOINTS:
                value, condition = _total(terms)
                dy = apply("where", condition, value, ZERO)
                adjoints = _ADJOINTS[node.op](node, dy, *node.args)
                for arg, adjoint in zip(node.args, adjoints, strict=True):
                    if adjoint is not None:
                        add(arg, adjoint, _reaching(node, condition), ONE)
            continue
        is_hoisted = node.scope in HOISTED_SCOPES
        # Adding the terms up costs work for each pair, and so does carrying them to many leaves.
        if len(terms) > 1 and (not is_hoisted or len(terms) + len(reached[node]) > 3):
            terms = {_total(terms): ONE}
        slopes = _SLOPES[node.op](node, *node.args)
        for arg, slope, taken in zip(node.args, slopes, _conditions(node), strict=True):
            if slope is None or not reached[arg]:
                continue
            for (factor, condition), coefficient in terms.items():
                # Coefficients of each lag or token would multiply the tables of a pair's work.
                if is_hoisted or slope.scope in ("constant", "head"):
                    coefficient = times(coefficient, slope)
                else:
                    factor = times(factor, slope)
                add(arg, factor, apply("logical_and", condition, taken), coefficient)
    return found


def shielded(outputs: Sequence[Node]) -> list[Node]:
    """The same values, in a form whose untaken branches give a library's own autodiff no NaN.

    Where a node's value is not used, its arguments are replaced by one.
    """
    uses: dict[Node, list[Node]] = defaultdict(list, {node: [TRUE] for node in outputs})
    live: dict[Node, Node] = {}
    for node in reversed(in_order(outputs)):
        if node.type == "float" and uses[node]:
            live[node] = _reaching(node, _any(uses[node]))
            for arg, taken in zip(node.args, _choices(node), strict=True):
                uses[arg].append(apply("logical_and", live[node], taken))

    def shield(node: Node, args: list[Node]) -> Node | None:
        if node not in live or not args or node.op == "to_float":
            return node
        if node.op == "with_slope":
            return args[0]
        if node.op in ("where", "add", "subtract", "negative", *ACROSS):
            return None
        if node.op in _CHOOSERS:
            (a, b), (first, second) = args, _choices(node)
            mean = apply("add", times(_HALF, a), times(_HALF, b))  # of a tie, or of a NaN
            return apply("where", first, apply("where", second, mean, a), b)
        safe = (x if x.op == "constant" else apply("where", live[node], x, ONE) for x in args)
        return apply(node.op, *safe)

    new = rewritten(outputs, shield)
    return [new[node] for node in outputs]


_CHOOSERS = ("maximum", "minimum", "at_least", "at_most")


def _choices(node: Node) -> Sequence[Node]:
    """When the node uses each argument's value."""
    if node.op == "with_slope":
        return TRUE, FALSE, FALSE
    return _conditions(node) if node.op in ("where", *_CHOOSERS) else (TRUE,) * len(node.args)
