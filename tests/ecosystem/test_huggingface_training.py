"""A converted model under Transformers' Trainer and FSDP, and in its folders."""

import copy
import json
import pickle
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from arrayattn.layers.torch import LAYERS, parameter_groups, penalty
from tests.processes import on_two_processes

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")

from tests.ecosystem import sharded_training  # noqa: E402
from tests.ecosystem.tiny_models import (  # noqa: E402
    LEFT_PADDED,
    OWN,
    TOKENS,
    Gated,
    assert_same,
    converted,
    tiny,
)


def flat(tensors):
    return torch.cat([x.ravel() for x in tensors])


@pytest.mark.parametrize(
    ("attention", "reentrant"), [("sc-rfa/rpc", True), ("agf/scaled", False), ("gated/keep", False)]
)
def test_checkpointing_changes_no_gradient_even_with_dropout(attention, reentrant):
    def gradients(checkpoints):
        model = converted("llama", attention, attention_dropout=0.3).train()
        if checkpoints:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        loss = model(TOKENS, LEFT_PADDED, labels=TOKENS).loss
        (loss + penalty(model)).backward()
        return flat(x.grad for x in model.parameters() if x.requires_grad)

    assert_same(gradients(True), gradients(False))


def test_the_trainer_trains_saves_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, activation_checkpointing=True, use_cpu=True
    )

    def train(model, checkpoint=None):
        optimiser = torch.optim.AdamW(parameter_groups(model, 1e-2))
        trainer = transformers.Trainer(
            model, settings, train_dataset=rows, eval_dataset=rows, optimizers=(optimiser, None)
        )
        trainer.train(checkpoint)
        return trainer.evaluate()["eval_loss"]

    model = converted("gpt2", "sc-rfa/agf")
    start = copy.deepcopy(model)
    assert train(model) < 0.8 * start(TOKENS, labels=TOKENS).loss
    assert not any(map(torch.equal, model.parameters(), start.parameters()))
    assert_same(huggingface.load(tmp_path / "checkpoint-4")(TOKENS).logits, model(TOKENS).logits)
    train(start, str(tmp_path / "checkpoint-2"))
    assert_same(start(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.skipif(sys.platform != "linux", reason="it has run only on Linux")
def test_fsdp_on_two_processes_matches_one(tmp_path):
    on_two_processes(sharded_training.work, tmp_path)
    model = sharded_training.new_model()
    start = flat(model.state_dict().values())
    sharded_training.train(model, slice(None))
    sharded = huggingface.load(tmp_path / "model")
    assert_same(*(flat(x.state_dict().values()) - start for x in (sharded, model)))


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        *(("llama", name) for name in [*LAYERS, "gated"]),
        ("gpt2", "sc-rfa:damping=5,learn_omega=true/keep"),
        ("mistral", "keep/rfa"),
        ("qwen2", "scaled:length=9/alibi"),
        ("bert", "agf:basis=(1.5,-1.5)/gated"),
        ("vit", "rpc:iterations=6/agf"),
    ],
)
def test_saving_and_loading_gives_the_same_model(kind, attention, tmp_path):
    model = converted(kind, attention)
    x = torch.rand(2, 3, 8, 8) if kind == "vit" else TOKENS
    model.save_pretrained(tmp_path / "first")
    huggingface.load(tmp_path / "first", layers=OWN).save_pretrained(tmp_path / "second")
    loaded = huggingface.load(tmp_path / "second", layers=OWN)
    assert type(loaded) is type(model)
    assert torch.equal(loaded(x)[0], model(x)[0])
    learned = ([x.requires_grad for x in m.parameters()] for m in (loaded, model))
    assert next(learned) == next(learned)


def test_a_model_saves_the_conversion_of_its_inner_one(tmp_path):
    model = tiny("llama")
    huggingface.convert(model.model, "sc-rfa/agf", describe=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(huggingface.load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_still_gives_its_outputs(version, tmp_path):
    """Each folder was written, with its outputs, by the first code that had its format."""
    stored = Path(__file__).with_name(f"format_{version}")
    expected = safetensors.torch.load_file(stored / "outputs.safetensors")["logits"]
    huggingface.load(stored, layers=OWN).save_pretrained(tmp_path)
    for source in (stored, tmp_path):
        assert_same(huggingface.load(source, layers=OWN)(TOKENS).logits, expected)


def test_a_folder_keeps_its_positions_when_the_class_changes_its_mind(tmp_path):
    model = converted("llama", "gated")
    model.save_pretrained(tmp_path)
    changed = type("Gated", (Gated,), {"knows_positions": True})
    loaded = huggingface.load(tmp_path, layers={"gated": changed})
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.fixture
def folder(tmp_path):
    converted("llama", "sc-rfa/rpc").save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_load_takes_another_head_and_dtype(folder):
    head, whole = transformers.AutoModelForSequenceClassification, huggingface.load(folder)
    model = huggingface.load(folder, model_class=head, num_labels=3, dtype=torch.bfloat16)
    logits = model(TOKENS).logits
    assert (logits.shape, logits.dtype) == ((2, 3), torch.bfloat16)
    found, expected = (m.model.layers[0].self_attn.mechanism.state_dict() for m in (model, whole))
    assert torch.equal(flat(found.values()), flat(expected.values()))


def test_a_loaded_model_pickles(folder):
    model = huggingface.load(folder)
    assert torch.equal(pickle.loads(pickle.dumps(model))(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "sdpa"}])
@pytest.mark.parametrize("loader", ["AutoModel", "AutoModelForCausalLM", "LlamaForCausalLM"])
def test_stock_loading_is_stopped_and_told_where_to_go(folder, loader, options):
    with pytest.raises(ValueError, match=r"arrayattn\.huggingface\.load"):
        getattr(transformers, loader).from_pretrained(folder, **options)


def test_weights_that_lost_their_config_still_say_so(tmp_path):
    converted("llama", "linear").save_pretrained(tmp_path)
    _, report = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, config=tiny("llama").config, output_loading_info=True
    )
    assert any("arrayattn_huggingface_load" in key for key in report["unexpected_keys"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"arrayattn": {"format": 3, "attention": "rpc"}}, "format 3.*upgrade"),
        ({"arrayattn": {"format": 2, "attention": "sc-rfa/rpc"}}, "damaged"),
        ({"arrayattn": "rpc"}, "damaged"),
        ({"arrayattn": {"format": 1, "attention": "rpc"}}, "do not fit"),
        ({"arrayattn": {"format": 1, "attention": "sc-rfa/keep"}}, "do not fit"),
        ({"architectures": ["pipeline"]}, "model_class"),
        ({"architectures": ["GPT2Model"]}, "model_class"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=cause):
        huggingface.load(folder)


def test_a_folder_with_no_converted_model_is_refused(tmp_path):
    with pytest.raises(OSError, match=r"config\.json"):
        huggingface.load(tmp_path)
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="from_pretrained, then convert"):
        huggingface.load(tmp_path)


def test_a_folder_runs_no_code_of_its_own(folder):
    (folder / "own.py").write_text("raise SystemExit('imported')")
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text("raise SystemExit('imported')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    model = huggingface.load(folder, model_class=transformers.AutoModelForCausalLM)
    assert type(model) is transformers.LlamaForCausalLM


def test_a_users_class_must_be_given_again_even_if_it_has_the_name_of_ours(tmp_path):
    class RPC(Gated): ...

    model = huggingface.convert(tiny("llama"), RPC)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers=\{'own-rpc': YourLayer\}"):
        huggingface.load(tmp_path)
    loaded = huggingface.load(tmp_path, layers={"own-rpc": RPC})
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
