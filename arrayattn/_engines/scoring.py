"""A pairwise problem's data in the frame where it is scored, and its formula on a tile."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from arrayattn._engines.arrays import hide, shared_matmul, widen
from arrayattn._engines.rotation import rotate
from arrayattn._engines.times import lags, phases, positions
from arrayattn_backends import hashing
from arrayattn_backends.formulas.evaluation import Evaluator
from arrayattn_backends.formulas.graph import DOT, KEY_NORM2, QUERY_NORM2, TIME_LAG, Node
from arrayattn_backends.formulas.plan import VISIBLE, Plan
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.protocols import Backend
from arrayattn_backends.tiles import Tile, Tiling, repeat_heads

Turn = tuple[Array, Array]


class Scored(NamedTuple):
    logits: Array  # (B, H, height, width), −inf where a query may not attend
    given: dict[Node, Array]  # put PROBABILITY here, and D_WEIGHT and MEAN going back,
    later: Iterator[Array]  # to get the plan's other outputs


class Scoring:
    """q, k and v are in the working dtype, scaled, turned, and zero where they are padding."""

    def __init__(
        self, backend: Backend, problem: Pairwise, plan: Plan, tiling: Tiling | None = None
    ) -> None:
        self.backend, self.problem, self.outputs = backend, problem, tuple(plan.outputs)
        self.xp = xp = backend.xp
        (batch, heads, queries, _), keys = problem.q.shape, problem.k.shape[2]
        q = widen(xp, problem.q)
        self.q = q if problem.scale == 1 else q * problem.scale
        self.k = hide(xp, widen(xp, problem.k), problem.key_mask)
        self.v = hide(xp, widen(xp, problem.v), problem.key_mask)
        self.tiling = tiling or Tiling(backend, problem)
        self.evaluator = Evaluator(backend, problem, q.dtype)

        self.norms: dict[Node, Array] = {}
        if QUERY_NORM2 in problem.formula.leaves:
            self.norms[QUERY_NORM2] = xp.sum(self.q * self.q, axis=-1, keepdims=True)
        if KEY_NORM2 in problem.formula.leaves:
            own = xp.sum(self.k * self.k, axis=-1)[:, :, None, :]
            self.norms[KEY_NORM2] = repeat_heads(xp, own, heads)
        if problem.dropout is not None:
            seed = problem.dropout.seed
            self.streams = hashing.streams(xp, seed, batch, heads, backend.device(q))
        if problem.omega is None:
            return

        query_times, key_times = problem.query_times, problem.key_times
        start = problem.query_start
        if key_times is None:
            query_times = key_times = positions(backend, 0, keys, q)
            if queries != keys or backend.owns(start) or start != 0:
                query_times = positions(backend, start, queries, q)
        self.key_turn = self.query_turn = phases(backend, key_times, problem.omega, q.dtype)
        if query_times is not key_times:
            self.query_turn = phases(backend, query_times, problem.omega, q.dtype)
        self.q = self._turn_back(self.q, self.query_turn)
        self.k = self._turn_back(repeat_heads(xp, self.k, heads), self.key_turn)
        if problem.rotate_values:
            self.v = self._turn_back(repeat_heads(xp, self.v, heads), self.key_turn)

    def _turn_back(self, x: Array, turn: Turn) -> Array:
        return rotate(self.xp, x, turn[0], -turn[1])

    def to_output(self, mixed: Array) -> Array:
        """From the frame of `v` to the caller's."""
        return rotate(self.xp, mixed, *self.query_turn) if self.problem.rotate_values else mixed

    def from_output(self, out: Array) -> Array:
        """The inverse of `to_output`, and also its pullback."""
        return self._turn_back(out, self.query_turn) if self.problem.rotate_values else out

    def lags(self, tile: Tile, earlier: Array) -> Array:
        """t_i − t_j, which a lazy library computes only once it has `earlier`."""
        query_times, key_times = self.problem.query_times, self.problem.key_times
        if query_times is None or key_times is None:
            return self.xp.astype(tile.query_positions - tile.key_positions, self.q.dtype)
        spans = [query_times[:, tile.rows, :], key_times[:, tile.columns, :]]
        query_times, key_times = self.backend.after(spans, [earlier])
        return lags(self.xp, query_times, key_times, self.q.dtype)

    def score(self, tile: Tile, q: Array) -> Scored:
        """The tile whose queries are q."""
        xp, leaves, allowed = self.xp, self.problem.formula.leaves, self.tiling.allowed(tile)
        given = {leaf: tile.of(x) for leaf, x in self.norms.items()}
        if DOT in leaves:
            given[DOT] = shared_matmul(xp, q, self.k[:, :, tile.columns, :].mT)
        if TIME_LAG in leaves:
            given[TIME_LAG] = self.lags(tile, given.get(DOT, q))
        given[VISIBLE] = tile.key_positions >= 0 if allowed is None else allowed
        later = self.evaluator.values(self.outputs, tile, given)
        logits = next(later)
        if allowed is not None:
            logits = xp.where(allowed, logits, -math.inf)
        shape = (*q.shape[:2], *tile.shape)
        logits = logits if tuple(logits.shape) == shape else xp.broadcast_to(logits, shape)
        return Scored(logits, given, later)

    def survival(self, tile: Tile) -> Array | None:
        """What dropout multiplies the tile's weights by."""
        if self.problem.dropout is None:
            return None
        xp, rate = self.xp, self.problem.dropout.rate
        queries, keys = (xp.astype(x, xp.int32) for x in (tile.query_positions, tile.key_positions))
        kept = hashing.is_kept(self.streams, queries, keys, rate)
        return xp.astype(kept, self.q.dtype) * (1 / (1 - rate))
