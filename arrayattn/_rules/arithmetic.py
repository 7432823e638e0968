"""NumPy's mixing of booleans, integers and floats, spelled out in the graph's own operations."""

import math

from arrayattn_backends.formulas.graph import ONE, ZERO, Node, apply, constant

_RANK = {"bool": 0, "int": 1, "float": 2}
_ALWAYS_FLOAT = (
    "divide",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "logaddexp",
    "sin",
    "cos",
    "tanh",
)
_BITWISE = {"and": "logical_and", "or": "logical_or", "invert": "logical_not"}
_AS_LOGIC = {
    **dict.fromkeys(["add", "maximum", "at_least"], "or"),
    **dict.fromkeys(["multiply", "minimum", "at_most"], "and"),
}
ON_CONDITIONS = (*_BITWISE, *_AS_LOGIC, "abs", "floor")  # these give a condition again
_LARGEST_UNROLLED_POWER = 8


def converted(x: Node, kind: str) -> Node:
    if x.type == kind:
        return x
    if kind == "bool":
        return apply("not_equal", x, converted(constant(False), x.type))
    if x.type == "bool":
        yes, no = (ONE, ZERO) if kind == "float" else (constant(1), constant(0))
        return apply("where", x, yes, no)
    return apply("to_float", x)


def _promoted(*args: Node, least: str = "int") -> list[Node]:
    kind = max([least, *(x.type for x in args)], key=_RANK.__getitem__)
    return [converted(x, kind) for x in args]


def operate(op: str, *args: Node) -> Node:
    """What NumPy's function would give. It raises `TypeError` where that would."""
    if all(x.type == "bool" for x in args):
        if op in ("abs", "floor"):
            return args[0]
        op = _AS_LOGIC.get(op, op)
    if op in _BITWISE:
        args = tuple(_promoted(*args, least="bool"))
        if args[0].type == "float":
            raise TypeError(
                "&, |, ^ and ~ take conditions, or a score rule's integers, and not floats. They "
                "bind tighter than a comparison, so write (a < b) & (c < d)"
            )
        return apply(_BITWISE[op] if args[0].type == "bool" else f"bitwise_{op}", *args)
    if op == "where":
        condition, (yes, no) = converted(args[0], "bool"), _promoted(*args[1:], least="bool")
        if yes.type != "bool":
            return apply("where", condition, yes, no)
        otherwise = operate("and", operate("invert", condition), no)
        return operate("or", operate("and", condition, yes), otherwise)
    if op == "pow":
        return _power(*args)
    is_float = op in (*_ALWAYS_FLOAT, "with_slope", "nonnegative")
    args = tuple(_promoted(*args, least="float" if is_float else "int"))
    if args[0].type == "float":
        return _floor_quotient(*args) if op == "floor_divide" else apply(op, *args)
    if op in ("floor_divide", "remainder"):  # by zero, both give zero
        by_zero = apply("equal", args[1], constant(0))
        found = apply(op, args[0], apply("where", by_zero, constant(1), args[1]))
        return apply("where", by_zero, constant(0), found)
    return args[0] if op == "floor" else apply(op, *args)


def _power(base: Node, exponent: Node) -> Node:
    n = exponent.value if exponent.op == "constant" else math.nan
    base, exponent = _promoted(base, exponent)
    if n == 0.5:
        return apply("sqrt", base)
    if n == 0:
        return converted(constant(True), base.type)
    if n in range(1, 64 if base.type == "int" else _LARGEST_UNROLLED_POWER + 1):
        half = _power(base, constant(int(n) // 2))
        square = apply("multiply", half, half)
        return base if n == 1 else apply("multiply", square, base) if n % 2 else square
    of_integers = base.type == "int"
    base, exponent = _promoted(base, exponent, least="float")
    if n == -1:
        return apply("divide", ONE, base)
    power = apply("pow", base, exponent)
    if not of_integers:
        return power
    # A device's pow may be some roundings off, which `i % 2**n == 0` would notice.
    is_small = apply("less", apply("abs", power), constant(2.0**22))
    rounds = apply("logical_and", apply("less_equal", ZERO, exponent), is_small)
    return apply("where", rounds, apply("floor", apply("add", power, constant(0.5))), power)


def _floor_quotient(a: Node, b: Node) -> Node:
    """a // b. It comes from the exact remainder, since floor(a / b) is one too high at 1 // 0.1."""
    rest = apply("remainder", a, b)
    near = apply("divide", apply("subtract", a, rest), b)
    below = apply("floor", near)
    rounds_up = apply("less", constant(0.5), apply("subtract", near, below))
    whole = apply("where", rounds_up, apply("add", below, ONE), below)
    endless = apply("equal", apply("abs", rest), constant(math.inf))
    whole = apply("where", endless, constant(-1.0), whole)
    return apply("floor", apply("where", apply("equal", b, ZERO), apply("divide", a, b), whole))
