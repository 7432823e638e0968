"""Put our mechanisms into a Transformers model."""

import copy
import gc
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import transformers

from arrayattn._calls.options import flag
from arrayattn.huggingface._adapters import watch
from arrayattn.huggingface._attention import add_to_tables
from arrayattn.huggingface._blend import BLENDS, add_gate
from arrayattn.huggingface._converted import (
    OWN_DROPOUT,
    REPLACES_ROPE,
    ask_for_weights,
    before_forward,
    freeze_unused_queries,
    is_converted,
    lacks_window,
    note_call,
)
from arrayattn.huggingface._models import FAMILIES, NAMES, Family
from arrayattn.huggingface._versions import require_supported
from arrayattn.layers._choices import Choice, by_layer, parse_conversion, with_own
from arrayattn.layers.torch import LAYERS

Model = TypeVar("Model", bound=transformers.PreTrainedModel)

FORMAT = 2  # of the config's "arrayattn" entry, and of the names of the weights that we add
# A saved config with these makes stock loading fail, with this text in the error. Callers often
# override the first. The buffer shows in the load report of weights that lost their config.
_STOCK_LOADING_STOPS_AT = ("attn_implementation", "experts_implementation")
_ADVICE = "converted by arrayattn: open it with arrayattn.huggingface.load"
MARK = "needs_arrayattn_huggingface_load"

add_to_tables("auto")  # for a converted model that is unpickled in a new process
torch.nn.modules.module.register_module_module_registration_hook(watch)


def convert(
    model: Model,
    attention: str | type,
    *,
    layers: Mapping[str, type] | None = None,
    blend: bool = False,
    describe: bool = True,
) -> Model:
    """Give the self-attention layers of a model other mechanisms, in place, and return it.

    The projections keep their weights. A layer class that `knows_positions` replaces the model's
    RoPE. A model that cannot be converted is left whole.

    Args:
        model: a GPT-2, Llama, Mistral, Qwen2, BERT or ViT model, with its head if it has one.
        attention: an entry for each layer, of which the last repeats: "rpc:iterations=6/keep",
            where `keep` leaves one alone. Or a layer class.
        layers: your own layer classes, by the names that `attention` uses.
        blend: keep the old attention too, behind a learned gate for each head, so that the model
            starts at its old outputs. See `anneal` and `unblend`.
        describe: print to stderr which mechanism and which positions each layer got.
    """
    require_supported()
    notes, undropped = install(model, attention, layers, flag("blend", blend))
    for outer in _with_heads_around(model):  # whose config is the one that gets saved
        outer.config = model.config
    if describe:
        print("\n  ".join([f"Converted {type(model).__name__}", *by_layer(notes)]), file=sys.stderr)
    for name in undropped:
        warnings.warn(
            f"{name} has no weights to drop, so the model's attention dropout no longer applies; "
            f"write {name}:dropout=0 to say so",
            stacklevel=2,
        )
    return model


def install(
    model: Any,
    attention: str | type,
    own: Mapping[str, type] | None,
    blend: bool,
    without_rope: Sequence[int] | None = None,
) -> tuple[list[str], list[str]]:
    """Convert the model. Gives a note on each layer, and the mechanisms that lose its dropout.

    `without_rope` is a folder's record of the layers where the mechanism replaced the model's RoPE.
    """
    modules = _self_attentions(model)
    choices = parse_conversion(attention, len(modules), with_own(LAYERS, own))
    family = FAMILIES[model.config.model_type]
    if without_rope is None:
        knowing = [index for index, x in enumerate(choices) if x and x.layer.knows_positions]
        without_rope = knowing if family.has_rope else []
    # Nothing changes until every layer has been built.
    plan = [
        (module, choice, _mechanism(model, module, choice))
        for module, choice in zip(modules, choices, strict=True)
        if choice is not None
    ]

    shared = model.config  # other models may have been built from the same object
    config = copy.deepcopy(shared)
    for part in model.modules():
        if vars(part).get("config") is shared:
            vars(part)["config"] = config
    if config._attn_implementation not in NAMES.values():
        config._attn_implementation = NAMES["auto"]
    text = attention if isinstance(attention, str) else _saved_name(plan[0][1])
    entry = {"format": FORMAT, "attention": text, "without_rope": list(without_rope)}
    config.update({"arrayattn": entry | ({"blend": True} if blend else {})})
    config.update(dict.fromkeys(_STOCK_LOADING_STOPS_AT, _ADVICE))

    undropped = set()
    has_dropout = getattr(config, family.dropout) > 0
    for module, choice, mechanism in plan:
        if blend:
            add_gate(mechanism, config.num_attention_heads)
            setattr(module, BLENDS, True)
        module.mechanism = mechanism.train(module.training)
        module.register_buffer(MARK, torch.tensor(True, device=_device(module)))
        module.register_forward_pre_hook(before_forward, with_kwargs=True)
        setattr(module, REPLACES_ROPE, modules.index(module) in without_rope)
        setattr(module, OWN_DROPOUT, "dropout" in choice.options or mechanism.dropout > 0)
        if has_dropout and not (mechanism.takes("dropout") or getattr(module, OWN_DROPOUT)):
            undropped.add(choice.name)
    model.base_model.register_forward_pre_hook(note_call, with_kwargs=True)
    for part in model.modules():
        if isinstance(part, transformers.GPT2Model):
            part.register_forward_pre_hook(ask_for_weights, with_kwargs=True)
    freeze_unused_queries(model)
    notes = [_note(x, family, index in without_rope) for index, x in enumerate(choices)]
    if blend:
        notes = [f"{x}, blended with its old attention" if x != "kept" else x for x in notes]
    return notes, sorted(undropped)


