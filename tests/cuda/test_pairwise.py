"""The pairwise kernels against the literal references, at sizes that cross tiles and blocks."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from arrayattn_backends.gpu.limits import DTYPES
from tests import spoiled_tokens
from tests.calls import rounded
from tests.compare import TOLERANCE, assert_close
from tests.cuda.cases import call_in, padding, sorted_times, with_garbage

both_rules = pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
# These two differ in their arithmetic and in the size of their blocks.
both_paths = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def every_variant(*sampled):
    """Each is built apart, so `make test` emulates only some."""
    variants = [
        pytest.param(*x, marks=[pytest.mark.slow_to_emulate] * (x not in sampled))
        for x in itertools.product(["softmax", "rfa"], DTYPES)
    ]
    return pytest.mark.parametrize(("mechanism", "dtype"), variants)


@both_rules
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_variant(cuda, mechanism, dtype):
    cuda.check(call_in(dtype, mechanism, heads=1, length=133, width=64, causal=True), dtype)


@every_variant(("softmax", "float32"), ("rfa", "bfloat16"))
def test_wide_heads(cuda, mechanism, dtype):
    cuda.check(call_in(dtype, mechanism, heads=1, length=133, width=128, causal=True), dtype)


@every_variant(("softmax", "bfloat16"))
def test_the_widest_heads(cuda, mechanism, dtype):
    cuda.check(call_in(dtype, mechanism, heads=1, length=70, width=256, causal=True), dtype)
    sizes = {"heads": 2, "kv_heads": 1, "queries": 3, "length": 300, "width": 138}
    cuda.check(call_in(dtype, mechanism, **sizes, key_mask=padding(1, 300)), dtype, via=None)


@pytest.mark.slow_to_emulate
@both_paths
def test_the_widest_heads_keep_nan_from_rows_that_cannot_see_it(cuda, dtype):
    call = call_in(dtype, "softmax", heads=1, length=40, width=256, causal=True)
    v = call.args["v"].copy()
    v[0, 0, 20, 255] = np.nan
    out = cuda.forward(call.but(v=v), dtype)
    assert np.isnan(out[:, :, 20:]).all()
    assert_close(out[:, :, :20], call.reference(False)["out"][:, :, :20], TOLERANCE[dtype])


@both_rules
@both_paths
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 1},
        {"length": 128, "width": 16},
        {"length": 161, "width": 10, "window": (37, 5)},
        {"length": 97, "window": (1, 0)},
        {"length": 170, "queries": 35, "causal": True},
        {"length": 65, "heads": 6, "kv_heads": 2, "width": 8, "batch": (3,), "causal": True},
        {"length": 40, "width": 70},
    ],
    ids=str,
)
def test_shapes_and_windows(cuda, mechanism, dtype, sizes):
    cuda.check(call_in(dtype, mechanism, **sizes), dtype)


@both_rules
def test_a_query_that_sees_only_itself(cuda, mechanism):
    """In float32 only: the true gradients are zero, and 16-bit rotations leave their rounding."""
    cuda.check(call_in("float32", mechanism, length=70, window=(0, 0)))


@both_rules
@both_paths
@pytest.mark.parametrize("causal", [False, True])
def test_padding_hides_garbage(cuda, mechanism, dtype, causal):
    key_mask = padding(3, 100)
    key_mask[1, :70] = key_mask[2] = False
    sizes = {"batch": (3,), "length": 100, "width": 8, "kv_heads": 1}
    call = call_in(dtype, mechanism, **sizes, causal=causal, key_mask=key_mask)
    result = cuda.check(with_garbage(call), dtype, expected=call.reference())
    assert not result["out"][2].any()
    assert not result["grad_k"][1, :, :70].any()
    assert not result["grad_v"][1, :, :70].any()


@both_paths
def test_more_queries_than_keys_with_alibi_and_odd_widths(cuda, dtype):
    sizes = {"queries": 140, "length": 45, "width": 7, "value_width": 19}
    cuda.check(call_in(dtype, "softmax", **sizes, causal=True, alibi=np.array([0.5, 0.03])), dtype)


@both_paths
@pytest.mark.parametrize(
    ("weight", "times"),
    [
        ("student", "regular"),
        ("gaussian", "regular"),
        ("student", "sorted"),
        ("gaussian", "unsorted"),
        ("student", "forecast"),
    ],
)
def test_rfa_weights_and_times(cuda, dtype, weight, times):
    at = sorted_times(1, 90)
    options = {
        "regular": {"rotate_values": False, "value_width": 5},
        "sorted": {"times": at + 1.7e9, "causal": True},
        "unsorted": {"times": np.random.default_rng(0).permutation(at, axis=1)},
        "forecast": {"times": at, "query_times": at[:, :40] + 30, "queries": 40},
    }[times]
    cuda.check(call_in(dtype, "rfa", length=90, width=12, weight=weight, **options), dtype)


@pytest.mark.parametrize("mechanism", ["rpc", "scaled"])
def test_compositions(cuda, mechanism):
    cuda.check(call_in("float32", mechanism, length=70, width=16, causal=True), via="autodiff")


@both_paths
def test_logits_that_keep_rising(cuda, dtype):
    call = call_in(dtype, "softmax", length=150, width=8)
    q, k = call.args["q"].copy(), call.args["k"].copy()
    q[..., 0], k[..., 0] = 2, np.arange(150) // 8 * 2
    cuda.check(call.but(q=q, k=k), dtype, via=None)


@both_rules
def test_float16_gradients_survive_small_cotangents(cuda, mechanism):
    call = call_in("float16", mechanism, heads=1, length=300, width=8)
    call = replace(call, cotangent=rounded(call.cotangent_for((1, 1, 300, 8)) / 512, "float16"))
    result, expected = cuda.run(call, "float16"), call.reference()
    for name in ("grad_q", "grad_k", "grad_v"):
        # Float16 itself holds numbers this small coarsely, so compare with that loss.
        least = np.linalg.norm(rounded(expected[name], "float16") - expected[name])
        error = np.linalg.norm(result[name] - expected[name])
        assert error <= least + TOLERANCE["float16"] * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_huge_nu_is_not_lost_in_the_logarithm(cuda, dtype):
    call = call_in(dtype, "rfa", length=40, width=8).but(nu=np.array([1e4, 1e8]))
    cuda.check(call, dtype, via=None)


@pytest.mark.parametrize(
    ("gap", "dtype"),
    [
        pytest.param(*x, marks=[pytest.mark.slow_to_emulate] * (x == (1e6, "float16")))
        for x in itertools.product([0, 1e6], DTYPES)
    ],
)
def test_omegas_gradient_is_as_good_late_as_early(cuda, dtype, gap):
    call = call_in(dtype, "rfa", heads=1, length=400, width=8, causal=True, window=(20, 0))
    if gap:
        call = call.but(times=sorted_times(1, 400) + gap * (np.arange(400) > 50))
    assert_close(
        cuda.run(call, dtype)["grad_omega"], call.reference()["grad_omega"], TOLERANCE[dtype]
    )


def damped(dtype, **options):
    call = call_in(dtype, "rfa", length=330, width=8, **options)
    return call.but(mu=np.array([0.5, 2.0]))


@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"weight": "gaussian", "window": (200, 170)},
        {"causal": True, "key_mask": padding(1, 330), "times": sorted_times(1, 330)},
    ],
    ids=["causal", "window", "padded-irregular"],
)
def test_the_far_field_changes_nothing(cuda, dtype, options):
    cuda.check(damped(dtype, **options), dtype)


@pytest.mark.parametrize(("name", "size"), [("k", 1e9), ("v", 1e12)])
def test_the_far_field_allows_for_outliers(cuda, name, size):
    call = damped("float32", causal=True).but(mu=np.array([0.125, 0.25]))
    x = call.args[name].copy()
    x[:, :, 5] = rounded(x[:, :, 5] * size, "float32")
    call = call.but(**{name: x})
    found, expected = cuda.forward(call), call.reference(gradients=False)["out"]
    # Stretch by stretch, or the rows near the outlier would hide all the others.
    for start in range(0, 330, 30):
        assert_close(found[:, :, start : start + 30], expected[:, :, start : start + 30], 2e-5)


@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_in_the_far_field_still_spreads(cuda, name):
    call = damped("float32", causal=True)
    x = call.args[name].copy()
    x[0, 0, 3] = np.nan
    out = cuda.forward(call.but(**{name: x}))
    assert np.isnan(out[0, 0, 3:]).all()
    assert np.isfinite(out[0, 1]).all()


def test_the_far_field_is_really_skipped(gpu):
    call = call_in("float32", "rfa", heads=1, length=330, width=8)
    damped, undamped = (
        gpu.products(lambda mu=mu: gpu.numpy.check(call.but(mu=np.full(1, mu))))
        for mu in (2.0, 0.0)
    )
    assert 0 < damped < undamped / 2


def test_omegas_gradient_across_a_huge_gap_without_decay(cuda):
    times = np.arange(128.0) + 1e9 * (np.arange(128) >= 50)
    call = call_in("float32", "rfa", length=128, width=8, causal=True, times=times)
    call = call.but(mu=np.zeros(2), sigma2=np.ones(2))
    assert_close(cuda.run(call)["grad_omega"], call.reference()["grad_omega"], 1e-4)


@both_paths
def test_both_passes_see_the_same_huge_logits(cuda, dtype):
    call = call_in(dtype, "rfa", length=70, width=8, window=(0, 0), weight="gaussian")
    large = {name: rounded(100 * call.args[name], dtype) for name in "qk"}
    call = call.but(**large, gamma2=np.full(2, 0.01), eta2=np.zeros(2), nu=np.ones(2))
    call = replace(call, cotangent=np.ones((1, 2, 70, 8)))
    assert_close(cuda.run(call, dtype)["grad_v"], call.cotangent, TOLERANCE[dtype])


@pytest.mark.parametrize("name", spoiled_tokens.names(pytest.mark.slow_to_emulate))
def test_a_spoiled_token_reaches_only_the_rows_that_see_it(cuda, name):
    spoiled_tokens.CASES[name].check(cuda)


def test_a_spoiled_token_in_sixteen_bits(cuda):
    spoiled_tokens.CASES["rfa"].check(cuda, "float16")
