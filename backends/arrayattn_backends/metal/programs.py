"""The Metal programs: what each takes, and its source text.

A program's files define `run(call)`. The struct `Call` is generated from the lists here, with a
member for each number and array, so the same text serves every library that can launch it.
"""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from arrayattn_backends.formulas.graph import KEY_NORM2, QUERY_NORM2, TIME_LAG, Formula
from arrayattn_backends.formulas.plan import Plan, plan
from arrayattn_backends.formulas.source import source
from arrayattn_backends.gpu.declarations import Member, enum, members
from arrayattn_backends.skipping.device import SearchCode

FACTORISED_WIDTHS = (32, 64, 128)
PAIRWISE_WIDTHS = (*FACTORISED_WIDTHS, 256)
_SPELLINGS = {"float32": "float", "float16": "half", "bfloat16": "bfloat"}
THREADS, ROWS = 128, 32  # in a threadgroup, and the queries or keys that it takes
# Of each kind of number that a thread is given: its type, and the member of `Call` that it becomes.
PLACES = {
    "threadgroup_position_in_grid": ("uint3", "group"),
    "simdgroup_index_in_threadgroup": ("uint", "simd"),
    "thread_index_in_simdgroup": ("uint", "lane"),
}


@cache
def _file(name: str) -> str:
    return (Path(__file__).parent / "src" / f"{name}.metal").read_text(encoding="ascii")


@dataclass(frozen=True, eq=False)
class Program:
    """The first buffer is `packed`: the numbers as int64, with floats as their bits."""

    label: str
    dtype: str  # of `Data`
    constants: str
    code: str
    numbers: list[Member]
    inputs: list[Member]
    outputs: list[Member]
    shared: list[Member]  # threadgroup memory

    @cached_property
    def name(self) -> str:
        digest = hashlib.sha256((self.header + self.body).encode()).hexdigest()
        return f"arrayattn_{self.label}_{digest[:12]}"

    @cached_property
    def packed(self) -> list[Member]:
        flags = [f"has_{x.name}" for x in self.inputs if x.optional]
        return self.numbers + [Member("bool", name, None, False, False) for name in flags]

    @cached_property
    def buffers(self) -> list[tuple[str, str]]:
        """The type and name of each buffer after the first, in order."""
        found = []
        for x in self.inputs:
            found.append((f"const device {x.type}*", x.name))
            found += [("const constant long*", f"{x.name}_strides")] * x.strided
        return found + [(f"device {x.type}*", x.name) for x in self.outputs]

    @cached_property
    def header(self) -> str:
        members = [f"{x.type} {x.name}{f'[{x.size}]' if x.size else ''}" for x in self.packed]
        members += [f"{kind} {name}" for kind, name in self.buffers]
        members += [f"threadgroup {x.type}* {x.name}" for x in self.shared]
        members += [f"int {member}" for _, member in PLACES.values()]
        call = "".join(f"    {member};\n" for member in members)
        return (
            "#include <metal_stdlib>\n\nnamespace arrayattn {\n\n"
            f"using Data = {_SPELLINGS[self.dtype]};\n{self.constants}\n"
            f"struct Call {{\n{call}}};\n\n{self.code}\n}}  // namespace arrayattn\n"
        )

    @cached_property
    def body(self) -> str:
        kinds = [x.type for x in self.packed for _ in range(x.size or 1)]
        values = [
            f"as_type<float>(int(packed[{n}]))" if kind == "float" else f"{kind}(packed[{n}])"
            for n, kind in enumerate(kinds)
        ]
        values += [name for _, name in self.buffers] + [x.name for x in self.shared]
        values += [f"int({x}{'.x' * (kind == 'uint3')})" for x, (kind, _) in PLACES.items()]
        lines = [f"threadgroup {self.spelled(x.type)} {x.name}[{x.size}];" for x in self.shared]
        lines += ["const arrayattn::Call call = {", *(f"    {x}," for x in values), "};"]
        return "".join(f"    {line}\n" for line in [*lines, "arrayattn::run(call);"])

    def spelled(self, kind: str) -> str:
        """A type as it is known outside the header's namespace."""
        return kind.replace("Data", _SPELLINGS[self.dtype])

    @cached_property
    def whole(self) -> str:
        """With a signature of its own, for a library that does not write one."""
        buffers = [("const constant long*", "packed"), *self.buffers]
        parameters = [
            f"{self.spelled(kind)} {name} [[buffer({n})]]" for n, (kind, name) in enumerate(buffers)
        ]
        parameters += [f"{kind} {name} [[{name}]]" for name, (kind, _) in PLACES.items()]
        signature = ",\n    ".join(parameters)
        return f"{self.header}\n[[kernel]] void {self.name}(\n    {signature}) {{\n{self.body}}}\n"


def assemble(
    files: str,
    numbers: str,
    inputs: str,
    outputs: str,
    dtype: str = "float32",
    constants: str = "",
    shared: str = "",
    rule: str = "",
) -> Program:
    """The program of those files, named after the last. The file "rule" stands for that text."""
    names = ["common", *files.split()]
    code = "\n".join(rule if name == "rule" else _file(name) for name in names)
    return Program(
        names[-1], dtype, constants, code, *map(members, (numbers, inputs, outputs, shared))
    )


@cache
def turn(dtype: str) -> Program:
    numbers = "int batch, heads, sharing, tokens, pairs; long start; float sign"
    inputs = "Data rows*; float omega, times?; long starts?"
    return assemble("turn", numbers, inputs, "float turned", dtype)


class Factors(NamedTuple):
    right: Program
    left: Program
    documents: Program


