"""Layers from state rules: against other implementations, and packed, padded and decoded."""

import pickle

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn.layers import PerFeature, PerToken
from arrayattn.layers.torch import LAYERS, RuleAttention, StateAttention, convert
from examples.state_gallery import delta_product, gated_deltanet
from tests.compare import assert_close
from tests.layers.frameworks import RECURRENT, MLXFramework, TorchFramework, X

VARIANTS = [(name, {}) for name in RECURRENT] + [
    ("gated-delta", {"kv_heads": 1, "convolution": 2, "qk_norm": False}),
    ("gla", {"key_width": 2, "convolution": 1, "output_norm": False}),
    ("mamba2", {"key_heads": 1, "key_width": 6}),
]
every_variant = pytest.mark.parametrize(
    ("name", "options"), VARIANTS, ids=["+".join([name, *options]) for name, options in VARIANTS]
)
GAPS = np.array([[0, 0, 1, 1, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 1, 1, 0]], bool)


def with_gaps(x, fill=np.nan):
    spread = np.full((*GAPS.shape, *x.shape[2:]), fill)
    spread[GAPS] = x.reshape(-1, *x.shape[2:])
    return spread


def assert_same_as_stock(layer, stock, weights):
    """`weights` are the stock layer's, under our names. Ours has no others but zero biases."""
    layer.load_state_dict({key: 0 * x for key, x in layer.state_dict().items()} | weights)
    x = torch.randn(2, 9, 10, requires_grad=True)
    found, expected = layer(x), stock(x)
    assert_close(found.detach(), expected.detach(), 2e-5)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x)[0] for out in (found, expected)), 1e-4)


def stock_layer(family, config, layer, **options):
    pytest.importorskip("transformers", minversion="5.27")
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    stock = getattr(module, layer)(getattr(module, config)(hidden_size=10, **options), 0)
    torch.manual_seed(0)
    for parameter in stock.parameters():
        parameter.data.uniform_(-0.7, 0.7)
    return stock, stock.state_dict()


def test_gated_delta_is_qwens_layer():
    sizes = {"linear_key_head_dim": 6, "linear_num_key_heads": 2, "rms_norm_eps": 1e-5}
    sizes |= {"linear_value_head_dim": 3, "linear_num_value_heads": 4}
    stock, theirs = stock_layer("qwen3_5", "Qwen3_5TextConfig", "Qwen3_5GatedDeltaNet", **sizes)
    q, k, v = theirs["in_proj_qkv.weight"].split(12)
    weights = {"q_proj.weight": q, "k_proj.weight": k, "v_proj.weight": v}
    weights["convolution_weight"] = theirs["conv1d.weight"][:, 0]
    names = {
        "dt_weight": "in_proj_a.weight",
        "dt_bias": "dt_bias",
        "raw_log_rate": "A_log",
        "beta_weight": "in_proj_b.weight",
        "output_gate_linear.weight": "in_proj_z.weight",
        "norm_weight": "norm.weight",
        "out_proj.weight": "out_proj.weight",
    }
    layer = LAYERS["gated-delta"](10, 4, head_width=3, key_width=6, key_heads=2, causal=True)
    assert_same_as_stock(layer, stock, weights | {x: theirs[name] for x, name in names.items()})


