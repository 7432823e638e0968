"""From a problem to the code that solves it: a kernel, or a portable engine."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

from arrayattn._engines.portable import Blank, Portable
from arrayattn._routing.first_use import CompiledOnUse, Wanted, first_use_failure
from arrayattn_backends.problems import Factorised, Pairwise, Recurrent, Rotation, SoftmaxFactor
from arrayattn_backends.protocols import Backend, Kernel, TokenwiseKernel
from arrayattn_backends.skipping.live import LiveTiles, WalksTiles

Problem = Pairwise | Recurrent | Factorised
Tokenwise = Rotation | SoftmaxFactor

_EMPTY = "an axis is empty, so there is nothing to compute"
_ASKED_FOR = 'impl="portable" was asked for'
_FUSED_BY_LIBRARY = "this library's own compiler fuses such work"


class NoKernelError(ValueError):
    """`impl="fused"` was asked for, and no kernel can take the call."""


class _RouteFields(NamedTuple):
    path: str
    reason: str | None = None


class Route(_RouteFields):
    """The path that a call takes and, if that is the portable one, why."""

    _find_tiles: Callable[[], LiveTiles | None] | None = None

    @property
    def visited(self) -> float | None:
        """The share of all tiles that the forward pass visits, or None if it walks no list.

        It is found when it is read, which for a rule that fades computes the call.
        """
        live = self._find_tiles and self._find_tiles()
        return None if live is None else live.share

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, tuple(self)  # without the call's arrays


def choose(
    backend: Backend, impl: str, problem: Problem, wanted: Wanted = None, traced: bool = False
) -> tuple[Any, str | None]:
    """What solves the problem, with its engine's protocol, and the reason if that is no kernel.

    `wanted` is given for a pairwise or recurrent backward. Autodiff can follow `traced` code.
    """
    if 0 in problem.q.shape:
        return Blank(backend), _EMPTY
    if 0 in problem.v.shape:  # a sink, or keys without values, still have a log-sum-exp
        has_statistics = isinstance(problem, Pairwise) and problem.needs_statistics
        solver = Portable if has_statistics else Blank
        return solver(backend), _EMPTY
    if impl == "portable":
        return Portable(backend, traced), _ASKED_FOR
    found = _kernel_or_reason(backend, problem, wanted)
    if not isinstance(found, str):
        return found, None
    if impl == "fused":
        raise NoKernelError(f'impl="fused" cannot take this call: {found}')
    return Portable(backend), found


def tokenwise_impl(backend: Backend, impl: str) -> str:
    """A library that compiles a call fuses such work itself, and then has all its transforms."""
    return "portable" if backend.compiles_loops and impl == "auto" else impl


@lru_cache  # the test takes longer than a small call
def _as_tokenwise(kernel: Kernel) -> TokenwiseKernel | None:
    return kernel if isinstance(kernel, TokenwiseKernel) else None


def choose_tokenwise(
    backend: Backend, impl: str, problem: Tokenwise
) -> tuple[TokenwiseKernel | None, str | None]:
    """The kernel, or None and the reason why the mechanism's own code is to run."""
    if 0 in problem.x.shape:
        return None, _EMPTY
    if impl == "portable":
        return None, _FUSED_BY_LIBRARY if backend.compiles_loops else _ASKED_FOR
    kernels = backend.kernels(problem.x)
    reason = "its only kernel is for NumPy, torch and MLX on a CPU"
    if isinstance(kernels, str):
        reason = kernels
    elif kernel := _as_tokenwise(kernels[0]):
        if (refusal := kernel.tokenwise_refusal()) is None:
            return kernel, None
        reason = refusal
    elif host := backend.host(problem.x):
        reason = host.out_of_reach
    if impl == "fused":
        raise NoKernelError(f'impl="fused" cannot take this call: {reason}')
    return None, reason


def route(backend: Backend, impl: str, problem: Problem | Tokenwise) -> Route:
    if isinstance(problem, Tokenwise):
        tokenwise, reason = choose_tokenwise(backend, impl, problem)
        return Route(tokenwise.name if tokenwise else Portable.name, reason)
    kernel, reason = choose(backend, impl, problem)
    found = Route(kernel.name, reason)
    found._find_tiles = partial(live_tiles, backend, impl, problem)
    return found


def live_tiles(backend: Backend, impl: str, problem: object) -> LiveTiles | None:
    if not isinstance(problem, Pairwise) or 0 in (*problem.q.shape, *problem.v.shape):
        return None
    kernel, _ = choose(backend, impl, problem)
    with backend.scope(problem.q):
        return kernel.live_tiles(problem) if isinstance(kernel, WalksTiles) else None


def _kernel_or_reason(backend: Backend, problem: Problem, wanted: Wanted) -> Kernel | str:
    kernels = backend.kernels(problem.q)
    if isinstance(kernels, str):
        return kernels
    reasons = []
    for kernel in kernels:
        reason: str | None
        if type(problem) not in kernel.engines:
            reason = f"the {kernel.name} kernel has no {type(problem).__name__.lower()} engine"
        elif (reason := kernel.refusal(problem)) is None and kernel.compiled_on_use:
            reason = first_use_failure(cast(CompiledOnUse, kernel), backend, problem, wanted)
        if reason is None:
            return kernel
        reasons.append(reason)
    if host := backend.host(problem.q):
        reasons.insert(0, host.out_of_reach)
    return "; ".join(dict.fromkeys(reasons))
