"""Ratios of interleaved timings, and the peak memory of one call."""

import ctypes
import gc
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Work = Callable[[], Any]

# Set by quick.py, which wants small sizes and one round of each loop.
QUICK = os.environ.get("ARRAYATTN_BENCH_QUICK") == "1"


class Comparison(NamedTuple):
    """Medians over the pairs: of the ratio, and of each side's seconds."""

    ratio: float
    seconds: float
    baseline_seconds: float


def seconds_for(work: Work, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def interleave(work: Work, baseline: Work, *, budget: float = 2.0, calls: int = 1) -> Comparison:
    """Time pairs for `budget` seconds, three at least. The two sides take turns to go first.

    The median discards a first pair that ran cold.
    """
    ours: list[float] = []
    theirs: list[float] = []
    least, deadline = (1, 0.0) if QUICK else (3, time.perf_counter() + budget)
    while len(ours) < least or time.perf_counter() < deadline:
        sides = [(ours, work), (theirs, baseline)]
        for times, side in reversed(sides) if len(ours) % 2 else sides:
            times.append(seconds_for(side, calls))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return Comparison(*map(statistics.median, (ratios, ours, theirs)))


def added_host_memory(work: Work) -> int:
    """The bytes by which `work` raises the process's resident memory, at their peak.

    Only Linux can forget an earlier peak, so run this before anything large, in a fresh process.
    """
    gc.collect()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)  # or freed pages would be reused and not counted
        Path("/proc/self/clear_refs").write_text("5")
    before = _peak_resident_bytes()
    work()
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "win32":
        counters, this_process = (ctypes.c_size_t * 9)(), ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[1]  # PeakWorkingSetSize
    raise NotImplementedError(f"peak memory is not measured on {sys.platform}")