def test_kda_is_kimis_layer():
    sizes = {"linear_head_dim": 4, "linear_num_heads": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    stock, theirs = stock_layer(
        "kimi_linear", "KimiLinearConfig", "KimiLinearDeltaAttention", **sizes
    )
    names = {f"{x}_proj": f"{x}_proj" for x in "qkv"} | {"out_proj": "o_proj"}
    names |= {"dt_down": "forget_gate.f_a_proj", "dt_linear": "forget_gate.f_b_proj"}
    names |= {"output_gate_down": "g_a_proj", "output_gate_linear": "g_b_proj"}
    weights = {f"{x}.weight": theirs[f"{name}.weight"] for x, name in names.items()} | {
        "convolution_weight": theirs["conv1d.weight"][:, 0],
        "dt_bias": theirs["forget_gate.dt_bias"].reshape(2, 4),
        "raw_log_rate": theirs["forget_gate.A_log"].ravel(),
        "beta_weight": theirs["b_proj.weight"],
        "norm_weight": theirs["o_norm.weight"],
    }
    assert_same_as_stock(LAYERS["kda"](10, 2, head_width=4, causal=True), stock, weights)


def test_mamba2_is_the_stock_mixer():
    sizes = {"num_heads": 4, "head_dim": 5, "state_size": 6, "n_groups": 1, "chunk_size": 4}
    stock, theirs = stock_layer("mamba2", "Mamba2Config", "Mamba2Mixer", **sizes)
    z, v, k, q, dt = theirs["in_proj.weight"].split([20, 20, 6, 6, 4])
    weights = {
        "q_proj.weight": q,
        "k_proj.weight": k,
        "v_proj.weight": v,
        "output_gate_linear.weight": z,
        "dt_weight": dt,
        "convolution_weight": torch.cat(theirs["conv1d.weight"][:, 0].split([20, 6, 6])[::-1]),
        "convolution_bias": torch.cat(theirs["conv1d.bias"].split([20, 6, 6])[::-1]),
        "dt_bias": theirs["dt_bias"],
        "raw_log_rate": theirs["A_log"],
        "raw_skip": theirs["D"],
        "norm_weight": theirs["norm.weight"].reshape(4, 5),
        "out_proj.weight": theirs["out_proj.weight"],
    }
    layer = LAYERS["mamba2"](10, 4, head_width=5, key_width=6, key_heads=1, causal=True)
    assert_same_as_stock(layer, stock, weights)


def test_gla_is_a_loop_over_tokens():
    layer = TorchFramework("torch").build("gla", causal=True, key_width=3).double()
    x, state, outs = torch.tensor(X[0], dtype=torch.float64), 0, []
    with torch.no_grad():
        for token in x:
            q, k, v = (getattr(layer, f"{letter}_proj")(token).view(2, -1) for letter in "qkv")
            z = layer.log_decay_linear(layer.log_decay_down(token)).view(2, 3)
            decay = (z + layer.log_decay_bias).sigmoid() ** (1 / 16)
            state = decay[..., None] * state + k[..., None] * v[:, None]
            read = torch.einsum("hd,hdv->hv", q / 3**0.5, state)
            read = torch.nn.functional.rms_norm(read, (4,), layer.norm_weight, 1e-5)
            gate = layer.output_gate_linear(token) + layer.output_gate_bias.ravel()
            outs.append(layer.out_proj(read.ravel() * torch.nn.functional.silu(gate)))
        assert_close(layer(x[None])[0], torch.stack(outs), 1e-12)


@pytest.mark.parametrize("name", ["gated-delta", "kda", "mamba2"])
def test_the_gates_start_in_the_papers_ranges_and_follow_the_seed(framework, name):
    def starts(seed):
        framework.seed(seed)
        layer = framework.layers[name](4, 200, head_width=2, causal=True)
        arrays = layer.raw_log_rate, layer.dt_bias, layer.convolution_weight
        return [framework.library.numpy(x) for x in arrays]

    log_rates, biases, taps = starts(0)
    log_steps = np.log10(np.logaddexp(0, biases))
    for values, low, high in [(np.exp(log_rates), 1, 16), (log_steps, -3, -1), (taps, -0.5, 0.5)]:
        quantiles = (np.quantile(values, [0, 0.5, 1]) - low) / (high - low)
        np.testing.assert_allclose(quantiles, [0, 0.5, 1], atol=0.11)
        assert -1e-4 < quantiles[0] < quantiles[2] < 1 + 1e-4
    assert np.array_equal(starts(0)[2], taps)
    assert not np.array_equal(starts(1)[2], taps)


@every_variant
def test_padding_anywhere_is_passed_over_and_may_hold_nan(framework, name, options):
    layer = framework.build(name, causal=True, **options)
    out = framework.apply(layer, with_gaps(X), key_mask=GAPS)
    assert np.isfinite(out).all()
    assert_close(out[GAPS].reshape(X.shape), framework.apply(layer), 1e-5)
    padded = framework.gradients(layer, with_gaps(X), key_mask=GAPS)
    for key, gradient in padded.items():
        assert 0 < np.linalg.norm(gradient) < np.inf, key


@every_variant
def test_packed_documents_equal_separate_calls(framework, name, options):
    layer = framework.build(name, causal=True, **options)
    segments = np.array([[7, 7, 3, 7, 7, 7], [0, 0, 0, 0, 0, 1]])
    gapped = np.array([[7, 7, 7, 7, 3, 3, 7, 7, 7], [0, 0, 0, 0, 0, 0, 0, 1, 1]])
    packed = framework.apply(layer, segments=segments)
    for row, edges in enumerate([(2, 3), (5,)]):
        alone = [framework.apply(layer, x[None])[0] for x in np.split(X[row], edges)]
        assert_close(packed[row], np.concatenate(alone), 1e-5)
    padded = framework.apply(layer, with_gaps(X), key_mask=GAPS, segments=gapped)
    assert_close(padded[GAPS].reshape(X.shape), packed, 1e-5)
    spoiled = np.where(segments[..., None] == 3, np.nan, X)
    assert_close(framework.apply(layer, spoiled, segments=segments)[:, 3:], packed[:, 3:], 1e-5)


@every_variant
def test_decoding_gives_the_whole_output_from_a_state_of_one_size(framework, name, options):
    layer, state = framework.build(name, causal=True, **options), aa.DecodeState()
    x, parts, sizes = with_gaps(X), [], set()
    for part in np.split(np.arange(9), [1, 4, 5, 6, 6]):
        mask = None if GAPS[:, part].all() else GAPS[:, part]
        parts.append(framework.apply(layer, x[:, part], key_mask=mask, state=state))
        sizes.add(state.nbytes)
    assert_close(np.concatenate(parts, axis=1)[GAPS].reshape(X.shape), framework.apply(layer), 1e-5)
    assert len(sizes) == 1


def test_the_convolution_follows_a_states_copies_and_beams_and_failures(framework):
    layer, state = framework.build("gated-delta", causal=True), aa.DecodeState()
    framework.apply(layer, X[:, :4], state=state)
    framework.apply(layer, -X[:, 4:], state=state.copy())
    with pytest.raises(ValueError, match="decode takes no segments"):
        framework.apply(layer, -X[:, 4:], state=state, segments=np.zeros(2, np.int32))
    with pytest.raises(ValueError, match="another batch shape"):
        framework.apply(layer, X[:1, 4:], state=state)
    state.select(beams := [1, 1, 0])
    found = framework.apply(layer, X[beams, 4:], state=state)
    assert_close(found, framework.apply(layer)[beams, 4:], 1e-5)


@every_variant
def test_weights_and_gradients_carry_between_torch_and_mlx(name, options, tmp_path):
    source, target = TorchFramework("torch"), MLXFramework("mlx")
    trained = source.build(name, causal=True, **options)
    fresh = target.layers[name](10, 2, head_width=4, causal=True, **options)
    source.save(trained, tmp_path / "weights.safetensors")
    target.load(fresh, tmp_path / "weights.safetensors")
    inputs = {"x": with_gaps(X), "key_mask": GAPS, "segments": np.arange(9) // 6}
    assert_close(target.apply(fresh, **inputs), source.apply(trained, **inputs), 1e-4)
    expected, found = source.gradients(trained, **inputs), target.gradients(fresh, **inputs)
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert_close(found[key], gradient, 1e-4, name=key)


@pytest.mark.parametrize(("name", "options"), VARIANTS[len(RECURRENT) :], ids=str)
def test_no_option_is_ignored(name, options):
    framework = TorchFramework("torch")
    out = framework.apply(framework.build(name, causal=True, **options))
    for dropped in options:
        rest = {key: value for key, value in options.items() if key != dropped}
        assert not np.allclose(framework.apply(framework.build(name, causal=True, **rest)), out)


def unit(xp, z):
    return z / xp.sqrt(xp.sum(z * z, axis=-1, keepdims=True))


def test_a_rules_operands_come_from_their_declared_sources(framework):
    rate = PerToken(lambda xp, z: xp.tanh(z), start=lambda heads, _: np.arange(heads))

    class Product(framework.module.StateAttention):
        rule = delta_product
        operands = {  # noqa: RUF012
            "k2": PerFeature(unit, rank=3),
            "v2": PerFeature(start=lambda heads, width: np.arange(width)),
            "beta": rate,
            "beta2": rate,
        }

    layer, numpy = Product(10, 2, key_width=3, causal=True), framework.library.numpy
    weights = {key: numpy(x) for key, x in framework.trainable(layer).items()}

    def heads(name, x=X):
        flat = x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)
        return flat.reshape(2, 6, 2, -1).transpose(0, 2, 1, 3)

    k2 = unit(np, heads("k2_linear", X @ weights["k2_down.weight"].T))
    beta = np.tanh(np.arange(2.0))[:, None]
    projected = [heads(f"{letter}_proj") for letter in "qkv"]
    mixed = delta_product(*projected, k2, heads("v2_linear") + np.arange(5), beta, beta)
    joined = mixed.transpose(0, 2, 1, 3).reshape(X.shape)
    expected = joined @ weights["out_proj.weight"].T + weights["out_proj.bias"]
    assert_close(framework.apply(layer), expected, 1e-5)
    assert "beta2_weight" not in weights


@pytest.mark.parametrize(
    ("base", "declared", "words"),
    [
        (RuleAttention, {}, "subclasses StateAttention"),
        (StateAttention, {"rule": aa.softmax_attention}, "under @state_rule"),
        (
            StateAttention,
            {"operands": {"g": PerToken()}},
            "a PerToken for the token operand 'beta'",
        ),
        (StateAttention, {"operands": {"g": PerFeature(), "beta": PerToken()}}, "a PerToken"),
        (
            StateAttention,
            {"operands": {"g": PerToken(cumulative=True), "beta": PerToken()}},
            "cannot be cumulative",
        ),
        (StateAttention, {"output_gate": True}, "output_gate must be a PerFeature"),
        (
            StateAttention,
            {
                "rule": delta_product,
                "operands": dict.fromkeys(["k2", "v2"], PerFeature())
                | dict.fromkeys(["beta", "beta2"], PerToken()),
            },
            "'v2' shares its source",
        ),
    ],
)
def test_a_wrong_declaration_is_refused(base, declared, words):
    usual = {"rule": gated_deltanet, "operands": {"g": PerToken(), "beta": PerToken()}}
    with pytest.raises(TypeError, match=words):
        type("Mine", (base,), usual | declared)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"causal": False}, "KDAAttention is a recurrence, which is causal only"),
        ({"dropout": 0.1}, "no weights to drop"),
        ({"convolution": -1}, "convolution must be at least 0"),
        ({"key_heads": 3}, "key_heads is 3"),
        ({"key_heads": 1, "kv_heads": 1}, "without kv_heads"),
    ],
)
def test_a_wrong_option_is_refused(framework, options, words):
    with pytest.raises(ValueError, match=words):
        framework.layers["kda"](8, 2, **{"causal": True} | options)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [({"context": X}, "no context"), ({"mask": np.eye(6, dtype=bool)}, "takes no mask")],
)
def test_what_a_recurrence_cannot_do_is_refused(framework, inputs, words):
    with pytest.raises(ValueError, match=words):
        framework.apply(framework.build("gla", causal=True), **inputs)


