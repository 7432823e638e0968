"""Compiled kernels for arrays in main memory. See docs/cpu-kernels.md."""

from arrayattn_backends.cpu.extension import available, describe
from arrayattn_backends.cpu.kernel import CpuKernel

__all__ = ["CpuKernel", "available", "describe"]
