"""Launches the pairwise kernels."""

from typing import Any

from arrayattn_backends.cuda.arguments import PairwiseArguments, Side
from arrayattn_backends.cuda.launch import Launcher, blocks_for
from arrayattn_backends.cuda.programs import BACKWARD_ROWS, TILE, forward_rows
from arrayattn_backends.problems import (
    Array,
    Attended,
    DotProduct,
    Pairwise,
    PairwiseGradients,
    RobustFilter,
)

_THREADS = 128
_TOKEN_WORDS = 8 * TILE
_LAG_WORDS = 3
_TABLE_STEP = 128  # no block has more rows, so no block's part of a lag table leaves the table
# Below each dtype's rounding, with room for mu's gradient, which weighs far keys by their lag.
_FAR_ROUNDING = {"float32": 2.0**-26, "float16": 2.0**-15, "bfloat16": 2.0**-12}


def forward(launcher: Launcher, problem: Pairwise) -> Attended:
    batch, heads, queries, _ = problem.q.shape
    attended = Attended(
        launcher.empty(batch, heads, queries, problem.v.shape[-1]),
        launcher.floats(batch, heads, queries),
        launcher.floats(batch, heads, queries),
    )
    arguments = _prepare(launcher, problem, attended, None)
    rows = forward_rows(launcher.variant.dtype, launcher.variant.width)
    blocks = batch * heads * blocks_for(queries, rows)
    launcher.launch("forward", "pairwise_forward", blocks, _THREADS, arguments)
    return attended


