"""PEFT's adapters on a converted model."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from arrayattn.layers.torch import parameter_groups, penalty

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")
peft = pytest.importorskip("peft")

from tests.ecosystem.tiny_models import (  # noqa: E402
    LEFT_PADDED,
    OWN,
    TOKENS,
    assert_same,
    converted,
    tiny,
)

CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**CAUSAL),
    "named": lambda: peft.LoraConfig(modules_to_save=["mechanism"]),
    "enclosing": lambda: peft.LoraConfig(modules_to_save=["1.self_attn"]),
    "all-linear": lambda: peft.LoraConfig(target_modules="all-linear", use_dora=True, **CAUSAL),
    "parameters": lambda: peft.LoraConfig(target_modules=[], target_parameters=["v_proj.weight"]),
    "ia3": lambda: peft.IA3Config(**CAUSAL),
}
REFUSAL = r"needs a model from arrayattn\.huggingface\.convert"


def train(model):
    optimiser = torch.optim.AdamW(parameter_groups(model, 0.02))
    for _ in range(2):
        optimiser.zero_grad()
        (model.train()(TOKENS, labels=TOKENS).loss + 0.01 * penalty(model)).backward()
        optimiser.step()
    return model.eval()


def mechanisms(model):
    """The parameters that the mechanisms run with."""
    hosts = [x for name, x in model.named_modules() if name.endswith((".self_attn", ".self"))]
    return [p.detach().clone() for x in hosts for p in x.mechanism.attend.__self__.parameters()]


def assert_all_moved(model, start):
    assert not any(map(torch.equal, mechanisms(model), mechanisms(start)))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_trains_saves_reloads_and_merges_the_mechanisms(adapter, tmp_path):
    start = converted("llama", "sc-rfa/agf/gated", num_hidden_layers=3)
    model = peft.get_peft_model(copy.deepcopy(start), ADAPTERS[adapter]())
    assert_same(model(TOKENS).logits, start(TOKENS).logits)
    expected = train(model)(TOKENS).logits
    assert_all_moved(model, start)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(start), tmp_path)
    assert torch.equal(loaded(TOKENS).logits, expected)
    with loaded.disable_adapter():
        assert_same(loaded(TOKENS).logits, start(TOKENS).logits)
    with pytest.raises(ValueError, match=REFUSAL):
        peft.PeftModel.from_pretrained(tiny("llama", num_hidden_layers=3), tmp_path)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(huggingface.load(tmp_path / "merged", layers=OWN)(TOKENS).logits, expected)


def test_a_learned_prompt_loads_only_onto_its_conversion(tmp_path):
    config = peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL)
    model = train(peft.get_peft_model(converted("llama", "sc-rfa"), config))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(converted("llama", "sc-rfa"), tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(TypeError, match="size"):
        peft.PeftModel.from_pretrained(tiny("llama"), tmp_path)


def test_a_model_with_an_adapter_is_not_converted():
    model = tiny("llama")
    model.add_adapter(peft.LoraConfig())
    with pytest.raises(ValueError, match="has an adapter"):
        huggingface.convert(model, "sc-rfa")


@pytest.mark.parametrize(
    ("attention", "size"),
    [
        ("sc-rfa", {"num_hidden_layers": 1}),
        pytest.param("sc-rfa/agf", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_model_with_an_adapter_compiles(attention, size):
    model = converted("llama", attention, **size)
    model = train(peft.get_peft_model(model, peft.LoraConfig()))
    compiled = torch.compile(model.get_base_model(), fullgraph=True, backend="eager")
    assert_same(compiled(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_names_its_conversion_even_with_no_parameters_in_it(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "stock")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    config = peft.LoraConfig(**CAUSAL)
    model = peft.get_peft_model(huggingface.convert(model, "rpc"), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)  # for DDP
    model.save_pretrained(tmp_path / "adapter")
    for loader in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        with pytest.raises(ValueError, match=REFUSAL):
            loader.from_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="converted to 'rpc', and this model has 'linear'"):
        peft.PeftModel.from_pretrained(converted("llama", "linear"), tmp_path / "adapter")
    assert "arrayattn" not in str(config.to_dict())


def test_an_adapter_of_a_stock_model_is_left_alone_and_loads_onto_a_converted_one(tmp_path):
    model = train(peft.get_peft_model(tiny("llama"), peft.LoraConfig()))
    model.save_pretrained(tmp_path)
    assert "arrayattn" not in (tmp_path / "adapter_config.json").read_text()
    equal = huggingface.convert(tiny("llama"), "fading", layers=OWN)
    assert_same(
        peft.PeftModel.from_pretrained(equal, tmp_path)(TOKENS).logits, model(TOKENS).logits
    )


def test_a_stored_adapter_still_gives_its_outputs():
    base, stored = (Path(__file__).with_name(name) for name in ("format_2", "format_2_adapter"))
    model = peft.PeftModel.from_pretrained(huggingface.load(base, layers=OWN), stored)
    expected = safetensors.torch.load_file(stored / "outputs.safetensors")["logits"]
    assert_same(model(TOKENS).logits, expected)


def test_transformers_own_calls_for_adapters_do_the_same(tmp_path):
    start = converted("llama", "sc-rfa")
    model, loaded = copy.deepcopy(start), copy.deepcopy(start)
    model.add_adapter(peft.LoraConfig())
    train(model).save_pretrained(tmp_path)
    assert_all_moved(model, start)
    loaded.load_adapter(str(tmp_path))
    assert_same(loaded(TOKENS).logits, model(TOKENS).logits)


def test_each_adapter_has_its_own_mechanisms_and_penalty():
    start = converted("llama", "agf")
    start.train()(TOKENS)
    model = train(peft.get_peft_model(start, peft.LoraConfig(**CAUSAL)))
    model = pickle.loads(pickle.dumps(model))
    first = model(TOKENS).logits
    model.train()(TOKENS)
    model.add_adapter("second", peft.LoraConfig(**CAUSAL))
    model.set_adapter("second")
    untrained = converted("llama", "agf").train()
    assert_same(model(TOKENS).logits, untrained(TOKENS).logits)
    assert_same(penalty(model), penalty(untrained))
    train(model).set_adapter("default")
    assert_same(model(TOKENS).logits, first)
    with pytest.raises(NotImplementedError, match="adapter_names"):
        model(TOKENS, adapter_names=["default", "second"])


def test_the_trainer_resumes_an_adapter_with_a_new_head(tmp_path):
    converted("bert", "sc-rfa").save_pretrained(tmp_path / "base")
    rows = [{"input_ids": row, "labels": label} for label, row in enumerate(TOKENS)]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, learning_rate=0.02, use_cpu=True
    )

    def run(checkpoint=None):
        head = transformers.AutoModelForSequenceClassification
        start = huggingface.load(tmp_path / "base", model_class=head)
        model = peft.get_peft_model(copy.deepcopy(start), peft.LoraConfig(task_type="SEQ_CLS"))
        transformers.Trainer(model, settings, train_dataset=rows).train(checkpoint)
        return model.eval(), start

    (model, start), (resumed, _) = run(), run(str(tmp_path / "checkpoint-2"))
    assert_all_moved(model, start)
    assert_same(torch.cat(mechanisms(resumed)), torch.cat(mechanisms(model)))


def with_prefix(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_prefix_tuning_under_softmax_is_the_stock_models(kind):
    def results(model):
        logits = model(TOKENS, LEFT_PADDED).logits[LEFT_PADDED]
        (gradient,) = torch.autograd.grad(logits.sin().sum(), [*model.prompt_encoder.parameters()])
        text = model.generate(TOKENS, attention_mask=LEFT_PADDED.long(), max_new_tokens=3)
        return logits, gradient, text

    models = huggingface.convert(tiny(kind), "softmax"), tiny(kind)
    for ours, stock in zip(*(results(with_prefix(model)) for model in models), strict=True):
        assert_same(ours, stock)


def test_prefix_tuning_under_another_mechanism_is_refused():
    with pytest.raises(ValueError, match="prefix tuning"):
        with_prefix(converted("llama", "agf"))(TOKENS)
