"""The `Kernel` for Apple GPUs: which problems it takes, and with which compiled variant."""

from dataclasses import dataclass, field

from arrayattn_backends.formulas.graph import TIME_LAG
from arrayattn_backends.gpu import recurrent
from arrayattn_backends.gpu.limits import DTYPES
from arrayattn_backends.gpu.rules import StateRuleVariant
from arrayattn_backends.metal.factorised import Documents
from arrayattn_backends.metal.launch import Launcher, Runtime
from arrayattn_backends.metal.pairwise import Sweeps, dtype_name, term_count
from arrayattn_backends.metal.programs import FACTORISED_WIDTHS, PAIRWISE_WIDTHS, full_plan
from arrayattn_backends.metal.recurrent import MetalDevice
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Factorised,
    FactorisedGradients,
    Gradients,
    Pairwise,
    Recurrent,
    StateCotangents,
    Summary,
)
from arrayattn_backends.protocols import UsualTraits
from arrayattn_backends.skipping.live import LiveTiles

# Threads, and places within a head, are counted in 32 bits.
_MOST_ROWS, _MOST_TERMS = 2**24, 2**31 - 1
_MOST_GRADIENTS = 31  # one bit each
_LARGEST_SCALE = 1e18  # its square must fit float32


@dataclass(frozen=True)
class Variant:
    """All that decides which programs run. Every other option is a flag that they read."""

    rule: str = field(compare=False)
    fingerprint: str
    dtype: str
    width: int
    turned: str = ""  # what omega turns

    def __str__(self) -> str:
        rule = f"{self.rule} with {self.turned} turned" if self.turned else self.rule
        return f"{rule}, {self.dtype}, width up to {self.width}, on Metal"


class MetalKernel(UsualTraits):
    name, engines = "metal", (Pairwise, Recurrent, Factorised)
    compiled_on_use = True

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.error = runtime, runtime.error

    def variant(self, problem: Pairwise | Recurrent | Factorised) -> Variant | StateRuleVariant:
        if isinstance(problem, Recurrent):
            return _of_rule(problem)
        dtype, width = dtype_name(problem.q), _padded_width(problem)
        if isinstance(problem, Factorised):
            return Variant("packed AGF and linear", "", dtype, width)
        formula = problem.formula
        name = f"{formula.name} on given times" if TIME_LAG in formula.leaves else formula.name
        turned = "" if problem.omega is None else "values" if problem.rotate_values else "keys"
        return Variant(name, formula.fingerprint, dtype, width, turned)

    def refusal(self, problem: Pairwise | Recurrent | Factorised) -> str | None:
        if isinstance(problem, Recurrent):
            return recurrent.refusal(problem, _of_rule(problem), "Metal", _MOST_ROWS - 1)
        (batch, heads, queries, width), (keys, value_width) = problem.q.shape, problem.v.shape[2:]
        if (dtype := dtype_name(problem.q)) not in DTYPES:
            return f"the Metal kernels take {', '.join(DTYPES)}, not {dtype}"
        most = (PAIRWISE_WIDTHS if isinstance(problem, Pairwise) else FACTORISED_WIDTHS)[-1]
        if (widest := max(width, value_width)) > most:
            return f"the Metal kernels take head widths up to {most}, not {widest}"
        # A head counts as at least as many rows as the threads that decoding gives it.
        if (rows := batch * heads * max(queries, keys, 8)) > _MOST_ROWS:
            return f"the Metal kernels take {_MOST_ROWS} tokens over all heads, not {rows}"
        if isinstance(problem, Factorised):
            return None if problem.segments else "the whole form needs only a few matrix products"
        planned = full_plan(problem.formula)
        if len(planned.gradients) > _MOST_GRADIENTS:
            return f"the Metal kernels take rules with up to {_MOST_GRADIENTS} gradients"
        if max(term_count(planned, x, queries + keys) for x in ("float", "int")) > _MOST_TERMS:
            return "the rule has too many terms for the Metal kernels at this length"
        if any(
            x is not None and dtype_name(x) != "float32" for x in (problem.omega, problem.key_times)
        ):
            return "Metal has no float64 for omega or the times"
        if abs(problem.scale) > _LARGEST_SCALE:
            return f"the Metal kernels take a scale up to {_LARGEST_SCALE:g}"
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        return self._sweeps(problem).forward()

    def live_tiles(self, problem: Pairwise) -> LiveTiles | None:
        return self._sweeps(problem).live_tiles()

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        return self._sweeps(problem, backward=True).backward(attended, cotangents)

    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, tuple[Array, ...]]:
        return self._launches(problem).forward()

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients:
        return self._launches(problem).backward(cotangents)

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        return self._documents(problem).forward()

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        return self._documents(problem).backward(cotangent)

    def _sweeps(self, problem: Pairwise, backward: bool = False) -> Sweeps:
        return Sweeps(Launcher(self.runtime, problem.q), problem, _padded_width(problem), backward)

    def _launches(self, problem: Recurrent) -> recurrent.Launches:
        device = MetalDevice(Launcher(self.runtime, problem.q))
        return recurrent.Launches(device, problem, _of_rule(problem))

    def _documents(self, problem: Factorised) -> Documents:
        return Documents(Launcher(self.runtime, problem.q), problem, _padded_width(problem))


def _of_rule(problem: Recurrent) -> StateRuleVariant:
    return recurrent.variant_of(problem, dtype_name, "Metal")


def _padded_width(problem: Pairwise | Factorised) -> int:
    return next(x for x in PAIRWISE_WIDTHS if x >= max(problem.q.shape[3], problem.v.shape[3]))
