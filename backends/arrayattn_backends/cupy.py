"""The CuPy adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import array_api_compat.cupy
import cupy

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend, PairwiseKernel
from arrayattn_backends.standard import StandardBackend

_KINDS = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}


class CupyBackend(StandardBackend):
    def kind(self, x: Array) -> str:
        return "float" if x.dtype.name == "bfloat16" else _KINDS.get(x.dtype.kind, "other")

    def device(self, x: Array) -> Any:
        # CuPy computes and makes arrays on the current device, whatever `device=` says.
        if x.device.id != (current := cupy.cuda.runtime.getDevice()):
            raise ValueError(
                f"an array is on GPU {x.device.id}, but CuPy's current device is {current}: keep a "
                "call's arrays on one GPU, and make the call under `with array.device:`"
            )
        return x.device

    def on_accelerator(self, x: Array) -> bool:
        return True

    def widest_float(self, x: Array) -> Any:
        return cupy.float64

    def to_numpy(self, x: Array) -> Array:
        return x.get()

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        device: AbstractContextManager[Any] = cupy.cuda.Device(like.device.id)
        return device

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        from arrayattn_backends.cuda import cupy_kernel

        kernel = cupy_kernel()
        return kernel if isinstance(kernel, str) else (kernel,)

    def describe(self) -> str:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            return f"{cupy.__version__}, but no GPU: {error}"
        names = [cupy.cuda.runtime.getDeviceProperties(i)["name"].decode() for i in range(count)]
        return ", ".join([cupy.__version__, *names])


def _finfo(dtype: Any) -> Any:
    """NumPy's knows bfloat16 only from ml_dtypes 0.7 on."""
    if cupy.dtype(dtype).name != "bfloat16":
        return cupy.finfo(dtype)
    import ml_dtypes  # where the type comes from

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


# The compatibility layer's sign assigns through a mask, which waits for the GPU.
_NAMESPACE = SimpleNamespace(**{**vars(array_api_compat.cupy), "sign": cupy.sign, "finfo": _finfo})
BACKEND: Backend = CupyBackend("cupy", _NAMESPACE, cupy.ndarray)
