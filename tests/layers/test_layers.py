"""The torch and MLX layers, each alone and with the other's weights."""

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests.calls import Call
from tests.compare import NEAR_ZERO, assert_close
from tests.layers.frameworks import (
    NAMES,
    RECURRENT,
    TIMES,
    MLXFramework,
    TorchFramework,
    X,
    every_layer,
)

VARIANTS = [(name, {}) for name in NAMES] + [
    ("softmax", {"symmetric": True, "window": (2, 0), "bias": False}),
    ("rope", {"kv_heads": 1, "pairing": "adjacent", "base": 100.0}),
    ("rpc", {"iterations": 2, "rule": "admm", "lam": 0.3}),
    ("scaled", {"length": 6, "symmetric": True}),
    ("agf", {"kv_heads": 1, "order": 2, "basis": (1.5, -1.5), "learn_theta0": True}),
    ("rfa", {"kv_heads": 1, "weight": "gaussian", "rotate_values": False}),
    ("sc-rfa", {"learn_omega": True, "learn_mu": True, "damping": 5.0}),
    ("sc-rfa", {"rotate": False, "decay": False}),
]
every_variant = pytest.mark.parametrize(
    ("name", "options"), VARIANTS, ids=["+".join([name, *options]) for name, options in VARIANTS]
)


def test_the_layers_are_listed(framework):
    assert sorted(framework.layers) == sorted(NAMES + RECURRENT)


@every_layer
def test_a_fresh_layer_keeps_the_shape(framework, name):
    out = framework.apply(framework.layers[name](16, 2), np.resize(X, (3, 5, 16)))
    assert (out.shape, out.dtype) == ((3, 5, 16), np.float32)
    assert np.isfinite(out).all()


@every_layer
def test_padding_may_hold_nan(framework, name):
    layer = framework.build(name)
    padded = np.pad(X, [(0, 0), (2, 1), (0, 0)], constant_values=np.nan)
    key_mask = ~np.isnan(padded[..., 0])
    out, penalty = framework.apply(layer, padded, key_mask=key_mask, return_penalty=True)
    expected_out, expected_penalty = framework.apply(layer, return_penalty=True)
    assert np.isfinite(out).all()
    assert_close(out[:, 2:-1], expected_out, 1e-4)
    assert_close(penalty, expected_penalty, 1e-5)
    for key, gradient in framework.gradients(layer, padded, key_mask=key_mask).items():
        assert np.isfinite(gradient).all(), key


@every_layer
def test_times_are_used_or_refused(framework, name):
    layer = framework.build(name)
    assert layer.takes_times == (name in ("rope", "rfa", "sc-rfa"))
    if not layer.takes_times:
        with pytest.raises((TypeError, ValueError), match="times"):
            framework.apply(layer, times=TIMES)
        return
    plain, timed = framework.apply(layer), framework.apply(layer, times=TIMES)
    assert not np.allclose(plain, timed, atol=1e-3)
    assert_close(framework.apply(layer, times=np.arange(6)), plain, 1e-5)
    by_minutes = framework.build(name, time_scale=60.0)
    assert_close(framework.apply(by_minutes, times=1.7e9 + 60 * TIMES), timed, 1e-5)
    unix_times = framework.library.array(1.7e9 + 60 * TIMES, "int32")
    assert_close(framework.apply(by_minutes, times=unix_times), timed, 1e-5)


@every_layer
def test_the_penalty_is_agfs_orthogonality_or_zero(framework, name):
    layer = framework.build(name)
    out, penalty = framework.apply(layer, return_penalty=True)
    assert_close(out, framework.apply(layer), 0)
    expected = np.zeros(2)
    if name == "agf":
        _, (u, _, k, _, _), _ = layer.bind(framework.library.array(X, "float32"))
        factors = {"u": framework.library.numpy(u), "k": framework.library.numpy(k)}
        expected = Call("agf_orthogonality", factors).reference()["out"]
    assert_close(penalty, expected, 2e-5)


@every_variant
def test_decoding_gives_the_causal_output(framework, name, options):
    layer, state = framework.build(name, causal=True, **options), aa.DecodeState()
    extras = {"key_mask": np.array([[0, 0, 0, 1, 1, 1], [1] * 6], bool)}
    if layer.takes_times and not options:
        extras["times"] = TIMES + 1.7e9
    parts = [
        framework.apply(
            layer, X[:, part], state=state, **{n: x[:, part] for n, x in extras.items()}
        )
        for part in (slice(0, 2), slice(2, 3), slice(3, 6))
    ]
    assert_close(np.concatenate(parts, axis=1), framework.apply(layer, **extras), 1e-4)


def test_only_a_causal_layer_decodes(framework):
    with pytest.raises(ValueError, match="causal"):
        framework.apply(framework.build("softmax"), state=aa.DecodeState())


