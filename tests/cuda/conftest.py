import pytest

from tests.backends import Backend
from tests.emulation import build
from tests.libraries import LIBRARIES

_REAL = LIBRARIES["torch_cuda"].absence is None and LIBRARIES["cupy"].absence is None


def emulated_gpu(monkeypatch):
    if build.ABSENCE:
        pytest.skip(build.ABSENCE)
    from tests.cuda.emulator.gpu import EmulatedGpu

    return EmulatedGpu(monkeypatch)


@pytest.fixture
def checked_gpu(monkeypatch):
    """An emulated GPU behind NumPy's and torch's public calls."""
    return emulated_gpu(monkeypatch)


@pytest.fixture
def gpu(checked_gpu, monkeypatch):
    """The same without the first-use check, which would hide a fault behind a refusal."""
    monkeypatch.setattr("arrayattn._routing.choice.first_use_failure", lambda *_: None)
    return checked_gpu


@pytest.fixture(params=["emulated", *[pytest.param("real", marks=pytest.mark.gpu)] * _REAL])
def cuda(request):
    """A backend on the CUDA kernels, with all three dtypes."""
    if request.param == "real":
        return Backend(LIBRARIES["torch_cuda"], "fused")
    return request.getfixturevalue("gpu").torch
