"""The pairwise engine: a streaming softmax over tiles, under any formula."""

import math
from functools import partial

from arrayattn._engines.arrays import (
    at_least,
    lowest,
    nonzero,
    shared_gradient,
    shared_matmul,
    sum_heads,
    widen,
)
from arrayattn._engines.rotation import angle_gradient, rotate
from arrayattn._engines.scoring import Scoring
from arrayattn._engines.sums import BlockSum, table_gradient
from arrayattn._engines.walk import Columns, Walk
from arrayattn_backends.formulas.graph import KEY_NORM2, QUERY_NORM2, TIME_LAG, ZERO, Node
from arrayattn_backends.formulas.plan import D_WEIGHT, MEAN, PROBABILITY, plan
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.protocols import Backend
from arrayattn_backends.skipping.live import LiveTiles
from arrayattn_backends.spoiled import (
    cleared,
    finite_part,
    hides_pairs,
    known_finite,
    may_hide,
    stand_in,
    with_clear_keys,
    within_sight,
)
from arrayattn_backends.tiles import Tile, Tiling, join


def forward(backend: Backend, problem: Pairwise, traced: bool) -> Attended:
    """`traced` says that a library's own autodiff is following."""
    walk = Walk(backend, problem, traced)
    return walk.forward(partial(_forward, walk.tiling, traced))


def live_tiles(backend: Backend, problem: Pairwise, traced: bool) -> LiveTiles:
    walk = Walk(backend, problem, traced)
    return walk.live_tiles(partial(_forward, walk.tiling, traced))


def _forward(tiling: Tiling, traced: bool, live: Columns) -> Attended:
    backend, problem, xp = tiling.backend, tiling.problem, tiling.backend.xp
    if not hides_pairs(problem) or known_finite(backend, *problem[:3]):
        return _stream(tiling, live, problem, traced, None)[0]
    q, spoiled_queries = cleared(xp, problem.q, stand_in(problem.formula))
    problem, spoiled_keys = with_clear_keys(xp, problem._replace(q=q))
    by_pairs = problem.mask is not None or may_hide(problem.formula)
    (out, peak, total), spoiled = _stream(
        tiling, live, problem, traced, spoiled_keys if by_pairs else None
    )
    if not by_pairs:
        spoiled = within_sight(backend, problem, spoiled_keys)
    spoiled = spoiled | (spoiled_queries & (total != 0))
    out = xp.where(spoiled[..., None], math.nan, out)
    return Attended(out, peak, xp.where(spoiled, math.nan, total))


def _stream(
    tiling: Tiling, live: Columns, problem: Pairwise, traced: bool, marked: Array | None
) -> tuple[Attended, Array]:
    """The result, and which rows count one of the (B, H, Nk) `marked` keys, if those are given."""
    backend, xp = tiling.backend, tiling.backend.xp
    scoring = Scoring(backend, problem, plan(problem.formula, traced=traced), tiling)
    blocks: list[tuple[Array, ...]] = []
    earlier: list[Array] = []
    for rows in tiling.rows:
        q = scoring.q[:, :, rows, :]
        total = xp.zeros((*q.shape[:3], 1), dtype=q.dtype, device=backend.device(q))
        mixed = xp.broadcast_to(total, (*q.shape[:3], scoring.v.shape[3]))
        peak = total + lowest(xp, q.dtype)
        reached = [] if marked is None else [total[..., 0] != 0]
        if problem.sinks is not None:
            sinks = total + problem.sinks[:, None, None]
            peak = at_least(xp, sinks, lowest(xp, q.dtype))
            total = xp.exp(sinks - peak)
        for columns in live(rows):
            tile = tiling.tile(rows, columns, earlier)
            logits, given, later = scoring.score(tile, *backend.after([q], earlier))
            new_peak = xp.maximum(peak, xp.max(logits, axis=-1, keepdims=True))
            given[PROBABILITY], rescale = xp.exp(logits - new_peak), xp.exp(peak - new_peak)
            total = total * rescale + xp.sum(given[PROBABILITY], axis=-1, keepdims=True)
            weights, survival = next(later), scoring.survival(tile)
            if marked is not None:
                counts = logits != -math.inf if problem.formula.softmax else weights != 0
                reached = [reached[0] | xp.any(counts & marked[:, :, None, columns], axis=-1)]
            weights = weights if survival is None else weights * survival
            mixed = mixed * rescale + shared_matmul(xp, weights, scoring.v[:, :, columns, :])
            peak, earlier = new_peak, [mixed, total, *reached]
        if not problem.formula.softmax:
            peak, total = xp.zeros_like(peak), xp.ones_like(total)
        blocks.append((mixed / nonzero(xp, total), peak[..., 0], total[..., 0], *reached))
    mixed, peak, total, *reached = (join(xp, parts, 2) for parts in zip(*blocks, strict=True))
    return Attended(scoring.to_output(mixed), peak, total), reached[0] if reached else None


