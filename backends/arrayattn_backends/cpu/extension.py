"""Whether the C++ extension loaded, and how many threads it may use for NumPy."""

import os
import sys
import warnings
from functools import cache

MISSING: str | None
try:
    import arrayattn_backends.cpu._native as native
except ModuleNotFoundError:
    _NEEDED = {"win32": "Python for x86-64", "darwin": "Xcode's command line tools"}.get(
        sys.platform, "a C++17 compiler (GCC or clang) and Python's headers"
    )
    MISSING = (
        "the C++ extension was not built; install a wheel of arrayattn, or reinstall it with "
        f"{_NEEDED}, and with pip's -v to see why a build fails"
    )
except ImportError as error:
    MISSING = f"the C++ extension did not load ({error}); reinstall arrayattn"
else:
    MISSING = None

__all__ = ["INSTRUCTION_SETS", "absence", "available", "describe", "native", "numpy_threads"]

# Those that this processor runs, the best first, and the place of the one in use.
DEFAULT_SET = 0
INSTRUCTION_SETS = () if MISSING else native.instruction_sets()
if (_best := os.environ.get("ARRAYATTN_INSTRUCTION_SET")) and not MISSING:
    if _best not in INSTRUCTION_SETS:
        raise ValueError(
            f"ARRAYATTN_INSTRUCTION_SET is {_best!r}, but this processor runs "
            + ", ".join(INSTRUCTION_SETS)
        )
    DEFAULT_SET = INSTRUCTION_SETS.index(_best)

# The settings that NumPy's own matrix products obey, the most general first.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def numpy_threads() -> int:
    """The first thread setting in the environment, within the cores that the process may use."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for name in _THREAD_VARIABLES:
        # OpenMP allows a list, with one number for each level of nesting.
        setting = os.environ.get(name, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            return min(int(setting), cores)
    return cores


def available() -> bool:
    """Whether the kernels can run."""
    return MISSING is None


@cache
def absence() -> str | None:
    """For a call that would use the kernels: why it cannot, or None. The first one is warned."""
    if MISSING:
        slow = "arrayattn has no CPU kernels here, so calls are several times slower"
        warnings.warn(f"{slow}: {MISSING}", RuntimeWarning, stacklevel=2)
    return MISSING


def describe() -> str:
    """The instruction set and threads in use, or why there are no kernels."""
    if MISSING:
        return MISSING
    threads = numpy_threads()
    return (
        f"{INSTRUCTION_SETS[DEFAULT_SET]}, {threads} thread{'s' * (threads > 1)} for NumPy arrays"
    )