@cache
def factors(width: int) -> Factors:
    constants = enum(kWidth=width)
    right = assemble(
        "sum right",
        "int batch, heads, tokens, width; bool is_linear",
        "float k; bool key_mask?; int stops",
        "float weights, slopes, peaks, totals",
    )
    left = assemble(
        "left",
        "int batch, heads, sharing, tokens, width, terms",
        "float q, s?, theta?, recurrence?, peaks, totals, d_left?",
        "float left, dq, ds, d_totals, d_theta",
        constants=constants,
    )
    documents = assemble(
        "sum documents",
        "int heads, sharing, tokens, inner_width, outer_width; bool backward",
        "float reader, inner, outer, extra?; int stops",
        "float out",
        constants=constants,
    )
    return Factors(right, left, documents)


def full_plan(formula: Formula) -> Plan:
    """With every gradient. A launch says which it wants, so one program serves all."""
    return plan(formula, frozenset({"q", "k", "times", *(x.name for x in formula.operands)}))


class SweepPrograms(NamedTuple):
    terms: Program
    forward: Program
    backward_queries: Program
    backward_keys: Program


def _of_heads(formula: Formula) -> tuple[str, str]:
    """The numbers and inputs that head.metal reads."""
    numbers = (
        "int batch, heads, key_sharing, queries, keys, width; float scale; "
        f"long start, layout[{4 * len(formula.operands) + 1}]"
    )
    return numbers, "Data q_rows*, k_rows*; long starts?; bool key_mask?"


# Those that sight.metal reads too, and the times.
_SIGHT_NUMBERS = "int value_sharing, value_width, panel_shift; long left, right"
_SIGHT_INPUTS = "Data v_rows*; int firsts?, stops?; float query_times?, key_times?"


@lru_cache(maxsize=256)
def search(formula: Formula, dtype: str, code: SearchCode, backward: bool) -> Program:
    planned, (numbers, inputs) = full_plan(formula), _of_heads(formula)
    sizes = enum(kFields=code.fields, kGradientFloors=len(code.gradients), kBackward=backward)
    return assemble(
        "operations rule head sight search",
        f"{numbers}; {_SIGHT_NUMBERS}; int stage, reach; float allowance",
        f"{inputs}; {_SIGHT_INPUTS}; Data cotangent?*; long ints?; "
        "float floats?, out?, peaks?, totals?, d_lses?, floors?, of_panels?, of_strips?",
        "float maxima; int by_queries, by_keys",
        dtype,
        _rule_constants(planned) + sizes,
        rule=source(planned, "Rule") + code.text,
    )


@lru_cache(maxsize=256)
def sweeps(formula: Formula, dtype: str, width: int) -> SweepPrograms:
    planned = full_plan(formula)
    constants = _rule_constants(planned)
    with_rule = partial(assemble, dtype=dtype, rule=source(planned, "Rule"))
    numbers, inputs = _of_heads(formula)
    terms = with_rule(
        "operations rule head terms",
        f"{numbers}; bool backward",
        f"{inputs}; float floats?; long ints?",
        "float float_terms; long int_terms",
        constants=constants,
    )

    # Rows are padded by 16 bytes, so that a column's entries fall in different banks.
    stride = width + (4 if dtype == "float32" else 8)
    columns = 32 if width <= 64 else 8 if (width, dtype) == (256, "float32") else 16
    constants += enum(kWidth=width, kColumns=columns, kStride=stride)
    tiles = f"Data tile[{columns * stride}], second_tile[{columns * stride}]"
    tiles += f"; int spoiled[{columns}]"
    sweep = partial(with_rule, constants=constants, shared=tiles)
    files = "operations rule head sight tiles pairs"
    numbers += f"; {_SIGHT_NUMBERS}; int threshold; float boost"
    inputs += (
        f"; {_SIGHT_INPUTS}; bool dense?*; int seed?, listed?; float pair_floats?*, float_terms?; "
        "long pair_ints?*, int_terms?"
    )
    forward = sweep(
        f"{files} forward",
        f"{numbers}; int splits",
        f"{inputs}; float sinks?",
        "float out, peaks, totals",
    )

    numbers += "; int wanted; bool wants_rows"
    inputs += "; Data cotangent*; float statistics"
    has_lags = any(leaf.scope == "lag" for leaf in planned.gradients)
    backward_queries = sweep(
        f"{files} backward backward_queries",
        f"{numbers}; int groups; long lag_places, targets[{2 * len(planned.gradients) + 1}]",
        inputs,
        "float dq, sums, d_lags, d_pairs",
        shared=f"{tiles}; float square[{ROWS * columns if has_lags else 1}]",
    )
    backward_keys = sweep(
        f"{files} backward backward_keys",
        f"{numbers}, wants_values, by_lag",
        inputs,
        "float dk, dv, sums",
    )
    return SweepPrograms(terms, forward, backward_queries, backward_keys)


def _rule_constants(planned: Plan) -> str:
    """Which gradients each sweep sums, as bits, and the places of the norms' gradients."""
    leaves = list(planned.gradients)

    def bits(*scopes: str) -> int:
        names = ("time" if leaf is TIME_LAG else leaf.scope for leaf in leaves)
        return sum(1 << n for n, name in enumerate(names) if name in scopes)

    return enum(
        kBuiltIn=planned.formula.built_in,
        kSoftmax=planned.formula.softmax,
        kOfQueries=bits("head", "query", "time"),
        kOfKeys=bits("key", "time"),
        kOfLags=bits("lag"),
        kOfPairs=bits("pair"),
        kQueryNorm=[*leaves, QUERY_NORM2].index(QUERY_NORM2),
        kKeyNorm=[*leaves, KEY_NORM2].index(KEY_NORM2),
    )
