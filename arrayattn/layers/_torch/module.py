"""A layer as a torch module."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from arrayattn.layers._base import BoundCall, Layer
from arrayattn_backends.problems import Array

_NO_STAND_IN = (
    "It cannot replace an nn.MultiheadAttention, which alone knows the model's layout: "
    "use arrayattn.layers.torch.convert(model, attention)"
)


class TorchLayer(Layer, torch.nn.Module):
    _last_penalty: Array | None = None
    _unrounded_omega: Array | None = None  # while FSDP's 16-bit copy stands in `raw_omega`
    _unfilled: frozenset[str] = frozenset()  # own arrays made on meta, and not yet given values

    def __call__(self, *tokens: Any, **options: Any) -> Any:
        if len(tokens) > 1:
            raise TypeError(f"{type(self).__name__} takes x and keywords. {_NO_STAND_IN}")
        return torch.nn.Module.__call__(self, *tokens, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "batch_first":  # the first thing that torch's Transformer asks of its attention
            raise AttributeError(f"{type(self).__name__} has no batch_first. {_NO_STAND_IN}")
        return torch.nn.Module.__getattr__(self, name)

    def _keep_penalty(self, call: BoundCall | None, out: Array) -> None:
        if not torch.compiler.is_exporting():
            self._last_penalty = None if call is None else self._penalty(call, out)

    def _omega(self) -> Array:
        omega = self.raw_omega
        if omega.element_size() >= 4:
            return omega
        if self._unrounded_omega is None:
            raise TypeError(
                f"{type(self).__name__}'s raw_omega has been rounded to {omega.dtype}, which puts "
                "distant tokens out of phase: keep it in float32, as autocast, half() and "
                "fully_shard's MixedPrecisionPolicy do"
            )
        # The value is the unrounded one, and the gradient goes to FSDP's copy.
        return self._unrounded_omega + (omega - omega.detach())

    def _stamp(self, names: Sequence[str]) -> object:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        arrays = [self._parameters.get(name, self._buffers.get(name)) for name in names]
        stamp = [(id(x), x._version) for x in arrays if x is not None and not x.is_inference()]
        return stamp if len(stamp) == len(names) else None

    def _gather_omega(self, new: Any) -> None:
        """FSDP swaps its shard for a whole copy, in the policy's dtype, and later swaps it back."""
        shard: Any = self._parameters.get("raw_omega")
        if not isinstance(new, torch.Tensor) or new.element_size() >= 4:
            self._unrounded_omega = None
        elif hasattr(shard, "full_tensor") and shard.element_size() >= 4:
            with torch.no_grad():
                self._unrounded_omega = shard.to(new.device).full_tensor()

    def _place(self, device: Any, dtype: Any) -> None:
        self._placement = device, dtype

    def _add_linear(self, name: str, inputs: int, outputs: int, bias: bool) -> None:
        self.add_module(name, torch.nn.Linear(inputs, outputs, bias, *self._placement))

    def _add_array(self, name: str, start: Array, *, learned: bool) -> None:
        device, dtype = self._placement
        dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        tensor = torch.empty(start.shape, dtype=dtype, device=device)
        if learned:
            self.register_parameter(name, torch.nn.Parameter(tensor))
        else:
            self.register_buffer(name, tensor)
        self._starts[name] = start
        self._restart(name)

    def _uniform(self, shape: tuple[int, ...]) -> Array:
        return torch.rand(shape, dtype=torch.float64, device="cpu").numpy()

    @torch.no_grad()
    def _restart(self, name: str) -> None:
        array = getattr(self, name)
        if array.is_meta:
            self._unfilled |= {name}
            return
        self._unfilled -= {name}
        start = torch.tensor(self._starts[name].copy(), dtype=array.dtype, device=array.device)
        if hasattr(array, "device_mesh"):  # FSDP has sharded it
            from torch.distributed.tensor import distribute_tensor

            start = distribute_tensor(
                start, array.device_mesh, array.placements, src_data_rank=None
            )
        array.copy_(start)

    def reset_parameters(self) -> None:
        """Draw the projections afresh, and return the mechanism's arrays to their starting values.

        A layer that was built on the meta device needs this after `to_empty`.
        """
        for child in self.modules():
            if isinstance(child, torch.nn.Linear):
                child.reset_parameters()
        for name in self._starts:
            self._restart(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Transformers gives what a checkpoint lacks uninitialised memory, fills it in the kinds of
        # module that it knows, and then sets this mark. The arrays that it loaded have it already.
        if name == "_is_hf_initialized" and value:
            for own in self._unfilled:
                if not getattr(getattr(self, own), name, False):
                    self._restart(own)
            self._unfilled = frozenset(x for x in self._unfilled if getattr(self, x).is_meta)
        if name == "raw_omega":
            self._gather_omega(value)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        omega = state_dict.get(f"{prefix}raw_omega")
        if isinstance(omega, torch.Tensor) and omega.element_size() < 4:  # `assign` keeps its dtype
            state_dict = {**state_dict, f"{prefix}raw_omega": omega.float()}
        torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)
        self._unfilled = frozenset(x for x in self._unfilled if prefix + x not in state_dict)

    def __getstate__(self) -> dict[str, Any]:
        # A tensor within a graph can be neither copied nor pickled.
        state: dict[str, Any] = torch.nn.Module.__getstate__(self)
        return state | {"_last_penalty": None}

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
