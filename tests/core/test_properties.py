"""Seeded mixtures of sizes and options against the literal references, and finite differences."""

import functools

import numpy as np
import pytest

from tests.calls import MECHANISMS, Call, random_call, rounded
from tests.compare import assert_close

# One either side of the kernels' tile edges, and past those of the portable engines.
SHORT = (2, 15, 17, 31, 33, 47, 65)
LONG = (129, 257, 300, 515)


def random_times(rng, shape):
    """Sorted times with ties and long gaps, now and then shuffled."""
    times = np.cumsum(rng.exponential(1, shape) * rng.choice([0, 1, 1, 1, 9], shape), axis=-1)
    return rng.permuted(times, axis=-1) if rng.random() < 0.25 else times


def random_sizes(rng, mechanism, length):
    long = length in LONG
    sizes = {
        "batch": (1,) if long else [(), (2,), (2, 1)][rng.integers(3)],
        "heads": 2 if long else int(rng.choice([1, 3, 4])),
        "length": length,
        "width": int(rng.choice([4, 6] if long else [2, 6, 16, 18, 34])),
    }
    if mechanism != "rfa":
        sizes["width"] -= int(rng.integers(2))
    if mechanism != "rpc":
        sizes["kv_heads"] = int(rng.choice([n for n in range(1, 5) if sizes["heads"] % n == 0]))
        sizes["queries"] = int(rng.integers(1, length + 1)) if rng.random() < 0.3 else length
        sizes["value_width"] = int(rng.choice([1, 5, 17]))
    return sizes


