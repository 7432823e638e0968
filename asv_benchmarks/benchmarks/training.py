"""One optimiser step of the default text model, on the fused path."""

import functools
import math

from ._libraries import require
from ._measure import QUICK, Work
from ._ratio import Ratio


@functools.cache  # asv repeats `setup` before each sample
def _checked_step(attention: str) -> Work:
    try:
        from arrayattn.training import training_step
    except ImportError as error:
        raise NotImplementedError(str(error)) from error
    if attention not in require("arrayattn.layers.torch").LAYERS:
        raise NotImplementedError(f"this commit has no {attention} layer")
    step = training_step("text", attention=attention, impl="fused")
    if not math.isfinite(step()):
        raise AssertionError(f"the loss with {attention} is not finite")
    return step


ATTENTIONS = ["softmax", "rope", "alibi", "linear", "rpc", "scaled", "agf", "rfa", "sc-rfa"]
ATTENTIONS += ["gated-delta", "kda", "gla", "mamba2"]


class Step:
    params = (ATTENTIONS,)
    param_names = ("attention",)
    rounds, repeat, warmup_time = 1, (5, 10, 2.0), 0.0

    def setup(self, attention: str) -> None:
        self.step = _checked_step(attention)

    def time_step(self, attention: str) -> None:
        self.step()


class AgainstSoftmax(Ratio):
    params = (["gated-delta"] if QUICK else ATTENTIONS[1:],)
    param_names = ("attention",)
    limit, budget = math.inf, 4.0

    def setup(self, attention: str) -> None:
        self.work, self.baseline = _checked_step(attention), _checked_step("softmax")


class SCRFAAgainstRoPE(Ratio):
    limit = 1.15
    budget = 8.0

    def setup(self) -> None:
        self.work, self.baseline = _checked_step("sc-rfa"), _checked_step("rope")
