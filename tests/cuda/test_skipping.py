"""The list of live tiles on CUDA."""

import numpy as np
import pytest

from tests.emulation.launch import ORDERS
from tests.rules.skipping_on_gpus import SkippingOnGpus, one_head, tiles_of
from tests.rules.test_skipping import call_of, data


class TestOnCuda(SkippingOnGpus):
    @pytest.fixture
    def on_gpu(self, cuda):
        return cuda

    @pytest.fixture
    def products(self, gpu):
        def count(call):
            given = call.on(gpu.numpy.library)
            forward = gpu.waits(lambda: call.function(**given, impl="fused"))
            return forward, gpu.waits(lambda: call.run(gpu.numpy)) - forward

        return count

    def test_the_forward_streams_the_listed_tiles_and_no_others(self, gpu):
        call = one_head(call_of("sunk", **data(length=448)))
        visited, given = tiles_of(call, gpu.numpy)[0], call.on(gpu.numpy.library)
        # Each of a block's 128 threads waits for its own rows, and for each half of a listed tile.
        waits = gpu.waits(lambda: call.function(**given, impl="fused"))
        assert waits == 128 * (visited.shape[2] + 2 * visited.sum()) < 128 * 7 * 15

    @pytest.mark.exhaustive
    def test_every_order_of_threads_gives_the_same_bits(self, gpu):
        call = one_head(call_of("fades"))
        first = call.run(gpu.numpy)
        for gpu.cupy.order in ORDERS[1:]:
            for name, x in call.run(gpu.numpy).items():
                np.testing.assert_array_equal(x, first[name])

    @pytest.mark.exhaustive
    @pytest.mark.parametrize(
        ("right", "wrong"),
        [
            ("across<32>(at.filled.at[n],", "across<16>(at.filled.at[n],"),
            ("i < stop; ++i) {\n            most", "i < first + 1; ++i) {\n            most"),
            ("__ballot_sync(WHOLE_WARP, matters(a, job, seen, panel, false))", "1u << lane()"),
            ("__syncthreads();\n            if (STAGES > 1", "if (STAGES > 1"),
        ],
        ids=["a panel's shuffle", "a strip's panels", "the vote", "the sweep's barrier"],
    )
    def test_a_fault_in_each_kernel_is_caught(self, gpu, right, wrong):
        gpu.cupy.edit_source = lambda source: source.replace(right, wrong)
        with pytest.raises(AssertionError, match=r"out |different ways"):
            check_in_every_order(gpu)


def check_in_every_order(gpu):
    groups = np.where(np.arange(450) == 30, 5, np.arange(450) // 70)
    for gpu.cupy.order in ORDERS:
        call_of("grouped", theirs=groups).check(gpu.numpy, wanted=["v"])
