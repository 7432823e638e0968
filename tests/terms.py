"""The size of the terms that a gradient sums, which is the scale of its rounding error.

Each input of a product or a sum in autograd's backward pass is moved by a small share of itself.
The gradient then moves by that share of its terms' root sum of squares, however much they cancel.
The forward pass is left alone, so no branch or kink can flip.
"""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from arrayattn_backends.torch import TorchBackend

aten = torch.ops.aten
_JITTERED = (aten.mul, aten.div, aten.mm, aten.bmm, aten.sum)
_SHARE, _DRAWS = 2.0**-20, 4


class _Jitter(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def moved(self, x):
        if not isinstance(x, torch.Tensor) or not (x.is_floating_point() or x.is_complex()):
            return x
        return x * (1 + _SHARE * torch.randn(x.shape, dtype=x.dtype, generator=self.generator))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is aten._softmax_backward_data:  # it hides a subtraction
            d, weights, axis, _ = args
            return weights * (self.moved(d) - (weights * self.moved(d)).sum(axis, keepdim=True))
        if function.overloadpacket in _JITTERED:
            args = map(self.moved, args)
        return function(*args, **kwargs or {})


def term_sizes(outputs, inputs, cotangents):
    """By "grad_<name>", for the float64 `inputs` that the outputs were computed from."""

    def gradients():
        return torch.autograd.grad(
            outputs, [*inputs.values()], cotangents, retain_graph=True, materialize_grads=True
        )

    exact, squares = gradients(), torch.zeros(len(inputs), dtype=torch.float64)
    for seed in range(_DRAWS):
        with _Jitter(seed):
            moved = gradients()
        squares += torch.stack([(a - b).square().sum() for a, b in zip(moved, exact, strict=True)])
    sizes = (squares / _DRAWS).sqrt() / _SHARE
    return {f"grad_{name}": float(size) for name, size in zip(inputs, sizes, strict=True)}


def followed_by_autograd():
    """A context in which autograd records a call's portable code, so that its terms can be seen."""
    return mock.patch.object(TorchBackend, "run", lambda _, task, x: task.traceable().output(x))
