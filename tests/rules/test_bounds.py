"""No value of a graph leaves the interval that its bounds give, and the intervals are tight."""

import math

import numpy as np
import pytest

from arrayattn._rules.arithmetic import operate
from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.bounds import intervals
from arrayattn_backends.formulas.graph import DOT, OFFSET, apply, constant, in_order, leaf

BOXES, SAMPLES = 200, 24
LEAVES = {
    kind: [leaf("operand", kind, "pair", n) for n in range(3)] for kind in ("float", "int", "bool")
}
CONSTANTS = {
    "float": [0.0, 0.1, -1.0, 2.0, 0.5, -7.3, 1e30, math.inf, -math.inf],
    "int": [0, 1, -1, 3, -5, 64, -64, 2**24 + 1, 2654435761],
    "bool": [True, False],
}
UNARY = (
    *("negative", "abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
    *("nonnegative", "bitwise_invert", "logical_not", "to_float"),
)
ARITY = {"where": 3, "multiply_add": 3} | dict.fromkeys(UNARY, 1)
OPS = {
    "float": [*graph.ON_NUMBERS, *graph.ON_FLOATS, "to_float", "where"],
    "int": [*graph.ON_NUMBERS, *(x for x in graph.ON_INTS if x != "to_float"), "where"],
    "bool": [*graph.COMPARISONS, *graph.ON_BOOLS],
}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_node(rng, kind, depth, op=None):
    if depth == 0:
        return pick(rng, LEAVES[kind])
    op = op or pick(rng, OPS[kind])
    inner = pick(rng, ["float", "int"]) if op in graph.COMPARISONS else kind
    kinds = ["int" if op == "to_float" else inner] * ARITY.get(op, 2)
    kinds[0] = "bool" if op == "where" else kinds[0]
    args = [random_node(rng, x, rng.integers(depth)) for x in kinds]
    if len(args) > 1 and rng.random() < 0.3:
        args[-1] = constant(pick(rng, CONSTANTS[kinds[-1]]))
    return (operate if op in ("floor_divide", "remainder") else apply)(op, *args)


def random_values(rng, kind, dtype):
    """A row for each box: single points, narrow and wide boxes, and a few odd numbers."""
    shape = BOXES, SAMPLES
    if kind == "bool":
        return rng.random(shape) < rng.choice([0, 0.5, 1], (BOXES, 1))
    centre = rng.standard_normal((BOXES, 1)) * rng.choice([0, 1, 5, 100, 1e8, 1e15], (BOXES, 1))
    values = centre + rng.uniform(-1, 1, shape) * rng.choice([0, 0.01, 1, 4, 100], (BOXES, 1))
    if kind == "int":
        return np.round(values).astype(np.int64)
    odd = rng.choice([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan], shape)
    return np.where(rng.random(shape) < 0.01, odd, values).astype(dtype)


def computed(output, values, dtype):
    functions = {
        "to_float": lambda x: x.astype(dtype),
        "nonnegative": lambda x: np.maximum(x, 0),
        "multiply_add": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(dtype),
    }
    values = dict(values)
    with np.errstate(all="ignore"):
        for x in in_order([output]):
            if x.op == "constant":
                values[x] = np.asarray(x.value, dtype if x.type == "float" else None)
            elif x.args:
                function = functions.get(x.op) or getattr(np, x.op)
                values[x] = function(*(values[arg] for arg in x.args))
    return np.broadcast_to(values[output], (BOXES, SAMPLES))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("kind", "op"), [(kind, op) for kind in OPS for op in OPS[kind]])
def test_no_sampled_value_leaves_its_interval(kind, op, dtype):
    rng = np.random.default_rng([*f"{kind} {op}".encode(), dtype().itemsize])
    values = {x: random_values(rng, x.type, dtype) for own in LEAVES.values() for x in own}
    boxes = {x: (v.min(1, keepdims=True), v.max(1, keepdims=True)) for x, v in values.items()}
    decided = []
    for depth in (1, 1, 1, 2, 2, 3, 3, 4, 4, 5):
        output = random_node(rng, kind, depth, op)
        ((low, high, wild),) = intervals([output], boxes, dtype)
        found = computed(output, values, dtype).astype(np.longdouble)
        assert (wild | ((low <= found) & (found <= high))).all(), in_order([output])
        decided.append(np.mean(~wild & (low == high if kind == "bool" else np.isfinite(high))))
    assert np.mean(decided) > 0.15


def ends(node, **given):
    leaves = {"offset": OFFSET, "dot": DOT}
    ((low, high, wild),) = intervals([node], {leaves[x]: y for x, y in given.items()}, np.float32)
    return None if wild else (low, high)


@pytest.mark.parametrize(
    ("op", "number", "box", "expected"),
    [
        ("remainder", 128, (130, 190), (2, 62)),
        ("remainder", 128, (100, 130), (0, 127)),
        ("remainder", -5, (6, 8), (-4, -2)),
        ("remainder", 7, (3, math.inf), (0, 6)),
        ("floor_divide", 128, (128, 255), (1, 1)),
        ("floor_divide", 128, (-1, math.inf), (-1, math.inf)),
        ("multiply", 0, (5, math.inf), (0, 0)),
        ("less", 64, (64, math.inf), (False, False)),
        ("less", 64, (63, math.inf), (False, True)),
        ("pow", 2, (-3, 2), (0, 9)),
    ],
)
def test_integers_are_tight(op, number, box, expected):
    assert ends(operate(op, OFFSET, constant(number)), offset=box) == expected


def test_a_branch_that_is_not_taken_may_be_anything():
    logit = operate("where", operate("less", OFFSET, constant(8)), DOT, graph.MINUS_INFINITY)
    assert ends(logit, offset=(8, math.inf)) == (-math.inf, -math.inf)
    assert ends(logit, offset=(7, math.inf)) is None
    assert ends(logit, offset=(7, math.inf), dot=(-2, 3)) == (-math.inf, 3)


def test_narrow_integers_wrap_sooner():
    square, box = apply("multiply", OFFSET, OFFSET), {OFFSET: (0, 2**16)}
    assert not intervals([square], box)[0].wild
    assert intervals([square], box, wide_ints=False)[0].wild
