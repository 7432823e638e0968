"""What is CUDA's own in the recurrent engine: strides, grids, streams and NVRTC."""

import mmap

import numpy as np
import pytest

from arrayattn._engines.causal_factors import causal_formula
from arrayattn._mechanisms.agf import recurrence
from arrayattn._mechanisms.gated import gated_formula
from arrayattn_backends.cuda import recurrent
from arrayattn_backends.gpu.rules import StateRuleVariant, rule_stages
from arrayattn_backends.gpu.stages import steps
from tests.compare import assert_close
from tests.cuda.test_launchers import VIEWS
from tests.states.cases import busy_case, case


@pytest.mark.parametrize("kind", ["transposed", "reversed"])
def test_views(gpu, monkeypatch, kind):
    plain = gpu.numpy.library.array
    monkeypatch.setattr(gpu.numpy.library, "array", lambda *x: VIEWS[kind](plain, plain(*x)))
    options = {name: x[:, :12] for name, x in busy_case("kda").options.items()}
    case("kda", 12).but(**options).check(gpu.numpy)


@pytest.mark.parametrize("far", [0, 1, 2], ids=["batch", "heads", "length"])
def test_offsets_past_32_bits(gpu, far):
    try:
        memory = np.frombuffer(mmap.mmap(-1, 2**33 + 2**16), np.float32)  # untouched pages are free
    except OSError:
        pytest.skip("no room for 8 GiB of address space")
    call = case("kda", 2)
    args, _ = call.arrays(gpu.numpy.library, "float32")
    for slot, (name, x) in enumerate(args.items()):
        strides = [stride + 2**33 * (axis == far) for axis, stride in enumerate(x.strides)]
        args[name] = np.lib.stride_tricks.as_strided(memory[slot * 256 :], x.shape, strides)
        args[name][...] = x
    assert_close(call.rule(*args.values(), impl="fused"), call.expected["out"], 2e-5)


def test_one_long_head_fills_the_device_on_torchs_stream(gpu):
    gpu.cupy.pick_blocks = lambda name, blocks: blocks[:0]
    gpu.device, gpu.torch_streams, gpu.cupy.properties["multiProcessorCount"] = 1, {1: 0xAB00}, 16
    case("kda", 8192, 32, 32, 1, 1).run(gpu.torch)
    assert min(x.blocks for x in gpu.cupy.launches if x.name != "recurrent_join") >= 2 * 16
    assert {(x.device, x.stream) for x in gpu.cupy.launches} == {(1, 0xAB00)}


def own_stages():
    """Those of `recurrent_attention`, causal AGF and causal linear attention."""
    decays = ["", "log_decay:token:float ", "log_decay:like_k:float "]
    operands = [f"scale:head:float {g}{beta}" for g in decays for beta in ("", "beta:token:float ")]
    bases = [None, recurrence(0.0, 0.0, 4)]
    formulas = [*map(gated_formula, operands), *(causal_formula(x, True) for x in bases)]
    found = {}
    for dtype, *widths in [("bfloat16", 128, 128), ("float16", 64, 64), ("float32", 128, 256)]:
        size = f"{dtype}-{widths[0]}x{widths[1]}"
        found |= {stage: f"{size}-{stage.name}" for stage in steps(*widths, dtype == "float32")}
        for number, formula in enumerate(formulas):
            kinds = [x.type if x.kind in ("head", "token") else "Data" for x in formula.operands]
            variant = StateRuleVariant(formula, dtype, tuple(kinds), *widths, "")
            ahead = rule_stages(variant, None)
            back = rule_stages(variant, frozenset(x.name for x in formula.operands))
            own = [ahead.terms, ahead.output, ahead.decode, *back.summaries.values(), back.d_reads]
            found |= {x: f"{size}-{x.name}-{number}" for x in [*own, *back.gradients]}
    return found


def compilations():
    sampled = ("bfloat16-128x128-scan", "bfloat16-128x128-gradients-3")
    for stage, label in own_stages().items():
        for architecture in ("sm_80", "sm_90"):
            marks = [pytest.mark.exhaustive] * (label not in sampled or architecture != "sm_90")
            yield pytest.param(stage, architecture, marks=marks, id=f"{label}-{architecture}")


@pytest.mark.parametrize(("stage", "architecture"), list(compilations()))
def test_our_own_rules_compile_and_spill_nothing(stage, architecture):
    from tests.cuda.test_compile import spills

    assert list(spills(recurrent.source(stage), architecture).values()) == [(0, 0, 0)]
