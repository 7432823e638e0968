"""Finds the tiles that matter on a CPU, by the proof.

No result is known beforehand, so the floors are guessed, low, from the tiles on the diagonal. They
are checked against the results, and in the rare case that one was too high the engine runs again,
on the tiles that the results ask for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from arrayattn_backends.formulas.bounds import computed, intervals
from arrayattn_backends.formulas.graph import DOT, KEY_NORM2, OFFSET, QUERY_NORM2, TIME_LAG, Node
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients
from arrayattn_backends.skipping import proof
from arrayattn_backends.skipping.boxes import Box, Boxes, Extent
from arrayattn_backends.skipping.live import LiveTiles, Numbers
from arrayattn_backends.skipping.proof import MEASURES, SQUARES, Term

Result = TypeVar("Result")
Terms = tuple[Term, ...]

# How far below its bound on the diagonal a result is guessed to lie.
_OUTPUT_MARGIN, _GRADIENT_MARGIN, _PARTLY_HIDDEN_MARGIN = 4.0, 10.0, 40.0
_SAMPLES, _LEAST_SAVING = 256, 1 / 32
_SPREAD = np.outer([0.7548776662466927, 0.5698402909980532], np.arange(1, _SAMPLES + 1)) % 1
_UNMEASURED = dict.fromkeys(MEASURES.values(), (1.0, 1.0)) | {MEASURES["lse"]: (0.0, 0.0)}


def _may_show(boxes: Boxes, dtype: Any, wide_ints: bool, box: Box) -> Numbers:
    shows = proof.may_show(boxes.problem.formula, np.dtype(dtype), wide_ints)
    found: Numbers = computed((shows,), boxes.leaves(box), dtype)[0]
    return found


def not_hidden(boxes: Boxes, dtype: Any, wide_ints: bool) -> LiveTiles:
    """The tiles whose logit may be more than −∞, whatever q and k hold."""
    return boxes.search(partial(_may_show, boxes, dtype, wide_ints))


class Relevance:
    """For a problem whose values are all at hand. `dtype` is NumPy's for the working dtype."""

    def __init__(self, boxes: Boxes, dtype: Any, wide_ints: bool = True) -> None:
        self.boxes, self.grid, self.problem = boxes, boxes.grid, boxes.problem
        self.formula, self.dtype, self.wide_ints = self.problem.formula, np.dtype(dtype), wide_ints
        self.extents: dict[Node, Extent] = {}
        self.only_hides = False  # so that neither the data nor the results need reading

    def is_worth_a_search(self) -> bool:
        """Whether enough of a sample of tiles could go, if all norms were one."""
        grid, terms = self.grid, proof.forward_terms(self.formula)
        lane, row = np.arange(grid.lanes)[:, None], (_SPREAD[0] * grid.rows).astype(np.int64)
        first, stop = self.boxes.sight(0, lane, row)
        key = np.clip(first + _SPREAD[1] * (stop - first), 0, self.boxes.keys - 1)
        box = Box(0, lane, row, key.astype(np.int64) // grid.width)
        with np.errstate(all="ignore"):
            matters = self._test(terms, self._forward_guess(terms, np.nan))(box)
        pairs = np.broadcast_to(self.boxes.in_sight(box) * (stop - first), (grid.lanes, _SAMPLES))
        if self.formula.softmax and proof.may_choose_nothing(self.formula):
            shown = _may_show(self.boxes, self.dtype, self.wide_ints, box)
            self.only_hides = np.sum(pairs * matters) >= (1 - _LEAST_SAVING) * np.sum(pairs * shown)
        return bool(np.sum(pairs * ~matters) > _LEAST_SAVING * np.sum(pairs))

    def forward(self, run: Callable[[LiveTiles], Attended]) -> Attended:
        return run(self.live_tiles(run)) if self.only_hides else self._fading(run)[0]

    def live_tiles(self, run: Callable[[LiveTiles], Attended]) -> LiveTiles:
        """Those of `forward`, which it runs only if the choice depends on the result."""
        if self.only_hides:
            return not_hidden(self.boxes, self.dtype, self.wide_ints)
        return self._fading(run)[1]

    def _fading(self, run: Callable[[LiveTiles], Attended]) -> tuple[Attended, LiveTiles]:
        terms = proof.forward_terms(self.formula)
        with np.errstate(all="ignore"):
            self._measure_data()
            own_dot = self._least_own_dots() if self.formula.softmax else np.nan
            floors = self._forward_guess(terms, own_dot)

        def needed(attended: Attended) -> Numbers:
            lse = self._lse(attended)
            length = np.minimum(self._squares(attended.out), np.finfo(self.dtype).max)
            sizes = np.stack([lse + np.log(length) / 2, lse][: len(terms)])
            # A row that is NaN already needs nothing more.
            least = np.fmin.reduceat(sizes, np.arange(0, sizes.shape[3], self.grid.height), 3)
            found: Numbers = least.reshape(floors.shape) + self._per_pair(terms)
            return found

        return self._checked(run, terms, floors, needed)

    def backward(
        self, attended: Attended, cotangents: Cotangents, run: Callable[[LiveTiles], Gradients]
    ) -> Gradients:
        boxes = self.boxes
        if self.only_hides:
            return run(not_hidden(boxes, self.dtype, self.wide_ints))
        terms = proof.backward_terms(self.formula, cotangents.wanted, self.problem.rotate_values)
        per_pair = self._per_pair(terms)
        with np.errstate(all="ignore"):
            self._measure_data()
            self._measure_rows(attended, cotangents)
            floors = self._guess(terms, -_GRADIENT_MARGIN) + per_pair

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
        terms: Terms,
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

    def _per_pair(self, terms: Terms) -> Numbers:
        return np.reshape([proof.allowance(self.problem, x, self.dtype) for x in terms], (-1, 1, 1))

    def _host(self, x: Array) -> Numbers:
        return np.asarray(self.boxes.read(x), self.dtype)

    def _squares(self, x: Array) -> Numbers:
        x = self._host(x)
        squares: Numbers = np.einsum("bhnd,bhnd->bhn", x, x)
        return squares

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

    def _measured(self, names: tuple[str, ...], given: dict[Node, Any]) -> list[Numbers]:
        graphs = proof.measures(self.formula.softmax, self.dtype)
        return computed(tuple(graphs[x] for x in names), given, self.dtype)

    def _measure_data(self) -> None:
        boxes, mask, names = self.boxes, self.boxes.key_mask, ("q", "k", "v")
        given = {SQUARES[x]: self._squares(getattr(self.problem, x)) for x in names}
        q, k, v = self._measured(names, {**given, proof.SCALE: abs(self.problem.scale)})
        self.extents[MEASURES["q"]] = boxes.of_queries(q)
        for name, x in (("k", k), ("v", v)):
            shown = x if mask is None else np.where(mask[:, None, :], x, 0)
            self.extents[MEASURES[name]] = boxes.of_keys(shown)

    def _measure_rows(self, attended: Attended, cotangents: Cotangents) -> None:
        given = {
            SQUARES["cotangent"]: self._squares(cotangents.out),
            SQUARES["out"]: self._squares(attended.out),
            proof.PEAK: self._host(attended.peak),
            proof.TOTAL: self._host(attended.total),
            proof.D_LSE: 0.0 if cotangents.lse is None else self._host(cotangents.lse),
        }
        names = ("cotangent", "mean", "lse")
        for name, x in zip(names, self._measured(names, given), strict=True):
            self.extents[MEASURES[name]] = self.boxes.of_queries(x)

    def _proof(self, terms: Terms) -> proof.Proof:
        turns = self.problem.omega is not None
        return proof.proof(self.formula, terms, turns, self.dtype, self.wide_ints)

    def _leaves(self, box: Box) -> dict[Node, Any]:
        level, lane, row, column = box
        given: dict[Node, Any] = self.boxes.leaves(box) | _UNMEASURED
        for leaf, x in self.extents.items():
            given[leaf] = x.at(level, lane, row if leaf.scope == "query" else column)
        if self.problem.key_times is None:
            given[TIME_LAG] = given[OFFSET]
        return given | {proof.SCALE: abs(self.problem.scale)}

    def _guess(self, terms: Terms, log_probability: Any) -> Numbers:
        """(terms, lanes, rows): their sizes on the diagonal, or −∞ where that says nothing."""
        box, proven = self.boxes.diagonal(), self._proof(terms)
        outputs = (proven.is_nothing, *proven.sizes)
        is_nothing, *sizes = computed(outputs, self._leaves(box), self.dtype)
        found = np.empty((len(terms), self.grid.lanes, self.grid.rows))
        for guess, size in zip(found, sizes, strict=True):
            guess[...] = size + log_probability
        return np.where(self.boxes.in_sight(box) & ~is_nothing & np.isfinite(found), found, -np.inf)

    def _least_own_dots(self) -> Any:
        """(lanes, rows): of a query with the key at its position, or NaN if that may be hidden."""
        problem, boxes = self.problem, self.boxes
        start = int(boxes.starts[0])
        first, stop = max(0, -start), min(boxes.queries, boxes.keys - start)
        if len(boxes.starts) > 1 or first >= stop or problem.dropout or problem.mask is not None:
            return np.nan
        keys = slice(start + first, start + stop)
        q, k = self._host(problem.q)[:, :, first:stop], self._host(problem.k)[:, :, keys]
        by_key_head = q.reshape(*k.shape[:2], -1, *q.shape[2:])
        own = np.einsum("bhgnd,bhnd->bhgn", by_key_head, k).reshape(q.shape[:3]) * problem.scale
        if boxes.key_mask is not None:
            own = np.where(boxes.key_mask[:, None, keys], own, np.nan)
        own = np.pad(own, ((0, 0), (0, 0), (first, boxes.queries - stop)), constant_values=np.nan)
        return boxes.of_queries(own).at(*boxes.diagonal()[:3])[0]

    def _forward_guess(self, terms: Terms, own_dot: Any) -> Numbers:
        """A row gathers at least its own key, whose dot is far above the bound of −‖q‖‖k‖."""
        given = self._leaves(self.boxes.diagonal())
        q, k = given[MEASURES["q"]], given[MEASURES["k"]]
        most = q[1] * k[1]
        given[DOT] = np.minimum(np.fmax(own_dot, -most), most), most
        given[QUERY_NORM2], given[KEY_NORM2] = ((low**2, high**2) for low, high in (q, k))
        logit = intervals([self.formula.logit], given, self.dtype, self.wide_ints)[0]
        low, high = (np.where(logit.wild, np.nan, x).astype(np.float64) for x in logit[:2])
        log_probability = np.where(low > -np.inf, low, high - _PARTLY_HIDDEN_MARGIN)
        margin = _OUTPUT_MARGIN if self.formula.softmax else 2 * _OUTPUT_MARGIN
        return self._guess(terms, log_probability) - margin + self._per_pair(terms)

    def _test(self, terms: Terms, floors: Numbers) -> Callable[[Box], Numbers]:
        """Whether a box may hold a pair with a term that is not under its floor."""
        grid, outputs = self.grid, (self._proof(terms).matters,)

        def extents(x: Numbers) -> list[Extent]:
            return [Extent(grid, own.reshape(*grid[:2], -1), 1) for own in x]

        by_row, by_column = extents(floors), []
        # A large cotangent must reach far keys whose own gradients are small.
        if MEASURES["lse"] in self.extents:
            by_column = extents(np.take_along_axis(floors, self.boxes.rows_of_columns()[None], 2))

        def matters(box: Box) -> Numbers:
            (level, lane, row, column), given = box, self._leaves(box)
            for place, own in enumerate(by_row):
                floor = own.at(level, lane, row)[0]
                if by_column:
                    floor = np.minimum(floor, by_column[place].at(level, lane, column)[0])
                given[proof.floor_of(place)] = floor
            found: Numbers = computed(outputs, given, self.dtype)[0]
            return found

        return matters
