"""Our mechanisms in Transformers' models: outputs, generation and refusals."""

import copy

import pytest
import torch

from arrayattn.layers._base import Layer
from arrayattn.layers.torch import LAYERS

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")

from tests.ecosystem.tiny_models import (  # noqa: E402
    LEFT_PADDED,
    OWN,
    TOKENS,
    Gated,
    assert_same,
    converted,
    tiny,
)

MECHANISMS = [*LAYERS, "gated"]
PACKED = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0, 1]])


@pytest.mark.parametrize("attention", ["softmax", "softmax/keep"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "qwen2", "bert"])
def test_softmax_changes_no_output(kind, attention):
    stock = tiny(kind)
    ours = huggingface.convert(copy.deepcopy(stock), attention)
    allowed = torch.rand(2, 1, 9, 9, generator=torch.manual_seed(0)).lt(0.5) | torch.eye(9).bool()
    cases = [{}, {"position_ids": PACKED, "use_cache": False}]
    cases += [{"attention_mask": torch.where(allowed, 0.5 * torch.rand(9), -1e9)}]
    for inputs in cases:
        assert_same(ours(TOKENS, **inputs)[0], stock(TOKENS, **inputs)[0])
    for real in (LEFT_PADDED, LEFT_PADDED.flip(-1)):
        assert_same(*(model(TOKENS, attention_mask=real)[0][real] for model in (ours, stock)))


@pytest.mark.parametrize("kind", ["vit", "gpt2"])
def test_softmax_changes_no_weights(kind):
    stock, x = tiny(kind), torch.rand(2, 3, 8, 8) if kind == "vit" else TOKENS
    ours = huggingface.convert(copy.deepcopy(stock), "softmax/keep")
    found, expected = (model(x, output_attentions=True) for model in (ours, stock))
    assert_same(found[0], expected[0])
    assert_same(torch.stack(found.attentions), torch.stack(expected.attentions))


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_cross_attention_is_left_alone(kind):
    stock = tiny(kind, is_decoder=True, add_cross_attention=True)
    ours = huggingface.convert(copy.deepcopy(stock), "softmax")
    inputs = {"encoder_hidden_states": torch.rand(2, 9, 32), "encoder_attention_mask": LEFT_PADDED}
    assert sum(hasattr(module, "mechanism") for module in ours.modules()) == 2
    cache = ours(TOKENS[:, :8], **inputs).cache
    found = ours(TOKENS[:, 8:], cache=cache, **inputs).logits
    assert_same(found, stock(TOKENS, **inputs).logits[:, 8:])


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_converted_layer_is_our_layer_with_the_models_weights(name):
    causal = (LAYERS | {"gated": Gated})[name].causal_only
    model = converted("bert", name, is_decoder=causal)
    theirs, x = model.base_model.encoder.layer[0].attention.self, torch.randn(2, 9, 32)
    layer = (LAYERS | {"gated": Gated})[name](32, 4, causal=causal)
    assert not layer.load_state_dict(theirs.mechanism.state_dict(), strict=False).unexpected_keys
    layer.q_proj = layer.u_proj = theirs.query
    layer.k_proj, layer.v_proj, layer.out_proj = theirs.key, theirs.value, torch.nn.Identity()
    assert_same(theirs(x)[0], layer(x))


def test_a_mechanism_with_positions_replaces_the_models_rope():
    def logits(attention, base):
        rope = {"rope_type": "default", "rope_theta": base}
        model = converted("llama", attention, rope_parameters=rope)
        return model(TOKENS, torch.ones_like(TOKENS), torch.arange(9)[None] ** 2).logits

    assert_same(logits("rope:base=50", 10.0), logits("keep", 50.0))
    assert_same(logits("sc-rfa", 10.0), logits("sc-rfa", 50.0))
    assert not torch.allclose(logits("rpc", 10.0), logits("rpc", 50.0))


@pytest.mark.parametrize("name", ["fading", "tabled", "forgetting"])
def test_a_rule_that_equals_softmax_keeps_the_models_rope(name):
    ours = huggingface.convert(tiny("llama"), name, layers=OWN)
    assert_same(ours(TOKENS).logits, tiny("llama")(TOKENS).logits)


def test_convert_says_what_each_layer_got(capsys):
    huggingface.convert(tiny("llama", num_hidden_layers=4), "keep/alibi/fading", layers=OWN)
    huggingface.convert(tiny("bert"), "alibi")
    huggingface.convert(tiny("llama"), "alibi", describe=False)
    assert capsys.readouterr().err.splitlines() == [
        "Converted LlamaForCausalLM",
        "  layer 0: kept",
        "  layer 1: alibi, with its own positions in place of the model's RoPE",
        "  layers 2-3: fading, with the model's RoPE",
        "Converted BertModel",
        "  layers 0-1: alibi, with its own positions and the model's position embeddings",
    ]


