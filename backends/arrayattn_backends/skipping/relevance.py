"""Proves from the formula that a tile is hidden, or too faint to change a result.

What a pair adds to a result is a *term*. A tile may go if every term's bound is under its *floor*:
the result's rounding, over the number of pairs that add to it. No result is known beforehand, so
the floors are guessed, low, from the tiles on the diagonal. They are checked against the results,
and in the rare case that one was too high the engine runs again, on the tiles that the results ask
for. All sizes are logarithms, and NaN is never under a floor.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.bounds import Interval, intervals
from arrayattn_backends.formulas.graph import DOT, KEY_NORM2, OFFSET, QUERY_NORM2, Formula, Node
from arrayattn_backends.formulas.plan import FLOW, MEAN, SHARE, plan
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients
from arrayattn_backends.skipping.boxes import Box, Boxes, Ends, Extent
from arrayattn_backends.skipping.live import LiveTiles, Numbers

Result = TypeVar("Result")

_NORM_SLACK = 2.0**-6  # covers sums in any order, rotation, and products in bfloat16
# How far below its bound on the diagonal a result is guessed to lie.
_OUTPUT_MARGIN, _GRADIENT_MARGIN, _PARTLY_HIDDEN_MARGIN = 4.0, 10.0, 40.0
_SAMPLES, _LEAST_SAVING = 256, 1 / 32
_SPREAD = np.outer([0.7548776662466927, 0.5698402909980532], np.arange(1, _SAMPLES + 1)) % 1


class _Term(NamedTuple):
    node: Node  # at a share of one
    factors: tuple[str, ...]  # "lag", or whose norm
    results: tuple[str, ...] = ()  # the gradients that it adds to


@lru_cache(maxsize=512)
def varies_by_place(formula: Formula) -> bool:
    """Whether it reads anything that sets whole tiles apart."""
    return any(
        x in (OFFSET, graph.TIME_LAG) or (x.op == "operand" and x.scope in ("query", "key", "lag"))
        for x in formula.leaves
    )


@lru_cache(maxsize=512)
def may_choose_nothing(formula: Formula) -> bool:
    """Whether it has a branch that looks made to hide pairs."""
    nothing = graph.MINUS_INFINITY if formula.softmax else graph.ZERO
    nodes = graph.in_order([formula.logit, formula.gain or formula.logit])
    return any(x.op == "where" and nothing in x.args[1:] for x in nodes)


def _forward_terms(formula: Formula) -> list[_Term]:
    return [_Term(plan(formula).weight, ("v",)), *[_Term(SHARE, ())] * formula.softmax]


@lru_cache(maxsize=512)
def _backward_terms(formula: Formula, wanted: frozenset[str], turns_values: bool) -> list[_Term]:
    planned = plan(formula, wanted)
    d_dot = planned.d_dot or graph.ZERO
    terms = [
        _Term(planned.weight, ("cotangent",), ("v",)),
        _Term(d_dot, ("k", "scale"), ("q",)),
        _Term(d_dot, ("q",), ("k",)),
        _Term(d_dot, ("q", "k", "lag"), ("omega",)),
        *[_Term(planned.weight, ("v", "cotangent", "lag"), ("omega",))] * turns_values,
        _Term(planned.gradients.get(QUERY_NORM2, graph.ZERO), ("q", "scale"), ("q",)),
        _Term(planned.gradients.get(KEY_NORM2, graph.ZERO), ("k",), ("k",)),
    ]
    # A running sum's gradient at the queries is all rounding, which its twin at the keys measures.
    twins: dict[Node, tuple[str, ...]] = {}
    for leaf, node in planned.gradients.items():
        if leaf not in (QUERY_NORM2, KEY_NORM2):
            names = ("query_times", "key_times")
            own = (formula.operands[leaf.value].name,) if leaf.op == "operand" else names
            size = graph.rewritten([node], _unsigned)[node]
            twins[size] = twins.get(size, ()) + own
    terms = [x for x in terms if x.results[0] in wanted]
    terms += [_Term(node, (), names) for node, names in twins.items()]
    return [x for x in terms if x.node is not graph.ZERO]


def _unsigned(node: Node, args: list[Node]) -> Node | None:
    """For `rewritten`: the same size, without the signs that stand outermost."""
    if node.op == "negative":
        return args[0]
    if node.op == "where":
        return graph.apply("where", node.args[0], *args[1:])
    return node


def _size(x: Interval[Any]) -> Numbers:
    found: Numbers = np.where(x.wild, np.nan, np.log(np.maximum(abs(x.low), abs(x.high))))
    return found


def _is_hidden(logit: Interval[Any]) -> Numbers:
    found: Numbers = (logit.high == -np.inf) & ~logit.wild
    return found


def _may_show(boxes: Boxes, dtype: Any, wide_ints: bool, box: Box) -> Numbers:
    logit = boxes.problem.formula.logit
    return ~_is_hidden(intervals([logit], boxes.leaves(box), dtype, wide_ints)[0])


def not_hidden(boxes: Boxes, dtype: Any, wide_ints: bool) -> LiveTiles:
    """The tiles whose logit may be more than −∞, whatever q and k hold."""
    return boxes.search(partial(_may_show, boxes, dtype, wide_ints))


class Relevance:
    """For a problem whose values are all at hand. `dtype` is NumPy's for the working dtype."""

    def __init__(self, boxes: Boxes, dtype: Any, wide_ints: bool = True) -> None:
        self.boxes, self.grid, self.problem = boxes, boxes.grid, boxes.problem
        self.formula, self.dtype, self.wide_ints = boxes.problem.formula, dtype, wide_ints
        self.by_query: dict[str, Extent] = {}
        self.by_key: dict[str, Extent] = {}
        self.only_hides = False  # so that neither the data nor the results need reading
        dropout = self.problem.dropout
        self.rounding = math.log(np.finfo(dtype).eps / 2 * (1 - (dropout.rate if dropout else 0)))

    def is_worth_a_search(self) -> bool:
        """Whether enough of a sample of tiles could go, if all norms were one."""
        grid, terms = self.grid, _forward_terms(self.formula)
        lane, row = np.arange(grid.lanes)[:, None], (_SPREAD[0] * grid.rows).astype(np.int64)
        first, stop = self.boxes.sight(0, lane, row)
        key = np.clip(first + _SPREAD[1] * (stop - first), 0, self.boxes.keys - 1)
        box = Box(0, lane, row, key.astype(np.int64) // grid.width)
        with np.errstate(all="ignore"):
            matters = self._test(terms, self._forward_guess(terms))(box)
        pairs = np.broadcast_to(self.boxes.in_sight(box) * (stop - first), (grid.lanes, _SAMPLES))
        if self.formula.softmax and may_choose_nothing(self.formula):
            shown = _may_show(self.boxes, self.dtype, self.wide_ints, box)
            self.only_hides = np.sum(pairs * matters) >= (1 - _LEAST_SAVING) * np.sum(pairs * shown)
        return bool(np.sum(pairs * ~matters) > _LEAST_SAVING * np.sum(pairs))

    def forward(self, run: Callable[[LiveTiles], Attended]) -> tuple[Attended, LiveTiles]:
        if self.only_hides:
            live = not_hidden(self.boxes, self.dtype, self.wide_ints)
            return run(live), live
        terms = _forward_terms(self.formula)
        with np.errstate(all="ignore"):
            self._measure_data()
            floors = self._forward_guess(terms)

        def needed(attended: Attended) -> Numbers:
            lse = self._lse(attended)
            length = np.minimum(self._squares(attended.out), np.finfo(self.dtype).max)
            sizes = np.stack([lse + np.log(length) / 2, lse][: len(terms)])
            # A row that is NaN already needs nothing more.
            least = np.fmin.reduceat(sizes, np.arange(0, sizes.shape[3], self.grid.height), 3)
            found: Numbers = least.reshape(floors.shape) + self._per_pair(self.boxes.keys)
            return found

        return self._checked(run, terms, floors, needed)

    def backward(
        self, attended: Attended, cotangents: Cotangents, run: Callable[[LiveTiles], Gradients]
    ) -> Gradients:
        boxes = self.boxes
        if self.only_hides:
            return run(not_hidden(boxes, self.dtype, self.wide_ints))
        terms = _backward_terms(self.formula, cotangents.wanted, self.problem.rotate_values)
        counts = {"q": boxes.keys, "k": boxes.queries, "v": boxes.queries}
        # Twice as many, since a gradient may have two terms and a squared norm's slope is 2·x.
        per_pair = np.reshape(
            [
                self._per_pair(4 * counts.get(x.results[0], boxes.queries * boxes.keys))
                for x in terms
            ],
            (-1, 1, 1),
        )
        with np.errstate(all="ignore"):
            self._measure_data()
            self._measure_rows(attended, cotangents)
            floors = self._guess(terms, lambda _: -_GRADIENT_MARGIN) + per_pair

        def needed(found: Gradients) -> Numbers:
            sizes = np.full((len(terms), self.grid.lanes, 1), -np.inf)
            for size, term in zip(sizes, terms, strict=True):
                for name in found.keys() & term.results:
                    np.maximum(size, np.log(self._largest(found[name])), out=size)
            floors: Numbers = sizes + per_pair
            return floors

        return self._checked(run, terms, floors, needed)[0]

    def _checked(
        self,
        run: Callable[[LiveTiles], Result],
        terms: list[_Term],
        floors: Numbers,
        needed: Callable[[Result], Numbers],
    ) -> tuple[Result, LiveTiles]:
        live = self.boxes.search(self._test(terms, floors))
        result = run(live)
        with np.errstate(all="ignore"):
            lower = np.fmin(floors, needed(result))
        if (lower < floors).any():
            more = self.boxes.search(self._test(terms, lower))
            if len(more.numbers) > len(live.numbers):
                del result
                return run(more), more
        return result, live

    def _per_pair(self, pairs: int) -> float:
        return self.rounding - math.log(pairs)

    def _host(self, x: Array) -> Numbers:
        return np.asarray(self.boxes.read(x), self.dtype)

    def _squares(self, x: Array) -> Numbers:
        x = self._host(x)
        squares: Numbers = np.einsum("bhnd,bhnd->bhn", x, x)
        return squares

    def _norms(self, x: Array) -> Numbers:
        """No smaller than they are, even if the squares underflow; NaN unless they are finite."""
        squares = self._squares(x) + x.shape[3] * np.finfo(self.dtype).tiny
        norms: Numbers = np.sqrt(squares + 0 * squares)
        return norms

    def _lse(self, attended: Attended) -> Numbers:
        peak, total = (self._host(x).astype(np.float64) for x in attended[1:])
        lse: Numbers = peak + np.log(total) if self.formula.softmax else 0 * total
        return lse

    def _largest(self, gradient: Array) -> Numbers:
        """Of its finite entries, for each lane or for all."""
        x = self._host(gradient)
        x = x.reshape(self.grid.lanes if x.shape[:2] == self.grid[:2] else 1, -1)
        found: Numbers = np.maximum(x.max(1, keepdims=True), -x.min(1, keepdims=True))
        if not np.isfinite(found).all():
            found = abs(x).max(1, keepdims=True, where=np.isfinite(x), initial=0)
        return found

    def _measure_data(self) -> None:
        boxes, mask = self.boxes, self.boxes.key_mask
        q, k, v = map(self._norms, self.problem[:3])
        if mask is not None:
            k, v = (np.where(mask[:, None, :], x, 0) for x in (k, v))
        self.by_query["q"] = boxes.of_queries(q * abs(self.problem.scale))
        self.by_key |= {"k": boxes.of_keys(k), "v": boxes.of_keys(v)}

    def _measure_rows(self, attended: Attended, cotangents: Cotangents) -> None:
        cotangent, lse = self._norms(cotangents.out), self._lse(attended)
        mean = cotangent * self._norms(attended.out)
        if cotangents.lse is not None:
            mean = mean + abs(self._host(cotangents.lse))
        # A row with no key has no share to give, and a spoiled one reaches all that it counts.
        lse = np.where(lse == -np.inf, np.inf, lse + 0 * mean)
        rows = {"cotangent": cotangent, "mean": mean, "lse": lse}
        self.by_query |= {name: self.boxes.of_queries(x) for name, x in rows.items()}

    def _bounds(self, terms: list[_Term], box: Box) -> tuple[Interval[Any], list[Numbers], Any]:
        """The logit, each term's size at a share of one, and where all of them are nothing."""
        level, lane, row, column = box
        ends: dict[str, Ends] = dict.fromkeys(["q", "k", "v", "cotangent", "mean"], (1.0, 1.0))
        ends |= {name: x.at(level, lane, row) for name, x in self.by_query.items()}
        ends |= {name: x.at(level, lane, column) for name, x in self.by_key.items()}
        most = {name: high * (1 + _NORM_SLACK) for name, (_, high) in ends.items()}
        most["v"] = most["v"] + 0 * most["k"]  # either one spoils a token
        most["scale"] = abs(self.problem.scale)

        given = self.boxes.leaves(box) | {SHARE: (1.0, 1.0)}
        dot, flow, mean = most["q"] * most["k"], most["cotangent"] * most["v"], most["mean"]
        given |= {DOT: (-dot, dot), FLOW: (-flow, flow), MEAN: (-mean, mean)}
        for leaf, name in ((QUERY_NORM2, "q"), (KEY_NORM2, "k")):
            if leaf in self.formula.leaves:
                least = np.square(ends[name][0] * (1 - _NORM_SLACK))
                least = np.where(least < np.finfo(self.dtype).tiny ** 0.5, 0, least)
                given[leaf] = least, np.square(most[name])
        if self.problem.omega is not None:
            low, high = given.get(graph.TIME_LAG, given[OFFSET])
            most["lag"] = np.maximum(-low, high)

        outputs = [self.formula.logit, *(x.node for x in terms)]
        logit, *found = intervals(outputs, given, self.dtype, self.wide_ints)
        sizes, is_zero = [], np.True_
        for term, x in zip(terms, found, strict=True):
            size = _size(x)
            is_zero = is_zero & (size == -np.inf)
            sizes.append(size + sum(np.log(most[name]) for name in term.factors))
        return logit, sizes, _is_hidden(logit) if self.formula.softmax else is_zero

    def _guess(self, terms: list[_Term], share: Callable[[Interval[Any]], Any]) -> Numbers:
        """(terms, lanes, rows): their sizes on the diagonal, or −∞ where that says nothing."""
        box = self.boxes.diagonal()
        logit, sizes, is_nothing = self._bounds(terms, box)
        found = np.empty((len(terms), self.grid.lanes, self.grid.rows))
        for guess, size in zip(found, sizes, strict=True):
            guess[...] = size + share(logit)
        return np.where(self.boxes.in_sight(box) & ~is_nothing & np.isfinite(found), found, -np.inf)

    def _forward_guess(self, terms: list[_Term]) -> Numbers:
        def share(logit: Interval[Any]) -> Numbers:
            low, high = (np.where(logit.wild, np.nan, x).astype(np.float64) for x in logit[:2])
            return np.where(low > -np.inf, low, high - _PARTLY_HIDDEN_MARGIN)

        margin = _OUTPUT_MARGIN if self.formula.softmax else 2 * _OUTPUT_MARGIN
        return self._guess(terms, share) - margin + self._per_pair(self.boxes.keys)

    def _test(self, terms: list[_Term], floors: Numbers) -> Callable[[Box], Numbers]:
        """Whether a box may hold a pair with a term that is not under its floor."""
        grid, lse = self.grid, self.by_query.get("lse")

        def extents(x: Numbers) -> list[Extent]:
            return [Extent(grid, own.reshape(*grid[:2], -1), 1) for own in x]

        by_row, by_column = extents(floors), []
        if lse:  # a large cotangent must reach far keys whose own gradients are small
            by_column = extents(np.take_along_axis(floors, self.boxes.rows_of_columns()[None], 2))

        def matters(box: Box) -> Numbers:
            level, lane, row, column = box
            logit, sizes, is_nothing = self._bounds(terms, box)
            share = np.where(logit.wild, np.nan, logit.high).astype(np.float64)
            share = share - lse.at(level, lane, row)[0] if lse else share
            is_faint = np.True_
            for place, size in enumerate(sizes):
                floor = by_row[place].at(level, lane, row)[0]
                if by_column:
                    floor = np.minimum(floor, by_column[place].at(level, lane, column)[0])
                size = size + share
                is_faint = is_faint & ((size < floor) | (size == -np.inf))
            found: Numbers = ~(is_faint | is_nothing)
            return found

        return matters