def backward(
    launcher: Launcher, problem: Pairwise, attended: Attended, cotangent: Array
) -> PairwiseGradients:
    batch, heads, queries, width = problem.q.shape
    keys, rule = problem.k.shape[2], problem.rule
    query_blocks, key_blocks = blocks_for(queries, BACKWARD_ROWS), blocks_for(keys, BACKWARD_ROWS)
    arguments = _prepare(launcher, problem, attended, cotangent)

    d_q = launcher.empty(batch, heads, queries, width)
    d_k = launcher.empty(batch, heads, keys, width)
    d_v = launcher.empty(batch, heads, keys, problem.v.shape[-1])
    arguments.queries.d_features = launcher.view(d_q)
    arguments.keys.d_features, arguments.keys.d_values = launcher.view(d_k), launcher.view(d_v)
    d_alibi = d_noise = d_omega = None
    if isinstance(rule, RobustFilter):
        d_noise = launcher.floats(batch * query_blocks, 6, heads)
        arguments.d_noise = launcher.address(d_noise)
        if rule.omega is not None:
            d_omega = launcher.floats(batch * (query_blocks + key_blocks), heads, width // 2)
            arguments.d_omega = launcher.address(d_omega)
    elif rule.alibi is not None:
        d_alibi = launcher.floats(batch * query_blocks, heads)
        arguments.d_noise = launcher.address(d_alibi)

    for name, blocks in (("query_gradients", query_blocks), ("key_gradients", key_blocks)):
        launcher.launch("backward", name, batch * heads * blocks, _THREADS, arguments)
    return PairwiseGradients(d_q, d_k, d_v, alibi=d_alibi, noise=d_noise, omega=d_omega)


def _prepare(
    launcher: Launcher, problem: Pairwise, attended: Attended, cotangent: Array | None
) -> Any:
    """Launch all that comes before the sweeps, and return the arguments for them."""
    batch, heads, queries, _ = problem.q.shape
    keys, rule = problem.k.shape[2], problem.rule
    unbounded = queries + keys
    arguments = PairwiseArguments(
        queries=_side(launcher, problem, problem.q, cotangent, masked=False),
        keys=_side(launcher, problem, problem.k, problem.v, masked=problem.key_mask is not None),
        out=launcher.view(attended.out),
        peak=launcher.view(attended.peak, "bhr"),
        total=launcher.view(attended.total, "bhr"),
        key_mask=launcher.view(problem.key_mask, "br"),
        batch=batch,
        heads=heads,
        left=unbounded if problem.left is None else min(problem.left, unbounded),
        right=unbounded if problem.right is None else min(problem.right, unbounded),
    )
    sides = (arguments.queries, arguments.keys)
    if isinstance(rule, DotProduct):
        arguments.scale, arguments.alibi = rule.scale, launcher.view(rule.alibi, "h")
        copies = any(side.copy_features or side.copy_values for side in sides)
        if cotangent is None and not copies:
            return arguments
    else:
        _describe_filter(launcher, arguments, problem, rule, backward=cotangent is not None)

    for side in sides:
        side.tokens = launcher.scratch(batch * heads * side.tiles * _TOKEN_WORDS)
    blocks = batch * heads * sum(side.tiles for side in sides)
    threads = TILE * launcher.variant.width // 8
    launcher.launch("prepare", "prepare_tokens", blocks, threads, arguments)
    if isinstance(rule, RobustFilter):
        blocks = (batch + bool(arguments.lags)) * heads
        warps = min(32, max(side.tiles for side in sides))
        launcher.launch("plan", "plan_sweeps", blocks, 32 * warps, arguments)
    return arguments


def _side(
    launcher: Launcher, problem: Pairwise, features: Array, values: Array | None, masked: bool
) -> Any:
    heads, length, rule = problem.q.shape[1], features.shape[2], problem.rule
    side = Side(length=length, tiles=blocks_for(length, TILE), position=problem.k.shape[2] - length)
    turn_features = isinstance(rule, RobustFilter) and rule.omega is not None
    turn_values = isinstance(rule, RobustFilter) and rule.rotate_values

    def ready(array: Array, rotated: bool) -> tuple[Any, Any, bool]:
        """The array's view, one that a sweep can stream, and whether that is of a copy."""
        given = launcher.view(array, heads=heads)
        if given.packed and not rotated and not masked:
            return given, given, False
        own_heads = heads if rotated else array.shape[1]
        copy = launcher.empty(array.shape[0], own_heads, length, 8 * blocks_for(given.width, 8))
        return given, launcher.view(copy, heads=heads), True

    side.features, side.ready_features, side.copy_features = ready(features, turn_features)
    if values is not None:
        side.values, side.ready_values, side.copy_values = ready(values, turn_values)
    return side


def _describe_filter(
    launcher: Launcher, arguments: Any, problem: Pairwise, rule: RobustFilter, backward: bool
) -> None:
    queries, keys, pairs = arguments.queries, arguments.keys, arguments.batch * arguments.heads
    arguments.robust, arguments.student = True, rule.student
    arguments.rotate_values = rule.rotate_values
    arguments.rounding = _FAR_ROUNDING[launcher.variant.dtype]
    arguments.noise, arguments.omega = (
        launcher.view(rule.noise, "rh"),
        launcher.view(rule.omega, "hc"),
    )
    if rule.omega is not None:
        arguments.wide_omega = launcher.runtime.dtype_name(rule.omega) == "float64"
    if problem.key_mask is not None:
        arguments.key_counts = launcher.view(problem.key_mask.cumsum(-1), "br")

    for side in (queries, keys):
        side.spans = launcher.scratch(2 * pairs * side.tiles)
    for side in (queries, keys) if backward else (queries,):
        side.near = launcher.scratch(2 * pairs * side.tiles)

    if rule.key_times is not None:
        queries.times = launcher.view(rule.query_times, "brc")
        keys.times = launcher.view(rule.key_times, "brc")
        return
    before, after = (_TABLE_STEP * blocks_for(s.length, _TABLE_STEP) for s in (keys, queries))
    arguments.table_origin, arguments.table_length = before, before + after
    table_words = arguments.heads * (before + after) * _LAG_WORDS
    arguments.lags = launcher.scratch(table_words)
    if backward:
        arguments.slopes = launcher.scratch(table_words)
