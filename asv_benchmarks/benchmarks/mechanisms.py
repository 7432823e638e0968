"""Time and peak memory of every causal mechanism, by library, `impl` and length."""

import functools
from typing import Any

from ._libraries import LIBRARIES
from ._measure import QUICK
from ._workloads import MECHANISMS, PASSES, Workload

LENGTHS = [256] if QUICK else [256, 1024, 4096]
GRID = (MECHANISMS, list(LIBRARIES), ["portable", "fused"], LENGTHS, PASSES)
NAMES = ("mechanism", "library", "impl", "length", "passes")


def _workload(mechanism: str, library: str, impl: str, length: int, passes: str) -> Workload:
    return Workload(mechanism, library, (1, 2, length, 64), passes, impl=impl)


@functools.cache  # asv repeats `setup` before each sample
def _checked(*case: Any) -> Workload:
    return _workload(*case).checked()


class Time:
    params, param_names = GRID, NAMES
    rounds, repeat, warmup_time = 1, (3, 10, 1.0), 0.0

    def setup(self, *case: Any) -> None:
        self.work = _checked(*case)

    def time_call(self, *case: Any) -> None:
        self.work()


class Memory:
    """A track_ benchmark, since peakmem_ would count the imports and miss a GPU's memory."""

    params, param_names = GRID, NAMES
    unit = "bytes"

    def setup(self, *case: Any) -> None:
        self.work = _workload(*case)

    def track_added_peak(self, *case: Any) -> int:
        return self.work.added_memory()
