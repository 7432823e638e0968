"""Another library's attention mask, said in our options."""

import math
from typing import Any

from arrayattn._calls.data import check_kind
from arrayattn._routing.dispatch import backend_of
from arrayattn.layers._base import Layer
from arrayattn_backends.problems import Array

HIDDEN = -1e4  # a mechanism with no bias takes this, or anything below it, to hide a pair


def mask_options(
    layer: Layer, mask: Array, queries: int, keys: int, *, may_read: bool
) -> dict[str, Any]:
    """Options for `attend` that equal a mask which broadcasts to (batch, heads, queries, keys).

    The mask is boolean, with True to attend, or is added to the logits. Its values may show it to
    be just `causal` and a `key_mask`, which every mechanism takes and the kernels take fastest.
    Unless it `may_read` them, it does so only for a layer that has no other way.
    """
    backend = backend_of(mask=mask)
    xp, shape = backend.xp, tuple(mask.shape)
    check_kind(backend.kind(mask), "mask", mask, ["bool", "float"])
    if mask.ndim > 4 or not shape or shape[-1] != keys or (1, *shape)[-2] not in (1, queries):
        raise ValueError(f"the mask has shape {shape}; expected it to end in {(queries, keys)}")
    mask = xp.reshape(mask, (1, 1, 1, *shape)[-4:])
    if backend.kind(mask) == "float":
        if layer.takes("bias") and not may_read:
            return {"bias": mask}
        # Only −∞ is exactly a mask: a row that is −1e9 throughout still attends.
        hidden = mask <= (-math.inf if layer.takes("bias") else HIDDEN)
        # A learned bias is one even while it is zero.
        if getattr(mask, "requires_grad", False) or not xp.all(hidden | (mask == 0)):
            return _dense(layer, "bias", mask, "adds to the logits")
        mask = ~hidden
    if mask.shape[1] == mask.shape[2] == 1:
        return {"key_mask": mask[:, 0, 0]}
    if layer.takes("mask") and not may_read:
        return {"mask": mask}

    key_mask, device = xp.any(mask, axis=(1, 2)), backend.device(mask)
    padding = {} if xp.all(key_mask) else {"key_mask": key_mask}
    seen = key_mask[:, None, None, :]
    is_padding = xp.all(mask == seen)
    if is_padding and not layer.causal_only:  # with one real token, it may be causal as well
        return padding
    positions = xp.arange(keys - queries, keys, device=device)
    if xp.all(mask == (seen & (xp.arange(keys, device=device) <= positions[:, None]))):
        return {"causal": True, **padding}
    if is_padding:
        return {"causal": False, **padding}
    return _dense(layer, "mask", mask, "is neither causal nor padding")


def _dense(layer: Layer, option: str, mask: Array, fault: str) -> dict[str, Any]:
    if not layer.takes(option):
        raise ValueError(f"{type(layer).__name__} cannot take this mask, which {fault}")
    return {option: mask}
