"""The programs: a `.cu` file, compiled for one dtype and padded width, and perhaps for a rule."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from arrayattn_backends.cuda.rules import Pass, ScoreRuleVariant, rule_source
from arrayattn_backends.formulas.graph import TIME_LAG

SOURCES = Path(__file__).parent / "src"
OPTIONS = ("--std=c++17",)
FACTORISED_WIDTHS = (64, 128)
PAIRWISE_WIDTHS = (*FACTORISED_WIDTHS, 256)
TILE = 32
BACKWARD_ROWS = 64

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Program(NamedTuple):
    file: str
    dtype: str
    width: int
    work: Pass | None = None

    def __str__(self) -> str:
        rule = "" if self.work is None else f" for {self.work.rule}"
        return f"{self.file}-{self.dtype}-{self.width}{rule}"

    def code(self) -> tuple[str, Mapping[str, int]]:
        return source(self), shared_bytes(self)


class Variant(NamedTuple):
    """All that one problem needs, forward and backward."""

    rule: ScoreRuleVariant | None  # None for the factorised engine
    dtype: str
    width: int

    def program(self, stage: str, wanted: frozenset[str] | None = None) -> Program:
        if self.rule is None:
            return Program(f"factorised_{stage}", self.dtype, self.width)
        work = None if stage == "prepare" else Pass(self.rule, wanted)
        return Program(f"pairwise_{stage}", self.dtype, self.width, work)

    def programs(self) -> list[Program]:
        """With the backward that finds every gradient, which needs the most of everything."""
        if self.rule is None:
            return [self.program("forward"), self.program("backward")]
        names = [operand.name for operand in self.rule.formula.operands]
        everything = frozenset(["q", "k", "v", "omega", "times", *names])
        backward = [self.program("backward", x) for x in self.gradient_groups(everything)]
        return [self.program("prepare"), self.program("forward"), *backward]

    def gradient_groups(self, wanted: frozenset[str]) -> list[frozenset[str]]:
        """The gradients of each backward program. A few forms lack the registers for all."""
        assert self.rule is not None
        formula, apart = self.rule.formula, set()
        dense = {operand.name for operand in formula.operands if operand.kind == "pair"}
        is_wide = self.width > 128  # then the registers hold one row of sums
        is_busy = self.dtype == "float16" or self.rule.dropout or TIME_LAG in formula.leaves
        if self.width > 64 or is_busy or dense:
            apart = {"omega", *(dense if Pass(self.rule).reads_norms else ())}
        rest = wanted - apart
        first = rest - {"v"} if is_wide else rest
        if is_wide and Pass(self.rule).reads_norms:  # the operands go where no row is summed
            first &= {"q", "k"}
        return [part for part in (first, rest - first, wanted & apart) if part]


def forward_rows(program: Program) -> int:
    """The queries of one block. More rows share each read of a key, while registers last."""
    assert program.work is not None
    formula = program.work.rule.formula
    is_light = formula.built_in and all(operand.kind != "pair" for operand in formula.operands)
    return 128 if is_light and program.dtype != "float32" and program.width == 64 else 64


def terms_bytes(work: Pass, scope: str) -> int:
    """Of one tile's `Terms`."""
    return 4 * TILE * work.token_words(scope) + 16


@functools.lru_cache(maxsize=1024)
def shared_bytes(program: Program) -> Mapping[str, int]:
    """Each kernel of the program, with its shared memory. The source asserts these sizes."""
    if program.file == "pairwise_prepare":
        return {"prepare_tokens": 0, "pack_mask": 0, "merge_splits": 0}
    if program.file == "pairwise_search":
        return {"measure_panels": 0, "measure_strips": 0, "list_tiles": 0}
    if program.work is not None:
        return _sweep_bytes(program, program.work)
    width = program.width
    summary = 4 * width * (3 + width + 8) + 4 * 36
    chunks = 2 * 4 * TILE * (width + 4)
    streaming = summary + 2 * (4096 // width) * 4 * (width + 4)
    left, right = summary + chunks + 4 * 8 * 33, summary + chunks
    return {
        "factorised_forward": {
            "sum_keys": streaming,
            "merge_runs": 0,
            "attend_whole": streaming,
            "attend_documents": streaming,
        },
        "factorised_backward": {
            "left_gradients": left,
            "right_gradients": right,
            "document_gradients": max(streaming, left, right),
        },
    }[program.file]


def _sweep_bytes(program: Program, work: Pass) -> dict[str, int]:
    row = program.width * (4 if program.dtype == "float32" else 2) + 16
    stages = 1 if row > 512 + 16 else 2

    def sweep(rows: int, own_arrays: int, own: str, other: str) -> int:
        lags = 16 * (work.lag_planes * (rows + TILE) + 1)
        streamed = 2 * TILE * row + terms_bytes(work, other) + lags
        held = (own_arrays * row + 8) * rows + rows // TILE * terms_bytes(work, own)
        return held + stages * streamed

    plan = {"plan_sweeps": 512 if work.rule.far_field else 0}
    if work.wanted is None:
        return plan | {"pairwise_forward": sweep(forward_rows(program), 1, "query", "key")}
    squares = 4 * BACKWARD_ROWS * (TILE + 1) if "lag" in work.summed_operands().values() else 16
    return plan | {
        "query_gradients": sweep(BACKWARD_ROWS, 2, "query", "key") + squares,
        "key_gradients": sweep(BACKWARD_ROWS, 2, "key", "query") + 16,
    }


@functools.lru_cache(maxsize=1024)
def most_shared_bytes(variant: Variant) -> int:
    return max(max(shared_bytes(program).values()) for program in variant.programs())


def source(program: Program) -> str:
    """One self-contained text. CuPy's cache would not notice a change in an included file."""
    macros = {"DTYPE": program.dtype, "WIDTH": program.width}
    macros |= {f"SHARED_{kernel}": size for kernel, size in shared_bytes(program).items()}
    if program.file == "pairwise_forward":
        macros["FORWARD_ROWS"] = forward_rows(program)
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    return "\n".join([*lines, with_includes(f"{program.file}.cu", program.work)])


def with_includes(file: str, work: Pass | None = None) -> str:
    included = set()

    def once(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        if name == "rule":
            return rule_source(work)
        # CuPy writes the source to a file in the locale's encoding.
        text = (SOURCES / name).read_bytes().decode("ascii", errors="ignore").replace("\r\n", "\n")
        return _INCLUDE.sub(lambda match: once(match[1]), text)

    return once(file)
