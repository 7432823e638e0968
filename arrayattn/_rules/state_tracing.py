"""Runs a state rule once, on stand-ins for one token's numbers, vectors and matrices."""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from arrayattn._rules.state_algebra import (
    NOT_AFFINE,
    Algebra,
    Outer,
    Sum,
    axis_of,
    is_same,
)
from arrayattn._rules.state_recording import DATA, StateRecording, on_token
from arrayattn._rules.tape import (
    FUNCTIONS,
    MOST_STEPS,
    Namespace,
    RuleError,
    Step,
    Tape,
    Traced,
    is_users,
    line_of,
    pruned,
)
from arrayattn_backends.formulas.graph import AXES, Node

MOST_WRITES = MOST_READS = 16


def _users_line() -> str:
    return line_of(next(x for x in reversed(traceback.extract_stack(limit=24)) if is_users(x)))


class Value(Traced):
    """A number, or a vector like k or like v."""

    _tape: "StateTape"

    def __matmul__(self, other: Any) -> Traced:
        return self._tape.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Traced:
        return self._tape.matmul(other, self)

    def __getitem__(self, index: Any) -> Traced:
        index = index if isinstance(index, tuple) else (index,)
        is_all = [x is ... or (isinstance(x, slice) and x == slice(None)) for x in index]
        form = [
            "all" if y else "new" if x is None else "" for x, y in zip(index, is_all, strict=True)
        ]
        if type(self) is Value and self.ndim == 1:
            if form == ["all", "new"] and axis_of(self) == "like_k":
                return Column(self)
            if form in (["new"], ["new", "all"]):
                return Row(self)
        return super().__getitem__(index)

    @property
    def _axes(self) -> tuple[str, ...]:
        return (axis_of(self),) if axis_of(self) in AXES else ()

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(1 if x == "token" else self._tape.width(x) for x in self._axes)

    def sum(self, axis: int | None = None) -> Traced:
        return self._tape.sum(self, axis)


class Column(Value):
    """x[:, None]."""

    def __init__(self, vector: Traced) -> None:
        self._tape, self.vector = vector._tape, vector  # type: ignore[assignment]

    @property
    def _axes(self) -> tuple[str, ...]:
        return "like_k", "token"


class Row(Value):
    """x[None, :]."""

    def __init__(self, vector: Traced) -> None:
        self._tape, self.vector = vector._tape, vector  # type: ignore[assignment]

    @property
    def _axes(self) -> tuple[str, ...]:
        return "token", axis_of(self.vector)


class Matrix(Value):
    """The state, or anything else with a row for each of k's features."""

    def __init__(self, tape: "StateTape", terms: Sum) -> None:
        self._tape, self.terms = tape, terms

    @property
    def _axes(self) -> tuple[str, ...]:
        return "like_k", self.terms.columns

    @property
    def T(self) -> NoReturn:
        _refuse_from_the_right()


def _refuse_from_the_right() -> NoReturn:
    raise RuleError(
        "the state is (D, Dv), and is read only from the left, as in q @ state. Where a paper "
        "keeps it as (Dv, D), transpose the whole formula: S·q becomes q @ state, and v·kᵀ "
        "becomes xp.outer(k, v)"
    )