@pytest.mark.parametrize("name", RECURRENT)
def test_a_converted_module_is_the_layer_under_a_causal_mask_and_refuses_others(name):
    module = convert(torch.nn.MultiheadAttention(10, 2, batch_first=True), name)
    module = pickle.loads(pickle.dumps(module))
    layer, x = LAYERS[name](10, 2, causal=True), torch.randn(2, 9, 10)
    weights = {f"out_proj.{key}": w for key, w in module.out_proj.state_dict().items()}
    for part in ("weight", "bias"):
        thirds = getattr(module, f"in_proj_{part}").chunk(3)
        weights |= {f"{letter}_proj.{part}": w for letter, w in zip("qkv", thirds, strict=True)}
    layer.load_state_dict(module.mechanism.state_dict() | weights)
    later = torch.ones(9, 9, dtype=torch.bool).triu(1)
    with torch.no_grad():
        for real in (torch.tensor(GAPS), (torch.arange(9) < 1).expand(2, 9)):
            expected = layer(x, key_mask=real)[real]
            merged = (later | ~real[:, None]).repeat_interleave(2, dim=0)
            for masks in ({"attn_mask": later, "key_padding_mask": ~real}, {"attn_mask": merged}):
                assert_close(module(x, x, x, **masks)[0][real], expected, 1e-5)
    for masks in ({}, {"key_padding_mask": ~torch.tensor(GAPS)}, {"attn_mask": later & False}):
        with pytest.raises(ValueError, match=f"{type(layer).__name__} .* causal only"):
            module(x, x, x, **masks)


def test_a_converted_convolution_starts_as_the_token_itself():
    taps = convert(torch.nn.MultiheadAttention(10, 2), "mamba2").mechanism.convolution_weight
    assert taps.tolist() == [[0, 0, 0, 1]] * 30


def test_a_layer_built_on_meta_gets_its_starting_values():
    torch.manual_seed(0)
    layer = LAYERS["kda"](8, 2, causal=True, device="meta")
    assert layer(torch.empty(1, 3, 8, device="meta")).shape == (1, 3, 8)
    layer.to_empty(device="cpu").reset_parameters()
    assert ((layer.raw_log_rate >= 0) & (layer.raw_log_rate <= np.log(16))).all()
    assert 0.2 < layer.convolution_weight.std() < 0.35
