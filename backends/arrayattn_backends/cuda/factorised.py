"""Launches the factorised kernels. Each block takes a run of tokens, so that long heads spread."""

from typing import Any

from arrayattn_backends.cuda.arguments import FactorisedArguments, MergeArguments, Summaries
from arrayattn_backends.cuda.launch import Launcher, blocks_for
from arrayattn_backends.problems import Array, Factorised, FactorisedGradients, Summary

_THREADS = 256
_STEP = 64
_SHORTEST_RUN = 256  # a run writes a summary, which should be small beside what it reads
_MOST_RUNS = 128  # they are merged one after the other
_BLOCKS_PER_PROCESSOR = 12  # several waves, so that the last one's gaps matter little


def forward(launcher: Launcher, problem: Factorised) -> tuple[Array, Summary]:
    batch, heads, queries, _ = problem.q.shape
    seen, whole = _summarise_keys(launcher, problem)
    out = launcher.empty(batch, heads, queries, problem.v.shape[-1])
    arguments = _arguments(launcher, problem, heads, queries)
    arguments.out = launcher.view(out)
    arguments.incoming = _describe(launcher, seen or whole, heads)
    launcher.launch("forward", "attend_whole", batch * heads * arguments.runs, _THREADS, arguments)
    if problem.segments is not None:
        _launch_inner_documents(launcher, problem, "forward", "attend_documents", arguments)
    return out, whole


def backward(
    launcher: Launcher, problem: Factorised, summary: Summary, cotangent: Array
) -> FactorisedGradients:
    batch, heads, queries, width = problem.q.shape
    keys, value_width = problem.v.shape[2:]
    packed = problem.segments is not None
    incoming = _summarise_keys(launcher, problem)[0] if packed else summary

    first = _arguments(launcher, problem, heads, queries)
    runs = batch * first.runs
    parts = _empty_summary(launcher, problem, runs, heads)
    d_q = launcher.empty(batch, heads, queries, width)
    first.out, first.d_q = launcher.view(cotangent), launcher.view(d_q)
    first.incoming, first.parts = _describe(launcher, incoming, heads), _describe(launcher, parts)
    d_s = d_theta = None
    if problem.filter is not None:
        d_s = launcher.empty(batch, heads, queries, width)
        d_theta = launcher.floats(runs + packed * runs // 2, heads, first.order + 1)
        first.d_s, first.d_theta = launcher.view(d_s), launcher.address(d_theta)

    second = _arguments(launcher, problem, heads, keys)
    launcher.launch("backward", "left_gradients", runs * heads, _THREADS, first)

    seen, whole = _merge(launcher, problem, parts, first.run)
    d_k = launcher.empty(batch, heads, keys, width)
    d_v = launcher.empty(batch, heads, keys, value_width)
    second.out, second.d_k, second.d_v = first.out, launcher.view(d_k), launcher.view(d_v)
    second.incoming = _describe(launcher, seen or whole)
    launcher.launch("backward", "right_gradients", batch * heads * second.runs, _THREADS, second)
    if packed:
        first.d_k, first.d_v = second.d_k, second.d_v
        if d_theta is not None:
            first.d_theta = launcher.address(d_theta[runs:])
        _launch_inner_documents(launcher, problem, "backward", "document_gradients", first)
    return FactorisedGradients(d_q, d_k, d_v, d_s, d_theta)


def _launch_inner_documents(
    launcher: Launcher, problem: Factorised, stage: str, name: str, arguments: Any
) -> None:
    """A block takes the documents between a pair of runs, whose arguments these were."""
    batch, heads = problem.q.shape[:2]
    arguments.runs //= 2
    count = batch * arguments.runs
    room = _empty_summary(launcher, problem, count, heads)
    arguments.incoming = _describe(launcher, room)
    launcher.launch(stage, name, count * heads, _THREADS, arguments)


def _summarise_keys(launcher: Launcher, problem: Factorised) -> tuple[Summary | None, Summary]:
    batch, heads, keys, _ = problem.k.shape
    arguments = _arguments(launcher, problem, heads, keys)
    parts = _empty_summary(launcher, problem, batch * arguments.runs, heads)
    arguments.parts = _describe(launcher, parts)
    launcher.launch("forward", "sum_keys", batch * heads * arguments.runs, _THREADS, arguments)
    return _merge(launcher, problem, parts, arguments.run)


def _merge(
    launcher: Launcher, problem: Factorised, parts: Summary, run: int
) -> tuple[Summary | None, Summary]:
    """The summary that each run sees, unless all see the whole; and the whole."""
    count, heads, width, value_width = parts.values.shape
    batch = problem.q.shape[0]
    seen = problem.segments and _empty_summary(launcher, problem, count, heads)
    whole = _empty_summary(launcher, problem, batch, heads)
    arguments = MergeArguments(
        parts=_describe(launcher, parts),
        seen=_describe(launcher, seen),
        whole=_describe(launcher, whole),
        batch=batch,
        heads=heads,
        keys=problem.k.shape[2],
        run=run,
        runs=count // batch,
        width=width,
    )
    _describe_documents(launcher, problem, arguments)
    blocks = batch * heads * blocks_for(width * value_width, _THREADS)
    launcher.launch("forward", "merge_runs", blocks, _THREADS, arguments)
    return seen, whole


def _arguments(launcher: Launcher, problem: Factorised, heads: int, length: int) -> Any:
    """Arguments for a kernel that goes over `length` tokens in each of `heads` heads."""
    batch, query_heads, queries, _ = problem.q.shape
    # A packed row needs the same runs of keys as of queries, so the query heads decide for both.
    wanted = _BLOCKS_PER_PROCESSOR * launcher.runtime.device(launcher.index).processors
    runs = min(blocks_for(wanted, batch * query_heads), _MOST_RUNS)
    run = max(_STEP * blocks_for(length, _STEP * runs), _SHORTEST_RUN)
    arguments = FactorisedArguments(
        q=launcher.view(problem.q),
        k=launcher.view(problem.k, heads=heads),
        v=launcher.view(problem.v, heads=heads),
        key_mask=launcher.view(problem.key_mask, "br"),
        heads=heads,
        queries=queries,
        keys=problem.k.shape[2],
        run=run,
        runs=blocks_for(length, run) * (1 if problem.segments is None else 2),
    )
    _describe_documents(launcher, problem, arguments)
    if problem.filter is not None:
        s, theta, recurrence = problem.filter
        arguments.s, arguments.theta = launcher.view(s), launcher.view(theta, "hr")
        arguments.order = len(recurrence)
        arguments.recurrence[: 3 * len(recurrence)] = [x for step in recurrence for x in step]
    return arguments


def _describe_documents(launcher: Launcher, problem: Factorised, arguments: Any) -> None:
    if problem.segments is not None:
        arguments.first, arguments.stop = (launcher.view(x, "br") for x in problem.segments)


def _empty_summary(launcher: Launcher, problem: Factorised, count: int, heads: int) -> Summary:
    shape = (count, heads, problem.k.shape[-1])
    values = launcher.floats(*shape, problem.v.shape[-1])
    return Summary(launcher.floats(*shape), launcher.floats(*shape), values)


def _describe(launcher: Launcher, summary: Summary | None, heads: int = 0) -> Any:
    if summary is None:
        return Summaries()
    return Summaries(
        launcher.view(summary.peak, "bhr", heads),
        launcher.view(summary.total, "bhr", heads),
        launcher.view(summary.values, "bhrc", heads),
    )
