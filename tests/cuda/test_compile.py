"""Our own mechanisms' programs compile for real GPUs, with no spill and few instructions."""

import re

import pytest

from arrayattn._mechanisms.rfa import far_formula, rfa_formula
from arrayattn._mechanisms.softmax import softmax_formula
from arrayattn_backends.cuda import programs
from arrayattn_backends.cuda.programs import FACTORISED_WIDTHS, PAIRWISE_WIDTHS, Variant
from arrayattn_backends.cuda.rules import ScoreRuleVariant
from arrayattn_backends.gpu.limits import DTYPES
from arrayattn_backends.problems import FarField
from arrayattn_backends.skipping.device import Search
from asv_benchmarks.benchmarks import _machine_code as machine_code
from asv_benchmarks.benchmarks import instructions
from tests.rules.random_rules import random_call

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the 'nvrtc' extra")

H100_SHARED_BYTES, A100_SHARED_BYTES, LEAST_SHARED_BYTES = 227 * 1024, 163 * 1024, 99 * 1024
REPORT = re.compile(
    r"Function properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
    r"(\d+) bytes spill loads",
    re.DOTALL,
)


def rfa(student, timed, bias=None, dropout=False):
    formula, far_field = rfa_formula(student, timed, bias), FarField(far_formula(student), student)
    storage = ("float32",) * len(formula.operands)
    return ScoreRuleVariant(formula, storage, None if bias else far_field, dropout=dropout)


PLAIN = [
    Variant(x, d, w)
    for x in (*map(instructions.rule_of, instructions.RULES), None)
    for d in DTYPES
    for w in (PAIRWISE_WIDTHS if x else FACTORISED_WIDTHS)
]
ALIBI = ScoreRuleVariant(softmax_formula(alibi=True), ("float32",), scaled=True)
SEARCHES = [
    Variant(ALIBI._replace(search=Search(fades=True)), "bfloat16", width).program("search", wanted)
    for width in (64, 256)
    for wanted in (None, frozenset(["q", "k", "v", "alibi"]))
]
WITH_OPTIONS = [
    *(Variant(ALIBI, "bfloat16", width) for width in (64, 256)),
    Variant(rfa(True, True, dropout=True), "float16", 64),
    Variant(rfa(False, True), "float32", 64),
    Variant(rfa(False, False, "pair"), "bfloat16", 64),
    Variant(
        ScoreRuleVariant(softmax_formula(True, "pair", True), ("float32",) * 3, None, True, True),
        "bfloat16",
        64,
    ),
]
PROGRAMS = list(dict.fromkeys(p for variant in PLAIN + WITH_OPTIONS for p in variant.programs()))
PROGRAMS += SEARCHES


def spills(source, architecture):
    """Each kernel's stack frame, spill stores and spill loads, in bytes. A warning is an error."""
    # Do not add --Ofast-compile to save time: NVRTC keeps part of it for later compilations in the
    # process, which then spill.
    _, log = machine_code.compiled(source, "--ptxas-options=-v", f"-arch={architecture}")
    assert "warning" not in log, log
    return {name: tuple(map(int, sizes)) for name, *sizes in REPORT.findall(log)}


def compilations():
    # The last variant has every option of softmax, so these add little to it.
    alike = {p for x in WITH_OPTIONS[:-1] for p in x.programs() if p.work}
    for program in PROGRAMS:
        for architecture in ("sm_80", "sm_90"):
            is_sampled = (program.dtype, program.width, architecture) == ("bfloat16", 64, "sm_90")
            marks = [] if is_sampled and program not in alike else [pytest.mark.exhaustive]
            yield pytest.param(program, architecture, marks=marks)


@pytest.mark.parametrize(("program", "architecture"), list(compilations()), ids=str)
def test_it_compiles_and_spills_nothing(program, architecture):
    found = spills(programs.source(program), architecture)
    assert found.keys() == programs.shared_bytes(program).keys()
    assert set(found.values()) == {(0, 0, 0)}, found


@pytest.mark.parametrize(
    "seed", [501, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (502, 503))]
)
def test_what_the_emulator_runs_of_a_users_rule_compiles(gpu, seed):
    sources = []
    gpu.cupy.edit_source = lambda source: sources.append(source) or source
    random_call(seed, keys=70 + 9 * (seed % 8)).check(gpu.torch)
    assert sum(bool(spills(x, "sm_90")) for x in sources if "struct Rule" in x) >= 2


@pytest.mark.parametrize(("name", "stage"), instructions.TARGETS)
def test_instructions_for_each_pair(name, stage):
    count = instructions.per_pair(name, stage)
    assert 10 < count <= instructions.TARGETS[name, stage]


def test_a_key_mask_adds_few_instructions():
    benchmark = instructions.CudaKeyMask()
    assert 1 < benchmark.track_count_ratio("softmax") <= benchmark.limit


@pytest.mark.parametrize("product", ["op::multiply(p[1], p[2])", "op::settled(p[1] * p[2])"])
def test_the_compiler_fuses_no_step_of_a_logit_with_the_next(product):
    """One pass might fuse it and another not. The emulator never does, so it cannot show this."""
    rule = programs.source(PLAIN[0].program("forward")).split("enum class Storage")[0]

    def is_fused(product):
        kernel = f'extern "C" __global__ void step(float* p) {{ p[0] = {product} + p[3]; }}'
        return "FFMA" in machine_code.listing(rule + kernel)

    assert is_fused("p[1] * p[2]")
    assert not is_fused(product)


def test_every_source_file_is_in_a_program():
    assert {p.file for p in PROGRAMS} == {path.stem for path in programs.SOURCES.glob("*.cu")}


def test_shared_memory_fits_an_a100_and_at_width_64_any_gpu():
    for variant in PLAIN + WITH_OPTIONS:
        limit = LEAST_SHARED_BYTES if variant.width == 64 else A100_SHARED_BYTES
        if (variant.dtype, variant.width) == ("float32", 256):
            limit = H100_SHARED_BYTES
        assert programs.most_shared_bytes(variant) <= limit, variant
