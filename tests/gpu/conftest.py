"""Tests of what CUDA and Metal share run on both emulators, and on any real device."""

import pytest

from tests.backends import Backend
from tests.cuda.conftest import emulated_gpu
from tests.libraries import LIBRARIES
from tests.metal.conftest import emulated_mac, require_checker

EMULATORS = ("cuda", "metal")
_OF_MORE_RULES = ("test_known_fault[", "test_decoding_takes")
_REAL = [
    pytest.param(name, marks=pytest.mark.gpu)
    for name, needs in [("torch_cuda", "cupy"), ("torch_mps", "torch_mps"), ("mlx", "mlx")]
    if LIBRARIES[name].kernel in EMULATORS
    if LIBRARIES[name].absence is None and LIBRARIES[needs].absence is None
]


class Emulator:
    """Either GPU, behind torch's public calls."""

    def __init__(self, name, monkeypatch):
        self.name, self.monkeypatch = name, monkeypatch
        if name == "cuda":
            self.gpu = emulated_gpu(monkeypatch)
            self.backend, self.launches = self.gpu.torch, self.gpu.cupy.launches
        else:
            require_checker()
            self.gpu = emulated_mac(monkeypatch)
            self.backend, self.launches = Backend(LIBRARIES["torch"], "fused"), self.gpu.launches

    def edit_source(self, change):
        """For what has not been compiled yet."""
        if self.name == "cuda":
            self.gpu.cupy.edit_source = change
        else:
            self.gpu.change = change

    def order_threads(self, order):
        if self.name == "cuda":
            self.gpu.cupy.order = order
        else:
            self.monkeypatch.setattr("tests.metal.emulator.gpu.ORDERS", [order])

    def has_launched(self, stage):
        return any(f"recurrent_{stage}" in x.name for x in self.launches)


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    """The source is the same on both, and Metal's is slow to check. So it gets one rule."""
    for item in items:
        has_more = item.path.stem == "test_causal_factors" or item.name.startswith(_OF_MORE_RULES)
        if item.path.parent.name == "gpu" and has_more and "metal" in item.name:
            item.add_marker("exhaustive")


def unchecked(monkeypatch):
    """The first-use check would hide a fault behind a refusal."""
    monkeypatch.setattr("arrayattn._routing.choice.first_use_failure", lambda *_: None)


@pytest.fixture(params=EMULATORS)
def checked_emulator(request, monkeypatch):
    return Emulator(request.param, monkeypatch)


@pytest.fixture
def emulator(checked_emulator, monkeypatch):
    unchecked(monkeypatch)
    return checked_emulator


@pytest.fixture(params=[*EMULATORS, *_REAL])
def backend(request, monkeypatch):
    if request.param not in EMULATORS:
        return Backend(LIBRARIES[request.param], "fused")
    unchecked(monkeypatch)
    return Emulator(request.param, monkeypatch).backend
