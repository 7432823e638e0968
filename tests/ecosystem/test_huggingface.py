"""Our attention inside Transformers, against its own eager attention."""

import copy
import pickle
import runpy
import sys
from functools import partial

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn import analysis
from tests.compare import assert_close

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")

from tests.ecosystem.tiny_models import DECODERS, LEFT_PADDED, TOKENS, assert_same, tiny  # noqa: E402


def both(kind, impl="auto", **changes):
    return tiny(kind, huggingface.register(impl), **changes), tiny(kind, "eager", **changes)


@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert", "gemma2", "gpt_oss"])
def test_outputs_match_with_any_padding(kind, impl):
    ours, stock = both(kind, impl)
    assert_same(ours(TOKENS)[0], stock(TOKENS)[0])
    for real in (LEFT_PADDED, LEFT_PADDED.flip(-1)):
        assert_same(*(model(TOKENS, attention_mask=real)[0][real] for model in (ours, stock)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_matches_with_a_cache(kind, padded, cache):
    settings = {
        "attention_mask": LEFT_PADDED if padded else torch.ones_like(TOKENS),
        "max_new_tokens": 4,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, stock = (model.generate(TOKENS, **settings) for model in both(kind))
    assert_same(torch.stack(ours.logits), torch.stack(stock.logits))


@pytest.mark.parametrize("kind", DECODERS)
def test_several_new_tokens_follow_a_cache(kind):
    def continued(model):
        cache = transformers.DynamicCache(config=model.config)
        model(TOKENS[:, :6], cache=cache, attention_mask=LEFT_PADDED[:, :6])
        return model(TOKENS[:, 6:], cache=cache, attention_mask=LEFT_PADDED).logits

    assert_same(*map(continued, both(kind, "fused")))


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss"])
def test_gradients_match_in_training(kind):
    def gradients(model):
        loss = model.train()(TOKENS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED].square().mean()
        return torch.cat([g.ravel() for g in torch.autograd.grad(loss, [*model.parameters()])])

    assert_same(*map(gradients, both(kind)))


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_packed_sequences_stay_apart_without_a_dense_mask(kind, has_lengths):
    documents = [TOKENS[0, :6], TOKENS[1, :1], TOKENS[1, 1:]]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_lengths)
    batch = collate([{"input_ids": document.tolist()} for document in documents])
    ours, stock = both(kind)
    # Transformers reads the documents from the positions only where there is no cache.
    with huggingface.capture(ours) as calls:
        packed = ours(**batch, use_cache=has_lengths).logits
    assert_same(packed, torch.cat([stock(document[None]).logits for document in documents], dim=1))
    assert all("segments" in call.options and "mask" not in call.options for call in calls)


def test_a_callers_own_dense_mask_is_followed():
    allowed = torch.rand(2, 1, 9, 9, generator=torch.manual_seed(0)).lt(0.5) | torch.eye(9).bool()
    additive = torch.where(allowed, 0.0, torch.finfo(torch.float32).min)
    ours, stock = both("llama")
    expected = stock(TOKENS, attention_mask=additive).logits
    assert_same(ours(TOKENS, attention_mask=allowed).logits, expected)
    assert_same(ours(TOKENS, attention_mask=additive).logits, expected)
    additive[0, 0, 4] = additive.min()
    assert_same(*(model(TOKENS, attention_mask=additive).logits for model in (ours, stock)))


def test_position_bias_and_cross_attention_match():
    inputs = {"attention_mask": LEFT_PADDED, "decoder_input_ids": TOKENS[:, :5]}
    assert_same(*(model(TOKENS, **inputs).last_hidden_state for model in both("t5")))


def test_output_attentions_gives_the_weights():
    ours, stock = (model(TOKENS, output_attentions=True).attentions for model in both("mistral"))
    assert_same(torch.stack(ours), torch.stack(stock))


def test_autocast_works_after_rotations():
    with torch.autocast("cpu", torch.bfloat16):
        ours, stock = (model(TOKENS).logits.detach().float() for model in both("llama"))
    assert_close(ours, stock, 3e-2)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("mistral", {"position_ids": torch.arange(9)[None] % 6}),
        ("gemma", {"attention_mask": LEFT_PADDED}),
    ],
)
def test_a_model_compiles_to_one_graph(kind, inputs):
    ours, stock = both(kind, num_hidden_layers=1)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    found, expected = (m(TOKENS, **inputs, use_cache=False).logits for m in (compiled, stock))
    assert_same(found[LEFT_PADDED], expected[LEFT_PADDED])


