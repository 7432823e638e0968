"""The NumPy adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from arrayattn_backends.cpu import CpuKernel
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend, PairwiseKernel
from arrayattn_backends.standard import StandardBackend

_KINDS = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}
_CPU_KERNEL = CpuKernel()


class NumpyBackend(StandardBackend):
    def kind(self, x: Array) -> str:
        dtype = x.dtype
        # A long double's last bits, or a masked array's mask, would be dropped without a word.
        if dtype.itemsize > 8 or not dtype.isnative:
            return "other"
        if type(x) is not np.ndarray and (hasattr(x, "filled") or isinstance(x, np.matrix)):
            return "other"
        return _KINDS.get(dtype.kind, "other")

    def widest_float(self, x: Array) -> Any:
        return np.float64

    def to_numpy(self, x: Array) -> Array:
        return np.asarray(x)

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        # Weights underflow by design, and NaN shows in the result, as it does in every backend.
        return np.errstate(all="ignore")

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        return (_CPU_KERNEL,)

    def describe(self) -> str:
        return f"{np.__version__}, cpu"


# NumPy 2.2 follows the standard in all that we use, and the compatibility layer is slow to import.
BACKEND: Backend = NumpyBackend("numpy", np, np.ndarray)
