"""Layers that are made from score rules."""

import pickle

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn.layers import PerToken, read_plugins
from arrayattn.layers.torch import RuleAttention, convert
from examples.gallery import forgetting_attention
from tests.compare import assert_close
from tests.layers.frameworks import TIMES, MLXFramework, TorchFramework, X

SEGMENTS = np.array([[7, 7, 3, 7, 7, 7], [0, 0, 0, 0, 0, 1]])
REAL = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1]], bool)


@aa.score_rule(cap="head", table="lag", before="query", upto="key", heat="query", trust="key")
def everything(xp, pair, cap, table, before, upto, heat, trust):
    return cap * xp.tanh(heat * pair.score / cap) + table + before - upto, trust


@aa.score_rule(rate="head")
def fading(xp, pair, rate):
    return pair.score - rate * xp.abs(pair.lag)


GATES = PerToken(lambda xp, z: -xp.logaddexp(xp.zeros_like(z), -z), start=3.0, cumulative=True)
OPERANDS = {"cap": 30.0, "table": np.zeros(5), "before": GATES, "upto": GATES}
OPERANDS |= {"heat": PerToken(lambda xp, z: xp.exp(z)), "trust": PerToken(start=1.0)}


def declare(base, rule=everything, operands=OPERANDS, **more):
    return type("Mine", (base,), {"rule": rule, "operands": operands, **more})


def build(framework, declaration=(), **options):
    framework.layers["mine"] = declare(framework.module.RuleAttention, *declaration)
    return framework.build("mine", **options)


def dense(weights, x, context=None):
    """`everything`, causal unless it has a context, as plain torch."""
    source = x if context is None else context

    def heads(letter, tokens):
        flat = tokens @ weights[f"{letter}_proj.weight"].T + weights[f"{letter}_proj.bias"]
        return flat.unflatten(2, (2, 4)).transpose(1, 2)

    def per_token(name, tokens):
        return (tokens @ weights[f"{name}_weight"].T + weights[f"{name}_bias"]).mT

    lag = torch.arange(source.shape[1])[-x.shape[1] :, None] - torch.arange(source.shape[1])
    cap = weights["raw_cap"][:, None, None]
    scores = heads("q", x) @ heads("k", source).mT / 2 * per_token("heat", x).exp()[..., None]
    logits = cap * torch.tanh(scores / cap) + weights["raw_table"][:, lag.clip(-2, 2) + 2]
    if context is None:
        sums = torch.nn.functional.logsigmoid(per_token("before", x)).cumsum(-1)
        logits = (logits + sums[..., None] - sums[..., None, :]).masked_fill(lag < 0, -torch.inf)
    mixed = (logits.softmax(-1) * per_token("trust", source)[..., None, :]) @ heads("v", source)
    return (
        mixed.transpose(1, 2).flatten(2) @ weights["out_proj.weight"].T + weights["out_proj.bias"]
    )


def weights_of(framework, layer):
    arrays = framework.trainable(layer).items()
    return {
        k: torch.tensor(framework.library.numpy(x)).double().requires_grad_() for k, x in arrays
    }


def test_a_rule_layer_matches_its_dense_formula_with_every_gradient(framework):
    layer = build(framework, causal=True)
    weights = weights_of(framework, layer)
    expected = dense(weights, torch.tensor(X).double())
    assert_close(framework.apply(layer), expected.detach(), 1e-5)
    expected.square().sum().backward()
    for key, gradient in framework.gradients(layer).items():
        assert_close(gradient, weights[key].grad, 1e-4, floor=0.01, name=key)


def test_packed_documents_have_the_gradients_of_separate_calls(framework):
    layer, x = build(framework, causal=True), X[:1]
    parts = [framework.gradients(layer, x[:, part]) for part in np.split(np.arange(6), [2, 3])]
    for key, gradient in framework.gradients(layer, x, segments=SEGMENTS[:1]).items():
        assert_close(gradient, sum(part[key] for part in parts), 1e-4, floor=0.01, name=key)


def test_key_operands_come_from_the_context(framework):
    nothing = PerToken(lambda xp, z: 0 * z)
    layer = build(framework, (everything, OPERANDS | {"before": nothing, "upto": nothing}))
    x, context = X[:, :3], X[::-1].copy()
    expected = dense(
        weights_of(framework, layer), *(torch.tensor(y).double() for y in (x, context))
    )
    assert_close(framework.apply(layer, x, context=context), expected.detach(), 1e-5)
    with pytest.raises(ValueError, match="no context"):
        framework.apply(build(framework), x, context=context)


