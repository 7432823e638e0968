"""Recurrences from the literature as state rules. Each is fused, with gradients, in linear time.

Run it to see each rule's path and result, or import the rules. docs/state-rules.md explains them.
"""

import numpy as np

import arrayattn as aa


@aa.state_rule(log_gamma="head")
def retnet(xp, state, q, k, v, log_gamma):
    """Retention: each head forgets at its own fixed rate."""
    state = xp.exp(log_gamma) * state + xp.outer(k, v)
    return state, q @ state


@aa.state_rule(dt="token", a="head", skip="head")
def mamba2(xp, state, c, b, x, dt, a, skip):
    """A state space model, sampled at steps dt. Its C, B and x are q, k and v, and a < 0."""
    state = xp.exp(dt * a) * state + dt * xp.outer(b, x)
    return state, c @ state + skip * x


@aa.state_rule(g="like_k")
def gla(xp, state, q, k, v, g):
    """Gated linear attention: each token chooses how much of each feature to forget."""
    state = xp.exp(g)[:, None] * state + xp.outer(k, v)
    return state, q @ state


@aa.state_rule(beta="token")
def deltanet(xp, state, q, k, v, beta):
    """The delta rule: a step of gradient descent on the error of what the key recalls."""
    state = state + xp.outer(k, beta * (v - k @ state))
    return state, q @ state


@aa.state_rule(g="token", beta="token")
def gated_deltanet(xp, state, q, k, v, g, beta):
    """The delta rule after a decay, as in Qwen3.5."""
    state = xp.exp(g) * state
    state = state + xp.outer(k, beta * (v - k @ state))
    return state, q @ state


@aa.state_rule(g="like_k", beta="token")
def kda(xp, state, q, k, v, g, beta):
    """Kimi Delta Attention, with a decay for each feature, in the matrix form of its paper."""
    erase = xp.eye(k.shape[0]) - beta * xp.outer(k, k)
    state = erase @ xp.diag(xp.exp(g)) @ state + beta * xp.outer(k, v)
    return state, q @ state


@aa.state_rule(w="like_k", kappa="like_k", a="like_k")
def rwkv7(xp, state, r, k, v, w, kappa, a):
    """RWKV-7 removes along one key, at a rate for each feature, and writes along another."""
    kappa = kappa / xp.sqrt(kappa @ kappa)
    state = xp.exp(w)[:, None] * state - xp.outer(a * kappa, kappa @ state) + xp.outer(k, v)
    return state, r @ state


@aa.state_rule(k2="like_k", v2="like_v", beta="token", beta2="token")
def delta_product(xp, state, q, k, v, k2, v2, beta, beta2):
    """DeltaProduct: two steps of the delta rule a token, which together can rotate the state."""
    for key, value, rate in [(k, v, beta), (k2, v2, beta2)]:
        state = state + xp.outer(key, rate * (value - key @ state))
    return state, q @ state


def example_calls(batch=2, heads=4, length=256, width=32, value_width=32):
    """Each rule, with its arguments. Keys have unit length, as the delta rule needs."""
    rng, tokens = np.random.default_rng(0), (batch, heads, length)
    q, k, k2 = (
        x / np.linalg.norm(x, axis=-1, keepdims=True) for x in rng.normal(size=(3, *tokens, width))
    )
    v, v2 = rng.normal(size=(2, *tokens, value_width))
    beta, beta2, dt = rng.uniform(0.1, 1, (3, *tokens))
    g, by_feature = -rng.exponential(0.1, tokens), -rng.exponential(0.1, k.shape)
    rates = 2.0 ** -np.arange(2, 2 + heads)
    operands = {
        retnet: [np.log1p(-rates)],
        mamba2: [dt, -rates, np.ones(heads)],
        gla: [by_feature],
        deltanet: [beta],
        gated_deltanet: [g, beta],
        kda: [by_feature, beta],
        rwkv7: [by_feature, k2, rng.uniform(0, 1, k.shape)],
        delta_product: [k2, v2, 2 * beta, 2 * beta2],
    }
    return [(rule, [q, k, v, *own]) for rule, own in operands.items()]


def main():
    for rule, arguments in example_calls():
        arguments = [x.astype(np.float32) for x in arguments]
        path = aa.explain(rule, *arguments).path
        out, pullback = aa.vjp(rule, *arguments)
        dk = pullback(np.ones_like(out))[1]
        sizes = f"|out| {abs(out).mean():.3f}, |dk| {abs(dk).mean():.3f}"
        print(f"{rule.__name__:16} on {path}: {sizes}")


if __name__ == "__main__":
    main()
