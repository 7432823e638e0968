"""The plot of time and memory against length: causal, forward plus backward, from torch."""

import itertools
import statistics
from pathlib import Path

from asv_benchmarks.benchmarks._measure import Work, added_host_memory, seconds_for
from asv_benchmarks.benchmarks._workloads import Workload, sdpa_work

SDPA = "torch's SDPA"
CURVES = {
    "softmax": ("softmax", 0.0),
    "SC-RFA, damping 0.05": ("rfa", 0.05),
    "SC-RFA, damping 5": ("rfa", 5.0),
    "AGF": ("agf", 0.0),
    "linear": ("linear", 0.0),
}
LENGTHS = (512, 1024, 2048, 4096, 8192)
POINTS = list(itertools.product([SDPA, *CURVES], LENGTHS))
PASSES = "forward+backward"


def measure(curve: str, length: int) -> tuple[float, int]:
    """The median seconds of a call, and the peak bytes that it adds."""
    shape = (1, 8, length, 64)
    work: Work
    if curve == SDPA:
        work = sdpa_work(shape, PASSES, causal=True)
        sdpa_work((1, 8, 8, 64), PASSES, causal=True)()  # loads code, which is not counted
        added = added_host_memory(work)
    else:
        mechanism, damping = CURVES[curve]
        work = workload = Workload(mechanism, "torch", shape, PASSES, damping=damping)
        added = workload.added_memory()
    return statistics.median(seconds_for(work) for _ in range(3 if length > 2048 else 7)), added


def draw(results: dict[tuple[str, int], tuple[float, int]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle("Causal attention, forward plus backward, (1, 8, length, 64), float32")
    panels = [("time (ms)", 1e3), ("added peak memory (MiB)", 2**-20)]
    for column, (axes, (label, scale)) in enumerate(
        zip(figure.subplots(1, 2), panels, strict=True)
    ):
        for curve in [SDPA, *CURVES]:
            values = [results[curve, length][column] * scale for length in LENGTHS]
            axes.loglog(
                LENGTHS, values, "k--" if curve == SDPA else "o-", label=curve, markersize=4
            )
        axes.set(xlabel="length", ylabel=label)
        axes.set_xticks(LENGTHS, map(str, LENGTHS))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
