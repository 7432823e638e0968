"""One optimiser step of the default text model, on the fused path."""

import functools
import math

from ._measure import Work
from ._ratio import Ratio


@functools.cache  # asv repeats `setup` before each sample
def _checked_step(attention: str) -> Work:
    try:
        from arrayattn.training import training_step
    except ImportError as error:
        raise NotImplementedError(str(error)) from error
    step = training_step("text", attention=attention, impl="fused")
    if not math.isfinite(step()):
        raise AssertionError(f"the loss with {attention} is not finite")
    return step


class Step:
    params = (["softmax", "rope", "alibi", "linear", "rpc", "scaled", "agf", "rfa", "sc-rfa"],)
    param_names = ("attention",)
    rounds, repeat, warmup_time = 1, (5, 10, 2.0), 0.0

    def setup(self, attention: str) -> None:
        self.step = _checked_step(attention)

    def time_step(self, attention: str) -> None:
        self.step()


class SCRFAAgainstRoPE(Ratio):
    limit = 1.15
    budget = 8.0

    def setup(self) -> None:
        self.work, self.baseline = _checked_step("sc-rfa"), _checked_step("rope")
