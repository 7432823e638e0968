"""What we know of Transformers' models, and which of them we refuse."""

import inspect
import sys
from functools import cache
from typing import Any, NamedTuple

import torch

NAMES = {"auto": "arrayattn", "portable": "arrayattn_portable", "fused": "arrayattn_fused"}


class Family(NamedTuple):
    attention: str  # the class of its self-attention modules
    head_width: str  # their attribute for it
    query: str | None  # their query projection, where it is a module of its own
    dropout: str  # the config's field for their dropout
    has_rope: bool  # or else position embeddings, which conversion leaves alone


# The families that `convert` takes. Each hands its mask to the attention function untouched.
FAMILIES = {
    "gpt2": Family("GPT2Attention", "head_dim", None, "attn_pdrop", False),
    "llama": Family("LlamaAttention", "head_dim", "q_proj", "attention_dropout", True),
    "mistral": Family("MistralAttention", "head_dim", "q_proj", "attention_dropout", True),
    "qwen2": Family("Qwen2Attention", "head_dim", "q_proj", "attention_dropout", True),
    "bert": Family(
        "BertSelfAttention", "attention_head_size", "query", "attention_probs_dropout_prob", False
    ),
    "vit": Family("ViTAttention", "head_dim", "q_proj", "attention_probs_dropout_prob", False),
}

_BACKENDS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
# It stands in for a mask, although no eager attention takes it.
_SELECTS_KEYS = "block_indices"


def refuse_unsupported(part: object, keywords: dict[str, Any]) -> None:
    """Refuse the model that this config or module is part of, unless we can stand in for it.

    `keywords` are those of an attention call that we have no use for. Models hand every keyword
    of their `forward` down, so they are ignored, as SDPA does, unless they are about attention.
    """
    source = type(part).__module__.replace(".configuration_", ".modeling_")
    lack, about_attention = _constant_survey(source)
    if lack:
        raise NotImplementedError(f"arrayattn cannot serve the models of {source}: they {lack}")
    unknown = [name for name in about_attention if keywords.get(name) is not None]
    if unknown:
        raise NotImplementedError(
            f"the model passes {', '.join(unknown)} to its attention, which arrayattn does not "
            "support: use attn_implementation='eager'"
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_survey(source: str) -> tuple[str, tuple[str, ...]]:
    return _survey(source) if source in sys.modules else ("", (_SELECTS_KEYS,))


@cache
def _survey(source: str) -> tuple[str, tuple[str, ...]]:
    """What the models of a source file lack, and the keywords that their own attention takes."""
    contents = vars(sys.modules[source])
    eager = [x for name, x in contents.items() if name.endswith("eager_attention_forward")]
    keywords = {name for function in eager for name in inspect.signature(function).parameters}
    classes = [x for x in contents.values() if isinstance(x, type)]
    lack = ""
    if ".modeling_" in source and "ALL_ATTENTION_FUNCTIONS" not in contents:
        lack = "do not use Transformers' attention interface"
    elif ".modeling_" in source and not any(getattr(x, b, 0) for x in classes for b in _BACKENDS):
        lack = "support no attention but their own: not SDPA, nor flash or flex attention"
    return lack, (*sorted(keywords), _SELECTS_KEYS)
