"""The `attention` setting: which mechanism each layer uses, and with what options.

`agf:order=3,basis=(1.5,-1.5)` puts AGF in every layer. `rpc/softmax` puts RPC in the first layer
and softmax in the others, since the last entry repeats.
"""

import ast
import inspect
import re
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from arrayattn.layers._base import Layer
from arrayattn.layers.torch import LAYERS, ALiBiAttention, ScaledAttention
from arrayattn.training._errors import InputError

_SET_BY_THE_MODEL = {"self", "width", "heads", "head_width", "causal", "impl"}
_OPTION = re.compile(r"((?:\([^()]*\)|[^,])*+),")  # a comma within brackets is a tuple's
_LONGEST_TEXT = 10_000
_NOT_NEGATIVE = Annotated[float, Field(ge=0)]

# The papers' training recipes, as each option's type and default. They are options of a
# mechanism, so that one comparison can hold a recipe and its absence, but never reach the layer.
_Recipe = dict[str, tuple[Any, Any]]
_PENALTY_RECIPE: _Recipe = {"penalty": (_NOT_NEGATIVE, 0.01)}
_FILTER_RECIPE: _Recipe = {"own_group": (bool, True), "group_clip": (_NOT_NEGATIVE, 1e-4)}


class Mechanism(NamedTuple):
    name: str
    options: dict[str, Any]  # the layer's keywords
    penalty: float = 0.0  # weight of the layer's penalty, such as AGF's orthogonality, in the loss
    own_group: bool = False  # RFA's noise and decay have their own optimiser group
    group_clip: float = 0.0  # that group's gradient clip; zero for none

    @property
    def knows_positions(self) -> bool:
        layer = LAYERS[self.name]
        return layer.takes_times or issubclass(layer, ALiBiAttention)

    @property
    def is_filter(self) -> bool:
        return _is_filter(LAYERS[self.name])

    @property
    def longest(self) -> int | None:
        """The most tokens that the layer takes, if it learns a weight for each pair of them."""
        return (
            self.options.get("length") if issubclass(LAYERS[self.name], ScaledAttention) else None
        )


def parse_attention(text: str, layers: int) -> list[Mechanism]:
    """One mechanism for each layer."""
    if len(text) > _LONGEST_TEXT:
        raise InputError(f"attention has {len(text):,} characters; the limit is {_LONGEST_TEXT:,}")
    mechanisms = [_mechanism(entry) for entry in text.split("/")]
    if len(mechanisms) > layers:
        raise InputError(f"attention {text!r} names {len(mechanisms)} layers of only {layers}")
    return mechanisms + mechanisms[-1:] * (layers - len(mechanisms))


def _mechanism(entry: str) -> Mechanism:
    name, _, listed = (part.strip() for part in entry.partition(":"))
    if name not in LAYERS:
        raise InputError(f"there is no attention {name!r}; choose from {', '.join(LAYERS)}")
    recipe = _recipe(LAYERS[name])
    types = option_types(name)
    options: dict[str, Any] = {}
    for item in _OPTION.findall(f"{listed},") if listed else []:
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


def option_types(name: str) -> dict[str, Any]:
    """What a mechanism takes: its layer's keywords, then its recipe's."""
    initialiser = LAYERS[name].__init__
    hints = get_type_hints(initialiser)
    keys = [
        key for key in inspect.signature(initialiser).parameters if key not in _SET_BY_THE_MODEL
    ]
    recipe = {key: kind for key, (kind, _) in _recipe(LAYERS[name]).items()}
    return {key: hints.get(key, Any) for key in keys} | recipe


def _recipe(layer: type[Layer]) -> _Recipe:
    penalised = layer._penalty is not Layer._penalty
    return (_PENALTY_RECIPE if penalised else {}) | (_FILTER_RECIPE if _is_filter(layer) else {})


def _is_filter(layer: type[Layer]) -> bool:
    return hasattr(layer, "dynamics_parameters")


def _value(text: str, kind: Any, option: str) -> Any:
    try:
        value = ast.literal_eval(re.sub(r"\bnone\b", "None", text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # as ast documents
        value = text
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{option}: {error.errors()[0]['msg'].lower()}, got {text!r}") from None
