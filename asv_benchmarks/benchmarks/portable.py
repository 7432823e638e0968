"""The portable path against the dense formula in the same library."""

from ._dense import Dense
from ._libraries import LIBRARIES
from ._measure import QUICK
from ._ratio import Ratio
from ._workloads import MECHANISMS, PASSES, Workload, assert_close, native_work


class AgainstDense(Ratio):
    """The dense formula has a backward only where the library has autodiff."""

    params = (MECHANISMS, ["whole", "causal"], list(LIBRARIES), PASSES)
    param_names = ("mechanism", "form", "library", "passes")
    shape, limit = (1, 2, 128 if QUICK else 2048, 64), 1.0
    budget = 0.5

    def setup(self, mechanism: str, form: str, library: str, passes: str) -> None:
        causal = form == "causal"
        workload = Workload(mechanism, library, self.shape, passes, impl="portable", causal=causal)
        dense = getattr(Dense(workload.library, self.shape[2], causal), mechanism)
        arrays = workload.data + workload.parameters
        self.work, self.baseline = workload, native_work(workload.library, dense, arrays, passes)
        expected, found = (workload.library.numpy(run()[0]) for run in (self.baseline, workload))
        assert_close(found, expected, 1e-3)
