"""What a kernel computes for a formula, and how often: once a head, query, key, lag or pair.

The engine turns a logit into PROBABILITY, its value under the softmax. That is zero for a hidden
pair, and without a softmax one for any other. Going back, the engine also provides D_WEIGHT, the
cotangent's product with the pair's value, and MEAN, its product with the output less the cotangent
of the log-sum-exp (zero without a softmax). Dropout multiplies D_WEIGHT on the way in, and `weight`
on the way out. Everything is linear in PROBABILITY, so the division by the softmax's total may go
to D_WEIGHT and MEAN.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from arrayattn_backends.formulas.derivatives import gradients, shielded, times
from arrayattn_backends.formulas.graph import (
    DOT,
    HOISTED_SCOPES,
    KEY_NORM2,
    MINUS_INFINITY,
    QUERY_NORM2,
    TIME_LAG,
    ZERO,
    Formula,
    Node,
    apply,
    in_order,
    leaf,
    operand_leaf,
    plain,
    rewritten,
)

PROBABILITY, D_WEIGHT, MEAN = (
    leaf(name, "float", "pair") for name in ("probability", "d_weight", "mean")
)
VISIBLE = leaf("visible", "bool", "pair")  # by the masks; only a plan for autodiff reads it

_CHEAP = ("add", "subtract", "multiply", "multiply_add", "negative", "abs", "nonnegative", "where")


@dataclass(frozen=True, eq=False)
class Plan:
    """A formula's outputs, as graphs of plain operations.

    The logit may be anything at a hidden pair. The other outputs are zero wherever PROBABILITY is.
    """

    formula: Formula
    logit: Node
    weight: Node  # PROBABILITY times the gain
    d_dot: Node | None  # None going forward, and if q, k and omega need no gradient
    # By leaf: an operand, QUERY_NORM2, KEY_NORM2 or TIME_LAG. The engine sums each over the pairs
    # that share the leaf's value. A leaf that is missing has a gradient of zero.
    gradients: dict[Node, Node]

    @property
    def outputs(self) -> list[Node]:
        return [self.logit, self.weight, *filter(None, [self.d_dot]), *self.gradients.values()]

    @cached_property
    def terms(self) -> dict[str, list[Node]]:
        """By scope, the hoisted values that a later scope reads. The forward's come first."""
        found = self.forward_terms
        return {x: list(dict.fromkeys(found[x] + y)) for x, y in _terms(self.outputs).items()}

    @cached_property
    def forward_terms(self) -> dict[str, list[Node]]:
        return _terms([self.logit, self.weight])

    @cached_property
    def kept(self) -> list[Node]:
        """The costly steps of a pair's logit that later outputs need. The weight's come first."""
        costly = {
            x
            for x in in_order([self.logit])
            if x.scope == "pair" and x.type == "float" and x.args and x.op not in _CHEAP
        }
        return [x for x in in_order(self.outputs[1:], costly) if x in costly]


def _terms(outputs: list[Node]) -> dict[str, list[Node]]:
    read = [x for node in in_order(outputs) for x in node.args if x.scope != node.scope]
    unique = dict.fromkeys([*read, *outputs])
    return {scope: [x for x in unique if x.scope == scope] for scope in HOISTED_SCOPES}


@lru_cache(maxsize=512)
def plan(formula: Formula, wanted: frozenset[str] = frozenset(), traced: bool = False) -> Plan:
    """The plan for the `wanted` gradients: "q", "k", "omega", "times" and operands' names.

    Every plan of a formula has the same graph for the logit. A `traced` one is the exception: a
    library's own autodiff will differentiate it.
    """
    live = apply("not_equal", PROBABILITY, ZERO)

    def guarded(x: Node) -> Node:
        if formula.built_in or _is_multiple_of_probability(x, safe):
            return x
        return apply("where", live, x, ZERO)

    safe = {PROBABILITY}
    gain = None if formula.gain is None else guarded(formula.gain)
    pulled = D_WEIGHT if gain is None else times(gain, D_WEIGHT)
    d_logit = times(PROBABILITY, apply("subtract", pulled, MEAN))
    seeds = [(formula.logit, d_logit)] if formula.softmax else []
    if formula.gain is not None:
        seeds.append((formula.gain, times(PROBABILITY, D_WEIGHT)))
    safe.update(seed for _, seed in seeds)

    leaves = _wanted_leaves(formula, wanted)
    found = gradients(seeds, leaves)
    logit = formula.logit
    if traced and not formula.built_in:
        counts = apply("logical_and", VISIBLE, apply("not_equal", logit, MINUS_INFINITY))
        logit = apply("where", counts, logit, MINUS_INFINITY)
    present = [x for x in leaves if x in found or x is DOT]
    outputs = [logit, PROBABILITY if gain is None else times(PROBABILITY, gain)]
    outputs += [guarded(found.get(x, ZERO)) for x in present]
    if traced:
        # Apart, since the logit comes before PROBABILITY, on which the others' branches depend.
        outputs = shielded(outputs[:1]) + shielded(outputs[1:])
    logit, weight, *values = map(rewritten(outputs, plain).__getitem__, outputs)
    by_leaf = dict(zip(present, values, strict=True))
    return Plan(formula, logit, weight, by_leaf.pop(DOT, None), by_leaf)


def _is_multiple_of_probability(x: Node, safe: set[Node]) -> bool:
    """Whether x is surely zero where PROBABILITY is."""
    return x in safe or (x.op == "negative" and x.args[0] in safe)


def _wanted_leaves(formula: Formula, wanted: frozenset[str]) -> list[Node]:
    leaves = [DOT] if wanted & {"q", "k", "omega"} else []
    named = {"q": QUERY_NORM2, "k": KEY_NORM2, "times": TIME_LAG}
    for place, operand in enumerate(formula.operands):
        if operand.type == "float":
            named[operand.name] = operand_leaf(formula.operands, place)
    return leaves + [node for name, node in named.items() if name in wanted]
