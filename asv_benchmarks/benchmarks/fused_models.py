"""Stock Transformers models of two layers, with and without `huggingface.fuse`."""

import copy
from typing import Any

from ._measure import QUICK, Work, added_host_memory
from ._ratio import Ratio
from ._workloads import PASSES, assert_close

LENGTH = 64 if QUICK else 1024
LIMITS = {"Qwen3.5": 0.8, "Kimi-Linear": 0.2, "Mamba-2": 0.6}

_SIZES = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "use_cache": False}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "intermediate_size": 512}
_HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 4}
_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5": (
        "qwen3_5_text",
        _HYBRID | {"head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 4},
    ),
    "Kimi-Linear": (
        "kimi_linear",
        _HYBRID
        | {"linear_num_heads": 4, "mlp_layer_types": ["dense"] * 2}
        | {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
    ),
    "Mamba-2": ("mamba2", {"num_heads": 4, "head_dim": 128, "n_groups": 1}),
}


def _works(name: str, passes: str) -> tuple[Work, Work]:
    """The fused model's and the stock one's. Each gives the logits, and any gradients."""
    try:
        import torch
        import transformers

        from arrayattn.huggingface import fuse
    except ImportError as error:
        raise NotImplementedError(str(error)) from error
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    kind, settings = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **settings)
    stock = transformers.AutoModelForCausalLM.from_config(config).train(passes != "forward")
    tokens = torch.randint(3, 256, (1, LENGTH))

    def work(model: Any) -> Work:
        def with_backward() -> list[Any]:
            out = model(tokens, labels=tokens)
            return [out.logits.detach(), *torch.autograd.grad(out.loss, [*model.parameters()])]

        if passes == "forward":
            return torch.no_grad()(lambda: [model(tokens).logits])
        return with_backward

    return work(fuse(copy.deepcopy(stock))), work(stock)


class FusedTime(Ratio):
    params = (list(LIMITS), PASSES)
    param_names = ("family", "passes")
    budget = 6.0

    def setup(self, name: str, passes: str) -> None:
        self.limit = LIMITS[name]
        self.work, self.baseline = _works(name, passes)
        for found, expected in zip(self.work(), self.baseline(), strict=True):
            assert_close(found.numpy(), expected.numpy(), 1e-3)


class FusedMemory:
    params = (list(LIMITS), PASSES, ["fused", "stock"])
    param_names = ("family", "passes", "model")
    unit = "bytes"

    def setup(self, name: str, passes: str, model: str) -> None:
        self.work = _works(name, passes)[model == "stock"]

    def track_added_peak(self, *case: str) -> int:
        return added_host_memory(self.work)
