"""What the GPU kernels share of the search for live tiles, which they run on the device.

A listed tile is a *panel* of queries by a panel of keys, and a *strip* is 32 panels. One kernel
takes the maxima of some *fields* over each panel's tokens, another over each strip's panels. For
each panel the third tests the other side's strips, and then the panels of those that matter. That
gives a word of the list for each strip.

Nothing may wait for a result, so the floors come from a *probe*: the same pass, over the pairs near
the diagonal alone. Its results are partial sums of the true ones, so what lies under their rounding
lies under that of the whole sum.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.graph import (
    MINUS_INFINITY,
    OFFSET,
    ONE,
    TIME_LAG,
    WIDTH,
    ZERO,
    Formula,
    Node,
    apply,
    constant,
    leaf,
)
from arrayattn_backends.formulas.hiding import SPOILED
from arrayattn_backends.formulas.source import functions_source
from arrayattn_backends.problems import Array, Gradients, Pairwise
from arrayattn_backends.skipping import proof
from arrayattn_backends.skipping.live import Grid, LiveTiles, Numbers

STRIP = 32
PROBE_REACH = 32  # positions on each side
_SIDE, _MOST_PANELS = 64, 4096  # as on a CPU
# The keys in sight that repay a search: if it only finds hidden tiles, and if it needs a probe.
_KEYS_TO_HIDE, _KEYS_TO_FADE = 1024, 4096
_DTYPE = np.dtype(np.float32)

# A token's time less ORIGIN, which is any one time of its batch item; and the output's `allowance`.
_TIME, _ORIGIN, _ALLOWANCE = (leaf(x, "float", "token") for x in ("time", "origin", "allowance"))


class Search(NamedTuple):
    """All that decides its code, beside the formula and the wanted gradients."""

    fades: bool  # otherwise it reads no data, and leaves out only what the logit hides
    turns: bool = False
    turns_values: bool = False


class SearchCode(NamedTuple):
    """The struct `Search`. Each function calls `at.set_float(n, x)`, as a rule's terms do.

    `query`, `key` and `lag` set their fields from operands and the leaves of proof.py and of this
    file. `box` reads "head" operands, `query_most(n)`, `key_most(n)` and `lag_most(n)`,
    `least_offset()`, `most_offset()` and `gradient_floor(n)`. It sets one number: whether the box
    matters. A key's first field is one.
    """

    text: str
    fields: int  # the most of any scope
    gradients: tuple[proof.Term, ...]


@lru_cache(maxsize=512)
def search_of(formula: Formula) -> Search | None:
    """The kind of search that the formula could gain from."""
    is_rfa = formula.built_in and formula.gain is not None  # whose far keys keep their share
    flags = {
        x for x in formula.leaves if x.op == "operand" and formula.operands[x.value] in SPOILED
    }
    if is_rfa or not any(map(proof.sets_tiles_apart, formula.leaves - flags)):
        return None
    is_dense = any(x.kind == "pair" for x in formula.operands)  # which may hold anything
    if not is_dense and (not formula.softmax or _may_fade(formula)):
        return Search(fades=True)
    return Search(fades=False) if formula.softmax and proof.may_choose_nothing(formula) else None


def _may_fade(formula: Formula) -> bool:
    """Whether a pair's place does more than choose between −∞ and a logit."""

    def shown(node: Node, args: list[Node]) -> Node | None:
        if node.op == "where" and MINUS_INFINITY in args[1:]:
            return args[2 if args[1] is MINUS_INFINITY else 1]
        return None

    outputs = [formula.logit, formula.gain or formula.logit]
    new = graph.rewritten(outputs, shown)
    return any(map(proof.sets_tiles_apart, graph.in_order(new[x] for x in outputs)))


def search_for(problem: Pairwise) -> Search | None:
    """None where the band, the documents and the masks, which the kernels follow, will do."""
    if problem.q.shape[2] <= _SIDE or (search := search_of(problem.formula)) is None:
        return None
    keys = problem.k.shape[2]
    if problem.left is not None and problem.right is not None:
        keys = min(keys, problem.left + problem.right + 1)
    if keys < fewest_keys(search):
        return None
    return (
        Search(True, problem.omega is not None, problem.rotate_values) if search.fades else search
    )


def fewest_keys(search: Search) -> int:
    return _KEYS_TO_FADE if search.fades else _KEYS_TO_HIDE


