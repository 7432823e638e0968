"""Keeps a rule from hiding a pair on account of numbers that only stand in for NaN.

An engine replaces a spoiled query or key, and gives NaN to the rows that still count the pair. A
weight such as max(score, 0) would then count it or not by chance. So such a pair is made to count,
unless the rule hides it whatever its query and key hold.
"""

import math
from dataclasses import replace
from functools import lru_cache, partial, reduce

from arrayattn_backends.formulas.graph import (
    COMPARISONS,
    DOT,
    FALSE,
    KEY_NORM2,
    MINUS_INFINITY,
    ONE,
    QUERY_NORM2,
    TRUE,
    ZERO,
    Formula,
    Node,
    Operand,
    apply,
    in_order,
    operand_leaf,
)

SPOILED = (
    Operand("pair.spoiled_query", "query", "bool"),
    Operand("pair.spoiled_key", "key", "bool"),
)
_DATA = (DOT, QUERY_NORM2, KEY_NORM2)

_both, _either, _not = (partial(apply, f"logical_{x}") for x in ("and", "or", "not"))


def _decides(op: str, x: Node) -> Node:
    """Whether this argument settles the operation's value, whatever the other one is."""
    if op == "logical_or":
        return x
    if op == "logical_and":
        return _not(x)
    if op == "multiply" and x.type == "float":
        return apply("equal", x, ZERO)
    if op in ("add", "subtract") and x.type == "float":
        return apply("equal", apply("abs", x), apply("negative", MINUS_INFINITY))
    return FALSE


def _settled(output: Node) -> dict[Node, Node]:
    """For each node, the condition under which the query and the key do not affect it."""
    found: dict[Node, Node] = {}
    for node in in_order([output]):
        op, args, own = node.op, node.args, [found[x] for x in node.args]
        if all(x is TRUE for x in own):
            found[node] = FALSE if node in _DATA else TRUE
        elif op == "where":
            chosen = _either(_both(args[0], own[1]), _both(_not(args[0]), own[2]))
            found[node] = _both(own[0], chosen)
        else:
            alone = [_both(y, _decides(op, x)) for x, y in zip(args, own, strict=True)]
            if op == "divide":
                alone.append(_both(own[0], _decides("multiply", args[0])))
            found[node] = reduce(_either, alone, reduce(_both, own))
    return found


def _may_reach_minus_infinity(settled: dict[Node, Node]) -> bool:
    """Whether finite queries and keys could decide that a logit is −∞."""
    on_data = {x.op for x, condition in settled.items() if condition is not TRUE}
    infinite = any(x.op == "constant" and math.isinf(x.value) for x in settled)
    return "log" in on_data or (infinite and not on_data.isdisjoint(COMPARISONS))


@lru_cache(maxsize=512)
def counting_spoiled(formula: Formula) -> Formula | None:
    """The formula with the `SPOILED` operands last, or None if its data can hide no pair."""
    output = formula.logit if formula.softmax else formula.gain or ONE
    settled = _settled(output)
    if settled[output] is TRUE or (formula.softmax and not _may_reach_minus_infinity(settled)):
        return None
    operands = (*formula.operands, *SPOILED)
    flags = (operand_leaf(operands, operands.index(x)) for x in SPOILED)
    counts = _both(_either(*flags), _not(settled[output]))
    # It is NaN where an engine has left a query as it was, and its slope hands NaN on going back.
    one = apply("with_slope", apply("multiply_add", DOT, ZERO, ONE), DOT, ONE)
    output = apply("where", counts, one, output)
    if formula.softmax:
        return replace(formula, operands=operands, logit=output)
    return replace(formula, operands=operands, gain=output)
