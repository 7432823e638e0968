"""Results do not depend on the order of threads, and the emulator notices planted faults."""

import numpy as np
import pytest

from arrayattn_backends.cuda.launch import Launcher
from tests.cuda.cases import call_in, padding
from tests.emulation.launch import ORDERS, KernelFaultError


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("mechanism", "causal"),
    [("softmax", False), ("softmax", True), ("rfa", False), ("rfa", True), ("agf", False)],
)
def test_every_order_of_threads_gives_the_same_bits(gpu, mechanism, causal, dtype):
    """Linear attention meets the same barriers as AGF."""
    options = {"key_mask": padding(1, 135)} if causal else {}
    call = call_in(dtype, mechanism, heads=1, length=135, width=64, causal=causal, **options)
    first = gpu.torch.check(call, dtype)
    for gpu.cupy.order in ORDERS[1:]:
        for name, x in gpu.torch.run(call, dtype).items():
            assert x.tobytes() == first[name].tobytes(), name


def check_forward_in_every_order(gpu):
    call = call_in("float32", "softmax", length=100, width=64)
    for gpu.cupy.order in ORDERS:
        gpu.numpy.check(call, via=None)


def test_the_check_below_passes_with_no_fault_planted(gpu):
    check_forward_in_every_order(gpu)


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("__syncthreads();\n            if (STAGES > 1", "if (STAGES > 1", "out "),
        ("ptx::finish_copies();\n            __syncthreads();", "__syncthreads();", "out |flight"),
        ("source, row < length);", "source, true);", "illegal"),
    ],
    ids=["removed barrier", "removed wait", "read past the end"],
)
def test_a_fault_in_the_source_is_caught(gpu, right, wrong, symptom):
    def plant(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    gpu.cupy.edit_source = plant
    with pytest.raises(AssertionError, match=symptom):
        check_forward_in_every_order(gpu)


@pytest.mark.exhaustive
def test_the_widest_rows_need_the_barrier_before_their_one_buffer(gpu):
    def check():
        for gpu.cupy.order in ORDERS:
            gpu.numpy.check(call_in("float32", "softmax", heads=1, length=70, width=256), via=None)

    barrier = "__syncthreads();  // every warp has left the buffer"
    gpu.cupy.edit_source = lambda source: source.replace(barrier, "")
    with pytest.raises(AssertionError, match="out "):
        check()


@pytest.mark.parametrize(
    ("change", "error", "symptom"),
    [(-16, AssertionError, "out "), (16, KernelFaultError, "illegal")],
)
def test_a_wrong_stride_is_caught(gpu, monkeypatch, change, error, symptom):
    right = Launcher.view

    def wrong(*args, **options):
        view = right(*args, **options)
        view.row += change * view.packed
        return view

    monkeypatch.setattr(Launcher, "view", wrong)
    with pytest.raises(error, match=symptom):
        check_forward_in_every_order(gpu)


def test_an_output_that_is_not_written_shows(gpu):
    gpu.cupy.pick_blocks = lambda name, blocks: blocks[1:]
    assert np.isnan(gpu.numpy.forward(call_in("float32", "softmax", width=8))).any()
