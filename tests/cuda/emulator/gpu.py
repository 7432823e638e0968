"""An emulated GPU behind the public calls. NumPy arrays stand for CuPy's, and torch's CPU tensors
for its CUDA ones. Only the lookup of an array's address and device, and allocation, are replaced.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import torch

from arrayattn_backends.cuda import CudaKernel
from arrayattn_backends.cuda.runtimes import CupyRuntime, TorchRuntime
from arrayattn_backends.numpy import NumpyBackend
from arrayattn_backends.torch import TorchBackend
from tests.backends import Backend
from tests.cuda.emulator import build
from tests.cuda.emulator.cupy_stand_in import EmulatedCupy
from tests.emulation.launch import scheduler
from tests.emulation.memory import Guarded
from tests.libraries import Library, Torch


def _read_only(data):
    buffer = Guarded(data.size)
    buffer.bytes[:] = data
    buffer.forbid_writing()
    return buffer.bytes


def _counted(library, name, work):
    count = ctypes.c_long.in_dll(library, name)
    count.value = 0
    work()
    return count.value


class GuardedNumpy(Library):
    kernel = "cuda"

    def array(self, x, dtype=None):
        x = np.array(x, dtype, order="C")
        if x.size:
            x = _read_only(x.reshape(-1).view(np.uint8)).view(x.dtype).reshape(x.shape)
        x.flags.writeable = False
        return x


class GuardedTorch(Torch):
    kernel = "cuda"

    def array(self, x, dtype=None):
        x = super().array(x, dtype).contiguous()
        if not x.numel():
            return x
        data = _read_only(x.reshape(-1).view(torch.uint8).numpy())
        return torch.frombuffer(data, dtype=x.dtype).reshape(x.shape)


class EmulatedGpu:
    def __init__(self, monkeypatch):
        self.cupy = EmulatedCupy()
        self.device = 0  # where every array is taken to be
        self.torch_streams = {}  # torch's current stream on each device
        self.numpy = Backend(GuardedNumpy(), "fused")
        self.torch = Backend(GuardedTorch(), "fused")

        on_numpy, on_torch = CupyRuntime(self.cupy), TorchRuntime(self.cupy, self._torch_module())
        on_numpy.layout = lambda array: (array.ctypes.data, array.strides)
        on_numpy.device_index = on_torch.device_index = lambda array: self.device
        self.kernels = {"numpy": CudaKernel(on_numpy), "torch": CudaKernel(on_torch)}
        monkeypatch.setattr(NumpyBackend, "kernels", lambda _, like: [self.kernels["numpy"]])
        monkeypatch.setattr(TorchBackend, "kernels", lambda _, like: [self.kernels["torch"]])

    def waits(self, work):
        """How often threads wait for copies during work(): once for each tile that they stream."""
        return _counted(scheduler(), "emulated_waits", work)

    def products(self, work):
        """How often threads take part in a matrix product during work()."""
        return _counted(build.instructions(), "emulated_products", work)

    def _torch_module(self):
        def empty(shape, dtype, device):
            data = self.cupy.empty((*shape, dtype.itemsize), np.uint8)
            return torch.frombuffer(data, dtype=dtype).reshape(shape)

        def current_stream(index):
            return SimpleNamespace(cuda_stream=self.torch_streams.get(index, 0))

        cuda = SimpleNamespace(current_stream=current_stream, device=self.cupy.current.on_device)
        return SimpleNamespace(empty=empty, cuda=cuda, float32=torch.float32, int32=torch.int32)