def grid_of(problem: Pairwise, least_side: int = _SIDE) -> Grid:
    """Its side is a power of two, which grows so that the list stays small."""
    (batch, heads, queries), keys = problem.q.shape[:3], problem.k.shape[2]
    side = max(_SIDE, least_side, 1 << ((max(queries, keys) - 1) // _MOST_PANELS).bit_length())
    return Grid(batch, heads, -(-queries // side), -(-keys // side), side, side)


def strips(panels: int) -> int:
    return -(-panels // STRIP)


def numbers(problem: Pairwise, grid: Grid) -> dict[str, Any]:
    """What the kernels are told. Past `reach` no table of lags changes."""
    kinds = zip(problem.formula.operands, problem.operands, strict=True)
    return {
        "panel_shift": grid.width.bit_length() - 1,
        "reach": max((x.shape[-1] // 2 for own, x in kinds if own.kind == "lag"), default=0),
        "allowance": proof.allowance(problem, proof.forward_terms(problem.formula)[0], _DTYPE),
    }


def gradient_floors(
    xp: Any, problem: Pairwise, terms: Sequence[proof.Term], probed: Gradients
) -> Array:
    """(B, H, terms), before their logarithm. A gradient is (a multiple of B, H, ...)."""
    batch, heads = problem.q.shape[:2]

    def largest(x: Array) -> Array:
        x = xp.reshape(x, (batch, x.shape[0] // batch, heads, -1))
        return xp.astype(xp.maximum(xp.max(x, axis=(1, 3)), -xp.min(x, axis=(1, 3))), xp.float32)

    sizes = {name: largest(x) for name, x in probed.items()}
    floors = [
        reduce(xp.maximum, [sizes[name] for name in term.results if name in sizes])
        * math.exp(proof.allowance(problem, term, _DTYPE))
        for term in terms
    ]
    return xp.stack(floors, axis=2)


def as_live_tiles(grid: Grid, words: Numbers) -> LiveTiles:
    """From the queries' list."""
    words = np.reshape(words, (grid.lanes * grid.rows, -1)).astype("<i4")
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    return LiveTiles(grid, np.flatnonzero(bits[:, : grid.columns]))


@lru_cache(maxsize=256)
def search_code(formula: Formula, search: Search, wanted: frozenset[str] | None) -> SearchCode:
    """`wanted` is None going forward."""
    gradients: tuple[proof.Term, ...] = ()
    if search.fades and wanted is not None:
        gradients = proof.backward_terms(formula, wanted, search.turns_values)
    fields = _Fields(formula, search.fades, wanted is not None)
    matters = proof.may_show(formula, _DTYPE, True)
    if search.fades:
        # Going back, a row also keeps all that its output needs, however small its cotangent.
        outputs = proof.forward_terms(formula)
        matters = proof.proof(formula, outputs + gradients, search.turns, _DTYPE, True).matters
        floors = [apply("add", fields.least_output(), _ALLOWANCE), _ALLOWANCE][: len(outputs)]
        floors += [_log(leaf("gradient_floor", "float", "pair", n)) for n in range(len(gradients))]
        fields.given = {proof.floor_of(n): x for n, x in enumerate(floors)}
    box = _as_float(graph.rewritten([matters], fields.read)[matters])
    functions = {scope: list(found) for scope, found in fields.found.items()}
    text = functions_source(functions | {"box": [box]}, "Search")
    return SearchCode(text, max(map(len, functions.values())), gradients)


def _log(x: Node) -> Node:
    return apply("log", proof.spoiled_by(x, x))


def _as_float(x: Node) -> Node:
    if x.type == "bool":
        return apply("where", x, ONE, ZERO)
    return apply("to_float", x) if x.type == "int" else x


class _Fields:
    """Gives the ends that the proof reads, and notes the fields that they need."""

    def __init__(self, formula: Formula, fades: bool, backward: bool) -> None:
        self.found: dict[str, dict[Node, int]] = {"query": {}, "key": {ONE: 0}, "lag": {}}
        self.given: dict[Node, Node] = {}
        self.backward, self.lse = backward, proof.log_sum_exp(formula.softmax)
        self.measures = dict(proof.measures(formula.softmax, _DTYPE)) if fades else {}
        if not backward:  # a row that found no key in the probe may yet find one
            self.measures["lse"] = proof.spoiled_by(self.lse, self.lse)

    def end(self, scope: str, x: Node, is_high: bool) -> Node:
        """The least is kept negated, so that every field is a maximum."""
        if not is_high:
            return apply("negative", self.end(scope, apply("negative", x), True))
        place = self.found[scope].setdefault(x, len(self.found[scope]))
        return leaf(f"{scope}_most", "float", "pair", place)

    def least_output(self) -> Node:
        size = apply("multiply", constant(0.5), _log(proof.SQUARES["out"]))
        if self.backward:
            size = apply(
                "where", apply("equal", self.lse, MINUS_INFINITY), constant(math.inf), size
            )
        return self.end("query", size, False)

    def read(self, node: Node, _: list[Node]) -> Node | None:
        if node.op not in ("low", "high"):
            return self.given.get(node)
        own, is_high = node.value, node.op == "high"
        if own is OFFSET:
            return _as_float(leaf("most_offset" if is_high else "least_offset", "int", "pair"))
        if own is TIME_LAG:
            return apply("subtract", self._time("query", is_high), self._time("key", not is_high))
        if own.op == "measure":
            return self.end(own.scope, self.measures[own.value], is_high)
        if own is not WIDTH and (own.op != "operand" or own.scope == "pair"):
            return constant(is_high if own.type == "bool" else math.nan)
        x = _as_float(own)
        x = x if own.scope == "head" else self.end(own.scope, x, is_high)
        return apply("not_equal", x, ZERO) if own.type == "bool" else x

    def _time(self, scope: str, is_high: bool) -> Node:
        """A kernel subtracts two floats for each time, and rounds more than once."""
        parts = ((_TIME, 2.0**-20), (_ORIGIN, 2.0**-43))
        slack = apply("add", *(apply("multiply", apply("abs", x), constant(y)) for x, y in parts))
        return self.end(scope, apply("add" if is_high else "subtract", _TIME, slack), is_high)
