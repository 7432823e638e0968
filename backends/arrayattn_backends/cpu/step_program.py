"""Encodes a recurrence's plan as the integers that src/recurrent_binding.cpp reads.

A program is one pass over the tokens. It has actions that prepare a chunk's terms, the slots
through which the step takes and gives them, and actions that use its results. Elementwise work is
one kind of action, and goes to the interpreter. src/recurrent_call.h has the same lists of names.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from arrayattn_backends.cpu.generated import COMPILED_RUNS
from arrayattn_backends.cpu.program import Code
from arrayattn_backends.cpu.schedule import in_steps
from arrayattn_backends.formulas.graph import (
    ACROSS,
    AXES,
    Node,
    apply,
    in_order,
    leaf,
    rewritten,
)
from arrayattn_backends.formulas.recurrence import (
    COTANGENT,
    DECAY,
    WIDTHS,
    Recurrence,
    Role,
    StepPlan,
    read_leaf,
    step_plan,
)
from arrayattn_backends.problems import Array

KINDS = ("token", *AXES, "head")
ACTIONS = (
    *("compute", "compiled", "load_operand", "load_cotangent", "restore", "keep", "store_output"),
    *("store_gradient", "add_to_head", "sum", "largest"),
    *("series", "series_slope", "series_moments", "earlier_peak", "running_total", "later_total"),
)
MOST_SLOTS = 4096
_NONE = -1


class Held(NamedTuple):
    """A value in a slot of that axis. A number has to be copied to serve as a vector."""

    node: Node
    axis: str


class _Action(NamedTuple):
    name: str  # or "step"
    axis: str
    reads: list[Held]
    writes: list[Held]
    number: int = 0  # of an operand, a kept value or a head's value


def _axis_of(node: Node) -> str:
    return node.scope if node.scope in AXES else "token"


def _own(name: str, number: Any, axis: str) -> Held:
    """A value that the step makes, and that no formula of the plan names."""
    return Held(leaf(name, "float", axis, number), axis)


class ElementwiseRun(NamedTuple):
    """Elementwise work from slots to slots. Those of our own rules are compiled in."""

    inputs: list[Node]
    outputs: list[Node]

    @property
    def fingerprint(self) -> str:
        """Fifteen hexadecimal digits, the same wherever the work is."""
        nodes = [
            *self.inputs,
            *(x for x in in_order(self.outputs, self.inputs) if x not in self.inputs),
        ]
        steps = [
            (x.type,) if x in self.inputs else (x.op, x.value, [nodes.index(a) for a in x.args])
            for x in nodes
        ]
        text = repr((steps, [nodes.index(x) for x in self.outputs]))
        return hashlib.sha256(text.encode()).hexdigest()[:15]


class _Tap(NamedTuple):
    x: Held
    scaled: Held
    d_x: Held | None
    y: Held | None
    d_y: Held | None
    addend: Held | None


class _Pass:
    """Orders the actions that some results need, and gives each value a slot while it is in use."""

    def __init__(self, formula: Recurrence, kept: list[Node]) -> None:
        self.formula, self.kept = formula, kept
        self.actions: list[_Action] = []
        self.held: set[Held] = set()
        self.runs: list[ElementwiseRun] = []
        self.head_values: list[tuple[int, int]] = []

    def _head_slot(self, node: Node) -> int | None:
        if node.op == "width":
            return list(WIDTHS).index(node.value)
        if node.op != "operand" or self.formula.operands[node.value].kind != "head":
            return None
        if (node.value, 0) not in self.head_values:
            self.head_values += [(node.value, n) for n in range(len(self.formula.basis) + 1)]
        return len(WIDTHS) + self.head_values.index((node.value, 0))

    def _is_at_hand(self, node: Node) -> bool:
        return node.op == "constant" or self._head_slot(node) is not None

    def _arguments(self, node: Node) -> list[Held]:
        """Those of an operation that is not elementwise."""
        axis = node.op.removeprefix("sum_") if node.op.startswith("sum") else "like_k"
        return [Held(x, axis) for x in node.args[node.op.startswith("series") :]]

    def add(self, action: _Action) -> None:
        self.make(action.reads)
        self.actions.append(action)
        self.held.update(action.writes)

    def make(self, wanted: Iterable[Held]) -> None:
        """In rounds: numbers, then vectors, then the sums and scans that those allow."""
        wanted = [x for x in dict.fromkeys(wanted) if x not in self.held]
        known = {x.node for x in self.held if x.axis == _axis_of(x.node)}
        nodes = [x for x in in_order([x.node for x in wanted], known) if x not in known]
        rounds: dict[Node, int] = defaultdict(int)
        for node in nodes:
            rounds[node] = max((rounds[x] for x in node.args), default=0) + (node.op in ACROSS)
            if not node.args and not self._is_at_hand(node):
                self._load(node)

        def run_of(x: Held) -> tuple[int, str]:
            return rounds[x.node], x.axis

        # What leaves its own run of instructions needs a slot.
        results = list(wanted)
        for node in nodes:
            if node.op in ACROSS:
                results += self._arguments(node)
            for x in (Held(x, _axis_of(x)) for x in node.args if x.args and node.op not in ACROSS):
                if run_of(x) != run_of(Held(node, _axis_of(node))):
                    results.append(x)
        results += [Held(x.node, _axis_of(x.node)) for x in results if x.node.args]

        for number in range(max(rounds.values(), default=0) + 1):
            for node in nodes:
                if node.op in ACROSS and rounds[node] == number:
                    self.add(self.across(node))
            for axis in KINDS[:3]:
                own = [x for x in dict.fromkeys(results) if run_of(x) == (number, axis)]
                self._compute(axis, [x for x in own if x not in self.held])

    def across(self, node: Node) -> _Action:
        name, reads = node.op.partition("_like")[0], self._arguments(node)
        writes = [] if name == "series_moments" else [Held(node, _axis_of(node))]
        table = self.head_value(node.args[0]) if name.startswith("series") else 0
        return _Action(name, reads[0].axis, reads, writes, table)

    def head_value(self, operand: Node) -> int:
        return (self._head_slot(operand) or 0) - len(WIDTHS)

    def _load(self, node: Node) -> None:
        to = [Held(node, _axis_of(node))]
        if node.op == "operand":
            self.add(_Action("load_operand", to[0].axis, [], to, node.value))
        elif node is COTANGENT:
            self.add(_Action("load_cotangent", "like_v", [], to))
        else:
            self.add(_Action("restore", "like_v", [], to, self.kept.index(node)))

    def _compute(self, axis: str, results: list[Held]) -> None:
        if results:
            known = {x.node for x in self.held if x.axis == _axis_of(x.node)}
            reads = [x for x in in_order([x.node for x in results], known) if x in known]
            self.add(_Action("compute", axis, [Held(x, _axis_of(x)) for x in reads], results))

    def _slots(self) -> tuple[dict[Held, int], dict[str, int]]:
        last = {x: n for n, own in enumerate(self.actions) for x in own.reads + own.writes}
        slots: dict[Held, int] = {}
        counts = dict.fromkeys(KINDS[:3], 0)
        free: dict[str, list[int]] = defaultdict(list)
        for number, action in enumerate(self.actions):
            for x in action.writes:
                if not free[x.axis]:
                    free[x.axis].append(counts[x.axis])
                    counts[x.axis] += 1
                slots[x] = free[x.axis].pop()
            for x in dict.fromkeys(action.reads + action.writes):
                if last[x] == number:
                    free[x.axis].append(slots[x])
        return slots, counts

    def _run(self, action: _Action) -> ElementwiseRun:
        inputs = [x.node for x in action.reads]
        run = ElementwiseRun(inputs, [x.node for x in action.writes])
        self.runs.append(run)
        return run

    def _instructions(self, action: _Action, slots: dict[Held, int], code: Code) -> list[int]:
        # To the interpreter all values are alike, so the graph is copied with places for leaves.
        stage, reads = str(len(code.stages)), {x.node: x for x in action.reads}
        new: dict[Node, Node] = {}
        for node in in_order([x.node for x in action.writes], reads):
            if node in reads:
                place = "key" if reads[node].axis == action.axis else "given", slots[reads[node]]
            elif (slot := self._head_slot(node)) is not None:
                place = "head", slot
            else:
                new[node] = apply(node.op, *(new[x] for x in node.args)) if node.args else node
                continue
            new[node] = leaf("place", node.type, "pair", (*place, stage))
        code.write(in_steps((stage, new[x.node], ("key", slots[x])) for x in action.writes))
        return code.run_words(stage)

    def words(self, decay: list[Held], d_decay: Held | None, taps: list[list[_Tap]]) -> Array:
        (slots, counts), code = self._slots(), Code({})
        sides: list[list[list[int]]] = [[]]
        for action in self.actions:
            name, axis, reads, writes, number = action
            if name == "step":
                sides.append([])
                continue
            run = self._run(action) if name == "compute" and self.formula.carries else None
            if run and run.fingerprint in COMPILED_RUNS:
                name, rest = "compiled", [int(run.fingerprint, 16), len(reads) + len(writes)]
                rest += [x for held in reads + writes for x in (held.axis == axis, slots[held])]
            elif name == "compute":
                rest = self._instructions(action, slots, code)
            elif name.startswith("series"):
                rest = [*(slots[x] for x in reads + writes), number]
            elif not reads or not writes:
                rest = [slots[reads[0]], number] if reads else [number, slots[writes[0]]]
            else:
                rest = [slots[x] for x in (reads[-1], *writes, *reads[:-1])]
            sides[-1].append([ACTIONS.index(name), KINDS.index(axis), *rest])

        def slot(x: Held | None) -> int:
            return _NONE if x is None else slots[x]

        words = [*counts.values(), len(self.kept), len(self.head_values)]
        words += [x for value in self.head_values for x in value] + code.size_words()
        basis = np.array(self.formula.basis, np.float64).reshape(-1)
        words += [len(self.formula.basis), *basis.view(np.int64)]
        words += [KINDS.index(decay[0].axis), *map(slot, decay)] if decay else [0, _NONE]
        words.append(slot(d_decay))
        for moment in taps:
            words += [len(moment), *(slot(x) for tap in moment for x in tap)]
        for side in sides:
            words += [len(side), *(word for action in side for word in action)]
        self.size = max(
            *counts.values(), *code.sizes.values(), *map(len, sides), len(self.head_values)
        )
        encoded = np.array(words, np.int64)
        encoded.flags.writeable = False
        return encoded

    def step(self, plan: StepPlan, reads: list[Role], backward: bool) -> tuple[Any, ...]:
        """Adds the step, and gives its slots for `words`."""
        taps: list[list[_Tap]] = [[], [], []]
        given: list[Held | None] = []
        made: list[Held | None] = []

        def tap(moment: int, role: Role, y: Held | None, d_y: Held | None, addend: Any) -> None:
            d_x = Held(plan.d_terms[role], "like_k") if backward and role in plan.d_terms else None
            x, scaled = Held(plan.terms[role], "like_k"), _own("scaled", role, "like_k")
            taps[moment].append(_Tap(x, scaled, d_x, y, d_y if backward else None, addend))
            given.append(x)
            made.extend([scaled, d_x])

        for key in plan.numbers("key"):
            role, feedback = Role("value", key.number), Role("feedback", key.number)
            written = value = Held(plan.terms[role], "like_v")
            d_value = _own("d_term", role, "like_v")
            if feedback in plan.terms:
                written = _own("written", key.number, "like_v")
                tap(0, feedback, written, d_value, written if backward else value)
            tap(1, key, written, d_value, None)
            given.append(written if backward else value)
            made.append(d_value if backward else None if written is value else written)
        for role in reads:
            y = None if backward else Held(read_leaf(role.number), "like_v")
            d_y = Held(plan.d_reads[role.number], "like_v") if backward else None
            tap(0 if role.name == "before" else 2, role, y, d_y, None)
            given.append(d_y)
            made.append(y)

        decay, d_decay = [], None
        if DECAY in plan.terms:
            axis = _axis_of(plan.terms[DECAY])
            decay = [Held(plan.terms[DECAY], axis), *(_own("decay", n, axis) for n in range(3))]
            d_decay = (
                _own("d_term", DECAY, "like_k") if backward and DECAY in plan.d_terms else None
            )
        inputs, results = (
            list(filter(None, x)) for x in (given + decay[:1], [*made, *decay[1:], d_decay])
        )
        self.add(_Action("step", "", inputs, results))
        return decay, d_decay, taps


class StepProgram(NamedTuple):
    words: Array
    recording: Array | None  # a backward's first pass
    gradients: tuple[int, ...]  # the places of the operands that get one
    is_too_large: bool
    runs: list[ElementwiseRun]


@lru_cache(maxsize=512)
def kinds_of(formula: Recurrence) -> Array:
    return np.array(
        [2 * KINDS.index(x.kind) + (x.type == "bool") for x in formula.operands], np.int64
    )


@lru_cache(maxsize=512)
def step_program(formula: Recurrence, wanted: frozenset[str] | None = None) -> StepProgram:
    """The forward's program, or the backward's for the `wanted` gradients."""
    plan = step_plan(formula, wanted)
    reads = plan.numbers("before", "after")
    if wanted is None:
        only = _Pass(formula, [])
        step = only.step(plan, reads, backward=False)
        only.add(_Action("store_output", "like_v", [Held(plan.output, "like_v")], []))
        return StepProgram(only.words(*step), None, (), only.size > MOST_SLOTS, only.runs)

    gradients = _with_decay_by_feature(plan)
    used = in_order([*plan.d_reads.values(), *gradients.values()])
    kept_reads = [x for x in reads if read_leaf(x.number) in used]
    kept = [_own("written", x.number, "like_v").node for x in plan.numbers("feedback")]
    kept += [read_leaf(x.number) for x in kept_reads]

    first = _Pass(formula, kept)
    first.make(Held(x, "like_k") for x in plan.scans)
    first_step = first.step(plan, kept_reads, backward=False)
    for number, node in enumerate(kept):
        first.add(_Action("keep", "like_v", [Held(node, "like_v")], [], number))

    second = _Pass(formula, kept)
    step = second.step(plan, reads, backward=True)
    stores = [_store(second, operand, x) for operand, x in gradients.items()]
    second.make(x for store in stores for x in store.reads)
    for store in stores:
        second.add(store)
    words, recording = second.words(*step), first.words(*first_step)
    places = tuple(dict.fromkeys(x.value for x in gradients))
    is_too_large = max(first.size, second.size) > MOST_SLOTS
    return StepProgram(words, recording, places, is_too_large, first.runs + second.runs)


def _with_decay_by_feature(plan: StepPlan) -> dict[Node, Node]:
    """The operands' gradients. The step gives even one number's decay a gradient for each row."""
    d_term = plan.d_terms.get(DECAY)
    if d_term is None or d_term.scope == "like_k":
        return plan.gradients
    summed = apply("sum_like_k", _own("d_term", DECAY, "like_k").node)
    new = rewritten(plan.gradients.values(), lambda node, _: summed if node is d_term else None)
    return {operand: new[x] for operand, x in plan.gradients.items()}


def _store(own: _Pass, operand: Node, gradient: Node) -> _Action:
    place = operand.value
    if own.formula.operands[place].kind != "head":
        return _Action("store_gradient", operand.scope, [Held(gradient, operand.scope)], [], place)
    if gradient.op == "series_moments":
        return own.across(gradient)
    if gradient.op.startswith("sum"):  # a sum over everything needs none for each token
        gradient = gradient.args[0]
    held = Held(gradient, _axis_of(gradient))
    return _Action("add_to_head", held.axis, [held], [], own.head_value(operand))
