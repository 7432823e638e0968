"""Random source text for both kinds of rule, as people write it, mistakes included.

The forms add to those of the tests' random rules, which are valid by construction. `{name}` stands
for any form of that kind, and now and then a slip puts one of another kind there.
"""

import re
from typing import NamedTuple

from tests.rules import random_rules as score
from tests.states import random_rules as state

CONSTANTS = [
    *("0.5", "2", "-1", "True", "0", "1.0", "-0.25", "np.float64(0.75)", "np.int64(3)"),
    *("np.True_", "np.sqrt(2.0)", "math.log(2)", "xp.sqrt(2)", "xp.pi", "(2 ** -0.5)"),
]
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]

# f, i and b are a float, an integer and a condition, x is any of them, and c is a constant.
SCORE_FORMS = {
    "c": CONSTANTS,
    "x": ["{f}", "{b}", "{i} % 4", "{c}"],
    "f": [
        *score.FLOATS,
        *(f"{{f}} {op} {{x}}" for op in "+-*"),
        *(f"{{x}} {op} {{f}}" for op in "+-*"),
        *("{x} / (2 + xp.cos({x}))", "{f} / 3", "+{f}", "abs({f})"),
        *("np.float32(0.1) * {f}", "sum([{f}, {x}, {x}])", "pow({f}, 2)", "{f} ** 0", "{f} ** 1"),
        *("(1 + {f} ** 2) ** -1", "(1 + {f} ** 2) ** 0.5", "(1 + {f} ** 2) ** -1.5"),
        *("xp.tanh({f}) ** 9", "xp.tanh({f}) ** 2.0", "xp.tanh({f}) ** ({i} % 4)", "{f} ** {b}"),
        *("(-1.0) ** {i}", "0.9 ** abs({i})", "2 ** ({i} % 3) / 4", "(1 + abs({i})) ** -0.5"),
        *("xp.clip({f}, {c}, None)", "xp.clip({x}, max={f})", "xp.clip({x}, {f}, {f})"),
        *("xp.maximum({x}, {f})", "xp.minimum({f}, {x})", "xp.logaddexp({x}, {x})"),
        *("xp.where({i}, {f}, {x})", "xp.where({b}, {x}, {f})", "xp.tanh({x})", "{i} / 64"),
        *("xp.where(x > 0, xp.log(x * x * x + x), {f})", "xp.where(n != 0, {f} / n, 0)"),
        *("xp.where(y > 0.1, xp.sqrt(y), {x})", "xp.exp(-xp.logaddexp(-{f}, 0.0))"),
        "xp.logaddexp(xp.where({b}, {f}, -xp.inf), {f})",
        "xp.maximum(xp.where({b}, -xp.inf, {f}), -1.0)",
    ],
    "i": [
        *score.INTEGERS,
        *("{i} ^ {i}", "{b} ^ {i}", "np.int64(6) ^ {i}", "5 & {i}", "{i} | {b}", "-{i}", "+{i}"),
        *("{i} * {b}", "{b} + {i}", "1 - {b}", "7 // {i}", "np.int64(7) % {i}", "{i} % {i}"),
        *("{i} // {i}", "{i} // -2", "{i} * ({i} % 3)", "xp.square({i} % 5)", "{i} ** 0"),
        *("xp.floor({i})", "xp.maximum({i}, {b})", "xp.clip({i}, {b}, {i})", "sum([{b}, {b}])"),
        *("xp.where({b}, 1, {b})", "pair.key_index - pair.query_index", "({i} * 2**40 + 1) % 7"),
    ],
    "b": [
        *score.CONDITIONS,
        *(f"{{i}} {op} {{i}}" for op in COMPARISONS),
        *(f"{{c}} {op} {{i}}" for op in COMPARISONS),
        *(f"pair.key_index {op} pair.query_index" for op in COMPARISONS),
        *(f"{{b}} {op} {{b}}" for op in ("^", "+", "*", "==", "!=", "<")),
        *("np.True_ ^ {b}", "np.False_ | {b}", "True & {b}", "abs({b})", "xp.floor({b})"),
        *("xp.maximum({b}, {b})", "xp.minimum({b}, {b})", "xp.clip({b}, {b}, {b})"),
        *("xp.where({b}, {b}, {b})", "abs(pair.lag) < 9.1", "{f} < {f} + 0.013"),
        *("{i} % 2 ** ({i} % 5) == 0", "{i} // 3 ** ({i} % 4) % 2 == 1"),
    ],
    "line": [
        *("x = {f}", "y = x", "x, y = y, {f}", "n = {i}", "m = {b}", "x += {f}", "x -= {x}"),
        *("x *= {f}", "y /= 2", "y **= 2", "n += {i}", "n //= 2", "n %= 7", "m &= {b}"),
        *("m |= {b}", "m ^= {b}", "unused = {f}", "if 2 > 1: y = {f}"),
        "for step in range(3): x = xp.tanh(x) + step * {f}",
    ],
    "logit": [
        *("x + {f}", "pair.score + {f}", "x * {f} + y", "{x}", "xp.where({b}, x + {f}, -xp.inf)"),
        *("xp.where(m | {b}, {f}, -math.inf)", "x + xp.log(1.0 * {b})"),
    ],
    "weight": ["x * {f}", "{x}", "xp.where({b}, x + {f}, 0)", "{b} * x", "xp.maximum(x, 0) ** 2"],
    "near": [
        *("abs(pair.lag) < 30 + {i} % 9", "pair.query_index // 50 == pair.key_index // 50"),
        *("(pair.key_index < 4) | (pair.lag < 20)", "(abs(pair.lag) < 70) & {b}"),
        *("abs(pair.query_index - pair.key_index) <= {i} % 40", "pair.lag ** 2 < 900 + {f}"),
        *("(pair.query_index ^ pair.key_index) < 64", "{i} // 64 == {i} // 64"),
    ],
    "far logit": [
        *("xp.where({near}, {logit}, -xp.inf)", "{logit} - abs(pair.lag) * (2 + {f})"),
        *("{logit} - 0.02 * pair.lag ** 2", "{logit} - 120 * ~{near}"),
    ],
    "far weight": ["xp.where({near}, {weight}, 0.0)", "{weight} * xp.exp(-abs(pair.lag))"],
}
# Where these jump, float32 may land on the other side.
JUMPS = [
    *("xp.floor(2 * {f})", "{f} // 0.7", "{f} % 0.7", "{f} % (1.3 + xp.cos({f}))", "2.5 % {f}"),
    *("{f} // ({i} % 3 + 1)", "xp.where({f}, {f}, {x})", "1.0 * ({f} == {x})", "pair.lag % 3"),
]
SCORE_MISTAKES = [
    *("max({f}, 0)", "min({i}, {i})", "{f} if {b} else 0.0", "{b} and {b}", "not {b}"),
    *("0 < {i} < 3", "{i} in (1, 2)", "math.exp({f})", "float({f})", "int({i})", "round({f})"),
    *("np.exp({f})", "np.where({b}, {f}, 0)", "np.multiply({f}, {f})", "np.ones(3) * {f}"),
    *("np.array(2.0) * {f}", "np.arange(9.0)[{i}]", "[0.5, 1.5][{b}]", "{f}[0]", "{f}.T"),
    *("{i} << 1", "1 << {i}", "divmod({i}, 3)[0]", "{f} @ {f}", "{f}.astype(float)", "len({f})"),
    *("xp.sigmoid({f})", "xp.sum({f})", "xp.power({f}, 2)", "xp.where({b})", "xp.exp(x={f})"),
    *("xp.maximum({f}, {f}, {f})", "xp.clip({f}, a_min=0, a_max=1)", "pair.head", "{f} & {b}"),
    *("{f} * 1j", "{f} + None", "{f} + 'a'", "{f} * 10**400", "{i} / 2**70", "[{f}, {f}]"),
    *("({f}, {f}, {f})", "None", "{b} - {b}", "-{b}", "2 ** -{i}", "xp.log({f})", "{f} / {i}"),
]

