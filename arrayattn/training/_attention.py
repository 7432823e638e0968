"""The `attention` setting: which mechanism each layer uses, and with what options.

`agf:order=3,basis=(1.5,-1.5)` puts AGF in every layer. `rpc/softmax` puts RPC in the first layer
and softmax in the others, since the last entry repeats.
"""

import ast
import inspect
import re
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from arrayattn.layers.torch import LAYERS
from arrayattn.training._errors import InputError

_SET_BY_THE_MODEL = {"self", "width", "heads", "head_width", "causal", "impl"}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")
_NOT_NEGATIVE = Annotated[float, Field(ge=0)]

# The papers' training recipes. They are options of a mechanism, so that one comparison can hold
# a recipe and its absence, but they never reach the layer.
_RFA_RECIPE = {"own_group": (bool, True), "group_clip": (_NOT_NEGATIVE, 1e-4)}
_RECIPES: dict[str, dict[str, tuple[Any, Any]]] = {
    "agf": {"penalty": (_NOT_NEGATIVE, 0.01)},
    "rfa": _RFA_RECIPE,
    "sc-rfa": _RFA_RECIPE,
}


class Mechanism(NamedTuple):
    name: str
    options: dict[str, Any]  # the layer's keywords
    penalty: float = 0.0  # weight of AGF's orthogonality in the loss
    own_group: bool = False  # RFA's noise and decay have their own optimiser group
    group_clip: float = 0.0  # that group's gradient clip; zero for none

    @property
    def knows_positions(self) -> bool:
        return self.name in ("rope", "alibi", "rfa", "sc-rfa")


def parse_attention(text: str, layers: int) -> list[Mechanism]:
    """One mechanism for each layer."""
    mechanisms = [_mechanism(entry) for entry in text.split("/")]
    if len(mechanisms) > layers:
        raise InputError(f"attention {text!r} names {len(mechanisms)} layers of only {layers}")
    return mechanisms + mechanisms[-1:] * (layers - len(mechanisms))


def _mechanism(entry: str) -> Mechanism:
    name, _, listed = (part.strip() for part in entry.partition(":"))
    if name not in LAYERS:
        raise InputError(f"there is no attention {name!r}; choose from {', '.join(LAYERS)}")
    recipe = _RECIPES.get(name, {})
    types = _layer_keywords(LAYERS[name]) | {key: kind for key, (kind, _) in recipe.items()}
    options: dict[str, Any] = {}
    for item in _COMMA_OUTSIDE_BRACKETS.split(listed) if listed else []:
        key, equals, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if key not in types or not equals or key in options:
            raise InputError(
                f"{name} cannot take {item!r}; it takes each of these once, as OPTION=VALUE: "
                + ", ".join(types)
            )
        options[key] = _value(value, types[key], f"{name}:{key}")
    chosen = {key: options.pop(key, default) for key, (_, default) in recipe.items()}
    if chosen.get("own_group") is False and "group_clip" in listed.replace("-", "_"):
        raise InputError(f"{name}: group_clip needs own_group=true")
    return Mechanism(name, options, **chosen)


def _layer_keywords(layer: type) -> dict[str, Any]:
    initialiser = layer.__init__  # type: ignore[misc]
    hints = get_type_hints(initialiser)
    names = inspect.signature(initialiser).parameters
    return {name: hints[name] for name in names if name not in _SET_BY_THE_MODEL}


def _value(text: str, kind: Any, option: str) -> Any:
    try:
        value = ast.literal_eval(re.sub(r"\bnone\b", "None", text))
    except (ValueError, SyntaxError, TypeError):
        value = text
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{option}: {error.errors()[0]['msg'].lower()}, got {text!r}") from None
