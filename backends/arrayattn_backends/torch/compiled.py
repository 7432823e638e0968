"""The link to torch.compile and torch.export.

An operator has no forward mode, and torch would give zeros for it. So where torch.func or forward
mode follows a call, the operators go inside the same autograd function as in eager code.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Axes, Job
from arrayattn_backends.torch import operators
from arrayattn_backends.torch.autograd import is_transformed, run_recorded


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_in_graph(
    text: str,
    floats: list[float],
    integers: list[int],
    names: str,
    tensors: list[Tensor],
    has_tangent: bool,
) -> list[Tensor]:
    """`has_tangent` comes from the tracer, since a graph hides that forward mode is on."""
    job, arrays = operators.rebuild(text, floats, integers, names, tensors)
    if has_tangent or is_transformed(tensors):
        return list(run_recorded(_Opaque(job, job.variables, job.outputs), arrays))
    results: list[Tensor] = operators.forward(text, floats, integers, names, tensors)
    return results[: job.outputs]


@dataclass(frozen=True)
class _Opaque:
    """A job that computes through the operators."""

    job: Job
    variables: tuple[str, ...]
    outputs: int

    def output(self, arrays: Arrays) -> Sequence[Array]:
        return self.forward(arrays)[: self.outputs]

    def forward(self, arrays: Arrays) -> tuple[Array, ...]:
        return tuple(operators.forward(*self.job.encode(), " ".join(arrays), list(arrays.values())))

    def backward(
        self,
        arrays: Arrays,
        results: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Sequence[str],
    ) -> tuple[Array, ...]:
        pairs = zip(cotangents, results, strict=False)
        filled = [torch.zeros_like(like) if x is None else x for x, like in pairs]
        call = (*self.job.encode(), " ".join(arrays), list(arrays.values()))
        return tuple(operators.backward(*call, " ".join(wanted), list(results), filled))

    def traceable(self) -> Job:
        return self.job.traceable()

    def axes(self, names: Collection[str]) -> Axes | None:
        return self.job.axes(names)

    def with_heads(self, times: int) -> "_Opaque":
        return replace(self, job=self.job.with_heads(times))
