"""What differs between CuPy arrays and torch tensors. CuPy compiles and launches for both."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from arrayattn_backends.cuda.programs import OPTIONS
from arrayattn_backends.problems import Array

INSTALL_ADVICE = (
    "CuPy 14, NVRTC and the CUDA headers come with arrayattn's 'cuda12' and 'cuda13' extras: "
    'run pip install ".[cuda13]" (".[cuda12]" for CUDA 12) in a clone of arrayattn'
)
_LEGACY_DEFAULT_STREAM = 1


class KernelError(RuntimeError):
    """A kernel did not compile, load or start."""


class Device(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that a block may ask for


class Module(Protocol):
    """Kernels that are compiled together. It is hashable, and prints as a label."""

    def code(self) -> tuple[str, Mapping[str, int]]:
        """The source, and each kernel's bytes of shared memory."""


class Runtime(ABC):
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._devices: dict[int, Device] = {}
        self._compiled: dict[tuple[Module, int], dict[str, tuple[Any, int]]] = {}

    @abstractmethod
    def device_index(self, array: Array) -> int: ...

    @abstractmethod
    def dtype_name(self, array: Array) -> str: ...

    @abstractmethod
    def layout(self, array: Array) -> tuple[int, tuple[int, ...]]:
        """The address of the first element, and the strides in bytes."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], like: Array, dtype: str | None = None) -> Array:
        """An array from the library's own allocator. The device of `like` must be current."""

    @abstractmethod
    def selected(self, index: int) -> AbstractContextManager[Any]:
        """Makes a device current, for the library and so for CuPy's launches."""

    def resolved(self, array: Array) -> Array:
        """An array whose memory holds this one's values."""
        return array

    def stream(self, index: int) -> AbstractContextManager[Any]:
        """Makes the library's current stream on a device CuPy's."""
        return nullcontext()

    def device(self, index: int) -> Device:
        if index not in self._devices:
            found = self.cupy.cuda.runtime.getDeviceProperties(index)
            self._devices[index] = Device(
                found["name"].decode(),
                (found["major"], found["minor"]),
                found["multiProcessorCount"],
                found["sharedMemPerBlockOptin"],
            )
        return self._devices[index]

    def launch(
        self, module: Module, index: int, name: str, blocks: int, threads: int, argument: bytes
    ) -> None:
        """On the current device, which is `index`. The first launch there compiles the module."""
        if (kernels := self._compiled.get((module, index))) is None:
            kernels = self._compiled[module, index] = self._compile(module)
        kernel, shared_bytes = kernels[name]
        # CuPy passes a NumPy array of one element by value. Only a grid's first axis is large.
        by_value = np.frombuffer(argument, f"V{len(argument)}")
        try:
            kernel((blocks,), (threads,), (by_value,), shared_mem=shared_bytes)
        except RuntimeError as error:
            raise KernelError(f"{name} of {module} did not start: {error}") from error

    def _compile(self, module: Module) -> dict[str, tuple[Any, int]]:
        """Each RawKernel by its name, with its bytes of shared memory."""
        kernels, (source, sizes) = {}, module.code()
        try:
            compiled = self.cupy.RawModule(code=source, options=OPTIONS)
            for name, size in sizes.items():
                kernel = compiled.get_function(name)
                # Above 48 KiB a kernel must ask, on each device.
                kernel.max_dynamic_shared_size_bytes = size
                kernels[name] = kernel, size
        except Exception as error:  # CuPy's errors have no common base
            raise KernelError(
                f"CuPy could not compile {module}: {error}\n{INSTALL_ADVICE}"
            ) from error
        return kernels


class CupyRuntime(Runtime):
    def device_index(self, array: Array) -> int:
        return int(array.device.id)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype.name)

    def layout(self, array: Array) -> tuple[int, tuple[int, ...]]:
        return array.data.ptr, array.strides

    def empty(self, shape: tuple[int, ...], like: Array, dtype: str | None = None) -> Array:
        return self.cupy.empty(shape, dtype or like.dtype)

    def selected(self, index: int) -> AbstractContextManager[Any]:
        device: AbstractContextManager[Any] = self.cupy.cuda.Device(index)
        return device


class _StreamHandle(NamedTuple):
    """The CUDA stream protocol, which torch's streams speak only in its newest versions."""

    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class TorchRuntime(Runtime):
    def __init__(self, cupy: Any, torch: Any) -> None:
        super().__init__(cupy)
        self.torch = torch

    def device_index(self, array: Array) -> int:
        return int(array.device.index)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).removeprefix("torch.")

    def layout(self, array: Array) -> tuple[int, tuple[int, ...]]:
        size = array.element_size()
        return array.data_ptr(), tuple([size * stride for stride in array.stride()])

    def empty(self, shape: tuple[int, ...], like: Array, dtype: str | None = None) -> Array:
        kind = getattr(self.torch, dtype) if dtype else like.dtype
        return self.torch.empty(shape, dtype=kind, device=like.device)

    @contextmanager
    def selected(self, index: int) -> Iterator[None]:
        # On leaving, CuPy's guard would make a context on the previous device. Torch's does not.
        with self.torch.cuda.device(index):
            # A thread that has made no CUDA call has no current context, which a launch needs.
            self.cupy.cuda.runtime.setDevice(index)
            yield

    def resolved(self, array: Array) -> Array:
        return array.resolve_neg()

    def stream(self, index: int) -> AbstractContextManager[Any]:
        # Torch's stream 0 is the legacy default, but CuPy can be set to read 0 as per-thread.
        pointer = self.torch.cuda.current_stream(index).cuda_stream or _LEGACY_DEFAULT_STREAM
        cuda = self.cupy.cuda
        stream: AbstractContextManager[Any] = (
            cuda.Stream.from_external(_StreamHandle(pointer))
            if hasattr(cuda.Stream, "from_external")
            else cuda.ExternalStream(pointer)  # CuPy 13
        )
        return stream
