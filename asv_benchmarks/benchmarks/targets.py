"""The CPU kernels against torch's own operations: the figures that the project holds itself to."""

import functools
import math
import operator
from typing import Any, NamedTuple

from ._libraries import Array, Torch, use_one_thread
from ._measure import QUICK
from ._ratio import Ratio
from ._workloads import MECHANISMS, PASSES, Shape, Workload, native_work, random_arrays, sdpa_work


class Target(NamedTuple):
    title: str
    mechanism: str
    shape: Shape
    against: str
    limit: float
    damping: float = 0.05
    one_thread: bool = False


TARGETS = {
    "rfa-32": Target(
        "causal SC-RFA on one thread", "rfa", (64, 4, 32, 16), "causal SDPA", 1.0, one_thread=True
    ),
    "rfa-512": Target("causal SC-RFA, damping 0.05", "rfa", (4, 8, 512, 64), "causal SDPA", 1.0),
    "rfa-2048": Target("causal SC-RFA, damping 0.05", "rfa", (1, 8, 2048, 64), "causal SDPA", 0.65),
    "rfa-16384": Target(
        "causal SC-RFA, damping 5", "rfa", (1, 8, 16384, 64), "causal SDPA", 0.33, damping=5.0
    ),
    "agf": Target("AGF, order 5", "agf", (8, 2, 4096, 32), "u·(kᵀ·v)", 1.2),
    "rpc": Target("RPC, 4 iterations", "rpc", (32, 3, 197, 64), "four SDPA calls", 0.8),
    "softmax": Target("causal softmax", "softmax", (1, 8, 2048, 64), "causal SDPA", 0.9),
}
CPU_LIBRARIES = ["torch", "numpy"]


def _two_matmuls(u: Array, k: Array, v: Array) -> Array:
    return u @ (k.mT @ v)


class Speed(Ratio):
    params = (list(TARGETS), CPU_LIBRARIES, PASSES)
    param_names = ("target", "library", "passes")

    def setup(self, name: str, library: str, passes: str) -> None:
        _, mechanism, shape, against, _, damping, one_thread = TARGETS[name]
        if QUICK:
            shape = (1, shape[1], min(shape[2], 512), shape[3])
        if one_thread:
            use_one_thread()
        causal = against == "causal SDPA"
        if mechanism == "agf":
            self.baseline = native_work(Torch(), _two_matmuls, random_arrays(3, shape), passes)
        else:
            sdpa, calls = sdpa_work(shape, passes, causal=causal), 4 if mechanism == "rpc" else 1
            self.baseline = lambda: [sdpa() for _ in range(calls)]
        workload = Workload(mechanism, library, shape, passes, causal=causal, damping=damping)
        self.work = workload.checked()


class CallOverhead(Ratio):
    """A call too small to take any time of its own, in SDPA calls of that size."""

    params = (MECHANISMS, CPU_LIBRARIES)
    param_names = ("mechanism", "library")
    shape, limit = (1, 1, 8, 8), 15.0
    budget, calls = 0.3, 50

    def setup(self, mechanism: str, library: str) -> None:
        workload = Workload(mechanism, library, self.shape, causal=False).checked()
        self.work = functools.partial(workload.function, *workload.positional(workload.arrays))
        host = Torch()
        sdpa = host.torch.nn.functional.scaled_dot_product_attention
        self.baseline = functools.partial(sdpa, *map(host.array, random_arrays(3, self.shape)))


class Throughput(Ratio):
    """The pairwise kernel beside a large matmul in torch. RFA has no decay, so skips no far keys.

    Only matrix products count as work: two in the forward and five in the backward.
    """

    params = (["softmax", "rfa"], PASSES)
    param_names = ("mechanism", "passes")
    side = 256 if QUICK else 2048
    shape = (1, 8, side, 64)

    def setup(self, mechanism: str, passes: str) -> None:
        matrices = random_arrays(2, (self.side, self.side))
        self.baseline = native_work(Torch(), operator.matmul, matrices, "forward")
        workload = Workload(mechanism, "torch", self.shape, passes, causal=False, damping=0.0)
        self.work = workload.checked()
        products = 2 if passes == "forward" else 7
        self.flops = products * 2 * math.prod(self.shape) * self.shape[2]

    def gflops(self) -> tuple[float, float]:
        """The kernel's and the matmul's, from the same pairs."""
        _, seconds, matmul_seconds = self.compare()
        return self.flops / seconds / 1e9, 2 * self.side**3 / matmul_seconds / 1e9

    def track_ratio(self, *case: Any) -> float:
        """The time of one operation, against the matmul's."""
        kernel, matmul = self.gflops()
        return matmul / kernel

    def track_seconds_per_gigaflop(self, *case: Any) -> float:
        """Not its inverse, since asv takes every rise for a regression."""
        return 1 / self.gflops()[0]

    track_seconds_per_gigaflop.unit = "seconds"  # type: ignore[attr-defined]


class LongSequenceMemory:
    """Causal SC-RFA, forward and backward. One dense score array would take 8 GiB."""

    params = (CPU_LIBRARIES,)
    param_names = ("library",)
    shape, limit = (1, 8, 512 if QUICK else 16384, 64), 512 * 2**20
    unit = "bytes"

    def setup(self, library: str) -> None:
        self.work = Workload("rfa", library, self.shape, "forward+backward")

    def track_added_peak(self, library: str) -> int:
        return self.work.added_memory()
