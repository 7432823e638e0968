"""The layers as torch modules. Their weights load into the MLX ones, and back."""

from collections.abc import Mapping
from typing import Any, TypeVar

from arrayattn._routing.dispatch import backend_of
from arrayattn._support.optional import needs_extra
from arrayattn.layers import _definitions, _filters, _recurrences, _rules, _states
from arrayattn.layers._choices import with_own

with needs_extra("torch"):
    import torch

    # A saved torch.export program names the operators that this import registers.
    backend_of(x=torch.empty(0, device="cpu"))

from arrayattn.layers._torch.conversion import convert_model
from arrayattn.layers._torch.module import TorchLayer as _Module
from arrayattn.layers._torch.recipes import dynamics_parameters, parameter_groups, penalty

__all__ = [
    "LAYERS",
    "AGFAttention",
    "ALiBiAttention",
    "GLAAttention",
    "GatedDeltaAttention",
    "KDAAttention",
    "LinearAttention",
    "Mamba2Attention",
    "RFAAttention",
    "RPCAttention",
    "RoPEAttention",
    "RuleAttention",
    "SCRFAAttention",
    "ScaledAttention",
    "SoftmaxAttention",
    "StateAttention",
    "convert",
    "dynamics_parameters",
    "parameter_groups",
    "penalty",
]

_Model = TypeVar("_Model", bound=torch.nn.Module)


class SoftmaxAttention(_definitions.Softmax, _Module): ...


class RoPEAttention(_definitions.RoPE, _Module): ...


class ALiBiAttention(_definitions.ALiBi, _Module): ...


class LinearAttention(_definitions.Linear, _Module): ...


class RPCAttention(_definitions.RPC, _Module): ...


class ScaledAttention(_definitions.Scaled, _Module): ...


class AGFAttention(_definitions.AGF, _Module): ...


class RFAAttention(_filters.RFA, _Module): ...


class SCRFAAttention(_filters.SCRFA, _Module): ...


class GatedDeltaAttention(_recurrences.GatedDelta, _Module): ...


class KDAAttention(_recurrences.KDA, _Module): ...


class GLAAttention(_recurrences.GLA, _Module): ...


class Mamba2Attention(_recurrences.Mamba2, _Module): ...


class RuleAttention(_rules.ScoreRuleLayer, _Module): ...


class StateAttention(_states.StateRuleLayer, _Module): ...


LAYERS: dict[str, type[Any]] = {
    layer._name: layer for layer in _Module.__subclasses__() if hasattr(layer, "_name")
}


def convert(
    model: _Model, attention: str | type[Any], *, layers: Mapping[str, type[Any]] | None = None
) -> _Model:
    """Put our mechanisms in a model of `nn.MultiheadAttention`s, or in timm's ViT, in place.

    The projections keep their weights and names. A model that cannot be converted is left whole.

    Args:
        attention: an entry for each attention in the order of `model.modules()`, of which the last
            repeats: "rpc:iterations=6/keep", where `keep` leaves one alone. Or a layer class.
        layers: your own layer classes, by the names that `attention` uses.
    """
    convert_model(model, attention, with_own(LAYERS, layers))
    return model
