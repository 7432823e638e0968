"""The matrix that an attention applies to its values, a few rows at a time."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from arrayattn._calls.call import Call, Job
from arrayattn._calls.public import prepare
from arrayattn._engines.arrays import cast, softmax
from arrayattn._engines.scoring import Scoring
from arrayattn._mechanisms.pairwise import PairwiseOperation
from arrayattn._mechanisms.recurrent import StateOperation
from arrayattn._mechanisms.rpc import Rpc
from arrayattn_backends.formulas.plan import PROBABILITY, plan
from arrayattn_backends.formulas.recurrence import weighs_values
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.protocols import Arrays
from arrayattn_backends.tiles import join

Rows = slice | Iterable[int] | None

_BLOCK = 128  # rows worked on at once


def attention_weights(
    function: Callable[..., Array], /, *args: Any, rows: Rows = None, **options: Any
) -> Array:
    """The (..., H, rows, Nk) matrix W for which `function(*args, **options)` is W·v.

    For AGF and Scaled Attention this is the effective matrix, which may hold negative numbers. For
    RPC it is the last iteration's. For RFA it is the softmax times the decay, so rows sum to less
    than one; the values' rotation is not in it. Sinks take a share too, and dropout is in it. A
    state rule has weights if its output is linear in v.

    Args:
        rows: the queries to take, as indices or a slice. All of them by default. Memory follows
            the size of the result.
    """
    job, arguments = prepare(function, *args, **options)
    xp = arguments.xp
    if "v" not in arguments.shapes:
        raise TypeError(f"{function.__name__} is not an attention, so it has no weights")
    if isinstance(job.operation, StateOperation):
        _require_weighted_sum(function.__name__, job.operation, arguments.arrays)
        job = job._replace(operation=replace(job.operation, return_state=False))
    q, chosen = (
        arguments.arrays[arguments.lead_name],
        chosen_rows(rows, arguments.length(arguments.lead_name)),
    )
    shape = (q.shape[0], arguments.heads, len(chosen), arguments.length("k"))
    if 0 in shape:
        return arguments.unflatten(
            xp.zeros(shape, dtype=q.dtype, device=arguments.backend.device(q))
        )

    if arguments.backend.tracks_gradients(arguments.arrays.values()):
        job = job.traceable()
    with arguments.backend.scope(q):
        blocks = [cast(xp, block, q.dtype) for block in _blocks(job, arguments.arrays, chosen)]
    return arguments.unflatten(join(xp, blocks, 2))


def _require_weighted_sum(name: str, operation: StateOperation, arrays: Arrays) -> None:
    if "initial_state" in arrays or not weighs_values(operation.formula()):
        raise ValueError(
            f"this output of {name} is not a weighted sum of v's rows, so it has no weights: it "
            "must be linear in v, treat all of v's features alike, and have no initial_state"
        )


def chosen_rows(rows: Rows, queries: int) -> list[int]:
    """Indices from 0 to queries − 1."""
    if rows is None or isinstance(rows, slice):
        return list(range(queries)[rows or slice(None)])
    given: Any = rows.tolist() if hasattr(rows, "tolist") else rows
    try:
        given = list(given)
        if any(isinstance(row, bool) for row in given):
            raise TypeError("a boolean is no index")
        indices = [operator.index(row) for row in given]
    except TypeError as error:
        raise TypeError(f"rows must be a slice or a list of integers, not {rows!r}") from error
    for row in indices:
        if not -queries <= row < queries:
            raise IndexError(f"rows holds {row}, but there are {queries} queries")
    return [row % queries for row in indices]


def map_rows(
    call: Call, problem: Pairwise, chosen: list[int], use: Callable[[slice, Array], Array]
) -> list[Array]:
    """`use(run, weights)` for each run of consecutive rows and its (B, H, rows, Nk) weights."""
    backend, xp, keys = call.backend, call.backend.xp, problem.k.shape[2]
    scoring = Scoring(backend, problem, plan(problem.formula, traced=call.traced))
    results: list[Array] = []
    for run in _runs(chosen):
        tile = scoring.tiling.tile(run, slice(0, keys), results[-1:])
        (q,) = backend.after([scoring.q[:, :, run, :]], results[-1:])
        logits, given, later = scoring.score(tile, q)
        if problem.sinks is not None:
            sinks = xp.broadcast_to(problem.sinks[:, None, None], (*logits.shape[:3], 1))
            logits = xp.concat([logits, sinks], axis=3)
        shares = softmax(xp, logits, -1) if problem.formula.softmax else xp.exp(logits)
        given[PROBABILITY] = shares[..., :keys]
        weights, survival = next(later), scoring.survival(tile)
        results.append(use(run, weights if survival is None else weights * survival))
    return results


def _runs(rows: list[int]) -> Iterator[slice]:
    start = 0
    for end in range(1, len(rows) + 1):
        if end == len(rows) or rows[end] != rows[end - 1] + 1 or end - start == _BLOCK:
            yield slice(rows[start], rows[end - 1] + 1)
            start = end


def _blocks(job: Job, arrays: Arrays, chosen: list[int]) -> list[Array]:
    operation, call, _ = job
    # Their result is one softmax over v. The probe is slower, but right for any other mechanism.
    if isinstance(operation, (PairwiseOperation, Rpc)):
        problem = operation.problem(call, arrays)
        if isinstance(operation, Rpc):
            for attention, _, _ in operation.pursue(call, problem):
                problem = attention
        return map_rows(call, problem, chosen, lambda _, weights: weights)
    if call.impl == "fused":
        # The call fits a kernel, but the probe's values have another width and may not.
        job = job._replace(call=call._replace(impl="auto"))
    starts = range(0, len(chosen), _BLOCK)
    return [_probe(job, arrays, chosen[start : start + _BLOCK]) for start in starts]


def _probe(job: Job, arrays: Arrays, rows: list[int]) -> Array:
    """Rows of an operation that is linear in v: the pullback of a one-hot column for each."""
    xp, q = job.call.backend.xp, next(iter(arrays.values()))
    (batch, _, queries, _), device = q.shape, job.call.backend.device(q)
    heads = max(x.shape[1] for x in (q, arrays["k"], arrays["v"]))
    shape = (batch, heads, arrays["v"].shape[2], len(rows))
    arrays = {**arrays, "v": xp.zeros(shape, dtype=q.dtype, device=device)}
    one_hot = xp.arange(queries, device=device)[:, None] == xp.asarray(rows, device=device)
    cotangent = xp.broadcast_to(xp.astype(one_hot, q.dtype), (batch, heads, queries, len(rows)))
    return job.backward(arrays, job.forward(arrays), [cotangent], ["v"])[0].mT
