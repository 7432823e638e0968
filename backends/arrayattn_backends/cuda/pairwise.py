"""Launches the pairwise kernels."""

import math
from typing import Any

import numpy as np

from arrayattn_backends import hashing
from arrayattn_backends.cuda.arguments import PairwiseArguments, Side, View
from arrayattn_backends.cuda.launch import Launcher, blocks_for
from arrayattn_backends.cuda.programs import BACKWARD_ROWS, TILE, forward_rows, terms_bytes
from arrayattn_backends.cuda.rules import Pass
from arrayattn_backends.cuda.search import list_tiles, probing
from arrayattn_backends.gpu.limits import band
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.skipping.device import Search, as_live_tiles, grid_of, search_for
from arrayattn_backends.skipping.live import Grid, LiveTiles
from arrayattn_backends.spoiled import hides_pairs

_THREADS, _WARPS = 128, 4
_OPERAND_AXES = {"head": "h", "query": "bhr", "key": "bhr", "lag": "hc", "pair": "bhrc"}
_TABLE_STEP = 128  # no block has more rows, so no block's part of a lag table leaves the table
_TABLE_SUMS_PER_TOKEN = 64  # the memory for a table's gradient: as much as a row of the data
_SHORTEST_SPLIT = 4 * TILE
_SPLITS_PER_PROCESSOR = 4  # a block has one tile on its way at a time, too little to fill the bus
# Below each dtype's rounding, with room for mu's gradient, which weighs far keys by their lag.
_FAR_ROUNDING = {"float32": 2.0**-26, "float16": 2.0**-15, "bfloat16": 2.0**-12}


def forward(launcher: Launcher, problem: Pairwise) -> Attended:
    attended, arguments = _start_forward(launcher, problem)
    if search := search_for(problem):
        _search_forward(launcher, problem, arguments, search)
    _sweep_forward(launcher, arguments)
    return attended


def live_tiles(launcher: Launcher, problem: Pairwise) -> LiveTiles | None:
    """It waits for the device."""
    if (search := search_for(problem)) is None:
        return None
    grid, words = _search_forward(launcher, problem, _start_forward(launcher, problem)[1], search)
    return as_live_tiles(grid, np.array(words.tolist()))


def _start_forward(launcher: Launcher, problem: Pairwise) -> tuple[Attended, Any]:
    batch, heads, queries, _ = problem.q.shape
    shape, width = (batch, heads, queries), launcher.variant.width
    out = launcher.empty(*shape, problem.v.shape[-1], dtype="float32" if problem.wide_out else None)
    attended = Attended(out, launcher.floats(*shape), launcher.floats(*shape))
    arguments = _prepare(launcher, problem, attended, None)
    arguments.blocks = blocks_for(queries, forward_rows(launcher.variant.program("forward")))
    arguments.splits = splits = _splits(launcher, problem)
    if splits > 1:
        arguments.partial = launcher.scratch(math.prod(shape) * splits * (width + 4))
    return attended, arguments


def _search_forward(
    launcher: Launcher, problem: Pairwise, arguments: Any, search: Search
) -> tuple[Grid, Array]:
    if search.fades:
        with probing(arguments):
            _sweep_forward(launcher, arguments)
    grid = grid_of(problem, forward_rows(launcher.variant.program("forward")))
    return grid, list_tiles(launcher, problem, arguments, search, grid, {})


def _sweep_forward(launcher: Launcher, arguments: Any) -> None:
    pairs = arguments.batch * arguments.heads
    blocks = pairs * arguments.blocks * arguments.splits
    launcher.launch("forward", "pairwise_forward", blocks, _THREADS, arguments)
    if arguments.splits > 1:
        rows = _THREADS * 8 // launcher.variant.width
        blocks = blocks_for(pairs * arguments.queries.length, rows)
        launcher.launch("prepare", "merge_splits", blocks, _THREADS, arguments)