def test_a_layer_compiles_on_its_own():
    ours, stock = both("mistral", num_hidden_layers=1)
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    found, expected = (m(TOKENS, LEFT_PADDED, use_cache=False).logits for m in (ours, stock))
    assert_same(found[LEFT_PADDED], expected[LEFT_PADDED])


def test_dropout_follows_the_seed_and_shows_in_the_weights():
    model = tiny("llama", huggingface.register(), attention_dropout=0.5).train()

    def run(seed):
        torch.manual_seed(seed)
        return model(TOKENS, output_attentions=True)

    with huggingface.capture(model) as calls:
        first = run(0)
    assert torch.equal(run(0).logits, first.logits)
    assert not torch.allclose(run(1).logits, first.logits)
    _, q, k, v, options = calls[0]
    weights = first.attentions[0]
    assert 0.4 < (weights > 0).sum() / (2 * 4 * 45) < 0.6
    assert_same(aa.softmax_attention(q, k, v, **options), weights @ v.repeat_interleave(2, dim=1))


def test_an_option_that_we_lack_raises():
    with pytest.raises(NotImplementedError, match="block_indices"):
        tiny("llama", huggingface.register())(TOKENS, block_indices=TOKENS)


def test_a_model_that_would_not_call_our_attention_raises():
    with pytest.raises(NotImplementedError, match="attention interface"):
        tiny("bloom", huggingface.register())(TOKENS)


# They drop queries, compute with the mask, attend in chunks, look both ways and cross-attend.
@pytest.mark.parametrize("family", ["gemma4_text", "doge", "llama4_text", "modernbert", "bart"])
def test_families_with_habits_of_their_own_match_eager(family):
    from tests.stress import model_families

    verdict, details = model_families.compare(family)
    assert verdict == "matched", details


@pytest.mark.parametrize("kind", [*DECODERS, "gemma4_text"])
def test_no_dense_mask_is_built(kind, monkeypatch):
    model = tiny(kind, huggingface.register())
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", None)
    with huggingface.capture(model) as calls:
        model(TOKENS, attention_mask=LEFT_PADDED, logits_to_keep=3)
    assert calls[-1].q.shape[2] == (3 if kind == "gemma4_text" else 9)
    assert all(call.options["causal"] and "mask" not in call.options for call in calls)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [np.s_[:], np.s_[2:], np.s_[:7], np.s_[1::2]])
@pytest.mark.parametrize("is_written", [False, True])
def test_a_model_may_cut_its_mask_or_write_to_it(rows, is_written, grad_mode):
    k = torch.randn(2, 4, 9, 8, generator=torch.manual_seed(0))

    def mask_of(model):
        mask = transformers.masking_utils.create_causal_mask(model.config, k[:, 0], None, None)
        part = mask[:, :, rows]
        if is_written:
            mask[..., 8] = 0
        return part

    ours, stock = both("llama")
    attend = transformers.AttentionInterface()[huggingface.register()]
    with grad_mode():
        found, _ = attend(ours.model.layers[0].self_attn, k[:, :, rows], k, k, mask_of(ours))
    expected = torch.nn.functional.scaled_dot_product_attention(k[:, :, rows], k, k, mask_of(stock))
    assert_same(found.transpose(1, 2), expected)


