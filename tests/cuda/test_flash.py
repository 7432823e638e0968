"""Which calls go to torch's own kernel. Torch's CPU attention stands in for its flash kernel."""

import pytest
import torch

import arrayattn as aa
from arrayattn_backends.torch import TorchBackend, flash
from tests import spoiled_tokens
from tests.backends import Backend
from tests.compare import TOLERANCE, assert_close
from tests.libraries import LIBRARIES

q, k, v = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
FLASH, OPERATOR = flash.FlashAttention(), flash._flash_attention


def stand_in(*arrays, **options):
    """The real operator checks the call, on arrays without values."""
    shape = OPERATOR(*(x.to("meta") for x in arrays), **options)[0].shape
    out = torch.nn.functional.scaled_dot_product_attention(*arrays, **options, enable_gqa=True)
    assert out.shape == shape
    return (out,)


@pytest.fixture(autouse=True)
def _flash_first(monkeypatch):
    ours = TorchBackend.kernels
    monkeypatch.setattr(flash, "can_use_flash_attention", lambda _: True)
    monkeypatch.setattr(flash, "_flash_attention", stand_in)
    monkeypatch.setattr("arrayattn._routing.first_use._failures", {})
    monkeypatch.setattr(TorchBackend, "kernels", lambda *x: (FLASH, *ours(*x)))


@pytest.mark.parametrize(
    ("args", "options", "taken"),
    [
        ((q, k, v), {}, True),
        ((q, k[:, :2], v[:, :2]), {"causal": True, "scale": 2.0}, True),
        ((q[:, :, -1:], k, v), {"causal": True}, True),
        ((q, k, v), {"window": (8, 0)}, True),
        ((q, k, v), {"window": (8, 8)}, True),
        ((q[..., :6], k[..., :6], v[..., :6]), {}, False),
        ((q, k, v), {"window": (7, 0)}, False),
        ((q, k, v), {"window": (8, 7)}, False),
        ((q[:, :, -2:], k, v), {"causal": True}, False),
        ((q, k, v), {"causal": True, "query_start": -1}, False),
        ((q, k[:, :2], v), {}, False),
        ((q[..., 1:5], k[..., :4], v), {}, False),
        ((q, k, v), {"scale": -1.0}, False),
        ((q, k, v), {"softcap": 2.0}, False),
        ((q, k, v), {"key_mask": torch.arange(9) > 2}, False),
        ((q, k, v), {"mask": torch.eye(9, dtype=torch.bool)}, False),
        ((q, k, v), {"segments": torch.arange(9) // 4}, False),
        ((q, k, v), {"sinks": torch.zeros(4)}, False),
        ((q, k, v), {"dropout": 0.5, "seed": 0}, False),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_it_takes_only_what_it_gets_right(args, options, taken):
    assert (aa.explain(aa.softmax_attention, *args, **options).path == "torch.sdpa") == taken
    found, expected = (aa.softmax_attention(*args, **options, impl=x) for x in ("auto", "portable"))
    assert_close(found, expected, TOLERANCE["float32"])


def test_a_spoiled_token_reaches_no_earlier_row():
    assert aa.explain(aa.softmax_attention, q, k, v, causal=True).path == "torch.sdpa"
    spoiled_tokens.CASES["causal"].check(Backend(LIBRARIES["torch"], "auto"), gradients=False)


def test_gradients_and_the_log_sum_exp_come_from_our_kernels(monkeypatch):
    monkeypatch.setattr(flash.FlashAttention, "pairwise_forward", None)
    assert aa.softmax_attention(q, k, v, return_lse=True)[1].isfinite().all()
    x = q.clone().requires_grad_()
    aa.softmax_attention(x, k, v).sum().backward()
    assert x.grad.isfinite().all()
    with pytest.raises(TypeError, match="not callable"):
        aa.softmax_attention(q, k, v)


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
@pytest.mark.parametrize(("size", "path"), [(65_535, "torch.sdpa"), (65_536, "cpu")])
def test_what_overflows_its_launch_stays_with_us(axis, size, path):
    x = torch.zeros(size, 1, 1, 8).transpose(0, axis)
    assert aa.explain(aa.softmax_attention, x, x, x).path == path


def unlaunchable(*_, **__):
    raise RuntimeError("no kernel image")


def wrong_for_few_queries(q, k, v, **options):
    return stand_in(q, k, v if q.shape[2] > 2 else v.flip(2), **options)


@pytest.mark.parametrize(
    ("fault", "queries", "reason"),
    [
        (unlaunchable, 9, "no kernel image"),
        (lambda *x, is_causal, scale: stand_in(*x, scale=scale), 9, "the output differs"),
        (wrong_for_few_queries, 1, "the output differs"),
    ],
)
def test_a_fault_at_first_use_leaves_the_call_to_us(fault, queries, reason, monkeypatch):
    monkeypatch.setattr(flash, "_flash_attention", fault)
    args = q[:, :, -queries:], k, v
    with pytest.warns(RuntimeWarning, match=f"torch's flash attention.*{reason}"):
        found = aa.softmax_attention(*args, causal=True)
    expected = aa.softmax_attention(*args, causal=True, impl="portable")
    assert_close(found, expected, TOLERANCE["float32"])


def test_what_torch_refuses_stays_with_us(monkeypatch):
    monkeypatch.setattr(flash, "can_use_flash_attention", lambda _: False)
    assert aa.explain(aa.softmax_attention, q, k, v).path != "torch.sdpa"
