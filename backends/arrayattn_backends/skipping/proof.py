"""Proves from the formula that a box of pairs is hidden, or too faint to change a result.

What a pair adds to a result is a *term*. A box may go if every term's bound is under its *floor*:
the result's rounding, over the number of pairs that add to it. All sizes are logarithms, and NaN is
never under a floor. The proof is a graph, which NumPy computes on a CPU and a kernel on a GPU.
"""

import math
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.bounds import Bound, Interval, bounded, ends_of
from arrayattn_backends.formulas.graph import (
    DOT,
    KEY_NORM2,
    MINUS_INFINITY,
    OFFSET,
    ONE,
    QUERY_NORM2,
    TIME_LAG,
    ZERO,
    Formula,
    Node,
    apply,
    constant,
    leaf,
)
from arrayattn_backends.formulas.plan import D_WEIGHT, MEAN, PROBABILITY, plan
from arrayattn_backends.problems import Pairwise

# What is read of a token. SCALE is the size of the problem's, and D_LSE zero if there is none.
SQUARES = {x: leaf(f"{x}_squares", "float", "token") for x in ("q", "k", "v", "cotangent", "out")}
PEAK, TOTAL, D_LSE, SCALE = (leaf(x, "float", "token") for x in ("peak", "total", "d_lse", "scale"))
# What is made of that. The proof reads the least and greatest of each in a box.
MEASURES = {
    name: leaf("measure", "float", scope, name)
    for scope, names in (("query", ("q", "cotangent", "mean", "lse")), ("key", ("k", "v")))
    for name in names
}

_NORM_SLACK = 2.0**-6  # covers sums in any order, rotation, and products in bfloat16
_WIDEST = 2**24  # so many squares may underflow

_add, _times, _where = (partial(apply, op) for op in ("add", "multiply", "where"))


class Term(NamedTuple):
    node: Node  # at a probability of one
    factors: tuple[str, ...]  # "lag", "scale", or whose norm
    results: tuple[str, ...] = ()  # the gradients that it adds to


class Proof(NamedTuple):
    sizes: tuple[Node, ...]  # of the terms, at a probability of one
    is_nothing: Node  # all of them are exactly zero
    matters: Node  # some pair may have a term that is not under its floor


def sets_tiles_apart(x: Node) -> bool:
    return x in (OFFSET, TIME_LAG) or (x.op == "operand" and x.scope in ("query", "key", "lag"))


@lru_cache(maxsize=512)
def varies_by_place(formula: Formula) -> bool:
    return any(map(sets_tiles_apart, formula.leaves))


@lru_cache(maxsize=512)
def may_choose_nothing(formula: Formula) -> bool:
    """Whether it has a branch that looks made to hide pairs."""
    nothing = MINUS_INFINITY if formula.softmax else ZERO
    nodes = graph.in_order([formula.logit, formula.gain or formula.logit])
    return any(x.op == "where" and nothing in x.args[1:] for x in nodes)


def forward_terms(formula: Formula) -> tuple[Term, ...]:
    """Of the output, and of the softmax's total."""
    return (Term(plan(formula).weight, ("v",)), *[Term(PROBABILITY, ())] * formula.softmax)


@lru_cache(maxsize=512)
def backward_terms(
    formula: Formula, wanted: frozenset[str], turns_values: bool
) -> tuple[Term, ...]:
    planned = plan(formula, wanted)
    d_dot = planned.d_dot or ZERO
    terms = [
        Term(planned.weight, ("cotangent",), ("v",)),
        Term(d_dot, ("k", "scale"), ("q",)),
        Term(d_dot, ("q",), ("k",)),
        Term(d_dot, ("q", "k", "lag"), ("omega",)),
        *[Term(planned.weight, ("v", "cotangent", "lag"), ("omega",))] * turns_values,
        Term(planned.gradients.get(QUERY_NORM2, ZERO), ("q", "scale"), ("q",)),
        Term(planned.gradients.get(KEY_NORM2, ZERO), ("k",), ("k",)),
    ]
    # A running sum's gradient at the queries is all rounding, which its twin at the keys measures.
    twins: dict[Node, tuple[str, ...]] = {}
    for x, node in planned.gradients.items():
        if x not in (QUERY_NORM2, KEY_NORM2):
            names = ("query_times", "key_times")
            own = (formula.operands[x.value].name,) if x.op == "operand" else names
            size = graph.rewritten([node], _unsigned)[node]
            twins[size] = twins.get(size, ()) + own
    terms = [x for x in terms if x.results[0] in wanted]
    terms += [Term(node, (), names) for node, names in twins.items()]
    return tuple(x for x in terms if x.node is not ZERO)


def _unsigned(node: Node, args: list[Node]) -> Node | None:
    """For `rewritten`: the same size, without the signs that stand outermost."""
    if node.op == "negative":
        return args[0]
    if node.op == "where":
        return _where(node.args[0], *args[1:])
    return node


def allowance(problem: Pairwise, term: Term, dtype: Any) -> float:
    """A term's floor, less the size of its result."""
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    pairs = keys
    if term.results:  # a gradient may have two terms, and a squared norm's slope is 2·x
        pairs = 4 * {"q": keys, "k": queries, "v": queries}.get(term.results[0], queries * keys)
    kept = 1 - (problem.dropout.rate if problem.dropout else 0)
    return math.log(float(np.finfo(dtype).eps) / 2 * kept / pairs)


