import pytest

from tests.backends import Backend
from tests.conftest import PRESENT, _parameter

# The recurrent engine has one kernel, and only these libraries reach it.
ENGINES = [
    Backend(library, impl)
    for library in PRESENT
    for impl in library.impls
    if impl == "portable" or library.kernel == "cpu"
]


@pytest.fixture(params=[_parameter(backend, backend.library) for backend in ENGINES])
def backend(request):
    return request.param
