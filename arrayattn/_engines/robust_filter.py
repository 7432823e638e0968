"""RFA's score rule (Racioppo 2025, arXiv 2509.04154), and its derivatives.

E = exp(−μΔ)                                   decay over the time gap Δ
Σ = σ²·Δ·φ(2μΔ) + η²·E² + γ²                   variance, with φ(x) = (1 − e⁻ˣ)/x
R² = ‖q‖² + E²·‖k‖² − 2E·Re⟨q̃, k̃⟩              residual, after rotating by −ωt
logit = −τ·(log Σ + ρ(R²/νΣ))                  ρ(z) = (ν + d)/d·log(1 + z), or z if Gaussian
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from arrayattn._engines.arrays import at_least, hide, repeat_heads, sum_heads, sum_to, widen
from arrayattn._engines.rotation import angle_gradient, rotate
from arrayattn._engines.rules import Scores
from arrayattn._engines.tiles import Tile
from arrayattn._engines.times import lags, phases, positions
from arrayattn_backends.problems import Array, Pairwise, PairwiseGradients, RobustFilter
from arrayattn_backends.protocols import Backend

_PHI_SERIES = [(-1) ** n / math.factorial(n + 1) for n in range(7)]
_PHI_SLOPE_SERIES = [n * coefficient for n, coefficient in enumerate(_PHI_SERIES)][1:]


class Noise(NamedTuple):
    """The scalars of `Dynamics`, each shaped to broadcast against time gaps."""

    mu: Array
    sigma2: Array
    eta2: Array
    gamma2: Array
    nu: Array
    tau: Array


def per_head(noise: Array) -> Noise:
    """(6, H) → six arrays of shape (1, H, 1, 1)."""
    return Noise(*(noise[row, None, :, None, None] for row in range(6)))


def _series_near_zero(
    xp: Any, x: Array, series: Sequence[float], exact: Callable[[Array], Array]
) -> Array:
    # A plain branch at zero would give the right value there but the wrong gradient.
    is_small = x < float(xp.finfo(x.dtype).eps) ** (1 / len(_PHI_SERIES))
    small = xp.where(is_small, x, 0.0)
    total = series[-1]
    for coefficient in reversed(series[:-1]):
        total = total * small + coefficient
    return xp.where(is_small, total, exact(xp.where(is_small, 1.0, x)))


def _phi(xp: Any, x: Array) -> Array:
    return _series_near_zero(xp, x, _PHI_SERIES, lambda x: -xp.expm1(-x) / x)


def _phi_slope(xp: Any, x: Array) -> Array:
    return _series_near_zero(
        xp, x, _PHI_SLOPE_SERIES, lambda x: (xp.exp(-x) + xp.expm1(-x) / x) / x
    )


def decay_and_variance(xp: Any, noise: Noise, gap: Array) -> tuple[Array, Array]:
    """E and Σ."""
    decay = xp.exp(-noise.mu * gap)
    drift = gap * _phi(xp, 2 * noise.mu * gap)
    return decay, noise.sigma2 * drift + noise.eta2 * decay * decay + noise.gamma2


def misfit(xp: Any, z: Array, nu: Array, channels: int, student: bool) -> Array:
    """ρ(z)."""
    return (nu + channels) / channels * xp.log1p(z) if student else z


def far_logit(xp: Any, q: Array, noise: Noise, student: bool) -> Array:
    """The (B, H, Nq, 1) logit of a key that has decayed to nothing; −inf where μ = 0."""
    decays = noise.mu > 0
    variance = noise.sigma2 / (2 * xp.where(decays, noise.mu, 1.0)) + noise.gamma2
    z = xp.sum(q * q, axis=-1, keepdims=True) / (noise.nu * variance)
    logit = -noise.tau * (xp.log(variance) + misfit(xp, z, noise.nu, q.shape[-1] // 2, student))
    return xp.where(decays, logit, -math.inf)


class RobustFilterRule:
    def __init__(self, backend: Backend, problem: Pairwise, rule: RobustFilter) -> None:
        self.backend, self.rule = backend, rule
        self.xp = xp = backend.xp
        (_, heads, queries, width), keys = problem.q.shape, problem.k.shape[2]
        self.channels = width // 2
        self.noise = per_head(rule.noise)
        self.q = widen(xp, problem.q)
        self.k = hide(xp, widen(xp, problem.k), problem.key_mask)
        self.v = hide(xp, widen(xp, problem.v), problem.key_mask)
        self.query_norms = xp.sum(self.q * self.q, axis=-1, keepdims=True)
        self.key_norms = repeat_heads(xp, xp.sum(self.k * self.k, axis=-1)[:, :, None, :], heads)
        self.terms: Sequence[Array] = [self.query_norms, self.key_norms, *self.noise]
        if rule.omega is None:
            return

        query_times, key_times = rule.query_times, rule.key_times
        if rule.key_times is None:
            query_times = positions(backend, keys - queries, keys, self.q)
            key_times = positions(backend, 0, keys, self.q)
        self.key_turn = self.query_turn = phases(backend, key_times, rule.omega, self.q.dtype)
        if queries != keys or rule.query_times is not rule.key_times:
            self.query_turn = phases(backend, query_times, rule.omega, self.q.dtype)
        self.q = self._turn_back(self.q, self.query_turn)
        self.k = self._turn_back(repeat_heads(xp, self.k, heads), self.key_turn)
        if rule.rotate_values:
            self.v = self._turn_back(repeat_heads(xp, self.v, heads), self.key_turn)

    def _turn_back(self, x: Array, turn: tuple[Array, Array]) -> Array:
        return rotate(self.xp, x, turn[0], -turn[1])

    def to_output(self, mixed: Array) -> Array:
        return rotate(self.xp, mixed, *self.query_turn) if self.rule.rotate_values else mixed

    def from_output(self, out: Array) -> Array:
        return self._turn_back(out, self.query_turn) if self.rule.rotate_values else out

    def _lags(self, tile: Tile, scores: Array) -> Array:
        """t_i − t_j in the dtype of the tile's `scores`, which a lazy library computes first."""
        query_times, key_times = self.rule.query_times, self.rule.key_times
        if query_times is None or key_times is None:
            return self.xp.astype(tile.offsets(), scores.dtype)
        spans = [query_times[:, tile.rows, :], key_times[:, tile.columns, :]]
        query_times, key_times = self.backend.after(spans, [scores])
        return lags(self.xp, query_times, key_times, scores.dtype)

    def _gaps(self, dots: Array, tile: Tile) -> tuple[Array, Callable[[Array], Array]]:
        """The tile's time gaps, and what spreads a function of them over the tile."""
        xp = self.xp
        if self.rule.key_times is not None:
            return xp.abs(self._lags(tile, dots)), lambda x: x
        # With regular times each diagonal has one gap, so functions of it make a short table.
        height, width = tile.shape
        smallest = tile.first_offset - width + 1
        offsets = xp.arange(smallest, tile.first_offset + height, device=self.backend.device(dots))
        entries = xp.reshape(tile.offsets() - smallest, (-1,))

        def spread(table: Array) -> Array:
            return xp.reshape(xp.take(table[0, :, 0, :], entries, axis=1), (1, -1, height, width))

        return xp.astype(xp.abs(offsets), dots.dtype)[None, None, None, :], spread

    def score(self, dots: Array, tile: Tile) -> Scores:
        xp, channels, student = self.xp, self.channels, self.rule.student
        mu, sigma2, eta2, _, nu, tau = self.noise
        gap, spread = self._gaps(dots, tile)
        decays, variances = decay_and_variance(xp, self.noise, gap)
        decay, precision = spread(decays), spread(1 / (nu * variances))
        key_norms = tile.of(self.key_norms)

        residual = tile.of(self.query_norms) + decay * (decay * key_norms - 2 * dots)
        z = at_least(xp, residual, 0.0) * precision
        cost = spread(xp.log(variances)) + misfit(xp, z, nu, channels, student)

        def pull_back(d_logits: Array, d_gain: Array) -> tuple[Array, list[Array]]:
            d_cost = -tau * d_logits
            d_z = d_cost * ((nu + channels) / channels) / (1 + z) if student else d_cost
            d_residual = xp.where(residual < 0, 0.0, d_z * precision)
            d_log_precision = d_z * z
            d_nu = -sum_to(xp, d_log_precision, nu.shape) / nu
            if student:
                d_nu = d_nu + sum_to(xp, d_cost * xp.log1p(z), nu.shape) / channels

            # Sum over the batch first where the gaps are the same for all of it.
            d_variance = sum_to(xp, d_cost - d_log_precision, decay.shape) * (nu * precision)
            d_decay = sum_to(xp, d_gain + 2 * d_residual * (decay * key_norms - dots), decay.shape)
            d_decay = d_decay + 2 * eta2 * decay * d_variance
            drift_slope = 2 * sigma2 * gap * gap * _phi_slope(xp, 2 * mu * gap)
            d_mu = d_variance * spread(drift_slope) - d_decay * spread(gap * decays)
            d_sigma2 = d_variance * spread(gap * _phi(xp, 2 * mu * gap))
            d_noise = [d_mu, d_sigma2, d_variance * decay * decay, d_variance, d_nu]
            d_scaled = d_residual * decay
            return -2 * d_scaled, [d_residual, d_scaled * decay, *d_noise, -d_logits * cost]

        return Scores(-tau * cost, decay, pull_back)

    def frame_gradient(
        self, tile: Tile, q: Array, d_dots: Array, weights: Array, d_rows: Array
    ) -> Array | None:
        # A pair turns by ω times its lag. Summing by token instead would cancel away most digits.
        if self.rule.omega is None:
            return None
        lag = self._lags(tile, d_dots)
        d_angle = -angle_gradient(q, (d_dots * lag) @ self.k[:, :, tile.columns, :])
        if self.rule.rotate_values:
            d_angle = d_angle + angle_gradient(
                (weights * lag) @ self.v[:, :, tile.columns, :], d_rows
            )
        return self.xp.sum(d_angle, axis=2)

    def gradients(
        self, sums: PairwiseGradients, d_terms: Sequence[Array], d_frame: Array | None
    ) -> PairwiseGradients:
        xp = self.xp
        d_query_norms, d_key_norms, *d_noise = d_terms
        noise = xp.stack([x[0, :, 0, 0] for x in d_noise])
        d_key_norms = sum_heads(xp, d_key_norms, self.k.shape[1]).mT
        dq, dk, dv = sums.q + 2 * d_query_norms * self.q, sums.k + 2 * d_key_norms * self.k, sums.v
        if self.rule.omega is None:
            return PairwiseGradients(dq, dk, dv, noise=noise)
        dq, dk = rotate(xp, dq, *self.query_turn), rotate(xp, dk, *self.key_turn)
        dv = rotate(xp, dv, *self.key_turn) if self.rule.rotate_values else dv
        return PairwiseGradients(dq, dk, dv, noise=noise, omega=d_frame)
