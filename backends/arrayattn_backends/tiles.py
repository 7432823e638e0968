"""How array code cuts the query-key plane into tiles, and which pairs are allowed."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.protocols import Backend

# On Apple's M1 and M2, torch gets a product wrong once its inner axis reaches 32,767.
LONGEST_INNER_AXIS = 2**14

# Scores in one tile. A CPU wants them in cache, and an accelerator wants few, large launches.
_CPU_TILE, _ACCELERATOR_TILE = 2**19, 2**24
_SHORTEST_SIDE, _LONGEST_SIDE = 128, 2048


def counted(backend: Backend, start: int | Array, count: int, like: Array) -> Array:
    """start, start + 1, ... with shape (B or 1, count)."""
    steps = backend.xp.arange(count, dtype=backend.index_dtype, device=backend.device(like))
    # A compiler's symbolic integer is no `int`, so the test is for an array.
    return steps[None, :] + (cast(Array, start)[:, None] if backend.owns(start) else start)


def gather(backend: Backend, x: Array, places: Array) -> Array:
    """The tokens of (B or 1, N, ...) at the (B or 1, M) places, which must lie among them."""
    xp, batch = backend.xp, max(x.shape[0], places.shape[0])
    places = xp.reshape(xp.astype(places, backend.index_dtype), places.shape + (1,) * (x.ndim - 2))
    places = xp.broadcast_to(places, (batch, places.shape[1], *x.shape[2:]))
    return xp.take_along_axis(xp.broadcast_to(x, (batch, *x.shape[1:])), places, axis=1)


def tokens_from(backend: Backend, x: Array, start: int | Array, count: int, fill: float) -> Array:
    """`count` tokens of (B or 1, N, ...) from `start` on, with `fill` for those that it lacks."""
    xp, length = backend.xp, x.shape[1]
    if not backend.owns(start) and 0 <= start <= length - count:
        return x if count == length else x[:, start : start + count, ...]
    if length == 0:
        return xp.full((1, count, *x.shape[2:]), fill, dtype=x.dtype, device=backend.device(x))
    places = counted(backend, start, count, x)
    inside = (places >= 0) & (places < length)
    found = gather(backend, x, xp.where(inside, places, 0))
    return xp.where(xp.reshape(inside, inside.shape + (1,) * (x.ndim - 2)), found, fill)


class Tile(NamedTuple):
    rows: slice
    columns: slice
    query_positions: Array  # (B or 1, 1, height, 1)
    key_positions: Array  # (1, 1, 1, width)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def of(self, x: Array) -> Array:
        """This tile of an array that broadcasts to (B, H, Nq, Nk)."""
        rows = slice(None) if x.shape[2] == 1 else self.rows
        return x[:, :, rows, slice(None) if x.shape[3] == 1 else self.columns]


class Tiling:
    """A grid over one problem. A backend that compiles loops gets one tile: cut the problem."""

    def __init__(self, backend: Backend, problem: Pairwise, least_side: int = 1) -> None:
        self.backend, self.problem = backend, problem
        (batch, heads, queries, _), keys = problem.q.shape, problem.k.shape[2]
        accelerated = backend.on_accelerator(problem.q)
        budget = _ACCELERATOR_TILE if accelerated else _CPU_TILE
        side = 1 << (math.isqrt(max(budget // (batch * heads), 1)).bit_length() - 1)
        side = max(min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE), least_side)
        width = side * side // min(side, queries)
        width = min(width, LONGEST_INNER_AXIS) if accelerated else width
        if backend.compiles_loops:
            side = width = queries + keys
        self.rows, self.columns = spans(queries, side), spans(keys, width)
        self.tile_shape = side, width

        start = problem.query_start
        self.start = start if isinstance(start, int) else None
        self.query_positions = counted(backend, start, queries, problem.q)[:, None, :, None]
        self.key_positions = counted(backend, 0, keys, problem.q)[:, None, None, :]
        # The keys of each query's document.
        self.documents = [
            tokens_from(backend, x, start, queries, 0) for x in problem.segments or ()
        ]

    def tile(self, rows: slice, columns: slice, earlier: Sequence[Array] = ()) -> Tile:
        """The tile, whose masks a lazy library builds only once it has computed `earlier`."""
        positions = [self.query_positions[:, :, rows, :], self.key_positions[:, :, :, columns]]
        return Tile(rows, columns, *self.backend.after(positions, earlier))

    def allowed(self, tile: Tile) -> Array | None:
        """Where the band, the documents and both masks let a query attend; None for everywhere."""
        problem, (rows, columns, queries, keys) = self.problem, tile
        left, right, start = problem.left, problem.right, self.start
        most = self.backend.xp.iinfo(keys.dtype).max // 2  # no two positions are further apart
        conditions = []
        if left is not None and (start is None or start + rows.stop - 1 - columns.start > left):
            conditions.append(queries <= keys + min(left, most))
        if right is not None and (start is None or columns.stop - 1 - start - rows.start > right):
            conditions.append(queries >= keys - min(right, most))
        if self.documents:
            first, stop = (x[:, None, rows, None] for x in self.documents)
            conditions.append((first <= keys) & (keys < stop))
        if problem.key_mask is not None:
            conditions.append(problem.key_mask[:, None, None, columns])
        if problem.mask is not None:
            conditions.append(tile.of(problem.mask))
        return functools.reduce(operator.and_, conditions) if conditions else None


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def join(xp: Any, blocks: Sequence[Array], axis: int) -> Array:
    return blocks[0] if len(blocks) == 1 else xp.concat(list(blocks), axis=axis)


def repeat_heads(xp: Any, x: Array, heads: int) -> Array:
    """Give each of `heads` query heads its own copy of the head that it shares."""
    batch, shared, *rest = x.shape
    if shared == heads:
        return x
    copies = xp.broadcast_to(x[:, :, None, ...], (batch, shared, heads // shared, *rest))
    return xp.reshape(copies, (batch, heads, *rest))
