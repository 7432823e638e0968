"""Fixtures that repeat a test on every library, `impl` and mechanism that applies.

A test asks for `library`, or `backend` (a library with an `impl`), and perhaps `mechanism`.
Select with `-k mlx`, `-k "numpy and fused"` or `-m gpu`. A library that cannot run here is left
out of these fixtures, and shows as one skip in tests/core/test_package.py.
"""

import gc
import os
from collections import Counter, defaultdict

import pytest

# Imports, tracing and syntax trees make millions of objects that live on. At the usual threshold
# of 700, a tenth of the time goes to walking them again and again.
gc.set_threshold(100_000, 50, 50)
# On a GPU, MLX would otherwise multiply float32 matrices at a lower precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for sharded arrays
pytest.register_assert_rewrite("tests.backends", "tests.libraries", "tests.rules.rule_calls")

from tests.backends import Backend  # noqa: E402
from tests.calls import MECHANISMS  # noqa: E402
from tests.libraries import LIBRARIES  # noqa: E402
from tests.sampling import left_out  # noqa: E402


def _parameter(value, library):
    return pytest.param(value, id=value.name, marks=[pytest.mark.gpu] if library.is_gpu else [])


PRESENT = [library for library in LIBRARIES.values() if library.absence is None]
BACKENDS = [
    Backend(library, impl)
    for library in PRESENT
    for impl in library.impls
    if library.kernel or impl == "portable"
]


@pytest.fixture(params=[_parameter(library, library) for library in PRESENT])
def library(request):
    return request.param


@pytest.fixture(params=[_parameter(backend, backend.library) for backend in BACKENDS])
def backend(request):
    return request.param


@pytest.fixture
def portable(library):
    """One backend a library, for what has no `impl` or does not depend on it."""
    return Backend(library, library.impls[0])


@pytest.fixture(params=MECHANISMS)
def mechanism(request):
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA or MPS device")
    config.addinivalue_line("markers", "exhaustive: left to make test-exhaustive")
    config.addinivalue_line("markers", "slow_to_emulate: exhaustive, except on a real GPU")
    config.addinivalue_line("markers", "slow_on(*names): exhaustive on these libraries")
    config.addinivalue_line("markers", "libraries(*names): runs on these libraries only")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)
    for item in items:
        if item.get_closest_marker("slow_to_emulate") and not item.get_closest_marker("gpu"):
            item.add_marker("exhaustive")
        slow_on, library = item.get_closest_marker("slow_on"), _library_of(item)
        if slow_on and library and library.name in slow_on.args:
            item.add_marker("exhaustive")
        # JAX compiles for every new shape, which most of the random and the outer tests bring.
        is_core = item.path.parent.name == "core" and item.path.stem != "test_properties"
        if library is LIBRARIES["jax"] and not is_core:
            item.add_marker("exhaustive")
    slow = [(x, impl) for x in PRESENT if x.is_slow for impl in (None, *x.impls)]
    met = defaultdict(lambda: {backend: Counter() for backend in slow})
    for (file, _), crossing in _crossings(items).items():
        for item in left_out(crossing, met[file]):
            item.add_marker("exhaustive")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the libraries' objects and all the tests


def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or nextitem.path != item.path:
        gc.collect()
        gc.freeze()  # what the file imported or cached


def _crossings(items):
    """Each test function's cases, by library and `impl`. A GPU runs them all, and so is in none."""
    crossings = defaultdict(lambda: defaultdict(dict))
    for library in (x for x in PRESENT if not x.is_gpu and x.kernel != "metal"):
        for item in items:
            if _library_of(item) is library and not item.get_closest_marker("exhaustive"):
                parameters = dict(_parameters(item))
                parameters.pop("library", None)
                impl = getattr(parameters.pop("backend", None), "impl", None)
                case = frozenset((name, id(value)) for name, value in parameters.items())
                crossings[item.parent, item.originalname][library, impl][item] = case
    return crossings


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _library_of(item):
    backend = _parameters(item).get("backend")
    return backend.library if isinstance(backend, Backend) else _parameters(item).get("library")


def _applies(item):
    """False for parameters that do not go together, which would only be noise as skips."""
    parameters, library = _parameters(item), _library_of(item)
    backend = parameters.get("backend")
    if library not in PRESENT:
        return True
    only = item.get_closest_marker("libraries")
    if only and library.name not in only.args:
        return False
    if parameters.get("via") == "autodiff" and not library.has_autodiff:
        return False
    dtype = parameters.get("dtype")
    if isinstance(dtype, str) and dtype not in library.dtypes:
        return False
    if isinstance(backend, Backend) and backend.impl == "fused" and "mechanism" in parameters:
        return parameters["mechanism"] in library.fused_mechanisms
    return True
