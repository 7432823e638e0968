"""One token's step on a (D, Dv) state S, and the formulas around it.

    u_i = value_i + feedback_iᵀ·S                 for each write i
    S' = diag(exp(decay))·S + Σ_i key_i·u_iᵀ
    r_n = before_nᵀ·S  or  after_nᵀ·S'            for each read n

Each named vector is a *term*: a graph of the token's operands. The output is a graph of those and
of the reads. An engine knows this step and its adjoint, and the table of derivatives does the rest.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from arrayattn_backends.formulas.derivatives import gradients, shielded, times
from arrayattn_backends.formulas.graph import (
    AXES,
    ONE,
    ZERO,
    Node,
    Operand,
    apply,
    constant,
    in_order,
    leaf,
    plain,
    rewritten,
)


class Role(NamedTuple):
    name: str  # "decay", "key", "value", "feedback", "before" or "after"
    number: int = 0  # of the write, or of the read


# (a, b, c) in T_n(x) = (a·x + b)·T_(n−1) − c·T_(n−2), for n = 1, 2, ... T_0 is 1, and T_(−1) is 0.
Basis = tuple[tuple[float, float, float], ...]

DECAY = Role("decay")
COTANGENT = leaf("cotangent", "float", "like_v")
WIDTHS = {axis: leaf("width", "float", "token", axis) for axis in AXES}
# What a formula hands on from token to token beside the state, each a vector like k.
CARRIED = ("earlier_peak", "running_total")


def token_leaf(operands: tuple[Operand, ...], place: int) -> Node:
    _, kind, type = operands[place]
    return leaf("operand", type, kind if kind in AXES else "token", place)


def read_leaf(number: int) -> Node:
    return leaf("read", "float", "like_v", number)


def d_term_leaf(role: Role, term: Node) -> Node:
    """The gradient that the engine gives a term."""
    return leaf("d_term", "float", term.scope if term.scope in AXES else "token", role)


def series_terms(x: Node, basis: Basis) -> tuple[list[Node], list[Node]]:
    """T_0(x), T_1(x), ... and their slopes, in plain operations."""
    terms, slopes = [ZERO, ONE], [ZERO, ZERO]
    for a, b, c in ([constant(float(n)) for n in step] for step in basis):
        factor, minus_c = apply("multiply_add", a, x, b), apply("negative", c)
        slope = apply("multiply_add", factor, slopes[-1], times(a, terms[-1]))
        slopes.append(apply("multiply_add", minus_c, slopes[-2], slope))
        terms.append(apply("multiply_add", minus_c, terms[-2], times(factor, terms[-1])))
    return terms[1:], slopes[1:]


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Every write has a key and a value. Only the decay may be one number for all features.

    A number meets a vector through a "spread" node alone, whose gradient is a sum.
    """

    name: str  # a user's text, for messages and never for source
    operands: tuple[Operand, ...]
    terms: dict[Role, Node]
    output: Node
    carries: bool = False  # whether it has the `CARRIED` operations, as only our own rules do
    basis: Basis = ()  # of its series, whose table is a "head" operand with an entry for each term


def weighs_values(formula: Recurrence) -> bool:
    """Whether each output is a sum of v's rows, with weights that depend on nothing like v."""
    v, nodes = token_leaf(formula.operands, 2), in_order([*formula.terms.values(), formula.output])
    free: set[Node] = set()
    linear = {v, ZERO}
    for node in nodes:
        op, args = node.op, node.args
        is_free = free.issuperset(args) if args else node.scope != "like_v"
        if is_free and node is not WIDTHS["like_v"] and op != "sum_like_v":
            free.add(node)
        sums = {"add": args, "subtract": args, "negative": args, "spread_like_v": args}
        if op in ("where", "multiply", "divide"):  # one argument may be a weight
            weight = 0 if op == "where" else 1 if op == "divide" else int(args[1] in free)
            sums[op] = args[:weight] + args[weight + 1 :] if args[weight] in free else (node,)
        if op == "read" or (op in sums and linear.issuperset(sums[op])):
            linear.add(node)
    expected = [(x, linear if role.name == "value" else free) for role, x in formula.terms.items()]
    return formula.output in linear and all(x in own for x, own in expected)


@dataclass(frozen=True, eq=False)
class StepPlan:
    """A recurrence as graphs of plain operations, in which numbers broadcast."""

    terms: dict[Role, Node]
    output: Node
    d_reads: dict[int, Node]  # by the read's number; empty going forward
    # By operand leaf. The engine sums a "head" operand's over the tokens. A missing one is zero.
    gradients: dict[Node, Node]
    d_terms: dict[Role, Node]  # the leaves of the terms whose gradients are needed
    needs_reads: bool  # whether the gradients depend on what was read

    @cached_property
    def scans(self) -> list[Node]:
        """The nodes that carry a vector on, whether or not a pass needs their values."""
        return [x for x in in_order(self.terms.values()) if x.op in CARRIED]

    def numbers(self, *names: str) -> list[Role]:
        return sorted((x for x in self.terms if x.name in names), key=lambda x: x.number)


@lru_cache(maxsize=512)
def step_plan(
    formula: Recurrence, wanted: frozenset[str] | None = None, traced: bool = False
) -> StepPlan:
    """The forward's plan, or the backward's for the `wanted` operands.

    A library's own autodiff will differentiate a `traced` one.
    """

    def finished(nodes: list[Node]) -> list[Node]:
        # Apart, since one group is computed before the leaves that the next one's branches read.
        nodes = shielded(nodes) if traced else nodes
        new = rewritten(nodes, _broadcasting)
        return [new[x] for x in nodes]

    terms = dict(zip(formula.terms, finished(list(formula.terms.values())), strict=True))
    reads = [read_leaf(x.number) for x in formula.terms if x.name in ("before", "after")]
    # A decay that proves to be the same for every feature is one number to an engine.
    d_terms = {x: d_term_leaf(x, (terms if x == DECAY else formula.terms)[x]) for x in terms}
    leaves, found = [], {}
    if wanted is not None:
        leaves = [
            x
            for x in in_order([*formula.terms.values(), formula.output])
            if x.op == "operand" and x.type == "float"
            if formula.operands[x.value].name in wanted
        ]
        seeds = [(x, _for_each_entry(x, d_terms[role])) for role, x in formula.terms.items()]
        found = gradients([(formula.output, COTANGENT), *seeds], {*leaves, *reads})
        found = dict.fromkeys(reads, ZERO) | found

    def finished_at(keys: list[Node]) -> dict[Node, Node]:
        keys = [x for x in keys if x in found]
        return dict(zip(keys, finished([found[x] for x in keys]), strict=True))

    d_reads = {x.value: gradient for x, gradient in finished_at(reads).items()}
    by_operand = finished_at(leaves)
    used = set(in_order(by_operand.values()))
    d_terms = {role: d_term for role, d_term in d_terms.items() if d_term in used}
    needs_reads = not set(reads).isdisjoint([*used, *in_order(d_reads.values())])
    return StepPlan(terms, finished([formula.output])[0], d_reads, by_operand, d_terms, needs_reads)


def _for_each_entry(term: Node, d_term: Node) -> Node:
    is_shared = term.scope in AXES and d_term.scope not in AXES
    return apply("divide", d_term, WIDTHS[term.scope]) if is_shared else d_term


def _broadcasting(node: Node, args: list[Node]) -> Node | None:
    kind, _, axis = node.op.partition("_")
    if kind == "spread":
        return args[0]
    if kind == "sum" and args[0].scope != axis:
        return apply("multiply", args[0], WIDTHS[axis])
    return plain(node, args)
