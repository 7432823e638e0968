"""The `attention` setting: a layer for each block, with the training recipe that goes with it."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from arrayattn.layers import read_plugins
from arrayattn.layers._choices import Choice, Layers, parse_attention, with_own
from arrayattn.layers.torch import LAYERS, AGFAttention, ScaledAttention
from arrayattn.training._errors import InputError
from arrayattn.training._folders import Source

# The papers' training recipes, with their defaults. They are options of a mechanism, so that one
# comparison can hold a recipe and its absence, but they never reach the layer.
_PENALTY_RECIPE = {"penalty": 0.01}
_FILTER_RECIPE = {"own_group": True, "group_clip": 1e-4, "beta1": 0.0}


class Mechanism(NamedTuple):
    choice: Choice
    penalty: float = 0.0  # weight of the layer's penalty, such as AGF's orthogonality, in the loss
    own_group: bool = False  # RFA's noise and decay have their own optimiser group
    group_clip: float = 0.0  # that group's gradient clip; zero for none
    beta1: float = 0.0  # that group's momentum

    @property
    def name(self) -> str:
        return self.choice.name

    @property
    def options(self) -> dict[str, Any]:
        return self.choice.options

    @property
    def is_filter(self) -> bool:
        return _is_filter(self.choice.layer)

    @property
    def longest(self) -> int | None:
        """The most tokens that the layer takes, if it learns a weight for each pair of them."""
        scaled = issubclass(self.choice.layer, ScaledAttention)
        return self.options.get("length") if scaled else None

    def main_weights(self, width: int, heads: int, head_width: int) -> int:
        """Those of the four projections, and of each array that an option can make as large."""
        layer, given = self.choice.layer, self.options.get
        keys = values = heads * head_width
        if layer.causal_only:
            keys = (given("key_heads") or heads) * (given("key_width") or head_width)
        order: int = given("order", 0) if issubclass(layer, AGFAttention) else 0
        return 2 * width * (keys + values) + heads * (self.longest or 0) ** 2 + order


class Plugins(NamedTuple):
    """Our layers and those of the files that the user named. No other file is ever run."""

    layers: Layers = LAYERS
    sources: dict[str, Source] = {}  # noqa: RUF012

    @classmethod
    def read(cls, paths: Sequence[str | os.PathLike[str]]) -> "Plugins":
        try:
            layers = with_own(LAYERS, read_plugins(paths))
            sources = {
                name: Source(paths=[str(path.resolve())], sha256=_digest(path))
                for path in map(Path, paths)
                for name in read_plugins([path])
            }
        except ValueError as error:
            raise InputError(str(error)) from error
        return cls(layers, sources)

    def require(self, needed: dict[str, Source], run: object) -> None:
        for name, source in needed.items():
            if name not in self.sources:
                path = source.paths[0] if source.paths else "FILE"
                raise InputError(
                    f"{run} uses the attention {name!r} from a plugin, and a run folder never "
                    f"imports code by itself: pass --plugin {path}, or plugin={path!r} in Python"
                )


def mechanisms_of(text: str, count: int, layers: Layers = LAYERS) -> list[Mechanism]:
    """One for each of `count` blocks."""
    try:
        choices = parse_attention(text, count, layers, extras=recipe_types)
    except ValueError as error:
        raise InputError(str(error)) from None
    for name, _, _, given in choices:
        if negative := [key for key, value in given.items() if value < 0]:
            raise InputError(f"{name}:{negative[0]} must be greater than or equal to 0")
        if given.get("beta1", 0) >= 1:
            raise InputError(f"{name}:beta1 must be less than 1")
        if given.get("own_group") is False and len(given.keys() & _FILTER_RECIPE) > 1:
            raise InputError(f"{name}: beta1 or group_clip needs own_group=true")
    return [Mechanism(choice, **_recipe(choice.layer) | choice.extras) for choice in choices]


def recipe_types(layer: type[Any]) -> dict[str, type]:
    return {key: type(default) for key, default in _recipe(layer).items()}


def _recipe(layer: type[Any]) -> dict[str, Any]:
    recipe = _PENALTY_RECIPE if layer.has_penalty else {}
    return recipe | (_FILTER_RECIPE if _is_filter(layer) else {})


def _is_filter(layer: type[Any]) -> bool:
    return hasattr(layer, "dynamics_parameters")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
