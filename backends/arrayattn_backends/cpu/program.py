"""Encodes a formula's plan as the integers that src/program_reader.cpp reads.

A program says what the formula's stages need of the engine, and for a formula that is not compiled
into the extension it holds their instructions too. src/program.h has the same lists of names.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from arrayattn_backends.cpu.generated import COMPILED
from arrayattn_backends.cpu.schedule import COSTLY, Place, Step, runs, scheduled
from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.graph import HOISTED_SCOPES, Formula, Node
from arrayattn_backends.formulas.plan import D_WEIGHT, MEAN, PROBABILITY, Plan, plan
from arrayattn_backends.formulas.source import slots
from arrayattn_backends.problems import Array

MOST_OPERANDS = 64

SCOPES = (*HOISTED_SCOPES, "pair")
TYPES = ("float", "int", "bool")
STAGES = (*HOISTED_SCOPES, "logit", "weight", "pull")
SIZED_BANKS = (*HOISTED_SCOPES, "constants", "passing", "temporaries")
BANKS = (*SIZED_BANKS, "given", "gradients", "sums", "dots", "probabilities", "d_weights", "means")
_ON_FLOATS = (
    *("store", "accumulate", "keep_live", "negative", "abs", "sqrt", "nonnegative", "logical_not"),
    *("load", "add", "subtract", "subtract_from", "multiply", "divide", "divide_into", "maximum"),
    *("minimum", *graph.COMPARISONS, "logical_and", "logical_or", "keep_where", "keep_unless"),
    *("where", "unless", "multiply_add", *COSTLY),
)
_ON_INTS = (
    *("to_float", *graph.COMPARISONS, "copy", "negative", "abs", "bitwise_invert", "add"),
    *("subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum", "bitwise_and"),
    *("bitwise_or", "where"),
)
OPS = (*((x, "float") for x in _ON_FLOATS), *((x, "int") for x in _ON_INTS))
_OF_NORM2, _OF_TIME_LAG, _UNWANTED = -1, -2, -3

_IN_THE_TILE = {
    graph.DOT: "dots",
    PROBABILITY: "probabilities",
    D_WEIGHT: "d_weights",
    MEAN: "means",
}


class Program(NamedTuple):
    words: Array
    operand_gradients: tuple[int, ...]  # the places of the operands that get one
    has_time_gradient: bool


def whole_plan(formula: Formula) -> Plan:
    """The plan with every gradient, which is the one that gets compiled."""
    return plan(formula, frozenset({"q", "k", "times", *(x.name for x in formula.operands)}))


def number_of(formula: Formula) -> int:
    """The fingerprint as a positive int64."""
    return int(formula.fingerprint[:15], 16) + 1


@lru_cache(maxsize=512)
def program(formula: Formula, wanted: frozenset[str] | None = None) -> Program:
    """The forward's program, or the backward's for the `wanted` gradients."""
    asked = plan(formula, wanted or frozenset())
    is_compiled = formula.fingerprint in COMPILED
    used = whole_plan(formula) if is_compiled else asked
    terms = used.forward_terms if wanted is None else used.terms
    leaves = [] if wanted is None else list(used.gradients)

    words = [number_of(formula) if is_compiled else 0, formula.softmax]
    words += [used.logit is graph.DOT, used.weight is not PROBABILITY]
    words += [x in formula.leaves for x in (graph.QUERY_NORM2, graph.KEY_NORM2, graph.TIME_LAG)]
    words.append(len(formula.operands))
    for operand in formula.operands:
        words += [SCOPES.index(operand.kind), TYPES.index(operand.type)]
    words.append(len(leaves))
    for leaf in leaves:
        words += [SCOPES.index(leaf.scope), _owner(leaf) if leaf in asked.gradients else _UNWANTED]

    code = Code(terms)
    if is_compiled:
        code.sizes["temporaries", "float"] = len(used.kept)
    else:
        code.write(scheduled(used, terms, backward=wanted is not None))
    encoded = np.array([*words, *code.words()], np.int64)
    encoded.flags.writeable = False
    places = tuple(x.value for x in asked.gradients if x.op == "operand")
    return Program(encoded, places, graph.TIME_LAG in asked.gradients)


def _owner(leaf: Node) -> int:
    if leaf.op == "operand":
        return int(leaf.value)
    return _OF_TIME_LAG if leaf is graph.TIME_LAG else _OF_NORM2


def _store(node: Node) -> str:
    return "int" if node.type == "int" else "float"


class Code:
    """Instructions, with a place for each constant and temporary."""

    def __init__(self, terms: dict[str, list[Node]]) -> None:
        self.terms = {x: at for own in terms.values() for x, at in slots(own).items()}
        self.sizes = Counter((x.scope, _store(x)) for x in self.terms)
        self.places: dict[Node, Place] = {}
        self.stages: dict[str, list[list[int]]] = defaultdict(list)
        self._free: dict[tuple[str, str], list[Place]] = defaultdict(list)

    def write(self, steps: list[Step]) -> None:
        last_use = {x: n for n, step in enumerate(steps) for x in step.reads}
        run, free = runs(steps), self._free
        for number, step in enumerate(steps):
            sources = [self._place(x, step.scope) for x in step.args]
            for x, place in dict(zip(step.args, sources, strict=True)).items():
                if place[0] in ("passing", "temporaries") and last_use[x] == number:
                    free[place[0], _store(x)].append(place)
            to = step.to
            if isinstance(to, Node):
                bank = "passing" if run[number] == run[last_use[to]] else "temporaries"
                spare = free[bank, _store(to)]
                self.places[to] = spare.pop() if spare else self._new(bank, to)
                to = self.places[to]
            named = sources if to is None else [to, *sources]
            places = [n for bank, slot in named for n in (BANKS.index(bank), slot)]
            store = _store(step.args[-1]) if step.args else "float"
            self.stages[step.stage].append([OPS.index((step.op, store)), *places])

    def words(self) -> list[int]:
        return self.size_words() + [word for stage in STAGES for word in self.run_words(stage)]

    def run_words(self, stage: str) -> list[int]:
        instructions = self.stages[stage]
        return [len(instructions), *(word for x in instructions for word in x)]

    def size_words(self) -> list[int]:
        """The banks' sizes, and the constants."""
        words = [self.sizes[bank, store] for bank in SIZED_BANKS for store in ("float", "int")]
        constants = [x for x in self.places if x.op == "constant"]
        floats = np.array([x.value for x in constants if x.type != "int"], np.float64)
        words += [*floats.view(np.int64), *(x.value for x in constants if x.type == "int")]
        return words

    def _new(self, bank: str, node: Node) -> Place:
        self.sizes[bank, _store(node)] += 1
        return bank, self.sizes[bank, _store(node)] - 1

    def _place(self, node: Node, scope: str) -> Place:
        if node.op == "place":  # a recurrence's leaf
            return node.value[0], node.value[1]
        if node.op == "constant" and node not in self.places:
            self.places[node] = self._new("constants", node)
        if node.scope not in (scope, "constant"):
            return node.scope, self.terms[node][1]
        if node in self.places:
            return self.places[node]
        if node in _IN_THE_TILE:
            return _IN_THE_TILE[node], 0
        return "given", 1 + node.value if node.op == "operand" else 0
