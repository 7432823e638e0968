"""The CPU kernel, put together from the glue of each engine."""

from arrayattn_backends.cpu import extension
from arrayattn_backends.cpu.factorised import FactorisedBinding
from arrayattn_backends.cpu.pairwise import PairwiseBinding
from arrayattn_backends.cpu.pursuit import PursuitBinding
from arrayattn_backends.cpu.recurrent import RecurrentBinding
from arrayattn_backends.cpu.tokenwise import TokenwiseBinding
from arrayattn_backends.problems import Factorised, Pairwise, Recurrent
from arrayattn_backends.protocols import UsualTraits


class CpuKernel(
    PairwiseBinding,
    RecurrentBinding,
    FactorisedBinding,
    PursuitBinding,
    TokenwiseBinding,
    UsualTraits,
):
    """The engines, RPC's step, RoPE and AGF's penalty. `Binding` has the options."""

    name, engines = "cpu", (Pairwise, Recurrent, Factorised)
    turns_as_it_reads = extension.available()

    @property
    def pursuit(self) -> "CpuKernel":
        return self

    def refusal(self, problem: Pairwise | Recurrent | Factorised) -> str | None:
        if reason := extension.absence():
            return reason
        if isinstance(problem, Pairwise):
            return self._pairwise_refusal(problem)
        return self._recurrent_refusal(problem) if isinstance(problem, Recurrent) else None
