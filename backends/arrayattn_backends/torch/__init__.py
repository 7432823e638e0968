"""The PyTorch adapter."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch.masked import MaskedTensor
from torch.overrides import has_torch_function_unary
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from arrayattn_backends.cpu import CpuKernel
from arrayattn_backends.metal import DTYPES
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Backend, Job, PairwiseKernel
from arrayattn_backends.standard import StandardBackend
from arrayattn_backends.torch import operators as operators  # a saved graph needs them registered
from arrayattn_backends.torch.autograd import has_tangent, is_transformed, run_recorded
from arrayattn_backends.torch.flash import FlashAttention
from arrayattn_backends.torch.metal import metal_kernel

_KINDS = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], "float"),
    **dict.fromkeys([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], "integer"),
    torch.bool: "bool",
}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_AS_IT_IS = nullcontext()


def _is_under_make_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None


def _why_unreadable(x: torch.Tensor) -> str | None:
    if has_torch_function_unary(x) and _is_under_make_fx():
        return "make_fx is recording, and it would take a kernel's result for a constant"
    if type(x).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return f"a kernel reads plain memory, which a {type(x).__name__} may not have"
    return None


class _Exported:
    """A plain CPU tensor's memory. The tensor's own `__dlpack__` takes several times as long."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(
        self, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        return to_dlpack(self.tensor)


def _view(x: torch.Tensor) -> Array:
    if x.dtype is torch.bfloat16:  # which NumPy lacks
        x = x.detach().float()
    # Not `x.numpy()`, which fixes the storage's size for good: FSDP frees a weight by resizing it.
    exported: Any = _Exported(x.resolve_neg() if x.is_neg() else x)
    return np.from_dlpack(exported)


def _to_bits(x: torch.Tensor) -> Array:
    return _view(x.detach().resolve_neg().view(torch.uint16) if x.dtype is torch.bfloat16 else x)


def _to_numpy(x: torch.Tensor) -> Array:
    x = x.float() if x.dtype == torch.bfloat16 else x
    return np.from_dlpack(x.detach().cpu().resolve_neg())


_CPU_KERNEL = CpuKernel(
    to_numpy=_view,
    to_bits=_to_bits,
    from_numpy=torch.from_numpy,
    threads=torch.get_num_threads,
)
_FLASH = FlashAttention()


class TorchBackend(StandardBackend):
    is_quicker_in_numpy = True

    def kind(self, x: Array) -> str:
        if x.is_nested:
            return "nested"
        if x.layout != torch.strided:
            return str(x.layout).removeprefix("torch.")
        return "masked" if type(x) is MaskedTensor else _KINDS.get(x.dtype, "other")

    def on_accelerator(self, x: Array) -> bool:
        return not x.is_cpu

    def widest_float(self, x: Array) -> Any:
        return torch.float32 if x.device.type == "mps" else torch.float64

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        # torch takes neither negative strides nor read-only memory.
        return torch.as_tensor(host.copy(), dtype=dtype, device=like.device)

    def to_numpy(self, x: Array) -> Array:
        return _to_numpy(x)

    def host_copy(self, x: Array) -> Array | None:
        # Inside a torch.func transform, detaching wraps even a plain tensor.
        is_hidden = x.is_meta or _why_unreadable(x) or is_transformed([x, x.detach()])
        return None if is_hidden else _to_numpy(x)

    def adopted(self, x: Array, like: Array) -> Array:
        if torch.compiler.is_dynamo_compiling() and isinstance(x, np.ndarray):
            return torch.as_tensor(x, device=like.device)
        return x

    def random_seed(self, like: Array) -> Array | None:
        return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=like.device)

    def eigh(self, x: Array) -> tuple[Array, Array]:
        values, vectors = super().eigh(x.cpu() if x.is_mps else x)  # MPS has none
        return values.to(x.device), vectors.to(x.device)

    def short_convolution(self, line: Array, weight: Array) -> Array | None:
        if not line.is_cpu or line.dtype != torch.float32:  # a GPU may round its products to TF32
            return None
        # As an image of one row, since `conv1d` has no kernel for channels that lie last.
        image, kernel = line[:, None].permute(0, 3, 1, 2), weight.float()[:, None, None, :]
        with self.scope(line):
            out = torch.nn.functional.conv2d(image, kernel, groups=weight.shape[0])
        return out.permute(0, 2, 3, 1).squeeze(1)

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        device = "cpu" if like.is_cpu else like.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return torch.autocast(device, enabled=False)
        return _AS_IT_IS

    def uncompiled(self, function: Callable[..., Array], arrays: Arrays) -> Callable[..., Array]:
        return torch.compiler.disable(function) if torch.compiler.is_compiling() else function

    def write(self, buffer: Array, start: int, tokens: Array) -> Array:
        if buffer.is_inference() and not torch.is_inference_mode_enabled():
            buffer = buffer.clone()  # what inference mode made is read-only outside it
        return super().write(buffer, start, tokens)

    def tracks_gradients(self, arrays: Collection[Array]) -> bool:
        if torch.is_grad_enabled():
            for x in arrays:
                if x is not None and x.requires_grad:
                    return True
        return is_transformed(arrays)

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        if reason := _why_unreadable(like):
            return reason
        if like.is_cpu:
            return (_CPU_KERNEL,)
        if like.is_cuda:
            from arrayattn_backends.cuda import torch_kernel

            kernel = torch_kernel()
            return kernel if isinstance(kernel, str) else (_FLASH, kernel)
        if like.is_mps:
            return (metal_kernel(self),)
        return f"there is no kernel for torch's {like.device.type} device"

    def run(self, job: Job, arrays: Arrays) -> Sequence[Array]:
        if torch.compiler.is_compiling():
            from arrayattn_backends.torch.compiled import run_in_graph  # slow to import

            tensors = list(arrays.values())
            return list(
                run_in_graph(*job.encode(), " ".join(arrays), tensors, has_tangent(tensors))
            )
        # This tracer would record a kernel's result as a constant.
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError("torch.jit.trace cannot record this: use torch.compile or export")
        if self.tracks_gradients(arrays.values()):
            return run_recorded(job, arrays)
        return job.output(arrays)

    def describe(self) -> str:
        devices = [f"cpu ({torch.get_num_threads()} threads)"]
        devices += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
        devices += ["mps"] if torch.backends.mps.is_available() else []
        return ", ".join([torch.__version__, *devices])


BACKEND: Backend = TorchBackend("torch", array_api_compat.torch, torch.Tensor)


def metal_subjects() -> list[tuple[PairwiseKernel, Array]]:
    """The Metal kernel with a tensor of each of its dtypes, if it runs here."""
    dtypes = [getattr(torch, x) for x in DTYPES if torch.backends.mps.is_available()]
    return [(metal_kernel(BACKEND), torch.zeros(1, dtype=x, device="mps")) for x in dtypes]
