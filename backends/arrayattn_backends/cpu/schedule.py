"""A plan's operations as the interpreter's steps, with as few trips to memory as it can.

Cheap operations on floats change one *held* value, which stays in registers: they name only their
other arguments, and "load" and "store" move it. The rest read and write whole slots.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from arrayattn_backends.formulas.graph import HOISTED_SCOPES, ZERO, Node, in_order
from arrayattn_backends.formulas.plan import PROBABILITY, Plan
from arrayattn_backends.formulas.source import slots

Place = tuple[str, int]  # a bank, and a slot in it

COSTLY = (
    *("floor", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
    *("remainder", "pow", "logaddexp"),
)
_SYMMETRIC = ("add", "multiply", "multiply_add", "equal", "not_equal", "logical_and", "logical_or")
# An operation's name for each argument that may be the held one. The rest hold their first.
_FORMS = {
    **{op: {0: op, 1: op} for op in _SYMMETRIC},
    "subtract": {0: "subtract", 1: "subtract_from"},
    "divide": {0: "divide", 1: "divide_into"},
    "where": {1: "where", 2: "unless"},
}


class Step(NamedTuple):
    stage: str
    op: str
    to: Node | Place | None  # a node goes to a temporary
    args: tuple[Node, ...]

    @property
    def scope(self) -> str:
        return self.stage if self.stage in HOISTED_SCOPES else "pair"

    @property
    def reads(self) -> list[Node]:
        """Later stages find a term in its own bank, and not in its temporary."""
        return [x for x in self.args if x.scope == self.scope]

    @property
    def is_cheap(self) -> bool:
        return self.op not in COSTLY and not (self.args and self.args[-1].type == "int")


def _results(
    used: Plan, terms: dict[str, list[Node]], backward: bool
) -> Iterator[tuple[str, Node, Place]]:
    for scope in HOISTED_SCOPES:
        yield from ((scope, x, (scope, slot)) for x, (_, slot) in slots(terms[scope]).items())
    yield "logit", used.logit, ("probabilities", 0)
    for n, (leaf, value) in enumerate(used.gradients.items()):
        yield "pull", value, ("sums" if leaf.scope in ("head", "query") else "gradients", n)
    # These two overwrite the d_weights and the dots, so they come last.
    if used.d_dot is not None:
        yield "pull", used.d_dot, ("d_weights", 0)
    yield "pull" if backward else "weight", used.weight, ("dots", 0)


def scheduled(used: Plan, terms: dict[str, list[Node]], backward: bool) -> list[Step]:
    """Every operation once. The logit's temporaries last until the weight and the gradients."""
    return in_steps(_results(used, terms, backward))


def in_steps(results: Iterable[tuple[str, Node, Place]]) -> list[Step]:
    """Those that put each stage's results in their places."""
    steps: list[Step] = []
    done: set[Node] = set()
    for stage, result, place in results:
        for node in in_order([result], done):
            if node.args and node not in done:
                steps.append(Step(stage, node.op, node, _arguments(node)))
                done.add(node)
        steps.append(Step(stage, "accumulate" if place[0] == "sums" else "copy", place, (result,)))
    return _needed(_in_registers(_needed(steps)))


def runs(steps: list[Step]) -> list[int]:
    """A number for each step, which the cheap ones that follow each other in a stage share."""
    breaks = (not (a.is_cheap and b.is_cheap and a.stage == b.stage) for a, b in pairwise(steps))
    return list(accumulate(breaks, initial=0))


def _arguments(node: Node) -> tuple[Node, ...]:
    """A `where` takes all but zero for true, and can swap its branches, so it needs no test."""
    if node.op != "where":
        return node.args
    test, yes, no = node.args
    if test.scope == node.scope and test.op == "logical_not":
        test, yes, no = test.args[0], no, yes
    if test.scope == node.scope and test.op == "not_equal" and test.args[1] is ZERO:
        test = test.args[0]
    return test, yes, no


def _needed(steps: list[Step]) -> list[Step]:
    """Without those whose temporary nothing reads."""
    read: set[Node] = set()
    kept = []
    for step in reversed(steps):
        if not isinstance(step.to, Node) or step.to in read:
            kept.append(step)
            read.update(step.reads)
    return kept[::-1]


def _in_registers(steps: list[Step]) -> list[Step]:
    uses = Counter(x for step in steps for x in step.reads)
    found: list[Step] = []
    for _, stage in groupby(steps, lambda step: step.stage):
        held = in_a_slot = None  # the last step's result is one or the other
        for step in stage:
            source = step.args[0]
            if step.op == "copy" and source is in_a_slot and uses[source] == 1:
                found[-1] = found[-1]._replace(to=step.to)
            elif step.is_cheap:
                found += _on_held(step, held)
                held, in_a_slot = step.to if isinstance(step.to, Node) else source, None
            else:
                found.append(step)
                held, in_a_slot = None, step.to
    return found


def _on_held(step: Step, held: Node | None) -> Iterator[Step]:
    """With a "store" of its result, which may turn out not to be needed."""
    stage, op, to, args = step
    forms = _FORMS.get(op, {0: op})
    place = min(forms, key=lambda n: (args[n] is not held, args[n] is ZERO))
    if args[place] is not held:
        yield Step(stage, "load", None, (args[place],))
    form, others = forms[place], args[:place] + args[place + 1 :]
    if op == "where" and others[1] is ZERO:
        form, others = f"keep_{form}", others[:1]
    if (stage, form, others) == ("pull", "keep_where", (PROBABILITY,)):
        form, others = "keep_live", ()  # which looks at them once for all the gradients
    if isinstance(to, Node):
        yield Step(stage, form, None, others)
    yield Step(stage, "accumulate" if op == "accumulate" else "store", to, ())
