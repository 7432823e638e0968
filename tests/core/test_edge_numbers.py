"""Edge cases of arithmetic: narrow types, large positions, extreme decay and singular points."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends import Backend
from tests.calls import DYNAMICS, Call, random_call, rounded
from tests.compare import TOLERANCE, assert_close, assert_results_close
from tests.libraries import Strict

either_way = pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])
sixteen_bits = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
rfa_only = pytest.mark.parametrize("mechanism", ["rfa"])


@sixteen_bits
def test_sixteen_bit_scores_do_not_overflow(backend, mechanism, dtype):
    call = random_call(mechanism, batch=(), heads=1, length=2, width=64)
    call = call.map_data(lambda x: np.full_like(x, 40.0))
    call = call.but(v=np.broadcast_to([[[1.0], [3.0]]], (1, 2, 64)))
    out = backend.check(call, dtype, via=None)["out"]
    if mechanism == "softmax":
        assert (out == 2).all()


@sixteen_bits
@either_way
def test_sixteen_bit_results_are_rounded_once(backend, mechanism, dtype, causal):
    call = random_call(mechanism, batch=(), length=70, width=8, causal=causal)
    backend.check(call.map_data(lambda x: rounded(x, dtype)), dtype)


@sixteen_bits
@pytest.mark.parametrize("mechanism", ["scaled"])
def test_sixteen_bit_values_are_centred_before_any_rounding(backend, mechanism, dtype):
    call = random_call(mechanism, batch=(), length=20)
    call = call.but(v=call.args["v"] + 30, s=np.ones(2))
    backend.check(call.map_data(lambda x: rounded(x, dtype)), dtype)


@pytest.mark.parametrize("dtype", ["float16"])
@pytest.mark.parametrize("mechanism", ["softmax", "linear", "agf", "rfa"])
def test_sixteen_bit_sums_pass_the_types_largest_number(backend, mechanism, dtype):
    call = random_call(mechanism, batch=(), heads=1, queries=1, length=3000, width=2)
    call = call.map_data(np.zeros_like).but(v=np.full((1, 3000, 2), 100.0))
    if mechanism == "rfa":
        call = call.but(mu=np.zeros(1), omega=np.zeros((1, 1)))
    backend.check(call, dtype, via=None)


@pytest.mark.parametrize("dtype", ["float64"])
def test_float64_is_never_narrowed(backend, mechanism, dtype):
    call = random_call(mechanism, causal=True)
    call = call.but(**{name: x * (1 + np.pi * 1e-8) for name, x in call.args.items()})
    assert_results_close(backend.run(call, dtype), call.reference(), 1e-12)


@pytest.mark.libraries("numpy", "torch", "strict", "cupy", "torch_cuda")
@pytest.mark.parametrize("mechanism", ["softmax", "scaled", "agf", "rfa"])
def test_parameters_may_be_wider_than_the_data(backend, mechanism):
    call = random_call(mechanism)
    if mechanism == "softmax":
        call = call.but(alibi=np.array([0.5, 0.25]))
    result = backend.run(call, "float32", parameter_dtype="float64")
    assert_results_close(result, call.reference(), 2e-5)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_rope_keeps_its_phase_far_along(portable, dtype, pairing):
    x = rounded(np.random.default_rng(0).standard_normal((2, 2, 5, 16)), dtype)
    positions = np.array([[0, 1, 70_001, 1_000_003, 20_000_001], [5, 4, -3, 2049, 65_537]])
    # Float64's own product of position and frequency is good to about 1e-9 here.
    tolerance = 1e-8 if dtype == "float64" else TOLERANCE[dtype]
    for given in (positions, positions + 0.375):
        call = Call("rope", {"x": x}, {"positions": given, "pairing": pairing})
        assert_results_close(portable.run(call, dtype), call.reference(), tolerance)


def test_rope_keeps_its_phase_along_a_long_sequence(portable):
    call = Call("rope", {"x": np.ones((1, 70_000, 6))})
    expected = call.reference(gradients=False)["out"]
    assert_close(portable.forward(call)[:, -50:], expected[:, -50:], 2e-6)


@rfa_only
@pytest.mark.parametrize(
    "offset", [1.7e9, np.int64(1_700_000_000), np.int64(1_700_000_000 * 10**9), -1e12], ids=str
)
def test_rfa_depends_on_time_differences_only(backend, mechanism, offset):
    times = np.array([[0, 1, 3, 3, 4, 9, 10], [7, 2, 3, 5, 8, 13, 21]])
    key_mask = np.array([[1] * 7, [0] + [1] * 6], bool)
    call = random_call(mechanism, times=times, key_mask=key_mask)
    backend.check(call.but(times=np.where(key_mask, times + offset, 0)), expected=call.reference())
    forecast = call.but(query_times=times + 2)
    shifted = forecast.but(times=times + offset, query_times=times + 2 + offset)
    backend.check(shifted, expected=forecast.reference())


def far_apart_bursts():
    times = np.concatenate([np.arange(4) * 0.7, 1e6 + np.arange(8) * 0.3])
    call = random_call("rfa", length=12, causal=True, times=times)
    return call.but(mu=np.array([0.25, 0.125]))


@rfa_only
def test_rfa_resolves_short_gaps_after_a_long_one(backend, mechanism):
    backend.check(far_apart_bursts(), via=None)


@rfa_only
def test_rfa_keeps_its_phase_along_a_long_sequence(backend, mechanism):
    call = random_call(mechanism, batch=(), heads=1, queries=3, length=30_000, window=(9, 0))
    backend.check(call, via=None)


class WithoutFloat64(Strict):
    """Stands in for Apple's GPUs, which have no float64."""

    dtypes = ("float32",)
    device = "no_float64"