# A row is (1, Dv), a column (D, 1), a square (D, D) and a matrix (D, Dv). A single has one entry.
# The first three forms of each kind must end the recursion.
_MORE_STATE_FORMS = {
    "c": CONSTANTS,
    "number": [
        *("{c}", "{c} * {number}", "{number} - {c}", "t + True", "xp.maximum(h, True)", "rate"),
        *("1.0 * {test}", "flag + t", "({key} @ {key}).T", "xp.sum({key test}) / k.shape[-1]"),
        *("xp.tanh({value} @ {value})", "{key}.sum() / 2", "xp.tanh(xp.sum({square}))"),
        *("{key} @ {square} @ {key}", "xp.sum({single})", "xp.sum({number})", "{number} % 0.7"),
        *("state.shape[1] // 2 / v.shape[0]", "xp.clip({number}, -0.5, 0.5)", "{number} ** 2"),
    ],
    "test": [
        *("flag", "t > 0", "~flag", "{number} < 0.13", "np.float64(0.1) < t", "{test} & {test}"),
        *("{test} ^ {test}", "{test} + {test}", "abs({test})", "{key test} @ {key test}", "True"),
    ],
    "key test": [
        *("m", "k > 0", "a < 0.1", "~{key test}", "{key test} | {test}", "{key test} + m"),
        *("m | True", "m & ~m", "abs({key test})", "xp.where({test}, flag, {key test})"),
        *("xp.sum({key test}[None], axis=0) + m > 1", "xp.clip(m, {key test}, True)"),
    ],
    "value test": ["n", "v > 0", "b < 0.1", "~{value test}", "{value test} * {test}"],
    "key": [
        *("key", "{key}.T", "+{key}", "{key}.copy()", "{key} + {number}", "{c} * {key}"),
        *("{key} * {key test}", "0.3 * {key test}", "{square} @ {key}", "{key} @ {square}"),
        *("xp.sum({square}, axis=0)", "{square}.sum(1)", "xp.sum({column}, axis=-1)", "{key}[:]"),
        *("0.3 * k ** 0", "xp.where(m, t, t)", "xp.where({key test}, {key}, {number})"),
        *("{key} * {single}", "xp.where(k > 0, xp.sqrt(k), 0)", "xp.clip({key}, max=0.3)"),
        *("{key} / xp.sqrt(1 + xp.sum(a * a, axis=-1, keepdims=True))", "{key} // 0.3 / 4"),
    ],
    "value": [
        *("value", "{value}.T", "{value} * {value test}", "1.0 * {value test}", "{c} - {value}"),
        *("{key} @ {matrix}", "xp.sum({row}, axis=0)", "{matrix}.sum(axis=0)", "v ** 0"),
        *("xp.logaddexp({value}, {number})", "{single} * {value}", "xp.clip({value})"),
        *("xp.where(v > 0, xp.log(v), {value})", "{value} ** 2 / 2", "{single} @ {row}"),
    ],
    "single": [
        *("k @ q[:, None]", "k[None] @ a", "a[:, None].sum(0)", "{key} @ {column}"),
        *("xp.sum({row}, axis=1) / 4", "xp.tanh({single})", "t[..., None]"),
    ],
    "column": [
        *("k[:, None]", "a[..., None]", "q[:, None]", "{key}[:, None]", "{key}[None].T", "column"),
        *("{square} @ {column}", "{column} * {number}", "xp.tanh({column})", "{column} - {column}"),
        *("{column} @ ({key}[None] @ {column})", "{column} * {single}"),
    ],
    "row": [
        *("v[None]", "b[None, :]", "v[None, ...]", "{value}[None]", "{key}[None] @ {matrix}"),
        *("({key}[None] @ {column}) * {value}", "{row} + {value}", "{column}.T @ {matrix}"),
        *("{value}[:, None].T", "xp.sum({matrix}, axis=0, keepdims=True)"),
    ],
    "square": [
        *("xp.outer(k, q)", "xp.eye(k.shape[0])", "xp.diag(a)", "xp.outer({key}, {key})"),
        *("xp.diag({key})", "{square} + {square}", "{square} - {number}", "{square} @ {square}"),
        *("{square} * {square}", "{square} * {key}", "{column} * {square}", "{square}.T"),
        *("{column} @ {key}[None]", "{column} - {key}", "-{square} / 2", "xp.diag({key test})"),
        *("xp.where({key test}[:, None], {square}, {square})", "xp.outer({key test}, m)"),
    ],
    "matrix": [
        *("xp.outer(k, v)", "k[:, None] * b", "xp.outer(a, v)", "xp.outer({key}, {value})"),
        *("{column} @ {row}", "{column} * {value}", "{row} * {column}", "{column} + {value}"),
        *("{matrix} * {matrix}", "{matrix} - {matrix}", "{matrix} * {value}", "{c} * {matrix}"),
        *("{square} @ {matrix}", "{matrix} / (2 + b * b)", "{column} / (2 + v * v)", "-{matrix}"),
        *("xp.where({test}, {matrix}, {value})", "xp.where({key test}[:, None], {matrix}, 0)"),
        *("xp.outer({key test}, {value test})", "m[:, None] + {value test}", "{number} - {matrix}"),
        "xp.where((a > 0)[:, None] & flag, xp.outer(k, xp.sqrt(flag - 0.5 + 0 * v)), 0)",
    ],
    "decay": [
        *("xp.exp(g)", "xp.exp(g) ** (2 * flag)", "xp.exp(g) ** (1 + t * t)", "0.0 ** flag"),
        *("{decay} * {decay}", "0.5 * {decay} + 0.25 * {decay}", "{decay} / 2", "1", "0"),
        *("xp.sqrt(xp.exp(-t * t))", "xp.where({test}, {decay}, 0)", "1 / (1 + xp.exp({number}))"),
        *("xp.where({key test}[:, None], {decay}, {decay})", "np.float64(0.8)", "1.05"),
        *("xp.exp(-t * t * k ** 0)[:, None]", "xp.exp(-abs({single}))", "xp.exp(-1.0 * flag)"),
        "xp.where(flag, True, False) + xp.where(t > 0, True, False)",
    ],
    "read": [
        *("{key}.T @ state", "xp.sum(state, axis=0)", "(old * {column}).sum(0)", "-{read}"),
        *("xp.sum({column}.T @ state, axis=0)", "{key} @ ({square} @ state)", "{read} + {value}"),
        *("{key} @ (state - old)", "{key} @ (state + {matrix})", "{key test} @ state"),
        *("{key} @ ({number} * state)", "{single} * {read}", "{c} * {read}"),
    ],
    "step": [
        *("state = state + {matrix}", "state = {matrix} + state * {decay}", "state += {matrix}"),
        *("state *= {decay}", "state -= 0.3 * xp.outer({key}, {read})", "state /= 1.2"),
        *("state = xp.diag(xp.exp(-{key} ** 2)) @ state", "state = state - (0.1 * state - {row})"),
        *("state = xp.where({test}, state, {matrix})", "state = xp.where({test}, 0, state)"),
        *("state = xp.where({key test}[:, None], state, {decay} * old)", "state = {matrix}"),
        *("state = state + 0.3 * {column} @ ({row} - {key}[None] @ state)", "old = state"),
        *("old = state.copy()", "old = +state", "key = {key}", "value = {value}", "out = v"),
        *("column = key[:, None]", "rate = {number}", "rate *= {number}", "out += {read}"),
        *("key *= {number}", "k /= 2", "value -= {value}", "v += {number}", "column *= 0.5"),
        *("key @= {square}", "m |= {key test}", "out *= {value}", "for x in (q, k): x *= 0.5"),
        *("state = {mistake} * state", "state = state + xp.outer({key}, {mistake})"),
        "rate = xp.where(flag, t, h); first = rate; rate += 1; out = out * first",
        "for step in range(3): state = state + 0.3 * xp.outer({key}, {value} - {read})",
    ],
    "output": [
        *("{read}", "{value}", "out", "out + {read} / (1 + xp.sum({read} ** 2))", "{value test}"),
        *("xp.where({read} > 0.01, {read}, out)", "out + xp.sum(state) * v", "{read} * {read}"),
        "out + {key} @ xp.outer(k * xp.tanh(xp.sum({read})), {read})",
    ],
}
STATE_FORMS = {x: state.FORMS.get(x, []) + more for x, more in _MORE_STATE_FORMS.items()}
STATE_MISTAKES = [
    *("state", "state.T", "state.T @ {key}", "state @ {value}", "xp.outer({value}, {key})"),
    *("xp.tanh(state)", "state * state", "state ** 2", "abs({matrix})", "1 / {matrix}", "k * v"),
    *("xp.tanh({read})", "{read} * b", "xp.sum({read})", "xp.sum(state, axis=1)", "1 - t", "t"),
    *("xp.exp({value})", "xp.exp({key})", "{value}[:, None] * {key}", "{key}[0]", "state[0]"),
    *("{key}[: k.shape[0] // 2]", "{key}[::-1]", "{key}[{key test}]", "{key}[:, None, None]"),
    *("xp.sum({key}, axis=1)", "xp.sum({matrix}, axis=(0, 1))", "xp.sum({key}, np.int64(0))"),
    *("xp.eye(len(k))", "xp.eye(3)", "xp.eye(v.shape[0])", "xp.diag({square})", "xp.diag(v)"),
    *("xp.dot({key}, state)", "xp.linalg.norm({key})", "{key}.mean()", "{key}.reshape(-1, 1)"),
    *("np.outer({key}, {value})", "np.matmul({key}, state)", "np.ones(3) @ state", "sum({key})"),
    *("max({number}, 0)", "{value} if {test} else v", "{test} and {test}", "math.exp({number})"),
    *("{number} @ {key}", "{number} & {test}", "flag & 1", "xp.log({key})", "None", "(v, v)"),
    *("xp.where({value test}, state, 0)", "xp.outer({column}, {row})", "xp.zeros_like(v)"),
]
# Each is valid but for its length.
LONG_STEPS = [
    "for _ in range(COUNT // 8): state = (state + state) / 2",
    "out = k @ state\n    for _ in range(COUNT): out = 0.99 * out\n    state += xp.outer(k, out)",
    "out = k @ state\n    for _ in range(COUNT): out = out - v",
    "d = xp.exp(-t * t)\n    for _ in range(COUNT // 8): d = xp.sqrt(d * d)\n    state = d * state",
    "d = xp.exp(-t * t)\n    for _ in range(COUNT): d = 0.999 * d\n    state = d * state",
    "for _ in range(COUNT): key = -key\n    state = state + xp.outer(key, v)",
    "for step in range(COUNT // 20): state = state + xp.outer(k + step, 0.1 * v)",
]
STATE_KINDS = state.KINDS | {"g": "token", "m": "like_k", "n": "like_v"}


