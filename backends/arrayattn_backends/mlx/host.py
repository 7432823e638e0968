"""Calls on MLX's CPU device, made whole on NumPy's views, where they reach the CPU kernels.

MLX has no callback into Python, so the arrays are computed as the call is made. A trace that has no
values gets MLX's own operations instead. `mx.vmap` then calls again, with values.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from arrayattn_backends.mlx import tracing
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Axes, Job


def _widened(x: Array) -> Array:
    """NumPy has no bfloat16."""
    return x.astype(mx.float32) if x is not None and x.dtype == mx.bfloat16 else x


def _views(arrays: Sequence[Array | None]) -> list[Array | None] | None:
    if not tracing.have_values([x for x in arrays if x is not None]):
        return None
    # A view holds a handle of its own, since assigning to x would free the memory under it.
    return [x if x is None else np.asarray(x.__copy__()) for x in arrays]


def from_numpy(x: Array, dtype: mx.Dtype | None = None) -> Array:
    # Left to itself, MLX narrows float64.
    return mx.array(x, dtype=dtype or (mx.float64 if x.dtype == np.float64 else None))


class OnHost(NamedTuple):
    """A job that computes on NumPy's views, if they can be had and it may take a kernel.

    It widens bfloat16 either way, so that `mx.vmap`'s trace has the results that its call will. The
    output is then kept in float32 too, as the last result.
    """

    job: Job
    variables: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return self.job.outputs

    def _compute(self, method: str, arrays: Arrays) -> list[Array]:
        arrays = {name: _widened(x) for name, x in arrays.items()}
        views = None if self.job.impl == "portable" else HOST.views(arrays)
        if views is None:
            return list(getattr(self.job, method)(arrays))
        job, views = self.job.on_numpy(views)
        return [from_numpy(x) for x in getattr(job, method)(views)]

    def output(self, arrays: Arrays) -> Sequence[Array]:
        (out, *others), dtype = self._compute("output", arrays), next(iter(arrays.values())).dtype
        return out.astype(dtype), *others

    def forward(self, arrays: Arrays) -> tuple[Array, ...]:
        (out, *others), dtype = self._compute("forward", arrays), next(iter(arrays.values())).dtype
        return (out, *others) if out.dtype == dtype else (out.astype(dtype), *others, out)

    def backward(
        self,
        arrays: Arrays,
        results: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Sequence[str],
    ) -> tuple[Array, ...]:
        if results[0].dtype == mx.bfloat16:
            results = [results[-1], *results[1:-1]]
        wide = {name: _widened(x) for name, x in arrays.items()}
        cotangents = [_widened(x) for x in cotangents]
        views = None if self.job.impl == "portable" else HOST.views(wide)
        rest = None if views is None else _views([*results, *cotangents])
        if views is None or rest is None:
            if views is not None:  # only the kernel gets the same bits for its logits again
                results = self.job.forward(wide)
            found = zip(wanted, self.job.backward(wide, results, cotangents, wanted), strict=True)
            return tuple(x.astype(arrays[name].dtype) for name, x in found)
        job, views = self.job.on_numpy(views)
        gradients = job.backward(views, rest[: len(results)], rest[len(results) :], wanted)
        found = zip(wanted, gradients, strict=True)
        return tuple(from_numpy(x, arrays[name].dtype) for name, x in found)

    def traceable(self) -> "OnHost":
        return self._replace(job=self.job.traceable())

    def axes(self, names: Collection[str]) -> Axes | None:
        return self.job.axes(names)

    def with_heads(self, times: int) -> "OnHost":
        return self._replace(job=self.job.with_heads(times))


class MlxHost:
    out_of_reach = (
        "the CPU kernels read values outside MLX's graph, which rules out mx.compile, aa.vjp under "
        "a transform, and the trace with which mx.vmap begins"
    )

    def views(self, arrays: Arrays) -> Arrays | None:
        views = _views([_widened(x) for x in arrays.values()])
        return None if views is None else dict(zip(arrays, views, strict=True))

    def is_followed(self, arrays: Collection[Array]) -> bool:
        return tracing.is_followed(arrays)

    def hosted(self, job: Job) -> OnHost:
        return OnHost(job, job.variables)


HOST = MlxHost()
