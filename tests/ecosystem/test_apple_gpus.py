"""The rules of Apple's GPUs, imposed on a CPU, so that a breach shows without a Mac."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import arrayattn as aa
from arrayattn_backends.torch import TorchBackend
from tests.backends import Backend
from tests.calls import Call, random_call
from tests.compare import TOLERANCE, assert_close, assert_results_close
from tests.libraries import LIBRARIES

UNIX_TIMES = 1.7e9 + np.array([0, 0.25, 1, 3, 3.5, 7, 12])
X = random_call("softmax").args["q"]
TIMED = [random_call("rfa", times=UNIX_TIMES), Call("rope", {"x": X}, {"positions": UNIX_TIMES})]


class MpsRules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator != torch.ops.aten.lift_fresh.default:  # a NumPy array, still on the host
            for x in tree_leaves(result):
                assert getattr(x, "dtype", None) != torch.float64, f"{operator} gives float64"
        return result


@pytest.fixture
def mps(monkeypatch):
    """The path that torch takes on MPS, to run under `MpsRules`."""
    monkeypatch.setattr(TorchBackend, "widest_float", lambda _, x: torch.float32)
    monkeypatch.setattr(TorchBackend, "on_accelerator", lambda _, x: True)
    return Backend(LIBRARIES["torch"], "portable")


def check_under_mps_rules(backend, call):
    inputs, options = backend.prepare(call)
    expected = call.reference()
    cotangent = backend.library.array(call.cotangent_for(expected["out"].shape), "float32")
    with MpsRules():
        result = backend.run_prepared(call, inputs, options, cotangent=cotangent)
    assert_results_close(result, expected, call.tolerance("float32"))


@pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])
def test_no_float64_reaches_mps(mps, mechanism, causal):
    check_under_mps_rules(mps, random_call(mechanism, causal=causal, key_mask=np.arange(7) != 2))


@pytest.mark.parametrize("call", TIMED, ids=["rfa", "rope"])
def test_float64_times_stay_on_the_host(mps, call):
    check_under_mps_rules(mps, call)


@pytest.fixture
def metal(monkeypatch):
    """MLX with a GPU for its default device, where float64 needs the CPU's stream."""
    mx = pytest.importorskip("mlx.core")
    if mx.default_device() == mx.gpu:
        return mx
    devices = [mx.gpu]

    @contextlib.contextmanager
    def stream(device):
        devices.append(device)
        yield
        devices.pop()

    def guarded(method):
        def call(x, *args):
            assert x.dtype != mx.float64 or devices[-1] == mx.cpu, "float64 on the GPU"
            return method(x, *args)

        return call

    def attention(q, k, v, *, scale, mask):
        """Metal's kernel, which works in powers of two."""
        logits = (scale * q @ k.mT + mask) * math.log2(math.e)
        weights = 2 ** (logits - mx.maximum(logits.max(-1, keepdims=True), mx.finfo(q.dtype).min))
        return weights @ v / weights.sum(-1, keepdims=True)

    for name in ("astype", "__sub__", "__getitem__"):
        monkeypatch.setattr(mx.array, name, guarded(getattr(mx.array, name)))
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(devices[-1]))
    monkeypatch.setattr(mx, "stream", stream)
    monkeypatch.setattr(mx, "compile", lambda function: function)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    return mx


@pytest.mark.parametrize("call", TIMED, ids=["rfa", "rope"])
def test_mlxs_own_float64_times_are_narrowed_on_the_cpu(metal, call):
    function, args, options = Backend(LIBRARIES["mlx"], "auto").bind(call)
    options |= dict.fromkeys(call.options, metal.array(UNIX_TIMES, metal.float64))
    assert_close(function(*args, **options), call.reference()["out"], TOLERANCE["float32"])


def test_a_bias_near_the_lowest_float_does_not_overflow_on_metal(metal):
    lowest = np.finfo(np.float32).min
    q, k, v = np.random.default_rng(0).standard_normal((3, 12, 64), np.float32)
    bias = np.zeros((12, 12), np.float32)
    bias[:3], bias[1, 4], bias[2, 1:], bias[3, 6:] = lowest, 0.9 * lowest, -np.inf, lowest
    found = aa.softmax_attention(*map(metal.array, (q, k, v)), bias=metal.array(bias), impl="fused")
    assert_close(found, aa.softmax_attention(q, k, v, bias=bias), TOLERANCE["float32"])
