"""Compiled kernels for arrays in main memory. See docs/architecture.md."""

from arrayattn_backends.cpu.extension import absence, describe
from arrayattn_backends.cpu.kernel import CpuKernel

__all__ = ["CpuKernel", "absence", "describe"]
