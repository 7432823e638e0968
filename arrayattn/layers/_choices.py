"""The `attention` string: which layer goes where in a model, and with what options.

`agf:order=3,basis=(1.5,-1.5)` puts AGF in every layer. `rpc/softmax` puts RPC in the first layer
and softmax in the others, since the last entry repeats.
"""

import ast
import inspect
import itertools
import math
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from arrayattn._calls.options import is_number
from arrayattn.layers._base import Layer, Shared
from arrayattn.layers._operands import Declared

Layers = Mapping[str, type[Any]]
Extras = Callable[[type[Any]], Mapping[str, Any]]  # a caller's own options for a layer, with types

KEEP = "keep"
_SET_BY_THE_MODEL = {"self", "width", "heads", "head_width", "causal", "impl"}
_SET_BY_THE_MODEL |= {"projections", "device", "dtype"}
_NAME = re.compile(r"\w[\w-]*")
_OPTION = re.compile(r"((?:\([^()]*\)|[^,])*+),")  # a comma within brackets is a tuple's
_LONGEST_TEXT = 10_000
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
_KIND_NAMES = {bool: "boolean", int: "integer", float: "finite number", str: "string"}


class Choice(NamedTuple):
    name: str
    layer: type[Any]
    options: dict[str, Any]  # the layer's keywords
    extras: dict[str, Any]  # the caller's own options, where the text gave them

    def build(self, width: int, heads: int, **shared: Any) -> Any:
        """The layer. The text's options override the `shared` ones."""
        try:
            return self.layer(width, heads, **(shared | self.options))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name}: {error}") from error


def with_own(layers: Layers, own: Layers | None) -> dict[str, type[Any]]:
    """Our layers and a user's, by name."""
    for name, layer in (own or {}).items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"a layer's name has letters, digits and hyphens, unlike {name!r}")
        ours = layers.get(name, layer)
        # Users' stored models may have the recurrences' names, which were free in earlier releases.
        if name == KEEP or not (ours is layer or ours.causal_only):
            raise ValueError(f"the name {name!r} is taken: give your layer another")
        _check_layer(layer, layers)
    return {**layers, **(own or {})}


def _check_layer(layer: object, layers: Layers) -> None:
    framework = layers["softmax"].__bases__[-1]
    if not (isinstance(layer, type) and issubclass(layer, framework)):
        raise ValueError(
            f"expected a subclass of a layer of {layers['softmax'].__module__}, "
            f"such as RuleAttention or StateAttention, not {layer!r}"
        )


def default_name(layer: type[Any]) -> str:
    return layer.__name__.lower().replace("_", "-")


def parse_attention(
    text: str, count: int, layers: Layers, *, extras: Extras | None = None
) -> list[Choice]:
    """A choice for each of `count` layers."""
    return [_choice(entry, layers, extras) for entry in _entries(text, count)]


def parse_conversion(attention: str | type[Any], count: int, layers: Layers) -> list[Choice | None]:
    """A choice for each of a model's `count` attentions, or None where it is to be kept."""
    choices: list[Choice | None]
    if not isinstance(attention, str):
        _check_layer(attention, layers)
        known = (name for name, layer in layers.items() if layer is attention)
        choices = [Choice(next(known, default_name(attention)), attention, {}, {})] * count
    else:
        choices = [
            None if entry.strip() == KEEP else _choice(entry, layers, None)
            for entry in _entries(attention, count)
        ]
    for choice in filter(None, choices):
        if choice.layer.forward is not layers["softmax"].forward:
            raise ValueError(
                f"{choice.name} has its own forward, which a converted model would never call: "
                "it projects by itself, and calls the layer's attend"
            )
        for key in {"kv_heads", "key_heads", "key_width", "bias"} & choice.options.keys():
            raise ValueError(f"{choice.name} cannot take {key}, which the model's projections fix")
    return choices


