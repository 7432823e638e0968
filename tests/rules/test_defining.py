"""What can and cannot be a rule, and what a rule is once defined."""

import inspect
import math
import pickle

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests.compare import assert_close
from tests.processes import printed_by

X = np.random.default_rng(0).standard_normal((2, 5, 4))
TABLE = np.arange(5.0)


@aa.score_rule(cap="head", shift="key")
def capped(xp, pair, cap, shift=0.0, *, power=1):
    """Its own words."""
    return cap * xp.tanh(pair.score / cap) ** power + shift


def long_rule(xp, pair):
    return sum(xp.sin(pair.score * n) for n in range(200))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda xp, pair: pair.score if pair.lag > 0 else 0.0, "xp.where"),
        (lambda xp, pair: max(pair.score, 0), "xp.maximum"),
        (lambda xp, pair: 0 < pair.lag < 3, "&"),
        (lambda xp, pair: xp.sigmoid(pair.score), "xp has no sigmoid"),
        (lambda xp, pair: math.exp(pair.score), "functions of xp"),
        (lambda xp, pair: np.exp(pair.score), "functions of xp"),
        (lambda xp, pair: torch.exp(pair.score), "functions of xp"),
        (lambda xp, pair: pair.score + TABLE, "array from outside"),
        (lambda xp, pair: TABLE * pair.score, "array from outside"),
        (lambda xp, pair: torch.ones(()) * pair.score, "array from outside"),
        (lambda xp, pair: TABLE[pair.key_index], "operand|parameter"),
        (lambda xp, pair: pair.distance, "pair has no distance"),
        (lambda xp, pair: pair.lag > 0 & pair.score, r"\(a < b\) & \(c < d\)"),
        (long_rule, "400 steps"),
    ],
)
def test_an_error_at_definition_gives_the_line_and_the_remedy(function, advice):
    with pytest.raises(TypeError, match=advice) as caught:
        aa.score_rule(function)
    line = function.__code__.co_firstlineno + (function is long_rule)
    assert f'test_defining.py", line {line}' in str(caught.value)


@pytest.mark.parametrize(
    ("kinds", "function", "message"),
    [
        ({"cap": "head"}, lambda xp, pair: pair.score, "names cap, which is not among"),
        ({"cap": "token"}, lambda xp, pair, cap: cap, "kind must be one of"),
        ({}, lambda xp, pair, cap: cap, "cap has no kind"),
        ({"scale": "head"}, lambda xp, pair, scale: scale, "rename"),
        ({}, lambda pair: pair.score, "xp and pair"),
        ({}, lambda xp, pair: None, "must return a logit"),
        ({"softmax": False}, lambda xp, pair: (pair.score, 1.0), "one weight"),
    ],
)
def test_wrong_declarations(kinds, function, message):
    with pytest.raises(TypeError, match=message):
        aa.score_rule(**kinds)(function)


def test_it_is_a_function_like_ours():
    assert (capped.__name__, capped.__doc__) == ("capped", "Its own words.")
    assert list(inspect.signature(capped).parameters)[:6] == [*"qkv", "cap", "shift", "scale"]
    assert pickle.loads(pickle.dumps(capped)) is capped
    assert_close(capped(X, X, X, cap=3), aa.softmax_attention(X, X, X, softcap=3.0), 1e-12)
    assert aa.explain(capped, X, X, X, 3.0).path == "cpu"


def test_only_floats_have_gradients():
    out, pullback = aa.vjp(capped, X, X, X, 3, TABLE)
    *_, d_cap, d_shift = pullback(out)
    assert d_cap is None
    assert d_shift.shape == TABLE.shape
    with pytest.raises(ValueError, match="wrt names 'cap'"):
        aa.vjp(capped, X, X, X, cap=3, wrt=["cap"])


unnormalised = aa.score_rule(softmax=False, table="lag")(lambda xp, pair, table: pair.dot * table)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: capped(X, X, X), "missing its head operand cap"),
        (lambda: capped(X, X, X, 1.0, 0.0, 1), "but got 3"),
        (lambda: capped(X, X, X, 1.0, cap=2.0), "two values"),
        (lambda: capped(X, X, X, 1.0, softcap=2.0), "unexpected keyword argument 'softcap'"),
        (lambda: capped(X, X, X, TABLE), r"cap has shape \(5,\); expected \(2,\)"),
        (lambda: capped(X, X, X, 1.0, TABLE[:4]), "shift has shape"),
        (lambda: capped(X, X, X, 1.0, torch.ones(5)), "shift is a torch array"),
        (lambda: capped(X, X, X, 1.0, times=TABLE), "times have no effect"),
        (lambda: capped(X, X, X, 1.0, rotate_values=True), "needs omega"),
        (lambda: unnormalised(X, X, X, TABLE[:4]), "odd size"),
        (lambda: unnormalised(X, X, X, TABLE, scale=2.0), "scale would have no effect"),
        (lambda: unnormalised(X, X, X, TABLE, return_lse=True), "no softmax"),
    ],
)
def test_wrong_calls_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_state_keeps_to_one_rule():
    state, other = (
        aa.DecodeState(),
        aa.score_rule(cap="head", shift="key")(lambda xp, p, cap, shift: p.score),
    )
    aa.decode(capped, state, X, X, X, 1.0, 0.0)
    with pytest.raises(ValueError, match="rule is not the one"):
        aa.decode(other, state, X, X, X, 1.0, 0.0)


def test_an_exported_rule_runs_in_a_process_that_never_defined_it(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return capped(x, x, x, 2.0, x[..., 0], causal=True)

    x = torch.from_numpy(X)
    torch.export.save(torch.export.export(Model(), (x,)), tmp_path / "rule.pt2")
    script = (
        "import sys, torch, arrayattn.layers.torch\n"
        "program = torch.export.load(sys.argv[1])\n"
        "torch.save(program.module()(2 * program.example_inputs[0][0]), sys.argv[2])"
    )
    printed_by(script, tmp_path / "rule.pt2", tmp_path / "out.pt")
    assert_close(torch.load(tmp_path / "out.pt"), Model()(2 * x), 1e-12)
