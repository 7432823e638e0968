"""Bodies at which a tracer could part from NumPy: views, booleans, single axes, zero decays."""

import sys
from functools import partial

import numpy as np
import pytest

import arrayattn as aa
from tests.backends import Backend
from tests.libraries import LIBRARIES
from tests.literal_rules import Judge, over_tokens
from tests.states.state_calls import StateCall

KINDS = {"t": "token", "g": "token", "flag": "token", "m": "like_k", "n": "like_v"}


def body_of(text):
    lines = ["def mine(xp, state, q, k, v, t, g, flag, m, n):", "out = 0.5 * v", *text.split("; ")]
    namespace = {"np": np}
    exec("\n    ".join([*lines, "return state + xp.outer(k, v), out + q @ state"]), namespace)
    return namespace["mine"]


def call_of(text):
    rng, tokens = np.random.default_rng(0), (1, 1, 4)
    q, k, v = rng.standard_normal((3, *tokens, 3))
    t, g = rng.uniform(-1, 1, tokens), np.array([[[-0.5, -np.inf, -np.inf, -0.25]]])
    flag, (m, n) = np.array([[[True, False, True, False]]]), rng.random((2, *tokens, 3)) < 0.6
    rule = aa.state_rule(**KINDS)(body_of(text))
    return StateCall.of(rule, [q, k, v, t, g, flag, m, n]).with_initial_state()


SAME = {
    "a copy": "old = state.copy(); state *= 0.5; out = q @ old",
    "an equal array": "first = 2 * v; second = 2 * v; first += 1; out = first * second",
    "a number in place": "rate = t; rate *= 2; out = rate * t * v",
    "shape (1, 1)": "out = xp.sum((k[None] @ q[:, None]) * v, axis=0)",
    "a column from a square": "state = state + (xp.outer(k, q) @ k[:, None]) @ v[None]",
    "transposes": "out = k.T @ (xp.outer(k, q).T + k[:, None] @ q[:, None].T) @ state",
    "kept axes": "out = xp.sum(xp.sum(state, axis=0, keepdims=True) * t[..., None], axis=0)",
    "two diagonals": "out = q @ ((xp.diag(k) + xp.outer(k, q)) * (xp.diag(q) - t)) @ state",
    "a number plus True": "state = state + (t + True) * xp.outer(q, v)",
    "conditions stay so": "out = 1.0 * (abs(n) + xp.clip(n, flag, True)) + ((n | True) + n)",
    "a sum of one condition": "out = 1.0 * (xp.sum(n[None], axis=0) + n)",
    "the same decay for each row": "state = xp.exp(-t * t * k**0)[:, None] * state",
    "zero to the power of zero": "state = xp.exp(g) ** (2 * flag) * state",
    "a power of zero": "state = xp.exp(g) ** (1 + t * t) * state",
    "a sum of zero decays": "state = xp.exp(g - t) * state; state = 0.5 * state + 0.25 * state",
    "no row takes NaN": (
        "state += xp.where((m & flag)[:, None], xp.outer(k, xp.sqrt((flag - 0.5) * v * v)), 0)"
    ),
    "a value used often": (
        "d = xp.exp(-t * t); for _ in range(40): d = xp.sqrt(d * d); state = d * state"
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_results_and_gradients_are_numpys(name):
    call = call_of(SAME[name])
    with np.errstate(invalid="ignore"):
        judge = Judge(partial(over_tokens, body_of(SAME[name]), call), call.variables)
        cotangents = {x: call.cotangent(x, y.shape) for x, y in judge.expected.items()}
        for impl in ("fused", "portable"):
            found = call.run(Backend(LIBRARIES["numpy"], impl), "float64")
            judge.results(impl, found)
            judge.gradients(impl, found, cotangents)
    assert not judge.doubts


IN_PLACE = "line 4 changed in place under another name"
REFUSED = {
    "old = state; state *= 0.5; out = q @ old": IN_PLACE,
    "column = k[:, None]; column /= 2": IN_PLACE,
    "rate = first = xp.where(flag, t, 1.0); rate += 1; out = first * v": IN_PLACE,
    "state = state + ((k > 0)[:, None] + (v > 0))": r"\+ or @ of boolean matrices",
    "state = (xp.where(flag, True, False) + True) * state": "or a positive constant",
    "out = k[: k.shape[0] // 2]": "can only add an axis",
    "out = xp.eye(len(k))": r"Write x\.shape\[0\]",
    "for _ in range(60): state = state + (state + xp.outer(q, v))": "may sum 400 outer products",
    "x = k @ state; for _ in range(380): x = 0.9 * x; state += xp.outer(k, x)": "nested too deeply",
}


@pytest.mark.parametrize("text", REFUSED)
def test_refusals(text, request):
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # Python's own, which torch's compiler raises for good
    with pytest.raises(TypeError, match=f"mine cannot be a rule: .*{REFUSED[text]}"):
        call_of(text)


def test_operands_may_make_a_matrix_boolean():
    call = call_of("out = (q > 0) @ xp.outer(m, n) * v")
    with pytest.raises(TypeError, match=r"given booleans for m, n: it takes \+ or @ of boolean"):
        call.rule(**call.args)
    q, _, v, *_, m, n = call.args.values()
    counted = call.rule(**call.args | {"n": 1.0 * n})
    np.testing.assert_allclose(
        counted[0, 0, 0], (((q > 0) & m).sum(-1)[..., None] * n * v)[0, 0, 0]
    )