def floor_of(place: int) -> Node:
    """The leaf for the least floor, in a box, of the term at that place."""
    return leaf("least_floor", "float", "pair", place)


def spoiled_by(x: Node, other: Node) -> Node:
    """x, or NaN unless `other` is finite."""
    return _add(x, _times(ZERO, other))


def log_sum_exp(softmax: bool) -> Node:
    return _add(PEAK, apply("log", TOTAL)) if softmax else _times(ZERO, TOTAL)


@lru_cache
def measures(softmax: bool, dtype: Any) -> dict[str, Node]:
    """Each of MEASURES for one token. A norm is no smaller than the truth, or else NaN."""
    lost = constant(_WIDEST * float(np.finfo(dtype).tiny))
    norms = {name: apply("sqrt", spoiled_by(_add(x, lost), x)) for name, x in SQUARES.items()}
    mean = _add(_times(norms["cotangent"], norms.pop("out")), apply("abs", D_LSE))
    # A row with no key has no probability, and a spoiled one reaches all that it counts.
    lse = log_sum_exp(softmax)
    lse = _where(apply("equal", lse, MINUS_INFINITY), constant(math.inf), spoiled_by(lse, mean))
    return norms | {"q": _times(norms["q"], SCALE), "mean": mean, "lse": lse}


def _is_hidden(logit: Bound) -> Node:
    is_lowest = apply("equal", logit.high, MINUS_INFINITY)
    return apply("logical_and", is_lowest, apply("logical_not", logit.wild))


@lru_cache(maxsize=512)
def may_show(formula: Formula, dtype: Any, wide_ints: bool) -> Node:
    """Whether a box's logit may be more than −∞."""
    return apply("logical_not", _is_hidden(bounded((formula.logit,), dtype, wide_ints)[0]))


@lru_cache(maxsize=512)
def proof(
    formula: Formula, terms: tuple[Term, ...], turns: bool, dtype: Any, wide_ints: bool
) -> Proof:
    """Over SCALE, `floor_of` each term, and the `ends_of` MEASURES and of the formula's leaves.

    Probabilities are taken under "lse". If q and k turn it reads TIME_LAG, with times or without.
    """
    ends = {name: ends_of(x) for name, x in MEASURES.items()}
    most = {name: _times(high, constant(1 + _NORM_SLACK)) for name, (_, high) in ends.items()}
    earliest, latest = ends_of(TIME_LAG)
    most |= {"scale": SCALE, "lag": apply("maximum", apply("negative", earliest), latest)}
    # Its key or the time that it turns by spoils a token, as its value does.
    most["v"] = spoiled_by(most["v"], _add(most["k"], most["lag"]) if turns else most["k"])

    sizes = {DOT: _times(most["q"], most["k"]), D_WEIGHT: _times(most["cotangent"], most["v"])}
    given = {x: (apply("negative", y), y) for x, y in (sizes | {MEAN: most["mean"]}).items()}
    given[PROBABILITY] = ONE, ONE
    for x, name in ((QUERY_NORM2, "q"), (KEY_NORM2, "k")):
        least = _times(*[_times(ends[name][0], constant(1 - _NORM_SLACK))] * 2)
        is_lost = apply("less", least, constant(float(np.finfo(dtype).tiny) ** 0.5))
        given[x] = _where(is_lost, ZERO, least), _times(most[name], most[name])
    logit, *found = _bounded((formula.logit, *(x.node for x in terms)), given, dtype, wide_ints)

    def lowered(x: Node) -> Node:
        """By more than the rounding of a sum as large as it."""
        slack = 8 * float(np.finfo(dtype).eps)
        return apply("minimum", *(_times(x, constant(1 + y)) for y in (-slack, slack)))

    log_probability = apply("subtract", _unless_wild(logit, logit.high), lowered(ends["lse"][0]))
    totals, is_zero, is_faint = [], graph.TRUE, graph.TRUE
    for place, (term, bound) in enumerate(zip(terms, found, strict=True)):
        largest = apply("maximum", apply("abs", bound.low), apply("abs", bound.high))
        size = _unless_wild(bound, apply("log", largest))
        is_zero = apply("logical_and", is_zero, apply("equal", size, MINUS_INFINITY))
        totals.append(reduce(_add, (apply("log", most[name]) for name in term.factors), size))
        size = _add(totals[-1], log_probability)
        is_under = apply("less", size, lowered(floor_of(place)))
        is_under = apply("logical_or", is_under, apply("equal", size, MINUS_INFINITY))
        is_faint = apply("logical_and", is_faint, is_under)
    is_nothing = _is_hidden(logit) if formula.softmax else is_zero
    may_go = apply("logical_or", is_faint, is_nothing)
    return Proof(tuple(totals), is_nothing, apply("logical_not", may_go))


def _unless_wild(bound: Bound, x: Node) -> Node:
    return _where(bound.wild, constant(math.nan), x)


def _bounded(
    outputs: tuple[Node, ...], given: dict[Node, tuple[Node, Node]], dtype: Any, wide_ints: bool
) -> list[Bound]:
    """With those graphs for some leaves' ends."""
    ends = {x: y for own, both in given.items() for x, y in zip(ends_of(own), both, strict=True)}
    found = bounded(outputs, dtype, wide_ints)
    new = graph.rewritten((x for bound in found for x in bound), lambda x, _: ends.get(x))
    return [Interval(*(new[x] for x in bound)) for bound in found]
