"""From arrays to their backend, and from a problem to the code that solves it."""

import math
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from arrayattn.engines.arrays import cast, last_tokens, repeat_heads, sum_heads
from arrayattn.engines.portable import Blank, Builtin, Portable
from arrayattn.first_use import checked
from arrayattn_backends import numpy as numpy_adapter
from arrayattn_backends.problems import (
    Array,
    Attended,
    Factorised,
    FactorisedGradients,
    Pairwise,
    PairwiseGradients,
    Summary,
)
from arrayattn_backends.protocols import Backend, Kernel
from arrayattn_backends.standard import StandardBackend

NUMPY = numpy_adapter.BACKEND

# Each library with an adapter of the same name: its module, and its array class there.
_LIBRARIES = {
    "torch": ("torch", "Tensor"),
    "mlx": ("mlx.core", "array"),
    "cupy": ("cupy", "ndarray"),
    "jax": ("jax", "Array"),
}


def _adapter(name: str) -> Backend:
    # Import statements, because torch.compile cannot follow importlib.
    if name == "torch":
        from arrayattn_backends.torch import BACKEND
    elif name == "mlx":
        from arrayattn_backends.mlx import BACKEND
    elif name == "cupy":
        from arrayattn_backends.cupy import BACKEND
    else:
        from arrayattn_backends.jax import BACKEND
    return BACKEND


@cache
def _standard_adapter(xp: Any, array_type: Any) -> Backend:
    return StandardBackend(xp.__name__, xp, array_type)


def find_backend(x: Any) -> Backend | None:
    """The backend of an array. It looks only at libraries that are already imported."""
    if isinstance(x, np.ndarray):
        return NUMPY
    for name, (module_name, class_name) in _LIBRARIES.items():
        module = sys.modules.get(module_name)
        if module is not None and isinstance(x, getattr(module, class_name)):
            return _adapter(name)
    if hasattr(x, "__array_namespace__") and not isinstance(x, np.generic):
        return _standard_adapter(x.__array_namespace__(), x.__class__)
    return None


def type_name(x: object) -> str:
    backend = find_backend(x)
    return type(x).__name__ if backend is None else f"a {backend.name} array"


def backend_of(**arrays: Array) -> Backend:
    """The one backend of the named arrays."""
    (first_name, first), *others = arrays.items()
    backend = find_backend(first)
    if backend is None:
        raise TypeError(f"{first_name} must be an array, not {type(first).__name__}")
    for name, x in others:
        if not backend.owns(x):
            raise TypeError(
                f"{name} is {type_name(x)}, but {first_name} is {type_name(first)}: "
                "they must be arrays of one library"
            )
    return backend


def survey() -> list[tuple[str, str]]:
    """Each backend and kernel, with its state or the reason that it is missing."""
    from arrayattn_backends import cpu, cuda

    def state(name: str) -> str:
        if find_spec(name) is None:
            return f"not installed (the '{'cuda13' if name == 'cupy' else name}' extra)"
        try:
            return _adapter(name).describe()
        except (ImportError, OSError) as error:
            return f"installed, but does not load: {error}"

    libraries = [("numpy", NUMPY.describe()), *((name, state(name)) for name in _LIBRARIES)]
    return [*libraries, ("cpu kernel", cpu.describe()), ("cuda kernels", cuda.describe())]


class NoKernelError(ValueError):
    """`impl="fused"` was asked for, and no kernel can take the call."""


class Route(NamedTuple):
    """The path that a call takes and, if that is the portable one, why."""

    path: str
    reason: str | None = None


