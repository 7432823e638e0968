"""What importing the package does, with and without its compiled extension."""

import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_close
from tests.libraries import LIBRARIES


def run_python(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_extension_loaded():
    """The build hides C++ errors, so that a machine without a compiler can still install."""
    x = np.ones((2, 4), np.float32)
    assert aa.explain(aa.softmax_attention, x, x, x) == ("cpu", None)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.gpu] if x.is_gpu else []) for n, x in LIBRARIES.items()],
)
def test_a_library_is_tested_or_shows_as_skipped(name):
    library = LIBRARIES[name]
    if library.absence:
        pytest.skip(library.absence)
    x = library.array(np.eye(2), "float32")
    assert_close(library.numpy(aa.softmax_attention(x, x, x, window=(0, 0))), np.eye(2), 1e-6)


def test_stored_dynamics_name_no_private_module():
    dynamics = aa.Dynamics(*range(7))
    stored = pickle.dumps(dynamics)
    assert b"arrayattn._" not in stored
    assert pickle.loads(stored) == dynamics


def test_importing_and_calling_on_numpy_loads_no_other_package():
    loaded = run_python("""
        import sys
        before = set(sys.modules)
        import numpy, arrayattn
        x = numpy.ones((1, 3, 4))
        arrayattn.vjp(arrayattn.rfa_attention, x, x, x, arrayattn.rfa_dynamics(1, 4))[1](x)
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """)
    packages = {name for name in loaded.split() if name not in sys.stdlib_module_names}
    packages = {name for name in packages if not name.startswith("_")} - {"cython_runtime"}
    assert {"arrayattn", "numpy"} <= packages
    assert packages <= {"arrayattn", "arrayattn_backends", "numpy", "array_api_compat"}


def test_without_the_extension_the_portable_path_runs_and_says_so():
    reason = run_python("""
        import importlib.machinery as machinery, sys

        class NoExtension:
            def find_spec(self, name, path, target=None):
                if name.startswith("arrayattn_backends."):
                    spec = machinery.PathFinder.find_spec(name, path)
                    if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
                        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

        sys.meta_path.insert(0, NoExtension())
        import numpy, warnings, arrayattn as aa
        q, v = numpy.zeros((2, 1)), numpy.array([[1.0], [3.0]])
        with warnings.catch_warnings(record=True, action="always") as warned:
            aa.softmax_attention(q, q, v, impl="portable")
            assert not warned
            assert aa.softmax_attention(q, q, v).tolist() == [[2.0], [2.0]]
            (warning,) = warned
            aa.linear_attention(q, q, v), aa.rope(numpy.ones((2, 2)))
            assert len(warned) == 1
        route = aa.explain(aa.softmax_attention, q, q, v)
        assert route.path == "portable" and route.reason in str(warning.message)
        try:
            aa.softmax_attention(q, q, v, impl="fused")
        except aa.NoKernelError as error:
            assert route.reason in str(error)
            print(route.reason)
    """)
    assert "install a wheel" in reason