class Body(NamedTuple):
    source: str  # of a function called `rule`
    has_slipped: bool


class _Writer:
    """Fills forms. At the greatest depth, a kind that has `leaves` takes one of those."""

    def __init__(self, rng, forms, leaves, mistakes, swappable):
        self.rng, self.forms, self.leaves = rng, forms, leaves
        self.mistakes, self.swappable = mistakes, swappable
        self.slip_rate, self.has_slipped = rng.choice([0, 0, 0.03, 0.1]), False

    def filled(self, form, depth):
        return re.sub(r"\{([a-z ]+)\}", lambda x: f"({self.drawn(x[1], depth)})", form)

    def drawn(self, kind, depth):
        rng, forms = self.rng, self.forms[kind]
        if kind in self.swappable and rng.random() < self.slip_rate:
            self.has_slipped = True
            forms = rng.choice([self.mistakes, self.forms[rng.choice(self.swappable)]])
        elif kind == "mistake":
            self.has_slipped = True
        elif depth <= 0:
            forms = self.leaves.get(kind, forms)
        return self.filled(rng.choice(forms), depth - rng.choice([1, 1, 2]))


def _function(parameters, lines):
    return "\n    ".join([f"def rule({', '.join(parameters)}):", *lines]) + "\n"


def score_body(rng, operands, *, softmax, jumps, far):
    """An operand's name starts with its type's letter. A `far` rule hides or fades distant keys."""
    own = {"f": ["x", "y", "0.5"], "i": ["n", "pair.width", "3"], "b": ["m"]}
    leaves = {x: score.FIELDS[x] + own[x] + 3 * [y for y in operands if y[0] == x] for x in own}
    forms = SCORE_FORMS | {"f": SCORE_FORMS["f"] + JUMPS * jumps}
    writer = _Writer(rng, forms, leaves, SCORE_MISTAKES, "fibc")
    lines = ["x, y, n, m = pair.score, pair.dot / 4, pair.key_index, pair.query_index % 3 > 0"]
    lines += [writer.drawn("line", 3) for _ in range(rng.randrange(4))]
    result = writer.drawn("far " * far + ("logit" if softmax else "weight"), 4 + far)
    if softmax and rng.random() < 0.3:
        result += f", {writer.drawn('x', 3)}"
    source = _function(["xp", "pair", *operands], [*lines, f"return {result}"])
    return Body(source, writer.has_slipped)


