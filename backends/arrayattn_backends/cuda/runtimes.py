"""What differs between CuPy arrays and torch tensors. CuPy compiles and launches for both."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from arrayattn_backends.cuda import programs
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


class Runtime(ABC):
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._devices: dict[int, Device] = {}
        self.compiled: dict[tuple[Hashable, int], dict[str, Any]] = {}  # by code and device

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

    def kernels(self, program: programs.Program, index: int) -> dict[str, Any]:
        """The program's RawKernels on the current device, which is `index`."""
        if (program, index) not in self.compiled:
            source, sizes = programs.source(program), programs.shared_bytes(program)
            self.compiled[program, index] = self.compile(program, source, sizes)
        return self.compiled[program, index]

    def compile(self, label: object, source: str, shared: Mapping[str, int]) -> dict[str, Any]:
        """The RawKernel of each name that has a size of `shared` memory, on the current device."""
        kernels = {}
        try:
            module = self.cupy.RawModule(code=source, options=programs.OPTIONS)
            for name, size in shared.items():
                kernels[name] = module.get_function(name)
                # Above 48 KiB a kernel must ask, on each device.
                kernels[name].max_dynamic_shared_size_bytes = size
        except Exception as error:  # CuPy's errors have no common base
            raise KernelError(
                f"CuPy could not compile {label}: {error}\n{INSTALL_ADVICE}"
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
