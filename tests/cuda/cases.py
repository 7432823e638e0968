"""Calls that the CUDA tests share."""

import numpy as np
import torch

from tests.calls import random_call, rounded
from tests.compare import TOLERANCE, Reference, assert_results_close
from tests.libraries import LIBRARIES
from tests.terms import followed_by_autograd, term_sizes


def call_in(dtype, mechanism, **sizes):
    """A call of one batch item whose data `dtype` holds exactly."""
    call = random_call(mechanism, **{"batch": (1,)} | sizes)
    return call.map_data(lambda x: rounded(x, dtype))


def padding(batch, length, share=0.3):
    return np.random.default_rng(2).random((batch, length)) >= share


def with_garbage(call):
    """The same call, with NaN in every masked key and value."""
    live = call.options["key_mask"][:, None, :, None]
    return call.but(**{name: np.where(live, call.args[name], np.nan) for name in "kv"})


def sorted_times(batch, length):
    return np.random.default_rng(3).exponential(1, (batch, length)).cumsum(-1)


def _recorded(library, dtype, impl, function, arrays, fixed):
    """The outputs, the inputs that want gradients, and cotangents."""

    def placed(name, x):
        if x.dtype.kind != "f":
            return library.array(x)
        exact = dtype == "float64" or name == "times"
        kind = dtype if name in "qkv" else "float64" if exact else "float32"
        return library.array(x, kind).requires_grad_(name not in fixed)

    given = {name: placed(name, x) for name, x in arrays.items()}
    outputs = function(impl=impl, **given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    rng = np.random.default_rng(1)
    cotangents = [torch.from_numpy(rng.integers(-16, 17, x.shape) / 8).to(x) for x in outputs]
    return outputs, {name: x for name, x in given.items() if x.requires_grad}, cotangents


def run_with_gradients(library, dtype, impl, function, arrays, fixed=()):
    """`function(impl=impl, **arrays)` and the gradients of its float arrays, but for `fixed`."""
    outputs, inputs, cotangents = _recorded(library, dtype, impl, function, arrays, fixed)
    gradients = torch.autograd.grad(outputs, list(inputs.values()), cotangents)
    result = {"out": outputs[0]} | {f"grad_{n}": x for n, x in zip(inputs, gradients, strict=True)}
    if len(outputs) > 1:
        result["lse"] = outputs[1].nan_to_num(np.nan, np.inf, -1.0)
    return {name: x.detach().double().cpu().numpy() for name, x in result.items()}


def check_against_portable(cuda, dtype, function, arrays, fixed=()):
    """The kernels' result, once it has matched that of the portable path in float64."""
    arrays = {n: rounded(x, dtype) if x.dtype.kind == "f" else x for n, x in arrays.items()}
    found = run_with_gradients(cuda.library, dtype, "fused", function, arrays, fixed)
    portable = LIBRARIES["torch"], "float64", "portable", function, arrays, fixed

    def terms():
        with followed_by_autograd():
            return term_sizes(*_recorded(*portable))

    assert_results_close(found, Reference(run_with_gradients(*portable), terms), TOLERANCE[dtype])
    return found


def data(queries, keys, width=8, batch=2, heads=2, key_heads=2):
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, batch, key_heads, keys, width))
    return {"q": rng.standard_normal((batch, heads, queries, width)), "k": k, "v": v}
