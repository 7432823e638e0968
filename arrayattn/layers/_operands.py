"""Where the operands of a rule's layer come from, for both kinds of rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from arrayattn._calls.options import count, flag, is_number, number
from arrayattn._engines.arrays import cast, widen
from arrayattn._routing.dispatch import backend_of
from arrayattn.layers._base import Layer, Shared
from arrayattn_backends.problems import Array

Activation = Callable[[Any, Array], Array]


class Drawn(NamedTuple):
    """Random starting values: a function of uniform draws from the framework's generator."""

    of_uniform: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class PerToken:
    """A rule's "query", "key", "span" or "token" operand: a number for each head, from each token.

    Giving one of these for two operands gives both the same numbers.

    Args:
        activation: `(xp, z)` to the operand, in array-API calls; z itself by default.
        start: the projection's bias: a number, or a function of `(heads, head_width)` that gives
            one for each head. Its weights start at zero, so every z starts here.
        cumulative: give a "query" or "key" operand the sum along its document, padding aside.
            The difference of the two is then a "span" operand, which is summed in any case.
    """

    activation: Activation | None = None
    start: Any = 0.0
    cumulative: bool = False

    def __post_init__(self) -> None:
        _check_source(self.activation, self.start)
        flag("cumulative", self.cumulative)


@dataclass(frozen=True, eq=False)
class PerFeature:
    """A state rule's "like_k" or "like_v" operand: a vector for each head, from each token.

    Its weights start at random, as those of q, k and v do.

    Args:
        activation: `(xp, z)` to the operand; z itself by default. z's last axis is the features.
        start: the projection's bias: a number, or a function of `(heads, width)` that gives an
            array which broadcasts to that shape. By default there is no bias.
        rank: project through this many features, or through "head_width", to save weights.
    """

    activation: Activation | None = None
    start: Any = None
    rank: int | Literal["head_width"] | None = None

    def __post_init__(self) -> None:
        _check_source(self.activation, 0.0 if self.start is None else self.start)
        if self.rank not in (None, "head_width"):
            count("rank", self.rank)


def _check_source(activation: object, start: object) -> None:
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function of (xp, z), not {activation!r}")
    if not (callable(start) or isinstance(start, Drawn)):
        number("start", start)


_PROJECTED: dict[str, type] = dict.fromkeys(["query", "key", "span", "token"], PerToken)
_PROJECTED |= dict.fromkeys(["like_k", "like_v"], PerFeature)


