"""Advice for a call that has been refused, where another library's habits explain it."""

import inspect
from collections.abc import Callable
from typing import Any

from arrayattn._calls.arguments import opened

_AS_RULE = "Write it as a score_rule, and hide pairs with xp.where(visible, pair.score, -xp.inf)"
_GROUPS = "Leave it out: k and v may always have fewer heads than q"
# By another library's keyword: one that a function needs for the advice to hold, and the advice.
_KEYWORDS = {
    "is_causal": (
        "causal",
        "Write causal=. With fewer queries than keys they are the last positions, where SDPA's are "
        "the first: query_start=0 gives that",
    ),
    "attn_mask": (
        "mask",
        'Write mask= for booleans, where True means "may attend". Numbers to add to the logits are '
        'bias=, or a rule\'s "pair" operand',
    ),
    "key_padding_mask": ("key_mask", "Write key_mask=~key_padding_mask: False marks padding"),
    "attention_mask": ("key_mask", "For padding, write key_mask=attention_mask != 0"),
    "dropout_p": ("dropout", "Write dropout="),
    "softmax_scale": ("scale", "Write scale="),
    "window_size": ("window", "Write window=(left, right)"),
    "enable_gqa": ("key_mask", _GROUPS),
    **dict.fromkeys(["score_mod", "mask_mod", "block_mask"], ("mask", _AS_RULE)),
}
_DATA = ("q", "k", "v", "u", "x")


def add_hint(
    error: Exception, check: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Lengthen the message of what `check(*args, **options)` raised, if there is advice."""
    hint = None
    if isinstance(error, TypeError):
        hint = _on_keywords(str(error), check, options)
    elif _fits_transposed(check, args, options):
        hint = (
            "The data looks like (batch, length, heads, width), since the call is valid with the "
            "middle axes swapped: pass x.swapaxes(-3, -2), and swap the result back"
        )
    if hint:
        error.args = (f"{str(error).rstrip('.')}. {hint}",)


def _on_keywords(message: str, check: Callable[..., Any], options: dict[str, Any]) -> str | None:
    own = check.__kwdefaults__ or {}
    for name, (needed, advice) in _KEYWORDS.items():
        if f"unexpected keyword argument {name!r}" in message and needed in own:
            return advice
    if message.startswith("mask ") and "mask" in own:
        mask, _ = opened(options.get("mask"))
        if callable(mask) or hasattr(mask, "mask_mod"):
            return _AS_RULE
        added = "bias=" if "bias" in own else 'a "pair" operand'
        if "boolean" in message:
            return f"Pass numbers to add to the logits as {added}, and zeros and ones as mask != 0"
    if message.startswith("key_mask must be a plain boolean"):
        return "Pass zeros and ones as key_mask != 0"
    return None


def _fits_transposed(
    check: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    given = dict(zip(inspect.signature(check).parameters, args, strict=False)) | options
    data = [name for name in _DATA if name in given] + ["s"] * ("u" in given)
    if not all(getattr(given[x], "ndim", 0) > 3 and hasattr(given[x], "swapaxes") for x in data):
        return False
    try:
        check(**given | {name: given[name].swapaxes(-3, -2) for name in data})
    except (TypeError, ValueError):
        return False
    return True
