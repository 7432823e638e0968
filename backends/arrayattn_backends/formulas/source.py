"""A plan as source text that C++, CUDA and Metal all compile.

The text is one struct of static functions. Each takes a context `at`, through which it reads its
inputs and hands over its results, so the kernel decides where everything lives:

- `head` reads `width()`, `operand_float(place)`, `operand_int` and `operand_bool`, and calls
  `set_float(slot, x)` and `set_int`. The others may read `head_float(slot)` and `head_int(slot)`.
- `query`, `key` and `lag` do the same, and read `query_norm2()`, `key_norm2()` or `offset()`.
- `logit` reads `dot()`, `time_lag()`, pair operands, `query_float(slot)`, `lag_int(slot)` and so
  on. It calls `keep(n, x)`, and returns the logit.
- `weight` also reads `kept(n)` and `probability()`, and returns the weight.
- `pull` also reads `d_weight()` and `mean()`, and calls `set_weight(x)`, `set_d_dot(x)`,
  `add_head(n, x)` and so on.

Gradient n is the nth of `Plan.gradients`, and is computed only if `at.wants(n)`. Its leaf picks the
method: `add_head`, `add_query`, `add_key`, `add_lag`, `add_pair` or `add_time_lag`. Terms that only
`pull` reads are computed only if `at.backward()`. A boolean term is stored as a float.

The kernel defines `At::Float` and `At::Int`, scalars or vectors with + − * and a constructor from a
literal; `RULE_FUNCTION`, the functions' qualifiers; `RULE_CONTEXT`, a reference to `At`;
`RULE_INFINITY` and `RULE_NAN`; and each of `graph.OPERATIONS` in the namespace `op`. A built-in
formula takes exp, log, log1p and divide from the namespace `unchecked`.

Both passes must get the same bits for a logit. So its products go through `op::multiply`, which no
compiler may fuse with a sum, or `op::multiply_add`. Only gradients use `*` on floats.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from arrayattn_backends.formulas.graph import ACROSS, AXES, HOISTED_SCOPES, TIME_LAG, Node, in_order
from arrayattn_backends.formulas.plan import Plan

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*"}
_UNCHECKED = ("exp", "log", "log1p", "divide")
_LONGEST_INLINED = 48


def slots(terms: Sequence[Node]) -> dict[Node, tuple[str, int]]:
    """Where each of a scope's terms is stored: ("float" or "int", its number among those)."""
    counts: Counter[str] = Counter()
    found = {}
    for term in terms:
        store = "int" if term.type == "int" else "float"
        found[term] = store, counts[store]
        counts[store] += 1
    return found


def source(plan: Plan, name: str, *, float64: bool = False) -> str:
    """The struct `name`. Its literals are float32 unless `float64` is set."""
    writer = _Writer(plan, float64)
    lines = [*_sizes(plan)]
    for scope in HOISTED_SCOPES:
        lines += writer.hoisted(scope)
    lines += [*writer.logit(), *writer.weight(), *writer.pull()]
    return _struct(name, lines)


def run_source(inputs: Sequence[Node], outputs: Sequence[Node], name: str) -> str:
    """The struct `name`, for a run of elementwise work in one of our own recurrences.

    Its one function reads `at.get(n)` for each input, and calls `at.set(n, x)` with the numbers
    that follow for the outputs.
    """

    def stored(node: Node, number: int) -> Callable[[str], str]:
        value = "op::where({}, F(1), F(0))" if node.type == "bool" else "{}"
        return lambda x: f"at.set({number}, {value.format(x)});"

    known = {
        x: f"op::not_equal(at.get({n}), F(0))" if x.type == "bool" else f"at.get({n})"
        for n, x in enumerate(inputs)
    }
    results = [(x, stored(x, n)) for n, x in enumerate(outputs, len(inputs))]
    lines = _Statements(built_in=True, float64=True).function("void", "run", results, known)
    return _struct(name, lines)


def functions_source(functions: Mapping[str, Sequence[Node]], name: str) -> str:
    """The struct `name`, in float32 and with no product fused.

    Each function calls `at.set_float(n, x)` for its nth output. It reads a leaf by its operation's
    name, with the leaf's value as the argument if it has one.
    """
    lines = []
    for function, outputs in functions.items():
        nodes = in_order(outputs)
        leaves = (x for x in nodes if x.op not in ("constant", "operand") and x.value is not None)
        known = {x: f"at.{x.op}({x.value})" for x in leaves}
        results = [(x, f"at.set_float({n}, {{}});".format) for n, x in enumerate(outputs)]
        lines += _Statements(False, False, set(nodes)).function("void", function, results, known)
    return _struct(name, lines)


