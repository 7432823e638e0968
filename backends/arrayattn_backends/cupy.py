"""The CuPy adapter."""

from contextlib import AbstractContextManager
from typing import Any

import array_api_compat.cupy
import cupy

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend, Kernel
from arrayattn_backends.standard import StandardBackend

_KINDS = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}


class CupyBackend(StandardBackend):
    def kind(self, x: Array) -> str:
        return "float" if x.dtype.name == "bfloat16" else _KINDS.get(x.dtype.kind, "other")

    def on_accelerator(self, x: Array) -> bool:
        return True

    def widest_float(self, x: Array) -> Any:
        return cupy.float64

    def to_numpy(self, x: Array) -> Array:
        return x.get()

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        # CuPy computes on the current device, wherever the operands are.
        return cupy.cuda.Device(like.device.id)  # type: ignore[no-any-return]

    def kernel(self, like: Array) -> Kernel | str:
        from arrayattn_backends.cuda import cupy_kernel

        return cupy_kernel()

    def describe(self) -> str:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            return f"{cupy.__version__}, but no GPU: {error}"
        names = [cupy.cuda.runtime.getDeviceProperties(i)["name"].decode() for i in range(count)]
        return ", ".join([cupy.__version__, *names])


BACKEND: Backend = CupyBackend("cupy", array_api_compat.cupy, cupy.ndarray)
