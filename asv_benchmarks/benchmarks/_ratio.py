"""The base of the benchmarks that track one time against another."""

import abc
from typing import Any

from ._measure import Comparison, Work, interleave


class Ratio(abc.ABC):
    """`setup` makes and checks `work` and `baseline`."""

    unit = "ratio"
    work: Work
    baseline: Work
    budget = 2.0  # seconds of pairs
    calls = 1  # in one timing

    @abc.abstractmethod
    def setup(self, *case: Any, **_: Any) -> None: ...

    def compare(self) -> Comparison:
        return interleave(self.work, self.baseline, budget=self.budget, calls=self.calls)

    def track_ratio(self, *case: Any) -> float:
        return self.compare().ratio