class TokenResult(NamedTuple):
    node: Node
    axis: str  # its statement is repeated for each feature of this, unless it is "token"
    statement: str  # with {} for the value


def token_source(results: Sequence[TokenResult], known: dict[Node, str]) -> list[str]:
    """The statements for one token of a recurrence, in the terms of gpu/src/tokens.h.

    `known` has an expression for each leaf. That of a vector is for its item n.
    """
    writer, lines = _Statements(built_in=False, float64=False), []
    text: dict[Node, str] = {}
    # The loads come first, so that they are in flight together.
    for node in sorted(in_order([x.node for x in results], known), key=lambda x: x not in known):
        name, args = f"x{len(text)}", [] if node in known else [text[x] for x in node.args]
        if node.op == "constant":
            text[node] = writer._expression(node, [])
            continue
        if node in known:
            value = known[node]
        elif node.op in ACROSS and node.scope == "token":
            axis = "like_v" if node.op == "sum_like_v" else "like_k"
            is_sum, width = node.op != "largest", "value_width" if axis == "like_v" else "width"
            joined = f"{name} + {args[0]}" if is_sum else f"op::maximum({name}, {args[0]})"
            lines += [
                f"float {name} = {'0.0f' if is_sum else '-RULE_INFINITY'};",
                f"{axis.upper()} if (column_of(at, n) < call.{width}) {name} = {joined};",
                f"{name} = {'sum' if is_sum else 'largest'}_of_lanes({name});",
            ]
            text[node] = name
            continue
        elif node.op in ACROSS:
            value = f"{node.op}(at, n, {', '.join(args)})"
        else:
            value = _bare(writer._expression(node, args))
        if node.scope in AXES:
            items = "kKeyItems" if node.scope == "like_k" else "kValueItems"
            lines.append(f"{node.type} {name}[{items}]; {node.scope.upper()} {name}[n] = {value};")
            text[node] = f"{name}[n]"
        else:
            lines.append(f"const {node.type} {name} = {value};")
            text[node] = name
    loops = {axis: f"{axis.upper()} " for axis in AXES}
    return lines + [loops.get(axis, "") + line.format(text[x]) for x, axis, line in results]


def _struct(name: str, lines: list[str]) -> str:
    return f"struct {name} {{\n{textwrap.indent(chr(10).join(lines), '    ')}\n}};\n"


def _sizes(plan: Plan) -> list[str]:
    sizes = []
    for scope in HOISTED_SCOPES:
        for prefix, terms in (("kForward", plan.forward_terms), ("k", plan.terms)):
            stores = Counter(store for store, _ in slots(terms[scope]).values())
            sizes += [
                f"{prefix}{scope.title()}{x.title()}s = {stores[x]}" for x in ("float", "int")
            ]
    sizes += [f"kKept = {len(plan.kept)}", f"kGradients = {len(plan.gradients)}"]
    rows = [", ".join(sizes[i : i + 4]) for i in range(0, len(sizes), 4)]
    return ["enum {", *(f"    {row}," for row in rows), "};"]


