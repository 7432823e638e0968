"""What one of Transformers' mask functions means, in the words of our attentions.

This alone rests on how those functions are built, so `require_supported` checks it on first use.
A function that it does not know has no pattern, and its mask is then built whole.
"""

from collections.abc import Callable, Iterator
from inspect import getclosurevars
from typing import Any, NamedTuple

import torch
from transformers import masking_utils as masking

MaskFunction = Callable[..., Any]

WHOLE = (masking.causal_mask_function, masking.bidirectional_mask_function)


class Pattern(NamedTuple):
    keys: int  # how many keys it covers, the queries being the last; a static cache holds more
    causal: bool = False
    window: tuple[int, int] | None = None
    key_mask: torch.Tensor | None = None
    segments: torch.Tensor | None = None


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


def read_closures(function: MaskFunction, keys: int) -> Pattern | None:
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
    """Whether `read_closures` understands every kind of mask that it knows, in this release."""
    documents = torch.zeros((1, 1), dtype=torch.long, device="cpu")
    try:
        recent = masking.sliding_window_causal_mask_function(3)
        packed = masking.and_masks(
            masking.remap_positions_for_packed_sequence(recent, documents),
            masking.packed_sequence_mask_function(documents),
        )
        near = masking.sliding_window_bidirectional_mask_function(3)
        found = [read_closures(function, 1) for function in (packed, near)]
    except (AttributeError, KeyError, TypeError):
        return False
    return found == [Pattern(1, True, (2, 0), None, documents), Pattern(1, False, (3, 3))]


def read_hints(function: MaskFunction, hints: dict[str, Any], keys: int) -> Pattern | None:
    """The pattern of one of `FAMILIES`, for a compiler, which cannot look into closures."""
    is_intersection = function.__code__ is masking.and_masks().__code__
    if hints.get("use_vmap") or not (function in WHOLE or is_intersection):
        return None  # a model around this one has laid a mask of its own over it
    causal, size = "allow_is_bidirectional_skip" not in hints, hints.get("local_size")
    window = None if size is None else (size - 1, 0) if causal else (size, size)
    return Pattern(keys, causal, window)


def probed_segments(
    function: MaskFunction, causal: bool, batch: int, length: int, device: Any
) -> Any:
    """Segments, which begin wherever a token does not see the one before it."""
    items, at = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)
    token, before = at[None], (at[None] - 1).clamp(min=0)
    if causal:
        looks_ahead = function(items, 0, before, token) & (token > 0)
        torch._assert_async(~looks_ahead.any(), "pass an attention_mask with blocks of tokens")
    return (~function(items, 0, token, before)).cumsum(-1).expand(batch, length)
