"""One decoding step after a long prompt, and the size of the state."""

import functools
import runpy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import arrayattn as aa

from ._libraries import LIBRARIES, Array
from ._measure import QUICK
from ._workloads import MECHANISMS, Workload, assert_close, random_arrays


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


@functools.cache
def _stream(length: int) -> tuple[int, float]:
    """The largest state, and the mean seconds of a token, over the last 1,000 of so many."""
    gallery = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gallery.py"))
    rule, (x,) = gallery["streaming_attention"], random_arrays(1, (1, 4, 1000, 64))
    state, first, recent, largest = aa.DecodeState(), 4, 512, 0
    for _ in range(length // 1000):
        start, largest = time.perf_counter(), 0
        for token in range(1000):
            out = aa.decode(rule, state, *[x[:, :, token : token + 1]] * 3, first, recent)
            largest = max(largest, state.nbytes)
        seconds = (time.perf_counter() - start) / 1000
    seen = np.concatenate([x[:, :, :first], x[:, :, -recent:]], axis=2)
    assert_close(out, aa.softmax_attention(x[:, :, -1:], seen, seen), 1e-4)
    return largest, seconds


class Streaming:
    """StreamingLLM's 4 first and 512 recent tokens, one token at a time, with 4 heads of 64."""

    params = ([1000] if QUICK else [2000, 100_000],)
    param_names = ("length",)
    timeout = 300

    def track_state_size(self, length: int) -> int:
        return _stream(length)[0]

    def track_step(self, length: int) -> float:
        return _stream(length)[1]

    track_state_size.unit = "bytes"  # type: ignore[attr-defined]
    track_step.unit = "seconds"  # type: ignore[attr-defined]
