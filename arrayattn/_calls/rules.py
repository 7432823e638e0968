"""What both kinds of rule share: the checks of a definition, and of the operands of a call."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from arrayattn._calls.arguments import Checked
from arrayattn._calls.public import mechanism
from arrayattn._rules.tape import RuleError, definition_of
from arrayattn_backends.problems import Array

MOST_OPERANDS = 16

_Parameter = inspect.Parameter
_FROM_FLEX_ATTENTION = (
    "it has the parameters of FlexAttention's score_mod or mask_mod. A rule takes (xp, pair), and "
    "reads pair.score, pair.query_index and pair.key_index. What you would index by b or h is a "
    '"batch" or "head" operand, and a mask is xp.where(visible, pair.score, -xp.inf)'
)


class Definition:
    """A user's function under `decorator`. It takes the `given` parameters, and then operands."""

    def __init__(
        self,
        decorator: str,
        function: Callable[..., Any],
        given: Sequence[str],
        kinds: dict[str, str],
        known_kinds: Sequence[str],
        taken: Collection[str],
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"{decorator} takes a function, not {function!r}. Give kinds by name, as in "
                f'{decorator}(cap="head")'
            )
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        parameters = list(inspect.signature(function).parameters.values())
        first, rest = parameters[: len(given)], parameters[len(given) :]
        if len(first) < len(given) or any(x.name in kinds for x in first):
            count = {2: "two", 5: "five"}[len(given)]
            self._refuse(
                f"its first {count} parameters must be {', '.join(given[:-1])} and {given[-1]}"
            )
        named = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
        own = {x.name: x for x in rest if x.kind in named}
        for operand, kind in kinds.items():
            if operand not in own:
                self._refuse(
                    f"{decorator} names {operand}, which is not among its parameters {list(own)}"
                )
            if not isinstance(kind, str) or kind not in known_kinds:
                expected = ", ".join(map(repr, known_kinds))
                self._refuse(f"{operand}'s kind must be one of {expected}, not {kind!r}")
            if operand in taken:
                self._refuse(
                    f"every rule already takes an argument named {operand}: rename the operand"
                )
        for x in own.values():
            if x.name not in kinds and x.default is x.empty:
                if decorator == "score_rule" and parameters[-1].name == "kv_idx":
                    self._refuse(_FROM_FLEX_ATTENTION)
                self._refuse(
                    f'{x.name} has no kind: write, for example, {decorator}({x.name}="head")'
                )
        if len(kinds) > MOST_OPERANDS:
            self._refuse(
                f"it has {len(kinds)} operands, and {MOST_OPERANDS} is the limit: "
                "combine some first"
            )
        self.kinds = {name: kinds[name] for name in own if name in kinds}  # in the function's order
        defaults = {name: own[name].default for name in kinds}
        self.defaults = {name: x for name, x in defaults.items() if x is not _Parameter.empty}

    def _refuse(self, reason: str) -> NoReturn:
        raise RuleError(f"{self.name} cannot be a rule: {reason}{definition_of(self.function)}")

    def as_mechanism(
        self, check: Callable[..., Checked], **attributes: Any
    ) -> Callable[..., Array]:
        signature = signature_of(check, self.kinds, self.defaults)
        functools.update_wrapper(check, self.function, updated=())
        check.__name__ = self.name
        vars(check).update(__signature__=signature, operands=self.kinds, **attributes)
        return mechanism(check)


def signature_of(
    check: Callable[..., Checked], names: Collection[str], defaults: dict[str, Any]
) -> inspect.Signature:
    """That of `check(q, k, v, *operands, ..., **named)`, with the operands by name."""
    parameters = list(inspect.signature(check).parameters.values())
    own = [
        _Parameter(x, _Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(x, _Parameter.empty))
        for x in names
    ]
    for place in reversed(range(len(own) - 1)):  # a default cannot come before one that has none
        if own[place + 1].default is _Parameter.empty:
            own[place] = own[place].replace(default=_Parameter.empty)
    return inspect.Signature([*parameters[:3], *own, *parameters[4:-1]])


def bound(
    rule: str,
    kinds: dict[str, str],
    defaults: dict[str, Any],
    operands: tuple[Any, ...],
    named: dict[str, Any],
) -> dict[str, Any]:
    """Each operand's value in a call."""
    names = list(kinds)
    if len(operands) > len(names):
        raise TypeError(f"{rule}() takes q, k, v and the operands {names}, but got {len(operands)}")
    for name in named:
        if name not in kinds:
            raise TypeError(f"{rule}() got an unexpected keyword argument {name!r}")
        if name in names[: len(operands)]:
            raise TypeError(f"{rule}() got two values for its operand {name}")
    given = {**defaults, **dict(zip(names, operands, strict=False)), **named}
    for name in names:
        if name not in given:
            raise TypeError(f"{rule}() is missing its {kinds[name]} operand {name}")
    return given
