"""Double backward, forward mode and vmap are right on every path, and none is refused."""

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests import references
from tests.backends import Backend
from tests.calls import as_tensor, random_call, rounded
from tests.compare import assert_close

pytestmark = pytest.mark.libraries("torch", "mlx")


class TorchTransforms:
    jvp = staticmethod(torch.func.jvp)
    grad = staticmethod(torch.func.grad)
    vmap = staticmethod(torch.func.vmap)


class MLXTransforms:
    def __init__(self, mx):
        self.mx, self.grad, self.vmap = mx, mx.grad, mx.vmap

    def jvp(self, function, primals, tangents):
        (out,), (tangent,) = self.mx.jvp(function, list(primals), list(tangents))
        return out, tangent


def forward_mode(transforms, function, x, direction):
    return transforms.jvp(function, (x,), (direction,))[1]


def double_backward(transforms, function, x, direction):
    gradient = transforms.grad(lambda x: (function(x) ** 2).sum())
    return transforms.grad(lambda x: (gradient(x) * direction).sum())(x)


def forward_over_backward(transforms, function, x, direction):
    gradient = transforms.grad(lambda x: (function(x) ** 2).sum())
    return transforms.jvp(gradient, (x,), (direction,))[1]


def mapped(transforms, function, x, direction):
    return transforms.vmap(lambda x: function(x))(x)


def mapped_gradient(transforms, function, x, direction):
    return transforms.vmap(transforms.grad(lambda x: (function(x) ** 2).sum()))(x)


def recorded_backward(transforms, function, x, direction):
    """Torch's older spelling of `double_backward`."""
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad((function(x) ** 2).sum(), x, create_graph=True)
    return torch.autograd.grad((gradient * direction).sum(), x)[0]


def dual_numbers(transforms, function, x, direction):
    """Torch's older spelling of `forward_mode`."""
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


def of_one_array(function, call, inputs, options, dynamics):
    """The call with every input moved by x, and far enough that a wrong derivative shows."""

    def moved(x):
        shifted = {
            name: value + (x if name in call.data_names else value * x.sum() / 8)
            for name, value in inputs.items()
        }
        return function(*call.arrange(shifted, dynamics)[0], **options)

    return moved


def check(backend, mechanism, transform):
    key_mask = np.array([False, True, True, False, True])
    call = random_call(mechanism, batch=(), length=5, causal=True, key_mask=key_mask)
    shape = (3, 2, 5, 4) if transform in (mapped, mapped_gradient) else (2, 5, 4)
    x, direction = rounded(np.random.default_rng(3).uniform(-0.5, 0.5, (2, *shape)), "float32")

    inputs, options = ({n: as_tensor(a) for n, a in d.items()} for d in (call.args, call.options))
    literal = of_one_array(getattr(references, call.function), call, inputs, options, aa.Dynamics)
    expected = transform(TorchTransforms, literal, as_tensor(x), as_tensor(direction))

    library = backend.library
    if backend.name == "mlx-fused" and transform in (mapped, mapped_gradient):
        backend = Backend(library, "auto")  # mx.vmap first traces the call without its values
    function = of_one_array(getattr(aa, call.function), call, *backend.prepare(call), aa.Dynamics)
    transforms = TorchTransforms if library.name == "torch" else MLXTransforms(library.xp)
    found = transform(transforms, function, *(library.array(a, "float32") for a in (x, direction)))
    assert_close(library.numpy(found), expected.numpy(), 1e-4)


@pytest.mark.parametrize(
    "transform", [forward_mode, double_backward, forward_over_backward, mapped, mapped_gradient]
)
def test_function_transforms(backend, mechanism, transform):
    check(backend, mechanism, transform)


@pytest.mark.libraries("torch")
@pytest.mark.parametrize("transform", [recorded_backward, dual_numbers])
def test_torch_autograd(backend, mechanism, transform):
    check(backend, mechanism, transform)
