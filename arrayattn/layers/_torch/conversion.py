"""Finding a torch model's attentions, and putting our mechanisms in them."""

import warnings
from typing import Any

from torch import nn

from arrayattn.layers._choices import Choice, Layers, parse_conversion
from arrayattn.layers._torch.hosts import ConvertedMultiheadAttention, ConvertedViTAttention
from arrayattn.layers._torch.module import TorchLayer

_HOSTS = (ConvertedMultiheadAttention, ConvertedViTAttention)
_TIMM_VITS = {"timm.layers.attention.Attention", "timm.models.vision_transformer.Attention"}
_TIMM_PARTS = {"qkv", "q_norm", "k_norm", "attn_drop", "norm", "gate", "proj", "proj_drop"}


def convert_model(model: nn.Module, attention: str | type[Any], layers: Layers) -> None:
    found = _attentions(model)
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no nn.MultiheadAttention and no attention of timm's to "
            "convert; for a Transformers model, use arrayattn.huggingface.convert"
        )
    plan, undropped = [], set()
    choices = parse_conversion(attention, len(found), layers)
    for (name, module), choice in zip(found.items(), choices, strict=True):
        if choice is not None:
            try:
                host = _host(module)
                shape = host.describe(module)
                if choice.layer.causal_only and host is ConvertedMultiheadAttention:
                    shape["causal"] = True  # only its calls can tell, so they are checked
                if shape["dropout"] and not choice.layer.takes("dropout"):
                    undropped |= set() if "dropout" in choice.options else {choice.name}
                    shape["dropout"] = 0.0
                plan.append((module, host, _mechanism(module, choice, shape)))
            except ValueError as error:
                raise ValueError(f"cannot convert {name or 'the model'}: {error}") from error
    for name in sorted(undropped):
        warnings.warn(
            f"{name} has no weights to drop, so the model's attention dropout no longer applies; "
            f"write {name}:dropout=0 to say so",
            stacklevel=3,
        )

    for module, host, mechanism in plan:
        # The module stays the same object, with its weights' names, hooks and ties.
        module.__class__ = host
        module.adopt(mechanism.train(module.training))


def _attentions(model: nn.Module) -> dict[str, Any]:
    """The self-attentions by name, with those that we will refuse, so that none is skipped."""
    modules = dict(model.named_modules())
    decoders = [x for x in modules.values() if isinstance(x, nn.TransformerDecoderLayer)]
    cross = {x.multihead_attn for x in decoders}
    return {name: x for name, x in modules.items() if _is_attention(x) and x not in cross}


def _is_attention(module: nn.Module) -> bool:
    if isinstance(module, (nn.MultiheadAttention, *_HOSTS)):
        return True
    kind = next((x for x in type(module).__mro__ if x.__module__.startswith("timm.")), None)
    if kind is None or "Pool" in kind.__name__:  # a pooling head attends from its own queries
        return False
    return any(hasattr(module, name) for name in ("fused_attn", "attn_drop"))


def _host(module: nn.Module) -> Any:
    kind = type(module)
    label = f"{kind.__module__}.{kind.__name__}"
    if isinstance(module, _HOSTS):
        raise ValueError("it has been converted already; give it `keep`")
    if "forward" in vars(module):
        raise ValueError("its forward has been replaced, and that would bypass the mechanism")
    if kind is nn.MultiheadAttention:
        return ConvertedMultiheadAttention
    if label not in _TIMM_VITS:
        raise ValueError(f"it is a {label}, whose forward we do not know; give it `keep`")
    own = (module.named_children(), module.named_parameters(recurse=False))
    for name in {name for parts in own for name, _ in parts} - _TIMM_PARTS:
        raise ValueError(f"this version of timm's attention has a {name}, which we do not know")
    if not hasattr(module, "q_norm"):
        raise ValueError("it is from a timm before 0.9")
    return ConvertedViTAttention


def _mechanism(module: nn.Module, choice: Choice, shape: dict[str, Any]) -> TorchLayer:
    weight = next(module.parameters())
    layer: TorchLayer = choice.build(
        **shape, projections=False, device=weight.device, dtype=weight.dtype
    )
    _host(module).check(module, layer)
    return layer
