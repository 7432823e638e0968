"""The link to torch.compile and torch.export.

An operator has no forward mode, and torch would give zeros for it. So where torch.func or forward
mode follows a call, the operators go inside the same autograd function as in eager code.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Axes, Task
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
    task, arrays = operators.rebuild(text, floats, integers, names, tensors)
    if has_tangent or is_transformed(tensors):
        return list(run_recorded(_Opaque(task, task.variables, task.outputs, task.impl), arrays))
    results: list[Tensor] = operators.forward(text, floats, integers, names, tensors)
    return results[: task.outputs]


@dataclass(frozen=True)
class _Opaque:
    """A task that computes through the operators."""

    task: Task
    variables: tuple[str, ...]
    outputs: int
    impl: str

    def output(self, arrays: Arrays) -> Sequence[Array]:
        return self.forward(arrays)[: self.outputs]

    def forward(self, arrays: Arrays) -> tuple[Array, ...]:
        return tuple(operators.forward(*self.encode(), " ".join(arrays), list(arrays.values())))

    def backward(
        self,
        arrays: Arrays,
        results: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Sequence[str],
    ) -> tuple[Array, ...]:
        pairs = zip(cotangents, results, strict=False)
        filled = [torch.zeros_like(like) if x is None else x for x, like in pairs]
        call = (*self.encode(), " ".join(arrays), list(arrays.values()))
        return tuple(operators.backward(*call, " ".join(wanted), list(results), filled))

    def traceable(self) -> Task:
        return self.task.traceable()

    def axes(self, names: Collection[str]) -> Axes | None:
        return self.task.axes(names)

    def with_heads(self, times: int) -> Task:
        return replace(self, task=self.task.with_heads(times))

    def on_numpy(self, views: Arrays) -> tuple[Task, Arrays]:
        return self.task.on_numpy(views)

    def shapes_only(self) -> Task:
        return self.task.shapes_only()

    def encode(self) -> tuple[str, list[float], list[int]]:
        return self.task.encode()
