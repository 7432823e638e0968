"""What Robust Filter Attention's dynamics mean, by lag and by head."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from arrayattn._calls.public import prepare
from arrayattn._engines.arrays import nonzero, widen
from arrayattn._engines.times import gaps, positions
from arrayattn._mechanisms.dynamics import Dynamics, as_dynamics
from arrayattn._mechanisms.rfa import rfa_attention, rfa_decay_and_variance
from arrayattn._routing.dispatch import backend_of
from arrayattn.analysis._arrays import keep, ratio
from arrayattn.analysis._weights import Rows, chosen_rows, map_rows
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.tiles import tokens_from

_UNDAMPED = 1e-29  # a softplus cannot give zero, so layers hold μ = 0 as a number below this


class LagProfile(NamedTuple):
    lags: Array  # (L,)
    variance: Array  # (H, L): Σ, of the gap between a query and a key carried to its time
    precision: Array  # (H, L): 1/Σ
    decay: Array  # (H, L): E


class HeadSummary(NamedTuple):
    """One number a head. Lags are in the unit of the call's `times`."""

    half_life: Array  # ln 2/μ, the lag at which a value has decayed to half; infinite at μ = 0
    process_noise: Array  # σ²
    key_noise: Array  # η²
    query_noise: Array  # γ²
    mean_lag: Array  # the lag under a query's weights, averaged over queries and batch items


def lag_profile(dynamics: Dynamics, lags: Array | Iterable[float]) -> LagProfile:
    """Each head's variance, precision and decay at the given lags.

    `lags` is a list, a range or an array. The results follow `dynamics.omega`'s library.
    """
    omega, *scalars = as_dynamics("dynamics", dynamics)
    backend = backend_of(**{"dynamics.omega": omega})
    xp = backend.xp
    if omega.ndim != 2:
        raise ValueError(f"dynamics.omega has shape {tuple(omega.shape)}; expected (H, d)")
    omega, heads = widen(xp, omega), omega.shape[0]

    def like_omega(x: Any) -> Array:
        if backend.owns(x):
            return xp.astype(x, omega.dtype)
        return backend.from_numpy(np.asarray(x, np.float64), omega, omega.dtype)

    lags = like_omega(lags)
    if lags.ndim != 1 or not xp.all((lags >= 0) & xp.isfinite(lags)):
        raise ValueError("lags must be a flat list of finite numbers that are not negative")
    columns = []
    for name, x in zip(Dynamics._fields[1:], map(like_omega, scalars), strict=True):
        if tuple(x.shape) not in ((), (heads,)):
            raise ValueError(f"dynamics.{name} has shape {tuple(x.shape)}; expected ({heads},)")
        columns.append(xp.broadcast_to(x, (heads,))[:, None])
    decay, variance = rfa_decay_and_variance(xp, lags, *columns[:4])
    return LagProfile(lags, variance, 1 / variance, decay)


def rfa_heads(
    q: Array, k: Array, v: Array, dynamics: Dynamics, *, rows: Rows = None, **options: Any
) -> HeadSummary:
    """The heads of `rfa_attention(q, k, v, dynamics, **options)` side by side.

    The mean lag uses `attention_weights`, with each row scaled to sum to one, and leaves out padded
    queries and those with no weight. `rows` limits it to some queries. No N×N array is held.
    """
    (operation, call, _), arguments = prepare(rfa_attention, q, k, v, dynamics, **options)
    backend, xp = call.backend, arguments.xp
    problem = operation.problem(call, arguments.arrays)
    assert isinstance(problem, Pairwise)
    (batch, _, queries, _), keys = problem.q.shape, problem.k.shape[2]
    chosen = chosen_rows(rows, queries)
    if 0 in (batch, len(chosen), keys):
        raise ValueError("the mean lag needs at least one query and one key")
    query_times, key_times = problem.query_times, problem.key_times
    if query_times is None or key_times is None:
        query_times = positions(backend, problem.query_start, queries, problem.q)
        key_times = positions(backend, 0, keys, problem.q)
    # Queries at times of their own are not tokens, so none of them is padding.
    padding = None if options.get("query_times") is not None else problem.key_mask
    if padding is not None:
        padding = tokens_from(backend, padding, problem.query_start, queries, True)

    def tally(run: slice, weights: Array) -> Array:
        """Per head, the sum of these queries' mean lags, and how many queries count."""
        both_times = backend.after([query_times[:, run, :], key_times], [weights])
        lags = gaps(xp, both_times[0], both_times[1], weights.dtype)
        mass = xp.sum(weights, axis=-1)
        counted = mass != 0
        if padding is not None:
            counted = counted & padding[:, None, run]
        by_query = keep(xp, counted, ratio(xp, xp.sum(weights * lags, axis=-1), mass))
        return xp.sum(xp.stack([by_query, xp.astype(counted, mass.dtype)]), axis=(1, 3))

    with backend.scope(problem.q):
        sums = xp.sum(xp.stack(map_rows(call, problem, chosen, tally)), axis=0)
    total, count = sums[0, :], sums[1, :]
    mu, sigma2, eta2, gamma2 = problem.operands[:4]
    half_life = xp.where(mu < _UNDAMPED, math.inf, math.log(2) / nonzero(xp, mu))
    mean_lag = total / keep(xp, count != 0, count, math.nan)
    return HeadSummary(half_life, sigma2, eta2, gamma2, mean_lag)
