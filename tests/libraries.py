"""The array libraries and devices that the tests run on, behind one small interface."""

import contextlib
import functools
import importlib
import importlib.util
import sys

import numpy as np

from tests.calls import MECHANISMS


def _has_apple_gpu():
    """A virtual machine's GPU has no SIMD-group matrices, which the Metal kernels need."""
    if sys.platform != "darwin" or not importlib.util.find_spec("mlx"):
        return False
    mx = importlib.import_module("mlx.core")
    return mx.metal.is_available() and "Paravirtual" not in mx.device_info()["device_name"]


HAS_APPLE_GPU = _has_apple_gpu()


def _fits_a_gpu(call):
    widest = 128 if call.mechanism in ("agf", "linear") else 256
    return all(call.args[name].shape[-1] <= widest for name in call.data_names)


def metal_fuses(call, dtype):
    is_whole = call.mechanism in ("agf", "linear") and not (
        call.options.get("causal") or "segments" in call.options
    )
    return (
        call.mechanism in MECHANISMS and _fits_a_gpu(call) and not is_whole and dtype != "float64"
    )


class Library:
    """NumPy, with read-only inputs. The subclasses say how the others differ."""

    name = "numpy"
    package = "numpy"
    dtypes = ("float64", "float32", "float16")
    kernel = "cpu"  # the path that impl="fused" must take, where `fuses` says so
    fused_mechanisms = MECHANISMS
    impls = ("portable", "fused")  # the second only where there is a kernel
    has_autodiff = False
    is_gpu = False
    is_slow = False  # such a library gets fewer and smaller cases

    @functools.cached_property
    def xp(self):
        return importlib.import_module(self.package)

    @functools.cached_property
    def absence(self):
        """Why the library cannot run here, or None."""
        try:
            return None if self.xp and self.has_device() else f"no device for {self.name}"
        except ImportError:
            return f"{self.package} is not installed"

    def has_device(self):
        return True

    def fuses(self, call, dtype):
        """Whether a kernel must take this call. Where it must, a refusal fails the test."""
        return call.mechanism in self.fused_mechanisms

    def using(self, dtype):
        """The context in which `dtype` works."""
        return contextlib.nullcontext()

    def array(self, x, dtype=None):
        """A copy of NumPy's `x` on this library's device."""
        x = np.array(x, dtype)
        x.flags.writeable = False
        return x

    def numpy(self, x):
        """A copy in NumPy, after checking that `x` is of this library and on its device."""
        assert type(x) is np.ndarray or isinstance(x, np.generic)
        return np.array(x)

    def autodiff(self, function, inputs, cotangent_for):
        """The output of function(inputs), and gradients named like `inputs`."""
        raise NotImplementedError


class Strict(Library):
    name = "strict"
    package = "array_api_strict"
    device = "device1"
    dtypes = ("float64", "float32")
    kernel = None
    fused_mechanisms = ()
    is_slow = True

    def array(self, x, dtype=None):
        return self.xp.asarray(np.array(x, dtype), device=self.xp.Device(self.device))

    def numpy(self, x):
        assert x.device == self.xp.Device(self.device)
        return np.array(x.to_device(self.xp.Device("CPU_DEVICE")))


class Torch(Library):
    name = "torch"
    package = "torch"
    device = "cpu"
    dtypes = ("float64", "float32", "float16", "bfloat16")
    has_autodiff = True

    def array(self, x, dtype=None):
        return self.xp.from_numpy(np.array(x)).to(dtype and getattr(self.xp, dtype)).to(self.device)

    def numpy(self, x):
        assert isinstance(x, self.xp.Tensor)
        assert x.device.type == self.device
        x = x.detach().cpu()
        return (x.float() if x.dtype == self.xp.bfloat16 else x).numpy().copy()

    def autodiff(self, function, inputs, cotangent_for):
        inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out = function(inputs)
        gradients = self.xp.autograd.grad(out, [*inputs.values()], cotangent_for(out))
        return out, dict(zip(inputs, gradients, strict=True))


