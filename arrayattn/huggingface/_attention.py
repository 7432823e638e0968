"""Our entry in Transformers' table of attention functions."""

from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from arrayattn import softmax_attention
from arrayattn._calls.options import implementation
from arrayattn.analysis import attention_weights
from arrayattn.huggingface import _converted
from arrayattn.huggingface._capture import RECORDER
from arrayattn.huggingface._masks import build_mask
from arrayattn.huggingface._models import NAMES, refuse_unsupported
from arrayattn.huggingface._options import (
    mask_options,
    packed_segments,
    with_dropout,
    with_segments,
)
from arrayattn.huggingface._versions import require_supported


def register(impl: str = "auto") -> str:
    """Make our attention known to Transformers, and return the name for `attn_implementation`."""
    require_supported()
    return add_to_tables(implementation(impl))


def add_to_tables(impl: str) -> str:
    name = NAMES[impl]
    AttentionInterface.register(name, partial(_attend, impl))
    # Without a mask function of the same name, Transformers passes no mask at all.
    AttentionMaskInterface.register(name, build_mask)
    return name


def _attend(
    impl: str,
    module: Any,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    refuse_unsupported(module, others)
    has_own_cache = _converted.has_own_cache(module)
    held = _converted.masked_keys(attention_mask, key) if has_own_cache else key.shape[-2]
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options, keys = mask_options(attention_mask, query, held, causal, sliding_window)
    if cu_seq_lens_q is not None:
        options = with_segments(options, packed_segments(query, keys, cu_seq_lens_q, cu_seq_lens_k))
    if position_bias is not None:
        bias = position_bias[..., :keys]
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    given = {"softcap": softcap, "sinks": s_aux}
    options |= {"scale": scaling} | {name: x for name, x in given.items() if x is not None}
    wants_weights = bool(output_attentions or others.get(_converted.WANTS_WEIGHTS))

    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        # Rotations leave q and k in float32 beside a narrow v.
        narrow = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(narrow), key.to(narrow), value.to(narrow)
    if keys < key.shape[-2]:
        key, value = key[..., :keys, :], value[..., :keys, :]
    if _converted.is_converted(module):
        options["dropout"] = dropout
        heads = query, key, value
        out, weights = _converted.attend(module, heads, options, others, wants_weights, impl)
    else:
        options = with_dropout(options, dropout, query)
        if hasattr(module, RECORDER):
            getattr(module, RECORDER)(query, key, value, **options)
        out, weights = softmax_attention(query, key, value, impl=impl, **options), None
        if wants_weights:
            weights = attention_weights(softmax_attention, query, key, value, **options)
    if weights is not None:
        weights = torch.nn.functional.pad(weights, (0, held - keys))
    return out.transpose(1, 2).contiguous(), weights