@every_variant
def test_weights_carry_between_torch_and_mlx(name, options, tmp_path):
    path = tmp_path / "weights.safetensors"
    frameworks = TorchFramework("torch"), MLXFramework("mlx")
    for source, target in (frameworks, frameworks[::-1]):
        trained = source.build(name, **options)
        fresh = target.layers[name](10, 2, head_width=4, **options)
        source.save(trained, path)
        target.load(fresh, path)
        assert_close(target.apply(fresh), source.apply(trained), 1e-4)
    expected, found = source.gradients(trained), target.gradients(fresh)
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        # A softmax may cancel the keys' bias, whose gradient sums the same terms as their weight's.
        floor = NEAR_ZERO * np.linalg.norm(expected["k_proj.weight"]) * (key == "k_proj.bias")
        assert_close(found[key], gradient, 1e-4, floor=floor, name=key)


@pytest.mark.parametrize(("name", "options"), VARIANTS[len(NAMES) :], ids=str)
def test_no_option_is_ignored(name, options):
    framework = TorchFramework("torch")
    out = framework.apply(framework.build(name, **options))
    for dropped in options.keys() - {"damping"}:  # which only sets where a learned μ starts
        rest = {key: value for key, value in options.items() if key != dropped}
        assert not np.allclose(framework.apply(framework.build(name, **rest)), out), dropped


@pytest.mark.parametrize("name", ["rfa", "sc-rfa"])
@pytest.mark.parametrize("damping", [0.05, 5.0])
def test_rfa_layers_start_at_the_papers_values(framework, name, damping):
    layer = framework.layers[name](64, 8, damping=damping)
    expected = aa.rfa_dynamics(8, 8, coupled=name == "sc-rfa", damping=damping)
    for found, value in zip(layer.dynamics(), expected, strict=True):
        assert_close(framework.library.numpy(found), value, 1e-5)
    assert len(layer.dynamics_parameters()) == 5


def test_agf_starts_as_the_constant_filter_and_scaled_at_zero(framework):
    theta = framework.library.numpy(framework.layers["agf"](8, 2, order=3).theta())
    assert_close(theta, np.broadcast_to([1, 0, 0, 0], theta.shape), 0)
    for length in (None, 6):
        layer = framework.layers["scaled"](10, 2, length=length)
        _, args, _ = layer.bind(framework.library.array(X, "float32"))
        assert not framework.library.numpy(args[3]).any()


@pytest.mark.parametrize("name", ["rope", "rfa"])
def test_a_layer_cast_to_sixteen_bits_keeps_its_phase(framework, name):
    layer = framework.layers[name](32, 4, head_width=32, causal=True, bias=False)
    x = np.random.default_rng(0).standard_normal((1, 600, 32))
    expected = framework.apply(layer, x)
    if isinstance(layer, torch.nn.Module):
        layer.bfloat16()
    else:
        layer.set_dtype(framework.library.xp.bfloat16)
    narrow = framework.library.array(x, "bfloat16")
    out = layer(narrow)
    assert out.dtype == narrow.dtype
    assert_close(framework.library.numpy(out)[:, -50:], expected[:, -50:], 1e-2)


@pytest.mark.parametrize(
    ("name", "word", "options"),
    [
        ("softmax", "head_width", {"width": 9}),
        ("softmax", "heads", {"heads": 0}),
        ("softmax", "kv_heads", {"kv_heads": 3}),
        ("softmax", "impl", {"impl": "fast"}),
        ("softmax", "window", {"window": (-1, 0)}),
        ("linear", "LinearAttention has no option window", {"window": (1, 0)}),
        ("rope", "even", {"head_width": 3}),
        ("rope", "time_scale", {"time_scale": 0.0}),
        ("rope", "time_scale", {"time_scale": 1e-320}),
        ("rpc", "iterations", {"iterations": 0}),
        ("rpc", "at most 10000", {"iterations": 10_001}),
        ("rpc", "rule", {"rule": "newest"}),
        ("agf", "order", {"order": -1}),
        ("agf", "basis", {"basis": "hermite"}),
        ("rfa", "width", {"head_width": 6}),
        ("rfa", "weight", {"weight": "cauchy"}),
        ("sc-rfa", "damping", {"damping": -1.0}),
        ("sc-rfa", "damping", {"damping": 5.0, "decay": False}),
    ],
)
def test_a_wrong_configuration_is_refused_when_built(framework, name, word, options):
    with pytest.raises((TypeError, ValueError), match=word):
        framework.layers[name](**{"width": 8, "heads": 2} | options)


@pytest.mark.parametrize(
    ("word", "x", "key_mask"),
    [
        (r"\bx\b", X[..., :9], None),
        ("key_mask", X, np.ones((2, 5), bool)),
        ("key_mask", X, np.ones((2, 6), np.float32)),
    ],
)
def test_a_wrong_input_is_named(framework, word, x, key_mask):
    with pytest.raises((TypeError, ValueError), match=word):
        framework.apply(framework.build("softmax"), x, key_mask=key_mask)
