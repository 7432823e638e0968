"""The layers as MLX modules. Their weights load into the torch ones, and back."""

from arrayattn._optional import needs_extra
from arrayattn.layers import _definitions
from arrayattn.layers._base import Layer
from arrayattn_backends.problems import Array

with needs_extra("mlx"):
    import mlx.core as mx
    from mlx.nn.layers.base import Module
    from mlx.nn.layers.linear import Linear


class _Module(Layer, Module):
    __call__ = Layer.forward

    def add_linear(self, name: str, inputs: int, outputs: int, bias: bool) -> None:
        setattr(self, name, Linear(inputs, outputs, bias))

    def add_array(self, name: str, start: Array, *, learned: bool) -> None:
        setattr(self, name, mx.array(start, dtype=mx.float32))
        if not learned:
            self.freeze(keys=name, recurse=False)

    def __setitem__(self, name: str, new: Array) -> None:
        # `set_dtype` spares our own arrays: a rounded ω drifts in phase along a sequence.
        old = self.get(name)
        if isinstance(old, mx.array) and new.itemsize < 4 and new.shape == old.shape:
            new = mx.where(new == old.astype(new.dtype), old, new.astype(old.dtype))
        super().__setitem__(name, new)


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
