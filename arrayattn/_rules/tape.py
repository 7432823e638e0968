"""Stand-ins for a rule's values, and the tape that records what the rule does with them."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from arrayattn._rules.arithmetic import operate
from arrayattn_backends.formulas.graph import Node, constant, leaf

MOST_STEPS = 400

Step = tuple[Any, ...]

FUNCTIONS = (
    *("abs", "clip", "cos", "exp", "expm1", "floor", "log", "log1p", "logaddexp", "maximum"),
    *("minimum", "sin", "sqrt", "square", "tanh", "where", "inf", "pi"),
)
# NumPy has none of these, so a rule that used one could not be run with xp=numpy as its own
# reference. The lines keep their digits, and so do their gradients, at both ends.
_SPELLED_OUT = {
    "softplus": "xp.logaddexp(x, 0.0)",
    **dict.fromkeys(["log_sigmoid", "logsigmoid"], "-xp.logaddexp(-x, 0.0)"),
    "sigmoid": "xp.exp(-xp.logaddexp(-x, 0.0))",
    "silu": "x * xp.exp(-xp.logaddexp(-x, 0.0))",
    "relu": "xp.maximum(x, 0.0)",
}
INPUTS = ("constant", "operand", "pair", "width", "read")
_MISTAKES = (TypeError, AttributeError, IndexError, ValueError, RuntimeError, ArithmeticError)


class RuleError(TypeError, ValueError):
    """A function cannot be a rule."""


class Tape:
    most_steps: float = MOST_STEPS
    # What errors advise, which depends on the kind of rule.
    on_length: str
    on_arrays: str
    on_indexing: str
    on_mistakes: str

    def __init__(self) -> None:
        self.values: dict[str, Traced] = {}

    def step(self, step: tuple[Any, ...], node: Node) -> "Traced":
        if repr(step) not in self.values:
            if len(self.values) == self.most_steps:
                raise RuleError(f"a rule may have {self.most_steps} steps. {self.on_length}")
            self.values[repr(step)] = Traced(self, step, node)
        return self.values[repr(step)]

    def input(self, source: str, name: str | int, kind: str, scope: str = "pair") -> "Traced":
        return self.step((source, name), leaf(f"{source} {name}", kind, scope))

    def traced(self, x: Any) -> "Traced":
        if isinstance(x, Traced) and x._tape is self:
            return x
        if isinstance(x, (bool, np.bool_)):
            x = bool(x)
        elif isinstance(x, Integral) and -(2**63) <= int(x) < 2**63:
            x = int(x)
        elif isinstance(x, Real):
            x = float(x)
        elif hasattr(x, "shape"):
            self.refuse_array()
        else:
            found = f"a {type(x).__name__}" if isinstance(x, (tuple, list)) else repr(x)
            raise RuleError(f"expected one of this rule's values or a number, not {found}")
        return self.step(("constant", x), constant(x))

    def apply(self, op: str, *given: Any) -> "Traced":
        args = [self.traced(x) for x in given]
        node = operate(op, *(x._node for x in args))
        return self.step((op, *(x._index for x in args)), node)

    def call(self, op: str, *given: Any) -> "Traced":
        """What one of the body's operators or functions gives."""
        return self.apply(op, *given)

    def refuse_array(self) -> NoReturn:
        raise RuleError(
            "it uses an array from outside, which would be frozen and get no gradient. Make the "
            f"array a parameter of the rule and give its kind, as in {self.on_arrays}"
        )

    @contextlib.contextmanager
    def recording(self, name: str, function: Callable[..., Any]) -> Iterator[None]:
        """Gives whatever goes wrong the rule's name, and the user's line."""
        try:
            yield
        except RecursionError:
            reason = f"its operations are nested too deeply. {self.on_length}"
            raise RuleError(f"{name} cannot be a rule: {reason}{definition_of(function)}") from None
        except _MISTAKES as error:
            advice = "" if isinstance(error, RuleError) else f". {self.on_mistakes}"
            has_place = '\n  File "' in str(error)
            place = "" if has_place else _place(error) or definition_of(function)
            raise RuleError(f"{name} cannot be a rule: {error}{advice}{place}") from error


def _operator(op: str, *, swapped: bool = False) -> Callable[["Traced", Any], "Traced"]:
    return lambda x, y: x._tape.call(op, *((y, x) if swapped else (x, y)))


