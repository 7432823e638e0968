"""What the CuPy adapter decides without a GPU."""

from types import SimpleNamespace

import pytest

cupy = pytest.importorskip("cupy")


def test_an_array_off_the_current_device_is_refused(monkeypatch):
    from arrayattn_backends.cupy import BACKEND

    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 1)
    here, elsewhere = (SimpleNamespace(device=SimpleNamespace(id=index)) for index in (1, 0))
    assert BACKEND.device(here) is here.device
    with pytest.raises(ValueError, match=r"on GPU 0, but CuPy's current device is 1"):
        BACKEND.device(elsewhere)
