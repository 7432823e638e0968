"""Each barrier of the recurrent engine is needed, and the first-use check sees a wrong kernel."""

import re
import warnings

import pytest

import arrayattn as aa
from arrayattn_backends.gpu.stages import text_of
from tests.backends import Backend
from tests.emulation.launch import ORDERS
from tests.states.cases import case

BARRIER = re.compile(r"^ +(GLOBAL_)?BARRIER;\n", re.MULTILINE)
FILES = {
    x: x.removesuffix("_back") for x in ("prepare", "scan", "scan_back", "join", "pull", "decode")
}


def planted(stage, right, wrong):
    is_stage = re.compile(rf"recurrent_{stage}(\(|_[0-9a-f]{{12}})").search
    return lambda source: source.replace(right, wrong) if is_stage(source) else source


def barriers():
    for name in ("cuda", "metal"):
        for stage, file in FILES.items():
            for number in range(len(BARRIER.findall(text_of(file)))):
                marks = [pytest.mark.exhaustive] * (number > 0 or name == "metal")
                yield pytest.param(name, stage, number, marks=marks)


@pytest.mark.parametrize(
    ("checked_emulator", "stage", "number"), list(barriers()), indirect=["checked_emulator"]
)
def test_a_removed_barrier_fails(emulator, stage, number):
    text = text_of(FILES[stage])
    start, stop = list(BARRIER.finditer(text))[number].span()
    emulator.edit_source(planted(stage, text, text[:start] + text[stop:]))
    sizes = {"join": (130, 4, 3), "decode": (1, 30, 3), "pull": (40, 30, 30)}.get(
        stage, (40, 30, 3)
    )
    if number == 1:  # these guard the work of a second warp
        sizes = {"join": (490, 40, 3), "decode": (1, 30, 40)}.get(stage, sizes)
    call = case("kda", *sizes, 1, 1).with_initial_state()
    call = call.but(g=call.args["g"] / 16)

    def check_in_every_order():
        for order in ORDERS:
            emulator.order_threads(order)
            call.check(emulator.backend)

    with pytest.raises(AssertionError, match=r"off by|non-finite|illegal"):
        check_in_every_order()


@pytest.mark.parametrize(
    ("stage", "right", "wrong", "symptom"),
    [
        # Only a gate that all but erases the state shows this one.
        (
            "prepare",
            "later *= fades[j];",
            "later *= fades[j] + 0.01f * (fades[j] < 0.01f);",
            "last state|output",
        ),
        pytest.param(
            "join", "whole + from *", "whole + 0 *", "output", marks=pytest.mark.exhaustive
        ),
        pytest.param("decode", "x += terms", "x -= terms", "output", marks=pytest.mark.exhaustive),
        pytest.param(
            "pull", "d_decays[j] +=", "d_decays[j] -=", "of g", marks=pytest.mark.exhaustive
        ),
    ],
    ids=["prepare", "join", "decode", "pull"],
)
@pytest.mark.parametrize("checked_emulator", ["cuda"], indirect=True)
def test_a_wrong_kernel_fails_its_first_use(checked_emulator, stage, right, wrong, symptom):
    checked_emulator.edit_source(planted(stage, right, wrong))
    call, auto = case("gated_deltanet", 9), Backend(checked_emulator.backend.library, "auto")
    with pytest.warns(RuntimeWarning, match=f"gated_deltanet.*({symptom}) differs"):
        call.check(auto)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(aa.NoKernelError, match="first use"),
    ):
        call.run(checked_emulator.backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize("checked_emulator", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("name", "dtype"), [("mamba2", "float32"), ("rwkv7", "float16"), ("delta_product", "bfloat16")]
)
def test_a_sound_kernel_passes_its_first_use(checked_emulator, name, dtype):
    case(name, 9).rounded(dtype).check(checked_emulator.backend, dtype)
