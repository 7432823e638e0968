"""A conversion that starts at the old attention, and is annealed to the new one."""

import copy
import json

import pytest
import torch

from arrayattn.layers.torch import LAYERS, parameter_groups

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")

from tests.ecosystem.test_huggingface_convert import (  # noqa: E402
    PACKED,
    assert_same_text,
    generate,
)
from tests.ecosystem.tiny_models import (  # noqa: E402
    LEFT_PADDED,
    OWN,
    TOKENS,
    assert_same,
    converted,
    tiny,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no weights to drop")


def started(stock, attention):
    model = copy.deepcopy(stock)
    return huggingface.convert(model, attention, layers=OWN, blend=True, describe=False)


def midway(kind, attention, **changes):
    model = converted(kind, attention, blend=True, **changes)
    huggingface.anneal(model, 0.4)
    return model


def gates(model):
    return torch.stack([*huggingface.blend_gates(model).values()])


def train(model, steps=2):
    optimiser = torch.optim.AdamW(parameter_groups(model, 0.02))
    for _ in range(steps):
        optimiser.zero_grad()
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        optimiser.step()
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        *(("llama", name) for name in [*LAYERS, "tabled"]),
        ("gpt2", "softmax:window=(1,0)/alibi"),
        ("mistral", "sc-rfa/keep"),
        ("qwen2", "agf/rope"),
        ("bert", "rpc/agf"),
    ],
)
def test_a_blend_starts_at_the_stock_outputs(kind, attention):
    stock = tiny(kind)
    ours = started(stock, attention)
    packed = {"position_ids": PACKED, "use_cache": False}
    assert_same(ours(TOKENS, **packed)[0], stock(TOKENS, **packed)[0])
    assert_same(*(x(TOKENS, attention_mask=LEFT_PADDED)[0][LEFT_PADDED] for x in (ours, stock)))
    if kind != "bert":
        assert_same_text(generate(ours), generate(stock))


