"""What only a GPU can show: real streams, a second device, and arrays past 2³¹ elements."""

import pytest
import torch

import arrayattn as aa
from tests.compare import TOLERANCE, assert_close
from tests.libraries import LIBRARIES

_ABSENCE = LIBRARIES["torch_cuda"].absence or LIBRARIES["cupy"].absence
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(_ABSENCE is not None, reason=str(_ABSENCE))]
both_engines = pytest.mark.parametrize("attend", [aa.softmax_attention, aa.linear_attention])


@both_engines
def test_a_side_stream_orders_the_kernels_with_torchs_work(attend):
    source = torch.randn(2, 4, 300, 64, device="cuda")
    expected, x = attend(source, source, source, impl="fused"), torch.zeros_like(source)
    delay = torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay @ delay  # a kernel on any other stream would start before the copy
        x.copy_(source)
        assert torch.equal(attend(x, x, x, impl="fused"), expected)


@both_engines
def test_a_device_that_is_not_the_current_one(attend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(2, 70, 64)
    out = attend(*[x.to("cuda:1")] * 3, impl="fused")
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    assert_close(out.cpu(), attend(x, x, x, impl="portable"), TOLERANCE["float32"])


@both_engines
def test_more_than_two_to_the_31_elements(attend):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**15 + 1, 1, 1024, 64, device="cuda", dtype=torch.bfloat16)
    found = attend(x, x, x, impl="fused")[-1].float().cpu()
    last = x[-1].float().cpu()
    del x
    torch.cuda.empty_cache()
    assert_close(found, attend(last, last, last, impl="portable"), TOLERANCE["bfloat16"])
