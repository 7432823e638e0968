"""The mask that we give Transformers: its eager one, built only if the model computes with it.

Eager's conventions are the ones that every model follows. In particular a causal mask is never
left out, so a model that drops queries or keys has to cut the mask to match.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from inspect import getclosurevars
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as masking
from transformers.utils.import_utils import is_tracing

from arrayattn.huggingface._models import FAMILIES, refuse_unsupported

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """A mask in the words of our attentions."""

    keys: int  # how many keys it covers, the queries being the last; a static cache holds more
    causal: bool = False
    window: tuple[int, int] | None = None
    key_mask: torch.Tensor | None = None
    segments: torch.Tensor | None = None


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
        pattern = _read_closures(mask_function, kv_length)
    elif untouched and not torch.is_tensor(q_offset):
        pattern = _read_hints(mask_function, hints, kv_length)
        may_be_packed = attention_mask is None and q_length == kv_length
        if pattern is not None and may_be_packed and mask_function not in _WHOLE:
            segments = _probe(mask_function, pattern.causal, batch_size, q_length, device)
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


_WHOLE = (masking.causal_mask_function, masking.bidirectional_mask_function)


def _maker(function: MaskFunction) -> str:
    """The name of Transformers' function that returned this one, if any did."""
    if getattr(function, "__module__", None) != masking.__name__:
        return ""
    maker, is_closure, _ = getattr(function, "__qualname__", "").partition(".<locals>.")
    return maker if is_closure else ""


def _terms(function: MaskFunction) -> Iterator[MaskFunction]:
    """The functions whose intersection this one is."""
    maker = _maker(function)
    if maker == "and_masks":
        for inner in getclosurevars(function).nonlocals["mask_functions"]:
            yield from _terms(inner)
    elif maker == "remap_positions_for_packed_sequence":
        # Positions restart with each document, which changes no distance within one.
        yield from _terms(getclosurevars(function).nonlocals["mask_function"])
    else:
        yield function


def _read_closures(function: MaskFunction, keys: int) -> Pattern | None:
    """The pattern of a mask function, if it is made of Transformers' own simple ones.

    No public hook tells what a mask is made of, so this looks into their closures.
    """
    pattern, reach, both_sides = Pattern(keys), None, False
    for term in _terms(function):
        maker = _maker(term)
        is_near = maker == "sliding_window_bidirectional_overlay"
        if term is masking.causal_mask_function:
            pattern = pattern._replace(causal=True)
        elif (is_near or maker == "sliding_window_overlay") and reach is None:
            both_sides = is_near
            reach = getclosurevars(term).nonlocals["sliding_window"] - (not both_sides)
        elif maker == "packed_sequence_mask_function" and pattern.segments is None:
            segments = getclosurevars(term).nonlocals["packed_sequence_mask"]
            pattern = pattern._replace(segments=segments)
        elif term is not masking.bidirectional_mask_function:
            return None
    if reach is None:
        return pattern
    if reach < 0 or not (pattern.causal or both_sides):
        return None
    return pattern._replace(window=(reach, 0 if pattern.causal else reach))


def reads_closures() -> bool:
    """Whether `_read_closures` understands every kind of mask that it knows, in this release."""
    documents = torch.zeros((1, 1), dtype=torch.long, device="cpu")
    try:
        recent = masking.sliding_window_causal_mask_function(3)
        packed = masking.and_masks(
            masking.remap_positions_for_packed_sequence(recent, documents),
            masking.packed_sequence_mask_function(documents),
        )
        near = masking.sliding_window_bidirectional_mask_function(3)
        found = [_read_closures(function, 1) for function in (packed, near)]
    except (AttributeError, KeyError, TypeError):
        return False
    return found == [Pattern(1, True, (2, 0), None, documents), Pattern(1, False, (3, 3))]


def _read_hints(function: MaskFunction, hints: dict[str, Any], keys: int) -> Pattern | None:
    """The pattern of one of `FAMILIES`, for a compiler, which cannot look into closures."""
    is_intersection = function.__code__ is masking.and_masks().__code__
    if hints.get("use_vmap") or not (function in _WHOLE or is_intersection):
        return None  # a model around this one has laid a mask of its own over it
    causal, size = "allow_is_bidirectional_skip" not in hints, hints.get("local_size")
    window = None if size is None else (size - 1, 0) if causal else (size, size)
    return Pattern(keys, causal, window)


def _probe(function: MaskFunction, causal: bool, batch: int, length: int, device: Any) -> Any:
    """Segments, which begin wherever a token does not see the one before it."""
    items, at = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)
    token, before = at[None], (at[None] - 1).clamp(min=0)
    if causal:
        looks_ahead = function(items, 0, before, token) & (token > 0)
        torch._assert_async(~looks_ahead.any(), "pass an attention_mask with blocks of tokens")
    return (~function(items, 0, token, before)).cumsum(-1).expand(batch, length)