def _splits(launcher: Launcher, problem: Pairwise) -> int:
    """How many blocks share a head's keys. A few queries, as in decoding, leave a GPU idle."""
    batch, heads, queries, _ = problem.q.shape
    if queries > BACKWARD_ROWS:
        return 1
    seen = problem.k.shape[2]
    if problem.left is not None and problem.right is not None:
        seen = min(seen, problem.left + queries + problem.right)
    room = _SPLITS_PER_PROCESSOR * launcher.runtime.device(launcher.index).processors
    return int(max(1, min(seen // _SHORTEST_SPLIT, room // (batch * heads))))


def backward(
    launcher: Launcher, problem: Pairwise, attended: Attended, cotangents: Cotangents
) -> Gradients:
    work = _pass_of(launcher)
    arguments = _prepare(launcher, problem, attended, cotangents)
    arguments.most_blocks = _blocks_per_launch(launcher, problem, work)
    arguments.pair_rows = min(problem.q.shape[2], arguments.most_blocks * BACKWARD_ROWS)
    found = _empty_gradients(launcher, problem, arguments, work)
    if search := search_for(problem):
        if search.fades:
            with probing(arguments):
                _sweep_backward(launcher, problem, arguments, found)
        list_tiles(launcher, problem, arguments, search, grid_of(problem), found)
    return found | _sweep_backward(launcher, problem, arguments, found)


def _sweep_backward(
    launcher: Launcher, problem: Pairwise, arguments: Any, found: Gradients
) -> Gradients:
    """Fills `found`. The result is that of `_sweep_queries`."""
    work, whole = _pass_of(launcher), {}
    for place, kind in work.summed_operands().items():
        if kind in ("lag", "pair"):
            found[problem.formula.operands[place].name][...] = 0
    kinds = set(work.summed_operands().values())
    by_queries = work.wants("q") or work.wants("omega") or kinds - {"key"}
    by_keys = work.wants("k") or work.wants("v") or "key" in kinds
    if work.wants("omega") and problem.rotate_values:
        by_keys = True
    elif work.wants("omega"):  # the keys' sweep, if it runs, finds only the values' part
        found["omega"][...] = 0
    if by_queries or work.sums_times:
        whole = _sweep_queries(launcher, problem, arguments, found)
    if by_keys or work.sums_times:
        blocks = arguments.batch * arguments.heads * blocks_for(problem.k.shape[2], BACKWARD_ROWS)
        launcher.launch("backward", "key_gradients", blocks, _THREADS, arguments)
    return whole


def _blocks_per_launch(launcher: Launcher, problem: Pairwise, work: Pass) -> int:
    """How many blocks of each head's queries to run at a time.

    Each warp sums a table's gradient in a row of its own, and each head has its own gradient of a
    pair operand that it shares. Launches reuse that memory, which would otherwise be quadratic.
    """
    batch, heads, queries, _ = problem.q.shape
    most = blocks = blocks_for(queries, BACKWARD_ROWS)
    for place, kind in work.summed_operands().items():
        shape = problem.operands[place].shape
        if kind == "lag":
            room = _TABLE_SUMS_PER_TOKEN * (queries + problem.k.shape[2])
            most = min(most, room // (_WARPS * shape[-1]))
        elif kind == "pair":
            fills_device = 2 * launcher.runtime.device(launcher.index).processors
            most = min(most, max(fills_device, blocks * shape[0] * shape[1]) // (batch * heads))
    return max(most, 1)


def _sweep_queries(
    launcher: Launcher, problem: Pairwise, arguments: Any, found: Gradients
) -> Gradients:
    """If it takes several launches, the result is the pair operands' whole gradients."""
    batch, heads, queries, _ = problem.q.shape
    whole = {
        operand.name: launcher.floats(*array.shape)
        for operand, array in zip(problem.formula.operands, problem.operands, strict=True)
        if operand.kind == "pair" and operand.name in found and arguments.pair_rows < queries
    }
    for first in range(0, queries, arguments.pair_rows):
        rows = min(arguments.pair_rows, queries - first)
        arguments.first_block = first // BACKWARD_ROWS
        arguments.blocks = blocks_for(rows, BACKWARD_ROWS)
        blocks = batch * heads * arguments.blocks
        launcher.launch("backward", "query_gradients", blocks, _THREADS, arguments)
        for name, gradient in whole.items():
            part = found[name][:, :, :rows]
            if shared := tuple(axis for axis in (0, 1) if gradient.shape[axis] < part.shape[axis]):
                part = part.sum(axis=shared, keepdims=True)
            gradient[:, :, first : first + rows] = part
            found[name][...] = 0
    return whole


def _empty_gradients(
    launcher: Launcher, problem: Pairwise, arguments: Any, work: Pass
) -> Gradients:
    """The arrays for the sweeps to fill, which are entered in `arguments`."""
    batch, heads, queries, width = problem.q.shape
    keys = problem.k.shape[2]
    query_blocks, key_blocks = blocks_for(queries, BACKWARD_ROWS), blocks_for(keys, BACKWARD_ROWS)
    found: Gradients = {}

    def like_data(name: str, data: Array) -> Any:
        if work.wants(name):
            found[name] = launcher.empty(batch, heads, *data.shape[2:])
        return launcher.view(found.get(name))

    def floats(name: str, *shape: int) -> int:
        found[name] = launcher.floats(*shape)
        return launcher.address(found[name])

    arguments.queries.d_features = like_data("q", problem.q)
    arguments.keys.d_features = like_data("k", problem.k)
    arguments.keys.d_values = like_data("v", problem.v)
    if work.wants("omega"):
        arguments.d_omega = floats("omega", batch * (query_blocks + key_blocks), heads, width // 2)
    if work.sums_times:
        arguments.queries.d_times = floats("query_times", batch, heads, queries)
        arguments.keys.d_times = floats("key_times", batch, heads, keys)
    for place, kind in work.summed_operands().items():
        name = problem.formula.operands[place].name
        tables = batch * arguments.most_blocks * _WARPS
        shape = {
            "head": (batch * query_blocks, heads),
            "query": (batch, heads, queries),
            "key": (batch, heads, keys),
            "lag": (tables, heads, problem.operands[place].shape[-1]),
            "pair": (batch, heads, arguments.pair_rows, keys),
        }[kind]
        arguments.d_operands[place] = floats(name, *shape)
    return found


def _pass_of(launcher: Launcher) -> Pass:
    assert launcher.variant.rule is not None
    return Pass(launcher.variant.rule, launcher.wanted)


def _prepare(
    launcher: Launcher, problem: Pairwise, attended: Attended, cotangents: Cotangents | None
) -> Any:
    """Launch all that comes before the sweeps, and return the arguments for them."""
    arguments, work = _describe(launcher, problem, attended, cotangents), _pass_of(launcher)
    sides, pairs = (arguments.queries, arguments.keys), arguments.batch * arguments.heads
    if problem.far_field is not None:
        arguments.student = problem.far_field.student
        arguments.rounding = _FAR_ROUNDING[launcher.variant.dtype]
        if problem.key_mask is not None:
            arguments.key_counts = launcher.view(problem.key_mask.cumsum(-1), "br")
        for side in sides:
            side.spans, side.near = (launcher.scratch(4 * pairs * side.tiles) for _ in range(2))

    arguments.reads_norms = work.reads_norms
    copies = any(side.copy_features or side.copy_values for side in sides)
    if copies or work.reads_norms or arguments.hides_pairs or cotangents is not None:
        for side in sides:
            side.measures = launcher.scratch(2 * pairs * side.tiles * TILE)
        blocks = pairs * sum(side.tiles for side in sides)
        threads = TILE * launcher.variant.width // 8
        launcher.launch("prepare", "prepare_tokens", blocks, threads, arguments)
    if problem.mask is not None:
        _pack_mask(launcher, arguments, backward=cotangents is not None)
    _plan(launcher, problem, arguments, work)
    return arguments


def _describe(
    launcher: Launcher, problem: Pairwise, attended: Attended, cotangents: Cotangents | None
) -> Any:
    view = launcher.view
    arguments = PairwiseArguments(
        queries=_side(launcher, problem, problem.q, cotangents and cotangents.out, masked=False),
        keys=_side(launcher, problem, problem.k, problem.v, masked=problem.key_mask is not None),
        out=view(attended.out),
        peak=view(attended.peak, "bhr"),
        total=view(attended.total, "bhr"),
        d_lse=view(cotangents and cotangents.lse, "bhr"),
        key_mask=view(problem.key_mask, "br"),
        mask=view(problem.mask),
        sinks=view(problem.sinks, "h"),
        omega=view(problem.omega, "hc"),
        **band(problem),
        batch=problem.q.shape[0],
        heads=problem.q.shape[1],
        softmax=problem.formula.softmax,
        rotate_values=problem.rotate_values,
        hides_pairs=hides_pairs(problem),
        kept_scale=1.0,
        scale=problem.scale,
    )
    arguments.queries.times = view(problem.query_times, "brc")
    arguments.keys.times = view(problem.key_times, "brc")
    for place, operand in enumerate(problem.formula.operands):
        arguments.operands[place] = view(problem.operands[place], _OPERAND_AXES[operand.kind])
    if isinstance(problem.query_start, int):
        arguments.query_start = problem.query_start
    else:
        arguments.query_starts = view(problem.query_start, "b")
    if problem.segments is not None:
        arguments.segment_first = view(problem.segments.first, "br")
        arguments.segment_stop = view(problem.segments.stop, "br")
    if problem.dropout is not None:
        arguments.seed = view(problem.dropout.seed, "r")
        arguments.drop_threshold = hashing.threshold(problem.dropout.rate)
        arguments.kept_scale = 1 / (1 - problem.dropout.rate)
    return arguments


def _side(
    launcher: Launcher, problem: Pairwise, features: Array, values: Array | None, masked: bool
) -> Any:
    heads, length = problem.q.shape[1], features.shape[2]
    side = Side(length=length, tiles=blocks_for(length, TILE))
    must_copy = masked or _pass_of(launcher).copies_all

    def ready(array: Array, rotated: bool) -> tuple[Any, Any, bool]:
        """The array's view, one that a sweep can stream, and whether that is of a copy."""
        given = launcher.view(array, heads=heads)
        if given.packed and abs(given.row) < 2**31 and not rotated and not must_copy:
            return given, given, False
        own_heads = heads if rotated else array.shape[1]
        copy = launcher.empty(array.shape[0], own_heads, length, 8 * blocks_for(given.width, 8))
        return given, launcher.view(copy, heads=heads), True

    turns = problem.omega is not None
    side.features, side.ready_features, side.copy_features = ready(features, turns)
    if values is not None:
        side.values, side.ready_values, side.copy_values = ready(values, problem.rotate_values)
    return side


def _pack_mask(launcher: Launcher, arguments: Any, backward: bool) -> None:
    """Turn the dense mask into words of 32 bits. An axis along which it repeats has one entry."""
    mask, queries, keys = arguments.mask, arguments.queries, arguments.keys
    outer = (arguments.batch if mask.batch else 1, arguments.heads if mask.head else 1)

    def words(rows: int, tiles: int) -> tuple[Any, int]:
        shape = (*outer, tiles, rows)
        return launcher.view(launcher.floats(*shape), "bhcr"), math.prod(shape)

    queries.mask_words, count = words(
        queries.length if mask.row else 1, keys.tiles if mask.column else 1
    )
    keys.mask_words, other_count = (
        words(keys.length if mask.column else 1, queries.tiles if mask.row else 1)
        if backward
        else (View(), 0)
    )
    launcher.launch(
        "prepare", "pack_mask", blocks_for(max(count, other_count), 256), 256, arguments
    )


def _plan(launcher: Launcher, problem: Pairwise, arguments: Any, work: Pass) -> None:
    """Find the terms of tokens and lags, and the far field, if there are any."""
    queries, keys, pairs = arguments.queries, arguments.keys, arguments.batch * arguments.heads
    jobs, marks_keys = 0, problem.key_mask is not None or arguments.hides_pairs
    for side, scope in ((queries, "query"), (keys, "key")):
        if work.token_words(scope) or (side is keys and marks_keys):
            side.terms = launcher.scratch(pairs * side.tiles * terms_bytes(work, scope) // 4)
            jobs += pairs * side.tiles
    if work.lag_planes:
        before, after = (_TABLE_STEP * blocks_for(s.length, _TABLE_STEP) for s in (keys, queries))
        arguments.tables = 1 if isinstance(problem.query_start, int) else arguments.batch
        arguments.table_origin, arguments.table_length = before, before + after
        entries = arguments.tables * arguments.heads * (before + after)
        arguments.lags = launcher.scratch(4 * work.lag_planes * entries)
        jobs += entries // 32
    far = problem.far_field is not None
    warps = min(32 if far else 8, max(queries.tiles, keys.tiles))
    if blocks := far * pairs + blocks_for(jobs, warps):
        stage = "forward" if work.wanted is None else "backward"
        launcher.launch(stage, "plan_sweeps", blocks, 32 * warps, arguments)
