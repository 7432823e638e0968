"""The formulas as one would write them without this library, in any namespace.

They build N×N arrays, except for whole AGF and linear attention, whose plain forms need none. They
cover what the benchmarks ask for, the default options with Nq = Nk, and no more.
"""

from typing import Any

import numpy as np

from ._libraries import Array, Library


class Dense:
    """What depends on the length alone is made here, once, and is not timed."""

    def __init__(self, library: Library, length: int, causal: bool) -> None:
        times = np.arange(length, dtype=np.float32)
        lags = times[:, None] - times
        self.causal, self.times = causal, library.array(times[:, None])
        self.gaps, self.past = library.array(np.abs(lags)), library.array(lags >= 0)
        self.xp: Any = library.namespace(self.times)

    def normalise(self, logits: Array, axis: int = -1) -> Array:
        if hasattr(self.xp, "softmax"):
            return self.xp.softmax(logits, axis)
        weights = self.xp.exp(logits - self.xp.max(logits, axis=axis, keepdims=True))
        return weights / self.xp.sum(weights, axis=axis, keepdims=True)

    def hide_future(self, pairs: Array, fill: float) -> Array:
        return self.xp.where(self.past, pairs, fill) if self.causal else pairs

    def mean_so_far(self, x: Array) -> Array:
        if self.causal:
            return self.xp.cumsum(x, -2) / (self.times + 1)
        return self.xp.mean(x, axis=-2, keepdims=True)

    def softmax(self, q: Array, k: Array, v: Array) -> Array:
        logits = (q * q.shape[-1] ** -0.5) @ self.xp.swapaxes(k, -1, -2)
        return self.normalise(self.hide_future(logits, -np.inf)) @ v

    def scaled(self, q: Array, k: Array, v: Array, s: Array) -> Array:
        return self.softmax(q, k, v - s[:, None, None] * self.softmax(k, k, v))

    def rpc(self, k: Array, v: Array) -> Array:
        xp = self.xp
        threshold = k.shape[1] / self.mean_so_far(xp.mean(xp.abs(k), axis=-1, keepdims=True))
        low = z = xp.zeros_like(k)
        for _ in range(4):
            x = k - low + z
            sparse = x - xp.minimum(xp.maximum(x, -threshold), threshold)
            cleaned = k - sparse - z
            low = self.softmax(cleaned, cleaned, v)
            z = z + k - low - sparse
        return low

    def linear(self, q: Array, k: Array, v: Array) -> Array:
        xp = self.xp
        q, k = (xp.where(x > 0, x + 1, xp.exp(x)) for x in (q, k))
        k = xp.swapaxes(k, -1, -2)
        if not self.causal:
            return q @ (k @ v) / (q @ xp.sum(k, axis=-1, keepdims=True))
        weights = self.hide_future(q @ k, 0.0)
        return weights @ v / xp.sum(weights, axis=-1, keepdims=True)

    def agf(self, u: Array, s: Array, k: Array, v: Array, theta: Array) -> Array:
        xp, x = self.xp, 1 / (1 + self.xp.exp(-s))
        terms = [xp.ones_like(x), x]
        for n in range(2, theta.shape[-1]):
            terms.append(((2 * n - 1) * x * terms[-1] - (n - 1) * terms[-2]) / n)
        left = self.normalise(u) * sum(theta[:, n, None, None] * t for n, t in enumerate(terms))
        right = self.normalise(k, axis=-2)
        if not self.causal:
            return left @ (xp.swapaxes(right, -1, -2) @ v)
        left = left / xp.cumsum(right, -2)
        return self.hide_future(left @ xp.swapaxes(right, -1, -2), 0.0) @ v

    def rfa(self, q: Array, k: Array, v: Array, omega: Array, *noise: Array) -> Array:
        xp, d = self.xp, omega.shape[-1]
        mu, sigma2, eta2, gamma2, nu, tau = (x[:, None, None] for x in noise)
        angle = omega[:, None, :] * self.times
        cos, sin = xp.cos(angle), xp.sin(angle)

        def turn(x: Array, sin: Array) -> Array:
            re, im = x[..., 0::2], x[..., 1::2]
            pairs = xp.stack([re * cos - im * sin, re * sin + im * cos], axis=-1)
            return xp.reshape(pairs, x.shape)

        q, k, v = turn(q, -sin), xp.swapaxes(turn(k, -sin), -1, -2), turn(v, -sin)
        rate = 2 * mu + 1e-12
        decay = xp.exp(-mu * self.gaps)
        variance = -sigma2 / rate * xp.expm1(-rate * self.gaps) + eta2 * decay**2 + gamma2
        q_norm, k_norm = (
            xp.sum(q * q, axis=-1, keepdims=True),
            xp.sum(k * k, axis=-2, keepdims=True),
        )
        residual = q_norm + decay**2 * k_norm - 2 * decay * (q @ k)
        logits = -tau * (xp.log(variance) + (nu + d) / d * xp.log1p(residual / (nu * variance)))
        return turn((self.normalise(self.hide_future(logits, -np.inf)) * decay) @ v, sin)
