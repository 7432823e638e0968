"""From arrays to their backend. No other module imports an adapter or a kernel."""

import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from arrayattn_backends import numpy as numpy_adapter
from arrayattn_backends.problems import (
    Array,
)
from arrayattn_backends.protocols import Backend
from arrayattn_backends.standard import StandardBackend

NUMPY = numpy_adapter.BACKEND

# Each library with an adapter of the same name: its module, and its array class there.
_LIBRARIES = {
    "torch": ("torch", "Tensor"),
    "mlx": ("mlx.core", "array"),
    "cupy": ("cupy", "ndarray"),
    "jax": ("jax", "Array"),
}


def _adapter(name: str) -> Backend:
    if name == "torch":  # a statement, because torch.compile cannot follow importlib
        import arrayattn_backends.torch as torch_adapter

        return torch_adapter.BACKEND
    return _imported_adapter(name)


@cache
def _imported_adapter(name: str) -> Backend:
    adapter: Backend = import_module(f"arrayattn_backends.{name}").BACKEND
    return adapter


@cache
def _standard_adapter(xp: Any, array_type: Any) -> Backend:
    return StandardBackend(xp.__name__, xp, array_type)


def find_backend(x: Any) -> Backend | None:
    """The backend of an array. It looks only at libraries that are already imported."""
    if isinstance(x, np.ndarray):
        return NUMPY
    for name, (module_name, class_name) in _LIBRARIES.items():
        module = sys.modules.get(module_name)
        if module is not None and isinstance(x, getattr(module, class_name)):
            return _adapter(name)
    if hasattr(x, "__array_namespace__") and not isinstance(x, np.generic):
        return _standard_adapter(x.__array_namespace__(), x.__class__)
    return None


def type_name(x: object) -> str:
    backend = find_backend(x)
    return type(x).__name__ if backend is None else f"a {backend.name} array"


def backend_of(**arrays: Array) -> Backend:
    """The one backend of the named arrays."""
    (first_name, first), *others = arrays.items()
    backend = find_backend(first)
    if backend is None:
        raise TypeError(f"{first_name} must be an array, not {type(first).__name__}")
    for name, x in others:
        if not backend.owns(x):
            raise TypeError(
                f"{name} is {type_name(x)}, but {first_name} is {type_name(first)}: "
                "they must be arrays of one library"
            )
    return backend


def survey() -> list[tuple[str, str]]:
    """Each backend and kernel, with its state or the reason that it is missing."""
    from arrayattn_backends import cpu, cuda

    def state(name: str) -> str:
        if find_spec(name) is None:
            return f"not installed (the '{'cuda13' if name == 'cupy' else name}' extra)"
        try:
            return _adapter(name).describe()
        except (ImportError, OSError) as error:
            return f"installed, but does not load: {error}"

    libraries = [("numpy", NUMPY.describe()), *((name, state(name)) for name in _LIBRARIES)]
    users = " and ".join(dict.fromkeys(backend_of(like=x).name for _, x in _on_metal()))
    metal = f"for {users}, compiled on first use" if users else "no library here has an Apple GPU"
    kernels = [("cpu kernel", cpu.describe()), ("cuda kernels", cuda.describe())]
    return [*libraries, *kernels, ("metal kernels", metal)]


def _on_metal() -> list[tuple[Any, Array]]:
    """Each library's Metal kernel, with an array of each dtype that it serves."""
    found = []
    for name in ("mlx", "torch") if sys.platform == "darwin" else ():
        with suppress(ImportError, OSError):
            found += import_module(f"arrayattn_backends.{name}").metal_subjects()
    return found


def first_use_subjects() -> list[tuple[Any, Any, tuple[int, ...]]]:
    """Each GPU kernel here, with an array of a device and dtype that it serves, and its widths."""
    from arrayattn_backends import cuda, metal

    on_cuda = [(kernel, like, cuda.WIDTHS) for kernel, like in cuda.installed()]
    return on_cuda + [(kernel, like, metal.WIDTHS) for kernel, like in _on_metal()]
