"""Robust Filter Attention (Racioppo 2025, arXiv 2509.04154).

Tokens are noisy measurements of a damped rotation. Each key is carried to the query's time, and
weighed by how well it then predicts the query.
"""

import math
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

from arrayattn._calls.arguments import Arguments, Checked, unplaced
from arrayattn._calls.call import Call
from arrayattn._calls.operands import add_operand, add_times
from arrayattn._calls.options import choice, flag, number
from arrayattn._calls.public import mechanism
from arrayattn._mechanisms.dynamics import Dynamics, as_dynamics
from arrayattn._mechanisms.pairwise import PairwiseOperation, add_rotation, shared_options
from arrayattn._rules.tape import Namespace
from arrayattn._rules.tracing import own_formula
from arrayattn_backends.formulas.graph import Formula
from arrayattn_backends.problems import Array, FarField, Pairwise
from arrayattn_backends.protocols import Arrays

WEIGHTS = ("student", "gaussian")
_SCALARS = {field: f"dynamics.{field}" for field in Dynamics._fields[1:]}
_OPERANDS = "".join(f"{name}:head:float " for name in _SCALARS)

# sinh(u)/u in powers of u². Below the limit, these terms reach float64's last digit.
_SERIES, _SERIES_LIMIT = [1 / math.factorial(2 * n + 1) for n in range(6)], 0.25


def rfa_decay_and_variance(
    xp: Any, lag: Any, mu: Any, sigma2: Any, eta2: Any, gamma2: Any
) -> tuple[Any, Any]:
    """RFA's decay E and variance Σ over a lag, inside a score rule or on arrays.

        E = exp(−μ·|lag|)        Σ = σ²·(1 − E²)/(2μ) + η²·E² + γ²

    Both are smooth down to μ = 0, and so are their gradients. Σ is NaN if a parameter is negative.
    """
    gap = abs(lag)
    u = mu * gap
    decay = xp.exp(-u)
    # φ = (1 − E²)/(2u) cancels near zero, where it is E·sinh(u)/u instead.
    is_small = u < _SERIES_LIMIT
    small, inverse = xp.where(is_small, u, 0.0), 1 / xp.where(is_small, 1.0, u)
    near, far = decay * _polynomial(_SERIES, small * small), (0.5 - 0.5 * (decay * decay)) * inverse
    phi = xp.where(is_small, near, far)
    possible = _is_possible(mu, sigma2, eta2, gamma2)
    if isinstance(xp, Namespace):
        gamma2 = _unless(xp, possible, gamma2)
        rise = small * _polynomial([2 * n * c for n, c in enumerate(_SERIES)][1:], small * small)
        slope = xp.where(is_small, decay * rise - near, (decay * decay - far) * inverse)
        phi = xp._with_slope(phi, u, slope)
    else:  # the gap makes an array of the test, even if the parameters are Python's numbers
        phi = _unless(xp, (gap >= 0) & possible, phi)
    return decay, sigma2 * (gap * phi) + (eta2 * (decay * decay) + gamma2)


def _is_possible(mu: Any, sigma2: Any, eta2: Any, gamma2: Any) -> Any:
    return (mu >= 0) & (sigma2 >= 0) & (eta2 >= 0) & (gamma2 >= 0)


def _unless(xp: Any, possible: Any, x: Any) -> Any:
    """x, or NaN if it is not possible."""
    if isinstance(xp, Namespace):  # a sum leaves the formula of the gradient alone
        return x + xp.where(possible, 0.0, math.nan)
    return xp.where(possible, x, math.nan)


def _polynomial(coefficients: list[float], x: Any) -> Any:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _logit(
    xp: Any, pair: Any, half_residual: Any, variance: Any, nu: Any, tau: Any, student: bool
) -> Any:
    # Bracketed so that all that can be is computed once a head or once a lag.
    z, channels = half_residual * ((2 / nu) * (1 / variance)), pair.width / 2
    misfit = (-tau * (nu + channels) / channels) * xp.log1p(z) if student else -tau * z
    return misfit + -tau * xp.log(variance)


def rfa_rule(
    xp: Any, pair: Any, student: bool, nu: Any, tau: Any, bias: Any = None, **noise: Any
) -> Any:
    decay, variance = rfa_decay_and_variance(xp, pair.lag, **noise)
    half = 0.5 * pair.query_norm2 + decay * (decay * (0.5 * pair.key_norm2) + -pair.dot)  # R²/2
    tau = _unless(xp, _is_possible(**noise) & (nu > 0), tau)
    logit = _logit(xp, pair, xp._nonnegative(half), variance, nu, tau, student)
    return logit if bias is None else logit + bias, decay


