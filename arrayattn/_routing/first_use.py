"""Compares a kernel with the portable engines before trusting it.

GPU kernels are compiled on the user's machine, by a compiler and for a device that no test of ours
has seen. The reference runs in NumPy's float64, so no setting of the device can blur it.
"""

import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Protocol

import numpy as np

from arrayattn._engines.arrays import sum_heads, sum_to
from arrayattn._engines.portable import Portable
from arrayattn._routing.dispatch import NUMPY
from arrayattn._routing.samples import Sample, samples
from arrayattn._routing.state_samples import StateSample, state_samples
from arrayattn_backends.problems import Array, Factorised, Pairwise, Recurrent
from arrayattn_backends.protocols import Backend, Kernel
from arrayattn_backends.skipping.device import search_for

Problem = Pairwise | Recurrent | Factorised
AnySample = Sample | StateSample
Wanted = frozenset[str] | None  # the gradients of a backward, or None for the forward

# By the data's epsilon: the relative L2 error of each array, which is several times what rounding
# gives; the share of its terms' size below which a gradient is judged on that; and the size of an
# entry below which the dtype loses digits.
_LIMITS = {
    2.0**-23: (5e-5, 1 / 8, 2.0**-100),
    2.0**-10: (4e-3, 1.0, 2.0**-12),
    2.0**-7: (3e-2, 1.0, 2.0**-100),
}
_REFERENCE = Portable(NUMPY)
_NUDGE = 2.0**-20
# A rule may magnify rounding. It is then allowed this many times what rounding does to the portable
# path, but never more than the last number, beyond which the check would say nothing.
_MAGNIFIED, _MOST_ALLOWED = 6, 0.2


class CompiledOnUse(Kernel, Protocol):
    error: type[Exception]  # raised when it cannot compile or launch

    def variant(self, problem: Problem) -> Hashable:
        """All that decides which code runs the problem, and where. It prints as a label."""


_failures: dict[tuple[Hashable, ...], str | None] = {}
_lock = threading.Lock()


def first_use_failure(
    kernel: CompiledOnUse, backend: Backend, problem: Problem, wanted: Wanted
) -> str | None:
    """Why not to use the kernel for a problem that it takes, or None. A new failure warns."""
    # A backward starts from the forward's results, so it is not used without it.
    if wanted is not None and (reason := first_use_failure(kernel, backend, problem, None)):
        return reason
    variant = kernel.variant(problem)
    search = search_for(problem) if isinstance(problem, Pairwise) else None
    key = kernel, backend, variant, wanted, search
    with _lock:
        if key not in _failures:
            found = failure(kernel, backend, problem, wanted)
            _failures[key] = found and f"the kernel for {variant} failed its first use: {found}"
            if found:
                advice = 'impl="auto" takes another path instead'
                warnings.warn(f"{_failures[key]}\n{advice}", RuntimeWarning, stacklevel=2)
        return _failures[key]


def failure(kernel: CompiledOnUse, backend: Backend, model: Problem, wanted: Wanted) -> str | None:
    """How the code that would run `model` goes wrong on small problems, or None."""
    variant, epsilon = kernel.variant(model), float(backend.xp.finfo(model.q.dtype).eps)

    def runs_alike(problem: Problem) -> bool:
        return kernel.refusal(problem) is None and kernel.variant(problem) == variant

    made = (
        state_samples(backend, model)
        if isinstance(model, Recurrent)
        else samples(backend, model, runs_alike)
    )
    for on_host, on_device in made:
        try:
            with backend.scope(model.q):
                found = _solve(kernel, backend, on_device, wanted)
        except kernel.error as error:
            return str(error)
        with np.errstate(all="ignore"):
            if reason := _disagreement(found, on_host, wanted, epsilon):
                return reason
    return None


def _disagreement(
    found: dict[str, Array], sample: AnySample, wanted: Wanted, epsilon: float
) -> str | None:
    """How the results differ from the reference's, each judged on its own scale, or None.

    A rule may give NaN for our numbers, and its output must then do so too.
    """
    expected = _solve(_REFERENCE, NUMPY, sample, wanted)
    nudged = cache(lambda: _nudged(sample, wanted))
    blurred = cache(lambda: [_blurred(sample, wanted, epsilon, seed) for seed in range(3)])
    tolerance, share_of_terms, smallest = _LIMITS[epsilon]

    def distance(name: str, x: Array) -> float:
        return float(np.linalg.norm((x - expected[name])[np.isfinite(expected[name])]))

    for name, right in expected.items():
        error, size, is_gradient = (
            distance(name, found[name]),
            distance(name, 0),
            "gradient" in name,
        )
        if name == "the output" and np.isfinite(found[name][~np.isfinite(right)]).any():
            error = np.inf
        if is_gradient and not error <= tolerance * size:
            # It may be zero on paper, as is that of anything added to a whole row of logits.
            terms = distance(name, nudged()[name]) / _NUDGE
            size = max(size, share_of_terms * terms, smallest * right.size**0.5)
        allowed = tolerance * size
        if not error <= allowed:
            rounding = max(distance(name, x[name]) for x in blurred())
            # Terms may also cancel within the formula, where only its rounding shows them.
            most = _MOST_ALLOWED * (max(size, 1) if is_gradient else size)
            allowed = max(allowed, min(_MAGNIFIED * rounding, most))
        if not error <= allowed:  # so that NaN fails
            return (
                f"{name} differs from the portable path's by {np.divide(error, size):.2g}, "
                f"and {np.divide(allowed, size):.2g} is allowed"
            )
    return None