class TorchMPS(Torch):
    name = "torch_mps"
    device = "mps"
    dtypes = ("float32", "float16", "bfloat16")
    kernel = "metal" if HAS_APPLE_GPU else None
    fused_mechanisms = MECHANISMS if HAS_APPLE_GPU else ()
    is_gpu = True

    def fuses(self, call, dtype):
        return HAS_APPLE_GPU and metal_fuses(call, dtype)

    def has_device(self):
        return self.xp.backends.mps.is_available()


class CuPy(Library):
    name = "cupy"
    package = "cupy"
    kernel = "cuda"
    is_gpu = True

    def has_device(self):
        try:
            return self.xp.cuda.runtime.getDeviceCount() > 0
        except RuntimeError:
            return False

    def fuses(self, call, dtype):
        return _fits_a_gpu(call) and dtype != "float64"

    def array(self, x, dtype=None):
        return self.xp.asarray(np.array(x, dtype))

    def numpy(self, x):
        assert isinstance(x, self.xp.ndarray)
        return x.get()


class TorchCUDA(Torch):
    name = "torch_cuda"
    device = "cuda"
    kernel = "cuda"
    is_gpu = True

    def has_device(self):
        return self.xp.cuda.is_available()

    def fuses(self, call, dtype):
        cupy = LIBRARIES["cupy"]
        return cupy.absence is None and cupy.fuses(call, dtype)


class MLX(Library):
    """On its default device, which is the GPU on a Mac."""

    name = "mlx"
    package = "mlx.core"
    dtypes = ("float64", "float32", "float16", "bfloat16")
    kernel = "metal" if HAS_APPLE_GPU else "cpu"
    has_autodiff = True
    is_slow = sys.platform != "darwin"

    def fuses(self, call, dtype):
        return metal_fuses(call, dtype) if HAS_APPLE_GPU else super().fuses(call, dtype)

    def using(self, dtype):
        return self.xp.stream(self.xp.cpu) if dtype == "float64" else contextlib.nullcontext()

    def array(self, x, dtype=None):
        x = np.array(x)
        dtype = dtype or x.dtype.name
        if dtype == "bfloat16":
            return self.array(x, "float32").astype(self.xp.bfloat16)
        # Without the dtype, MLX would narrow float64.
        return self.xp.array(x.astype(dtype), getattr(self.xp, dtype.replace("bool", "bool_")))

    def numpy(self, x):
        assert isinstance(x, self.xp.array)
        return np.array(x.astype(self.xp.float32) if x.dtype == self.xp.bfloat16 else x)

    def autodiff(self, function, inputs, cotangent_for):
        def loss(inputs):
            out = function(inputs)
            return (out * cotangent_for(out)).sum(), out

        (_, out), gradients = self.xp.value_and_grad(loss)(inputs)
        return out, gradients


class Jax(Library):
    """Eagerly, and with 64-bit types only where the data is float64."""

    name = "jax"
    package = "jax.numpy"
    dtypes = ("float64", "float32", "float16", "bfloat16")
    has_autodiff = True
    is_slow = True
    # Eager JAX compiles each operation for each shape, so only tests/on_jax runs the portable path.
    impls = ("fused",)

    @functools.cached_property
    def jax(self):
        return importlib.import_module("jax")

    def has_device(self):
        return self.jax.default_backend() == "cpu"

    def using(self, dtype):
        return self.jax.enable_x64(dtype == "float64")

    def array(self, x, dtype=None):
        x = np.array(x)
        return self.jax.device_put(x.astype(getattr(self.xp, dtype)) if dtype else x)

    def numpy(self, x):
        assert isinstance(x, self.jax.Array)
        return np.array(x, np.float32 if x.dtype == self.xp.bfloat16 else None)

    def autodiff(self, function, inputs, cotangent_for):
        out, pullback = self.jax.vjp(function, inputs)
        return out, pullback(cotangent_for(out))[0]


LIBRARIES = {
    kind.name: kind() for kind in (Library, Torch, MLX, Jax, Strict, CuPy, TorchCUDA, TorchMPS)
}