@pytest.mark.libraries("strict")
def test_a_device_without_float64_keeps_times_exact(library):
    backend = Backend(WithoutFloat64(), "portable")
    call = far_apart_bursts()
    backend.check(call.but(times=call.options["times"] + 1.7e9), via=None)
    backend.check(random_call("rfa", times=np.arange(7) * 0.7 + 1.7e9))
    positions = np.arange(12) * 1_000_003
    backend.check(Call("rope", {"x": call.args["q"]}, {"positions": positions}))


@rfa_only
@pytest.mark.parametrize("weight", ["student", "gaussian"])
@pytest.mark.parametrize("irregular", [False, True], ids=["regular", "irregular"])
def test_extreme_decay(backend, mechanism, weight, irregular):
    call = random_call(mechanism, batch=(), heads=4, length=128, causal=True, weight=weight)
    if irregular:
        call = call.but(times=np.cumsum(np.random.default_rng(0).exponential(1, 128)))
    backend.check(call.but(mu=rounded([0, 1e-8, 1, 50], "float32")))


@rfa_only
def test_gradients_are_continuous_at_no_decay(backend, mechanism):
    call = random_call(mechanism, batch=(), length=128, causal=True)
    at_zero, near_zero = (backend.run(call.but(mu=np.full(2, mu))) for mu in (0.0, 1e-8))
    assert_results_close(near_zero, at_zero, 1e-4)


@rfa_only
def test_the_noises_that_may_be_zero(backend, mechanism):
    call = random_call(mechanism, heads=3)
    zeros = {"mu": [0, 0.5, 0], "sigma2": [0, 0, 0.25], "eta2": [0, 0, 0]}
    backend.check(call.but(**{name: np.array(x, float) for name, x in zeros.items()}))


@rfa_only
def test_scalar_dynamics_serve_every_head(backend, mechanism):
    call = random_call(mechanism)
    backend.check(call.but(**{name: np.array(call.args[name][0]) for name in DYNAMICS[1:]}))


