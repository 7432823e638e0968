"""16-bit data is read in place, and bfloat16 products are no worse than torch's."""

from functools import partial

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests.backends import Backend
from tests.batches.built_in import random_built_in
from tests.calls import random_call
from tests.compare import TOLERANCE, assert_results_close
from tests.cpu.oracle import SEEDS
from tests.libraries import LIBRARIES

TORCH = Backend(LIBRARIES["torch"], "fused")


def results(attend, tensors, dtype):
    *data, cotangent = (x.to(dtype).requires_grad_() for x in tensors)
    with torch.no_grad():
        alone = attend(*data)
    out = attend(*data)
    return [x.detach().double() for x in (alone, out, *torch.autograd.grad(out, data, cotangent))]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("width", "size"), [(64, 1), (64, 4), (40, 1), (7, 2)])
def test_bfloat16_errs_no_more_than_torchs_attention(causal, width, size):
    torch.manual_seed(0)
    q, k, v, cotangent = torch.randn(4, 1, 4, 301, width).bfloat16()
    tensors = size * q, k, v, cotangent
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    ours = results(partial(aa.softmax_attention, causal=causal, impl="fused"), tensors, q.dtype)
    theirs, exact = results(sdpa, tensors, q.dtype), results(sdpa, tensors, torch.float64)
    for found, peer, right in zip(ours, theirs, exact, strict=True):
        # Two equally good roundings differ by a few percent on this many numbers.
        assert (found - right).norm() <= 1.05 * (peer - right).norm()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_options_and_odd_sizes(seed):
    mechanism, dtype = ("softmax", "rfa")[seed % 2], "float16" if seed % 7 == 0 else "bfloat16"
    random_built_in(mechanism, 3000 + seed, keys=49 + 31 * (seed % 5)).check(
        TORCH, dtype, "autodiff"
    )


@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
def test_float16_on_each_instruction_set(fused, instruction_set, mechanism):
    call = random_call(mechanism, length=70, width=22).map_data(lambda x: x.astype(np.float16))
    call = call.map_data(lambda x: x.astype(float))
    found = fused(instruction_set).run(call, "float16")
    assert_results_close(found, call.reference(), TOLERANCE["float16"])


def test_every_float16_number_is_read_exactly(fused, instruction_set):
    v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 1, 256)
    v[np.isinf(v[:, 0, 0])] = np.inf  # so that no NaN stands beside it
    q = np.ones((256, 1, 1), np.float16)
    out = aa.softmax_attention(q, q, v, impl=fused(instruction_set).impl)
    np.testing.assert_array_equal(out, np.where(np.isfinite(v), v, np.nan))
