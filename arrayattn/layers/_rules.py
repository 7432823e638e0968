"""A layer from a score rule, for any framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np

from arrayattn._calls.options import flag, is_number, number
from arrayattn._engines.arrays import cast, widen
from arrayattn._mechanisms.score_rule import attention_of
from arrayattn._routing.dispatch import backend_of
from arrayattn.layers._base import (
    BoundCall,
    Layer,
    Shared,
    Window,
    call_options,
    checked_window,
    shows_shared,
)
from arrayattn.layers._inputs import Inputs
from arrayattn.layers._positions import by_lag, reads_indices, rule_at_positions, whole_positions
from arrayattn_backends.problems import Array

_TOKEN_KINDS = ("query", "key", "span")


@dataclass(frozen=True, eq=False)
class PerToken:
    """A rule's "query", "key" or "span" operand: a number for each head, from each token.

    Giving one of these for two operands gives both the same numbers.

    Args:
        activation: `(xp, z)` to the operand, in array-API calls; z itself by default.
        start: the projection's bias. Its weights start at zero, so every z starts here.
        cumulative: give a "query" or "key" operand the sum along its document, padding aside.
            The difference of the two is then a "span" operand, which is summed in any case.
    """

    activation: Callable[[Any, Array], Array] | None = None
    start: float = 0.0
    cumulative: bool = False

    def __post_init__(self) -> None:
        if self.activation is not None and not callable(self.activation):
            raise TypeError(f"activation must be a function of (xp, z), not {self.activation!r}")
        number("start", self.start)
        flag("cumulative", self.cumulative)


class _HasOmega:
    """The default of `knows_positions`. A declaration hides it, for that class's heirs too."""

    def __get__(self, layer: object, kind: "type[Rule]") -> bool:
        return "omega" in kind.operands


