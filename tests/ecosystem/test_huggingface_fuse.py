"""Stock recurrent models on our engine. No pretrained one is small, so all are tiny and random."""

import copy
import functools
import pickle
import re
from pathlib import Path

import pytest
import torch

from tests.compare import TOLERANCE, assert_close

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")

from arrayattn.huggingface import _fusion, _recurrences  # noqa: E402
from tests.ecosystem.tiny_models import LEFT_PADDED, TOKENS, assert_same, tiny  # noqa: E402
from tests.stress.model_families import tiny_settings  # noqa: E402

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
GROUPED = {"linear_num_value_heads": 4, "linear_value_head_dim": 12}
SPARSE = {"layer_types": ["linear_attention", "indexed_attention"]}
QWEN4 = SPARSE | GROUPED | {"indexer_n_heads": 2, "indexer_head_dim": 16, "hc_lowrank": 8}
QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 2, "indexer_kv_heads": 1}
KDA = {"linear_head_dim": 8, "linear_num_heads": 2}
MAMBA = {"mamba_n_groups": 2, "time_step_limit": (0.0, 0.5)}
SETTINGS = {
    "lara_mini": HYBRID | GROUPED | {"layer_types": ["linear_attention", "sliding_attention"]},
    "olmo_hybrid": HYBRID | GROUPED,
    "qwen3_5": HYBRID | GROUPED,
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID | GROUPED,
    "qwen4": QWEN4,
    "qwen4_exp": QWEN4,
    "qwen4_moe": QWEN4,
    "bailing_hybrid": HYBRID,
    "glm5_next": SPARSE | KDA | {"qk_rope_head_dim": 0, "head_dim": 0, "index_kpool": 2},
    "kimi_linear": HYBRID | KDA,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA,
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8}
    | {"time_step_limit": (0.02, 0.05)},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "n_groups": 2, "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 8},
}
ONE_OF_EACH = ["qwen3_5", "kimi_linear", "mamba2"]
PACKING = [name for name in SETTINGS if _fusion.RECURRENT[name].packs]
DOCUMENTS = [TOKENS[0, :6], TOKENS[1, :1], TOKENS[1, 1:3], TOKENS[1, 3:]]
MARKS = {
    "position_ids": {},
    "seq_idx": {"return_seq_idx": True, "return_position_ids": False},
    "cu_seq_lens": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "all": {"return_seq_idx": True, "return_flash_attn_kwargs": True},
}


@functools.cache
def _built(family):
    config_class = transformers.CONFIG_MAPPING[family]
    text_class = config_class.sub_configs.get("text_config", config_class)
    settings = tiny_settings(text_class) | {"eos_token_id": None} | SETTINGS[family]
    if "num_hidden_layers" in settings:
        settings["num_hidden_layers"] = 2
    torch.manual_seed(0)
    if family == "glm5_next":  # which has no head for text alone
        config = config_class(**tiny_settings(config_class) | {"text_config": settings})
        config.vision_config.depth = 0
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(text_class(**settings))
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or name.endswith("conv1d.bias"):
            weight.data.normal_(0, 0.4 if "conv1d" in name else 0.1)
        elif name.endswith("A_log"):  # a memory long enough to matter
            weight.data.uniform_(-2, 0)
    return model.eval()


def stock(family):
    return copy.deepcopy(_built(family))


def fused(family):
    return huggingface.fuse(stock(family))


@pytest.fixture
def engine_calls(monkeypatch):
    calls, engine = [], _recurrences.recurrent_attention

    def counted(*arrays, **options):
        calls.append(arrays[0].shape)
        return engine(*arrays, **options)

    monkeypatch.setattr(_recurrences, "recurrent_attention", counted)
    return calls


def gradients(model, loss):
    weights = dict(model.named_parameters())
    found = torch.autograd.grad(loss, [*weights.values()], allow_unused=True)
    return {name: x for name, x in zip(weights, found, strict=True) if x is not None}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, right in expected.items():
        assert_close(found[name], right, 1e-4, name=name)


def generated(model, tokens=TOKENS, real=LEFT_PADDED, **settings):
    settings |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
    result = model.generate(tokens, attention_mask=real.long(), do_sample=False, **settings)
    return result.sequences, torch.stack(result.logits)


