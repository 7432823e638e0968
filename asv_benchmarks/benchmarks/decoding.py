"""One decoding step after a long prompt, and the size of the state."""

import functools
from collections.abc import Sequence
from typing import Any

import arrayattn as aa

from ._libraries import LIBRARIES, Array
from ._measure import QUICK
from ._workloads import MECHANISMS, Workload, assert_close


class Decoder:
    """A state that holds all but the last of a workload's tokens, checked on that last one."""

    def __init__(self, mechanism: str, library: str, length: int) -> None:
        self.workload = workload = Workload(mechanism, library, (1, 4, length, 64), impl="auto")
        self.state, self.token = aa.DecodeState(), self._arguments(slice(-1, None))
        prompt = self._arguments(slice(-1))
        workload.library.finish([aa.decode(workload.function, self.state, *prompt)])
        found, whole = (workload.library.numpy(x[0]) for x in (self.step(self.state), workload()))
        assert_close(found, whole[:, :, -1:], 1e-3)

    def _arguments(self, tokens: slice) -> list[Any]:
        arrays = [x[:, :, tokens] if x.ndim == 4 else x for x in self.workload.arrays]
        return self.workload.positional(arrays)

    def step(self, state: aa.DecodeState) -> Sequence[Array]:
        return self.workload.library.finish([aa.decode(self.workload.function, state, *self.token)])


_decoder = functools.cache(Decoder)  # asv repeats `setup` before each sample


class Decoding:
    params = (MECHANISMS, list(LIBRARIES), [256] if QUICK else [256, 4096])
    param_names = ("mechanism", "library", "length")
    # Few steps a sample, since each one lengthens the state.
    number, rounds, repeat, warmup_time = 16, 1, 7, 0.0

    def setup(self, *case: Any) -> None:
        self.decoder = _decoder(*case)
        self.state = self.decoder.state.copy()
        self.decoder.step(self.state)  # a copy may put off its allocation until now

    def time_step(self, *case: Any) -> None:
        self.decoder.step(self.state)

    def track_state_size(self, *case: Any) -> int:
        return self.state.nbytes

    track_state_size.unit = "bytes"  # type: ignore[attr-defined]
