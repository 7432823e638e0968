"""Hands the engines' problems to the C++ extension, as NumPy views of the caller's memory.

Arguments go by position, in the order in which src/module.cpp reads them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from arrayattn_backends.cpu import extension
from arrayattn_backends.problems import (
    Array,
    Attended,
    DotProduct,
    Factorised,
    FactorisedGradients,
    Pairwise,
    PairwiseGradients,
    Pursuit,
    Summary,
)

_FLOAT32, _FLOAT64, _BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool)
_DOT_PRODUCT, _STUDENT, _GAUSSIAN = range(3)
_MOST_KEYS = 2**31 - 1  # a key's number has to fit in a 32-bit lane
_SMALL_CALL = 2**12  # elements of q and k, below which one thread is enough


def _same(x: Array) -> Array:
    return x


class CpuKernel:
    """Both engines and RPC's step. 16-bit data is widened, and gives float32 results.

    `to_numpy` and `from_numpy` convert the backend's arrays, without a copy if they can, and
    `threads` says how many threads a call may use. The underscored options are for tests.
    """

    name = "cpu"

    def __init__(
        self,
        *,
        to_numpy: Callable[[Array], Array] = _same,
        from_numpy: Callable[[Array], Array] = _same,
        threads: Callable[[], int] = extension.numpy_threads,
        _instruction_set: str | None = None,
        _far_field: bool = True,
    ) -> None:
        self._to_numpy = to_numpy
        self._from_numpy = from_numpy
        self._threads = threads
        self._far_field = _far_field
        self._set = extension.INSTRUCTION_SETS.index(_instruction_set) if _instruction_set else 0

    def refusal(self, problem: Pairwise | Factorised) -> str | None:
        if extension.MISSING:
            return extension.MISSING
        if isinstance(problem, Factorised):
            return None
        if problem.mask is not None:
            return (
                "the CPU kernel takes no dense `mask`; it takes `key_mask`, `causal` and `window`"
            )
        if isinstance(problem.rule, DotProduct) and problem.rule.bias is not None:
            return "the CPU kernel takes no dense `bias`; it takes `alibi`"
        if problem.k.shape[2] > _MOST_KEYS:
            return f"the CPU kernel takes at most {_MOST_KEYS} keys"
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        arguments, dtype = self._pairwise_arguments(problem)
        rows = tuple(problem.q.shape[:3])
        out = np.empty((*rows, problem.v.shape[3]), dtype)
        peak, total = np.empty(rows, dtype), np.empty(rows, dtype)
        extension.native.pairwise(*arguments, None, out, peak, total)
        return Attended(self._from_numpy(out), self._from_numpy(peak), self._from_numpy(total))

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangent: Array
    ) -> PairwiseGradients:
        arguments, dtype = self._pairwise_arguments(problem)
        batch, heads, _, width = problem.q.shape
        rule = problem.rule
        alibi = noise = omega = None
        if isinstance(rule, DotProduct):
            alibi = None if rule.alibi is None else np.empty((batch, heads), dtype)
        else:
            noise = np.empty((batch, 6, heads), dtype)
            omega = None if rule.omega is None else np.empty((batch, heads, width // 2), dtype)
        q, k, v = _data_gradients(problem, dtype)
        saved = [self._view(x, dtype) for x in (cotangent, *attended)]
        extension.native.pairwise(*arguments, *saved, q, k, v, alibi, noise, omega)
        return PairwiseGradients(*self._results(q, k, v, None, alibi, noise, omega))

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        arguments, dtype, _ = self._factorised_arguments(problem)
        batch, key_heads, _, width = problem.k.shape
        features, value_width = (batch, key_heads, width), problem.v.shape[3]
        out = np.empty((*problem.q.shape[:3], value_width), dtype)
        summary = [np.empty(x, dtype) for x in (features, features, (*features, value_width))]
        past = [self._view(x, dtype) for x in problem.past or (None,)]
        extension.native.factorised(*arguments, None, *past, out, *summary)
        return self._from_numpy(out), Summary(*self._results(*summary))

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        arguments, dtype, segments = self._factorised_arguments(problem)
        q, k, v = _data_gradients(problem, dtype)
        s = theta = None
        if problem.filter is not None:
            s = np.empty(q.shape, dtype)
            theta = np.zeros((segments, *q.shape[:2], problem.filter.theta.shape[1]), dtype)
        saved = [self._view(x, dtype) for x in (cotangent, *summary)]
        extension.native.factorised(*arguments, *saved, q, k, v, s, theta)
        return FactorisedGradients(*self._results(q, k, v, s, theta))

    def pursuit_forward(self, problem: Pursuit) -> tuple[Array, Array]:
        header, dtype = self._header(problem.k, problem.k, problem.k)
        cleaned, pending = np.empty(problem.k.shape, dtype), np.empty(problem.k.shape, dtype)
        fields = [self._view(x, dtype) for x in problem]
        extension.native.pursuit(*header, *fields, None, cleaned, pending)
        return self._from_numpy(cleaned), self._from_numpy(pending)

    def pursuit_backward(self, problem: Pursuit, d_cleaned: Array, d_next: Array | None) -> Pursuit:
        header, dtype = self._header(problem.k, problem.k, problem.k)
        k, low, pending, threshold = [x if x is None else np.empty(x.shape, dtype) for x in problem]
        given = [self._view(x, dtype) for x in (*problem, d_cleaned, d_next)]
        shared = problem.threshold.shape[2] == 1
        extension.native.pursuit(*header, *given, k, low, pending, shared, threshold)
        return Pursuit(*self._results(k, low, pending, threshold))

    def pursuit_output(
        self, problem: Pairwise, iterations: int, weight: float, inverse: bool
    ) -> Array:
        assert isinstance(problem.rule, DotProduct)
        header, dtype = self._header(problem.k, problem.k, problem.v)
        k, v = self._view(problem.k, dtype), self._view(problem.v, dtype)
        attention = (problem.right == 0, k, v, self._view(problem.key_mask, _BOOL))
        out = np.empty(k.shape, dtype)
        extension.native.rpc(
            *header, *attention, problem.rule.scale, iterations, weight, inverse, out
        )
        return self._from_numpy(out)

    def _view(self, x: Array | None, dtype: np.dtype[Any]) -> Array:
        if x is None:
            return None
        x = self._to_numpy(x)
        return x if x.dtype == dtype and x.flags.aligned else x.astype(dtype)

    def _results(self, *arrays: Array | None) -> list[Array]:
        return [x if x is None else self._from_numpy(x) for x in arrays]

    def _header(self, q: Array, k: Array, v: Array) -> tuple[list[Any], np.dtype[Any]]:
        """The arguments that every call starts with, and the working dtype."""
        batch, heads, queries, width = q.shape
        _, key_heads, keys, _ = k.shape
        _, value_heads, _, value_width = v.shape
        dtype = _FLOAT64 if q.dtype.itemsize == 8 else _FLOAT32
        # Reading the thread settings would take longer than a small call does.
        small = batch * heads * (queries + keys) * width < _SMALL_CALL
        shape = (batch, heads, key_heads, value_heads, queries, keys, width, value_width)
        return [self._set, dtype.itemsize, 1 if small else self._threads(), *shape], dtype

    def _data(self, problem: Pairwise | Factorised, dtype: np.dtype[Any]) -> list[Array | None]:
        data = [self._view(x, dtype) for x in (problem.q, problem.k, problem.v)]
        return [*data, self._view(problem.key_mask, _BOOL)]

    def _pairwise_arguments(self, problem: Pairwise) -> tuple[list[Any], np.dtype[Any]]:
        arguments, dtype = self._header(problem.q, problem.k, problem.v)
        unbounded = problem.q.shape[2] + problem.k.shape[2]
        for side in (problem.left, problem.right):
            arguments.append(unbounded if side is None else min(side, unbounded))
        arguments += self._data(problem, dtype)
        rule = problem.rule
        if isinstance(rule, DotProduct):
            arguments += (_DOT_PRODUCT, rule.scale, self._view(rule.alibi, dtype))
            return arguments, dtype

        arguments.append(_STUDENT if rule.student else _GAUSSIAN)
        arguments.append(self._view(rule.noise, dtype))
        for x in (rule.omega, rule.key_times, rule.query_times):
            arguments.append(self._view(x, _FLOAT64))
        arguments += (rule.rotate_values, self._far_field)
        return arguments, dtype

    def _factorised_arguments(self, problem: Factorised) -> tuple[list[Any], np.dtype[Any], int]:
        """Also gives the most segments that the kernel may cut a head into."""
        arguments, dtype = self._header(problem.q, problem.k, problem.v)
        threads, batch, heads = arguments[2:5]
        segments = -(-4 * threads // (batch * heads))
        arguments += (problem.causal, segments, *self._data(problem, dtype))
        if problem.filter is None:
            arguments.append(None)
        else:
            s, theta, recurrence = problem.filter
            steps = np.array(recurrence, _FLOAT64).reshape(-1, 3)
            arguments += (self._view(s, dtype), len(steps), self._view(theta, dtype), steps)
        return arguments, dtype, segments


def _data_gradients(problem: Pairwise | Factorised, dtype: np.dtype[Any]) -> list[Array]:
    """Room for the gradients of q, k and v, each with all the query heads."""
    leading = problem.q.shape[:2]
    return [np.empty((*leading, *x.shape[2:]), dtype) for x in (problem.q, problem.k, problem.v)]
