"""A converted model under FSDP, on two gloo processes over loopback, against one process."""

from datetime import timedelta

import pytest
import torch
from torch import distributed, nn

import arrayattn as aa
from arrayattn.layers.torch import RuleAttention, SCRFAAttention, convert, parameter_groups, penalty
from tests.compare import assert_close
from tests.processes import on_two_processes

ATTENTION = "sc-rfa:learn_omega=true/agf/rpc/scaled/alibi"


def build():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(12, 3, 8, 0.0, batch_first=True, dtype=torch.float64)
    return convert(nn.TransformerEncoder(block, 5, enable_nested_tensor=False), ATTENTION)


def train(model, rows):
    generator = torch.Generator().manual_seed(1)
    x, target = torch.randn(2, 4, 6, 12, generator=generator, dtype=torch.float64)[:, rows]
    padding = (torch.arange(6) >= torch.tensor([[6], [3], [4], [5]]))[rows]
    # Adam would hide a gradient of the wrong size.
    optimiser = torch.optim.SGD(parameter_groups(model, 0.1))
    for _ in range(3):
        optimiser.zero_grad()
        out = model(x, src_key_padding_mask=padding)
        ((out - target).square().mean() + penalty(model)).backward()
        optimiser.step()


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh("cpu", (2,))
    for module in (model.layers[1].self_attn, *model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


@aa.score_rule
def turned(xp, pair):
    return pair.score


class Turned(RuleAttention):
    rule = turned
    operands = {"omega": [1.3, 0.77]}  # noqa: RUF012


def rotating_layers():
    torch.manual_seed(0)
    rfa = SCRFAAttention(8, 2, causal=True, learn_omega=True, decay=False)
    return [rfa, Turned(8, 2, causal=True, rotate_values=True)]


def far_apart(layer, dtype):
    """The outputs, and ω's gradient, after a step that moves ω by less than bfloat16 can tell."""
    x = torch.randn(1, 6, 8, generator=torch.Generator().manual_seed(1)).to(dtype)
    for _ in range(2):
        layer.zero_grad()
        out = layer(x, times=1000 * torch.arange(6)).float()
        out.sum().backward()
        with torch.no_grad():
            layer.raw_omega.add_(5e-4)
    gradient = layer.raw_omega.grad
    return out.detach(), gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


def in_mixed_precision(layer):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = distributed.init_device_mesh("cpu", (2,))
    fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return far_apart(layer, torch.bfloat16)


def whole(model):
    weights = model.state_dict().items()
    return {key: x.full_tensor() if hasattr(x, "full_tensor") else x for key, x in weights}


def work(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    trained = shard(build())
    train(trained, slice(2 * rank, 2 * rank + 2))
    with torch.device("meta"):
        started = build()
    for block in shard(started).to_empty(device="cpu").layers:
        block.self_attn.mechanism.reset_parameters()
    mixed = list(map(in_mixed_precision, rotating_layers()))
    torch.save((whole(trained), whole(started), mixed), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("shards")
    on_two_processes(work, tmp_path)
    return torch.load(tmp_path / "0.pt")


def test_mixed_precision_does_not_round_a_learned_omega(sharded):
    for layer, found in zip(rotating_layers(), sharded[2], strict=True):
        for ours, exact in zip(found, far_apart(layer, torch.float32), strict=True):
            assert_close(ours, exact, 3e-2)


def test_an_omega_that_was_rounded_in_another_way_is_refused_or_widened():
    x = torch.ones(1, 3, 8)
    for layer in rotating_layers():
        layer.load_state_dict({"raw_omega": layer.raw_omega.bfloat16()}, strict=False, assign=True)
        assert layer(x).isfinite().all()
        layer.raw_omega.data = layer.raw_omega.data.bfloat16()
        with pytest.raises(TypeError, match=r"rounded to torch\.bfloat16"):
            layer(x)


def test_two_shards_train_as_one_process_does(sharded):
    trained, started, _ = sharded
    model = build()
    for key, start in model.state_dict().items():
        if ".mechanism." in key and "s_proj" not in key:
            assert torch.equal(started[key], start), key
            assert key.endswith(("raw_mu", "slopes")) or not torch.equal(trained[key], start), key
    train(model, slice(None))
    torch.testing.assert_close(trained, model.state_dict(), rtol=1e-9, atol=1e-12)