def test_a_blend_starts_with_the_models_scaled_rope_and_its_gradients():
    stock = tiny("llama", rope_parameters={"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0})
    ours = started(stock, "sc-rfa/rpc")
    for model in (ours, stock):
        model(TOKENS, labels=TOKENS).loss.backward()
    found = dict(ours.named_parameters())
    for name, weight in stock.named_parameters():
        assert_same(found[name].grad, weight.grad)
    assert all(x.self_attn.mechanism.blend_gate.grad.all() for x in ours.model.layers)


def test_each_head_mixes_the_two_attentions_by_its_gate():
    def heads(model):
        found = model.encoder.layer[0].attention.self(x)[0]
        return found.unflatten(-1, (4, 8))

    x, model = torch.randn(2, 9, 32), started(tiny("bert"), "agf")
    learned = torch.tensor([0.0, 1.0, 0.5, -0.2])
    model.encoder.layer[0].attention.self.mechanism.blend_gate.data = learned
    huggingface.anneal(model, 1)
    old, new = heads(tiny("bert")), heads(model)
    huggingface.anneal(model, 0.25)
    share = 0.25 + 0.75 * learned
    assert_same(huggingface.blend_gates(model)["encoder.layer.0.attention.self"], share)
    assert_same(heads(model), (1 - share[:, None]) * old + share[:, None] * new)


def test_the_weights_are_blended_too():
    stock, pixels = tiny("vit"), torch.rand(2, 3, 8, 8)
    model, found = started(stock, "alibi"), []
    for progress in (0, 1, 0.25):
        huggingface.anneal(model, progress)
        found.append(model(pixels, output_attentions=True).attentions[0])
    assert_same(found[0], stock(pixels, output_attentions=True).attentions[0])
    assert_same(found[2], 0.75 * found[0] + 0.25 * found[1])
    assert not torch.allclose(found[0], found[1])


def test_the_old_attention_keeps_the_models_dropout():
    model = started(tiny("llama", attention_dropout=0.5), "agf")
    assert not torch.allclose(model(TOKENS).logits, model.train()(TOKENS).logits, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("llama", "sc-rfa/agf"),
        ("llama", "rpc/softmax"),
        ("llama", "gated-delta/tabled"),
        ("gpt2", "linear/keep"),
        ("mistral", "rfa/alibi"),
    ],
)
def test_generation_is_the_same_with_a_cache(kind, attention):
    model = midway(kind, attention)
    assert_same_text(*(generate(model, num_beams=2, use_cache=x) for x in (True, False)))


def test_assisted_generation_takes_wrong_guesses_back_from_both():
    model, real = midway("llama", "sc-rfa"), LEFT_PADDED[:1]
    assisted = generate(model, TOKENS[:1], real, assistant_model=tiny("llama", hidden_size=16))
    assert_same_text(assisted, generate(model, TOKENS[:1], real))


@pytest.mark.parametrize("attention", ["sc-rfa/rpc", "agf/keep"])
def test_unblending_leaves_a_plain_conversion_with_the_same_outputs(attention, tmp_path):
    model = train(midway("llama", attention))
    huggingface.anneal(model, 1)
    assert (gates(model) == 1).all()
    expected, twin = model(TOKENS).logits, copy.deepcopy(model)
    assert huggingface.unblend(model) is model
    assert torch.equal(model(TOKENS).logits, expected)

    plain = converted("llama", attention)
    plain.load_state_dict(model.state_dict())
    assert torch.equal(plain(TOKENS).logits, expected)
    assert model.config.arrayattn == plain.config.arrayattn != twin.config.arrayattn
    learned = ([x.requires_grad for x in m.parameters()] for m in (plain, model))
    assert next(learned) == next(learned)
    model.save_pretrained(tmp_path)
    assert torch.equal(huggingface.load(tmp_path)(TOKENS).logits, expected)


def test_a_blend_saves_its_gates_and_its_progress(tmp_path):
    model = midway("llama", "sc-rfa/rpc")
    model.save_pretrained(tmp_path)
    loaded = huggingface.load(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert all(x.requires_grad for x in loaded.parameters())
    narrow = huggingface.load(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(gates(narrow), gates(model))
    assert generate(narrow)[1].isfinite().all()

    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    config["arrayattn"]["blend"] = "no"
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="damaged"):
        huggingface.load(tmp_path)
    del config["arrayattn"]["blend"]
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"do not fit .* at .*blend_gate"):
        huggingface.load(tmp_path)


def test_an_adapter_has_its_own_gates_and_progress(tmp_path):
    peft = pytest.importorskip("peft")
    stock = tiny("llama")
    model = peft.get_peft_model(started(stock, "sc-rfa/rpc"), peft.LoraConfig())
    assert gates(train(model)).all()
    huggingface.anneal(model, 0.5)
    with model.disable_adapter():
        assert_same(model(TOKENS).logits, stock(TOKENS).logits)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(started(stock, "sc-rfa/rpc"), tmp_path)
    with torch.no_grad():  # a frozen model rounds in its own way
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(ValueError, match="as a blend, and this model has"):
        peft.PeftModel.from_pretrained(converted("llama", "sc-rfa/rpc"), tmp_path)

    huggingface.anneal(loaded, 1)
    expected = loaded(TOKENS).logits
    with pytest.raises(ValueError, match="merge_and_unload"):
        huggingface.unblend(loaded)
    assert_same(huggingface.unblend(loaded.merge_and_unload())(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("attention", "size"),
    [
        ("sc-rfa", {"num_hidden_layers": 1}),
        pytest.param("sc-rfa/agf", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_blend_compiles_once_for_every_progress(attention, size):
    model = midway("llama", attention, **size)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(compiled(TOKENS).logits, model(TOKENS).logits)
    huggingface.anneal(compiled, 0.9)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(TOKENS).logits, model(TOKENS).logits)


def test_convert_says_which_layers_blend(capsys):
    huggingface.convert(tiny("llama"), "keep/agf", blend=True)
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  layer 0: kept",
        "  layer 1: agf, with the model's RoPE, blended with its old attention",
    ]


def test_mistakes_are_refused():
    model = midway("llama", "sc-rfa")
    with pytest.raises(ValueError, match=r"annealed to 0\.4.*anneal\(model, 1\)"):
        huggingface.unblend(model)
    for progress in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match="progress"):
            huggingface.anneal(model, progress)
    huggingface.anneal(model, 1)
    with pytest.raises(TypeError, match="whole model"):
        huggingface.unblend(model.model.layers[0])
    with pytest.raises(ValueError, match="has no blend"):
        huggingface.anneal(huggingface.unblend(model), 0.5)
    with pytest.raises(TypeError, match="blend"):
        huggingface.convert(tiny("llama"), "rfa", blend=0.5)
