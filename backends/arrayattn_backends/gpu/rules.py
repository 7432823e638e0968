"""The recurrent engine's kernels that are generated from a rule: all that is done token by token.

Each is src/tokens.h, some generated functions, and src/sweep.h or src/decode.h, which calls them.
It declares only what those functions read, so rules that agree in a stage share its compiled code.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from arrayattn_backends.formulas.graph import AXES, ZERO, Node, apply, in_order, leaf, rewritten
from arrayattn_backends.formulas.recurrence import (
    COTANGENT,
    DECAY,
    Recurrence,
    Role,
    read_leaf,
    series_terms,
    step_plan,
)
from arrayattn_backends.formulas.source import TokenResult, token_source
from arrayattn_backends.gpu.declarations import enum, members
from arrayattn_backends.gpu.stages import OF_STATES, Stage, stage, text_of

_MOST_BUFFERS, _MOST_SHARED = 31, 8192  # Metal's limits, the second in floats
_WIDTHS = {"like_k": "call.width", "like_v": "call.value_width", "token": "1"}
_PADDED = {"like_k": "kWidth", "like_v": "kValueWidth"}
_ROWS = {"key": "keys", "feedback": "feedback", "value": "values", "decay": "decays"}
_SCRATCH = "reads, d_keys, d_feedback, d_values, d_readers, d_decays, earlier_peaks, running_totals"
_ARGUMENTS = "const LOCAL Call& call, LOCAL Token& at"


class StateRuleVariant(NamedTuple):
    """All of a recurrent problem that decides the code. Every option is a flag that it reads."""

    formula: Recurrence
    dtype: str
    storage: tuple[str, ...]  # each operand's type: "Data", "float" or "bool"
    width: int  # padded
    value_width: int
    place: str  # the device

    def __str__(self) -> str:
        given = ", ".join(x.name for x in self.formula.operands[3:] if x.name.isidentifier())
        state = f"state up to {self.width} × {self.value_width}"
        return f"{self.formula.name}({given}), {self.dtype}, {state}, on {self.place}"


def _axis(name: str) -> str:
    return "like_v" if name.endswith(("values", "reads")) else "like_k"


def _cell(name: str, slot: int) -> str:
    return f"cell(at, {slot}, n, {_PADDED[_axis(name)]})"


class RuleStages:
    """The forward's stages, or the backward's for the `wanted` operands."""

    def __init__(self, variant: StateRuleVariant, wanted: frozenset[str] | None) -> None:
        self.variant, self.plan = variant, step_plan(variant.formula, wanted)
        self.readers = self.plan.numbers("before", "after")
        self.slots = max(len(self.readers), len(self.plan.numbers("key")), 1)
        self.before = sum((x.name == "before") << n for n, x in enumerate(self.readers))
        self.decay = self.plan.terms.get(DECAY, ZERO)
        self.by_feature = self.decay.scope == "like_k"
        self.has_feedback = bool(self.plan.numbers("feedback"))

    @cached_property
    def terms(self) -> Stage:
        """With `keeps`, it also stores the running peak and total of each token."""
        results, rows = self._term_results({})
        results += [
            TokenResult(x, "like_k", f"if (call.keeps) call.{x.op}s[{_cell('keys', 0)}] = {{}};")
            for x in self.plan.scans
        ]
        clear = [self._cleared(name) for name in rows]
        fade = f"call.fades[{_cell('keys', 0)}]" if self.by_feature else "call.fades[at.row]"
        clear.append(f"{'LIKE_K' if self.by_feature else 'if (at.lane == 0)'} {fade} = 1.0f;")
        rate = (
            "LIKE_K call.rates[Long(at.chunk) * kWidth + column_of(at, n)] = rate_of(at.decay[n]);"
        )
        outputs = [*rows, "fades", "rates", *(f"{x.op}s" for x in self.plan.scans), *self._lasts]
        finish = [rate, *self._last_carried]
        return self._sweep("terms", results, outputs, clear=clear, finish=finish, scans=True)

    @cached_property
    def output(self) -> Stage:
        return self._sweep("output", [self._output], [], more_outputs="Data out")

    @cached_property
    def decode(self) -> Stage | None:
        """None if a token's terms do not fit in shared memory."""
        places, size = {}, 0
        for name in ("keys", "readers", "feedback", "fades", "values", "reads"):
            places[f"k{name.title()}"] = size
            size += self.slots * getattr(self.variant, _WIDTHS[_axis(name)].removeprefix("call."))
        if size > _MOST_SHARED:
            return None
        arrays = {name[1:].lower(): f"(shared_of(call) + {name})" for name in places}
        functions = self._function("work", self._term_results(arrays)[0], scans=True)
        functions += self._function("conclude", [self._output], arrays["reads"])
        functions += _statements("finish", self._last_carried)
        constants = {"kBefore": self.before, "kHasFeedback": self.has_feedback}
        constants |= {"kFadesByFeature": self.by_feature, "kSums": 0} | places
        outputs = f"Data out; float {', '.join(['last', *self._lasts])}"
        return self._stage("decode", functions, "decode", constants, outputs, True, size)

    @cached_property
    def summaries(self) -> dict[str, Stage]:
        """For each operation that runs along the tokens, what a chunk adds to it."""
        nodes = in_order([*self.plan.terms.values(), *self._gradients.values()])
        found = {}
        for node in nodes:
            if node.op in ("earlier_peak", "running_total", "later_total"):
                own = "peak" if node.op == "earlier_peak" else "total"
                found[node.op] = self._sweep(
                    node.op,
                    [TokenResult(node, "like_k", "(void){};")],
                    ["summaries"],
                    finish=[f"LIKE_K set_summary(call.summaries, at, n, at.{own}[n]);"],
                    scans=node.op != "later_total",
                    is_reversed=node.op == "later_total",
                )
        return found

    @cached_property
    def d_reads(self) -> Stage:
        nodes = self._plain([self.plan.d_reads[x.number] for x in self.readers])
        results = self._rows("call.d_reads", "d_reads", nodes)
        return self._sweep("d_reads", results, ["d_reads"], clear=[self._cleared("d_reads")])

    @cached_property
    def gradients(self) -> list[Stage]:
        """Each stores some operands' as `d_x<place>`. The first also gives a chunk's `sums`."""
        operands, stores = self.variant.formula.operands, {}
        sums: list[TokenResult] = []
        for (place, _), x in self._gradients.items():
            if operands[place].kind != "head":
                axis = operands[place].kind
                n = "n" if axis in AXES else "0"
                store = f"set_result(call, call.d_x{place}, at, {n}, {_WIDTHS[axis]}, {{}});"
                stores[place] = TokenResult(x, axis, store)
                continue
            # A sum over everything needs none for each token.
            axis, x = (x.op[4:], x.args[0]) if x.op.startswith("sum_") else ("token", x)
            counts = f"counts(at, {'n' if axis in AXES else '0'}, {_WIDTHS[axis]})"
            sums.append(TokenResult(x, axis, f"if ({counts}) at.sums[{len(sums)}] += {{}};"))

        def of(places: Sequence[int], sums: list[TokenResult]) -> Stage:
            return self._sweep(
                "gradients",
                [*(stores[x] for x in places), *sums],
                ["sums"],
                more_outputs="; ".join(f"{self.variant.storage[x]} d_x{x}" for x in places),
                finish=["set_sums(call.sums, at);"],
                is_reversed="later_total" in self.summaries,
                sums=len(sums),
            )

        places = list(stores)
        room = _MOST_BUFFERS - 2 - len(members(of(places, sums).inputs))
        starts = range(0, max(len(places), 1), room)
        return [of(places[n : n + room], [] if n else sums) for n in starts]

    @cached_property
    def sums(self) -> list[int]:
        """The place of the "head" operand that each of a chunk's sums belongs to."""
        operands = self.variant.formula.operands
        return [place for place, _ in self._gradients if operands[place].kind == "head"]

    @cached_property
    def _gradients(self) -> dict[tuple[int, int], Node]:
        """By the operand's place, and the entry of a table."""
        found = {}
        for operand, x in self.plan.gradients.items():
            if x.op != "series_moments":
                found[operand.value, 0] = x
                continue
            _, argument, d_series = x.args
            for n, term in enumerate(series_terms(argument, self.variant.formula.basis)[0]):
                found[operand.value, n] = apply("sum_like_k", apply("multiply", d_series, term))
        return dict(zip(found, self._plain(found.values()), strict=True))

    def _plain(self, nodes: Iterable[Node]) -> list[Node]:
        """With each series spelled out, and the decay's gradient as pull.h gives it, by feature."""

        def change(node: Node, args: list[Node]) -> Node | None:
            if node is self.plan.d_terms.get(DECAY) and node.scope != "like_k":
                return apply("sum_like_k", leaf("d_term", "float", "like_k", DECAY))
            if node.op not in ("series", "series_slope"):
                return None
            total = ZERO
            for n, term in enumerate(series_terms(args[1], basis)[node.op == "series_slope"]):
                entry = leaf("entry", "float", "token", (args[0].value, n))
                total = apply("multiply_add", entry, term, total)
            return total

        nodes, basis = list(nodes), self.variant.formula.basis
        new = rewritten(nodes, change)
        return [new[x] for x in nodes]

    def _rows(self, array: str, name: str, nodes: Sequence[Node]) -> list[TokenResult]:
        counts = f"counts(at, n, {_WIDTHS[_axis(name)]})"
        return [
            TokenResult(x, _axis(name), f"{array}[{_cell(name, n)}] = {counts} ? {{}} : 0.0f;")
            for n, x in enumerate([*nodes, *[ZERO] * (self.slots - len(nodes))])
        ]

    def _cleared(self, name: str) -> str:
        return f"{_axis(name).upper()} call.{name}[{_cell(name, 0)}] = 0.0f;"

    def _term_results(self, arrays: dict[str, str]) -> tuple[list[TokenResult], list[str]]:
        """Their stores, to the call's outputs unless there are other `arrays`, and their names."""
        terms, writes = self.plan.terms, [x.number for x in self.plan.numbers("key")]
        rows = {"readers": [terms[x] for x in self.readers]}
        for role in ("key", "value", *["feedback"] * self.has_feedback):
            rows[_ROWS[role]] = [terms.get(Role(role, n), ZERO) for n in writes]
        results = [
            x
            for name, nodes in rows.items()
            for x in self._rows(arrays.get(name, f"call.{name}"), name, self._plain(nodes))
        ]
        fades, by_feature = arrays.get("fades", "call.fades"), str(self.by_feature).lower()
        store = f"set_decay<{by_feature}>(call, at, {fades}, n, {{}});"
        return [*results, TokenResult(self.decay, "like_k", store)], list(rows)

    @property
    def _output(self) -> TokenResult:
        store = "set_result(call, call.out, at, n, call.value_width, {});"
        return TokenResult(self.plan.output, "like_v", store)

    @property
    def _lasts(self) -> list[str]:
        return ["last_peak", "last_total"] * self.variant.formula.carries

    @property
    def _last_carried(self) -> list[str]:
        pairs = zip(self._lasts, ("at.peak[n]", "total_of(at, n)"), strict=False)
        return [f"LIKE_K set_carried(call, call.{name}, at, n, {x});" for name, x in pairs]

    def _function(
        self,
        name: str,
        results: Sequence[TokenResult],
        reads: str = "call.reads",
        scans: bool = False,
    ) -> str:
        """It runs the `scans`, or else finds their results kept."""
        known = {} if scans else {x: f"call.{x.op}s[{_cell('keys', 0)}]" for x in self.plan.scans}
        for slot, role in enumerate(self.readers):
            known[read_leaf(role.number)] = f"{reads}[{_cell('reads', slot)}]"
        for node in in_order([x.node for x in results], known):
            if not node.args and node.op != "constant" and node not in known:
                known[node] = self._leaf(node)
        return _statements(name, token_source(results, known))

    def _leaf(self, node: Node) -> str:
        if node.op == "width":
            return f"float({_WIDTHS[node.value]})"
        if node.op == "d_term":
            role, is_read = node.value, node.value in self.readers
            name = "readers" if is_read else _ROWS[role.name]
            slot = self.readers.index(role) if is_read else role.number
            return f"call.d_{name}[{_cell(name, slot)}]"
        place, entry = node.value if node.op == "entry" else (node.value, 0)
        name = "cotangent" if node is COTANGENT else f"x{place}"
        given = f"call.{name}, call.{name}_layout, at"
        found = f"number_at({given}, {entry})"
        if node.scope in AXES:
            found = f"feature_at({given}, n, {_WIDTHS[node.scope]})"
        return f"{found} != 0.0f" if node.type == "bool" else found

    def _sweep(
        self,
        name: str,
        results: Sequence[TokenResult],
        floats: Sequence[str],
        *,
        more_outputs: str = "",
        clear: Sequence[str] = (),
        finish: Sequence[str] = (),
        scans: bool = False,
        is_reversed: bool = False,
        sums: int = 0,
    ) -> Stage:
        functions = self._function("work", results, scans=scans)
        functions += _statements("clear", clear) + _statements("finish", finish)
        outputs = "; ".join([*(f"float {x}" for x in floats), more_outputs])
        constants = {"kReversed": is_reversed, "kSums": sums}
        return self._stage(name, functions, "sweep", constants, outputs, scans or is_reversed)

    def _stage(
        self,
        name: str,
        functions: str,
        driver: str,
        constants: dict[str, int],
        outputs: str,
        scans: bool,
        shared: int = 0,
    ) -> Stage:
        variant, carries = self.variant, scans and self.variant.formula.carries
        sizes = enum(kWidth=variant.width, kValueWidth=variant.value_width, kSlots=self.slots)
        start = f"#define CARRIES {int(carries)}\n{sizes}{enum(**constants)}"
        code = "\n".join([start, text_of("chunks tokens"), functions, text_of(driver)])
        read = set(re.findall(r"call\.(\w+)", functions)) - {x.name for x in members(outputs)}
        offered = "; ".join(f"{kind} x{n}*" for n, kind in enumerate(variant.storage))
        inputs = [
            f"{x.type} {x.name}{'*' * x.strided}"
            for x in members(f"{offered}; Data cotangent*; float {_SCRATCH}")
            if x.name in read
        ]
        inputs += ["bool key_mask?*"] + ["float peak?*, total?*"] * carries
        inputs += ["float initial?*"] if driver == "decode" else ["int firsts?*"] * carries
        return stage(
            name,
            code,
            f"{OF_STATES}, keeps; int all_chunks",
            "; ".join(inputs),
            outputs,
            dtype=variant.dtype,
            shared=shared,
            resident=2 if variant.formula.carries or shared else 3,
        )


def _statements(name: str, lines: Iterable[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"INLINE void {name}({_ARGUMENTS}) {{\n{body}}}\n"


rule_stages = lru_cache(maxsize=256)(RuleStages)
