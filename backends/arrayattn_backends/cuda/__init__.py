"""Kernels for NVIDIA GPUs, for CuPy arrays and torch tensors. Importing this needs neither."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from arrayattn_backends.cuda.kernel import OLDEST_CAPABILITY, CudaKernel
from arrayattn_backends.cuda.programs import PAIRWISE_WIDTHS as WIDTHS
from arrayattn_backends.cuda.runtimes import INSTALL_ADVICE, CupyRuntime, TorchRuntime
from arrayattn_backends.gpu.limits import DTYPES
from arrayattn_backends.problems import Array

__all__ = ["WIDTHS", "CudaKernel", "cupy_kernel", "describe", "installed", "torch_kernel"]


@functools.cache
def cupy_kernel() -> CudaKernel | str:
    """The kernel for CuPy arrays, or why there is none."""
    cupy = _usable_cupy()
    return cupy if isinstance(cupy, str) else CudaKernel(CupyRuntime(cupy))


@functools.cache
def torch_kernel() -> CudaKernel | str:
    """The kernel for torch's CUDA tensors, or why there is none."""
    import torch

    cupy = _usable_cupy()
    return cupy if isinstance(cupy, str) else CudaKernel(TorchRuntime(cupy, torch))


def installed() -> Iterator[tuple[CudaKernel, Array]]:
    """Each kernel that can run here, with an array for every device and dtype of its library."""
    kernel = cupy_kernel()
    if isinstance(kernel, str):
        return
    cupy = kernel.runtime.cupy
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(index):
            arrays = [cupy.empty((1,), dtype) for dtype in ("float32", "float16")]
        yield from ((kernel, array) for array in arrays)

    if importlib.util.find_spec("torch") and not isinstance(kernel := torch_kernel(), str):
        import torch

        for index in range(torch.cuda.device_count()):
            for dtype in DTYPES:
                yield kernel, torch.empty(1, dtype=getattr(torch, dtype), device=f"cuda:{index}")


def describe() -> str:
    kernel = cupy_kernel()
    if isinstance(kernel, str):
        return kernel
    count = kernel.runtime.cupy.cuda.runtime.getDeviceCount()
    return ", ".join(
        f"{device.name} (sm_{device.capability[0]}{device.capability[1]}"
        + (", too old)" if device.capability < OLDEST_CAPABILITY else ")")
        for device in map(kernel.runtime.device, range(count))
    )


def _usable_cupy() -> Any:
    """The module, or why it cannot launch kernels here."""
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:  # a CuPy that is broken must not stop torch's portable path
        return f"the CUDA kernels need CuPy ({error}). {INSTALL_ADVICE}"
    if cupy.cuda.runtime.is_hip:
        return "the CUDA kernels are for NVIDIA GPUs, and this CuPy is for AMD's"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return f"CuPy finds no NVIDIA GPU ({error})"
    return cupy if count else "CuPy finds no NVIDIA GPU"
