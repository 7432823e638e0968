"""A state rule's decay as a logarithm, which is found from how the body made the factor."""

import math

from arrayattn._rules.state_algebra import NOT_AFFINE, Algebra, Sum, constant_of
from arrayattn._rules.tape import RuleError, Traced

_LOGARITHMS = {"multiply": "add", "divide": "subtract"}


def log_decay(algebra: Algebra, state: Sum) -> Traced | None:
    """The logarithm of the state's factor, or None if that is one."""
    factor = algebra.zero if state.factor is None else state.factor
    if algebra.reads_state(factor):
        raise RuleError(f"the decay depends on the state, but {NOT_AFFINE}{state.line}")
    return None if constant_of(factor) == 1 else _Logarithms(algebra).of(factor, state.line)


class _Logarithms:
    def __init__(self, algebra: Algebra) -> None:
        self.algebra, self.tape, self.apply = algebra, algebra.tape, algebra.apply
        self.done: dict[int, Traced] = {}

    def of(self, x: Traced, line: str) -> Traced:
        if x._index not in self.done:
            self.done[x._index] = self._new_log(x, line)
        return self.done[x._index]

    def _new_log(self, x: Traced, line: str) -> Traced:
        (op, args), value = self.algebra.parts(x), constant_of(x)
        if value is not None and 0 <= value < math.inf:
            return self.tape.traced(math.log(value) if value else -math.inf)
        if op == "exp":
            return self.algebra.as_float(args[0])
        if op == "where":
            return self.apply(op, args[0], *(self.of(y, line) for y in args[1:]))
        if op in ("pow", "sqrt"):
            exponent = args[1] if op == "pow" else self.tape.traced(0.5)
            return self._log_of_power(self.of(args[0], line), exponent)
        if op == "add" and x._node.type == "float":  # that of conditions is an `or`
            return self._log_of_sum(self.of(args[0], line), self.of(args[1], line))
        if op in _LOGARITHMS:
            return self.apply(_LOGARITHMS[op], self.of(args[0], line), self.of(args[1], line))
        if op.startswith("spread") or op == "as_float":
            return self.of(args[0], line)
        raise RuleError(
            "the state's decay must be xp.exp(...) or a positive constant, so that it is known "
            "not to be negative. For a factor x, write xp.exp(xp.log(x)), or pass its logarithm "
            f"g and write xp.exp(g){line}"
        )

    def _log_of_power(self, log: Traced, exponent: Traced) -> Traced:
        """0⁰ is one, and the exponent of a zero has no gradient."""
        found = self.algebra.times(exponent, log)
        if _is_finite_constant(log) or constant_of(exponent):
            return found
        of_zero = self.apply("where", self.apply("less", 0.0, exponent), -math.inf, math.inf)
        of_zero = self.apply("where", exponent, of_zero, 0.0)
        return self.apply("where", self.apply("equal", log, -math.inf), of_zero, found)

    def _log_of_sum(self, a: Traced, b: Traced) -> Traced:
        """For two zeros, logaddexp's gradient would be NaN."""
        found = self.apply("logaddexp", a, b)
        if _is_finite_constant(a) or _is_finite_constant(b):
            return found
        return self.apply("where", self.apply("equal", found, -math.inf), -math.inf, found)


def _is_finite_constant(x: Traced) -> bool:
    return x._node.op == "constant" and math.isfinite(x._node.value)