def test_running_sums_skip_padding_and_stay_within_a_document(framework):
    layer = build(framework, causal=True)
    out = framework.apply(layer, np.where(REAL[..., None], X, np.nan), key_mask=REAL)
    assert_close(out[:1, 2:], framework.apply(layer, X[:1, 2:]), 1e-5)
    # Sums that went on from this first document would leave the others no digits.
    x = np.concatenate([1e6 * X[:, :2], X[:, 2:]], axis=1)
    layer = build(framework, (everything, OPERANDS | {"heat": PerToken()}), causal=True)
    out = framework.apply(layer, x, segments=SEGMENTS)
    assert_close(out[:1, 3:], framework.apply(layer, X[:1, 3:]), 1e-5)
    assert_close(out[1:, 5:], framework.apply(layer, X[1:, 5:]), 1e-5)


@pytest.mark.parametrize("window", [None, (2, 0)])
def test_decoding_carries_the_running_sums_through_select_and_truncate(framework, window):
    layer, state = build(framework, causal=True, window=window, kv_heads=1), aa.DecodeState()
    expected = framework.apply(layer, key_mask=REAL)

    def step(rows, part):
        found = framework.apply(layer, X[rows, part], key_mask=REAL[rows, part], state=state)
        assert_close(found, expected[rows, part], 1e-5)

    step([0, 1], slice(0, 4))
    state.select([1, 1, 0])
    step([1, 1, 0], slice(4, 5))
    if window is None:
        state.truncate(3)
    step([1, 1, 0], slice(state.length, 6))


@aa.score_rule(before="query", upto="key")
def adds_first(xp, pair, before, upto):
    return pair.score + before - upto


def test_cumulative_operands_are_a_span_and_as_accurate(framework):
    def large(xp, z):
        return xp.where(xp.abs(z) > 10, -1e7, -xp.abs(z))

    x = np.concatenate([np.full((2, 1, 10), 1e3), X], axis=1)
    both = dict.fromkeys(["before", "upto"], PerToken(large, cumulative=True))
    layer = build(framework, (adds_first, both), causal=True, window=(2, 0))
    span = build(framework, (forgetting_attention, {"log_gates": PerToken(large)}), causal=True)
    assert {"log_gates_weight", "log_gates_bias"} < framework.trainable(span).keys()
    function, args, options = layer.bind(framework.library.array(x, "float32"))
    assert framework.library.numpy(args[3]).min() == -1e7
    late = [y[:, :, 1:] for y in args]
    found, expected = function(*args, **options), forgetting_attention(*late, **options)
    assert_close(*(framework.library.numpy(y)[:, :, -4:] for y in (found, expected)), 1e-6)


def test_a_running_sum_may_stand_alone(framework):
    rule = aa.score_rule(upto="key")(lambda xp, pair, upto: pair.score * upto)
    layer = build(framework, (rule, {"upto": GATES}))
    function, args, options = layer.bind(framework.library.array(X, "float32"))
    *data, gates = map(framework.library.numpy, args)
    expected = rule(*data, np.cumsum(gates, axis=2))
    assert_close(framework.library.numpy(function(*args, **options)), expected, 1e-5)


def test_operands_start_as_declared_and_fixed_ones_are_not_learned(framework):
    operands = OPERANDS | {"table": lambda heads, width: np.outer(range(heads), [width] * 3)}
    mine = declare(framework.module.RuleAttention, operands=operands, fixed=("cap",))
    layer = mine(10, 2, head_width=4, cap=5)
    _, args, _ = layer.bind(framework.library.array(X, "float32"))
    cap, table, gates, heat, trust = map(framework.library.numpy, args[3:])
    assert (cap.tolist(), table.tolist()) == ([5, 5], [[0] * 3, [4] * 3])
    assert_close(gates, np.full((2, 2, 6), -np.log1p(np.exp(-3))), 1e-6)
    assert_close([heat, trust], np.ones((2, 2, 2, 6)), 0)
    assert "raw_table" in framework.trainable(layer)
    assert "raw_cap" not in framework.trainable(layer)
    assert not mine.takes_times


