"""The tiles that the portable pairwise engine visits, from what can be read without waiting."""

from collections.abc import Callable

import numpy as np

from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.protocols import Backend
from arrayattn_backends.skipping.boxes import Boxes
from arrayattn_backends.skipping.live import Grid, LiveTiles
from arrayattn_backends.skipping.proof import may_choose_nothing, varies_by_place
from arrayattn_backends.skipping.relevance import Relevance, not_hidden
from arrayattn_backends.spoiled import is_at_hand
from arrayattn_backends.tiles import Tiling

_FEWEST_TILES = 16  # that repay a look at the formula
# A lazy library's graph takes about 32 KB a tile. It may have this many, or one for every so many
# tokens of all the heads, which is about the size of the queries.
_FEW_LAZY_TILES, _TOKENS_PER_LAZY_TILE = 1024, 128

Columns = Callable[[slice], list[slice]]  # the live ones of some rows


class Walk:
    """Autodiff that is `traced` may need a faint tile, so then only hidden ones are left out."""

    def __init__(self, backend: Backend, problem: Pairwise, traced: bool) -> None:
        self.backend, self.problem, self.traced = backend, problem, traced
        self.tiling = Tiling(backend, problem)
        while backend.is_lazy and self._graph_outgrows_data():
            self.tiling = Tiling(backend, problem, 2 * self.tiling.tile_shape[0])

    @property
    def count(self) -> int:
        return len(self.tiling.rows) * len(self.tiling.columns)

    def _graph_outgrows_data(self) -> bool:
        (batch, heads, queries, _), keys = self.problem.q.shape, self.problem.k.shape[2]
        most = max(batch * heads * (queries + keys) // (2 * _TOKENS_PER_LAZY_TILE), _FEW_LAZY_TILES)
        return bool(self.count > most and len(self._not_hidden().shared().numbers) > most)

    def forward(self, run: Callable[[Columns], Attended]) -> Attended:
        if self.count <= 1:
            return run(lambda _: self.tiling.columns)
        if relevance := self._relevance():
            return relevance.forward(lambda live: run(self._columns(live)))
        return run(self._columns(self._not_hidden()))

    def backward(
        self, attended: Attended, cotangents: Cotangents, run: Callable[[Columns], Gradients]
    ) -> Gradients:
        if self.count <= 1:
            return run(lambda _: self.tiling.columns)
        if relevance := self._relevance(*attended, *cotangents[:2]):
            return relevance.backward(attended, cotangents, lambda live: run(self._columns(live)))
        return run(self._columns(self._not_hidden()))

    def live_tiles(self, run: Callable[[Columns], Attended]) -> LiveTiles:
        """Those of `forward`, which it runs only if the choice depends on the result."""
        if self.count <= 1:
            return LiveTiles(Grid(1, 1, 1, 1, *self.tiling.tile_shape), np.zeros(1, np.int64))
        if relevance := self._relevance():
            return self._final(relevance.live_tiles(lambda live: run(self._columns(live))))
        return self._final(self._not_hidden())

    def _read(self, x: Array) -> Array | None:
        is_document = any(x is own for own in self.problem.segments or ())
        return self.backend.host_copy(x) if is_document or is_at_hand(self.backend, x) else None

    def _boxes(self, by_head: bool) -> Boxes:
        return Boxes(self.problem, self._read, *self.tiling.tile_shape, by_head)

    def _asks_formula(self) -> bool:
        return self.count >= _FEWEST_TILES and varies_by_place(self.problem.formula)

    def _dtype(self) -> type:
        return np.float64 if self.problem.q.dtype == self.backend.xp.float64 else np.float32

    def _has_wide_ints(self) -> bool:
        return bool(self.backend.index_dtype == self.backend.xp.int64)

    def _relevance(self, *others: Array | None) -> Relevance | None:
        problem = self.problem
        if self.traced or problem.far_field is not None or not self._asks_formula():
            return None
        needed = (*problem[:3], *problem.operands, problem.key_mask, problem.omega, *others)
        if any(self._read(x[..., :1]) is None for x in needed if x is not None):
            return None
        relevance = Relevance(self._boxes(True), self._dtype(), self._has_wide_ints())
        return relevance if relevance.boxes.is_placed and relevance.is_worth_a_search() else None

    def _not_hidden(self) -> LiveTiles:
        formula = self.problem.formula
        if self._asks_formula() and formula.softmax and may_choose_nothing(formula):
            boxes = self._boxes(is_at_hand(self.backend, self.problem.q))
            return not_hidden(boxes, self._dtype(), self._has_wide_ints())
        return self._boxes(False).search()

    def _final(self, live: LiveTiles) -> LiveTiles:
        mask = None if self.problem.mask is None else self._read(self.problem.mask)
        return live.shared() if mask is None else live.shared().within(mask)

    def _columns(self, live: LiveTiles) -> Columns:
        live, columns = self._final(live), self.tiling.columns
        return lambda rows: [columns[x] for x in live.columns_of(rows.start // live.grid.height)]
