"""The Transformer, the `attention` setting and the optimiser's recipes."""

import ctypes
import gc
import platform
from functools import cache

import numpy as np
import pytest
import torch

from arrayattn import DecodeState
from arrayattn.layers.torch import LAYERS
from arrayattn.training import InputError, training_step
from arrayattn.training._attention import mechanisms_of
from arrayattn.training._network import Inputs
from arrayattn.training._optimiser import clip_gradients, learning_rate, make_optimiser
from arrayattn.training._settings import Settings
from arrayattn.training._tasks import TASKS
from tests.training.samples import SMALL, SMALL_FLAGS, TEXT, ramps, same_weights, train


@cache
def in_float32(attention, steps):
    """A model that several cases compare theirs with."""
    return train("series", attention=attention, steps=steps, precision="float32")


def test_options_and_layers():
    first, second, third = mechanisms_of("agf:order=3,basis=(1.5,-1.5),penalty=0.5/rope", 3)
    assert (first.options, first.penalty) == ({"order": 3, "basis": (1.5, -1.5)}, 0.5)
    assert (second.name, third.name) == ("rope", "rope")
    (rfa,) = mechanisms_of("sc-rfa:rotate-values=false,own_group=off", 1)
    assert (rfa.options, rfa.own_group) == ({"rotate_values": False}, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "flash"}, "choose from softmax"),
        ({"attention": "agf:degree=4"}, "cannot take 'degree=4'.*order"),
        ({"attention": "agf:order=" + "-" * 9000 + "1"}, "valid integer"),
        ({"attention": "rfa:damping=1e60"}, "weights that are not finite"),
        ({"attention": "rfa:beta1=1"}, "beta1 must be less than 1"),
        ({"attention": "rfa:beta1=0.9,own_group=false"}, "needs own_group=true"),
        ({"attention": "softmax:penalty=1"}, "cannot take"),
        ({"attention": "softmax:causal=false"}, "cannot take"),
        ({"attention": "softmax:symmetric=maybe"}, "valid boolean"),
        ({"attention": "rpc:rule=other"}, "rpc: .*rule"),
        ({"attention": "rpc/rope/rope"}, "names 3 layers of only 2"),
        ({"attention": "scaled:length=8"}, "too small for 64 tokens; choose --eval-lengths"),
        ({"positions": "learned"}, "learned positions end"),
        ({"heads": 3}, "3 heads do not divide"),
        ({"width": 16_384, "layers": 256}, "weights; the limit is"),
        ({"attention": f"gla:key_width={10**15}"}, "weights; the limit is"),
        ({"attention": f"agf:order={10**15}"}, "weights; the limit is"),
        ({"steps": None, "epochs": 1e30}, "limit of 100,000,000 steps"),
        ({"stepz": 3}, "stepz: there is no such option"),
        ({"dropout": 1.5}, "dropout: input should be less than 1"),
        ({"epochs": 2}, "either steps or epochs"),
        ({"accumulate": 7}, "cannot be cut into 7 parts"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train("text", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("attention", [x for x in LAYERS if not LAYERS[x].causal_only])
def test_every_mechanism_trains_all_its_weights_and_ignores_padding(attention):
    model = train("series", attention=attention, steps=2)
    assert all(p.grad is not None for p in model.network.parameters())
    cases, _, times = ramps(5)
    together = model.predict((cases, None, times)).probabilities
    alone = model.predict((cases[:1], None, times[:1])).probabilities
    np.testing.assert_allclose(together[:1], alone, atol=1e-5)


@pytest.mark.parametrize("attention", [*LAYERS, "rpc/sc-rfa", "gated-delta/softmax"])
def test_decoding_gives_the_outputs_of_a_whole_pass(attention):
    network = train("text", attention=attention, eval_lengths=[8]).network
    tokens, states = torch.tensor([list(TEXT[:12])]), [DecodeState(), DecodeState()]
    with torch.no_grad():
        steps = [network(Inputs(part), states)[0] for part in tokens.split([9, 1, 1, 1], dim=1)]
        whole, _ = network(Inputs(tokens))
    torch.testing.assert_close(torch.cat(steps, dim=1), whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "variant",
    [
        "sc-rfa:weight=gaussian",
        "sc-rfa:rotate_values=false",
        "sc-rfa:rotate=false",
        "sc-rfa:decay=false",
        "sc-rfa:own_group=false",
        "sc-rfa:beta1=0.9",
        "sc-rfa:damping=5",
        "agf:penalty=0",
        "rpc:rule=admm",
    ],
)
def test_ablations_and_recipes_change_the_result(variant):
    assert not same_weights(in_float32(variant.split(":")[0], 3), in_float32(variant, 3))


@pytest.mark.parametrize("task", ["series", "images"])
def test_a_bidirectional_task_refuses_a_recurrence(task):
    with pytest.raises(InputError, match=r"kda: KDAAttention .* causal only"):
        train(task, attention="softmax/kda")


@pytest.mark.parametrize("task", ["text", "forecast"])
def test_a_causal_task_trains_all_of_a_recurrence(task):
    model = train(task, attention="gated-delta/mamba2:key_heads=1,key_width=6", steps=2)
    assert all(p.grad.any() for p in model.network.parameters())


def test_a_new_layer_needs_only_its_entry(monkeypatch, command, no_plots):
    class Leaky(LAYERS["linear"]):
        def __init__(self, width: int, heads: int, *, length: int = 1, **shared) -> None:
            super().__init__(width, heads, **shared)
            self.length = length

        def _penalty(self, call, out):
            return out.square().flatten(1).mean(1)

    monkeypatch.setitem(LAYERS, "surfaces", Leaky)
    plain, penalised = (train("text", attention=f"surfaces:length=2,penalty={x}") for x in (0, 1))
    assert plain.network.attentions[0].length == 2
    assert not same_weights(plain, penalised)
    assert plain.generate(count=2)
    with pytest.raises(InputError, match="horizon is for RFA layers"):
        plain.generate(horizon=2)
    assert "surfaces" in command(f"train images --attention surfaces --eval-limit 4 {SMALL_FLAGS}")


def test_rfa_has_its_own_optimiser_group():
    model = train("series", attention="sc-rfa/softmax", steps=1)
    optimiser = make_optimiser(model.network, model.settings)
    *_, group = optimiser.param_groups
    expected = model.network.attentions[0].dynamics_parameters()
    assert list(map(id, group["params"])) == list(map(id, expected))
    assert (group["rate"], group["betas"], group["eps"]) == (0.5, (0, 0.999), 1e-7)
    for parameter in model.network.parameters():
        parameter.grad = torch.ones_like(parameter)
    clip_gradients(model.network, optimiser, 1.0)
    assert torch.cat([p.grad for p in expected]).norm() == pytest.approx(1e-4, rel=1e-3)


def test_one_cycle():
    rates = [learning_rate(Settings.build(learning_rate=1), step, 100) for step in range(100)]
    assert (rates[0], rates[9], rates[-1]) == pytest.approx((0.1, 1, 0.01))
    assert rates[9:] == sorted(rates[9:], reverse=True)


def test_beside_rpc_a_vit_is_symmetric():
    layers = train("images", attention="rpc/softmax", steps=1).network.attentions
    assert [hasattr(layer, "q_proj") for layer in layers] == [False, False]


def test_the_paper_preset_yields_to_options():
    settings = TASKS["text"]._settings_type.build("paper", steps=5, layers=1)
    assert (settings.head_width, settings.layers, settings.epochs) == (64, 1, None)


@pytest.mark.parametrize("task", ["series", "forecast"])
def test_accumulation_gives_the_same_training(task):
    whole, parts = (train(task, accumulate=n, dropout=0).metrics for n in (1, 4))
    assert parts["train_loss"] == pytest.approx(whole["train_loss"], rel=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("attention", ["sc-rfa/rope", "agf/rpc"])
def test_mixed_precision_stays_near_float32(attention, precision):
    full = in_float32(attention, SMALL["steps"])
    mixed = train("series", attention=attention, precision=precision)
    assert not same_weights(full, mixed)
    assert mixed.metrics["train_loss"] == pytest.approx(full.metrics["train_loss"], rel=0.05)


def test_bfloat16_reaches_the_attention_on_a_cpu():
    seen = []

    def note(module, args, out):
        if isinstance(module, LAYERS["sc-rfa"]):
            seen.append(out.dtype)

    step = training_step("text", TEXT, length=8, precision="bfloat16", **SMALL)
    with torch.nn.modules.module.register_module_forward_hook(note):
        step()
    assert seen == [torch.bfloat16] * 2


def test_attention_dropout_repeats_with_the_seed():
    one, two, plain = (train("text", attention=a) for a in ["rope:dropout=0.5"] * 2 + ["rope"])
    assert same_weights(one, two)
    assert not same_weights(one, plain)


def allocated():
    """Bytes in use by malloc, which counts what the kernels and autograd hold too."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("x", ctypes.c_size_t * 10)]}
    )
    sizes = mallinfo().x
    return sizes[4] + sizes[7]  # mapped apart, and in the heaps


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not hasattr(ctypes.pythonapi, "mallinfo2"),
    reason="needs torch to allocate through glibc 2.33 or later",
)
@pytest.mark.parametrize("attention", ["sc-rfa/rope", "agf/rpc"])
def test_memory_does_not_grow_over_steps(attention):
    step = training_step("text", TEXT * 2, length=64, attention=attention, **SMALL | {"steps": 100})

    def growth():
        before = allocated()
        for _ in range(20):
            step()
        return allocated() - before

    growth()  # caches fill
    one_activation = SMALL["batch"] * 64 * SMALL["width"] * 4
    assert growth() < 5 * one_activation
    kept = []  # and one leaked activation a step would show

    def leak(module, args, out):
        if getattr(module, "out_features", 0) == 256:
            kept.append(args[0].detach())

    with torch.nn.modules.module.register_module_forward_hook(leak):
        assert growth() > 15 * one_activation


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["text", "series", "forecast", "images"])
def test_on_a_gpu(task):
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("torch finds no GPU")
    device = "cuda" if torch.cuda.is_available() else "mps"
    on_gpu, on_cpu = (train(task, device=d, dropout=0).metrics for d in (device, "cpu"))
    assert on_gpu["device"] == device
    assert on_gpu["train_loss"] == pytest.approx(on_cpu["train_loss"], rel=0.05)
