import os
import sys

import pytest

from tests.backends import Backend
from tests.emulation import build
from tests.libraries import HAS_APPLE_GPU, LIBRARIES
from tests.metal.emulator import compiler


def require_checker():
    """Skips where the checker cannot run. On Linux in CI that is a failure."""
    if absence := compiler.ABSENCE or build.ABSENCE or LIBRARIES["mlx"].absence:
        if os.environ.get("CI") and sys.platform == "linux":
            pytest.fail(absence)
        pytest.skip(absence)


def emulated_mac(monkeypatch):
    from tests.metal.emulator.gpu import EmulatedGpu

    return EmulatedGpu(monkeypatch)


@pytest.fixture
def checker():
    require_checker()


@pytest.fixture
def checked_gpu(checker, monkeypatch):
    """An emulated GPU behind MLX's and torch's public calls."""
    return emulated_mac(monkeypatch)


@pytest.fixture
def gpu(checked_gpu, monkeypatch):
    """The same without the first-use check, which would hide a fault behind a refusal."""
    monkeypatch.setattr("arrayattn._routing.choice.first_use_failure", lambda *_: None)
    return checked_gpu


class OnMetal(Backend):
    kernel = "metal"

    def supports(self, call, dtype):
        return True


_REAL = [pytest.param(x, marks=pytest.mark.gpu) for x in ("mlx", "torch_mps") if HAS_APPLE_GPU]


def _backend(request, emulated):
    if request.param == "emulated":
        launches = request.getfixturevalue("gpu").launches
        yield OnMetal(LIBRARIES[emulated], "fused")
        assert launches
    else:
        # mx.fast would otherwise take what a faulty kernel is refused.
        refusal = "arrayattn_backends.mlx.fast._refusal"
        request.getfixturevalue("monkeypatch").setattr(refusal, lambda problem: "not under test")
        yield OnMetal(LIBRARIES[request.param], "fused")


@pytest.fixture(params=["emulated", *_REAL])
def metal(request):
    """A backend on the Metal kernels: MLX on the emulator, and both libraries on a Mac."""
    yield from _backend(request, "mlx")


@pytest.fixture(params=["emulated"])
def mps(request):
    """torch on the emulator."""
    yield from _backend(request, "torch")
