"""Users' score rules from the gallery, on the CPU's interpreter. All are causal, from torch."""

import runpy
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import arrayattn as aa

from ._libraries import Array, Torch
from ._measure import QUICK, Work, added_host_memory
from ._options import SHAPE, checked_work, require_rules
from ._ratio import Ratio
from ._workloads import PASSES, assert_close, parameters, random_arrays, sdpa_work

_CAP = 30.0


class Target(NamedTuple):
    title: str
    against: str
    limit: float


TARGETS = {
    "softcap": Target("soft-capping", "our plain softmax", 1.4),
    "forgetting": Target("forgetting attention", "our plain softmax", 1.4),
    "t5": Target("T5's bias, with its table's gradient", "our plain softmax", 1.6),
    "huber": Target("RFA with a Huber weight", "SDPA", 1.0),
}


def _gallery() -> dict[str, Any]:
    require_rules()
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gallery.py"))


def rule_work(name: str, passes: str) -> Work:
    """With the gradients of all that a layer would learn."""
    gallery, rng, (_, heads, length, width) = _gallery(), np.random.default_rng(2), SHAPE
    options: dict[str, Any] = {"causal": True}
    if name == "softcap":
        rule, operands = gallery["soft_capped"], [np.full(heads, _CAP)]
    elif name == "forgetting":
        gates = np.log(rng.uniform(0.95, 1, (1, heads, length)))
        rule, operands = gallery["forgetting_attention"], [gates.astype(np.float32)]
    elif name == "t5":
        table = rng.standard_normal((heads, 32))[:, gallery["t5_buckets"]()]
        rule, operands = gallery["t5_attention"], [table]
    else:
        omega, *noise = parameters("rfa", heads, width, damping=0.05)
        rule, operands = gallery["huber_rfa"], [*noise, np.full(heads, 0.5)]
        options |= {"omega": Torch().array(omega), "rotate_values": True}
    return checked_work(partial(rule, **options), [*random_arrays(3, SHAPE), *operands], passes)


class UsersRules(Ratio):
    params = (list(TARGETS), PASSES)
    param_names = ("rule", "passes")

    def setup(self, name: str, passes: str) -> None:
        self.work, self.limit = rule_work(name, passes), TARGETS[name].limit
        if TARGETS[name].against == "SDPA":
            self.baseline = sdpa_work(SHAPE, passes, causal=True)
        else:
            plain = partial(aa.softmax_attention, causal=True)
            self.baseline = checked_work(plain, random_arrays(3, SHAPE), passes)


class AgainstFlexAttention(Ratio):
    """Soft-capping, forward. FlexAttention is compiled first, and skips the hidden blocks too."""

    limit = 0.5

    def setup(self) -> None:
        if QUICK:
            raise NotImplementedError("FlexAttention takes too long to compile for a quick run")
        library, self.work = Torch(), rule_work("softcap", "forward")
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def capped(score: Array, *_: Array) -> Array:
            return _CAP * (score / _CAP).tanh()

        blocks = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, SHAPE[2], SHAPE[2], "cpu")
        tensors = map(library.array, random_arrays(3, SHAPE))
        self.baseline = partial(library.torch.compile(flex_attention), *tensors, capped, blocks)
        assert_close(library.numpy(self.baseline()), library.numpy(self.work()[0]), 1e-4)


class NewRule:
    """RFA with a Huber weight, on NumPy, in a process that has not seen it."""

    def setup(self) -> None:
        require_rules()

    @staticmethod
    def _gradients(rule: Any, length: int) -> Any:
        omega, *noise = parameters("rfa", SHAPE[1], SHAPE[3], damping=0.05)
        data = random_arrays(3, (*SHAPE[:2], length, SHAPE[3]))
        options = {"causal": True, "omega": omega, "impl": "fused"}
        return lambda: aa.vjp(rule, *data, *noise, 0.5, **options)[1](data[0])

    def track_first_gradient(self) -> float:
        """From defining the whole gallery to this rule's first gradients, at length 256."""
        start = time.perf_counter()
        self._gradients(_gallery()["huber_rfa"], 256)()
        return time.perf_counter() - start

    def track_memory_ratio(self) -> float:
        """At four times the length. Linear memory gives 4, and a dense array 16."""
        rule = _gallery()["huber_rfa"]
        self._gradients(rule, 8)()
        short, long = (added_host_memory(self._gradients(rule, n * SHAPE[2])) for n in (1, 4))
        return long / short

    track_first_gradient.unit = "seconds"  # type: ignore[attr-defined]
    track_memory_ratio.unit = "ratio"  # type: ignore[attr-defined]
