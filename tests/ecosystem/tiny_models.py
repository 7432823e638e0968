"""Small random Transformers models, and inputs for them."""

import warnings

import numpy as np
import torch
import transformers

import arrayattn as aa
from arrayattn import huggingface
from arrayattn.layers import PerToken
from arrayattn.layers.torch import RuleAttention
from tests.compare import assert_close

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SHARED_HEADS = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "llama": SHARED_HEADS,
    "mistral": SHARED_HEADS | {"sliding_window": 4},
    "bert": SIZES | {"intermediate_size": 32},
    "t5": SIZES | {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2},
    "bloom": SIZES,
    "gemma": SHARED_HEADS | {"head_dim": 8},
    "gemma4_text": SHARED_HEADS
    | {"head_dim": 8, "global_head_dim": 8, "sliding_window": 4, "vocab_size_per_layer_input": 50}
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma2": SHARED_HEADS | {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.2},
    "gpt_oss": SHARED_HEADS | {"head_dim": 8, "num_local_experts": 4, "sliding_window": 4},
    "qwen2": SHARED_HEADS
    | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "vit": SIZES | {"intermediate_size": 32, "image_size": 8, "patch_size": 4},
}
DECODERS = ["gpt2", "llama", "mistral"]
TOKENS = torch.from_numpy(np.random.default_rng(0).integers(3, 50, (2, 9)))
LEFT_PADDED = torch.arange(9) >= torch.tensor([[0], [3]])


def tiny(kind, attention="eager", **changes):
    """A small random model, with weights large enough for its attention to matter."""
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    settings = CONFIGS[kind] | special | {"initializer_range": 0.2} | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    is_encoder = kind in ("bert", "t5", "vit") and not settings.get("is_decoder")
    auto = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=attention).eval()


def assert_same(ours, stock):
    assert_close(ours.detach(), stock.detach(), 2e-5)


@aa.score_rule(gate="key")
def gated(xp, pair, gate):
    return pair.score + gate


class Gated(RuleAttention):
    """A user's own layer, which reads the tokens beside their heads."""

    rule = gated
    operands = {"gate": PerToken(lambda xp, z: xp.tanh(z))}  # noqa: RUF012


@aa.score_rule(rate="head")
def fading(xp, pair, rate):
    return pair.score - rate * xp.abs(pair.lag)


class Fading(RuleAttention):
    rule = fading
    operands = {"rate": 0.0}  # noqa: RUF012


@aa.score_rule(table="lag")
def tabled(xp, pair, table):
    return pair.score + table


class Tabled(RuleAttention):
    rule = tabled
    operands = {"table": np.zeros(9)}  # noqa: RUF012


@aa.score_rule(before="query", upto="key")
def forgetting(xp, pair, before, upto):
    return pair.score + (before - upto)


class Forgetting(RuleAttention):
    rule = forgetting
    operands = dict.fromkeys(["before", "upto"], PerToken(lambda xp, z: -(z**2), cumulative=True))


@aa.score_rule(rate="head")
def indexed(xp, pair, rate):
    """It reads a position, and a difference of two."""
    return pair.score + xp.cos(pair.key_index * 1.0) - rate * (pair.query_index - pair.key_index)


class Indexed(RuleAttention):
    rule = indexed
    operands = {"rate": 0.5}  # noqa: RUF012


@aa.score_rule(table="lag", heat="query")
def heated(xp, pair, table, heat):
    return heat * (pair.score + table) - 0.3 * xp.abs(pair.lag)


class Heated(RuleAttention):
    rule = heated
    operands = {"table": np.arange(9) % 3, "heat": PerToken(start=1.0)}  # noqa: RUF012


OWN = {"gated": Gated, "fading": Fading, "tabled": Tabled, "forgetting": Forgetting}
OWN |= {"indexed": Indexed, "heated": Heated}


def converted(kind, attention, blend=False, **changes):
    """A tiny model with mechanisms that have moved from their starting values."""
    plain = {"scale_attn_by_inverse_layer_idx": False} if kind == "gpt2" else {}
    with warnings.catch_warnings(action="ignore"):
        model = huggingface.convert(
            tiny(kind, **plain | changes), attention, layers=OWN, blend=blend, describe=False
        )
    for name, weight in model.named_parameters():
        if ".mechanism." in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model
