"""What only a GPU can show: real streams, a second device, and arrays past 2³¹ elements."""

from functools import partial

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


@pytest.mark.parametrize(
    ("attend", "options", "path"),
    [
        (aa.softmax_attention, {"window": (900, 900)}, "cuda"),
        (aa.softmax_attention, {}, "torch.sdpa"),
        (aa.linear_attention, {}, "cuda"),
    ],
)
def test_more_than_two_to_the_31_elements(attend, options, path):
    attend, explain = partial(attend, **options), partial(aa.explain, attend, **options)
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**15 + 1, 1, 1024, 64, device="cuda", dtype=torch.bfloat16)
    assert explain(x, x, x).path == path
    found = attend(x, x, x, impl="fused")[-1].float().cpu()
    last = x[-1].float().cpu()
    del x
    torch.cuda.empty_cache()
    assert_close(found, attend(last, last, last, impl="portable"), TOLERANCE["bfloat16"])


@pytest.mark.parametrize(("batch", "path"), [(65_535, "torch.sdpa"), (65_536, "cuda")])
def test_more_batch_items_than_torchs_launch_has_room_for(batch, path):
    x = torch.randn(batch, 1, 3, 8, device="cuda", dtype=torch.float16)
    assert aa.explain(aa.softmax_attention, x, x, x).path == path
    expected = aa.softmax_attention(*[x.float().cpu()] * 3)
    assert_close(aa.softmax_attention(x, x, x).cpu(), expected, TOLERANCE["float16"])


def test_a_decoded_token_takes_the_flash_kernel_and_not_cudnn():
    x = torch.randn(1, 8, 300, 64, device="cuda", dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        aa.softmax_attention(x[:, :, -1:], x, x, causal=True)
    names = " ".join(event.name for event in profile.events())
    assert "flash_attention" in names
    assert "cudnn" not in names


def test_a_cuda_graph_searches_afresh_for_each_replay():
    q, k, v = torch.randn(3, 1, 2, 4096, 64, device="cuda", dtype=torch.bfloat16)
    slopes = torch.ones(2, device="cuda")

    def work():
        out, pullback = aa.vjp(aa.softmax_attention, q, k, v, alibi=slopes, impl="fused")
        return out, *pullback(v)

    work()  # the first-use check waits for the device
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    slopes.fill_(2.0**-10)
    graph.replay()
    assert all(map(torch.equal, captured, work()))
