"""Softmax attention, the baseline."""

import math
from typing import Any

import numpy as np

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.operands import add_operand
from arrayattn._calls.options import count, is_number, number, optional_scale
from arrayattn._calls.public import mechanism
from arrayattn._mechanisms.dynamics import like_array
from arrayattn._mechanisms.pairwise import PairwiseOperation, default_scale, shared_options
from arrayattn._rules.tracing import own_formula
from arrayattn_backends.formulas.graph import Formula
from arrayattn_backends.problems import Array, Dropout, Pairwise, Segments


def softmax_rule(
    xp: Any, pair: Any, softcap: Any = None, bias: Any = None, alibi: Any = None
) -> Any:
    logit = pair.score
    if softcap is not None:
        logit = softcap * xp.tanh(logit * (1 / softcap))
    if bias is not None:
        logit = logit + bias
    return logit if alibi is None else logit - alibi * abs(pair.lag)


@mechanism
def softmax_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    bias: Array | None = None,
    alibi: Array | None = None,
    causal: bool = False,
    key_mask: Array | None = None,
    mask: Array | None = None,
    window: tuple[int, int] | None = None,
    impl: str = "auto",
    softcap: float | None = None,
    sinks: Array | None = None,
    segments: Array | None = None,
    query_start: int | Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
) -> Checked:
    """softmax(scale·q·kᵀ + bias − alibi·|i − j|)·v.

    Args:
        q: (..., H, Nq, D). By default the queries are the last Nq of the Nk positions.
        k: (..., Hk, Nk, D), where Hk divides H. Consecutive query heads share a key head.
        v: (..., Hv, Nk, Dv), likewise.
        scale: 1/√D by default.
        bias: added to the logits; broadcasts to (..., H, Nq, Nk).
        alibi: (H,) slopes, such as those of `alibi_slopes`.
        causal: attend only to keys up to the query's position.
        key_mask: boolean (..., Nk), False for padding, whose keys and values may hold anything.
        mask: boolean, True where a query may attend; broadcasts like `bias`.
        window: (left, right), the positions that a query sees on each side, inclusive.
        impl: "portable" for the array-API code, "fused" for a kernel or an error, or "auto".
        softcap: c, to replace scale·q·k by c·tanh(scale·q·k/c).
        sinks: (H,), one more logit in each row, with no value.
        segments: integers shaped like `key_mask`. A new document starts wherever the value
            changes, and each attends within itself.
        query_start: the first query's position among the keys: an integer, or integers of the
            batch's shape. Nk − Nq by default.
        dropout: the probability of zeroing each weight. The rest are divided by 1 − dropout.
        seed: an integer or a 0-d integer array. Without it, torch and MLX draw one.
        return_lse: also return log Σ_j exp(logit), (..., H, Nq), for `merge_attention`.

    Returns:
        (..., H, Nq, Dv), with zeros for a query that has no allowed key.
    """
    arguments = Arguments(q=q, k=k, v=v)
    arguments.require_keys_and_values()
    operands = ""
    if softcap is not None:
        cap = number("softcap", softcap, above=0) if is_number(softcap) else softcap
        operands += add_operand(arguments, "softcap", cap, "head")
        if not is_number(cap):  # which cannot be checked
            cap = arguments.arrays["softcap"]
            arguments.arrays["softcap"] = arguments.xp.where(cap > 0, cap, math.nan)
    if bias is not None:
        operands += add_operand(arguments, "bias", bias, "pair")
    if alibi is not None:
        operands += add_operand(arguments, "alibi", alibi, "head")
    if sinks is not None:
        arguments.per_head("sinks", sinks)
    shared = shared_options(
        arguments, causal, key_mask, mask, window, segments, query_start, dropout, seed, return_lse
    )
    return arguments.checked(Softmax(*shared, operands, optional_scale(scale), False), impl)


def alibi_slopes(heads: int, *, like: Array | None = None) -> Array:
    """ALiBi's slope for each head (Press, Smith and Lewis 2022): 2^(−8h/H) for h = 1..H.

    When H is no power of two, the slopes of the power below are followed by every other slope of
    the power above. The array follows `like`, but is at least float32. Without it, it is NumPy
    float64.
    """

    def geometric(size: int) -> Array:
        return 2.0 ** (-8 * np.arange(1, size + 1) / size)

    below = 1 << (count("heads", heads).bit_length() - 1)
    return like_array(np.concatenate([geometric(below), geometric(2 * below)[::2]])[:heads], like)


class Softmax(PairwiseOperation):
    def formula(self, timed: bool) -> Formula:
        return own_formula(softmax_rule, self.operands, False)


def softmax_formula(softcap: bool = False, bias: str | None = None, alibi: bool = False) -> Formula:
    """With those options. `bias` is its kind of operand."""
    operands = "softcap:head:float " * softcap + (f"bias:{bias}:float " if bias else "")
    return own_formula(softmax_rule, operands + "alibi:head:float " * alibi, False)


def plain_softmax(
    q: Array,
    k: Array,
    v: Array,
    scale: float | None,
    causal: bool,
    key_mask: Array | None,
    segments: Segments | None = None,
    dropout: Dropout | None = None,
) -> Pairwise:
    """The problem that other mechanisms are built from."""
    return Pairwise(
        q,
        k,
        v,
        formula=softmax_formula(),
        operands=(),
        scale=default_scale(scale, k),
        query_start=k.shape[2] - q.shape[2],
        right=0 if causal else None,
        key_mask=key_mask,
        segments=segments,
        dropout=dropout,
    )
