"""Every program that we ship compiles for real GPUs."""

import pytest

from arrayattn_backends.cuda import programs

nvrtc = pytest.importorskip("tests.cuda.nvrtc", reason="needs the 'nvrtc' extra")

PROGRAMS = list(dict.fromkeys(p for variant in programs.VARIANTS for p in variant.programs()))
A100_SHARED_BYTES, LEAST_SHARED_BYTES = 163 * 1024, 99 * 1024


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("program", PROGRAMS, ids=str)
def test_it_compiles_and_width_64_spills_nothing(program, architecture):
    spills = nvrtc.compile_source(programs.source(program), architecture)
    assert spills.keys() == programs.shared_bytes(program).keys()
    if program.width == 64:
        assert set(spills.values()) == {(0, 0, 0)}, spills


def test_every_source_file_is_in_a_program():
    assert {p.file for p in PROGRAMS} == {path.stem for path in programs.SOURCES.glob("*.cu")}


def test_shared_memory_fits_an_a100_and_at_width_64_any_gpu():
    for variant in programs.VARIANTS:
        limit = LEAST_SHARED_BYTES if variant.width == 64 else A100_SHARED_BYTES
        assert programs.most_shared_bytes(variant) <= limit, variant
