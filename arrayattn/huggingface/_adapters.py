"""PEFT's adapters on a converted model: they train its mechanisms too, and name the conversion.

PEFT asks a model nothing before it freezes it. So we watch for a converted model being taken into
one of PEFT's wrappers, and amend each adapter's config on its way into that one wrapper.
"""

import copy
import json
import sys
from functools import partial
from typing import Any

import torch

from arrayattn.huggingface._converted import freeze_unused_queries, is_converted

# PEFT only warns of weights and fields that it does not know. So a saved config has these fields
# moved into a text, which stands in the first that it has, and on which a stock model fails.
_HIDDEN = (
    "target_modules",
    "num_transformer_submodules",
    "target_parameters",
    "feedforward_modules",
    "layers_pattern",
    "layers_to_transform",
)
_ADVICE = "this adapter needs a model from arrayattn.huggingface.convert: "


def watch(parent: torch.nn.Module, name: str, model: Any) -> None:
    """For torch's hook on every module that is given to another."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, torch.nn.Module):
        return
    tuner = peft.tuners.tuners_utils.BaseTuner
    if name == "model" and isinstance(parent, tuner) and _conversions(model):
        vars(parent)["inject_adapter"] = partial(_inject_adapter, parent)
    # Prompt learning has no tuner between the wrapper and the model.
    is_wrapped = name == "base_model" and isinstance(parent, peft.PeftModel)
    if is_wrapped and not isinstance(model, tuner) and _conversions(model):
        vars(parent)["add_adapter"] = partial(_add_prompt, parent)


def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> None:
    tuner.peft_config[adapter_name] = _amended(tuner.peft_config[adapter_name], model)
    type(tuner).inject_adapter(tuner, model, adapter_name, *args, **options)
    freeze_unused_queries(model)


def _add_prompt(
    wrapper: Any, adapter_name: str, peft_config: Any, *args: Any, **options: Any
) -> None:
    config = _amended(peft_config, wrapper.base_model)
    type(wrapper).add_adapter(wrapper, adapter_name, config, *args, **options)


def _conversions(model: Any) -> list[dict[str, Any]]:
    """The config's entry for each distinct conversion within this model."""
    entries = [x.config.arrayattn for x in model.modules() if is_converted(x)]
    return list({_described(entry): entry for entry in entries}.values())


def _amended(given: Any, model: Any) -> Any:
    config = copy.copy(given)  # the caller may go on to use theirs for a stock model
    conversions = _conversions(model)
    # A saved adapter has the mechanisms' weights or not, and prompt learning changes no weight.
    is_settled = _restore(config, conversions) or config.inference_mode or config.is_prompt_learning
    if not is_settled and (unsaved := _unsaved(model, config.modules_to_save or [])):
        config.modules_to_save = [*(config.modules_to_save or []), *unsaved]
    config.to_dict = partial(_as_saved, config, conversions)
    return config


def _unsaved(model: Any, saved: list[str]) -> list[str]:
    """What `modules_to_save` lacks. PEFT cannot save a module within another that it saves."""
    hosts = {name: x for name, x in model.named_modules() if is_converted(x)}
    learning = [f"{name}.mechanism" for name, x in hosts.items() if [*x.mechanism.parameters()]]
    left = [path for path in learning if not any(f".{name}." in f".{path}." for name in saved)]
    return ["mechanism"] if left and left == learning else left


def _as_saved(config: Any, conversions: list[dict[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = type(config).to_dict(config)
    hidden = {name: fields[name] for name in _HIDDEN if name in fields}
    text = _ADVICE + json.dumps({"conversions": conversions, "fields": hidden}, default=sorted)
    fields |= dict.fromkeys(hidden) | {name: [text] for name in list(hidden)[:1]}
    if "layers_pattern" in hidden:  # all that PEFT's error quotes, if the adapter has a head too
        fields |= {"layers_pattern": _ADVICE.removesuffix(": "), "layers_to_transform": [0]}
    return fields


def _restore(config: Any, conversions: list[dict[str, Any]]) -> bool:
    """Undo `_as_saved`. False if the config did not come from there."""
    value = next((getattr(config, name) for name in _HIDDEN if hasattr(config, name)), None)
    text = next(iter(value), None) if isinstance(value, (list, set)) else None
    if not (isinstance(text, str) and text.startswith(_ADVICE)):
        return False
    try:
        record = json.loads(text.removeprefix(_ADVICE))
        needed = list(map(_described, record["conversions"]))
        hidden = {name: record["fields"][name] for name in _HIDDEN if name in record["fields"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError("arrayattn's record in this adapter's config is damaged") from error
    if needed != (found := list(map(_described, conversions))):
        raise ValueError(
            f"this adapter was trained on a model converted to {', '.join(needed)}, and this "
            f"model has {', '.join(found)}"
        )
    for name, value in hidden.items():
        is_set = isinstance(value, list) and name.endswith("_modules")  # as PEFT keeps them
        setattr(config, name, set(value) if is_set else value)
    return True


def _described(conversion: dict[str, Any]) -> str:
    layers = conversion["without_rope"]
    notes = f" (no RoPE in layers {layers})" * bool(layers) + " as a blend" * (
        "blend" in conversion
    )
    return repr(conversion["attention"]) + notes
