"""The layers as torch modules. Their weights load into the MLX ones, and back."""

from collections.abc import Callable
from typing import Self

from arrayattn._optional import needs_extra
from arrayattn.layers import _definitions
from arrayattn.layers._base import Layer
from arrayattn_backends.problems import Array

with needs_extra("torch"):
    import torch


class _Module(Layer, torch.nn.Module):
    def add_linear(self, name: str, inputs: int, outputs: int, bias: bool) -> None:
        self.add_module(name, torch.nn.Linear(inputs, outputs, bias))

    def add_array(self, name: str, start: Array, *, learned: bool) -> None:
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        tensor = torch.tensor(start, dtype=dtype)
        if learned:
            self.register_parameter(name, torch.nn.Parameter(tensor))
        else:
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Array], Array], recurse: bool = True) -> Self:
        # `half()` and the like spare our own arrays: a rounded ω drifts in phase along a sequence.
        own = [*self.parameters(recurse=False), *self.buffers(recurse=False)]
        spared = {id(x) for array in own for x in (array, array.grad)}

        def convert(x: Array) -> Array:
            converted = fn(x)
            is_narrowed = id(x) in spared and converted.element_size() < 4
            return x.to(converted.device, torch.float32) if is_narrowed else converted

        torch.nn.Module._apply(self, convert, recurse)
        return self


class SoftmaxAttention(_definitions.Softmax, _Module):
    __doc__ = _definitions.Softmax.__doc__


class RoPEAttention(_definitions.RoPE, _Module):
    __doc__ = _definitions.RoPE.__doc__


class ALiBiAttention(_definitions.ALiBi, _Module):
    __doc__ = _definitions.ALiBi.__doc__


class LinearAttention(_definitions.Linear, _Module):
    __doc__ = _definitions.Linear.__doc__


class RPCAttention(_definitions.RPC, _Module):
    __doc__ = _definitions.RPC.__doc__


class ScaledAttention(_definitions.Scaled, _Module):
    __doc__ = _definitions.Scaled.__doc__


class AGFAttention(_definitions.AGF, _Module):
    __doc__ = _definitions.AGF.__doc__


class RFAAttention(_definitions.RFA, _Module):
    __doc__ = _definitions.RFA.__doc__


class SCRFAAttention(_definitions.SCRFA, _Module):
    __doc__ = _definitions.SCRFA.__doc__


LAYERS: dict[str, type[_Module]] = {
    "softmax": SoftmaxAttention,
    "rope": RoPEAttention,
    "alibi": ALiBiAttention,
    "linear": LinearAttention,
    "rpc": RPCAttention,
    "scaled": ScaledAttention,
    "agf": AGFAttention,
    "rfa": RFAAttention,
    "sc-rfa": SCRFAAttention,
}
