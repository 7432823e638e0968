"""Softmax and RFA as `RuleCall`s, with their formulas written out again from the papers."""

import numpy as np

import arrayattn as aa
from tests.calls import DYNAMICS, random_call
from tests.rules.random_rules import exact, random_data, random_options
from tests.rules.rule_calls import RuleCall


def softmax_formula(xp, pair, softcap=None, bias=0.0, alibi=0.0):
    score = pair.score if softcap is None else softcap * xp.tanh(pair.score / softcap)
    return score + bias - alibi * abs(pair.lag)


def rfa_formula(xp, pair, mu, sigma2, eta2, gamma2, nu, tau, bias=0.0):
    decay, channels = xp.exp(-mu * abs(pair.lag)), pair.width / 2
    variance = sigma2 * (1 - decay**2) / (2 * mu) + eta2 * decay**2 + gamma2
    residual = pair.query_norm2 + decay**2 * pair.key_norm2 - 2 * decay * pair.dot
    misfit = (nu + channels) / channels * xp.log1p(residual / (nu * variance))
    return bias - tau * (xp.log(variance) + misfit), decay


def rfa(q, k, v, **given):
    return aa.rfa_attention(q, k, v, aa.Dynamics(*map(given.pop, DYNAMICS)), **given)


def random_built_in(mechanism, seed, /, keys=None, **options):
    """With random options, unless some are given. RFA's has gradients by autodiff alone."""
    rng = np.random.default_rng(seed)
    keys = keys or int(rng.integers(20, 110))
    shape = (2, 2, keys if options or rng.random() < 0.6 else int(rng.integers(1, keys)), keys)
    arguments = random_data(rng, shape, 4)
    if not options:
        options = random_options(rng, shape, timed=mechanism == "rfa")
        biases = [shape, shape[2:], (2, 1, 1, keys), (shape[2], 1)]
        offered = {"bias": exact(rng.standard_normal(biases[seed % 4]))}
        if mechanism == "softmax":
            offered |= {"alibi": exact(rng.random(2)), "sinks": exact(rng.standard_normal(2))}
            offered["softcap"] = 1.5
        options |= {name: x for name, x in offered.items() if rng.random() < 0.4}
    kinds = {"softcap": "head", "bias": "pair", "alibi": "head"}
    kinds = {name: kind for name, kind in kinds.items() if name in options}
    if mechanism == "softmax":
        return RuleCall(softmax_formula, kinds, arguments | options, function=aa.softmax_attention)
    dynamics = {name: random_call("rfa", seed=seed).args[name] for name in DYNAMICS}
    dynamics["mu"] = exact([0.01, 0.9])  # the second head has a far field
    arguments |= dynamics | {"rotate_values": True} | options
    return RuleCall(
        rfa_formula, dict.fromkeys(DYNAMICS[1:], "head") | kinds, arguments, function=rfa
    )