def test_the_mask_reads_and_copies_like_any_tensor():
    ours, stock = (
        transformers.masking_utils.create_causal_mask(model.config, torch.ones(1, 3, 4), None, None)
        for model in both("llama")
    )
    for same in (ours, ours.numpy(), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert same.tolist() == stock.tolist()


def test_causality_is_not_guessed_where_the_queries_could_lie_anywhere():
    attend = transformers.AttentionInterface()[huggingface.register()]
    module, k = tiny("llama", "eager").model.layers[0].self_attn, torch.ones(1, 4, 9, 8)
    with pytest.raises(NotImplementedError, match="3 queries on 9 keys"):
        attend(module, k[:, :, :3], k, k, None)


def test_keywords_that_are_not_about_attention_pass_by():
    keywords = {"token_type_ids": TOKENS * 0, "shift_labels": TOKENS, "ignore_index": 7}
    models = tiny("llama", huggingface.register()), tiny("llama", "sdpa")
    assert_same(*(model(TOKENS, labels=TOKENS, **keywords).loss for model in models))


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="'huggingface' extra"):
        runpy.run_path(huggingface.__file__)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("__version__", "5.17.0", "5.17.0 is too old"),
        ("masking_utils.remap_positions_for_packed_sequence", None, "builds its masks"),
        ("masking_utils.sliding_window_overlay", lambda size: lambda *at: True, "builds its masks"),
    ],
)
def test_an_unsupported_transformers_is_named_on_first_use(name, value, cause, monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(f"arrayattn.huggingface._versions.transformers.{name}", value)
    runpy.run_path(huggingface._patterns.__file__)  # importing reads nothing
    huggingface._versions.require_supported.cache_clear()
    uses = [huggingface.register, partial(huggingface.convert, model, "rfa")]
    for use in (*uses, partial(huggingface.load, "folder")):
        with pytest.raises(ImportError, match=rf"supports Transformers 5\.27, and .*{cause}"):
            use()


def test_an_unknown_impl_raises():
    with pytest.raises(ValueError, match="impl"):
        huggingface.register("fast")


def test_capture_hands_over_the_chosen_layers():
    ours, stock = both("mistral")
    with huggingface.capture(ours, ["model.layers.1"]) as calls:
        ours(TOKENS, attention_mask=LEFT_PADDED)
    ours(TOKENS)

    ((layer, q, k, v, options),) = calls
    assert layer == "model.layers.1.self_attn"
    assert (q.shape, k.shape) == ((2, 4, 9, 8), (2, 2, 9, 8))
    assert (options["causal"], options["window"]) == (True, (3, 0))
    assert torch.equal(options["key_mask"], LEFT_PADDED)
    weights = analysis.attention_weights(aa.softmax_attention, q, k, v, **options)
    expected = stock(TOKENS, attention_mask=LEFT_PADDED, output_attentions=True).attentions[1]
    assert_same(weights[..., 3:, :], expected[..., 3:, :])


def test_capture_refuses_what_would_record_nothing():
    ours, stock = both("llama")
    with pytest.raises(ValueError, match="set_attn_implementation"), huggingface.capture(stock):
        pass
    with (
        pytest.raises(ValueError, match="no module named"),
        huggingface.capture(ours, ["layers.7"]),
    ):
        pass


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} is not cached and cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The river rose in the night, and by morning the lower town was", "Attention is"]
    return model.requires_grad_(False), tokenizer(prompts, padding=True, return_tensors="pt")


def test_distilgpt2_gives_the_stock_logits_and_text(distilgpt2):
    model, inputs = distilgpt2

    def run(attention):
        model.set_attn_implementation(attention)
        text = model.generate(**inputs, max_new_tokens=12, do_sample=False, use_cache=True)
        return model(**inputs).logits[inputs.attention_mask.bool()], text

    stock_logits, stock_text = run("eager")
    for impl in ("portable", "fused"):
        logits, text = run(huggingface.register(impl))
        assert (logits - stock_logits).abs().max() <= 1e-3
        assert torch.equal(text, stock_text)


def test_distilgpt2_fine_tunes_with_its_own_dropout(distilgpt2):
    model, inputs = distilgpt2
    model = copy.deepcopy(model)
    model.set_attn_implementation(huggingface.register())
    labels = inputs.input_ids.where(inputs.attention_mask.roll(1, 1).bool(), -100)
    learning = model.transformer.h[4:].requires_grad_()
    optimiser = torch.optim.AdamW(learning.parameters(), 3e-4)
    before = model(**inputs, labels=labels).loss.item()
    torch.manual_seed(0)
    with huggingface.capture(model) as calls:
        for _ in range(2):
            optimiser.zero_grad()
            model.train()(**inputs, labels=labels).loss.backward()
            optimiser.step()
    assert {call.options["dropout"] for call in calls} == {0.1}
    assert model.eval()(**inputs, labels=labels).loss < 0.8 * before


def test_kernel_pca_is_finite_on_trained_keys(distilgpt2):
    model, inputs = distilgpt2
    model.set_attn_implementation(huggingface.register())
    with huggingface.capture(model) as calls:
        model(**inputs)

    assert len(calls) == 6
    assert any((call.k.square().sum(-1) / 8).exp().isinf().any() for call in calls)
    for _, q, k, v, options in calls:
        mask = {"key_mask": options["key_mask"]}
        pca = analysis.kernel_pca(k, **mask)
        error = analysis.projection_error(q, k, v, **mask)
        cosine = analysis.matched_cosine(pca.relative_values, v, **mask)
        cka = analysis.linear_cka(pca.relative_values, v, **mask)
        for x in (*pca, cosine, cka, error.log_feature_norm, error.output_norm):
            assert x.isfinite().all()
        assert (cosine > 0).all()
