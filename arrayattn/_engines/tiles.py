"""How the pairwise engine cuts the query-key plane into tiles, and which pairs are allowed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from arrayattn._engines.arrays import LONGEST_INNER_AXIS, sum_to
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.protocols import Backend

# Scores in one tile. A CPU wants them in cache, and an accelerator wants few, large launches.
_CPU_TILE, _ACCELERATOR_TILE = 2**19, 2**24
_SHORTEST_SIDE, _LONGEST_SIDE = 128, 2048


class Tile(NamedTuple):
    rows: slice
    columns: slice
    first_offset: int  # the first query's position minus the first key's
    steps: tuple[Array, Array]  # 0, 1, 2, ... down the rows and along the columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def offsets(self) -> Array:
        """Each query's position minus each key's."""
        return (self.steps[0][:, None] + self.first_offset) - self.steps[1][None, :]

    def of(self, x: Array) -> Array:
        """This tile of an array that broadcasts to (B, H, Nq, Nk)."""
        rows = slice(None) if x.shape[2] == 1 else self.rows
        return x[:, :, rows, slice(None) if x.shape[3] == 1 else self.columns]


class Tiling:
    """A grid over one problem."""

    def __init__(self, backend: Backend, problem: Pairwise) -> None:
        self.backend, self.problem = backend, problem
        batch, heads, queries, _ = problem.q.shape
        keys = problem.k.shape[2]
        accelerated = backend.on_accelerator(problem.q)
        budget = _ACCELERATOR_TILE if accelerated else _CPU_TILE
        side = 1 << (math.isqrt(max(budget // (batch * heads), 1)).bit_length() - 1)
        side = min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE)
        self.rows = spans(queries, side)
        width = side * side // min(side, queries)
        self.columns = spans(keys, min(width, LONGEST_INNER_AXIS) if accelerated else width)
        self.first_position = keys - queries

    def reach(self, rows: slice) -> slice:
        """The keys that the band lets any of these queries see. It may be empty."""
        left, right, keys = self.problem.left, self.problem.right, self.problem.k.shape[2]
        start = 0 if left is None else max(self.first_position + rows.start - left, 0)
        stop = keys if right is None else min(self.first_position + rows.stop + right, keys)
        return slice(start, max(start, stop))

    def live_columns(self, rows: slice) -> list[slice]:
        reach = self.reach(rows)
        return [x for x in self.columns if max(x.start, reach.start) < min(x.stop, reach.stop)]

    def tile(self, rows: slice, columns: slice, earlier: Sequence[Array] = ()) -> Tile:
        """The tile, whose masks a lazy library builds only once it has computed `earlier`."""
        xp, device = self.backend.xp, self.backend.device(self.problem.q)
        steps = [xp.arange(x.stop - x.start, device=device) for x in (rows, columns)]
        down, along = self.backend.after(steps, earlier)
        return Tile(rows, columns, self.first_position + rows.start - columns.start, (down, along))

    def allowed(self, tile: Tile) -> Array | None:
        """Where the band and both masks let a query attend, or None for everywhere."""
        left, right = self.problem.left, self.problem.right
        height, width = tile.shape
        conditions = []
        if left is not None and tile.first_offset + height - 1 > left:
            conditions.append(tile.offsets() <= left)
        if right is not None and tile.first_offset - width + 1 < -right:
            conditions.append(tile.offsets() >= -right)
        if self.problem.key_mask is not None:
            conditions.append(self.problem.key_mask[:, None, None, tile.columns])
        if self.problem.mask is not None:
            conditions.append(tile.of(self.problem.mask))
        allowed = None
        for condition in conditions:
            allowed = condition if allowed is None else allowed & condition
        return allowed


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class BlockSum:
    """A 4-axis gradient, summed block by block with no writes in place.

    `rows` and `columns` cut its last two axes. None, or an axis of size one, leaves it whole.
    """

    def __init__(
        self, xp: Any, like: Array, rows: list[slice], columns: list[slice] | None = None
    ) -> None:
        self.xp, self.like = xp, like
        self.rows = rows if like.shape[2] > 1 else [slice(0, 1)]
        self.columns = columns if columns and like.shape[3] > 1 else [slice(0, like.shape[3])]
        self.blocks: dict[tuple[int, int], Array] = {}

    def add(self, gradient: Array, rows: slice, columns: slice | None = None) -> Array:
        """Add one tile's share, and return the block that it went to."""
        rows = rows if len(self.rows) > 1 else self.rows[0]
        columns = columns if columns and len(self.columns) > 1 else self.columns[0]
        shape = (*self.like.shape[:2], rows.stop - rows.start, columns.stop - columns.start)
        block, key = sum_to(self.xp, gradient, shape), (rows.start, columns.start)
        self.blocks[key] = self.blocks[key] + block if key in self.blocks else block
        return self.blocks[key]

    def total(self) -> Array:
        def block(rows: slice, columns: slice) -> Array:
            found = self.blocks.pop((rows.start, columns.start), None)
            return self.xp.zeros_like(self.like[:, :, rows, columns]) if found is None else found

        strips = [join(self.xp, [block(r, c) for c in self.columns], 3) for r in self.rows]
        return join(self.xp, strips, 2)


def join(xp: Any, blocks: Sequence[Array], axis: int) -> Array:
    return blocks[0] if len(blocks) == 1 else xp.concat(list(blocks), axis=axis)
