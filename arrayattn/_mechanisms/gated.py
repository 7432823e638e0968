"""Gated linear attention and the delta rule: ONNX's `LinearAttention`, written as state rules."""

from functools import cache
from typing import Any

from arrayattn._calls.arguments import Checked
from arrayattn._calls.options import optional_scale
from arrayattn._calls.public import mechanism
from arrayattn._mechanisms.recurrent import StateArguments, StateOperation
from arrayattn._rules.recording import operands_of
from arrayattn._rules.state_recording import recurrence_of
from arrayattn._rules.state_tracing import trace_state
from arrayattn_backends.formulas.recurrence import Recurrence
from arrayattn_backends.problems import Array


def _step(
    xp: Any,
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    scale: Array,
    log_decay: Array = None,
    beta: Array = None,
) -> tuple[Array, Array]:
    if log_decay is not None:
        state = xp.exp(log_decay[:, None] if log_decay.ndim else log_decay) * state
    state = state + xp.outer(k, v if beta is None else beta * (v - k @ state))
    return state, (scale * q) @ state


@cache
def gated_formula(described: str) -> Recurrence:
    operands = operands_of(described)
    recording = trace_state(_step, "recurrent_attention", {x.name: x.kind for x in operands})
    return recurrence_of(recording.as_text(), operands)


class Gated(StateOperation):
    def formula(self) -> Recurrence:
        return gated_formula(self.operands)


@mechanism
def recurrent_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    log_decay: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    return_state: bool = False,
    key_mask: Array | None = None,
    segments: Array | None = None,
    impl: str = "auto",
) -> Checked:
    """A (D, Dv) state S for each head, in O(N·D·Dv) time. Each token does, in turn:

        S ← exp(log_decay)·S
        S ← S + k·vᵀ,  or with `beta` the delta rule's  S + beta·k·(v − kᵀS)ᵀ
        out = scale·qᵀS

    Args:
        q, k, v: (..., heads, N, D), (..., heads, N, D) and (..., heads, N, Dv). The state has as
            many heads as the more numerous of k and v, and q a multiple or a divisor of that.
        log_decay: broadcasts to (..., heads, N). With k's rank, it has a number for each feature.
        beta: broadcasts to (..., heads, N).
        scale: 1/√D by default.
        initial_state: (..., heads, D, Dv), zeros by default.
        return_state: also return the last state, in at least float32.
        key_mask: (..., N). A masked token leaves the state as it was, and gives zeros.
        segments: (..., N) integers. Each document starts from zeros, except that the first starts
            from `initial_state`. The last gives the returned state.
        impl: as in `softmax_attention`.
    """
    arguments = StateArguments(q, k, v)
    factor = optional_scale(scale)
    arguments.operand("scale", k.shape[-1] ** -0.5 if factor is None else factor, "head")
    if log_decay is not None:
        by_feature = getattr(log_decay, "ndim", None) == k.ndim
        arguments.operand("log_decay", log_decay, "like_k" if by_feature else "token")
    if beta is not None:
        arguments.operand("beta", beta, "token")
    shared = arguments.shared(
        ("log_decay", "beta"), initial_state, return_state, key_mask, segments
    )
    return arguments.arguments.checked(Gated(*shared), impl)
