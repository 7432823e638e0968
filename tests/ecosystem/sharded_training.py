"""Train a converted model under FSDP on two gloo processes, and save it in the given folder."""

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

from arrayattn import huggingface
from arrayattn.layers.torch import penalty
from tests.ecosystem.tiny_models import LEFT_PADDED, TOKENS, converted


def new_model():
    model = converted("llama", "sc-rfa/agf/rpc/scaled", blend=True, num_hidden_layers=4)
    huggingface.anneal(model, 0.5)
    return model.double().train()


def train(model, rows):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        logits = model(TOKENS[rows], LEFT_PADDED[rows]).logits
        (logits[:, 3:].square().mean() + 0.1 * penalty(model)).backward()
        optimiser.step()


def work(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model, mesh = new_model(), distributed.init_device_mesh("cpu", (2,))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    train(model, slice(rank, rank + 1))
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    model.save_pretrained(folder / "model", state_dict=whole)
    distributed.destroy_process_group()
