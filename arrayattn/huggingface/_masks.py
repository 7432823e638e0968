"""The mask that we give Transformers: its eager one, built only if the model computes with it.

Eager's conventions are the ones that every model follows. In particular a causal mask is never
left out, so a model that drops queries or keys has to cut the mask to match.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as masking
from transformers.utils.import_utils import is_tracing

from arrayattn.huggingface._models import FAMILIES, refuse_unsupported
from arrayattn.huggingface._patterns import (
    WHOLE,
    MaskFunction,
    Pattern,
    probed_segments,
    read_closures,
    read_hints,
)


@dataclass
class _Claim:
    """A mask's pattern, until it or an alias is built, and so may have been written to."""

    pattern: Pattern | None


class LazyMask(torch.Tensor):
    """An additive (B, 1, Nq, Nk) mask that holds no memory until something computes with it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    claim: _Claim
    _build: Callable[[], torch.Tensor]

    def __new__(
        cls, claim: _Claim, build: Callable[[], torch.Tensor], shape: Any, dtype: Any, device: Any
    ) -> "LazyMask":
        mask = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.claim, mask._build = claim, cache(build)
        return mask

    def dense(self) -> torch.Tensor:
        self.claim.pattern = None
        return self._build()

    # These read a tensor's memory without passing through torch's operators.
    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def data_ptr(self) -> int:
        return self.dense().data_ptr()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        shape, dtype = _shape_with_same_pattern(func, *args), kwargs.get("dtype")
        if shape is None or not (dtype is None or dtype.is_floating_point):
            args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
            return func(*args, **kwargs)
        mask, *rest = args
        placement = dtype or mask.dtype, kwargs.get("device") or mask.device
        return cls(mask.claim, lambda: func(mask.dense(), *rest, **kwargs), shape, *placement)


def _shape_with_same_pattern(func: Any, mask: Any = None, *rest: Any) -> tuple[int, ...] | None:
    """The shape of an operator's result, if the mask's pattern still describes it."""
    aten = torch.ops.aten
    # Checkpointing, FSDP and device maps detach, cast and move what they hand to a layer.
    if func in (aten.alias.default, aten.detach.default, aten._to_copy.default):
        return tuple(mask.shape)
    if func is aten.slice.Tensor and rest:
        axis, shape = rest[0] % 4, list(mask.shape)
        kept = range(shape[axis])[slice(*[*rest[1:], None, None][:3])]
        # Gemma 4 drops its first queries. Those that are left are still the last positions.
        if kept == range(shape[axis] - len(kept) if axis == 2 else 0, shape[axis]):
            shape[axis] = len(kept)
            return tuple(shape)
    return None


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    config: Any = None,
    **hints: Any,
) -> Any:
    """Our entry in the table of mask functions: a tensor, None, or a `Pattern` for a compiler."""
    refuse_unsupported(config, {})
    traced = torch.compiler.is_compiling() or is_tracing(torch.empty(0, device=device))
    untouched = getattr(config, "model_type", None) in FAMILIES
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset

    def dense(sizes: Any = sizes) -> Any:
        options = hints | {"allow_is_causal_skip": False, "device": device, "dtype": dtype}
        make: Any = masking.sdpa_mask if untouched and traced else masking.eager_mask
        return make(*sizes, mask_function, attention_mask, **options)

    # One row is small, and a static cache's is made ahead of a compiled step.
    if q_length == 1 and not hints.get("allow_is_causal_skip"):
        return dense()
    if not traced:
        q_offset = int(q_offset)  # a static cache moves its own in place
        pattern = read_closures(mask_function, kv_length)
    elif untouched and not torch.is_tensor(q_offset):
        pattern = read_hints(mask_function, hints, kv_length)
        may_be_packed = attention_mask is None and q_length == kv_length
        if pattern is not None and may_be_packed and mask_function not in WHOLE:
            segments = probed_segments(mask_function, pattern.causal, batch_size, q_length, device)
            pattern = pattern._replace(segments=segments)
    else:
        pattern = None
    if pattern is None:
        return dense()

    keys = q_offset - kv_offset + q_length
    if pattern.causal and q_length <= keys < kv_length and pattern.segments is None:
        pattern = pattern._replace(keys=keys)
    elif keys != kv_length and (pattern.causal or pattern.window or pattern.segments is not None):
        return dense()
    real = masking.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real is not None:
        real = real[:, kv_offset : kv_offset + pattern.keys].bool()
        pattern = pattern._replace(key_mask=real if traced or not real.all() else None)

    hides_keys = pattern.causal or any(part is not None for part in pattern[2:])
    if not hides_keys and hints.get("allow_is_bidirectional_skip"):
        return None
    if traced:
        return pattern
    hints["allow_is_bidirectional_skip"] = False
    build = partial(dense, (batch_size, q_length, kv_length, q_offset, kv_offset))
    return LazyMask(_Claim(pattern), build, (batch_size, 1, q_length, kv_length), dtype, device)
