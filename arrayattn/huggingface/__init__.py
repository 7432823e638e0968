"""Our attention inside Hugging Face Transformers.

from arrayattn import huggingface

model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=huggingface.register())
with huggingface.capture(model) as calls:
    model(**inputs)

huggingface.convert(model, "sc-rfa").save_pretrained(folder)
model = huggingface.load(folder)

huggingface.fuse(AutoModelForCausalLM.from_pretrained(name_of_a_recurrent_model))
"""

from arrayattn._support.optional import needs_extra

with needs_extra("huggingface"):
    import torch  # noqa: F401
    import transformers  # noqa: F401

from arrayattn.huggingface._annealing import anneal, blend_gates, unblend
from arrayattn.huggingface._attention import register
from arrayattn.huggingface._capture import AttentionCall, capture
from arrayattn.huggingface._conversion import convert
from arrayattn.huggingface._fusion import fuse
from arrayattn.huggingface._loading import load

__all__ = [
    "AttentionCall",
    "anneal",
    "blend_gates",
    "capture",
    "convert",
    "fuse",
    "load",
    "register",
    "unblend",
]
