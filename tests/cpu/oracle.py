"""The portable path in float64, as the measure of the kernels."""

import os
from functools import cache

from tests.backends import Backend
from tests.compare import Reference, assert_close, assert_results_close
from tests.libraries import LIBRARIES

# `make sanitize` runs many more.
SEEDS = range(*map(int, os.environ.get("ARRAYATTN_TEST_SEEDS", "0:14").split(":")))


@cache
def expected(call):
    result = Backend(LIBRARIES["numpy"], "portable").run(call, "float64")
    return Reference(result, call.term_sizes)


def tolerance_of(call, dtype):
    # float64 should be right to rounding, which the suite's usual bound would not show.
    return call.tolerance(dtype) if dtype == "float32" else 1e-11


def check(backend, call):
    """Outputs and gradients, in both dtypes."""
    for dtype in ("float32", "float64"):
        tolerance = tolerance_of(call, dtype)
        assert_results_close(backend.run(call, dtype), expected(call), tolerance)
        if call.mechanism == "rpc":  # without gradients, another kernel runs
            assert_close(backend.forward(call, dtype), expected(call)["out"], tolerance)
