"""Restore a converted model from its folder. The folder names layers and classes, never code."""

import os
from collections.abc import Mapping
from typing import Any

import transformers

from arrayattn.huggingface._attention import register
from arrayattn.huggingface._conversion import FORMAT, MARK, install
from arrayattn.huggingface._converted import freeze_unused_queries
from arrayattn.huggingface._models import FAMILIES, NAMES
from arrayattn.layers._choices import parse_conversion, with_own
from arrayattn.layers._migration import knew_positions
from arrayattn.layers.torch import LAYERS

_WHERE_FILES_ARE = ("subfolder", "revision", "cache_dir", "token", "local_files_only")


def load(
    folder: str | os.PathLike[str],
    *,
    layers: Mapping[str, type] | None = None,
    model_class: type | None = None,
    **options: Any,
) -> Any:
    """The converted model that `save_pretrained` wrote to a folder.

    Args:
        layers: your own layer classes, by name. The folder holds their weights, but no code.
        model_class: another head, or your own class. By default it is the class that was saved.
        options: for `from_pretrained`, such as `dtype` or `num_labels`.
    """
    default_implementation = register()
    where = {name: options[name] for name in _WHERE_FILES_ARE if name in options}
    saved, _ = transformers.PreTrainedConfig.get_config_dict(folder, **where)
    known = with_own(LAYERS, layers)
    attention = _saved_attention(folder, saved, known)
    stock = _model_class(folder, saved, model_class)
    implementation = options.pop("attn_implementation", default_implementation)
    if implementation not in NAMES.values():
        raise ValueError(f"attn_implementation must come from register(), got {implementation!r}")

    def build_converted(model: Any, *args: Any, **keywords: Any) -> None:
        stock.__init__(model, *args, **keywords)
        without_rope = _without_rope(folder, saved, model.config, known)
        install(model, attention, layers, "blend" in saved["arrayattn"], without_rope)

    # Transformers finds a model's loss and its weights' old names from its class's name.
    converting: Any = type(
        stock.__name__, (stock,), {"__init__": build_converted, "__module__": stock.__module__}
    )
    wants_report = options.pop("output_loading_info", False)
    model, report = converting.from_pretrained(
        folder,
        attn_implementation=implementation,
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    keys = [*report["missing_keys"], *report["unexpected_keys"]]
    keys += [key for key, *_ in report["mismatched_keys"]]
    wrong = sorted(key for key in keys if ".mechanism." in key or key.endswith(MARK))
    if wrong:
        raise ValueError(f"the weights in {folder} do not fit {attention!r}, at {wrong[0]}")
    model.__class__ = stock
    freeze_unused_queries(model)
    return (model, report) if wants_report else model


def _saved_attention(folder: object, saved: dict[str, Any], known: Mapping[str, type]) -> str:
    if not saved:
        raise FileNotFoundError(f"{folder} has no config.json")
    if "arrayattn" not in saved:
        raise ValueError(f"{folder} holds no converted model: use from_pretrained, then convert")
    entry = saved["arrayattn"] if isinstance(saved["arrayattn"], dict) else {}
    version, attention = entry.get("format"), entry.get("attention")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{folder} has format {version}, and this arrayattn reads up to {FORMAT}: upgrade it"
        )
    if version not in (1, FORMAT) or not isinstance(attention, str):
        raise _damaged(folder)
    if entry.get("blend", True) is not True:  # it is written only for a blend
        raise _damaged(folder)
    for name in (entry.partition(":")[0].strip() for entry in attention.split("/")):
        if name != "keep" and name not in known:
            raise ValueError(
                f"{folder} uses a layer called {name!r}, and holds no code: pass its class, as in "
                f"load(folder, layers={{{name!r}: YourLayer}})"
            )
    return attention


def _without_rope(
    folder: object, saved: dict[str, Any], config: Any, known: Mapping[str, type]
) -> list[int]:
    """The layers that were saved without the model's RoPE, whatever their classes say today."""
    entry = saved["arrayattn"]
    choices = parse_conversion(entry["attention"], config.num_hidden_layers, known)
    converted = {index: choice.layer for index, choice in enumerate(choices) if choice}
    if entry["format"] == 1:
        has_rope = FAMILIES[config.model_type].has_rope
        return [index for index, layer in converted.items() if has_rope and knew_positions(layer)]
    indices = entry.get("without_rope")
    if not isinstance(indices, list) or not all(type(index) is int for index in indices):
        raise _damaged(folder)
    return [index for index in converted if index in indices]


def _damaged(folder: object) -> Exception:
    return ValueError(f'the "arrayattn" entry of the config.json in {folder} is damaged')


def _model_class(folder: object, saved: dict[str, Any], given: Any) -> Any:
    kind, names = saved.get("model_type"), saved.get("architectures")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(f"{folder} holds a model of type {kind!r}, which convert does not take")
    config_class = transformers.CONFIG_MAPPING[kind]
    if hasattr(given, "_model_mapping"):  # one of the AutoModel classes
        found = given._model_mapping.get(config_class, None)
    elif given is None and isinstance(names, list) and names:
        found = getattr(transformers, str(names[0]), None)
    else:
        found = given
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    if is_model and found.config_class.model_type == kind:
        return found
    if given is None:
        raise ValueError(f"{folder} holds a {kind} model of class {names}: pass it as model_class")
    raise ValueError(f"model_class must be a class of {kind} models, got {given!r}")