class Traced:
    """One value in a rule."""

    __array_priority__ = 1000

    def __init__(self, tape: Tape, step: tuple[Any, ...], node: Node) -> None:
        # Its node takes every operand for a boolean, so that only sure mistakes of type are errors.
        self._tape, self._step, self._node, self._index = tape, step, node, len(tape.values)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", swapped=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __xor__(self, other: Any) -> "Traced":
        either: Traced = (self | other) & ~(self & other)
        return either

    __rxor__ = __xor__

    def __neg__(self) -> "Traced":
        return self._tape.call("negative", self)

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return self._tape.call("abs", self)

    def __invert__(self) -> "Traced":
        return self._tape.call("invert", self)

    def __bool__(self) -> bool:
        raise RuleError(
            "`if`, `and`, `or`, `not`, `max`, `min` and a < b < c need a value, but a rule is "
            "traced once for all its inputs. Write xp.where(condition, a, b), &, |, ~, xp.maximum "
            "or xp.minimum instead"
        )

    def __float__(self) -> NoReturn:
        raise RuleError(
            "a rule's values are not Python numbers, so math's functions, float(), int() and "
            f"indexing cannot take them. Use the functions of xp. {self._tape.on_indexing}"
        )

    __index__ = __float__

    def __getitem__(self, index: Any) -> "Traced":
        raise RuleError(f"this value cannot be indexed. {self._tape.on_indexing}")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._tape.refuse_array()

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> "Traced":
        """NumPy's numbers hand their operators over here."""
        name = _UFUNC_METHODS.get(ufunc.__name__)
        if name is None or method != "__call__" or options:
            raise RuleError(f"NumPy's {ufunc.__name__} cannot be traced: use the functions of xp")
        first = args[0]
        if name in _COMPARING.values() and isinstance(first, np.ndarray) and not first.ndim:
            first = first[()]  # a number has become an array by then
        result: Traced = getattr(self._tape.traced(first), name)(args[1])
        return result

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise RuleError(f"NumPy's {function.__name__} cannot be traced: use the functions of xp")


_COMPARING = {
    **{"less": "__lt__", "less_equal": "__le__", "greater": "__gt__", "greater_equal": "__ge__"},
    **{"equal": "__eq__", "not_equal": "__ne__"},
}
_UFUNC_METHODS = {
    **{"add": "__add__", "subtract": "__sub__", "multiply": "__mul__", "divide": "__truediv__"},
    **{"floor_divide": "__floordiv__", "remainder": "__mod__", "power": "__pow__"},
    **{"bitwise_and": "__and__", "bitwise_or": "__or__", "bitwise_xor": "__xor__"},
    **_COMPARING,
}


class Namespace:
    """A rule's `xp`. The methods with an underscore are for our own rules."""

    inf, pi = math.inf, math.pi
    _names: tuple[str, ...] = FUNCTIONS

    def __init__(self, tape: Tape) -> None:
        self._apply = tape.call

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name in _SPELLED_OUT:
            raise RuleError(f"xp has no {name}, as NumPy has none. Write {_SPELLED_OUT[name]}")
        if name not in FUNCTIONS:
            raise RuleError(
                f"xp has no {name} in a rule. Write it with operators and {', '.join(self._names)}"
            )
        count = 3 if name == "where" else 2 if name in ("logaddexp", "maximum", "minimum") else 1

        def function(*args: Any, **named: Any) -> Traced:
            if len(args) != count or named:
                raise RuleError(f"xp.{name} takes {count} argument{'s' * (count > 1)}, by position")
            return self._apply(name, *args)

        return function

    def square(self, x: Any) -> Traced:
        return self._apply("pow", x, 2)

    def clip(self, x: Any, /, min: Any = None, max: Any = None) -> Any:
        if min is None and max is None:
            return +x  # a copy
        x = x if min is None else self._apply("at_least", x, min)
        return x if max is None else self._apply("at_most", x, max)

    def _nonnegative(self, x: Any) -> Traced:
        """x, which only rounding can make negative, or zero. The gradient is that of x."""
        return self._apply("nonnegative", x)

    def _with_slope(self, value: Any, x: Any, slope: Any) -> Traced:
        """A function of x alone, with a derivative that the chain rule would get badly."""
        return self._apply("with_slope", value, x, slope)


def line_of(frame: traceback.FrameSummary) -> str:
    return f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}'


def definition_of(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""


def is_users(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).parent != Path(__file__).parent


def _place(error: Exception) -> str:
    """The user's innermost line in the error's traceback."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users(x)]
    frames = [x for x in frames if x.filename != contextlib.__file__]
    own = [x for x in frames if x.filename == frames[0].filename]
    return line_of(own[-1]) if own else ""


def pruned(
    steps: list[tuple[Any, ...]], results: list[int]
) -> tuple[list[tuple[Any, ...]], list[int]]:
    """Without the steps that lead to no result."""
    is_input = [step[0] in INPUTS for step in steps]
    needed = set(results)
    for index in reversed(range(len(steps))):
        if index in needed and not is_input[index]:
            needed.update(steps[index][1:])
    new = {old: index for index, old in enumerate(sorted(needed))}
    kept = [steps[i] if is_input[i] else (steps[i][0], *map(new.get, steps[i][1:])) for i in new]
    return kept, [new[index] for index in results]
