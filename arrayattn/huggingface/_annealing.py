"""Take a blended model from its old attention to the new one alone."""

from typing import Any, TypeVar

import torch
import transformers

from arrayattn._calls.options import number
from arrayattn.huggingface._blend import BLENDS, blends, gate_of, progress_of, remove_gate
from arrayattn.huggingface._converted import freeze_unused_queries, mechanism_of
from arrayattn.layers._base import Layer

Model = TypeVar("Model", bound=transformers.PreTrainedModel)


def anneal(model: torch.nn.Module, progress: float) -> None:
    """Push a blended model's gates that far, from 0 to 1, towards the new attention.

    A head's gate is `progress + (1 − progress)·learned`. The model saves its progress with its
    weights. Under PEFT it is the active adapter's.
    """
    if number("progress", progress, least=0) > 1:
        raise ValueError(f"progress must be from 0 to 1, not {progress}")
    for module in _blended(model).values():
        progress_of(mechanism_of(module)).fill_(progress)


@torch.no_grad()
def blend_gates(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The new attention's share of each head, by the name of each blended module."""
    return {name: gate_of(mechanism_of(module)) for name, module in _blended(model).items()}


def unblend(model: Model) -> Model:
    """Drop the old attention and the gates, in place, after `anneal(model, 1)`. No output changes.

    The result is a plain converted model, which pays for one attention.
    """
    modules = _blended(model)
    has_adapter = hasattr(model, "peft_config")
    if has_adapter or not all(isinstance(x.mechanism, Layer) for x in modules.values()):
        raise ValueError(
            "this model has an adapter, which was made for the blend: call merge_and_unload first"
        )
    for name, module in modules.items():
        if (progress := progress_of(module.mechanism).item()) != 1:
            raise ValueError(
                f"{name} is annealed to {progress:.3g}, so its old attention still counts: call "
                "anneal(model, 1) first, and best train for a while after that"
            )
    configs = {id(module.config): module.config for module in modules.values()}
    owners = [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]
    if not configs.keys() <= {id(x.config) for x in owners}:
        raise TypeError("unblend takes a whole model, since one config describes all its layers")

    for module in modules.values():
        remove_gate(module.mechanism)
        delattr(module, BLENDS)
    for config in configs.values():
        config.arrayattn = {key: x for key, x in config.arrayattn.items() if key != "blend"}
    freeze_unused_queries(model)
    return model


def _blended(model: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a Transformers model, not {type(model).__name__}")
    found = {
        name: module
        for name, module in model.named_modules()
        if blends(module) and "original_module" not in name.split(".")  # which PEFT sets aside
    }
    if not found:
        raise ValueError("this model has no blend: that takes convert(..., blend=True)")
    return found
