"""What a state rule adds to its state, as the engine takes it: keys, values and feedback."""

from typing import NamedTuple

from arrayattn._rules.state_algebra import NOT_AFFINE, Algebra, Sum, axis_of
from arrayattn._rules.tape import RuleError, Traced


class Write(NamedTuple):
    key: Traced
    value: Traced
    feedback: Traced | None


def writes_of(algebra: Algebra, state: Sum) -> list[Write]:
    """One for each key that differs by more than a number."""
    by_key: dict[int, tuple[Traced, list[tuple[Traced | None, Traced | None]]]] = {}
    splitter = _Splitter(algebra)
    for x, y, line in state.outers:
        number, key = algebra.factored(x)
        try:
            if algebra.reads_state(key):
                raise RuleError(f"a key depends on the state, but {NOT_AFFINE}")
            split = splitter.split(algebra.times(number, y))
        except RuleError as error:
            raise RuleError(f"{error}{line}") from None
        by_key.setdefault(key._index, (key, []))[1].append(split)
    writes = []
    for key, parts in by_key.values():
        value, feedback = (algebra.total(x) for x in zip(*parts, strict=True))
        writes.append(Write(key, algebra.zero if value is None else value, feedback))
    return writes


_Split = tuple[Traced | None, Traced | None]


class _Splitter:
    """Writes a vector like v as value + feedbackᵀ·S. None stands for zero."""

    def __init__(self, algebra: Algebra) -> None:
        self.algebra = algebra
        self.done: dict[int, _Split] = {}

    def split(self, y: Traced) -> _Split:
        if y._index not in self.done:
            self.done[y._index] = self._split(y) if self.algebra.reads_state(y) else (y, None)
        return self.done[y._index]

    def _split(self, y: Traced) -> _Split:
        algebra = self.algebra
        op, args = algebra.parts(y)
        varies = [algebra.reads_state(x) for x in args]
        minus_one = algebra.tape.traced(-1.0)
        if op == "read":
            vector, matrix = algebra.reads[y._step[1]]
            assert matrix.factor is not None
            if any(algebra.reads_state(x) for x, _, _ in matrix.outers):
                raise RuleError(f"a key depends on the state, but {NOT_AFFINE}")
            parts = [self._scaled(algebra.dot(vector, x), y) for x, y, _ in matrix.outers]
            return self._sum([(None, algebra.scaled(vector, matrix.factor)), *parts])
        if op in ("add", "subtract"):
            sign = algebra.one if op == "add" else minus_one
            return self._sum([self.split(args[0]), self._scaled(sign, args[1])])
        if op == "negative":
            return self._scaled(minus_one, args[0])
        if op == "multiply" and not all(varies):
            return self._scaled(*(args[::-1] if varies[0] else args))
        if op == "divide" and not varies[1]:
            return self._scaled(algebra.apply(op, algebra.one, args[1]), args[0])
        if op == "where" and not varies[0]:
            self._require_number(args[0])
            value, feedback = (
                algebra.apply(op, args[0], *(algebra.zero if x is None else x for x in pair))
                for pair in zip(*map(self.split, args[1:]), strict=True)
            )
            return value, feedback
        what = "mixes the state's columns" if op.startswith("sum") else f"takes {op} of a read"
        raise RuleError(
            f"a write {what}, but {NOT_AFFINE}, column by column. The nearest form is "
            "xp.outer(k, beta * (v - k @ state)), with anything else applied to v or to the output"
        )

    def _require_number(self, x: Traced) -> None:
        if axis_of(x) != "token":
            raise RuleError(
                "a write weighs what it read by a vector like v, so each column of the state "
                "would change in its own way. Weigh the read by a number or the key by a "
                '"like_k" vector, as in xp.outer(k, w * v - (b * k) @ state)'
            )

    def _scaled(self, number: Traced, y: Traced) -> _Split:
        value, feedback = self.split(y)
        if feedback is not None:
            self._require_number(number)
        value, feedback = (
            None if x is None else self.algebra.scaled(number, x) for x in (value, feedback)
        )
        return value, feedback

    def _sum(self, parts: list[_Split]) -> _Split:
        value, feedback = (self.algebra.total(x) for x in zip(*parts, strict=True))
        return value, feedback