def far_rule(xp: Any, pair: Any, student: bool, nu: Any, tau: Any, **noise: Any) -> Any:
    """The logit of a key that has decayed to nothing. No key does where μ = 0."""
    decays = noise["mu"] > 0
    variance = noise["sigma2"] / (2 * xp.where(decays, noise["mu"], 1.0)) + noise["gamma2"]
    tau = _unless(xp, _is_possible(**noise) & (nu > 0), tau)
    logit = _logit(xp, pair, 0.5 * pair.query_norm2, variance, nu, tau, student)
    return xp.where(decays, logit, -math.inf)


@mechanism
def rfa_attention(
    q: Array,
    k: Array,
    v: Array,
    dynamics: Dynamics,
    *,
    times: Array | None = None,
    query_times: Array | None = None,
    weight: str = "student",
    rotate_values: bool = True,
    causal: bool = False,
    key_mask: Array | None = None,
    mask: Array | None = None,
    window: tuple[int, int] | None = None,
    impl: str = "auto",
    bias: Array | None = None,
    segments: Array | None = None,
    query_start: int | Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
) -> Checked:
    """Filter the values under `dynamics`. Adjacent features are d = D/2 complex channels.

        q̃ = q·exp(−iωt), likewise k̃ and ṽ        Δ = |t_i − t_j|        E = exp(−μΔ)
        Σ = σ²·(1 − E²)/(2μ) + η²·E² + γ²          R² = ‖q̃_i − E·k̃_j‖²
        logit = τ·(−log Σ − (ν + d)/d·log(1 + R²/(νΣ)))
        out_i = exp(iωt_i)·Σ_j softmax_j(logit)·E·ṽ_j

    Distant keys keep their share of the softmax but add no value, so a damped head's output shrinks
    as the sequence grows. Give long streams a `window`.

    Args:
        dynamics: see `Dynamics` and `rfa_dynamics`.
        times: (..., Nk), with no head axis; 0, 1, 2, ... by default. They may be irregular, tied or
            unsorted, since `causal` and `window` go by position. They may be integer or float64
            whatever the data's dtype, and a NumPy array on any backend. Floats have a gradient.
            A padded token's time is ignored: as a query it stands at the first unmasked time.
        query_times: (..., Nq), to forecast at other times than the last Nq of `times`.
        weight: "gaussian" replaces the logit's second term by R²/(νΣ).
        rotate_values: False leaves the values unrotated, and their width free.

    The other arguments are those of `softmax_attention`.
    """
    arguments = Arguments(q=q, k=k, v=v)
    arguments.require_keys_and_values()
    reason = unplaced(arguments.length("q"), arguments.length("k"), None)
    if reason and query_times is None and query_start is None:
        raise ValueError(f"{reason}, so the queries cannot take the keys' times: give query_times")
    omega, *scalars = as_dynamics("dynamics", dynamics)
    rotate_values = flag("rotate_values", rotate_values)
    add_rotation(arguments, omega, rotate_values, "dynamics.omega", shared=False)
    for (name, label), scalar in zip(_SCALARS.items(), scalars, strict=True):
        if isinstance(scalar, (float, int)) and name != "tau":
            number(label, scalar, least=0, above=0 if name == "nu" else -math.inf)
        arguments.per_head(name, scalar, label=label)
    operands = (
        _OPERANDS if bias is None else _OPERANDS + add_operand(arguments, "bias", bias, "pair")
    )
    add_times(arguments, "times", times, "k")
    add_times(arguments, "query_times", query_times, "q")
    shared = shared_options(
        arguments, causal, key_mask, mask, window, segments, query_start, dropout, seed, return_lse
    )
    student = choice("weight", weight, WEIGHTS) == "student"
    return arguments.checked(Rfa(*shared, operands, 1.0, rotate_values, student), impl)


def rfa_formula(student: bool, timed: bool, bias: str | None = None) -> Formula:
    """`bias` is its kind of operand."""
    operands = _OPERANDS + (f"bias:{bias}:float " if bias else "")
    return own_formula(rfa_rule, operands, timed, student=student)


@cache
def far_formula(student: bool) -> Formula:
    return own_formula(far_rule, _OPERANDS, False, student=student)


@dataclass(frozen=True)
class Rfa(PairwiseOperation):
    student: bool

    has_far_field = True

    def formula(self, timed: bool) -> Formula:
        return own_formula(rfa_rule, self.operands, timed, student=self.student)

    def far_field(self, arrays: Arrays) -> FarField | None:
        if "bias" in arrays or "mask" in arrays:
            return None
        return FarField(far_formula(self.student), self.student)

    def beyond_horizon(self, call: Call, problem: Pairwise) -> Array:
        xp, q = call.backend.xp, problem.q
        pair = SimpleNamespace(query_norm2=xp.sum(q * q, axis=-1), width=q.shape[3])
        named = {name: x[:, None] for name, x in zip(_SCALARS, problem.operands, strict=True)}
        return far_rule(xp, pair, self.student, **named)
