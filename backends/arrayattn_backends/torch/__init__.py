"""The PyTorch adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat.torch
import torch

from arrayattn_backends.cpu import CpuKernel
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend, Kernel, Task
from arrayattn_backends.standard import StandardBackend
from arrayattn_backends.torch.autograd import is_transformed, run_recorded
from arrayattn_backends.torch.compiled import run_in_graph

_KINDS = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], "float"),
    **dict.fromkeys([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], "integer"),
    torch.bool: "bool",
}


def _to_numpy(x: torch.Tensor) -> Array:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


_CPU_KERNEL = CpuKernel(
    to_numpy=_to_numpy, from_numpy=torch.from_numpy, threads=torch.get_num_threads
)


class TorchBackend(StandardBackend):
    def kind(self, x: Array) -> str:
        return _KINDS.get(x.dtype, "other") if x.layout == torch.strided else "other"

    def on_accelerator(self, x: Array) -> bool:
        return not x.is_cpu

    def widest_float(self, x: Array) -> Any:
        return torch.float32 if x.device.type == "mps" else torch.float64

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        # torch takes neither negative strides nor read-only memory.
        return torch.as_tensor(host.copy(), dtype=dtype, device=like.device)

    def to_numpy(self, x: Array) -> Array:
        return _to_numpy(x)

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        device = like.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return torch.autocast(device, enabled=False)
        return nullcontext()

    def tracks_gradients(self, arrays: Sequence[Array]) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays)

    def kernel(self, like: Array) -> Kernel | str:
        if like.is_cpu:
            return _CPU_KERNEL
        if like.is_cuda:
            from arrayattn_backends.cuda import torch_kernel

            return torch_kernel()
        return f"there is no kernel for torch's {like.device.type} device"

    def run(self, task: Task, arrays: Sequence[Array]) -> Array:
        if torch.compiler.is_compiling():
            return run_in_graph(task, arrays)
        if self.tracks_gradients(arrays) or is_transformed(arrays):
            return run_recorded(task, arrays)
        return task.output(arrays)

    def describe(self) -> str:
        devices = [f"cpu ({torch.get_num_threads()} threads)"]
        devices += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
        devices += ["mps"] if torch.backends.mps.is_available() else []
        return ", ".join([torch.__version__, *devices])


BACKEND: Backend = TorchBackend("torch", array_api_compat.torch, torch.Tensor)