def test_a_symmetric_mechanism_takes_the_shared_keys_as_queries():
    ours, stock = converted("llama", "softmax:symmetric=true"), tiny("llama")
    for layer in stock.model.layers:
        keys = layer.self_attn.k_proj.weight.view(2, 8, 32)
        layer.self_attn.q_proj.weight.data = keys.repeat_interleave(2, dim=0).view(32, 32)
    assert_same(ours(TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.parametrize("name", MECHANISMS)
def test_padding_and_packing_change_nothing(name):
    model = converted("llama", name)
    alone = model(TOKENS[1:, 3:]).logits
    positions = (LEFT_PADDED.cumsum(1) - 1).clamp(min=0)
    assert_same(model(TOKENS, LEFT_PADDED, positions).logits[1:, 3:], alone)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
    assert_same(model(TOKENS, position_ids=positions, use_cache=False).logits[1:, 3:], alone)


def generate(model, tokens=TOKENS, attention_mask=LEFT_PADDED, **settings):
    settings |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
    result = model.generate(tokens, attention_mask=attention_mask.long(), **settings)
    return result.sequences, torch.stack(result.logits)


def assert_same_text(found, expected):
    assert torch.equal(found[0], expected[0])
    assert_same(found[1], expected[1])


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        *(("llama", name) for name in MECHANISMS),
        ("gpt2", "rpc/sc-rfa"),
        ("gpt2", "keep/agf"),
        ("gpt2", "gated-delta/softmax"),
        ("mistral", "rfa/keep"),
        ("mistral", "keep/alibi"),
        ("mistral", "softmax/rfa"),
        ("mistral", "tabled/softmax"),
        ("qwen2", "agf/rope"),
    ],
)
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_is_the_same_with_a_cache(kind, attention, beams):
    model = converted(kind, attention)
    assert_same_text(*(generate(model, num_beams=beams, use_cache=x) for x in (True, False)))


