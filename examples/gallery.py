"""Attentions from the literature as score rules. Each is fused, with gradients, on every backend.

Run it to see each rule's path and result, or import the rules. docs/rules.md explains them.
"""

import numpy as np

import arrayattn as aa


@aa.score_rule(cap="head")
def soft_capped(xp, pair, cap):
    """Gemma 2's logits, which stay within ±cap."""
    return cap * xp.tanh(pair.score / cap)


@aa.score_rule(table="lag")
def t5_attention(xp, pair, table):
    """T5's learned bias for each distance. The table is `weights[:, t5_buckets()]`."""
    return pair.score + table


def t5_buckets(count=32, radius=128):
    """A causal model's bucket for each lag from −radius to radius: exact, then logarithmic."""
    lag, exact = np.maximum(np.arange(-radius, radius + 1), 0), count // 2
    growth = np.log(np.maximum(lag, 1) / exact) / np.log(radius / exact)
    return np.where(lag < exact, lag, np.minimum(exact + (growth * exact).astype(int), count - 1))


@aa.score_rule(log_gates="span")
def forgetting_attention(xp, pair, log_gates):
    """Each key fades by the gates of the tokens since."""
    return pair.score + log_gates


@aa.score_rule(shift="head", softmax=False)
def sigmoid_attention(xp, pair, shift):
    """Weights that do not compete. A shift of −log N starts their sum near one."""
    return 0.5 + 0.5 * xp.tanh(0.5 * (pair.score + shift))


@aa.score_rule(length="head")
def rbf_attention(xp, pair, length):
    """Kernel regression: the weights fall with the distance between query and key."""
    return -(pair.query_norm2 + pair.key_norm2 - 2 * pair.dot) * (0.5 / length**2)


@aa.score_rule(columns="head", radius="head")
def neighbourhood_attention(xp, pair, columns, radius):
    """The tokens are an image, row by row, and each sees a square around itself."""
    i, j = pair.query_index, pair.key_index
    near = (abs(i // columns - j // columns) <= radius) & (abs(i % columns - j % columns) <= radius)
    return xp.where(near, pair.score, -xp.inf)


@aa.score_rule(height="head", columns="head", reach="head", radius="head")
def video_neighbourhood_attention(xp, pair, height, columns, reach, radius):
    """The tokens are frames, row by row. Each sees a square in the frames within `reach`."""

    def place(index):
        return index // (height * columns), index // columns % height, index % columns

    (t, y, x), (key_t, key_y, key_x) = place(pair.query_index), place(pair.key_index)
    near = (abs(t - key_t) <= reach) & (abs(y - key_y) <= radius) & (abs(x - key_x) <= radius)
    return xp.where(near, pair.score, -xp.inf)


@aa.score_rule(first="head", recent="head")
def streaming_attention(xp, pair, first, recent):
    """StreamingLLM's mask: the `first` tokens, which act as sinks, and the `recent` ones."""
    i, j = pair.query_index, pair.key_index
    return xp.where((j < first) | (i - j < recent), pair.score, -xp.inf)


@aa.score_rule(prefix="batch")
def prefix_lm_attention(xp, pair, prefix):
    """Each item's prefix is seen by all its tokens. The rest is causal, without causal=True."""
    i, j = pair.query_index, pair.key_index
    return xp.where((j < prefix) | (j <= i), pair.score, -xp.inf)


DYNAMICS = dict.fromkeys(["mu", "sigma2", "eta2", "gamma2", "nu", "tau"], "head")


@aa.score_rule(**DYNAMICS, delta="head")
def huber_rfa(xp, pair, mu, sigma2, eta2, gamma2, nu, tau, delta):
    """RFA whose misfit is quadratic up to delta, and linear past it. Pass omega= too."""
    decay, variance = aa.rfa_decay_and_variance(xp, pair.lag, mu, sigma2, eta2, gamma2)
    residual = pair.query_norm2 + decay * (decay * pair.key_norm2 - 2 * pair.dot)
    z = residual * (1 / (nu * variance))
    misfit = xp.where(z <= delta**2, z, 2 * delta * xp.sqrt(z) - delta**2)
    return -tau * (xp.log(variance) + misfit), decay


@aa.score_rule(**DYNAMICS | {"eta2": "key"})
def noisy_token_rfa(xp, pair, mu, sigma2, eta2, gamma2, nu, tau):
    """RFA with a noise level for each key, so that it trusts some measurements more than others."""
    decay, variance = aa.rfa_decay_and_variance(xp, pair.lag, mu, sigma2, eta2, gamma2)
    residual = pair.query_norm2 + decay * (decay * pair.key_norm2 - 2 * pair.dot)
    misfit = (1 + 2 * nu / pair.width) * xp.log1p(residual / (nu * variance))
    return -tau * (xp.log(variance) + misfit), decay


def example_calls(heads=4, side=16, width=32):
    """Each rule, with operands and options for (2, heads, side², width) data."""
    rng, length = np.random.default_rng(0), side * side
    gates = np.log(rng.uniform(0.8, 1, (heads, length)))
    omega, *noise = aa.rfa_dynamics(heads, width)
    by_token = [*noise[:2], rng.uniform(0.5, 5, length), *noise[3:]]
    causal = {"causal": True}
    turned = {"causal": True, "omega": omega, "rotate_values": True}
    return [
        (soft_capped, [2.0], causal),
        (t5_attention, [rng.standard_normal((heads, 32))[:, t5_buckets()]], causal),
        (forgetting_attention, [gates], causal),
        (sigmoid_attention, [-np.log(length)], causal),
        (rbf_attention, [width**0.25], {}),
        (neighbourhood_attention, [side, 2], {}),
        (video_neighbourhood_attention, [side // 2, side // 2 + 1, 1, 1], {}),
        (streaming_attention, [4, side], causal),
        (prefix_lm_attention, [np.array([side, length // 2])], {}),
        (huber_rfa, [*noise, 0.5], turned),
        (noisy_token_rfa, by_token, turned),
    ]


def main():
    q, k, v = np.random.default_rng(1).standard_normal((3, 2, 4, 256, 32), np.float32)
    for rule, operands, options in example_calls():
        path = aa.explain(rule, q, k, v, *operands, **options).path
        out, pullback = aa.vjp(rule, q, k, v, *operands, **options)
        dq = pullback(np.ones_like(out))[0]
        print(
            f"{rule.__name__:29} on {path}: |out| {abs(out).mean():.3f}, |dq| {abs(dq).mean():.4f}"
        )


if __name__ == "__main__":
    main()