def _without_spoiled_rows(
    backend: Backend, problem: Pairwise, attended: Attended, cotangents: Cotangents
) -> tuple[Pairwise, Attended, Cotangents, Array, Array]:
    """All in finite numbers, and the (B, H, Nq, 1) rows that are to give NaN, and nothing."""
    xp, (out, peak, total), (d_out, d_lse, wanted) = backend.xp, attended, cotangents
    fill = stand_in(problem.formula)
    q, spoiled = cleared(xp, problem.q, fill)
    spoiled = spoiled | ~xp.isfinite(total) | ~xp.all(xp.isfinite(out) & xp.isfinite(d_out), axis=3)
    used = xp.any(d_out != 0, axis=3)
    if d_lse is not None:
        spoiled, used = spoiled | ~xp.isfinite(d_lse), used | (d_lse != 0)
        d_lse = xp.where(spoiled, 0.0, d_lse)
    problem = problem._replace(q=q)
    if hides_pairs(problem):
        problem = problem._replace(k=cleared(xp, problem.k, fill)[0], v=finite_part(xp, problem.v))
    # Under the lowest peak, a pair that counts has an infinite probability, and NaN gradients.
    peak = xp.where(spoiled, lowest(xp, peak.dtype) if problem.formula.softmax else 0.0, peak)
    peak = xp.where(spoiled & ~used, math.inf, peak)
    out, d_out = (xp.where(spoiled[..., None], 0.0, x) for x in (out, d_out))
    attended = Attended(out, peak, xp.where(spoiled, 1.0, total))
    rows = (spoiled & used)[..., None], (spoiled & ~used)[..., None]
    return problem, attended, Cotangents(d_out, d_lse, wanted), *rows


def backward(
    backend: Backend, problem: Pairwise, attended: Attended, cotangents: Cotangents, traced: bool
) -> Gradients:
    walk = Walk(backend, problem, traced)
    run = partial(_backward, walk.tiling, attended, cotangents, traced)
    return walk.backward(attended, cotangents, run)


def _backward(
    tiling: Tiling, attended: Attended, cotangents: Cotangents, traced: bool, live: Columns
) -> Gradients:
    backend, problem = tiling.backend, tiling.problem
    xp, planned = backend.xp, plan(problem.formula, cotangents.wanted, traced)
    spoiled = unused = None
    given_rows = [x for x in (attended.out, attended.total, *cotangents[:2]) if x is not None]
    if not known_finite(backend, *problem[:3], *given_rows):
        problem, attended, cotangents, spoiled, unused = _without_spoiled_rows(
            backend, problem, attended, cotangents
        )
    scoring = Scoring(backend, problem, planned, tiling)
    sums = _Sums(scoring, cotangents.wanted)
    mixed, d_mixed = (scoring.from_output(widen(xp, x)) for x in (attended.out, cotangents.out))
    # Dividing the cotangents by the total spares dividing every tile of weights.
    divisor = nonzero(xp, attended.total)[..., None]
    d_sum = d_mixed / divisor
    mean = xp.sum(d_sum * mixed, axis=-1, keepdims=True)
    if cotangents.lse is not None:
        mean = mean - cotangents.lse[..., None] / divisor

    earlier: list[Array] = []
    for rows in tiling.rows:
        for columns in live(rows):
            tile = tiling.tile(rows, columns, earlier)
            q, d_rows = backend.after([scoring.q[:, :, rows, :], d_sum[:, :, rows, :]], earlier)
            logits, given, later = scoring.score(tile, q)
            if unused is not None and may_hide(problem.formula):  # an operand may be NaN too
                logits = xp.where(unused[:, :, rows, :], -math.inf, logits)
            given[PROBABILITY] = xp.exp(logits - attended.peak[:, :, rows, None])
            weights, survival, marks = next(later), scoring.survival(tile), None
            if spoiled is not None and not problem.formula.softmax:
                marks = spoiled[:, :, rows, :] & (weights != 0)
                weights = xp.where(marks, math.nan, weights)
            weights = weights if survival is None else weights * survival
            if planned.d_dot is not None or planned.gradients:
                d_weights = shared_matmul(xp, d_rows, scoring.v[:, :, columns, :].mT)
                d_weights = d_weights if marks is None else xp.where(marks, math.nan, d_weights)
                given[D_WEIGHT] = d_weights if survival is None else d_weights * survival
                given[MEAN] = mean[:, :, rows, :]
            d_dots = None if planned.d_dot is None else next(later)
            earlier = sums.add_products(
                tile, q, d_rows, weights, d_dots if planned.d_dot is not ZERO else None
            )
            for (leaf, node), pairs in zip(planned.gradients.items(), later, strict=True):
                earlier += [] if node is ZERO else sums.add_leaf(tile, leaf, pairs)
    return sums.gradients()


