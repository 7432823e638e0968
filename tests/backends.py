"""Runs a `Call` on one library with one `impl`, from NumPy to NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_results_close
from tests.libraries import Library

# These may be NumPy arrays on any backend, which keeps them float64 on devices that lack it.
TIMES = ("times", "query_times", "positions")


@dataclass(frozen=True)
class Backend:
    library: Library
    impl: str

    @property
    def name(self):
        return f"{self.library.name}-{self.impl}"

    @property
    def kernel(self):
        """The path that a call must take, if `impl` demands a kernel."""
        return self.library.kernel if self.impl == "fused" else None

    @property
    def widest(self):
        return self.library.dtypes[0]

    def supports(self, call, dtype):
        fits = self.impl != "fused" or self.library.fuses(call, dtype)
        return fits and dtype in self.library.dtypes

    def prepare(self, call, dtype="float32", parameter_dtype=None):
        """The call's `inputs` and other options as this library's arrays. Skips what cannot run.

        Parameters of 16-bit data are float32 unless `parameter_dtype` says otherwise.
        """
        if not self.supports(call, dtype):
            pytest.skip(f"{self.name} does not take this call in {dtype}")
        parameter_dtype = parameter_dtype or ("float64" if dtype == "float64" else "float32")
        inputs = {
            name: self.library.array(x, dtype if name in call.data_names else parameter_dtype)
            for name, x in call.inputs.items()
        }
        options = {
            name: self.library.array(x) if isinstance(x, np.ndarray) and name not in TIMES else x
            for name, x in call.options.items()
            if name not in call.wrt
        }
        if call.function.endswith("_attention"):
            options["impl"] = self.impl
        return inputs, options

    def bind(self, call, dtype="float32"):
        """The public function, with the positional arguments and options to give it."""
        inputs, options = self.prepare(call, dtype)
        args, differentiable = call.arrange(inputs, aa.Dynamics)
        return getattr(aa, call.function), args, options | differentiable

    def forward(self, call, dtype="float32"):
        return self.run(call, dtype, via=None)["out"]

    def run(self, call, dtype="float32", via="vjp", parameter_dtype=None):
        """A result like `call.reference()`, with gradients via "vjp", "autodiff" or None."""
        with self.library.using(parameter_dtype or dtype):
            inputs, options = self.prepare(call, dtype, parameter_dtype)
            return self.run_prepared(call, inputs, options, dtype, via)

    def run_prepared(self, call, inputs, options, dtype="float32", via="vjp", cotangent=None):
        function = getattr(aa, call.function)

        def apply(inputs):
            args, differentiable = call.arrange(inputs, aa.Dynamics)
            return function(*args, **options, **differentiable)

        def cotangent_for(out):
            if cotangent is not None:
                return cotangent
            return self.library.array(call.cotangent_for(out.shape), dtype)

        if via is None:
            out, gradients = apply(inputs), {}
        elif via == "autodiff":
            out, gradients = self.library.autodiff(apply, inputs, cotangent_for)
        else:
            args, differentiable = call.arrange(inputs, aa.Dynamics)
            out, pullback = aa.vjp(function, *args, wrt=call.wrt, **options, **differentiable)
            found = list(pullback(cotangent_for(out)))
            if call.mechanism == "rfa":
                assert isinstance(found[3], aa.Dynamics)
                found[3:] = found[3]
            gradients = dict(zip(inputs, found, strict=True))

        assert out.dtype == inputs[call.data_names[0]].dtype
        for name, gradient in gradients.items():
            assert gradient.dtype == inputs[name].dtype, f"the gradient of {name}"
        result = {"out": out} | {f"grad_{name}": x for name, x in gradients.items()}
        return {name: self.library.numpy(x) for name, x in result.items()}

    def check(self, call, dtype="float32", via="vjp", expected=None):
        """Assert that the output and gradients match the literal reference, and return them."""
        result = self.run(call, dtype, via)
        expected = expected or call.reference(gradients=via is not None)
        assert_results_close(result, expected, call.tolerance(dtype))
        return result
