"""Stand-ins for one token's numbers, vectors and matrices, with NumPy's shapes and views."""

import operator
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn

from arrayattn._rules.state_algebra import NOT_AFFINE, Algebra, Outer, Sum, axis_of
from arrayattn._rules.state_recording import ON_BOOLEAN_MATRICES, on_token
from arrayattn._rules.tape import RuleError, Tape, Traced, is_users, line_of
from arrayattn_backends.formulas.graph import AXES, COMPARISONS, leaf

Axes = tuple[str, ...]
SINGLE = "token"  # an axis of length one


def _users_frame() -> traceback.FrameSummary:
    return next(x for x in reversed(traceback.extract_stack(limit=24)) if is_users(x))


def users_line() -> str:
    return line_of(_users_frame())


@dataclass
class _Memory:
    """What an array shares with its views."""

    changed_by: traceback.FrameSummary | None = None


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[["Array", Any], "Array"]:
    def change(x: "Array", y: Any) -> "Array":
        found: Array = operation(x, y)
        if x.memory is not None:
            x.memory.changed_by, found.memory = _users_frame(), _Memory()
        return found

    return change


class Array(Traced):
    """It holds a `Sum` if it is a matrix, and otherwise one of the tape's values.

    It is boolean if the operands in `boolean_if` all are, and never if that is None.
    """

    _tape: "StateTape"

    def __init__(
        self, tape: "StateTape", held: Any, axes: Axes, boolean_if: frozenset[str] | None = None
    ) -> None:
        self._tape, self.held, self.axes, self.boolean_if = tape, held, axes, boolean_if
        self.memory = _Memory() if axes else None  # a number cannot change

    def __matmul__(self, other: Any) -> "Array":
        return self._tape.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Array":
        return self._tape.matmul(other, self)

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __imatmul__ = _in_place(operator.pow), _in_place(operator.matmul)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)

    def __len__(self) -> NoReturn:
        raise RuleError("a rule serves every width, so len() has no value. Write x.shape[0]")

    def __getitem__(self, index: Any) -> Traced:
        index = index if isinstance(index, tuple) else (index,)
        marks = "".join(map(_mark, index))
        marks += "" if "." in marks else "."
        marks = marks.replace(".", ":" * (self.ndim - marks.count(":")), 1)
        if set(marks) - {":", "+"} or marks.count(":") != self.ndim or len(marks) > 2:
            return super().__getitem__(index)
        own = iter(self.axes)
        return self._view(self.held, tuple(next(own) if x == ":" else SINGLE for x in marks))

    def _view(self, held: Any, axes: Axes) -> "Array":
        view = Array(self._tape, held, axes, self._tape.array(self).boolean_if)
        view.memory = self.memory or view.memory
        return view

    def copy(self) -> "Array":
        return Array(self._tape, self._tape.array(self).held, self.axes, self.boolean_if)

    __pos__ = copy

    @property
    def T(self) -> "Array":
        if isinstance(self.held, Sum):
            return self._view(_transposed(self.held), self.axes)
        return self._view(self.held, self.axes[::-1])

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(1 if x == SINGLE else self._tape.width(x) for x in self.axes)

    def sum(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        return self._tape.sum(self, axis, keepdims)


def _mark(index: Any) -> str:
    if isinstance(index, slice):
        return ":" if index.start is index.stop is index.step is None else "?"
    return "+" if index is None else "." if index is ... else "?"


def refuse_from_the_right() -> NoReturn:
    raise RuleError(
        "the state is (D, Dv), and is read only from the left, as in q @ state. Where a paper "
        "keeps it as (Dv, D), transpose the whole formula: S·q becomes q @ state, and v·kᵀ "
        "becomes xp.outer(k, v)"
    )


def _transposed(matrix: Sum) -> Sum:
    if matrix.columns == "like_v":
        refuse_from_the_right()
    return matrix._replace(outers=tuple(Outer(y, x, line) for x, y, line in matrix.outers))


def shapes_text(*arrays: Array) -> str:
    sizes = ([{"like_k": "D", "like_v": "Dv", SINGLE: "1"}[x] for x in y.axes] for y in arrays)
    return " and ".join(f"({', '.join(x)}{',' * (len(x) == 1)})" for x in sizes)


def _has_state(arrays: Iterable[Array]) -> bool:
    sums = (x.held for x in arrays if isinstance(x.held, Sum))
    return any(x.factor is not None and x.columns == "like_v" for x in sums)


def _broadcast(arrays: Sequence[Array]) -> Axes:
    places = range(-max(x.ndim for x in arrays), 0)
    found = [{x.axes[n] for x in arrays if -n <= x.ndim} - {SINGLE} for n in places]
    if all(len(x) < 2 for x in found):
        return tuple(x.pop() if x else SINGLE for x in found)
    if _has_state(arrays) and any(x.axes == ("like_k",) for x in arrays):
        raise RuleError(
            "it broadcasts a vector like k against the state, which in NumPy runs along the "
            "value axis. Write x[:, None] to give each row of the state its own number"
        )
    if any(isinstance(x.held, Sum) for x in arrays):
        raise RuleError(
            f"it combines shapes {shapes_text(*arrays)} element by element, but D and Dv may differ"
        )
    raise RuleError(
        "it combines a vector like k with one like v element by element, but their widths may "
        'differ. Use xp.outer, or pass one again as a "like_k" or "like_v" operand'
    )


def _all_boolean_if(arrays: Iterable[Array]) -> frozenset[str] | None:
    found: frozenset[str] = frozenset()
    for x in arrays:
        if x.boolean_if is None:
            return None
        found |= x.boolean_if
    return found


class StateTape(Tape):
    """The body's operations take arrays, and `apply` takes the values that they hold."""

    on_length = 'Compute part of it beforehand, and pass that as a "like_k" or "like_v" operand'
    on_arrays = 'state_rule(w="like_k")'
    on_indexing = "An index can only add an axis, as in k[:, None] or v[None, :]"
    on_mistakes = "A state rule works with operators, @, [:, None] and the functions of xp"

    def __init__(self, most_steps: float) -> None:
        super().__init__()
        self.most_steps = most_steps
        self.algebra = Algebra(self)
        self.never_all_boolean: set[frozenset[str]] = set()  # of operands
        self._widths: dict[str, Array] = {}

    def width(self, axis: str) -> Array:
        """One object for each axis, so that equal shapes compare as equal."""
        found = Array(self, self.input("width", axis, "float", "token"), ())
        return self._widths.setdefault(axis, found)

    def array(self, given: Any) -> Array:
        x = self.traced(given)
        if not isinstance(x, Array):
            return Array(self, x, (), frozenset() if x._node.type == "bool" else None)
        if x.memory is not None and (frame := x.memory.changed_by):
            raise RuleError(
                f"it uses an array that line {frame.lineno} changed in place under another name. "
                "NumPy would give the new values, where the old ones may be meant. Write "
                "x = x + y in place of x += y, or take a .copy() first"
            )
        return x

    def apply(self, op: str, *given: Any) -> Traced:
        args = [self.traced(x) for x in given]
        node = on_token(op, [x._node for x in args])
        if (node.op, node.type) == ("constant", "bool") and any(
            x._node.op != node.op for x in args
        ):
            node = leaf("unknown", "bool", "token")  # t + True is only true if t is a condition
        return self.step((op, *(x._index for x in args)), node)

    def call(self, op: str, *given: Any) -> Array:
        args = [self.array(x) for x in given]
        axes, boolean_if = _broadcast(args), _all_boolean_if(args[op == "where" :])
        if len(axes) == 2 and SINGLE not in axes:
            if axes[0] != "like_k":
                refuse_from_the_right()
            terms = self._on_matrices(op, args, users_line())
            if op == "add":
                self._require_numbers(boolean_if)
            return Array(self, terms, axes, boolean_if if op in ("multiply", "where") else None)
        held = self.apply(op, *(x.held for x in args))
        found = Array(self, held, tuple(x if x == axis_of(held) else SINGLE for x in axes))
        if held._node.type == "bool":
            found.boolean_if = frozenset() if op in COMPARISONS else boolean_if
        if op == "where":  # NumPy's gives an array even for numbers
            found.memory = _Memory()
        return found

    def _require_numbers(self, boolean_if: frozenset[str] | None) -> None:
        """Of matrices whose entries are summed. An operand's type is only known in a call."""
        if boolean_if == frozenset():
            raise RuleError(ON_BOOLEAN_MATRICES)
        if boolean_if:
            self.never_all_boolean.add(boolean_if)

    def _as_sum(self, x: Array, line: str) -> Sum:
        """As NumPy would broadcast it against a matrix."""
        if isinstance(x.held, Sum):
            return x.held
        if x.axes == ("like_k", SINGLE):
            return Sum(None, (Outer(x.held, self.algebra.one, line),), SINGLE)
        return Sum(None, (Outer(self.algebra.one, x.held, line),), axis_of(x.held))

    def _on_matrices(self, op: str, args: list[Array], line: str) -> Sum:
        algebra = self.algebra
        if op == "divide" and not isinstance(args[1].held, Sum):
            op, args = "multiply", [args[0], self.call(op, 1.0, args[1])]
        sums = [self._as_sum(x, line) for x in args]
        if op in ("negative", "subtract"):
            sums[-1] = algebra.product(sums[-1], self._as_sum(self.array(-1.0), line), line)
        if op == "negative":
            return sums[0]
        if op == "multiply":
            return algebra.product(sums[0], sums[1], line)
        if op in ("add", "subtract"):
            return algebra.plus(sums[0], sums[1], line)
        if op == "where" and sums[0].columns == SINGLE:
            return algebra.chosen(args[0].held, sums[1], sums[2], line)
        if _has_state(args):
            raise RuleError(
                f"it takes {op} of the state's elements, but {NOT_AFFINE}. The nearest form "
                "applies it to what is written or read, as in xp.outer(k, xp.tanh(v)) or "
                "xp.tanh(q @ state)"
            )
        raise RuleError(
            f"it takes {op} of a matrix's elements, which the engine cannot keep as a sum of "
            "outer products. Apply it to the vectors, before xp.outer"
        )

    def matmul(self, left: Any, right: Any) -> Array:
        a, b, algebra = self.array(left), self.array(right), self.algebra
        if isinstance(a.held, Sum) and a.axes[1] == "like_v":
            refuse_from_the_right()
        if not a.axes or not b.axes or a.axes[-1] != b.axes[0]:
            raise RuleError(f"@ cannot multiply shapes {shapes_text(a, b)}")
        axes, boolean_if = a.axes[:-1] + b.axes[1:], _all_boolean_if([a, b])
        if a.axes[-1] == SINGLE:
            return Array(self, self.call("multiply", a, b).held, axes, boolean_if)
        if not isinstance(a.held, Sum) and not isinstance(b.held, Sum):
            return Array(self, self.apply("dot", a.held, b.held), axes, boolean_if)
        self._require_numbers(boolean_if)
        if not isinstance(a.held, Sum):
            return Array(self, algebra.read(a.held, b.held), axes)
        if not isinstance(b.held, Sum):
            return Array(self, algebra.read(b.held, _transposed(a.held)), axes)
        return Array(self, algebra.left_product(a.held, b.held, users_line()), axes)

    def outer(self, left: Any, right: Any) -> Array:
        a, b = self.array(left), self.array(right)
        if (a.axes, b.axes) == (("like_v",), ("like_k",)):
            refuse_from_the_right()
        if a.axes != ("like_k",) or b.ndim != 1 or b.axes[0] not in AXES:
            raise RuleError(
                f"xp.outer takes a vector like k and another vector, not shapes {shapes_text(a, b)}"
            )
        terms = Sum(None, (Outer(a.held, b.held, users_line()),), b.axes[0])
        return Array(self, terms, a.axes + b.axes, _all_boolean_if([a, b]))

    def sum(self, given: Any, axis: int | None, keepdims: bool) -> Array:
        x, algebra = self.array(given), self.algebra
        if axis is not None and not (isinstance(axis, Integral) and -x.ndim <= axis < x.ndim):
            raise RuleError(f"axis={axis!r} is not an axis of shape {shapes_text(x)}")
        summed = list(range(x.ndim)) if axis is None else [axis % x.ndim]
        held, pending = x.held, [x.axes[n] for n in summed if x.axes[n] != SINGLE]
        if isinstance(held, Sum):
            held = algebra.read(algebra.one, _transposed(held) if summed == [1] else held)
            del pending[0]
        held = self.apply(f"sum_{pending[0]}", held) if pending else algebra.as_float(held)
        kept = (n for n in range(x.ndim) if keepdims or n not in summed)
        return Array(self, held, tuple(SINGLE if n in summed else x.axes[n] for n in kept))