class Engines:
    """The two engines as a mechanism sees them: any sizes, and results in the data's dtype.

    `impl` is a public value, or "blank" for results of the right shape alone.
    """

    def __init__(self, backend: Backend, impl: str) -> None:
        self.backend, self.xp, self.impl = backend, backend.xp, impl

    def _kernel_or_reason(self, problem: Pairwise | Factorised) -> Kernel | str:
        if self.impl == "portable":
            return 'impl="portable" was asked for'
        backend = self.backend
        kernel = Builtin(backend) if backend.builtin_attention else backend.kernel(problem.q)
        if isinstance(kernel, str):
            return kernel
        if hasattr(kernel, "variant"):  # compiled on this machine, so not yet tested
            kernel = checked(kernel, backend)
        return kernel.refusal(problem) or kernel

    def choose(self, problem: Pairwise | Factorised) -> tuple[Kernel, str | None]:
        """What solves the problem, and the reason if that is not a kernel."""
        if self.impl == "blank" or 0 in problem.q.shape or 0 in problem.v.shape:
            return Blank(self.backend), "an axis is empty, so there is nothing to compute"
        found = self._kernel_or_reason(problem)
        if not isinstance(found, str):
            return found, None
        if self.impl == "fused":
            raise NoKernelError(f'impl="fused" cannot take this call: {found}')
        return Portable(self.backend), found

    def route(self, problem: Pairwise | Factorised) -> Route:
        kernel, reason = self.choose(
            self._aligned(problem) if isinstance(problem, Factorised) else problem
        )
        return Route(kernel.name, reason)

    def shortcut(self, problem: Pairwise, name: str) -> Callable[..., Any] | None:
        """An optional method of the kernel that takes this problem, as in `PursuitKernel`."""
        return getattr(self.choose(problem)[0], name, None)

    def pairwise(self, problem: Pairwise) -> Attended:
        out, peak, total = self.choose(problem)[0].pairwise_forward(problem)
        return Attended(cast(self.xp, out, problem.q.dtype), peak, total)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangent: Array
    ) -> PairwiseGradients:
        found = self.choose(problem)[0].pairwise_backward(problem, attended, cotangent)
        return found._replace(
            k=sum_heads(self.xp, found.k, problem.k.shape[1]),
            v=sum_heads(self.xp, found.v, problem.v.shape[1]),
        )

    def factorised(self, problem: Factorised) -> tuple[Array, Summary]:
        aligned = self._aligned(problem)
        out, summary = self.choose(aligned)[0].factorised_forward(aligned)
        return cast(self.xp, last_tokens(out, problem.q.shape[2]), problem.q.dtype), summary

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        aligned = self._aligned(problem)
        cotangent = self._pad(cotangent, aligned.q.shape[2])
        found = self.choose(aligned)[0].factorised_backward(aligned, summary, cotangent)
        return found._replace(
            q=last_tokens(found.q, problem.q.shape[2]),
            s=None if found.s is None else last_tokens(found.s, problem.q.shape[2]),
            k=sum_heads(self.xp, last_tokens(found.k, problem.k.shape[2]), problem.k.shape[1]),
            v=sum_heads(self.xp, last_tokens(found.v, problem.v.shape[2]), problem.v.shape[1]),
        )

    def _pad(self, x: Array, length: int, axis: int = 2) -> Array:
        """Put zeros in front."""
        if x.shape[axis] == length:
            return x
        shape = (*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :])
        zeros = self.xp.zeros(shape, dtype=x.dtype, device=self.backend.device(x))
        return self.xp.concat([zeros, x], axis=axis)

    def _aligned(self, problem: Factorised) -> Factorised:
        """The problem with as many key heads as value heads and, if causal, queries as keys."""
        xp, (q, k, v, graph_filter, causal, key_mask, past) = self.xp, problem
        if k.shape[1] != v.shape[1]:
            heads = math.lcm(k.shape[1], v.shape[1])
            k, v = repeat_heads(xp, k, heads), repeat_heads(xp, v, heads)
        if causal and q.shape[2] < k.shape[2]:
            q = self._pad(q, k.shape[2])
            if graph_filter is not None:
                graph_filter = graph_filter._replace(s=self._pad(graph_filter.s, k.shape[2]))
        elif causal and q.shape[2] > k.shape[2]:
            if key_mask is None:
                shape = (k.shape[0], k.shape[2])
                key_mask = xp.ones(shape, dtype=xp.bool, device=self.backend.device(k))
            k, v = self._pad(k, q.shape[2]), self._pad(v, q.shape[2])
            key_mask = self._pad(key_mask, q.shape[2], axis=1)
        return Factorised(q, k, v, graph_filter, causal, key_mask, past)
