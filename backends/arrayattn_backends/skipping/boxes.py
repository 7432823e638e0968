"""What is known of a problem over a *box*: a tile, or at a higher level a square of tiles."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from arrayattn_backends.formulas.graph import OFFSET, TIME_LAG, WIDTH, Node
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.skipping.live import Grid, LiveTiles, Numbers

Read = Callable[[Array], Numbers | None]  # an array as NumPy's, if its values are to be had
Ends = tuple[Any, Any]

_FAN = 8  # a box is this many of the level below, each way
_WIDEST_TOP = 32
_FARTHEST = 2**41  # of a start, as in the kernels
_MOST_AT_ONCE = 1024  # boxes to split, so that the work stays in the cache


class Box(NamedTuple):
    """Many at once: the arrays broadcast."""

    level: int
    lane: Numbers
    row: Numbers
    column: Numbers


def _by_block(ends: Ends, size: int) -> Ends:
    starts = np.arange(0, ends[0].shape[-1], size)
    return np.minimum.reduceat(ends[0], starts, -1), np.maximum.reduceat(ends[1], starts, -1)


class Extent:
    """The least and greatest of (B or 1, heads, N) numbers in each block. NaN makes both NaN."""

    def __init__(self, grid: Grid, x: Numbers, size: int) -> None:
        def by_lane(x: Numbers) -> Numbers:
            if x.shape[:2] not in ((1, 1), grid[:2]):
                x = np.repeat(x, grid.heads // x.shape[1], axis=1)
                x = np.broadcast_to(x, (grid.batch, *x.shape[1:]))
            return x.reshape(-1, x.shape[2])

        low, high = (x, x) if size == 1 else _by_block((x, x), size)
        self._levels: list[Ends] = [(by_lane(low), by_lane(high))]

    def at(self, level: int, lane: Numbers, block: Numbers) -> Ends:
        while len(self._levels) <= level:
            self._levels.append(_by_block(self._levels[-1], _FAN))
        low, high = self._levels[level]
        place = block if len(low) == 1 else lane * low.shape[1] + block
        return low.take(place), high.take(place)


class _LagTable:
    """The least and greatest of any run of entries, from those of the runs of 1, 2, 4, ..."""

    def __init__(self, table: Numbers) -> None:
        self.radius, self.ends = table.shape[1] // 2, []
        for extreme in (np.minimum, np.maximum):
            runs = [table]
            for power in range(table.shape[1].bit_length() - 1):
                runs.append(extreme(runs[-1], np.roll(runs[-1], -(1 << power), axis=1)))
            self.ends.append(np.stack(runs))

    def at(self, head: Numbers, offsets: Ends) -> Ends:
        first, last = (self.radius + np.clip(x, -self.radius, self.radius) for x in offsets)
        power = np.frexp(last - first + 1)[1] - 1
        head, second = head % self.ends[0].shape[1], last + 1 - (1 << power)
        low, high = ((x[power, head, first], x[power, head, second]) for x in self.ends)
        return np.minimum(*low), np.maximum(*high)


class Boxes:
    """Without `by_head`, it leaves the operands and times unknown."""

    def __init__(
        self, problem: Pairwise, read: Read, height: int, width: int, by_head: bool
    ) -> None:
        self.problem, self.read, self.by_head = problem, read, by_head
        (batch, heads, queries), keys = map(int, problem.q.shape[:3]), int(problem.k.shape[2])
        start = problem.query_start
        known = np.array([start]) if isinstance(start, int) else None
        known = read(start) if hasattr(start, "shape") else known
        self.is_placed = known is not None
        self.starts = (
            np.zeros(1, np.int64)
            if known is None
            else known.astype(np.int64).clip(-_FARTHEST, _FARTHEST)
        )
        self.key_mask = None if problem.key_mask is None else read(problem.key_mask)
        edges = [x for x in map(read, problem.segments or ()) if x is not None and self.is_placed]
        if not (by_head or edges or len(self.starts) > 1 or self.key_mask is not None):
            batch = 1
        rows, columns = -(-queries // height), -(-keys // width)
        self.grid = Grid(batch, heads if by_head else 1, rows, columns, height, width)
        self.queries, self.keys = queries, keys

        # For each row of tiles, (B or 1, rows): a run of keys outside which it sees none.
        tops = self.starts[:, None] + np.arange(0, queries, height)
        bottoms = np.minimum(tops + height, self.starts[:, None] + queries) - 1
        self.first, self.stop = np.zeros_like(tops), np.full_like(tops, keys)
        if self.is_placed and problem.left is not None:
            self.first = np.maximum(self.first, tops - problem.left)
        if self.is_placed and problem.right is not None:
            self.stop = np.minimum(self.stop, bottoms + problem.right + 1)
        if edges:
            first, stop = (
                np.take_along_axis(x, np.clip(places, 0, keys - 1), axis=1)
                for x, places in zip(edges, (tops, bottoms), strict=True)
            )
            self.first, self.stop = np.maximum(self.first, first), np.minimum(self.stop, stop)

    def of_queries(self, x: Numbers) -> Extent:
        return Extent(self.grid, np.broadcast_to(x, (*x.shape[:2], self.queries)), self.grid.height)

    def of_keys(self, x: Numbers) -> Extent:
        return Extent(self.grid, np.broadcast_to(x, (*x.shape[:2], self.keys)), self.grid.width)

    @cached_property
    def _sight(self) -> tuple[Extent, Extent, Extent | None]:
        first, stop = (Extent(self.grid, x[:, None, :], 1) for x in (self.first, self.stop))
        mask = self.key_mask
        return first, stop, None if mask is None else self.of_keys(mask[:, None, :])

    def sight(self, level: int, lane: Numbers, row: Numbers) -> Ends:
        first, stop, _ = self._sight
        return first.at(level, lane, row)[0], stop.at(level, lane, row)[1]

    def in_sight(self, box: Box) -> Numbers:
        """Whether the band, the documents and `key_mask` may show a pair."""
        (first, stop), allowed = self.sight(*box[:3]), self._sight[2]
        width = self.grid.width * _FAN**box.level
        found: Numbers = np.maximum(first, box.column * width) < np.minimum(
            stop, (box.column + 1) * width
        )
        if allowed is not None:
            found = found & allowed.at(box.level, box.lane, box.column)[1]
        return found

    def _start(self, lane: Numbers) -> Numbers:
        starts: Numbers = self.starts[lane // self.grid.heads % len(self.starts)]
        return starts

    def diagonal(self) -> Box:
        """For each (lane, row), the tile of its first query's own key, or the nearest unmasked."""
        grid = self.grid
        lane, row = np.arange(grid.lanes)[:, None], np.arange(grid.rows)
        first, last = np.zeros(1, np.int64), np.full(1, self.keys - 1)
        if self.key_mask is not None:
            first, last = self.key_mask.argmax(1), last - self.key_mask[:, ::-1].argmax(1)
        item = lane // grid.heads % len(first)
        key = np.clip(self._start(lane) + row * grid.height, first[item], last[item])
        return Box(0, lane, row, key // grid.width)

    def rows_of_columns(self) -> Numbers:
        """For each (lane, column), the row of the query that stands at its first key."""
        grid = self.grid
        query = np.arange(grid.columns) * grid.width - self._start(np.arange(grid.lanes)[:, None])
        rows: Numbers = np.clip(query // grid.height, 0, grid.rows - 1)
        return rows

    def offsets(self, box: Box) -> Ends:
        """Of the pairs in the band."""
        height, width = (x * _FAN**box.level for x in self.grid[4:])
        start, left, right = self._start(box.lane), self.problem.left, self.problem.right
        low = (start + box.row * height + 1) - np.minimum((box.column + 1) * width, self.keys)
        high = (start + np.minimum((box.row + 1) * height, self.queries) - 1) - box.column * width
        if right is not None:
            low, high = np.maximum(low, -right), np.maximum(high, -right)
        if left is not None:
            low, high = np.minimum(low, left), np.minimum(high, left)
        return low, high

    @cached_property
    def _operands(self) -> dict[Node, Any]:
        found: dict[Node, Any] = {}
        makers = {"query": self.of_queries, "key": self.of_keys, "lag": _LagTable}
        for leaf in self.problem.formula.leaves if self.by_head else ():
            if leaf.op == "operand" and leaf.scope != "pair":
                x = self.read(self.problem.operands[leaf.value])
                if x is not None:
                    found[leaf] = x if leaf.scope == "head" else makers[leaf.scope](x)
        return found

    @cached_property
    def _times(self) -> tuple[Extent, Extent] | None:
        if self.problem.key_times is None or not self.by_head:
            return None
        queries, keys = self.read(self.problem.query_times), self.read(self.problem.key_times)
        if queries is None or keys is None:
            return None
        queries, keys = (x.sum(2, np.float64)[:, None, :] for x in (queries, keys))
        return self.of_queries(queries), self.of_keys(keys)

    def leaves(self, box: Box) -> dict[Node, Ends]:
        """The intervals of those that do not depend on q and k."""
        level, lane, row, column = box
        width, head = int(self.problem.q.shape[3]), lane % self.grid.heads
        found: dict[Node, Ends] = {WIDTH: (width, width)}
        if self.is_placed:
            found[OFFSET] = self.offsets(box)
        if self._times:
            early, late = self._times[0].at(level, lane, row)
            first, last = self._times[1].at(level, lane, column)
            # A kernel subtracts two floats for each time, and rounds more than once.
            low, high, slack = early - last, late - first, np.maximum(-early, late) * 2.0**-44
            found[TIME_LAG] = (
                low - (abs(low) * 2.0**-20 + slack),
                high + (abs(high) * 2.0**-20 + slack),
            )
        for leaf, x in self._operands.items():
            if leaf.scope == "head":
                found[leaf] = (x[head % len(x)],) * 2
            elif leaf.scope != "lag":
                found[leaf] = x.at(level, lane, row if leaf.scope == "query" else column)
            elif self.is_placed:
                found[leaf] = x.at(head, found[OFFSET])
        return found

    def search(self, matters: Callable[[Box], Numbers] | None = None) -> LiveTiles:
        """The tiles in sight that matter. Only a box that may hold one is split."""
        grid = self.grid

        def counts(level: int) -> list[int]:
            return [-(-n // _FAN**level) for n in (grid.rows, grid.columns)]

        def descend(level: int, lane: Numbers, row: Numbers, column: Numbers) -> Iterator[Numbers]:
            rows, columns = counts(level)
            box = Box(level, lane, np.minimum(row, rows - 1), np.minimum(column, columns - 1))
            live = (lane >= 0) & (row < rows) & (column < columns) & self.in_sight(box)
            live = live if matters is None else live & matters(box)
            if level == 0:
                yield ((lane * grid.rows + row) * grid.columns + column)[live]
                return
            lane, row, column = (np.broadcast_to(x, live.shape)[live] for x in (lane, row, column))
            # With the many boxes along the last axis, NumPy's inner loops are long.
            parts = np.arange(_FAN)[:, None]
            for start in range(0, len(lane), _MOST_AT_ONCE):
                some = slice(start, start + _MOST_AT_ONCE)
                below = row[some] * _FAN + parts[:, None], column[some] * _FAN + parts
                yield from descend(level - 1, lane[some], *below)

        top = next(level for level in range(64) if max(counts(level)) <= _WIDEST_TOP)
        places = np.ix_(*map(np.arange, (grid.lanes, *counts(top))))
        with np.errstate(all="ignore"):
            found = [np.zeros(0, np.int64), *descend(top, *places)]
        return LiveTiles(grid, np.sort(np.concatenate(found)))