class StateTape(Tape):
    on_length = 'Compute part of it beforehand, and pass that as a "like_k" or "like_v" operand'
    on_arrays = 'state_rule(w="like_k")'
    on_indexing = "Only a vector like k takes [:, None], and any vector [None, :]"
    on_mistakes = "A state rule works with operators, @, [:, None] and the functions of xp"

    def __init__(self, most_steps: float) -> None:
        super().__init__()
        self.most_steps = most_steps
        self.algebra = Algebra(self)

    def new_value(self, step: Step, node: Node) -> Traced:
        return Value(self, step, node)

    def width(self, axis: str) -> Traced:
        return self.input("width", axis, "float", "token")

    def apply(self, op: str, *given: Any) -> Traced:
        args = [self.traced(x) for x in given]
        if all(type(x) is Value for x in args):
            if {axis_of(x) for x in args} >= set(AXES):
                raise RuleError(
                    "it combines a vector like k with one like v element by element, but their "
                    'widths may differ. Use xp.outer, or pass one again as a "like_k" or "like_v" '
                    "operand"
                )
            node = on_token(op, [x._node for x in args])
            return self.step((op, *(x._index for x in args)), node)
        for kind in (Column, Row):
            if all(self._fits(x, kind) for x in args):
                return kind(self.apply(op, *(getattr(x, "vector", x) for x in args)))
        return Matrix(self, self._on_matrices(op, args, _users_line()))

    def _fits(self, x: Traced, kind: type[Value]) -> bool:
        return type(x) is kind or (type(x) is Value and (kind is Row or axis_of(x) == "token"))

    def as_sum(self, x: Traced, line: str) -> Sum:
        """As NumPy would broadcast it against a matrix."""
        if isinstance(x, Matrix):
            return x.terms
        if isinstance(x, Column):
            return Sum(None, (Outer(x.vector, self.algebra.one, line),), "token")
        y = getattr(x, "vector", x)
        return Sum(None, (Outer(self.algebra.one, y, line),), axis_of(y))

    def _on_matrices(self, op: str, args: list[Traced], line: str) -> Sum:
        algebra = self.algebra
        if op == "negative":
            return self._on_matrices("multiply", [*args, self.traced(-1.0)], line)
        if op == "divide" and not isinstance(args[1], Matrix):
            return self._on_matrices("multiply", [args[0], self.apply(op, 1.0, args[1])], line)
        sums = [self.as_sum(x, line) for x in args]
        has_state = any(x.factor is not None and x.columns == "like_v" for x in sums)
        if has_state and any(x.ndim == 1 and axis_of(x) == "like_k" for x in args):  # type: ignore[attr-defined]
            raise RuleError(
                "it broadcasts a vector like k against the state, which in NumPy runs along the "
                "value axis. Write x[:, None] to give each row of the state its own number"
            )
        if op == "multiply":
            return algebra.product(sums[0], sums[1], line)
        if op in ("add", "subtract"):
            if op == "subtract":
                sums[1] = self._on_matrices("negative", [Matrix(self, sums[1])], line)
            return algebra.plus(sums[0], sums[1], line)
        if op == "where" and self._fits(args[0], Column):
            return algebra.chosen(getattr(args[0], "vector", args[0]), sums[1], sums[2], line)
        if has_state:
            raise RuleError(
                f"it takes {op} of the state's elements, but {NOT_AFFINE}. The nearest form "
                "applies it to what is written or read, as in xp.outer(k, xp.tanh(v)) or "
                "xp.tanh(q @ state)"
            )
        raise RuleError(
            f"it takes {op} of a matrix's elements, which the engine cannot keep as a sum of "
            "outer products. Apply it to the vectors, before xp.outer"
        )

    def matmul(self, left: Any, right: Any) -> Traced:
        a, b, line, algebra = self.traced(left), self.traced(right), _users_line(), self.algebra
        first, second = a._axes, b._axes  # type: ignore[attr-defined]
        if isinstance(a, Matrix) and first[1] == "like_v":
            _refuse_from_the_right()
        if not first or not second or first[-1] != second[0]:
            shapes = [_shape_text(x) for x in (first, second)]
            raise RuleError(f"@ cannot multiply shapes {shapes[0]} and {shapes[1]}")
        if isinstance(a, Column):
            return self.apply("multiply", a, b)
        if isinstance(a, Matrix):
            if len(second) == 2:
                return Matrix(self, algebra.left_product(a.terms, self.as_sum(b, line), line))
            outers = tuple(Outer(y, x, own) for x, y, own in a.terms.outers)
            return algebra.read(b, a.terms._replace(outers=outers))
        vector = getattr(a, "vector", a)
        if isinstance(b, Matrix):
            found = algebra.read(vector, b.terms)
            return Row(found) if isinstance(a, Row) else found
        return self.apply("dot", vector, getattr(b, "vector", b))

    def sum(self, given: Any, axis: int | None) -> Traced:
        x: Any = self.traced(given)
        if axis is not None and (not isinstance(axis, int) or not -x.ndim <= axis < x.ndim):
            raise RuleError(f"axis={axis!r} is not an axis of shape {_shape_text(x._axes)}")
        if x.ndim < 2:
            return self.apply(f"sum_{axis_of(x)}", x) if x.ndim else self.algebra.as_float(x)
        if not isinstance(x, Matrix):
            is_single = axis is not None and x._axes[axis] == "token"
            return x.vector if is_single else self.sum(x.vector, None)
        if axis in (1, -1):
            return self.matmul(x, self.apply("spread_like_k", 1.0))
        columns = self.algebra.read(self.algebra.one, x.terms)
        return self.sum(columns, None) if axis is None else columns


def _shape_text(axes: Sequence[str]) -> str:
    sizes = [{"like_k": "D", "like_v": "Dv", "token": "1"}[x] for x in axes]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


