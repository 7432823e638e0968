"""The list of live tiles on Metal."""

import ctypes

import numpy as np
import pytest

from tests.rules.skipping_on_gpus import SkippingOnGpus
from tests.rules.test_skipping import call_of


class TestOnMetal(SkippingOnGpus):
    @pytest.fixture
    def on_gpu(self, metal):
        return metal

    @pytest.fixture
    def products(self, gpu, metal):
        from tests.metal.emulator.library import instructions

        counter = ctypes.c_long.in_dll(instructions(), "emulated_simd_products")

        def count(call):
            counter.value = 0
            np.array(call.function(**call.on(metal.library), impl="fused"))
            forward = counter.value
            call.run(metal)
            return forward, counter.value - 2 * forward

        return count

    @pytest.mark.exhaustive
    def test_torch_runs_the_same_search(self, mps):
        call_of("fades").check(mps)

    @pytest.mark.exhaustive
    @pytest.mark.parametrize(
        ("right", "wrong"),
        [
            ("int step = 16; step > 0", "int step = 8; step > 0"),
            ("i < panels.stop; ++i", "i < panels.first + 1; ++i"),
            ("metal::simd_or(uint(x) << call.lane)", "uint(x)"),
            ("BARRIER;\n        const int seen", "const int seen"),
        ],
        ids=["a panel's shuffle", "a strip's panels", "the vote", "the sweep's barrier"],
    )
    def test_a_fault_in_each_stage_is_caught(self, gpu, mps, right, wrong):
        gpu.change = lambda source: source.replace(right, wrong)
        groups = np.where(np.arange(450) == 30, 5, np.arange(450) // 70)
        with pytest.raises(AssertionError, match=r"out |different ways"):
            call_of("grouped", theirs=groups).check(mps, wanted=["v"])
