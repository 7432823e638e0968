"""The decorator that makes a public function of a mechanism's checks, and `explain`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.call import Call, Job
from arrayattn._calls.hints import add_hint
from arrayattn._routing.choice import Problem, Route, Tokenwise, route
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays

P = ParamSpec("P")


def mechanism(check: Callable[P, Checked]) -> Callable[P, Array]:
    """Turn a function that checks its arguments into one that also computes the result.

    `vjp`, `decode` and `explain` use the same checks, through `prepare`.
    """

    def public(*args: P.args, **options: P.kwargs) -> Array:
        try:
            job, arguments = check(*args, **options)
        except (TypeError, ValueError) as error:
            add_hint(error, check, args, options)
            raise
        return arguments.unflatten_all(job.call.backend.run(job, arguments.arrays))

    # torch.compile limits recompilations per code object, so the mechanisms must not share one.
    public.__code__ = public.__code__.replace(co_name=check.__name__)
    functools.update_wrapper(public, check)
    signature = inspect.signature(check).replace(return_annotation=Array)
    vars(public).update(__signature__=signature, _check=check)
    return public


def is_mechanism(function: object) -> bool:
    # A user's functools.wraps copies the attributes, but then wraps the public function.
    check = getattr(function, "_check", None)
    return check is not None and getattr(function, "__wrapped__", None) is check


def prepare(function: Any, /, *args: Any, **options: Any) -> Checked:
    """Check a call of one of the library's functions, or of a rule, without making it."""
    if not is_mechanism(function):
        raise TypeError(
            "expected one of arrayattn's own functions, such as rfa_attention, or a score rule, "
            f"not {function!r}"
        )
    try:
        checked: Checked = function._check(*args, **options)
    except (TypeError, ValueError) as error:
        add_hint(error, function._check, args, options)
        raise
    return checked


def problem_as_solved(job: Job, arguments: Arguments) -> tuple[Call, Problem | Tokenwise | None]:
    """What the job asks of an engine or a kernel, in the library that will compute it."""
    arrays: Arrays = arguments.arrays
    if (host := job.host(arguments.lead)) and (views := host.views(arrays)):
        job, arrays = job.on_numpy(views)
    return job.call, job.operation.problem(job.call, arrays)


def explain(function: Callable[..., Array], /, *args: Any, **options: Any) -> Route:
    """Which path `function(*args, **options)` would take, without computing it.

    The path is a kernel's name, such as "cpu" or "cuda", or "portable", which comes with a reason.
    """
    call, problem = problem_as_solved(*prepare(function, *args, **options))
    if problem is None:
        return Route("portable", f"{function.__name__} has no kernel")
    return route(call.backend, call.impl, problem)