def state_body(rng):
    leaves = {kind: forms[:3] for kind, forms in STATE_FORMS.items() if kind != "c"}
    leaves["key"], leaves["value"] = [*leaves["key"], "key"], [*leaves["value"], "value"]
    swappable = [x for x in STATE_FORMS if x not in ("step", "output")]
    writer = _Writer(
        rng, STATE_FORMS | {"mistake": STATE_MISTAKES}, leaves, STATE_MISTAKES, swappable
    )
    lines = [
        f"old, key, value = {rng.choice(['state, k, v', '1 * state, 0.5 * k, 0.5 * v'])}",
        "out, rate, column = 0.5 * v, t, 0.5 * k[:, None]",
        *(writer.drawn("step", 3) for _ in range(rng.randint(1, 3))),
    ]
    if rng.random() < 0.02:
        lines.append(rng.choice(LONG_STEPS).replace("COUNT", str(rng.randrange(100, 420))))
    if rng.random() < 0.5:
        lines.append("state = state + xp.outer(k, v)")
    result = rng.choices(["state, {output}", "{output}, state", "{output}", "state, {row}"],
                         [60, 1, 1, 1])[0]  # fmt: skip
    lines.append(f"return {writer.filled(result, 3)}")
    return Body(_function(["xp", "state", *"qkv", *STATE_KINDS], lines), writer.has_slipped)
