"""Whether the C++ extension loaded, and how many threads it may use for NumPy."""

import os
import sys

MISSING: str | None
try:
    import arrayattn_backends.cpu._native as native
except ModuleNotFoundError:
    MISSING = (
        "the C++ extension was not built; "
        "install a C++17 compiler (GCC or clang) and Python's headers, then reinstall arrayattn"
    )
    if sys.platform == "win32":
        MISSING = "the C++ extension does not support Windows"
except ImportError as error:
    MISSING = f"the C++ extension did not load: {error}"
else:
    MISSING = None

__all__ = ["INSTRUCTION_SETS", "MISSING", "available", "describe", "native", "numpy_threads"]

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


def describe() -> str:
    """The instruction set and threads in use, or why there are no kernels."""
    if MISSING:
        return MISSING
    threads = numpy_threads()
    return (
        f"{INSTRUCTION_SETS[DEFAULT_SET]}, {threads} thread{'s' * (threads > 1)} for NumPy arrays"
    )
