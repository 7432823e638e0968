"""A layer from a score rule, for any framework."""

from typing import Any, ClassVar, Unpack

from arrayattn._calls.options import flag
from arrayattn._mechanisms.score_rule import attention_of
from arrayattn.layers._base import (
    BoundCall,
    Shared,
    Window,
    call_options,
    checked_window,
    shows_shared,
)
from arrayattn.layers._inputs import Inputs
from arrayattn.layers._operands import Declared
from arrayattn.layers._positions import by_lag, reads_indices, rule_at_positions, whole_positions
from arrayattn.layers._states import is_state_rule
from arrayattn_backends.problems import Array


class _HasOmega:
    """The default of `knows_positions`. A declaration hides it, for that class's heirs too."""

    def __get__(self, layer: object, kind: "type[ScoreRuleLayer]") -> bool:
        return "omega" in kind.operands


class ScoreRuleLayer(Declared):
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

    knows_positions: ClassVar[Any] = _HasOmega()
    raw_omega: Array
    _attention: ClassVar[Any]  # the rule, with a span for each cumulative `PerToken`
    _rule_at_positions: ClassVar[Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.rule is None:
            return
        rule = cls.rule
        if not isinstance(getattr(rule, "operands", None), dict) or is_state_rule(rule):
            raise TypeError(
                f"{cls.__name__}.rule must be a function under @score_rule, not {rule!r}; "
                "a state rule's layer subclasses StateAttention"
            )
        cls._declare({**rule.operands, **dict.fromkeys({"omega"} & {*cls.operands}, "head")})
        summed = {name: x for name, x in cls._sources.items() if cls.operands[name].cumulative}
        attention: Any = attention_of(rule.recording.with_running_sums(summed)) if summed else rule
        cls._attention = staticmethod(attention)
        cls._call_options = call_options(rule)
        cls.reads_input = bool(cls._sources)
        cls.takes_times = rule.takes_times or "omega" in cls.operands
        placed = rule_at_positions(attention.recording)
        cls._rule_at_positions = None if placed is None else staticmethod(placed)
        cls.reads_positions = cls.takes_times or placed is not None
        cls._reads_absolute_positions = reads_indices(rule.recording)
        cls._has_position_table = "lag" in rule.operands.values()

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
        options: dict[str, Any] = {**shared}
        sources = self._take_numbers(options)
        super().__init__(width, heads, "qkv", **options)
        self.window = checked_window(window)
        self.rotate_values = flag("rotate_values", rotate_values)
        if rotate_values and "omega" not in self.operands:
            raise ValueError('rotate_values=True needs an "omega" among the operands')
        for name, source in sources.items():
            if name not in self._sources:
                start = self._start(source, ())
                self._add_learned(name, start, self._shape_of(name, start))
            elif self._sources[name] == name:
                self._add_per_token(name, source)

    def _shape_of(self, name: str, start: Array) -> tuple[int, ...]:
        if name == "omega":
            if self.head_width % 2:
                raise ValueError(f"omega needs an even head_width, not {self.head_width}")
            return self.heads, self.head_width // 2
        if self.rule.operands[name] != "lag":
            return (self.heads,)
        shape = start.shape
        if not shape or shape[-1] % 2 == 0:
            raise ValueError(f"{name} starts with shape {shape}; expected (2R + 1,)")
        return self.heads, shape[-1]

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
