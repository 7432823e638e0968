"""The two factors of AGF and of linear attention, with their derivatives.

Both mechanisms are out_i = Σ_d left_id · Σ_j exp(logit_jd − peak_id)·v_j. The key logits are the
right factor, and the left one carries all normalisation, so it depends on the keys' `total`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from arrayattn.engines.arrays import nonzero, sigmoid, softmax, softmax_backward
from arrayattn_backends.problems import Array

Recurrence = tuple[tuple[float, float, float], ...]


class LeftGradients(NamedTuple):
    total: Array
    q: Array
    s: Array | None = None
    theta: Array | None = None  # (..., order + 1), summed over tokens and features


class Left(NamedTuple):
    value: Array
    pull_back: Callable[[Array], LeftGradients]


def polynomials(xp: Any, x: Array, recurrence: Recurrence) -> Iterator[Array]:
    """T_0(x), T_1(x), ..."""
    previous, current = 0.0, xp.ones_like(x)
    yield current
    for a, b, c in recurrence:
        factor = a * x + b if b else a * x
        previous, current = current, factor * current - c * previous if c else factor * current
        yield current


def filter_response(xp: Any, x: Array, theta: Array, recurrence: Recurrence) -> Array:
    """Σ_n theta_n·T_n(x), with theta's last axis running over n and the others against x."""
    return sum(theta[..., n] * term for n, term in enumerate(polynomials(xp, x, recurrence)))


def graph_filter_left(
    xp: Any, u: Array, s: Array, theta: Array, recurrence: Recurrence, total: Array
) -> Left:
    """U ⊙ F, over the total that makes R a softmax over tokens."""
    x, mixture, divisor = sigmoid(xp, s), softmax(xp, u, -1), nonzero(xp, total)
    response = filter_response(xp, x, theta, recurrence)
    left = mixture * response / divisor

    def pull_back(d_left: Array) -> LeftGradients:
        d_product = d_left / divisor
        d_response = d_product * mixture
        terms = list(polynomials(xp, x, recurrence))
        d_theta = xp.stack([xp.sum(d_response * term, axis=(-2, -1)) for term in terms], axis=-1)
        previous = slope = response_slope = 0.0
        for n, (a, b, c) in enumerate(recurrence):
            previous, slope = slope, a * terms[n] + (a * x + b) * slope - c * previous
            response_slope = response_slope + theta[..., n + 1] * slope
        du = softmax_backward(xp, mixture, d_product * response, -1)
        ds = d_response * response_slope * x * (1 - x)
        return LeftGradients(-d_product * left, du, ds, d_theta)

    return Left(left, pull_back)


def log_feature(xp: Any, x: Array) -> Array:
    """log(elu(x) + 1). In logs, very negative inputs keep their ratios."""
    is_negative = x < 0
    return xp.where(is_negative, x, xp.log1p(xp.where(is_negative, 0.0, x)))


def log_feature_slope(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.where(x < 0, 0.0, x))


def linear_left(xp: Any, q: Array, peak: Array, total: Array) -> Left:
    """The query's features, over their product with the sum of the keys' features."""
    logits = log_feature(xp, q) + xp.where(total == 0, -math.inf, peak)
    features = softmax(xp, logits, -1)
    left = features / nonzero(xp, xp.sum(features * total, axis=-1, keepdims=True))

    def pull_back(d_left: Array) -> LeftGradients:
        d_total = -left * xp.sum(left * d_left, axis=-1, keepdims=True)
        return LeftGradients(d_total, (left * d_left + d_total * total) * log_feature_slope(xp, q))

    return Left(left, pull_back)