@pytest.mark.parametrize("attention", ["sc-rfa/agf", "rope/rpc", "kda/mamba2"])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_a_cache_goes_on_in_chunks_and_can_be_copied(attention, grad_mode):
    model, cache = converted("llama", attention), transformers.DynamicCache()
    real = LEFT_PADDED & (torch.arange(9) != 6)
    positions = real.cumsum(1)
    with grad_mode():
        for start, stop in [(0, 4), (4, 5), (5, 7), (7, 9)]:
            inputs = TOKENS[:, start:stop], real[:, :stop], positions[:, start:stop]
            if grad_mode is torch.no_grad:
                model(inputs[0] // 2, *inputs[1:], cache=copy.deepcopy(cache))
            found = model(*inputs, cache=cache).logits
    assert_same(found, model(TOKENS, real, positions).logits[:, 7:])


@pytest.fixture
def attended(monkeypatch):
    """The number of tokens that each call of a mechanism got, and whether it had a state."""
    calls, attend = [], Layer.attend

    def counted(self, q, k, *rest, state=None, **options):
        calls.append((k.shape[2], state is not None))
        return attend(self, q, k, *rest, state=state, **options)

    monkeypatch.setattr(Layer, "attend", counted)
    return calls


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generation_attends_to_the_prompt_once(kind, beams, attended):
    generate(converted(kind, "sc-rfa/agf"), num_beams=beams)
    assert attended == [(9, True)] * 2 + [(1, True)] * 6


def test_a_cache_that_nobody_asked_for_fills_no_state(attended):
    with torch.no_grad():
        converted("llama", "sc-rfa/agf")(TOKENS)
    assert attended == [(9, False)] * 2


@pytest.mark.parametrize("attention", ["sc-rfa/rpc", "agf/linear"])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_a_prompt_can_be_cropped_or_go_on_with_gradients(attention, grad_mode):
    model = converted("llama", attention)
    for removed in (0, 2):
        with torch.no_grad():
            cache = model(TOKENS[:, : 5 + removed], use_cache=True).cache
        cache.crop(-removed)
        with grad_mode():
            found = [model(part, cache=cache).logits for part in TOKENS[:, 5:].split(2, dim=1)]
        assert_same(torch.cat(found, dim=1), model(TOKENS).logits[:, 5:])


@pytest.mark.parametrize("attention", ["sc-rfa/rpc", "scaled/gated"])
def test_assisted_generation_takes_wrong_guesses_back(attention):
    model, real = converted("llama", attention), LEFT_PADDED[:1]
    assisted = generate(model, TOKENS[:1], real, assistant_model=tiny("llama", hidden_size=16))
    assert_same_text(assisted, generate(model, TOKENS[:1], real))


def test_only_plain_softmax_generates_from_a_static_cache():
    with pytest.raises(NotImplementedError, match="StaticCache"):
        generate(converted("llama", "softmax:window=(2,0)"), cache_implementation="static")
    model = converted("llama", "softmax")
    static = generate(model, cache_implementation="static")
    assert_same_text(static, generate(model, use_cache=False))


def test_what_a_cache_cannot_do_is_refused():
    model = converted("llama", "agf")
    with pytest.raises(NotImplementedError, match="StaticCache"):
        generate(model, cache_implementation="static")
    with pytest.raises(ValueError, match="cropped"):
        generate(model, TOKENS[:1], LEFT_PADDED[:1], prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="not made by this one"):
        model(TOKENS, cache=tiny("llama")(TOKENS).cache)
    with pytest.raises(ValueError, match="filled by a converted layer"):
        tiny("llama")(TOKENS, cache=model(TOKENS).cache)
    with pytest.raises(ValueError, match="padding"):
        model(TOKENS[:, 6:], LEFT_PADDED, cache=model(TOKENS[:, :6]).cache)


@pytest.mark.parametrize(
    ("kind", "attention", "cause"),
    [
        ("gemma2", "softmax", "not gemma2"),
        ("mistral", "softmax/agf", "sliding_window=4"),
        ("gpt2", "rfa", "scale_attn_by_inverse_layer_idx"),
        ("llama", "softmax/rpc:iterations=0", "iterations"),
        ("bert", "softmax/gated-delta", "gated-delta: GatedDeltaAttention .* causal only"),
        ("llama", "mamba2:key_width=16", "mamba2 cannot take key_width"),
        ("llama", "rfa/rfa/rfa", "3 layers of only 2"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_the_model_whole(kind, attention, cause):
    model = tiny(kind)
    before = model.config.to_dict(), list(model.state_dict())
    with pytest.raises((NotImplementedError, ValueError), match=cause):
        huggingface.convert(model, attention)
    assert (model.config.to_dict(), list(model.state_dict())) == before


def test_a_config_that_could_not_be_saved_is_refused():
    with pytest.raises(ValueError, match="output_attentions"):
        huggingface.convert(tiny("llama", output_attentions=True), "rfa")


def test_a_window_is_no_obstacle_until_it_hides_a_key():
    model = converted("mistral", "agf", sliding_window=8, max_position_embeddings=8)
    plain = converted("mistral", "agf", sliding_window=None)
    fitting = model(TOKENS[:, :8])
    assert_same(fitting.logits, plain(TOKENS[:, :8]).logits)
    with pytest.raises(NotImplementedError, match="sliding_window=8"):
        model(TOKENS[:, 8:], cache=fitting.cache)


def test_a_mechanism_is_never_skipped():
    model = converted("llama", "agf")
    with pytest.raises(ValueError, match="already converted"):
        huggingface.convert(model, "rfa")
    with pytest.raises(ValueError, match="its own forward"):
        huggingface.convert(tiny("llama"), type("Mine", (Gated,), {"forward": lambda self, x: x}))
    with pytest.raises(ValueError, match="takes no mask"):
        model(TOKENS, attention_mask=torch.eye(9).bool().expand(2, 1, 9, 9))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="skip its mechanisms"):
        model(TOKENS)


def test_a_model_that_shares_the_config_is_not_touched():
    model = tiny("llama")
    other = type(model)(model.config)
    huggingface.convert(model, "rfa")
    assert other.config._attn_implementation == "eager"
    assert not hasattr(other.config, "arrayattn")


def test_dropout_is_the_models_unless_the_mechanism_has_its_own():
    def drops(attention, rate):
        model = converted("llama", attention, attention_dropout=rate)
        return not torch.equal(model(TOKENS).logits, model.train()(TOKENS).logits)

    assert drops("sc-rfa", 0.5)
    assert drops("rpc:dropout=0.5", 0.0)
    assert not drops("sc-rfa:dropout=0", 0.5)
    with pytest.warns(UserWarning, match="agf:dropout=0"):
        huggingface.convert(tiny("llama", attention_dropout=0.5), "agf")


def test_a_converted_model_runs_on_meta():
    model = converted("llama", "sc-rfa/agf").to("meta")
    assert model(TOKENS.to("meta")).logits.shape == (2, 9, 50)


def test_a_converted_model_compiles_to_one_graph():
    model = converted("llama", "sc-rfa/agf")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for inputs in ({"position_ids": PACKED, "use_cache": False}, {"attention_mask": LEFT_PADDED}):
        assert_same(*(m(TOKENS, **inputs).logits[LEFT_PADDED] for m in (compiled, model)))