class StateNamespace(Namespace):
    """A state rule's `xp`."""

    _names = (*FUNCTIONS, "outer", "sum", "diag", "eye")

    def __init__(self, tape: StateTape) -> None:
        super().__init__(tape)
        self._tape = tape

    def outer(self, a: Any, b: Any, /) -> Traced:
        x, y = self._tape.traced(a), self._tape.traced(b)
        axes = [z._axes for z in (x, y)]  # type: ignore[attr-defined]
        if axes == [("like_v",), ("like_k",)]:
            _refuse_from_the_right()
        if axes[0] != ("like_k",) or len(axes[1]) != 1:
            raise RuleError(
                "xp.outer takes a vector like k and another vector, not shapes "
                f"{_shape_text(axes[0])} and {_shape_text(axes[1])}"
            )
        return Matrix(self._tape, Sum(None, (Outer(x, y, _users_line()),), axis_of(y)))

    def sum(self, x: Any, /, axis: int | None = None) -> Traced:
        return self._tape.sum(x, axis)

    def diag(self, x: Any, /) -> Traced:
        vector = self._tape.traced(x)
        if vector._axes != ("like_k",):  # type: ignore[attr-defined]
            raise RuleError("xp.diag takes a vector like k")
        return Matrix(self._tape, Sum(vector, (), "like_k", _users_line()))

    def eye(self, size: Any, /) -> Traced:
        if size is not self._tape.width("like_k"):
            raise RuleError("a rule serves every width, so write xp.eye(k.shape[0])")
        return Matrix(self._tape, Sum(self._tape.algebra.one, (), "like_k", _users_line()))


def trace_state(
    function: Callable[..., Any],
    name: str,
    kinds: dict[str, str],
    namespace: type[StateNamespace] = StateNamespace,
) -> StateRecording:
    """Record `function(xp, state, q, k, v, **operands)`. Only users have a limit on steps."""
    tape = StateTape(MOST_STEPS if namespace is StateNamespace else math.inf)
    algebra = tape.algebra
    old = Sum(algebra.one, (), "like_v")

    def operand(name: str, kind: str) -> Traced:
        # Only sure mistakes of type are errors, so an operand is taken for a boolean.
        type = "float" if name in DATA else "bool"
        return tape.input("operand", name, type, kind if kind in AXES else "token")

    data = [operand(*x) for x in DATA.items()]
    operands = {name: operand(name, kind) for name, kind in kinds.items()}
    with tape.recording(name, function):
        returned = function(namespace(tape), Matrix(tape, old), *data, **operands)
        new, output = _state_and_output(tape, returned)
        tape.most_steps = math.inf  # the rest is our own work
        decay, writes = algebra.log_decay(new), algebra.writes(new)
        output = algebra.of_either_state(output, old, new)
        steps = [x._step for x in tape.values.values()]
        numbers = [x[1] for x in pruned(steps, [output._index])[0] if x[0] == "read"]
        if len(writes) > MOST_WRITES or len(numbers) > MOST_READS:
            raise RuleError(
                f"it writes {len(writes)} times a token and reads {len(numbers)} times, where "
                f"{MOST_WRITES} and {MOST_READS} are the limits. Spread the steps over more tokens"
            )

    terms = {("decay", 0): decay}
    for number, write in enumerate(writes):
        terms |= {(role, number): x for role, x in write._asdict().items()}
    for number, (vector, matrix) in enumerate(algebra.reads[x] for x in numbers):
        terms["before" if is_same(matrix, old) else "after", number] = vector
    present = {role: x._index for role, x in terms.items() if x is not None}
    steps = [
        ("read", numbers.index(x[1])) if x[0] == "read" and x[1] in numbers else x for x in steps
    ]
    steps, (result, *places) = pruned(steps, [output._index, *present.values()])
    roles = [(*role, place) for role, place in zip(present, places, strict=True)]
    return StateRecording(name, kinds, steps, roles, result)


def _state_and_output(tape: StateTape, returned: Any) -> tuple[Sum, Traced]:
    expected = "it must return (state, output), with shapes (D, Dv) and (Dv,)"
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise RuleError(expected)
    state, output = (tape.traced(x) for x in returned)
    axes = [x._axes for x in (state, output)]  # type: ignore[attr-defined]
    if not isinstance(state, Matrix) or axes != [("like_k", "like_v"), ("like_v",)]:
        raise RuleError(f"{expected}, not {_shape_text(axes[0])} and {_shape_text(axes[1])}")
    return state.terms, output