def test_a_layer_knows_positions_only_with_omega_or_by_declaration(framework):
    base, turned = framework.module.RuleAttention, {"rate": 0.0, "omega": [1.0, 0.1]}
    assert not declare(base).knows_positions
    assert not declare(base, fading, {"rate": 0.0})(8, 2).knows_positions
    assert declare(declare(base), fading, turned).knows_positions
    assert declare(declare(base, knows_positions=True)).knows_positions
    assert not declare(base, fading, turned, knows_positions=False)(8, 2).knows_positions


def test_a_rule_with_omega_is_the_rope_layer_and_takes_times(framework):
    operands = {"rate": 0.0, "omega": lambda _, width: -(1e4 ** -(np.arange(0, width, 2) / width))}
    mine = declare(framework.module.RuleAttention, fading, operands, fixed=("rate", "omega"))
    framework.layers["mine"] = mine
    expected = framework.apply(framework.build("rope", pairing="adjacent"), times=TIMES)
    times = TIMES.astype(np.int64) + 1_700_000_000_000_000
    assert_close(framework.apply(framework.build("mine"), times=times), expected, 1e-5)


def test_a_learned_clock_gets_its_gradient_through_a_rule():
    layer = build(TorchFramework("torch"), (fading, {"rate": 0.5, "omega": [1.0, 0.1]})).double()
    x, times = torch.tensor(X).double(), torch.tensor(TIMES + np.arange(6) / 7, requires_grad=True)
    assert torch.autograd.gradcheck(lambda times: layer(x, times=times), times, fast_mode=True)


def test_weights_carry_from_torch_to_mlx(tmp_path):
    source, target, path = TorchFramework("torch"), MLXFramework("mlx"), tmp_path / "w.safetensors"
    trained, fresh = build(source), declare(target.module.RuleAttention)(10, 2, head_width=4)
    source.save(trained, path)
    target.load(fresh, path)
    assert_close(target.apply(fresh), source.apply(trained), 1e-5)


def test_a_rule_layer_compiles_and_runs_in_sixteen_bits():
    layer, x = build(TorchFramework("torch"), causal=True), torch.tensor(X).float()
    segments = torch.tensor(SEGMENTS)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    expected = layer(x, segments=segments).detach()
    assert_close(compiled(x, segments=segments).detach(), expected, 1e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        twice = compiled(x.repeat(1, 2, 1), segments=segments.repeat(1, 2))
    assert_close(twice[1, 6:].detach(), expected[1], 1e-5)
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(layer(x, segments=segments).float(), expected, 3e-2)
        assert_close(layer.bfloat16()(x.bfloat16(), segments=segments).float(), expected, 3e-2)


PLUGIN = """
import arrayattn as aa
from arrayattn.layers import PerToken
from arrayattn.layers.torch import RuleAttention

@aa.score_rule(cap="head", prior="key")
def capped(xp, pair, cap, prior):
    return cap * xp.tanh(pair.score / cap) + prior

class Mine(RuleAttention):
    rule = capped
    operands = {"cap": 1.0, "prior": PerToken()}
"""


def test_a_plugins_rule_converts_a_model(tmp_path):
    (tmp_path / "my_rules.py").write_text(PLUGIN)
    model, x = torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0), torch.randn(5, 3, 8)
    expected = model(x)
    convert(model, "mine:cap=1e4", layers=read_plugins(tmp_path / "my_rules.py"))
    found = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(found(x), expected)
    found(x).sin().sum().backward()
    assert found.self_attn.mechanism.prior_weight.grad.abs().max() > 1e-4


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ({"rule": np.tanh}, "@score_rule"),
        ({"operands": {}}, "starting value for the head operand 'cap'"),
        ({"operands": OPERANDS | {"heat": 1.0}}, "PerToken for the query operand 'heat'"),
        ({"operands": OPERANDS | {"cup": 1.0}}, "'cup', which everything does not take"),
        ({"operands": OPERANDS | {"table": np.zeros(4)}}, r"table .* \(2R \+ 1,\)"),
        ({"operands": OPERANDS | {"cap": [1.0] * 3}}, r"cap starts with shape \(3,\)"),
        ({"operands": OPERANDS | {"cap": np.nan}}, "cap must start finite"),
        ({"fixed": ("heat",)}, "fixed"),
        ({"fixed": "cap"}, "fixed"),
        ({"rule": None}, "has no rule"),
    ],
)
def test_a_wrong_declaration_is_named(declaration, words):
    with pytest.raises((TypeError, ValueError), match=words):
        declare(RuleAttention, **declaration)(8, 2)
