"""AGF at ten times the length, against itself."""

from typing import Any

from ._measure import QUICK, Comparison
from ._ratio import Ratio
from ._workloads import PASSES, Workload

LENGTH = 1024 if QUICK else 4096


class TenTimesLonger(Ratio):
    params = (["fused", "portable"], ["whole", "causal"], PASSES)
    param_names = ("impl", "form", "passes")
    shapes, limit = ((2, 2, LENGTH, 32), (2, 2, 10 * LENGTH, 32)), 12.0
    budget = 1.0

    def setup(self, impl: str, form: str, passes: str) -> None:
        self.short, self.long = (
            Workload("agf", "numpy", shape, passes, impl=impl, causal=form == "causal")
            for shape in self.shapes
        )
        self.work, self.baseline = self.long, self.short

    def compare(self) -> Comparison:
        self.work, self.baseline = self.long.checked(), self.short.checked()
        return super().compare()

    def track_memory_ratio(self, *case: Any) -> float:
        short = self.short.added_memory()
        return self.long.added_memory() / short