class Rule(Layer):
    """The attention of a `score_rule`. Subclass it, and set these:

    - `rule`: the decorated function.
    - `operands`: each operand's source. A "query", "key" or "span" operand has a `PerToken`. A
      "head" or "lag" operand is learned from a number, an array, or a function of
      `(heads, head_width)` that gives one. So is "omega", which turns q and k as RFA does. A number
      is also an option.
    - `fixed`: the names of those that are not learned.
    - `knows_positions`: True if a model should leave out its own positions, such as its RoPE. By
      default it does so only for a layer with "omega".
    """

    rule: ClassVar[Any] = None
    operands: ClassVar[Mapping[str, Any]] = {}
    fixed: ClassVar[Sequence[str]] = ()
    knows_positions: ClassVar[Any] = _HasOmega()
    raw_omega: Array
    _attention: ClassVar[Any]  # the rule, with a span for each cumulative `PerToken`
    _rule_at_positions: ClassVar[Any]
    _sources: ClassVar[dict[str, str]]  # for each token operand, the first with its `PerToken`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.rule is None:
            return
        rule = cls.rule
        cls.rule = staticmethod(rule)
        _check_declaration(cls.__name__, rule, cls.operands, cls.fixed)
        tokens = [name for name, kind in rule.operands.items() if kind in _TOKEN_KINDS]
        cls._sources = {
            name: next(first for first in tokens if cls.operands[first] is cls.operands[name])
            for name in tokens
        }
        summed = {name: x for name, x in cls._sources.items() if cls.operands[name].cumulative}
        attention: Any = attention_of(rule.recording.with_running_sums(summed)) if summed else rule
        cls._attention = staticmethod(attention)
        cls._call_options = call_options(rule)
        cls.reads_input = bool(tokens)
        cls.takes_times = rule.takes_times or "omega" in cls.operands
        placed = rule_at_positions(attention.recording)
        cls._rule_at_positions = None if placed is None else staticmethod(placed)
        cls.reads_positions = cls.takes_times or placed is not None
        cls._reads_absolute_positions = reads_indices(rule.recording)
        cls._has_position_table = "lag" in rule.operands.values()

    @classmethod
    def _numbers(cls) -> list[str]:
        return [name for name, start in cls.operands.items() if is_number(start)]

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        window: Window = None,
        rotate_values: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        if self.rule is None:
            raise TypeError(f"{type(self).__name__} has no rule: subclass it, and set `rule`")
        options: dict[str, Any] = {**shared}
        chosen = {key: number(key, options.pop(key)) for key in self._numbers() if key in options}
        super().__init__(width, heads, "qkv", **options)
        self.window = checked_window(window)
        self.rotate_values = flag("rotate_values", rotate_values)
        if rotate_values and "omega" not in self.operands:
            raise ValueError('rotate_values=True needs an "omega" among the operands')
        for name, start in {**self.operands, **chosen}.items():
            if name not in self._sources:
                self._add_array(
                    f"raw_{name}", self._spread(name, start), learned=name not in self.fixed
                )
            elif self._sources[name] == name:
                # Not a Linear, whose start a model's own initialiser would overwrite.
                self._add_array(f"{name}_weight", np.zeros((heads, width)), learned=True)
                self._add_array(f"{name}_bias", np.full(heads, float(start.start)), learned=True)

    def _spread(self, name: str, start: Any) -> Array:
        """An operand's starting values, with a row for each head."""
        values = np.array(start(self.heads, self.head_width) if callable(start) else start, float)
        shape: tuple[int, ...] = (self.heads,)
        if name == "omega":
            if self.head_width % 2:
                raise ValueError(f"omega needs an even head_width, not {self.head_width}")
            shape = (self.heads, self.head_width // 2)
        elif self.rule.operands[name] == "lag":
            if values.ndim == 0 or values.shape[-1] % 2 == 0:
                raise ValueError(f"{name} starts with shape {values.shape}; expected (2R + 1,)")
            shape = (self.heads, values.shape[-1])
        if values.shape not in (shape, shape[1:]):
            raise ValueError(
                f"{name} starts with shape {values.shape}; expected {shape} or {shape[1:]}"
            )
        if not np.isfinite(values).all():
            raise ValueError(f"{name} must start finite")
        return np.broadcast_to(values, shape)

    def _per_token(self, name: str, tokens: Array) -> Array:
        """(batch, heads, length), in at least float32."""
        xp = backend_of(tokens=tokens).xp
        # FSDP's mixed precision narrows the weight, and autocast the product.
        source, weight = self.operands[name], widen(xp, getattr(self, f"{name}_weight"))
        z = cast(xp, cast(xp, tokens, weight.dtype) @ weight.T, weight.dtype)
        z = xp.permute_dims(z + getattr(self, f"{name}_bias"), (0, 2, 1))
        return z if source.activation is None else source.activation(xp, z)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        operands: list[Array] = []
        projected: dict[tuple[str, bool], Array] = {}
        for name, kind in self._attention.operands.items():
            if kind == "span" and inputs.context is not None:
                raise ValueError(f"{name} is summed along one sequence, so there can be no context")
            if name not in self._sources:
                operands.append(getattr(self, f"raw_{name}"))
                continue
            source, of_context = self._sources[name], kind == "key" and inputs.context is not None
            if (source, of_context) not in projected:
                tokens = inputs.context if of_context else inputs.x
                projected[source, of_context] = self._per_token(source, tokens)
            values = projected[source, of_context]
            # A model with its own cache gives x for every key, and the queries are the last.
            is_longer = kind == "query" and values.shape[2] > q.shape[2]
            operands.append(values[:, :, -q.shape[2] :] if is_longer else values)
        options: dict[str, Any] = {"window": self.window}
        if "omega" in self.operands:
            options |= {"omega": self._omega(), "rotate_values": self.rotate_values}
        if inputs.times is not None:
            options |= {"times": inputs.times, "query_times": inputs.query_times}
        return BoundCall(self._attention, (q, k, v, *operands), options)

    def _at_positions(self, call: BoundCall, positions: Array) -> BoundCall:
        if self._rule_at_positions is None:
            return call
        q, k, v, *operands = call.args
        keys = whole_positions(type(self).__name__, positions, call.options["key_mask"])
        queries = keys[:, keys.shape[1] - q.shape[2] :]
        for place, kind in enumerate(self._attention.operands.values()):
            if kind == "lag":
                operands[place] = by_lag(operands[place], queries, keys)
        args = (q, k, v, *operands, queries[:, None, :], keys[:, None, :])
        return BoundCall(self._rule_at_positions, args, call.options)


def _check_declaration(
    layer: str, rule: Any, operands: Mapping[str, Any], fixed: Sequence[str]
) -> None:
    if not isinstance(getattr(rule, "operands", None), dict):
        raise TypeError(f"{layer}.rule must be a function under @score_rule, not {rule!r}")
    for name in operands.keys() - {*rule.operands, "omega"}:
        raise TypeError(f"{layer}.operands has {name!r}, which {rule.__name__} does not take")
    for name, kind in {**rule.operands, **dict.fromkeys({"omega"} & {*operands}, "head")}.items():
        if kind in ("pair", "batch"):
            raise TypeError(f"{layer}: a layer has no source for the {kind} operand {name!r}")
        source = "a PerToken" if kind in _TOKEN_KINDS else "a starting value"
        if name not in operands or isinstance(operands[name], PerToken) != (kind in _TOKEN_KINDS):
            raise TypeError(f"{layer}.operands needs {source} for the {kind} operand {name!r}")
        if is_number(operands[name]) and name in (*Shared.__annotations__, "width", "heads"):
            raise TypeError(f"{layer}: {name!r} is an option of every layer; rename the operand")
    started = {name for name, start in operands.items() if not isinstance(start, PerToken)}
    if isinstance(fixed, str) or not started.issuperset(fixed):
        raise TypeError(f"{layer}.fixed must be a tuple of head and lag operands, not {fixed!r}")
