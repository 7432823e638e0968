"""Put the recurrent layers of a stock Transformers model on our engine.

Such a layer's `forward` calls its convolution and its recurrence by global names. A fused layer
runs that same code with a copy of those globals, in which the names are ours. So the projections,
gates, norms and cache stay Transformers' own, and no other model sees a change.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from transformers.integrations.accelerate import force_accelerate_hooks, keep_accelerate_hooks

from arrayattn.huggingface._packing import marked_starts, separate_documents
from arrayattn.huggingface._recurrences import convolve, delta_rule, mamba2_scan, no_shortcut
from arrayattn.huggingface._versions import require_supported

Model = TypeVar("Model", bound=torch.nn.Module)
StandIns = dict[str, Callable[..., Any]]

_GATED_DELTA: StandIns = {
    "causal_conv1d_forward": convolve,
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
}
_KDA: StandIns = {
    "causal_conv1d_forward": convolve,
    "chunk_kimi_delta_attention": delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
}
_MAMBA_2: StandIns = {
    "causal_conv1d_forward": convolve,
    "mamba2_scan_forward": mamba2_scan,
    "mamba2_split_conv1d_scan_combined": no_shortcut,
}


class RecurrentFamily(NamedTuple):
    layer: str  # the class of the family's recurrent layers
    stand_ins: StandIns
    packs: bool = True  # whether its other layers can keep documents apart


RECURRENT = {
    "lara_mini": RecurrentFamily("LaraMiniGatedDeltaNet", _GATED_DELTA),
    "olmo_hybrid": RecurrentFamily("OlmoHybridGatedDeltaNet", _GATED_DELTA),
    "qwen3_5": RecurrentFamily("Qwen3_5GatedDeltaNet", _GATED_DELTA),
    "qwen3_5_moe": RecurrentFamily("Qwen3_5MoeGatedDeltaNet", _GATED_DELTA),
    "qwen3_next": RecurrentFamily("Qwen3NextGatedDeltaNet", _GATED_DELTA),
    "qwen4": RecurrentFamily("Qwen4TextGatedDeltaNet", _GATED_DELTA, packs=False),
    "qwen4_exp": RecurrentFamily("Qwen4ExpTextGatedDeltaNet", _GATED_DELTA, packs=False),
    "qwen4_moe": RecurrentFamily("Qwen4MoeTextGatedDeltaNet", _GATED_DELTA, packs=False),
    "bailing_hybrid": RecurrentFamily("BailingHybridDeltaAttention", _KDA),
    "glm5_next": RecurrentFamily("Glm5NextTextLinearAttention", _KDA, packs=False),
    "kimi_linear": RecurrentFamily("KimiLinearDeltaAttention", _KDA),
    "bamba": RecurrentFamily("BambaMixer", _MAMBA_2),
    "falcon_h1": RecurrentFamily("FalconH1Mixer", _MAMBA_2),
    "granitemoehybrid": RecurrentFamily("GraniteMoeHybridMambaLayer", _MAMBA_2),
    "mamba2": RecurrentFamily("Mamba2Mixer", _MAMBA_2),
    "nemotron_h": RecurrentFamily("NemotronHMamba2Mixer", _MAMBA_2),
    "zamba2": RecurrentFamily("Zamba2MambaMixer", _MAMBA_2),
}
_MAMBA_1 = ("falcon_mamba", "jamba", "mamba", "zamba")
_BY_CLASS = {
    (f"transformers.models.{name}.modeling_{name}", family.layer): name
    for name, family in RECURRENT.items()
}
_HOOKED = "_arrayattn_separates_documents"
_forwards: dict[str, Callable[..., Any]] = {}  # by family


def fuse(model: Model) -> Model:
    """Run a model's Gated DeltaNet, KDA or Mamba-2 layers on our engine, in place, and return it.

    The weights, the config and the cache stay as they are, so it saves as a stock model. It also
    keeps the documents of a packed batch apart. A model that is refused is left whole.
    """
    require_supported()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a Transformers model, not {type(model).__name__}")
    found = list(_recurrent_layers(model, None))
    if not found:
        raise _has_none(model)
    forwards = [FusedForward(layer, name) for layer, name, _ in found]

    with keep_accelerate_hooks(model):
        for forward in forwards:
            forward.layer.forward = forward
    for _, name, host in found:
        if _HOOKED not in vars(host):
            parameters = inspect.signature(type(host).forward).parameters.values()
            _, *names = (x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
            hook = partial(separate_documents, tuple(names), RECURRENT[name].packs)
            host.register_forward_pre_hook(hook, with_kwargs=True)
            setattr(host, _HOOKED, True)
    return model


class FusedForward:
    """One layer's `forward`. A copy or a pickle of the layer gets one of its own."""

    def __init__(self, layer: Any, family: str) -> None:
        self.__setstate__({"layer": layer, "family": family})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.layer, self.family = state["layer"], state["family"]
        if self.family not in _forwards:
            _forwards[self.family] = _with_stand_ins(self.family)

    def __call__(
        self, hidden_states: torch.Tensor, cache: Any = None, *args: Any, **keywords: Any
    ) -> Any:
        cache = keywords.pop("cache_params", cache)
        starts = marked_starts(keywords, hidden_states)
        if starts is not None:
            if cache is not None:
                raise ValueError("a packed batch has no cache: pass use_cache=False")
            keywords["seq_idx"] = starts.cumsum(-1)
        return _forwards[self.family](self.layer, hidden_states, cache, *args, **keywords)


def _with_stand_ins(name: str) -> Any:
    family = RECURRENT[name]
    source = getattr(getattr(transformers.models, name), f"modeling_{name}")
    stock = inspect.unwrap(getattr(source, family.layer).forward)
    if missing := sorted(family.stand_ins.keys() - {*stock.__code__.co_names}):
        raise NotImplementedError(
            f"{family.layer} does not call {missing[0]} in Transformers "
            f"{transformers.__version__}, so fuse cannot take its place"
        )
    # With the module's name, torch.compile would look the globals up in the module.
    scope = {key: x for key, x in stock.__globals__.items() if key != "__name__"}
    # torch.compile also keeps its graphs by code object, so ours is a new one.
    code = stock.__code__.replace(co_name="fused_forward")
    forward = FunctionType(
        code, scope | family.stand_ins, None, stock.__defaults__, stock.__closure__
    )
    return force_accelerate_hooks("conv1d")(forward)


def _recurrent_layers(module: torch.nn.Module, host: Any) -> Any:
    """Each with its family, and the innermost Transformers model that holds it."""
    host = module if isinstance(module, transformers.PreTrainedModel) else host
    for stock in type(module).__mro__:
        name = _BY_CLASS.get((stock.__module__, stock.__name__))
        if name is None:
            continue
        if host is None:
            raise TypeError(f"fuse takes the Transformers model that holds this {stock.__name__}")
        if type(module).forward is not vars(stock)["forward"]:
            raise NotImplementedError(
                f"{type(module).__name__} has its own forward, and fuse knows {stock.__name__}'s"
            )
        yield module, name, host
    for child in module.children():
        yield from _recurrent_layers(child, host)


def _has_none(model: torch.nn.Module) -> Exception:
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind in _MAMBA_1:
        return NotImplementedError(
            f"fuse cannot take {kind}: Mamba-1 decays each entry of its state at a rate of its "
            "own, and our engine has one rate for each row"
        )
    return NotImplementedError(
        f"this {kind} model has no layer that fuse takes, which are Transformers' own recurrent "
        f"layers of {', '.join(sorted(RECURRENT))}"
    )