class _Sums:
    """The wanted gradients so far. Each `add` returns the blocks that it wrote."""

    def __init__(self, scoring: Scoring, wanted: frozenset[str]) -> None:
        self.scoring, self.xp, self.problem = scoring, scoring.xp, scoring.problem
        tiling, q = scoring.tiling, scoring.q
        self.data = {
            name: BlockSum(tiling, x, x.shape, tiling.rows if name == "q" else tiling.columns)
            for name, x in (("q", q), ("k", scoring.k), ("v", scoring.v))
            if name in wanted
        }
        if "omega" in wanted:
            self.data["omega"] = BlockSum(tiling, q, (1, q.shape[1], 1, q.shape[3] // 2), [])
        self.leaves: dict[Node | str, BlockSum] = {}

    def add_products(
        self, tile: Tile, q: Array, d_rows: Array, weights: Array, d_dots: Array | None
    ) -> list[Array]:
        xp, data, (rows, columns) = self.xp, self.data, tile[:2]
        k, v = self.scoring.k[:, :, columns, :], self.scoring.v[:, :, columns, :]
        written = []
        if "v" in data:
            written.append(data["v"].add(shared_gradient(xp, weights, d_rows, v.shape[1]), columns))
        if "q" in data and d_dots is not None:
            written.append(data["q"].add(shared_matmul(xp, d_dots, k), rows))
        if "k" in data and d_dots is not None:
            written.append(data["k"].add(shared_gradient(xp, d_dots, q, k.shape[1]), columns))
        if "omega" in data:
            # A pair turns by ω times its lag. Summing by token instead would cancel most digits.
            lag = self.scoring.lags(tile, weights)
            if d_dots is not None:
                written.append(data["omega"].add(-angle_gradient(q, (d_dots * lag) @ k), rows))
            if self.problem.rotate_values:
                written.append(data["omega"].add(angle_gradient((weights * lag) @ v, d_rows), rows))
        return written

    def add_leaf(self, tile: Tile, leaf: Node, pairs: Array) -> list[Array]:
        (batch, heads, queries, _), keys = self.problem.q.shape, self.problem.k.shape[2]
        if leaf is TIME_LAG:
            return [
                self._add("query_times", (batch, 1, queries, 1), tile, pairs),
                self._add("key_times", (batch, 1, 1, keys), tile, pairs),
            ]
        if leaf.op != "operand":
            return [self._add(leaf, self.scoring.norms[leaf].shape, tile, pairs)]
        shape = tuple(self.problem.operands[leaf.value].shape)
        if leaf.scope == "lag":
            pairs = table_gradient(self.xp, self.scoring.evaluator, tile, pairs, shape[1])
            return [self._add(leaf, (1, shape[0], 1, shape[1]), tile, pairs, cut=False)]
        by_scope = {"head": (1, heads, 1, 1), "query": (*shape, 1), "key": (*shape[:2], 1, keys)}
        return [self._add(leaf, by_scope.get(leaf.scope, shape), tile, pairs)]

    def _add(
        self, key: Node | str, shape: tuple[int, ...], tile: Tile, pairs: Array, cut: bool = True
    ) -> Array:
        if key not in self.leaves:
            tiling = self.scoring.tiling
            columns = tiling.columns if cut else None
            self.leaves[key] = BlockSum(tiling, self.scoring.q, shape, tiling.rows, columns)
        return self.leaves[key].add(pairs, tile.rows, tile.columns)

    def gradients(self) -> Gradients:
        xp, scoring, problem = self.xp, self.scoring, self.problem
        found = {name: x.total() for name, x in self.data.items()}
        for key, block_sum in self.leaves.items():
            total = block_sum.total()
            if key is QUERY_NORM2:
                found["q"] = found["q"] + 2 * total * scoring.q
            elif key is KEY_NORM2:
                found["k"] = (
                    found["k"] + 2 * sum_heads(xp, total, scoring.k.shape[1]).mT * scoring.k
                )
            elif isinstance(key, str):
                found[key] = total[..., 0] if key == "query_times" else -total[:, :, 0, :]
            else:
                shape = tuple(problem.operands[key.value].shape)
                found[problem.formula.operands[key.value].name] = xp.reshape(total, shape)
        if "omega" in found:
            found["omega"] = found["omega"][0, :, 0, :]
        if problem.omega is not None:
            for name in found.keys() & ({"q", "k", "v"} if problem.rotate_values else {"q", "k"}):
                turn = scoring.query_turn if name == "q" else scoring.key_turn
                found[name] = rotate(xp, found[name], *turn)
        if "q" in found and problem.scale != 1:
            found["q"] = found["q"] * problem.scale
        return found
