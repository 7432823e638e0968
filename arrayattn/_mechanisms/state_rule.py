"""A user's recurrence as a mechanism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from arrayattn._calls.arguments import Checked
from arrayattn._calls.rules import Definition, bound
from arrayattn._mechanisms.recurrent import KINDS, StateArguments, StateOperation
from arrayattn._rules.recording import operands_of
from arrayattn._rules.state_recording import StateRecording, recurrence_of
from arrayattn._rules.state_tracing import trace_state
from arrayattn_backends.formulas.recurrence import Recurrence
from arrayattn_backends.problems import Array


def state_rule(function: Callable[..., Any] | None = None, /, **kinds: str) -> Any:
    """Make a linear-time attention of one step, `(xp, state, q, k, v, *operands) → (state, out)`.

    The function is NumPy for one token of one head: `state` is (D, Dv), q and k are (D,), and v and
    the output are (Dv,). The new state must be affine in the old one, and a decay is `xp.exp` of a
    number or of a vector like k. Each keyword gives an operand's kind: "head", "token", "like_k" or
    "like_v". See docs/state-rules.md.

    The attention takes `(q, k, v, *operands)`, and `initial_state`, `return_state`, `key_mask`,
    `segments` and `impl` as `recurrent_attention` does.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Array]:
        given = ("xp", "state", "q", "k", "v")
        rule = Definition("state_rule", function, given, kinds, KINDS, _TAKEN)
        recording = trace_state(function, rule.name, rule.kinds)
        return rule.as_mechanism(_checker(recording, rule.defaults))

    return decorate if function is None else decorate(function)


def _checker(recording: StateRecording, defaults: dict[str, Any]) -> Callable[..., Checked]:
    name, kinds, text = recording.name, recording.kinds, recording.as_text()
    shaping_state = recording.shaping_state

    def check(
        q: Array,
        k: Array,
        v: Array,
        *operands: Any,
        initial_state: Array | None = None,
        return_state: bool = False,
        key_mask: Array | None = None,
        segments: Array | None = None,
        impl: str = "auto",
        **named: Any,
    ) -> Checked:
        given = bound(name, kinds, defaults, operands, named)
        arguments = StateArguments(q, k, v)
        for operand, kind in kinds.items():
            arguments.operand(operand, given[operand], kind)
        shared = arguments.shared(shaping_state, initial_state, return_state, key_mask, segments)
        return arguments.arguments.checked(StateRule(*shared, text), impl)

    return check


_TAKEN = {
    *("q", "k", "v", "wrt", "rows", "causal", "times", "query_times"),  # of a call and its uses
    *(_checker(StateRecording("", {}, [], [], 0), {}).__kwdefaults__ or ()),
}


@dataclass(frozen=True)
class StateRule(StateOperation):
    rule: str  # its recording

    def formula(self) -> Recurrence:
        return recurrence_of(self.rule, operands_of(self.operands))
