"""What a state rule's body may be, and the errors for what it may not."""

import inspect
import pickle

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._rules.state_recording import state_recording
from examples import state_gallery
from tests.backends import Backend
from tests.libraries import LIBRARIES
from tests.states.cases import case
from tests.states.state_calls import StateCall

KINDS = {"t": "token", "a": "like_k", "b": "like_v"}


def defined(tmp_path, *lines):
    """From a file, so that an error can quote its line."""
    path = tmp_path / "mine.py"
    path.write_text("\n    ".join(["def mine(xp, state, q, k, v, t, a, b):", *lines]))
    namespace = {"np": np}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return aa.state_rule(**KINDS)(namespace["mine"])


REFUSED = {
    "state = xp.tanh(state)": r"tanh of the state's elements.*affine.*xp\.tanh\(q @ state\)",
    "state = state * state": "multiplies the state by itself",
    "state = xp.maximum(state, 0.0)": "maximum of the state's elements",
    "state = xp.exp(b) * state": r"along the value axis.*xp\.exp\(g\)\[:, None\] \* state",
    "state = xp.exp(a) * state": r"runs along the value axis\. Write x\[:, None\]",
    "state = t * state": r"xp\.exp\(\.\.\.\) or a positive constant.*xp\.exp\(xp\.log\(x\)\)",
    "state = -0.5 * state": "or a positive constant",
    "state = state + t * (xp.outer(k, v) - state)": "or a positive constant",
    "state = xp.exp(xp.sum(k @ state)) * state": "decay depends on the state",
    "state = state + xp.outer(k, xp.tanh(k @ state))": "takes tanh of a read.*nearest form",
    "state = state + xp.outer(k, (k @ state) * (q @ state))": "multiply of a read",
    "state = state + xp.outer(k, b * (v - k @ state))": "by a vector like v.*like_k",
    "state = state + xp.outer(k, v - xp.sum(k @ state))": "mixes the state's columns",
    "state = state + xp.outer(k * xp.tanh(xp.sum(q @ state) * a), v)": "a key depends on the state",
    "state = state + xp.outer(v, k)": "transpose the whole formula",
    "out = state @ v": "read only from the left",
    "out = state.T @ q": "read only from the left",
    "out = (q * xp.sum(k @ state)) @ state": "vector that depends on the state",
    "out = k * v": "like k with one like v",
    "out = v @ state": r"cannot multiply shapes \(Dv,\) and \(D, Dv\)",
    "out = xp.exp(xp.outer(k, v))": "before xp.outer",
    "out = xp.outer(t, v)": r"not shapes \(\) and \(Dv,\)",
    "out = k[0]": "cannot be indexed",
    "out = xp.eye(4)": r"xp\.eye\(k\.shape\[0\]\)",
    "out = xp.sum(k, axis=1)": "not an axis",
    "out = xp.linalg": "xp has no linalg.*outer",
    "out = k * np.ones(4)": "array from outside.*state_rule",
    "out = v if t > 0 else b": "xp.where",
}


@pytest.mark.parametrize("line", REFUSED)
def test_a_refusal_gives_the_reason_and_the_line(tmp_path, line):
    with pytest.raises(ValueError, match=f"mine cannot be a rule: .*{REFUSED[line]}") as caught:
        defined(tmp_path, "unused = 2 * v", line, "unused = 3 * v", "return state, v")
    assert str(caught.value).endswith(f'mine.py", line 3\n    {line}')


@pytest.mark.parametrize("result", ["q @ state", "q @ state, state", "state, k", "state, t"])
def test_it_must_return_the_state_and_the_output(tmp_path, result):
    with pytest.raises(ValueError, match=r"must return \(state, output\)(.|\n)*mine.py"):
        defined(tmp_path, f"return {result}")


def test_the_limit_on_writes(tmp_path):
    loop = "for n in range(17): state = state + xp.outer(k + n, v)"
    with pytest.raises(ValueError, match=r"writes 17 times a token.*16 and 16 are the limits"):
        defined(tmp_path, loop, "return state, q @ state")