@functools.cache
def mixture(mechanism, length, seed):
    """A random call and its reference result. Odd seeds are causal."""
    rng = np.random.default_rng([MECHANISMS.index(mechanism), length, seed])
    sizes, options = random_sizes(rng, mechanism, length), {"causal": seed % 2 == 1}
    batch, heads, queries = sizes["batch"], sizes["heads"], sizes.get("queries", length)

    def sometimes(chance=0.5):
        return rng.random() < chance

    if sometimes():
        options["key_mask"] = rng.random((*batch, length)) < 0.8
        options["key_mask"][..., : rng.integers(length // 2 + 1)] = False
    if mechanism in ("softmax", "rfa") and sometimes(0.4):
        options["window"] = tuple(int(n) for n in rng.integers(length // 2 + 1, size=2))
    if mechanism in ("softmax", "rpc", "scaled") and sometimes():
        options["scale"] = float(rng.uniform(0.1, 0.4))
    if mechanism == "softmax" and sometimes():
        options["alibi"] = rounded(rng.uniform(0.01, 0.3, heads), "float32")
    if mechanism == "rpc":
        options["iterations"] = int(rng.integers(1, 4))
        if sometimes():
            options |= {"rule": "admm", "lam": 0.3}
    if mechanism == "agf":
        options["basis"] = ["monomial", "legendre", "chebyshev", (1.5, -1.5)][rng.integers(4)]
    if mechanism == "rfa":
        options["weight"] = "gaussian" if sometimes(0.3) else "student"
        options["rotate_values"] = sometimes(0.7)
        if options["rotate_values"]:
            del sizes["value_width"]
        if sometimes():
            options["times"] = random_times(rng, (*batch, length) if sometimes() else (length,))
        if sometimes(0.2):
            options["query_times"] = random_times(rng, (*batch, queries))
    call = random_call(mechanism, seed=seed, **sizes, **options)
    return call, call.reference()


@pytest.mark.parametrize("length", SHORT)
def test_short_mixtures(backend, mechanism, length):
    seeds = [SHORT.index(length)] if backend.library.is_slow else range(4)
    for seed in seeds:
        call, expected = mixture(mechanism, length, seed)
        backend.check(call, "float32", expected=expected)
        if not backend.library.is_slow and backend.supports(call, "float64"):
            backend.check(call, "float64", expected=expected)


@pytest.mark.parametrize("seed", [0, 1], ids=["whole", "causal"])
def test_long_mixtures(backend, mechanism, seed):
    for length in LONG[-1:] if backend.library.is_slow else LONG:
        call, expected = mixture(mechanism, length, seed)
        if backend.library.name == "numpy":
            backend.check(call, "float64", expected=expected)
        backend.check(call, "float32", expected=expected)


@pytest.mark.parametrize("via", ["autodiff", None])
def test_autodiff_and_plain_calls(backend, mechanism, via):
    for seed in range(2):
        call, expected = mixture(mechanism, 17, seed)
        backend.check(call, "float32", via, expected if via else {"out": expected["out"]})


@pytest.mark.parametrize(
    "shape", [(2, 2, 6, 9), (2, 6, 9), (6, 9), (2, 1, 1, 9), (6, 1), (9,), ()], ids=str
)
def test_dense_mask_and_bias_broadcast(portable, shape):
    rng = np.random.default_rng(0)
    sizes = {"length": 9, "queries": 6, "kv_heads": 1, "mask": np.asarray(rng.random(shape) < 0.7)}
    bias = rounded(rng.standard_normal(shape), "float32")
    portable.check(random_call("softmax", bias=bias, causal=True, **sizes))
    portable.check(random_call("rfa", window=(4, 2), **sizes))


@pytest.mark.libraries("numpy", "torch", "cupy")
def test_dense_mask_and_bias_across_tiles(portable):
    rng = np.random.default_rng(0)
    sizes = {"batch": (1,), "length": 600, "queries": 530, "mask": rng.random((530, 600)) < 0.5}
    bias = rounded(rng.standard_normal((2, 530, 600)), "float32")
    portable.check(random_call("softmax", bias=bias, window=(300, 20), **sizes))
    portable.check(random_call("rfa", causal=True, **sizes))


def test_a_bias_of_minus_infinity_acts_as_a_mask(portable):
    mask = np.random.default_rng(0).random((7, 7)) < 0.6
    mask[2] = False
    call = random_call("softmax")
    result = portable.run(call.but(bias=np.where(mask, 0.0, -np.inf)))
    for name, expected in call.but(mask=mask).reference().items():
        assert_close(result[name], expected, 2e-5, name=name)


@pytest.mark.parametrize(
    "shape", [(9, 9), (2, 9, 9), (2, 2, 9, 9), (2, 1, 9, 9), (), (2,)], ids=str
)
@pytest.mark.parametrize("mechanism", ["scaled"])
def test_every_form_of_scaled_attentions_s(backend, mechanism, shape):
    rng = np.random.default_rng(0)
    s = rounded(rng.uniform(-0.5, 0.5, shape), "float32")
    call = random_call(mechanism, length=9, queries=5, kv_heads=1).but(s=s)
    backend.check(call.but(causal=True, key_mask=rng.random((2, 9)) < 0.7))


@pytest.mark.parametrize("order", [0, 1, 2, 9])
@pytest.mark.parametrize("mechanism", ["agf"])
def test_filter_orders_with_one_theta_for_all_heads(backend, mechanism, order):
    theta = rounded(np.random.default_rng(0).uniform(-1, 1, order + 1), "float32")
    backend.check(random_call(mechanism, basis=(2.0, -2.0)).but(theta=theta))


def test_batch_axes_broadcast(backend, mechanism):
    call = random_call(mechanism, batch=(2, 3), causal=True)
    call = call.but(key_mask=np.random.default_rng(0).random((3, 7)) < 0.8)
    if mechanism == "rpc":  # whose v has k's shape
        backend.check(call)
    else:
        queries = {name: call.args[name][:, :1] for name in call.query_names}
        backend.check(call.but(**queries, k=call.args["k"][0], v=call.args["v"][:1]))


def test_two_axes_mean_one_head(backend, mechanism):
    call = random_call(mechanism, batch=(), heads=1, key_mask=np.arange(7) != 2)
    result, expected = backend.run(call.map_data(lambda x: x[0])), call.reference()
    for name, x in expected.items():
        has_head_axis = name == "out" or name.removeprefix("grad_") in call.data_names
        assert_close(result[name], x[0] if has_head_axis else x, 1e-4, name=name)


def differentiable_calls():
    rng = np.random.default_rng(0)
    common = {"causal": True, "key_mask": np.array([[0, 1, 1, 0, 1, 1, 1], [1] * 7], bool)}
    calls = {name: random_call(name, **common) for name in MECHANISMS}
    calls |= {f"{name}-whole": random_call(name) for name in MECHANISMS}
    data = calls["agf"].args
    return calls | {
        "bias": calls["softmax"].but(bias=rng.standard_normal((7, 7)), alibi=rng.random(2)),
        "admm": calls["rpc"].but(rule="admm", lam=0.3, iterations=3),
        "matrix": calls["scaled"].but(s=rng.standard_normal((7, 7))),
        "gaussian": calls["rfa"].but(weight="gaussian", times=random_times(rng, (2, 7))),
        "forecast": calls["rfa"].but(query_times=np.arange(7) + 0.5, rotate_values=False),
        "rope": Call("rope", {"x": data["u"]}),
        "penalty": Call(
            "agf_orthogonality", {"u": data["u"], "k": data["k"]}, {"key_mask": common["key_mask"]}
        ),
    }


DIFFERENTIABLE = differentiable_calls()


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward_matches_finite_differences(backend, name):
    call = DIFFERENTIABLE[name]
    if not backend.supports(call, "float64"):
        backend = type(backend)(backend.library, "auto")
    result = backend.run(call, "float64")
    cotangent = call.cotangent_for(result["out"].shape)
    rng, step = np.random.default_rng(2), 1e-6
    for argument, x in call.inputs.items():
        direction = rng.standard_normal(x.shape)
        above, below = (
            backend.forward(call.but(**{argument: x + h * direction}), "float64")
            for h in (step, -step)
        )
        measured = np.sum((above - below) * cotangent) / (2 * step)
        claimed = np.sum(result[f"grad_{argument}"] * direction)
        assert_close(claimed, measured, 1e-6, floor=0.01, name=argument)


@pytest.mark.parametrize("mechanism", ["linear", "agf"])
def test_the_whole_form_in_several_strips(portable, mechanism, monkeypatch):
    monkeypatch.setattr("arrayattn._engines.factorised._CPU_STRIP", 1)
    key_mask = np.arange(300) >= np.array([[0], [140]])  # one strip is all padding
    sizes = {"heads": 4, "kv_heads": 2, "queries": 270, "length": 300}
    portable.check(random_call(mechanism, key_mask=key_mask, **sizes))
