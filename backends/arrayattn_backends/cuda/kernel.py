"""The `Kernel` for NVIDIA GPUs: which problems it takes, and with which compiled variant."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from arrayattn_backends.cuda import factorised, pairwise, programs
from arrayattn_backends.cuda.arguments import HIGHEST_ORDER, MOST_OPERANDS
from arrayattn_backends.cuda.launch import Launcher
from arrayattn_backends.cuda.recurrent import CudaDevice
from arrayattn_backends.cuda.rules import STORAGES, ScoreRuleVariant
from arrayattn_backends.cuda.runtimes import KernelError, Runtime
from arrayattn_backends.gpu import recurrent
from arrayattn_backends.gpu.limits import DTYPES, LONGEST
from arrayattn_backends.gpu.rules import StateRuleVariant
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

T = TypeVar("T")

OLDEST_CAPABILITY = (8, 0)
_MOST_BLOCKS = 2**31 - 1


class OnDevice(NamedTuple):
    rule: ScoreRuleVariant | None  # None for the factorised engine
    dtype: str
    width: int
    device: int

    def __str__(self) -> str:
        engine = "AGF and linear" if self.rule is None else self.rule
        return f"{engine}, {self.dtype}, width up to {self.width}, on cuda:{self.device}"

    @property
    def variant(self) -> programs.Variant:
        return programs.Variant(self.rule, self.dtype, self.width)


class CudaKernel(UsualTraits):
    name, engines = "cuda", (Pairwise, Recurrent, Factorised)
    compiled_on_use = True
    error: type[Exception] = KernelError

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def variant(self, problem: Pairwise | Recurrent | Factorised) -> OnDevice | StateRuleVariant:
        """What is compiled for a problem that is not refused, and where."""
        return self._of_rule(problem) if isinstance(problem, Recurrent) else self._placed(problem)

    def _of_rule(self, problem: Recurrent) -> StateRuleVariant:
        place = f"cuda:{self.runtime.device_index(problem.q)}"
        return recurrent.variant_of(problem, self.runtime.dtype_name, place)

    def _placed(self, problem: Pairwise | Factorised) -> OnDevice:
        rule = None
        if isinstance(problem, Pairwise):
            storage = tuple(map(self.runtime.dtype_name, problem.operands))
            scaled, dropout = problem.scale != 1, problem.dropout is not None
            rule = ScoreRuleVariant(problem.formula, storage, problem.far_field, scaled, dropout)
        widest, widths = max(problem.q.shape[-1], problem.v.shape[-1]), _widths(problem)
        width = next((x for x in widths if x >= widest), widths[-1])
        dtype, index = self.runtime.dtype_name(problem.q), self.runtime.device_index(problem.q)
        return OnDevice(rule, dtype, width, index)

    def refusal(self, problem: Pairwise | Recurrent | Factorised) -> str | None:
        if isinstance(problem, Recurrent):
            reason = recurrent.refusal(problem, self._of_rule(problem), "CUDA", _MOST_BLOCKS)
            return reason or self._device_refusal(None, self.runtime.device_index(problem.q))
        placed = self._placed(problem)
        if placed.dtype not in DTYPES:
            return f"the CUDA kernels take {', '.join(DTYPES)}, not {placed.dtype}"
        for dtype in placed.rule.storage if placed.rule else ():
            if dtype not in STORAGES:
                return f"the CUDA kernels take no operand of dtype {dtype}"
        return _unsupported(problem) or self._device_refusal(placed.variant, placed.device)

    def _device_refusal(self, variant: programs.Variant | None, index: int) -> str | None:
        device = self.runtime.device(index)
        if device.capability < OLDEST_CAPABILITY:
            return (
                "the CUDA kernels need compute capability 8.0, "
                f"and {device.name} has {device.capability[0]}.{device.capability[1]}"
            )
        needed = 0 if variant is None else programs.most_shared_bytes(variant)
        if needed > device.shared_bytes:
            return (
                f"for this rule, dtype and width the CUDA kernels need {needed // 1024} KiB of "
                f"shared memory, and {device.name} has {device.shared_bytes // 1024}"
            )
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        return self._run(pairwise.forward, problem)

    def live_tiles(self, problem: Pairwise) -> LiveTiles | None:
        return self._run(pairwise.live_tiles, problem)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        found: Gradients = {}
        for wanted in self._placed(problem).variant.gradient_groups(cotangents.wanted):
            part = cotangents._replace(wanted=wanted)
            found |= self._run(pairwise.backward, problem, attended, part, wanted=wanted)
        return found

    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, tuple[Array, ...]]:
        return self._recur(recurrent.Launches.forward, problem)

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients:
        return self._recur(recurrent.Launches.backward, problem, cotangents)

    def _recur(self, work: Callable[..., T], problem: Recurrent, *rest: Any) -> T:
        runtime, index = self.runtime, self.runtime.device_index(problem.q)
        with runtime.selected(index), runtime.stream(index):
            device = CudaDevice(runtime, problem.q)
            return work(recurrent.Launches(device, problem, self._of_rule(problem)), *rest)

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        return self._run(factorised.forward, problem)

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        return self._run(factorised.backward, problem, summary, cotangent)

    def _run(
        self,
        work: Callable[..., T],
        problem: Pairwise | Factorised,
        *rest: Any,
        wanted: frozenset[str] | None = None,
    ) -> T:
        """Launch on the arrays' device, in order with their library's other work there."""
        runtime, placed = self.runtime, self._placed(problem)
        with runtime.selected(placed.device), runtime.stream(placed.device):
            return work(Launcher(runtime, placed.variant, problem.q, wanted), problem, *rest)


def _widths(problem: Pairwise | Factorised) -> tuple[int, ...]:
    return programs.PAIRWISE_WIDTHS if isinstance(problem, Pairwise) else programs.FACTORISED_WIDTHS


def _unsupported(problem: Pairwise | Factorised) -> str | None:
    batch, heads, queries, width = problem.q.shape
    keys, value_width = problem.v.shape[2:]
    widest = max(width, value_width)
    if widest > _widths(problem)[-1]:
        return f"the CUDA kernels take head widths up to {_widths(problem)[-1]}, not {widest}"
    if max(queries, keys) > LONGEST:
        return f"the CUDA kernels take up to {LONGEST} tokens, not {max(queries, keys)}"
    if batch * heads * (64 + (queries + keys) // programs.TILE) > _MOST_BLOCKS:
        return f"{batch * heads} heads of this length are too many for one CUDA launch"
    if isinstance(problem, Factorised):
        order = 0 if problem.filter is None else len(problem.filter.recurrence)
        if order > HIGHEST_ORDER:
            return f"the CUDA kernels take filters up to order {HIGHEST_ORDER}, not {order}"
    elif len(problem.operands) > MOST_OPERANDS:
        return f"the CUDA kernels take up to {MOST_OPERANDS} operands, not {len(problem.operands)}"
    return None
