"""The gate between a converted layer's old attention and its new one.

Its arrays are the mechanism's, so whatever trains, saves or copies that does the same for them.
"""

from typing import Any

import numpy as np
import torch

BLENDS = "_arrayattn_blends"
_LEARNED, _PROGRESS = "blend_gate", "blend_progress"


def blends(module: torch.nn.Module) -> bool:
    return BLENDS in vars(module)


def add_gate(layer: Any, heads: int) -> None:
    layer._add_array(_LEARNED, np.zeros(heads), learned=True)
    layer._add_array(_PROGRESS, np.zeros(1), learned=False)


def remove_gate(layer: Any) -> None:
    for name in (_LEARNED, _PROGRESS):
        delattr(layer, name)
        del layer._starts[name]


def progress_of(layer: Any) -> torch.Tensor:
    progress: torch.Tensor = getattr(layer, _PROGRESS)
    return progress


def gate_of(layer: Any) -> torch.Tensor:
    """The new attention's share of each head. It has no clamp, where its gradient would die."""
    learned = getattr(layer, _LEARNED)
    if hasattr(learned, "full_tensor"):  # FSDP has sharded it
        learned = learned.full_tensor()
    gate: torch.Tensor = 1 - (1 - learned) * (1 - progress_of(layer))
    return gate


def mixed(layer: Any, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Of two (B, H, N, ...) arrays. A gate of 0 or 1 gives exactly one of them."""
    return torch.lerp(old.to(new.dtype), new, gate_of(layer).to(new.dtype)[:, None, None])


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """The model's own RoPE, which pairs the halves of a head, from its (B, N, D) tables."""
    first, second = x.chunk(2, dim=-1)
    return (x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)