def _with_heads_around(model: Any) -> list[Any]:
    """Transformers' own models that add a head to this one. A module has no link to its parent."""
    if model.base_model is not model:
        return []
    kind = model.config.model_type
    alive = (x for x in gc.get_objects() if issubclass(type(x), transformers.PreTrainedModel))
    of_family = (x for x in alive if type(x).__module__.endswith(f".modeling_{kind}"))
    return [x for x in of_family if model in vars(x).get("_modules", {}).values()]


def _note(choice: Choice | None, family: Family, replaces_rope: bool) -> str:
    if choice is None:
        return "kept"
    positions = "RoPE" if family.has_rope else "position embeddings"
    if replaces_rope:
        return f"{choice.name}, with its own positions in place of the model's RoPE"
    own = "its own positions and " * choice.layer.knows_positions
    return f"{choice.name}, with {own}the model's {positions}"


def _saved_name(choice: Choice) -> str:
    """A user's class may be called RPC, and must not come back as ours."""
    is_taken = choice.name == "keep" or LAYERS.get(choice.name, choice.layer) is not choice.layer
    return f"own-{choice.name}" if is_taken else choice.name


def _self_attentions(model: Any) -> list[Any]:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a Transformers model, not {type(model).__name__}: convert before you "
            "wrap it, and use arrayattn.layers.torch.convert for other models"
        )
    kind = model.config.model_type
    if kind not in FAMILIES:
        raise NotImplementedError(f"convert takes {', '.join(FAMILIES)} models, not {kind}")
    if any(map(is_converted, model.modules())):
        raise ValueError("this model is already converted")
    if hasattr(model, "peft_config"):
        raise ValueError(
            "this model has an adapter, which would be saved without the mechanisms: merge it, "
            "or add it after you convert"
        )
    if model.config.output_attentions:
        raise ValueError(
            "Transformers allows output_attentions in a config only with eager attention: set it "
            "to False there, and pass output_attentions=True to each call"
        )
    wanted = f"transformers.models.{kind}.modeling_{kind}", FAMILIES[kind].attention
    found = [
        module
        for module in model.modules()
        if (type(module).__module__, type(module).__name__) == wanted
        and not getattr(module, "is_cross_attention", False)
        and vars(module)["config"] is model.config
    ]
    if len(found) != model.config.num_hidden_layers:
        raise NotImplementedError(
            f"{type(model).__name__} has {model.config.num_hidden_layers} layers, but "
            f"{len(found)} of Transformers' own {FAMILIES[kind].attention} modules"
        )
    return found


def _mechanism(model: Any, module: Any, choice: Choice) -> Any:
    config, layer = model.config, choice.layer
    head_width = getattr(module, FAMILIES[config.model_type].head_width)
    # Qwen2 sets a window for each layer, and Mistral one for all.
    window: Any = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
    slides = config.model_type in ("mistral", "qwen2") and window
    if slides and window < config.max_position_embeddings and not layer.takes("window"):
        raise lacks_window(choice.name, window)
    if not math.isclose(module.scaling, head_width**-0.5) and not layer.takes("scale"):
        raise NotImplementedError(
            f"{choice.name} has no scale, and this model scales its logits by {module.scaling:.3g} "
            "rather than 1/√D: see scale_attn_weights and scale_attn_by_inverse_layer_idx"
        )

    width, heads = config.hidden_size, config.num_attention_heads
    kv_heads = heads // getattr(module, "num_key_value_groups", 1)
    shared = {"projections": False, "head_width": head_width, "causal": module.is_causal}
    if kv_heads < heads and choice.build(width, heads, **shared, device="meta").symmetric:
        heads = kv_heads  # with no queries to tell them apart, a group's heads are all alike
    placement = {"device": _device(module), "dtype": model.dtype}
    return choice.build(width, heads, kv_heads=kv_heads, **shared, **placement)


def _device(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device