def test_the_definitions_own_mistakes():
    with pytest.raises(ValueError, match="first five parameters must be xp, state, q, k and v"):
        aa.state_rule(g="token")(lambda xp, state, k, v, g: None)
    with pytest.raises(ValueError, match="g's kind must be one of 'head', 'token', 'like_k'"):
        aa.state_rule(g="key")(lambda xp, state, q, k, v, g: None)
    with pytest.raises(ValueError, match="g has no kind"):
        aa.state_rule(lambda xp, state, q, k, v, g: None)


def roles(rule, *arguments):
    call, _ = rule._check(*arguments)
    return sorted(role for role, _, _ in state_recording(call.operation.rule).terms)


SPELLINGS = [
    "state = state + xp.outer(k, t * (v - k @ state))",
    "state = state - t * xp.outer(k, k @ state) + xp.outer(t * k, v)",
    "state = (xp.eye(k.shape[0]) - t * xp.outer(k, k)) @ state + t * k[:, None] * v",
    "state = state - (t * k)[:, None] @ (k[None, :] @ state - v[None, :])",
    "state += t * k[:, None] * (v - xp.sum(state * k[:, None], axis=0))[None, :]",
]


def call_of(rule):
    q, k, v, a, t = case("kda").args.values()
    return StateCall.of(rule, [q, k, v, t, a, np.cos(v)]).with_initial_state()


@pytest.mark.parametrize("line", SPELLINGS)
def test_any_spelling_of_the_delta_rule_is_one_write(tmp_path, line):
    call = call_of(defined(tmp_path, line, "return state, q @ state"))
    assert roles(call.rule, *call.args.values()) == ["after", "feedback", "key", "value"]
    q, k, v, t = list(call.args.values())[:4]
    np.testing.assert_allclose(call.rule(*call.args.values()), state_gallery.deltanet(q, k, v, t))


UNUSUAL = {
    "no write": ["state = xp.exp(-t) * state", "return state, q @ state"],
    "no read": ["return state + xp.outer(k, v), v * b"],
    "no memory": ["return xp.outer(k, v), q @ state"],
    "a sum of rows": ["state = 0.9 * state + v", "return state, xp.sum(state, axis=0)"],
    "a reset": [
        "state = xp.where(t > 0.8, 0.0, state) + xp.outer(k, v)",
        "return state, q @ state",
    ],
    "a read between": [
        "state = state + xp.outer(k, v)",
        "out = q @ state",
        "return xp.exp(a)[:, None] * state - 0.1 * xp.outer(a, out), out",
    ],
    "a branch that is not taken": [
        "size = xp.sum(xp.square(xp.where(t > 0.5, k, 0.0)))",
        "state = state + xp.outer(xp.where(size > 0, k / xp.sqrt(size + 0.0), 0.0), v)",
        "return state, q @ state",
    ],
}


@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_bodies(tmp_path, name, impl):
    call = call_of(defined(tmp_path, *UNUSUAL[name]))
    # The loop's own autodiff needs the branch made safe by hand.
    safe = [x.replace("size + 0.0", "xp.where(size > 0, size, 1.0)") for x in UNUSUAL[name]]
    expected = call_of(defined(tmp_path, *safe)).expected
    call.check(Backend(LIBRARIES["numpy"], impl), "float64", expected=expected)


def test_the_product_of_two_conditions_is_numpys(tmp_path):
    call = call_of(defined(tmp_path, "return state, ((q > 0) @ (k > 0)) * v"))
    q, k, v = list(call.args.values())[:3]
    expected = ((q > 0) & (k > 0)).any(axis=-1, keepdims=True) * v
    np.testing.assert_array_equal(call.rule(*call.args.values()), expected)


def test_a_rule_keeps_its_name_and_pickles_by_it():
    rule = state_gallery.gated_deltanet
    assert list(inspect.signature(rule).parameters)[:6] == [
        "q",
        "k",
        "v",
        "g",
        "beta",
        "initial_state",
    ]
    assert "delta rule" in rule.__doc__
    assert pickle.loads(pickle.dumps(rule)) is rule