@either_way
def test_all_zero_inputs(backend, mechanism, causal):
    backend.check(random_call(mechanism, causal=causal).map_data(np.zeros_like))


@either_way
@pytest.mark.parametrize("norm", [1e2, 1e5])
def test_queries_equal_to_large_keys(backend, mechanism, causal, norm):
    call = random_call(mechanism, length=20, width=8, causal=causal)
    large = rounded(norm * call.args["k"], "float32")
    call = call.but(**dict.fromkeys([*call.query_names, "k"], large))
    result = backend.run(call)
    for name, x in result.items():
        assert np.isfinite(x).all(), name
    if mechanism in ("softmax", "linear", "scaled", "agf"):  # the others are ill-conditioned here
        assert_close(result["out"], call.reference(gradients=False)["out"], 1e-4)


@pytest.mark.parametrize("mechanism", ["softmax"])
def test_large_tied_logits_keep_their_weights_in_the_backward(backend, mechanism):
    call = random_call(mechanism, length=3, scale=1.0)
    call = call.but(q=np.full((2, 2, 3, 4), 4096.0), k=np.full((2, 2, 3, 4), 4096.0))
    assert_close(backend.run(call)["grad_v"], call.reference()["grad_v"], 2e-5)


@pytest.mark.parametrize("mechanism", ["rfa"])
@pytest.mark.parametrize("weight", ["gaussian", "student"])
@pytest.mark.parametrize("length", [1, 70])
def test_both_passes_see_the_same_huge_logits(backend, mechanism, weight, length):
    call = random_call(mechanism, length=length, width=8, window=(0, 0), weight=weight)
    noise = {"gamma2": np.full(2, 0.01), "eta2": np.zeros(2), "nu": np.ones(2)}
    call = call.but(q=100 * call.args["q"], k=100 * call.args["k"], **noise)
    found = backend.run(replace(call, cotangent=np.ones(call.args["v"].shape)))
    assert_close(found["grad_v"], np.ones(call.args["v"].shape), 2e-5)


@either_way
@pytest.mark.parametrize("trend", [-7.0, 0.0, 7.0])
@pytest.mark.parametrize("mechanism", ["agf"])
def test_keys_that_differ_by_hundreds_inside_a_chunk(backend, mechanism, causal, trend):
    call = random_call(mechanism, batch=(), length=150, causal=causal)
    jumps = np.random.default_rng(0).choice([-300.0, 0.0, 0.0, 400.0], (2, 150, 4))
    k = call.args["k"] + (trend * np.arange(150)[:, None] if trend else jumps)
    backend.check(call.but(k=rounded(k, "float32")))


@either_way
@pytest.mark.parametrize("mechanism", ["linear"])
def test_linear_features_far_below_zero(backend, mechanism, causal):
    call = random_call(mechanism, length=20, causal=causal)
    backend.check(call.but(**{name: rounded(call.args[name] - 60, "float32") for name in "qk"}))


@pytest.mark.parametrize("rule", ["released", "admm"])
@pytest.mark.parametrize("mechanism", ["rpc"])
def test_rpc_with_keys_that_start_at_zero(backend, mechanism, rule):
    call = random_call(mechanism, causal=True, rule=rule, lam=0.3, iterations=3)
    backend.check(call.but(k=call.args["k"] * (np.arange(7) > 2)[:, None]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["softmax", "scaled", "rfa", "rpc"])
def test_an_offset_in_sixteen_bit_values_leaves_the_gradients_right(backend, kind, dtype):
    call = random_call(
        kind, length=24, width=8, **{"rotate_values": False} if kind == "rfa" else {}
    )
    call = call.but(v=call.args["v"] + 30).map_data(
        lambda x: rounded(rounded(x, "bfloat16"), dtype)
    )
    found, expected = backend.run(call, dtype), call.reference()
    for name in (f"grad_{x}" for x in call.data_names):
        assert_close(found[name], expected[name], call.tolerance(dtype), name=name)
