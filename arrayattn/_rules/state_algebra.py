"""The algebra of a state rule: its matrices as symbolic sums.

Every matrix is diag(factor)·S + Σ x·yᵀ, with S the old state. Where each y is affine in S, that is
the engine's step, whatever the body looked like.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from arrayattn._rules.tape import INPUTS, MOST_STEPS, RuleError, Tape, Traced
from arrayattn_backends.formulas.graph import AXES

Change = Callable[[Traced], Traced]

NOT_AFFINE = "the new state must be affine in the old one"
VALUE_AXIS = (
    "it scales the state along the value axis, where the engine can scale only along the key axis. "
    'Decay with xp.exp(g)[:, None] * state, where g is a "like_k" operand. In NumPy a vector '
    "without [:, None] runs along the values"
)


class Outer(NamedTuple):
    x: Traced  # like k, or a number for each row
    y: Traced  # likewise for the columns
    line: str  # the user's, for an error that shows only later


class Sum(NamedTuple):
    """diag(factor)·S + Σ x·yᵀ. A square matrix, whose columns are like k, has I in place of S."""

    factor: Traced | None
    outers: tuple[Outer, ...]
    columns: str  # their axis, or "token" while every column is the same
    line: str = ""  # where the factor last changed

    def mapped(self, of_factor: Change, of_x: Change, of_y: Change, line: str) -> "Sum":
        factor = None if self.factor is None else of_factor(self.factor)
        outers = tuple(Outer(of_x(x), of_y(y), own) for x, y, own in self.outers)
        return Sum(factor, outers, self.columns, line)


def axis_of(x: Traced) -> str:
    return x._node.scope if x._node.scope in AXES else "token"


def constant_of(x: Traced) -> float | None:
    return float(x._node.value) if x._node.op == "constant" else None


def same(x: Traced) -> Traced:
    return x


class Algebra:
    """Works on a tape's values. A read of a matrix stays one step until the new state is known."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.apply = tape, tape.apply
        self.one, self.zero = tape.traced(1.0), tape.traced(0.0)
        self.reads: list[tuple[Traced, Sum]] = []
        self._reads_state: list[bool] = []  # by step

    def parts(self, x: Traced) -> tuple[str, list[Traced]]:
        """The operation that made x, and its arguments."""
        op, *args = x._step
        if op in INPUTS:
            return op, []
        values = list(self.tape.values.values())
        return op, [values[index] for index in args]

    def reads_state(self, x: Traced) -> bool:
        known = self._reads_state
        for y in islice(self.tape.values.values(), len(known), x._index + 1):
            op, *args = y._step
            known.append(op == "read" if op in INPUTS else any(known[n] for n in args))
        return known[x._index]

    def factored(self, x: Traced) -> tuple[Traced, Traced]:
        """x as a number times the rest."""
        op, args = self.parts(x)
        if axis_of(x) == "token":
            return x, self.one
        if op == "negative":
            number, rest = self.factored(args[0])
            return self.times(self.tape.traced(-1.0), number), rest
        if op == "multiply":
            for number, vector in (args, args[::-1]):
                if axis_of(number) == "token":
                    inner, rest = self.factored(vector)
                    return self.times(number, inner), rest
        return self.one, x

    def times(self, a: Traced, b: Traced) -> Traced:
        if constant_of(a) == 1 or constant_of(b) == 1:
            return self.as_float(b if constant_of(a) == 1 else a)
        return self.apply("multiply", self.as_float(a), b)

    def as_float(self, x: Traced) -> Traced:
        """Two conditions would otherwise add up as `or` does."""
        return x if x._node.type == "float" else self.apply("as_float", x)

    def scaled(self, a: Traced, b: Traced) -> Traced:
        """a·b, with the numbers multiplied first, since a vector costs more."""
        (first, x), (second, y) = self.factored(a), self.factored(b)
        return self.times(self.times(first, second), self.times(x, y))

    def total(self, terms: Iterable[Traced | None]) -> Traced | None:
        found = None
        for x in terms:
            if x is not None:
                found = x if found is None else self.apply("add", self.as_float(found), x)
        return found

    def dot(self, a: Traced, b: Traced, axis: str = "like_k") -> Traced:
        return self.apply(f"sum_{axis}", self.times(a, b))

    def plus(self, a: Sum, b: Sum, line: str) -> Sum:
        if len(a.outers + b.outers) > MOST_STEPS:
            raise RuleError(f"a matrix may sum {MOST_STEPS} outer products. {self.tape.on_length}")
        columns = a.columns if a.columns != "token" else b.columns
        if a.factor is None or b.factor is None:
            line = a.line if b.factor is None else b.line
        return Sum(self.total([a.factor, b.factor]), a.outers + b.outers, columns, line)

    def product(self, a: Sum, b: Sum, line: str) -> Sum:
        """Element by element."""
        a, b = (b, a) if b.factor is not None else (a, b)
        if b.factor is not None and b.columns == "like_v":
            raise RuleError(f"it multiplies the state by itself, but {NOT_AFFINE}")
        if b.factor is not None:  # two squares, each with a diagonal
            diagonal = self.total([a.factor, *(self.times(x, y) for x, y, _ in a.outers)])
            assert diagonal is not None
            on_diagonal = Sum(self.times(diagonal, b.factor), (), b.columns, line)
            return self.plus(on_diagonal, self.product(a, b._replace(factor=None), line), line)
        found = Sum(None, (), a.columns if a.columns != "token" else b.columns)
        for x, y, _ in b.outers:
            if a.factor is not None and a.columns == axis_of(y) == "like_v":
                raise RuleError(VALUE_AXIS)
            factor = None if a.factor is None else self.times(self.times(x, y), a.factor)
            outers = tuple(
                Outer(self.scaled(x, own.x), self.times(y, own.y), own.line) for own in a.outers
            )
            if a.columns == "token" or axis_of(y) in AXES:
                outers = tuple(own._replace(line=line) for own in outers)
            found = self.plus(found, Sum(factor, outers, found.columns, line), line)
        return found

    def chosen(self, condition: Traced, a: Sum, b: Sum, line: str) -> Sum:
        """`where`, for a condition on whole rows."""

        def only(matrix: Sum, is_first: bool) -> Sum:
            def keep(x: Traced) -> Traced:
                return self.apply("where", condition, *[x, self.zero][:: 1 if is_first else -1])

            def keep_for_any_row(y: Traced) -> Traced:
                if axis_of(condition) == "token":
                    return keep(y)
                return self.apply("where", self.apply("sum_like_k", keep(self.one)), y, self.zero)

            # Both sides, or NaN in a branch that is not taken would meet a zero.
            return matrix.mapped(same, keep, keep_for_any_row, line)

        def key(outer: Outer) -> tuple[int, int]:
            return outer.x._index, outer.y._index

        shared, others = [], list(b.outers)
        for outer in a.outers:
            if key(outer) in map(key, others):
                shared.append(others.pop([*map(key, others)].index(key(outer))))
        own = list(a.outers)
        for outer in shared:
            own.pop([*map(key, own)].index(key(outer)))
        found = self.plus(
            only(Sum(None, tuple(own), a.columns), True),
            only(Sum(None, tuple(others), b.columns), False),
            line,
        )
        factors = [self.zero if x.factor is None else x.factor for x in (a, b)]
        factor = None
        if a.factor is not None or b.factor is not None:
            is_same = factors[0] is factors[1]
            factor = factors[0] if is_same else self.apply("where", condition, *factors)
        return Sum(factor, (*shared, *found.outers), found.columns, line)

    def read(self, vector: Traced, matrix: Sum) -> Traced:
        """vectorᵀ·matrix."""
        if matrix.factor is None or matrix.columns == "like_k":
            return self._expanded(vector, matrix, same)
        if self.reads_state(vector) or self.reads_state(matrix.factor):
            raise RuleError(
                "it reads the state with a vector that depends on the state. Read with the "
                "token's own vectors, and scale what comes out"
            )
        return self._read_step(vector, matrix)

    def _read_step(self, vector: Traced, matrix: Sum) -> Traced:
        places = [n for n, (x, m) in enumerate(self.reads) if x is vector and is_same(m, matrix)]
        if not places:
            self.reads.append((vector, matrix))
        return self.tape.input("read", [*places, len(self.reads) - 1][0], "float", "like_v")

    def _expanded(self, vector: Traced, matrix: Sum, read_old: Change) -> Traced:
        terms = [self.times(self.dot(vector, x), y) for x, y, _ in matrix.outers]
        if matrix.factor is not None:
            terms.append(read_old(self.scaled(vector, matrix.factor)))
        found = self.total(terms)
        assert found is not None
        if matrix.columns in AXES and axis_of(found) == "token":
            return self.apply(f"spread_{matrix.columns}", found)
        return found

    def left_product(self, square: Sum, matrix: Sum, line: str) -> Sum:
        """square @ matrix."""
        outers = tuple(Outer(x, self.read(y, matrix), line) for x, y, _ in square.outers)
        found = Sum(None, outers, matrix.columns)
        if square.factor is None:
            return found
        rows = Sum(None, (Outer(square.factor, self.one, line),), "token")
        return self.plus(self.product(matrix, rows, line), found, line)

    def of_either_state(self, x: Traced, old: Sum, new: Sum) -> Traced:
        """x, with every read one of the old state or of the new."""
        done: dict[int, Traced] = {}

        def visit(x: Traced) -> Traced:
            if x._index not in done:
                op, args = self.parts(x)
                if op == "read":
                    done[x._index] = of_read(x, *self.reads[x._step[1]])
                else:
                    done[x._index] = self.apply(op, *map(visit, args)) if self.reads_state(x) else x
            return done[x._index]

        def of_read(x: Traced, vector: Traced, matrix: Sum) -> Traced:
            if is_same(matrix, old) or is_same(matrix, new):
                return x
            return visit(self._expanded(vector, matrix, lambda y: self._read_step(y, old)))

        return visit(x)


def is_same(a: Sum, b: Sum) -> bool:
    def steps(x: Sum) -> list[int | None]:
        factor = None if x.factor is None else x.factor._index
        return [factor, *(y._index for outer in x.outers for y in outer[:2])]

    return steps(a) == steps(b)
