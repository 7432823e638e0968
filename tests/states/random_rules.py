"""Seeded bodies of state rules, put together from every form that the tracer takes."""

import random
from functools import cache

import numpy as np

import arrayattn as aa
from tests.states.cases import labels
from tests.states.state_calls import StateCall

KINDS = {"h": "head", "t": "token", "flag": "token", "a": "like_k", "b": "like_v"}

FORMS = {
    "number": [
        *("h", "t", "0.5", "xp.tanh({number})", "{number} * {number}", "xp.sin({key} @ {key})"),
        *("xp.tanh(xp.sum({value}))", "xp.where(flag, {number}, 0.25)", "k.shape[0] ** -0.5"),
        "xp.where(~flag & (t > 0), xp.sqrt(abs(t)), {number})",
    ],
    "key": [
        *("q", "k", "a", "{number} * {key}", "{key} * xp.tanh({key})", "0.5 * ({key} - {key})"),
        *("k / xp.sqrt(1 + xp.sum(k * k))", "xp.maximum({key}, 0.1 * {number} - 0.0123)", "-{key}"),
        "0.3 * xp.cos(k + {number})",
    ],
    "value": [
        *("v", "b", "v", "{number} * {value}", "xp.tanh({value}) * {value}", "{value} + {number}"),
        "xp.where(b > 0, {value}, {number})",
    ],
    "decay": [
        *("0.9", "xp.exp(-xp.square({number}))", "xp.exp(-xp.square({key}))[:, None]"),
        *("xp.exp(-abs(a[:, None]) * t * t)", "0.5 ** (t * t)"),
    ],
    "read": [
        *("{key} @ state", "{key} @ old", "xp.sum(({key})[:, None] * state, axis=0)"),
        *("{number} * ({read})", "({read}) - ({read})", "({read}) / (2 + t * t)"),
        "xp.where(flag, {read}, {value})",
    ],
    "step": [
        *("state = {decay} * state", "state = state + xp.outer({key}, {value})"),
        "state = state + xp.outer({key}, 0.5 * ({value} - ({read})))",
        "state = state - 0.3 * xp.outer({key}, {key}) @ state",
        "state = (xp.eye(k.shape[0]) - 0.3 * xp.outer({key}, {key})) @ state",
        "state = state / 1.1 + ({key})[:, None] * ({value})[None, :]",
        "state = xp.where(flag, state, 0.5 * old + xp.outer({key}, {value}))",
        *(
            "state = 0.5 * state + 0.25 * old",
            "out = out + ({read})",
            "out = out * xp.tanh({read})",
        ),
    ],
    "output": [
        *(
            "out + q @ state",
            "(out + q @ state) * ({value})",
            "xp.tanh(out + ({read})) + q @ state",
        ),
        "(q @ state) / xp.sqrt(1 + xp.sum(xp.square(out + k @ state)))",
    ],
}


def _filled(rng, kind, depth=0):
    """Past some depth, only the first few forms of a kind, which need no more of it."""

    class Parts(dict):
        def __missing__(self, name):
            return f"({_filled(rng, name, depth + 1)})"

    return rng.choice(FORMS[kind][: 3 if depth > 2 else None]).format_map(Parts())


def source(seed):
    rng = random.Random(seed)
    lines = ["old, out = state, 0.5 * v", *(_filled(rng, "step") for _ in range(rng.randint(1, 4)))]
    lines += ["state = state + xp.outer(k, v)", f"return state, {_filled(rng, 'output')}"]
    return "\n    ".join([f"def rule_{seed}(xp, state, q, k, v, {', '.join(KINDS)}):", *lines])


@cache
def random_call(seed):
    namespace = {}
    exec(source(seed), namespace)
    rule, rng = aa.state_rule(**KINDS)(namespace[f"rule_{seed}"]), np.random.default_rng(seed)
    length, width, value_width = (int(rng.integers(2, most)) for most in (110, 40, 40))
    q, k, a = rng.standard_normal((3, 2, 2, length, width)) * 0.7 * width**-0.5
    v, b = rng.standard_normal((2, 2, 2, length, value_width))
    t, flag = rng.uniform(-1, 1, (2, 2, length)), rng.random((2, 1, length)) < 0.7
    call = StateCall.of(rule, [q, k, v, rng.uniform(-1, 1, 2), t, flag, a, b[:1]])
    if seed % 2:
        call = call.with_initial_state().but(key_mask=rng.random((2, length)) < 0.9)
    if seed % 3 == 0:
        cut = int(rng.integers(1, length))
        call = call.but(segments=labels((cut, length - cut), (length,)))
    return call
