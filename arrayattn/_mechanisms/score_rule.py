"""A user's formula as a mechanism."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.operands import ANY_TYPE, add_operand
from arrayattn._calls.options import flag, optional_scale
from arrayattn._calls.public import mechanism
from arrayattn._mechanisms.pairwise import SPAN, add_rotation, shared_options
from arrayattn._mechanisms.rule_operations import Rule, RuleInParts
from arrayattn._rules.recording import Recording
from arrayattn._rules.tape import RuleError
from arrayattn._rules.tracing import trace
from arrayattn_backends.problems import Array

KINDS = ("head", "query", "key", "lag", "pair", "span")
MOST_OPERANDS = 16

_Parameter = inspect.Parameter


def score_rule(
    function: Callable[..., Any] | None = None, /, *, softmax: bool = True, **kinds: str
) -> Any:
    """Make an attention of a function `(xp, pair, *operands)` about one query and one key.

    The function returns the logit, or `(logit, gain)`: out_i = Σ_j softmax_j(logit)·gain·v_j. With
    `softmax=False` it returns the weight itself. Each keyword gives an operand's kind: "head",
    "query", "key", "lag", "pair" or "span". `pair` has `dot`, `score`, `query_norm2`, `key_norm2`,
    `lag`, `query_index`, `key_index` and `width`. See docs/rules.md.

    The attention takes `(q, k, v, *operands)` and the keywords of `softmax_attention` that are no
    part of a score. `times`, `query_times`, `omega` and `rotate_values` are as in RFA.
    """
    flag("softmax", softmax)

    def decorate(function: Callable[..., Any]) -> Callable[..., Array]:
        if not callable(function):
            raise TypeError(
                f"score_rule takes a function, not {function!r}. Give kinds by name, as in "
                'score_rule(cap="head")'
            )
        name = getattr(function, "__name__", type(function).__name__)
        operands = _operands(function, name, kinds)
        recording = trace(
            function, name, {x.name: kinds[x.name] for x in operands}, softmax=softmax
        )
        defaults = {x.name: x.default for x in operands if x.default is not x.empty}
        check = _checker(recording, defaults)
        signature = _signature(check, operands)
        functools.update_wrapper(check, function, updated=())
        check.__name__ = name
        takes_times = recording.reads("lag")
        vars(check).update(
            __signature__=signature,
            operands=recording.kinds,
            takes_times=takes_times,
            recording=recording,
        )
        return mechanism(check)

    return decorate if function is None else decorate(function)


def attention_of(recording: Recording) -> Callable[..., Array]:
    """The attention of a recording that was derived from a rule's."""
    check = _checker(recording, {})
    check.__name__ = recording.name
    vars(check).update(operands=recording.kinds, recording=recording)
    if all(name.isidentifier() for name in recording.kinds):  # `vjp` finds operands by name
        operands = [_Parameter(x, _Parameter.POSITIONAL_OR_KEYWORD) for x in recording.kinds]
        vars(check).update(__signature__=_signature(check, operands))
    return mechanism(check)


def _operands(function: Callable[..., Any], name: str, kinds: dict[str, str]) -> list[_Parameter]:
    """The parameters that have a kind, in the function's order."""

    def refuse(reason: str) -> NoReturn:
        code = getattr(function, "__code__", None)
        place = f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
        raise RuleError(f"{name} cannot be a rule: {reason}{place}")

    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 2 or any(x.name in kinds for x in parameters[:2]):
        refuse("its first two parameters must be xp and pair")
    named = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
    own = {x.name: x for x in parameters[2:] if x.kind in named}
    for operand, kind in kinds.items():
        if operand not in own:
            refuse(f"score_rule names {operand}, which is not among its parameters {list(own)}")
        if not isinstance(kind, str) or kind not in KINDS:
            refuse(f"{operand}'s kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}")
        if operand in _TAKEN:
            refuse(f"every rule already takes an argument named {operand}: rename the operand")
    for x in own.values():
        if x.name not in kinds and x.default is x.empty:
            refuse(f'{x.name} has no kind: write, for example, score_rule({x.name}="head")')
    if len(kinds) > MOST_OPERANDS:
        refuse(
            f"it has {len(kinds)} operands, and {MOST_OPERANDS} is the limit: combine some first"
        )
    return [x for x in own.values() if x.name in kinds]


def _signature(check: Callable[..., Any], operands: list[_Parameter]) -> inspect.Signature:
    """The checker's, with the operands by name."""
    parameters = list(inspect.signature(check).parameters.values())
    own = [
        _Parameter(x.name, _Parameter.POSITIONAL_OR_KEYWORD, default=x.default) for x in operands
    ]
    for place in reversed(range(len(own) - 1)):  # a default cannot come before one that has none
        if own[place + 1].default is _Parameter.empty:
            own[place] = own[place].replace(default=_Parameter.empty)
    return inspect.Signature([*parameters[:3], *own, *parameters[4:-1]])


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
        given = {**defaults, **_bound(name, names, operands, named)}
        arguments = Arguments(q=q, k=k, v=v)
        arguments.require_keys_and_values()
        described, exact = "", False
        for operand in subtracted:  # one float64 array keeps Python's floats exact too
            x: Any = given.get(operand)
            exact = exact or (arguments.backend.owns(x) and x.dtype == arguments.xp.float64)
        exact = exact and q.dtype != arguments.xp.float64
        for operand in names:
            if operand not in given:
                raise TypeError(f"{name}() is missing its {kinds[operand]} operand {operand}")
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
        arguments.times("times", times, "k")
        arguments.times("query_times", query_times, "q")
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
        form = RuleInParts if exact or SPAN in described else Rule
        return arguments.checked(form(*shared, described, scale, bool(rotate_values), text), impl)

    return check


def _bound(
    rule: str, names: tuple[str, ...], operands: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    if len(operands) > len(names):
        raise TypeError(
            f"{rule}() takes q, k, v and the operands {list(names)}, but got {len(operands)}"
        )
    for name in named:
        if name not in names:
            raise TypeError(f"{rule}() got an unexpected keyword argument {name!r}")
        if name in names[: len(operands)]:
            raise TypeError(f"{rule}() got two values for its operand {name}")
    return {**dict(zip(names, operands, strict=False)), **named}


_TAKEN = {
    *("q", "k", "v", "wrt", "rows", "key_times"),  # of a call, vjp, attention_weights, a kernel
    *(_checker(Recording("", {}, [], 0, None, False), {}).__kwdefaults__ or ()),
}