def assert_same_text(found, expected):
    assert torch.equal(found[0], expected[0])
    assert_same(found[1], expected[1])


def collated(marks="position_ids"):
    collator = transformers.DataCollatorWithFlattening(**MARKS[marks])
    return collator([{"input_ids": document} for document in DOCUMENTS])


def separately(model):
    return torch.cat([model(document[None]).logits for document in DOCUMENTS], dim=1)


def test_every_family_with_these_recurrences_is_taken():
    calls = re.compile(r"def (torch_chunk_gated_delta_rule|chunk_kimi_delta|mamba2_scan_forward)")
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {path.parent.name for path in sources if calls.search(path.read_text("utf-8"))}
    assert found == set(_fusion.RECURRENT) == set(SETTINGS)


@pytest.mark.parametrize("family", SETTINGS)
def test_logits_and_gradients_are_the_stock_models(family, engine_calls):
    results = []
    for model in (fused(family), stock(family)):
        out = model.train()(TOKENS, attention_mask=LEFT_PADDED.long(), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(out[LEFT_PADDED], TOKENS[LEFT_PADDED])
        results.append((out[LEFT_PADDED], gradients(model, loss)))
    assert engine_calls
    assert_same(results[0][0], results[1][0])
    assert_same_gradients(results[0][1], results[1][1])


@pytest.mark.parametrize("family", SETTINGS)
def test_beams_with_left_padding_give_the_stock_text(family):
    assert_same_text(*(generated(make(family), num_beams=2) for make in (fused, stock)))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_long_row_with_right_padding(family):
    tokens = torch.randint(3, 50, (2, 150), generator=torch.manual_seed(0))
    real = (torch.arange(150) < torch.tensor([[150], [70]])).long()
    assert_same(*(make(family)(tokens, attention_mask=real).logits for make in (fused, stock)))


@pytest.mark.parametrize("family", ONE_OF_EACH)
@torch.no_grad()
def test_a_cache_goes_on_in_chunks_and_between_stock_and_fused(family):
    def logits(models):
        cache, found = None, []
        for model, chunk in zip(models, TOKENS.split([1, 1, 3, 1, 2, 1], dim=1), strict=True):
            out = model(chunk, cache=cache, use_cache=True)
            cache, found = out.cache, [*found, out.logits]
        return torch.cat(found, dim=1)

    ours, theirs = fused(family), stock(family)
    for models in ([ours] * 6, [ours, theirs] * 3, [theirs, ours] * 3):
        assert_same(logits(models), logits([theirs] * 6))


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", "bamba"])
def test_assisted_decoding_takes_wrong_guesses_back(family):
    tokens = TOKENS[:1, :4].repeat(1, 2)
    inputs = {"tokens": tokens, "real": torch.ones_like(tokens), "prompt_lookup_num_tokens": 3}
    assert_same_text(*(generated(make(family), **inputs) for make in (fused, stock)))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_gradients_flow_through_a_cache(family):
    model = fused(family)
    if family == "mamba2":
        model.backbone.layers[0].mixer.time_step_limit = (0.0, 9.0)
    cache = model(TOKENS[:, :5], use_cache=True).cache
    found = model(TOKENS[:, 5:], cache=cache).logits.square().mean()
    expected = model(TOKENS).logits[:, 5:].square().mean()
    assert_same_gradients(gradients(model, found), gradients(model, expected))


@pytest.mark.parametrize("family", PACKING)
def test_packed_documents_are_kept_apart(family):
    model, expected = fused(family), separately(stock(family))
    for marks in MARKS:
        assert_same(model(**collated(marks)).logits, expected)


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize("attention", ["eager", "ours"])
def test_packed_gradients_under_checkpointing(family, attention):
    ours, theirs = fused(family).train(), stock(family).train()
    if family != "mamba2":
        ours.set_attn_implementation(huggingface.register() if attention == "ours" else attention)
    ours.activation_checkpointing_enable()
    found = gradients(ours, ours(**collated()).logits.square().mean())
    assert_same_gradients(found, gradients(theirs, separately(theirs).square().mean()))


def test_each_row_has_documents_of_its_own():
    model, theirs = fused("qwen3_5"), stock("qwen3_5")
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8], [0, 1, 2, 0, 1, 2, 3, 4, 5]])
    found = model(TOKENS, torch.ones_like(TOKENS), seq_idx=(positions == 0).cumsum(1)).logits
    assert_same(found, model.lm_head(model.model(TOKENS, None, positions)[0]))
    assert_same(found[:1], theirs(TOKENS[:1]).logits)
    assert_same(found[1:, 3:], theirs(TOKENS[1:, 3:]).logits)