def _nudged(sample: AnySample, wanted: Wanted) -> dict[str, Array]:
    """The results once each number that a backward starts from has moved by a small share.

    A gradient moves by that share of the size of the terms that it sums, however they cancel.
    """
    rng = np.random.default_rng(0)

    def nudge(x: Array) -> Array:
        return None if x is None else x * (1 + _NUDGE * rng.standard_normal(x.shape))

    return _solve(_REFERENCE, NUMPY, _with_cotangents(sample, nudge), wanted, nudge)


def _blurred(sample: AnySample, wanted: Wanted, epsilon: float, seed: int) -> dict[str, Array]:
    """The portable results in float32, with noise where a kernel rounds to the data's dtype."""
    problem, rng = sample.problem, np.random.default_rng(seed)

    def narrow(x: Array) -> Array:
        return x.astype(np.float32) if x is not None and x.dtype == np.float64 else x

    def blur(x: Array) -> Array:
        return narrow(x * (1 + epsilon / 2 * rng.uniform(-1, 1, x.shape)))

    if isinstance(problem, Pairwise):
        q, k, v = map(narrow if problem.omega is None else blur, problem[:3])
        operands, sinks = tuple(map(narrow, problem.operands)), narrow(problem.sinks)
        narrowed = problem._replace(q=q, k=k, v=v, operands=operands, sinks=sinks)
        sample = _with_cotangents(sample, narrow, narrowed)
    elif isinstance(problem, Recurrent):
        (q, k, v), operands = map(blur, problem[:3]), tuple(map(narrow, problem.operands))
        initial = tuple(map(narrow, problem.initial or ()))
        blurred = problem._replace(q=q, k=k, v=v, operands=operands, initial=initial)
        sample = _with_cotangents(sample, narrow, blurred)
    return _solve(_REFERENCE, NUMPY, sample, wanted, blur)


def _with_cotangents(sample: Any, change: Callable[[Array], Array], problem: Any = None) -> Any:
    """The sample with both its cotangents changed, and perhaps with another problem."""
    out, second, wanted = sample.cotangents
    cotangents = sample.cotangents._make((change(out), change(second), wanted))
    return sample._make((problem or sample.problem, cotangents))


def _solve(
    kernel: Any,
    backend: Backend,
    sample: AnySample,
    wanted: Wanted,
    spoil_output: Callable[[Array], Array] = lambda x: x,
) -> dict[str, Array]:
    """The results in NumPy, with the sums done that a kernel may leave."""

    def on_host(x: Array) -> Array:
        return backend.to_numpy(x).astype(np.float64)

    if isinstance(sample, StateSample):
        return _solve_recurrence(kernel, sample, wanted, on_host)
    problem, cotangents = sample
    shapes = {name: tuple(getattr(problem, name).shape) for name in "qkv"}
    gradients: dict[str, Array] = {}
    if isinstance(problem, Factorised):
        out, summary = kernel.factorised_forward(problem)
        results = {"the output": on_host(out)}
        if problem.filter is not None:
            shapes |= {"s": shapes["q"], "theta": tuple(problem.filter.theta.shape)}
        gradients = kernel.factorised_backward(problem, summary, cotangents.out)._asdict()
    else:
        attended = kernel.pairwise_forward(problem)
        attended = attended._replace(out=spoil_output(attended.out))
        results = {"the output": on_host(attended.out)}
        if problem.needs_statistics:
            with np.errstate(divide="ignore", invalid="ignore"):
                lse = on_host(attended.peak) + np.log(on_host(attended.total))
            results["the log-sum-exp"] = lse
        shapes = _wanted_shapes(problem, shapes, wanted or frozenset())
        if wanted is not None:
            gradients = kernel.pairwise_backward(
                problem, attended, cotangents._replace(wanted=wanted)
            )

    for name, shape in shapes.items():
        x = on_host(gradients[name]) if name in gradients else np.zeros(shape)
        summed = sum_heads(np, x, shape[1]) if name in ("k", "v") else sum_to(np, x, shape)
        results[f"the gradient of {name}"] = summed
    return results


def _solve_recurrence(
    kernel: Any, sample: StateSample, wanted: Wanted, on_host: Callable[[Array], Array]
) -> dict[str, Array]:
    problem, cotangents = sample
    out, last = kernel.recurrent_forward(problem)
    names = ("the output", "the last state", "the last peak", "the last total")
    results = dict(zip(names, map(on_host, (out, *last)), strict=False))
    if wanted is not None:
        gradients = kernel.recurrent_backward(problem, cotangents._replace(wanted=wanted))
        results |= {f"the gradient of {x}": on_host(gradients[x]) for x in gradients if x in wanted}
    return results


def _wanted_shapes(
    problem: Pairwise, of_data: dict[str, tuple[int, ...]], wanted: frozenset[str]
) -> dict[str, tuple[int, ...]]:
    arrays = {
        x.name: array for x, array in zip(problem.formula.operands, problem.operands, strict=True)
    }
    arrays["omega"] = problem.omega
    shapes = of_data | {name: tuple(x.shape) for name, x in arrays.items() if x is not None}
    shapes = {name: shape for name, shape in shapes.items() if name in wanted}
    if "times" in wanted:
        shapes |= {"query_times": (1, 1, of_data["q"][2]), "key_times": (1, 1, of_data["k"][2])}
    return shapes
