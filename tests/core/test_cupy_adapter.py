"""What the CuPy adapter decides about devices and dtypes, against a stand-in with two GPUs."""

import contextlib
import runpy
import sys
from types import SimpleNamespace

import array_api_compat
import numpy as np
import pytest


def on_gpu(index):
    return SimpleNamespace(device=SimpleNamespace(id=index), dtype=np.float32)


@pytest.fixture
def adapter(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    cuda = SimpleNamespace(Device=device, runtime=SimpleNamespace(getDevice=lambda: current[-1]))
    cupy = SimpleNamespace(**vars(np), cuda=cuda)
    cupy.asarray = lambda host, dtype, device: on_gpu(current[-1])
    monkeypatch.setitem(vars(array_api_compat), "cupy", cupy)
    for name in ("cupy", "array_api_compat.cupy"):
        monkeypatch.setitem(sys.modules, name, cupy)
    monkeypatch.delitem(sys.modules, "arrayattn_backends.cupy", raising=False)
    return runpy.run_module("arrayattn_backends.cupy")["BACKEND"]


def test_an_array_off_the_current_device_is_refused(adapter):
    assert adapter.device(on_gpu(0)).id == 0
    with pytest.raises(ValueError, match=r"on GPU 1, but CuPy's current device is 0"):
        adapter.device(on_gpu(1))


def test_a_scope_reaches_a_gpu_that_is_not_the_current_one(adapter):
    with adapter.scope(on_gpu(1)):
        assert adapter.from_numpy(np.ones(3), on_gpu(1)).device.id == 1


def test_bfloat16_has_limits_where_numpy_does_not_know_them(adapter, monkeypatch):
    bfloat16 = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)

    def as_with_ml_dtypes_0_6(dtype):
        if dtype == bfloat16:
            raise ValueError("not inexact")
        return np.finfo(dtype)

    monkeypatch.setattr(sys.modules["cupy"], "finfo", as_with_ml_dtypes_0_6)
    assert float(adapter.xp.finfo(bfloat16).eps) == 2**-7
    assert float(adapter.xp.finfo(np.float16).eps) == 2**-10
