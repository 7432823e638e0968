"""How each library makes arrays, finishes its work, differentiates and counts its memory."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from ._measure import Work, added_host_memory

Array = Any
Function = Callable[..., Array]


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise NotImplementedError(f"{name} is not installed") from error


def use_one_thread() -> None:
    """In torch, and in our kernels on NumPy's arrays, for the rest of this process."""
    os.environ["OMP_NUM_THREADS"] = "1"
    require("torch").set_num_threads(1)


class Library:
    """NumPy. A library that cannot run raises NotImplementedError, which asv shows as n/a."""

    has_autodiff = False
    longest = sys.maxsize

    def array(self, x: Array) -> Array:
        return x

    def numpy(self, x: Array) -> Array:
        return np.asarray(x)

    def namespace(self, x: Array) -> Any:
        return array_namespace(x)

    def finish(self, results: Sequence[Array]) -> Sequence[Array]:
        """Wait until `results` have been computed."""
        return results

    def differentiate(self, function: Function, args: Sequence[Array], cotangent: Array) -> Any:
        """The output, followed by the gradient of each argument."""
        raise NotImplementedError("no autodiff")

    def added_memory(self, work: Work) -> int:
        return added_host_memory(work)


class Torch(Library):
    has_autodiff = True
    device = "cpu"

    def __init__(self) -> None:
        self.torch = require("torch")

    def array(self, x: Array) -> Array:
        return self.torch.from_numpy(x).to(self.device)

    def numpy(self, x: Array) -> Array:
        return x.detach().cpu().numpy()

    def differentiate(self, function: Function, args: Sequence[Array], cotangent: Array) -> Any:
        leaves = [x.detach().requires_grad_() for x in args]
        out = function(*leaves)
        return [out, *self.torch.autograd.grad(out, leaves, cotangent)]


class TorchCUDA(Torch):
    device = "cuda"

    def __init__(self) -> None:
        super().__init__()
        if not self.torch.cuda.is_available():
            raise NotImplementedError("torch has no CUDA device")

    def finish(self, results: Sequence[Array]) -> Sequence[Array]:
        self.torch.cuda.synchronize()
        return results

    def added_memory(self, work: Work) -> int:
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        work()
        return int(self.torch.cuda.max_memory_allocated() - before)


class CuPy(Library):
    def __init__(self) -> None:
        self.cupy = require("cupy")
        try:
            devices = self.cupy.cuda.runtime.getDeviceCount()
        except RuntimeError:
            devices = 0
        if not devices:
            raise NotImplementedError("CuPy has no CUDA device")

    def array(self, x: Array) -> Array:
        return self.cupy.asarray(x)

    def numpy(self, x: Array) -> Array:
        return x.get()

    def finish(self, results: Sequence[Array]) -> Sequence[Array]:
        self.cupy.cuda.runtime.deviceSynchronize()
        return results

    def added_memory(self, work: Work) -> int:
        pool = self.cupy.cuda.MemoryPool()  # keeps every block that it ever needed
        with self.cupy.cuda.using_allocator(pool.malloc):
            work()
        return int(pool.total_bytes())


class MLX(Library):
    has_autodiff = True

    def __init__(self) -> None:
        self.mx = require("mlx.core")
        if self.mx.default_device() == self.mx.cpu:
            self.longest = 256  # its CPU build is too slow for more, and says nothing of a Mac

    def array(self, x: Array) -> Array:
        return self.mx.array(x)

    def finish(self, results: Sequence[Array]) -> Sequence[Array]:
        self.mx.eval(results)
        return results

    def differentiate(self, function: Function, args: Sequence[Array], cotangent: Array) -> Any:
        outputs, gradients = self.mx.vjp(function, list(args), [cotangent])
        return [*outputs, *gradients]

    def added_memory(self, work: Work) -> int:
        self.mx.reset_peak_memory()
        before = self.mx.get_active_memory()
        work()
        return int(self.mx.get_peak_memory() - before)


LIBRARIES: dict[str, type[Library]] = {
    "numpy": Library,
    "torch": Torch,
    "mlx": MLX,
    "cupy": CuPy,
    "torch_cuda": TorchCUDA,
}