def by_layer(notes: Sequence[str]) -> list[str]:
    """A line for each run of layers with the same note: "layers 0-3: rope"."""
    lines = []
    for note, run in itertools.groupby(range(len(notes)), notes.__getitem__):
        first, *rest = run
        lines.append(f"layers {first}-{rest[-1]}: {note}" if rest else f"layer {first}: {note}")
    return lines


def _entries(text: str, count: int) -> list[str]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"attention has {len(text):,} characters; the limit is {_LONGEST_TEXT:,}")
    entries = text.split("/")
    if len(entries) > count:
        raise ValueError(f"attention {text!r} names {len(entries)} layers of only {count}")
    return entries + entries[-1:] * (count - len(entries))


def _choice(entry: str, layers: Layers, extras: Extras | None) -> Choice:
    name, _, listed = (part.strip() for part in entry.partition(":"))
    if name not in layers:
        raise ValueError(f"there is no attention {name!r}; choose from {', '.join(layers)}")
    layer = layers[name]
    kinds = option_types(layer, extras)
    options: dict[str, Any] = {}
    for item in _OPTION.findall(f"{listed},") if listed else []:
        key, equals, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if key not in kinds or not equals or key in options:
            raise ValueError(
                f"{name} cannot take {item!r}; it takes each of these once, as OPTION=VALUE: "
                + ", ".join(kinds)
            )
        options[key] = _value(value, kinds[key], f"{name}:{key}")
    own = {key: options.pop(key) for key in (extras(layer) if extras else ()) if key in options}
    return Choice(name, layer, options, own)


def option_types(layer: type[Layer], extras: Extras | None = None) -> dict[str, Any]:
    """What the text may set, with types: the layer's keywords, then the caller's extras."""
    kinds: dict[str, Any] = {}
    for base in layer.__mro__:
        if "__init__" in vars(base):
            initialiser = vars(base)["__init__"]
            hints = Shared.__annotations__ | typing.get_type_hints(initialiser)
            parameters = inspect.signature(initialiser).parameters.values()
            named = [x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
            kinds = {name: hints.get(name, Any) for name in named} | kinds
            if all(x.kind != x.VAR_KEYWORD for x in parameters):
                break  # else it is a user's subclass, which passes the rest on
    if issubclass(layer, Declared):
        kinds |= dict.fromkeys(layer._numbers(), float)
    settable = {name: kind for name, kind in kinds.items() if name not in _SET_BY_THE_MODEL}
    return settable | dict(extras(layer) if extras else {})


def _value(text: str, kind: Any, option: str) -> Any:
    try:
        value = ast.literal_eval(re.sub(r"\bnone\b", "None", text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # as ast documents
        value = text
    try:
        return _as_kind(value, kind)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{option}: input should be a valid {_describe(kind)}, got {text!r}"
        ) from None


def _as_kind(value: Any, kind: Any) -> Any:
    """The value as the annotation has it. One that we do not know is left to the layer."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            try:
                return _as_kind(value, part)
            except ValueError:
                continue
    elif origin is tuple and ... not in parts:
        if isinstance(value, (tuple, list)):
            return tuple(_as_kind(x, part) for x, part in zip(value, parts, strict=True))
    elif kind is bool:
        if str(value).lower() in _BOOLEANS:
            return _BOOLEANS[str(value).lower()]
    elif kind in (int, float):
        number = float(value) if isinstance(value, (str, bool)) else value  # "08" is no literal
        if is_number(number) and math.isfinite(number) and (kind is float or number % 1 == 0):
            return kind(number)
    elif kind not in (str, types.NoneType) or isinstance(value, kind):
        return value
    raise ValueError(value)


def _describe(kind: Any) -> str:
    parts = [_describe(part) for part in typing.get_args(kind)]
    if typing.get_origin(kind) is tuple:
        return f"({', '.join(parts)})"
    return " or ".join(parts) or _KIND_NAMES.get(kind, "none")
