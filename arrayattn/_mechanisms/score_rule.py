"""A user's formula as a mechanism."""

from collections.abc import Callable
from typing import Any

from arrayattn._calls.arguments import Arguments, Checked, opened
from arrayattn._calls.operands import ANY_TYPE, add_operand, add_times
from arrayattn._calls.options import flag, optional_scale
from arrayattn._calls.public import mechanism
from arrayattn._calls.rules import Definition, bound, signature_of
from arrayattn._mechanisms.pairwise import SPAN, add_rotation, shared_options
from arrayattn._mechanisms.rule_operations import ScoreRule, ScoreRuleInParts
from arrayattn._rules.recording import Recording
from arrayattn._rules.tracing import trace
from arrayattn_backends.problems import Array

KINDS = ("head", "batch", "query", "key", "lag", "pair", "span")


def score_rule(
    function: Callable[..., Any] | None = None, /, *, softmax: bool = True, **kinds: str
) -> Any:
    """Make an attention of a function `(xp, pair, *operands)` about one query and one key.

    The function returns the logit, or `(logit, gain)`: out_i = Σ_j softmax_j(logit)·gain·v_j. With
    `softmax=False` it returns the weight itself. Each keyword gives an operand's kind: "head",
    "batch", "query", "key", "lag", "pair" or "span". `pair` has `dot`, `score`, `query_norm2`,
    `key_norm2`, `lag`, `query_index`, `key_index` and `width`. See docs/rules.md.

    The attention takes `(q, k, v, *operands)` and the keywords of `softmax_attention` that are no
    part of a score. `times`, `query_times`, `omega` and `rotate_values` are as in RFA.
    """
    flag("softmax", softmax)

    def decorate(function: Callable[..., Any]) -> Callable[..., Array]:
        rule = Definition("score_rule", function, ("xp", "pair"), kinds, KINDS, _TAKEN)
        recording = trace(function, rule.name, rule.kinds, softmax=softmax)
        check = _checker(recording, rule.defaults)
        return rule.as_mechanism(check, takes_times=recording.reads("lag"), recording=recording)

    return decorate if function is None else decorate(function)


def attention_of(recording: Recording) -> Callable[..., Array]:
    """The attention of a recording that was derived from a rule's."""
    check = _checker(recording, {})
    check.__name__ = recording.name
    vars(check).update(operands=recording.kinds, recording=recording)
    if all(name.isidentifier() for name in recording.kinds):  # `vjp` finds operands by name
        vars(check).update(__signature__=signature_of(check, recording.kinds, {}))
    return mechanism(check)


def _checker(recording: Recording, defaults: dict[str, Any]) -> Callable[..., Checked]:
    name, kinds, text = recording.name, recording.kinds, recording.as_text()
    names, has_softmax = tuple(kinds), recording.logit is not None
    reads_score, reads_lag = recording.reads("score"), recording.reads("lag")
    subtracted = tuple(x for x in names if x in recording.subtracted and kinds[x] != "span")

    def check(
        q: Array,
        k: Array,
        v: Array,
        *operands: Any,
        scale: float | None = None,
        times: Array | None = None,
        query_times: Array | None = None,
        omega: Array | None = None,
        rotate_values: bool = False,
        causal: bool = False,
        key_mask: Array | None = None,
        mask: Array | None = None,
        window: tuple[int, int] | None = None,
        impl: str = "auto",
        sinks: Array | None = None,
        segments: Array | None = None,
        query_start: int | Array | None = None,
        dropout: float = 0.0,
        seed: int | Array | None = None,
        return_lse: bool = False,
        **named: Any,
    ) -> Checked:
        given = bound(name, kinds, defaults, operands, named)
        arguments = Arguments(q=q, k=k, v=v)
        arguments.require_keys_and_values()
        described, exact = "", False
        for operand in subtracted:  # one float64 array keeps Python's floats exact too
            x, _ = opened(given[operand])
            exact = exact or (arguments.backend.owns(x) and x.dtype == arguments.xp.float64)
        exact = exact and q.dtype != arguments.xp.float64
        for operand in names:
            x, is_exact = given[operand], exact and operand in subtracted
            described += add_operand(arguments, operand, x, kinds[operand], ANY_TYPE, is_exact)

        if scale is not None and not reads_score:
            raise ValueError(f"{name} does not read pair.score, so scale would have no effect")
        if not (times is None and query_times is None) and omega is None and not reads_lag:
            raise ValueError(
                f"{name} does not read pair.lag, so without omega times have no effect"
            )
        if not has_softmax and (return_lse or sinks is not None):
            raise ValueError(f"{name} has no softmax, so it has no log-sum-exp and takes no sinks")
        if flag("rotate_values", rotate_values) and omega is None:
            raise ValueError("rotate_values=True needs omega")
        if omega is not None:
            add_rotation(arguments, omega, rotate_values, "omega", shared=True)
        if sinks is not None:
            arguments.per_head("sinks", sinks)
        add_times(arguments, "times", times, "k")
        add_times(arguments, "query_times", query_times, "q")
        shared = shared_options(
            arguments,
            causal,
            key_mask,
            mask,
            window,
            segments,
            query_start,
            dropout,
            seed,
            return_lse,
            described,
        )
        scale = optional_scale(scale) if reads_score else 1.0
        form = ScoreRuleInParts if exact or SPAN in described else ScoreRule
        return arguments.checked(form(*shared, described, scale, bool(rotate_values), text), impl)

    return check


_TAKEN = {
    *("q", "k", "v", "wrt", "rows", "key_times"),  # of a call, vjp, attention_weights, a kernel
    *(_checker(Recording("", {}, [], 0, None, False), {}).__kwdefaults__ or ()),
}