class _Statements:
    """`exact` holds the nodes whose products no compiler may fuse with a sum."""

    def __init__(self, built_in: bool, float64: bool, exact: Container[Node] = ()) -> None:
        self.built_in, self.float64, self.exact = built_in, float64, exact

    def function(
        self,
        returns: str,
        name: str,
        results: Sequence[tuple[Node, Callable[[str], str]]],
        known: dict[Node, str],
    ) -> list[str]:
        """Each result is a node, and what makes a statement of its expression."""
        outputs = [node for node, _ in results]
        nodes = in_order(outputs, known)
        uses = Counter([*outputs, *(x for node in nodes if node not in known for x in node.args)])

        body: list[str] = []
        text: dict[Node, str] = {}
        for node in nodes:
            text[node] = known.get(node) or self._expression(node, [text[x] for x in node.args])
            shared = uses[node] > 1 or len(text[node]) > _LONGEST_INLINED
            if shared and node.op != "constant":
                body.append(f"const auto x{len(body)} = {_bare(text[node])};")
                text[node] = f"x{len(body) - 1}"
        body += [statement(_bare(text[node])) for node, statement in results]
        for alias, kind in (("I", "Int"), ("F", "Float")):
            if any(f"{alias}(" in line for line in body):
                body.insert(0, f"using {alias} = typename At::{kind};")
        start = f"template <class At> RULE_FUNCTION {returns} {name}(RULE_CONTEXT"
        return [f"{start} at) {{", *(f"    {x}" for x in body), "}"] if body else [f"{start}) {{}}"]

    def _expression(self, node: Node, args: list[str]) -> str:
        if node.op == "constant":
            return self._literal(node.value)
        if node.op == "operand":
            return f"at.operand_{node.type}({node.value})"
        if not args:
            return f"at.{node.op}()"
        exact = node.op == "multiply" and node.type == "float" and node in self.exact
        if node.op in _OPERATORS and not exact:
            return f"({args[0]} {_OPERATORS[node.op]} {args[1]})"
        if node.op == "negative":
            return f"(-{args[0]})"
        space = "unchecked" if self.built_in and node.op in _UNCHECKED else "op"
        return f"{space}::{node.op}({', '.join(map(_bare, args))})"

    def _literal(self, value: bool | int | float) -> str:
        if isinstance(value, bool):
            return f"op::{'equal' if value else 'not_equal'}(F(0), F(0))"
        if isinstance(value, int):  # no literal spells the lowest integer
            return f"(I({value + 1}) - I(1))" if value == -(2**63) else f"I({value})"
        with np.errstate(over="ignore"):
            rounded = value if self.float64 else np.float32(value)
        if math.isnan(rounded):
            return "F(RULE_NAN)"
        if math.isinf(rounded):
            return f"F({'-' * (value < 0)}RULE_INFINITY)"
        return f"F({rounded!s}{'' if self.float64 else 'f'})"


class _Writer(_Statements):
    def __init__(self, plan: Plan, float64: bool) -> None:
        super().__init__(plan.formula.built_in, float64, set(in_order([plan.logit, plan.weight])))
        self.plan = plan
        self.slots = {scope: slots(terms) for scope, terms in plan.terms.items()}

    def hoisted(self, scope: str) -> list[str]:
        def store(term: Node) -> Callable[[str], str]:
            kind, slot = self.slots[scope][term]
            guard = "" if term in self.plan.forward_terms[scope] else "if (at.backward()) "
            stored = "op::where({}, F(1), F(0))" if term.type == "bool" else "{}"
            return lambda x: f"{guard}at.set_{kind}({slot}, {stored.format(x)});"

        return self._function("void", scope, scope, [(x, store(x)) for x in self.plan.terms[scope]])

    def logit(self) -> list[str]:
        results = [(x, f"at.keep({n}, {{}});".format) for n, x in enumerate(self.plan.kept)]
        results.append((self.plan.logit, "return {};".format))
        return self._function("typename At::Float", "logit", "pair", results)

    def weight(self) -> list[str]:
        results = [(self.plan.weight, "return {};".format)]
        return self._function("typename At::Float", "weight", "pair", results, self.plan.kept)

    def pull(self) -> list[str]:
        results = [(self.plan.weight, "at.set_weight({});".format)]
        if self.plan.d_dot is not None:
            results.append((self.plan.d_dot, "at.set_d_dot({});".format))
        for n, (leaf, value) in enumerate(self.plan.gradients.items()):
            target = "time_lag" if leaf is TIME_LAG else leaf.scope
            results.append((value, f"if (at.wants({n})) at.add_{target}({n}, {{}});".format))
        return self._function("void", "pull", "pair", results, self.plan.kept)

    def _function(
        self,
        returns: str,
        name: str,
        scope: str,
        results: Sequence[tuple[Node, Callable[[str], str]]],
        kept: Sequence[Node] = (),
    ) -> list[str]:
        known = {x: f"at.kept({n})" for n, x in enumerate(kept)}
        for other in set(HOISTED_SCOPES) - {scope}:
            for term, (kind, slot) in self.slots[other].items():
                read = f"at.{other}_{kind}({slot})"
                known[term] = f"op::not_equal({read}, F(0))" if term.type == "bool" else read
        return self.function(returns, name, results, known)


def _bare(expression: str) -> str:
    """Without its outer brackets. An expression that starts with one is wholly inside it."""
    return expression[1:-1] if expression.startswith("(") else expression
