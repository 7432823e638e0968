"""The layers as MLX modules. Their weights load into the torch ones, and back."""

from typing import Any

import numpy as np

from arrayattn._support.optional import needs_extra
from arrayattn.layers import _definitions, _filters, _recurrences, _rules, _states
from arrayattn.layers._base import Layer
from arrayattn.layers._inputs import check_tokens
from arrayattn.layers._masks import mask_options
from arrayattn_backends.problems import Array

with needs_extra("mlx"):
    import mlx.core as mx
    from mlx.nn.layers.base import Module
    from mlx.nn.layers.linear import Linear


class _Module(Layer, Module):
    _sample: Array  # of the projections' dtype, since a dtype itself cannot be copied

    def __call__(
        self,
        x: Array,
        keys: Array | None = None,
        values: Array | None = None,
        mask: Array | str | None = None,
        **options: Any,
    ) -> Any:
        """`forward(x, ...)`, or `nn.MultiHeadAttention`'s `(queries, keys, values, mask)`."""
        if keys is None and values is None:
            return self.forward(x, mask=mask, **options)
        if keys is None or keys is not values or options:
            raise ValueError(
                "in place of nn.MultiHeadAttention, a layer takes one array for both keys and "
                "values, a mask, and nothing else"
            )
        # As there, a masked token is still a query, so its values stay.
        x, context = check_tokens(self.width, x, None if keys is x else keys)
        if isinstance(mask, str):
            if mask != "causal":
                raise ValueError(f"mask must be 'causal', an array or None, not {mask!r}")
            options = {"causal": True}
        elif mask is not None:
            length = (x if context is None else context).shape[1]
            options = self._mask_options(mask, x.shape[1], length)
        _, mixed = self._mix(self._project(x, context), x, None, context=context, **options)
        return self.out_proj(self._join(mixed))

    def _mask_options(self, mask: Array, queries: int, keys: int) -> dict[str, Any]:
        try:
            return mask_options(self, mask, queries, keys, may_read=False)
        except ValueError as error:
            if not str(error).startswith("[eval]"):
                raise
            raise ValueError(
                f"{type(self).__name__} must read this mask's values, and a compiled function has "
                "none: pass 'causal', or a boolean mask of shape (batch, 1, 1, keys)"
            ) from error

    def _place(self, device: Any, dtype: Any) -> None:
        if device is not None:
            raise ValueError("MLX's arrays have no device: leave device out")
        vars(self)["_sample"] = mx.array([], dtype=mx.float32 if dtype is None else dtype)

    def _add_linear(self, name: str, inputs: int, outputs: int, bias: bool) -> None:
        linear = Linear(inputs, outputs, bias)
        linear.set_dtype(self._sample.dtype)
        setattr(self, name, linear)

    def _add_array(self, name: str, start: Array, *, learned: bool) -> None:
        self._starts[name] = start
        dtype = mx.float64 if self._sample.dtype == mx.float64 else mx.float32
        setattr(self, name, mx.array(start.copy(), dtype=dtype))
        if not learned:
            self.freeze(keys=name, recurse=False)

    def _uniform(self, shape: tuple[int, ...]) -> Array:
        return np.array(mx.random.uniform(shape=shape), float)

    def reset_parameters(self) -> None:
        """Draw the projections afresh, and give the mechanism its starting values again."""
        for child in self.values():
            if isinstance(child, Linear):
                outputs, inputs = child.weight.shape
                fresh = Linear(inputs, outputs, "bias" in child)
                fresh.set_dtype(child.weight.dtype)
                child.update(fresh.parameters())
        for name, start in self._starts.items():
            setattr(self, name, mx.array(start.copy(), dtype=self[name].dtype))

    def __setitem__(self, name: str, new: Array) -> None:
        # `set_dtype` spares our own arrays: a rounded ω drifts in phase along a sequence.
        old = self.get(name)
        if isinstance(old, mx.array) and new.itemsize < 4 and new.shape == old.shape:
            new = mx.where(new == old.astype(new.dtype), old, new.astype(old.dtype))
        super().__setitem__(name, new)


class SoftmaxAttention(_definitions.Softmax, _Module): ...


class RoPEAttention(_definitions.RoPE, _Module): ...


class ALiBiAttention(_definitions.ALiBi, _Module): ...


class LinearAttention(_definitions.Linear, _Module): ...


class RPCAttention(_definitions.RPC, _Module): ...


class ScaledAttention(_definitions.Scaled, _Module): ...


class AGFAttention(_definitions.AGF, _Module): ...


class RFAAttention(_filters.RFA, _Module): ...


class SCRFAAttention(_filters.SCRFA, _Module): ...


class GatedDeltaAttention(_recurrences.GatedDelta, _Module): ...


class KDAAttention(_recurrences.KDA, _Module): ...


class GLAAttention(_recurrences.GLA, _Module): ...


class Mamba2Attention(_recurrences.Mamba2, _Module): ...


class RuleAttention(_rules.ScoreRuleLayer, _Module): ...


class StateAttention(_states.StateRuleLayer, _Module): ...


LAYERS: dict[str, type[Any]] = {
    layer._name: layer for layer in _Module.__subclasses__() if hasattr(layer, "_name")
}
