"""Inputs on which kernels for recurrences have gone wrong, against the float64 token loop."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.compare import assert_close
from tests.states.cases import case, labels

LENGTH = 100
gated = pytest.mark.parametrize("name", ["gla", "gated_deltanet", "kda"])


def with_gates(name, change):
    call = case(name, LENGTH)
    g = call.args["g"].copy()
    change(g)
    return call.but(g=g).with_initial_state().rounded("float32")


@cache
def steep_features(name):
    return with_gates(name, lambda g: g[..., ::2].fill(np.log(1e-12)))


@pytest.mark.parametrize("name", ["gla", "kda"])
def test_a_decay_of_a_trillionth_on_some_features(backend, name):
    call = steep_features(name)
    steep = (x["grad_g"][..., ::2] for x in (call.check(backend), call.expected))
    assert_close(*steep, 2e-5, name="the gradient of the steep features alone")


@cache
def one_steep_gate(name, gate):
    return with_gates(name, lambda g: g[:, :, 5::37].fill(gate))


@gated
@pytest.mark.parametrize("gate", [-30.0, -1e4, -np.inf])
def test_a_steep_gate_before_mild_ones(backend, name, gate):
    call = one_steep_gate(name, gate)
    steep = (x["grad_g"][:, :, 5::37] for x in (call.check(backend), call.expected))
    assert_close(*steep, 2e-5, name="the gradient of the steep gates alone")


@cache
def strong_decay(name):
    return with_gates(name, lambda g: np.subtract(g, 12, out=g))


@gated
def test_the_gates_gradient_under_strong_decay(backend, name):
    found = strong_decay(name).check(backend)
    assert 0 < np.abs(found["grad_g"]).max() < 1e-3


@cache
def growth(name):
    return with_gates(name, lambda g: np.add(g, 0.5, out=g))


@gated
def test_gates_above_zero_make_the_state_grow(backend, name):
    growth(name).check(backend)


@cache
def one_key(beta):
    call = case("deltanet", 200, width=64)
    return call.but(k=np.full((2, 2, 200, 64), 0.125), beta=np.full((2, 2, 200), beta))


@pytest.mark.parametrize("beta", [63 / 64, 1.0, 127 / 64, 2.0])
def test_the_same_key_again_and_again(backend, beta):
    one_key(beta).check(backend)


@gated
@pytest.mark.parametrize("late", [1e30, np.nan, np.inf])
def test_a_later_token_moves_no_earlier_output(backend, name, late):
    call = case(name, LENGTH)
    before = call.run(backend)
    for argument, x in call.args.items():
        changed = x.copy()
        changed[:, :, 59] = -late if argument == "g" else late
        after = call.but(**{argument: changed}).run(backend)
        for result in ("out", "grad_q"):
            found, expected = (y[result][:, :, :59] for y in (after, before))
            np.testing.assert_array_equal(found, expected, f"{result} after a change to {argument}")
        if np.isnan(late):
            assert np.isnan(after["out"][:, :, 59]).all()


@cache
def with_zeros(argument):
    call = case("gated_deltanet").with_initial_state()
    return call.but(**{argument: np.zeros_like(call.args[argument])})


@pytest.mark.parametrize("argument", ["g", "beta", "k"])
def test_zeros(backend, argument):
    with_zeros(argument).check(backend)


@cache
def of_length(name, length):
    return case(name, length).with_initial_state()


@pytest.mark.parametrize("name", ["retnet", "kda"])
@pytest.mark.parametrize("length", [0, 1, 2, 48, 49, 65, 129])
def test_lengths_around_a_chunk(backend, name, length):
    of_length(name, length).check(backend)


@cache
def with_loss_on(name, result):
    return replace(case(name).with_initial_state(), loss=(result,))


@gated
@pytest.mark.parametrize("result", ["state", "out"])
@pytest.mark.parametrize("via", ["vjp", "autodiff"])
def test_a_loss_on_one_result_alone(backend, name, result, via):
    found = with_loss_on(name, result).check(backend, via=via)
    assert np.abs(found["grad_initial_state"]).max() > 0


@cache
def packed(name):
    call = case(name, LENGTH).with_initial_state()
    return call.but(segments=labels((7, 1, 50, 42), (64, 35, 1)))


@gated
def test_a_document_that_starts_inside_a_chunk(backend, name):
    packed(name).check(backend)


@gated
def test_nan_stays_in_its_document(backend, name):
    call, inside = packed(name), np.zeros((2, 2, LENGTH), bool)
    inside[0, :, 8:58] = True
    spoilt = {
        n: np.where(inside[(..., *[None] * (x.ndim - 3))], np.nan, x) for n, x in call.args.items()
    }
    found = call.but(**spoilt).run(backend)
    assert np.isnan(found["out"][inside]).all()
    for result, x in found.items():
        outside = ... if "state" in result else ~inside
        assert_close(x[outside], call.expected[result][outside], 2e-5, name=result)


@cache
def padded(name):
    live = np.arange(LENGTH) < np.array([[61], [0]])
    return case(name, LENGTH).with_initial_state().but(key_mask=live), live[:, None, :]


@gated
def test_padding_leaves_the_state_undecayed_whatever_it_holds(backend, name):
    call, live = padded(name)
    garbage = {
        n: np.where(live[(..., *[None] * (x.ndim - 3))], x, np.nan) for n, x in call.args.items()
    }
    found = call.but(**garbage).check(backend, expected=call.expected)
    np.testing.assert_array_equal(found["state"][1], call.options["initial_state"][1])
    assert not found["out"][0, :, 61:].any()


@gated
@pytest.mark.parametrize("cuts", [(53,), (60, 63, 64, 68)], ids=["two", "prompt"])
def test_one_call_is_several(backend, name, cuts):
    call, options, outs = case(name), {}, []
    for start, stop in zip((0, *cuts), (*cuts, 70), strict=True):
        found = call.tokens(slice(start, stop)).but(**options).run(backend, via=None)
        options = {"initial_state": found["state"].astype(float)}
        outs.append(found["out"])
    assert_close(np.concatenate(outs, axis=2), call.expected["out"], 2e-5)
    assert_close(found["state"], call.expected["state"], 2e-5)


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("gate", [0.0, -1e-5])
def test_a_long_memory_keeps_its_digits(backend, gate):
    call, length = case("retnet", 1, 4, 4, 1, 1), 60_000
    ones = np.ones((1, 1, length, 4))
    call = call.but(q=ones, k=ones, v=0.3 * ones, log_gamma=np.array([gate])).rounded("float32")
    sums = np.cumsum(np.exp(call.args["log_gamma"] * np.arange(length)))[:, None]
    found = call.run(backend, via=None)
    assert_close(found["out"], 4 * call.args["v"] * sums, 2e-5)
