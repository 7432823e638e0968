"""Gradients without autodiff."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrayattn._calls.arguments import Arguments
from arrayattn._calls.call import Job, Results
from arrayattn._calls.data import check_kind
from arrayattn._calls.public import is_mechanism, prepare
from arrayattn._engines.arrays import cast, sum_to, widen
from arrayattn._mechanisms.dynamics import Dynamics, constrain_dynamics, constrain_dynamics_backward
from arrayattn._mechanisms.merging import merge_attention, merge_attention_backward
from arrayattn._routing.choice import NoKernelError
from arrayattn._routing.dispatch import type_name
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Backend, Differentiable, Host

Pullback = Callable[[Any], tuple[Any, ...]]


def vjp(
    function: Callable[..., Any], /, *args: Any, wrt: Sequence[str] = (), **options: Any
) -> tuple[Any, Pullback]:
    """The result of `function(*args, **options)`, and its closed-form pullback, on any backend.

    `pullback(cotangent)` gives one gradient for each positional argument, of the same shape and
    structure, and then one for each keyword argument named in `wrt`, such as "bias" or "alibi".
    Integer and boolean operands get None. With `return_lse` or `return_state` the cotangent is a
    pair too, and either half may be None. The pullback reads the inputs and the result again, so
    leave them unchanged.

    `function` is one of the attentions, a rule, `rope`, `agf_orthogonality`,
    `merge_attention` or `constrain_dynamics`.
    """
    named = (wrt,) if isinstance(wrt, str) else tuple(wrt)
    if function is constrain_dynamics:
        if len(args) != 1 or options or named:
            raise TypeError("vjp(constrain_dynamics, raw) takes the raw Dynamics and nothing else")
        return function(*args), lambda d: (constrain_dynamics_backward(args[0], d),)
    if function is merge_attention:
        if len(args) != 2 or options or named:
            raise TypeError("vjp(merge_attention, outs, lses) takes the two lists and nothing else")
        return function(*args), lambda d: merge_attention_backward(*args, *_pair(d))
    if not is_mechanism(function):
        raise TypeError(
            f"vjp takes only arrayattn's own functions and score rules, not {function!r}. "
            "To differentiate other code, use a backend that has autodiff: torch, MLX or JAX"
        )

    job, arguments = prepare(function, *args, **options)
    backend, arrays, host = arguments.backend, arguments.arrays, job.host(arguments.lead)
    is_followed = host.is_followed if host else backend.tracks_gradients
    followed = is_followed(arrays.values())
    first = _safe_form(job, host, followed)
    # By argument, the arrays that it became.
    available: dict[str, list[str]] = {}
    for name, (label, *_, has_gradient) in arguments.sources.items():
        if has_gradient:
            available.setdefault(label.partition(".")[0], []).append(name)
    for name in named:
        if name not in available:
            raise ValueError(f"wrt names {name!r}, but this call has gradients for {[*available]}")
    asked = [*list(inspect.signature(function).parameters)[: len(args)], *named]
    wanted = list(dict.fromkeys(name for x in asked for name in available.get(x, ())))

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = [cotangent] if job.outputs == 1 else _pair(cotangent)
        flat = [
            None if x is None and job.outputs > 1 else _flat_cotangent(arguments, x, result)
            for x, result in zip(given, results, strict=False)
        ]
        later, kept = first, results
        if not followed and is_followed([x for x in flat if x is not None]):
            later = _safe_form(job, host, True)
            if host:  # what it kept is for the host's backward
                kept = backend.directly(later.forward, arrays)
        gradients = _backward(backend, later, arrays, kept, flat, wanted)
        found = {x: _as_given(arguments, x, d) for x, d in zip(wanted, gradients, strict=True)}

        def of(argument: str) -> Any:
            parts = {name: found[name] for name in available.get(argument, ())}
            return Dynamics(**parts) if len(parts) > 1 else next(iter(parts.values()), None)

        return tuple(map(of, asked))

    results = backend.directly(first.forward, arrays)
    return arguments.unflatten_all(results[: job.outputs]), pullback


def _backward(
    backend: Backend,
    job: Differentiable,
    arrays: Arrays,
    results: Results,
    cotangents: Results,
    wanted: list[str],
) -> Results:
    # The others' keys are numbers, so that no operand's name can be one.
    others = {str(n): x for n, x in enumerate([*results, *cotangents]) if x is not None}

    def backward(every: Arrays) -> Results:
        rest = [every.get(str(n)) for n in range(len(results) + len(cotangents))]
        own = {name: every[name] for name in arrays}
        return job.backward(own, rest[: len(results)], rest[len(results) :], wanted)

    return backend.directly(backward, {**arrays, **others}, [arrays[x] for x in wanted])


def _as_given(arguments: Arguments, name: str, gradient: Array) -> Array:
    """The gradient of an engine's array, as the gradient of what the caller passed."""
    xp, (_, value, lifted, spread, _) = arguments.xp, arguments.sources[name]
    if spread != lifted:
        gradient = sum_to(xp, xp.reshape(widen(xp, gradient), spread), lifted)
    if name in ("times", "query_times"):  # every part has the time's gradient
        gradient = xp.reshape(gradient[..., 0], tuple(value.shape))
    if not arguments.backend.owns(value):
        return gradient
    return cast(xp, xp.reshape(gradient, tuple(value.shape)), value.dtype)


def _pair(cotangent: Any) -> Sequence[Array | None]:
    if not isinstance(cotangent, (tuple, list)) or len(cotangent) != 2:
        raise TypeError(
            "the result is (out, lse) or (out, state), so the cotangent must be a pair too"
        )
    return cotangent


def _flat_cotangent(arguments: Arguments, cotangent: Array, result: Array) -> Array:
    backend, xp, out = arguments.backend, arguments.xp, arguments.unflatten(result)
    if isinstance(cotangent, np.generic):  # as arithmetic on a result with no axes gives
        cotangent = np.asarray(cotangent)
    if not backend.owns(cotangent):
        raise TypeError(f"cotangent is {type_name(cotangent)}, but must be like the result")
    check_kind(backend.kind(cotangent), "cotangent", cotangent, ["float"])
    expected = (tuple(out.shape), backend.device(out))
    if (found := (tuple(cotangent.shape), backend.device(cotangent))) != expected:
        raise ValueError(f"cotangent has shape and device {found}; expected {expected}")
    return xp.reshape(cast(xp, cotangent, out.dtype), tuple(result.shape))


def _safe_form(job: Job, host: Host | None, is_followed: bool) -> Differentiable:
    """Autodiff that follows the arrays would take the results of a CPU kernel for constants."""
    if host:
        return job if is_followed else host.hosted(job)
    if not is_followed:
        return job
    if job.impl == "fused":
        raise NoKernelError('a transform cannot follow vjp with impl="fused": detach the inputs')
    return job.traceable()