def test_packing_that_would_leak_is_refused():
    model, batch = fused("qwen3_5"), collated("seq_idx")
    places = torch.arange(15)[None]
    with pytest.raises(ValueError, match="no cache"):
        model(**collated(), use_cache=True)
    with pytest.raises(ValueError, match="no padding"):
        model(**batch, attention_mask=places > 0)
    with pytest.raises(ValueError, match="restart with each document"):
        model(**batch, position_ids=places)
    with pytest.raises(ValueError, match=r"seq_idx has shape \(1, 3\)"):
        model(TOKENS, seq_idx=places[:, :3])
    for family in SETTINGS.keys() - PACKING:
        with pytest.raises(NotImplementedError, match=f"{family}.* cannot keep packed"):
            fused(family)(**collated())


def test_a_model_that_also_sees_images():
    config = transformers.Qwen3_5Config(
        text_config=_built("qwen3_5").config.to_dict(),
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        | {"out_hidden_size": 64},
    )
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    ours = huggingface.fuse(copy.deepcopy(theirs))
    assert_same_text(generated(ours), generated(theirs))
    for marks in MARKS:
        assert_same(ours(**collated(marks)).logits, separately(theirs))


def test_only_this_model_and_its_copies_are_fused(engine_calls):
    before, model = stock("qwen3_5"), fused("qwen3_5")
    for other in (before, type(model)(model.config)):
        other(TOKENS)
    assert not engine_calls
    expected = separately(before)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        weight.data.zero_()
    for twin in (*copies, huggingface.fuse(copy.deepcopy(copies[0]))):
        assert_same(twin(**collated()).logits, expected)
    assert len(engine_calls) == 3


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_it_saves_as_a_stock_model(family, tmp_path):
    files = []
    for make in (fused, stock):
        make(family).save_pretrained(tmp_path / make.__name__)
        files.append({x.name: x.read_bytes() for x in (tmp_path / make.__name__).iterdir()})
    assert files[0] == files[1]


def test_offloaded_weights_are_fetched(engine_calls):
    accelerate = pytest.importorskip("accelerate")
    model = stock("qwen3_5")
    accelerate.cpu_offload(model, torch.device("cpu"))
    with torch.no_grad():
        assert_same(huggingface.fuse(model)(TOKENS).logits, stock("qwen3_5")(TOKENS).logits)
    assert engine_calls


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_bfloat16_and_autocast(family):
    expected = stock(family)(TOKENS).logits.detach()
    with torch.autocast("cpu"):
        mixed = fused(family)(TOKENS).logits
    narrow = fused(family).bfloat16()
    theirs = stock(family).bfloat16()(TOKENS).logits.detach().float()
    allowed = max(TOLERANCE["bfloat16"], 1.5 * (theirs - expected).norm() / expected.norm())
    for found in (mixed, narrow(TOKENS).logits):
        assert_close(found.detach().float(), expected, allowed)
    assert generated(narrow)[1].isfinite().all()


@pytest.mark.parametrize("family", ["qwen3_5", "mamba2"])
def test_a_fused_model_compiles_to_one_graph(family):
    compiled = torch.compile(fused(family), fullgraph=True, backend="eager")
    assert_same(compiled(**collated(), use_cache=False).logits, separately(stock(family)))


def test_other_models_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="this llama model has no layer"):
        huggingface.fuse(tiny("llama"))
    config = transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(NotImplementedError, match="cannot take mamba: Mamba-1"):
        huggingface.fuse(transformers.MambaModel(config))
    with pytest.raises(TypeError, match="model that holds this Mamba2Mixer"):
        huggingface.fuse(stock("mamba2").backbone.layers)

    model = stock("mamba2")
    first, last = (layer.mixer for layer in model.backbone.layers)
    last.__class__ = type("Mine", (type(last),), {"forward": lambda self, x: x})
    with pytest.raises(NotImplementedError, match="Mine has its own forward"):
        huggingface.fuse(model)
    assert "forward" not in vars(first)
