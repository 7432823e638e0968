"""The two factors of AGF and of linear attention, with their derivatives.

Both mechanisms are out_i = Σ_d left_id · Σ_j exp(logit_jd − peak_id)·v_j. The key logits are the
right factor, and the left one carries all normalisation, so it depends on the keys' `total`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from arrayattn._engines.arrays import feature_softmax, nonzero, sigmoid
from arrayattn_backends.formulas.recurrence import Basis
from arrayattn_backends.problems import Array


class LeftGradients(NamedTuple):
    total: Array
    q: Array
    filter: tuple[Array, ...] = ()  # AGF's: of s, and of theta, (..., order + 1)


class Left(NamedTuple):
    value: Array
    pull_back: Callable[[Array], LeftGradients]


def _linear(a: float, b: float, x: Array) -> Array:
    scaled = x if a == 1 else a * x
    return scaled + b if b else scaled


def polynomials(xp: Any, x: Array, recurrence: Basis) -> Iterator[Array]:
    """T_0(x), T_1(x), ..."""
    previous, current = 0.0, xp.ones_like(x)
    yield current
    for a, b, c in recurrence:
        factor = _linear(a, b, x)
        previous, current = current, factor * current - c * previous if c else factor * current
        yield current


def filter_response(xp: Any, x: Array, theta: Array, recurrence: Basis) -> Array:
    """Σ_n theta_n·T_n(x), with theta's last axis running over n and the others against x."""
    if hasattr(xp, "series"):  # a tracer keeps it as one operation
        return xp.series(theta, x)
    if not recurrence:
        return theta[..., 0] * xp.ones_like(x)
    # Clenshaw's rule, which is the recurrence run backwards.
    current, later = theta[..., len(recurrence)], None
    for n in reversed(range(len(recurrence))):
        a, b, c = recurrence[n]
        rest = theta[..., n] if later is None else theta[..., n] - later
        current, later = _linear(a, b, x) * current + rest, c * current if c else None
    return current


def filter_slope(x: Array, theta: Array, recurrence: Basis, terms: list[Array]) -> Array:
    """The derivative of `filter_response` in x, given its `polynomials`. It may be the number 0."""
    previous = slope = found = 0.0
    for n, (a, b, c) in enumerate(recurrence):
        if n == 0:
            slope = a
        else:
            previous, slope = slope, a * terms[n] + _linear(a, b, x) * slope - c * previous
        found = found + theta[..., n + 1] * slope
    return found


def filter_moments(xp: Any, d_response: Array, terms: list[Array]) -> Array:
    """The gradient of theta, summed over tokens and features."""
    return xp.stack([xp.sum(d_response * term, axis=(-2, -1)) for term in terms], axis=-1)


def graph_filter_left(
    xp: Any, u: Array, s: Array, theta: Array, recurrence: Basis, total: Array
) -> Left:
    """U ⊙ F, over the total that makes R a softmax over tokens, which must not be zero."""
    x, mixture, share = sigmoid(xp, s), feature_softmax(xp, u), 1 / total
    left = mixture * filter_response(xp, x, theta, recurrence) * share

    def pull_back(d_left: Array) -> LeftGradients:
        d_log_left = d_left * left
        du = d_log_left - mixture * xp.sum(d_log_left, axis=-1, keepdims=True)
        d_response = d_left * mixture * share
        terms = list(polynomials(xp, x, recurrence))
        d_theta = filter_moments(xp, d_response, terms)
        ds = d_response * filter_slope(x, theta, recurrence, terms) * (x - x * x)
        return LeftGradients(d_log_left * -share, du, (ds, d_theta))

    return Left(left, pull_back)


def _zero_row(xp: Any, x: Array) -> Array:
    # NumPy compares with a row faster than with a number, and a tracer has its own zero.
    return xp.zero_row(x) if hasattr(xp, "zero_row") else xp.zeros_like(x[..., :1, :])


def log_feature(xp: Any, x: Array) -> Array:
    """log(elu(x) + 1). In logs, very negative inputs keep their ratios."""
    zero = _zero_row(xp, x)
    return xp.minimum(x, zero) + xp.log(1 + xp.maximum(x, zero))


def log_feature_slope(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.maximum(x, _zero_row(xp, x)))


def query_features(xp: Any, q: Array, peak: Array) -> tuple[Array, Array]:
    """(elu(q) + 1)·exp(peak) in any unit, and what divides that to give its slope."""
    zero = _zero_row(xp, q)
    exponent, growth = xp.minimum(q, zero) + peak, 1 + xp.maximum(q, zero)
    return growth * xp.exp(exponent - xp.max(exponent, axis=-1, keepdims=True)), growth


def normalised(xp: Any, features: Array, total: Array) -> Array:
    """Over their product with the sum of the keys' features."""
    return features * (1 / nonzero(xp, xp.sum(features * total, axis=-1, keepdims=True)))


def linear_left(xp: Any, q: Array, peak: Array, total: Array) -> Left:
    features, growth = query_features(xp, q, xp.where(total == 0, 0.0, peak))
    left = normalised(xp, features, total)

    def pull_back(d_left: Array) -> LeftGradients:
        d_log_left = left * d_left
        d_total = left * -xp.sum(d_log_left, axis=-1, keepdims=True)
        return LeftGradients(d_total, (d_log_left + d_total * total) / growth)

    return Left(left, pull_back)
