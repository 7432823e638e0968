"""Metal kernels for Apple GPUs, which MLX and torch compile on first use."""

from arrayattn_backends.gpu.limits import DTYPES
from arrayattn_backends.metal.kernel import MetalKernel
from arrayattn_backends.metal.programs import PAIRWISE_WIDTHS as WIDTHS

__all__ = ["DTYPES", "WIDTHS", "MetalKernel"]