class Declared(Layer):
    """A layer whose class declares a `rule`, and the source of each of its `operands`."""

    rule: ClassVar[Any] = None
    operands: ClassVar[Mapping[str, Any]] = {}
    fixed: ClassVar[Sequence[str]] = ()
    _sources: ClassVar[dict[str, str]]  # for each projected operand, the first with its source

    @classmethod
    def _declare(cls, kinds: Mapping[str, str]) -> None:
        """Check the class against the kinds of the operands that it must have."""
        layer, operands = cls.__name__, cls.operands
        for name in operands.keys() - kinds.keys():
            raise TypeError(
                f"{layer}.operands has {name!r}, which {cls.rule.__name__} does not take"
            )
        for name, kind in kinds.items():
            if kind in ("pair", "batch"):
                raise TypeError(f"{layer}: a layer has no source for the {kind} operand {name!r}")
            expected = _PROJECTED.get(kind)
            found = next(
                (x for x in _PROJECTED.values() if isinstance(operands.get(name), x)), None
            )
            if name not in operands or found is not expected:
                source = f"a {expected.__name__}" if expected else "a starting value"
                raise TypeError(f"{layer}.operands needs {source} for the {kind} operand {name!r}")
            if is_number(operands[name]) and name in (*Shared.__annotations__, "width", "heads"):
                raise TypeError(
                    f"{layer}: {name!r} is an option of every layer; rename the operand"
                )
        projected = [name for name, kind in kinds.items() if kind in _PROJECTED]
        if isinstance(cls.fixed, str) or not (operands.keys() - projected).issuperset(cls.fixed):
            raise TypeError(
                f"{layer}.fixed must be a tuple of head and lag operands, not {cls.fixed!r}"
            )
        cls._sources = {
            name: next(first for first in projected if operands[first] is operands[name])
            for name in projected
        }
        cls.rule = staticmethod(cls.rule)

    @classmethod
    def _numbers(cls) -> list[str]:
        return [name for name, start in cls.operands.items() if is_number(start)]

    def _take_numbers(self, options: dict[str, Any]) -> dict[str, Any]:
        """The operands' sources, with the starting values that it takes out of the options."""
        if self.rule is None:
            raise TypeError(f"{type(self).__name__} has no rule: subclass it, and set `rule`")
        chosen = {key: number(key, options.pop(key)) for key in self._numbers() if key in options}
        return {**self.operands, **chosen}

    def _start(self, start: Any, shape: tuple[int, ...]) -> Array:
        if isinstance(start, Drawn):
            return start.of_uniform(self._uniform(shape))
        return np.array(start(self.heads, self.head_width) if callable(start) else start, float)

    def _spread(self, name: str, start: Any, shape: tuple[int, ...]) -> Array:
        """An operand's starting values, with a row for each head."""
        values = self._start(start, shape)
        if values.shape not in (shape, shape[1:]):
            raise ValueError(
                f"{name} starts with shape {values.shape}; expected {shape} or {shape[1:]}"
            )
        if not np.isfinite(values).all():
            raise ValueError(f"{name} must start finite")
        return np.broadcast_to(values, shape)

    def _add_learned(self, name: str, start: Any, shape: tuple[int, ...]) -> None:
        values = self._spread(name, start, shape)
        self._add_array(f"raw_{name}", values, learned=name not in self.fixed)

    def _add_per_token(self, name: str, source: PerToken) -> None:
        # Not a Linear, whose start a model's own initialiser would overwrite.
        self._add_array(f"{name}_weight", np.zeros((self.heads, self.width)), learned=True)
        bias = self._spread(name, source.start, (self.heads,))
        self._add_array(f"{name}_bias", bias, learned=True)

    def _per_token(self, name: str, tokens: Array) -> Array:
        """(batch, heads, length), in at least float32."""
        xp = backend_of(tokens=tokens).xp
        # FSDP's mixed precision narrows the weight, and autocast the product.
        source, weight = self.operands[name], widen(xp, getattr(self, f"{name}_weight"))
        z = cast(xp, cast(xp, tokens, weight.dtype) @ weight.T, weight.dtype)
        z = xp.permute_dims(z + getattr(self, f"{name}_bias"), (0, 2, 1))
        return _activated(xp, source.activation, z)

    def _add_per_feature(self, name: str, source: PerFeature, features: int) -> None:
        rank = self.head_width if source.rank == "head_width" else source.rank
        if rank is not None:
            self._add_linear(f"{name}_down", self.width, rank, False)
        self._add_linear(f"{name}_linear", rank or self.width, self.heads * features, False)
        if (start := source.start) is not None:
            shape = (self.heads, features)
            values = self._start(start(*shape) if callable(start) else start, shape)
            if values.shape in ((), (self.heads, 1)):
                values = np.broadcast_to(values, shape)
            self._add_array(f"{name}_bias", self._spread(name, values, shape), learned=True)

    def _per_feature(self, name: str, source: PerFeature, tokens: Array, features: int) -> Array:
        """(batch, heads, length, features), in at least float32."""
        xp = backend_of(tokens=tokens).xp
        if source.rank is not None:
            tokens = getattr(self, f"{name}_down")(tokens)
        z = self._split(widen(xp, getattr(self, f"{name}_linear")(tokens)), features)
        if source.start is not None:
            z = z + getattr(self, f"{name}_bias")[:, None, :]
        return _activated(xp, source.activation, z)


def _activated(xp: Any, activation: Activation | None, z: Array) -> Array:
    if activation is None:
        return z
    # A copy, since on a permuted view torch.compile misjudges softplus's gradient's strides.
    return activation(xp, xp.reshape(xp.reshape(z, (math.prod(z.shape),)), z.shape))
