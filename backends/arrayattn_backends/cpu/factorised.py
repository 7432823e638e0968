"""Hands the factorised engine's problems to src/factorised_binding.cpp."""

import numpy as np

from arrayattn_backends.cpu import extension
from arrayattn_backends.cpu.binding import (
    FLOAT64,
    INT32,
    Arguments,
    Binding,
    Dtype,
    add_data_gradients,
)
from arrayattn_backends.problems import Array, Factorised, FactorisedGradients, Summary


class FactorisedBinding(Binding):
    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        arguments, dtype = self._factorised_arguments(problem)
        batch, key_heads, _, width = arguments["k"].shape
        features, value_width = (batch, key_heads, width), arguments["v"].shape[3]
        out = arguments["out"] = np.empty((*arguments["q"].shape[:3], value_width), dtype)
        peak = arguments["peak"] = np.empty(features, dtype)
        total = arguments["total"] = np.empty(features, dtype)
        values = arguments["values"] = np.empty((*features, value_width), dtype)
        extension.native.factorised(arguments)
        return self._from_numpy(out), Summary(*self._results(peak, total, values))

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        arguments, dtype = self._factorised_arguments(problem)
        saved = [self._view(x, dtype) for x in (cotangent, *summary)]
        arguments["cotangent"], arguments["peak"], arguments["total"], arguments["values"] = saved
        q, k, v = add_data_gradients(arguments, dtype)
        s = theta = None
        if problem.filter is not None:
            shape = (arguments["most_runs"], *q.shape[:2], problem.filter.theta.shape[1])
            s = arguments["d_s"] = np.empty(q.shape, dtype)
            theta = arguments["d_theta"] = np.zeros(shape, dtype)
        extension.native.factorised(arguments)
        return FactorisedGradients(*self._results(q, k, v, s, theta))

    def _factorised_arguments(self, problem: Factorised) -> tuple[Arguments, Dtype]:
        arguments, dtype = self._start(problem.q, problem.k, problem.v, problem.key_mask)
        batch, heads, _, _ = arguments["q"].shape
        arguments["most_runs"] = -(-4 * arguments["threads"] // (batch * heads))
        if problem.segments is not None:
            arguments["stops"] = self._view(problem.segments.stop, INT32)
            arguments["most_runs"] *= 2 * heads // problem.k.shape[1]
        if problem.filter is not None:
            s, theta, recurrence = problem.filter
            arguments["s"], arguments["theta"] = self._view(s, dtype), self._view(theta, dtype)
            arguments["recurrence"] = np.array(recurrence, FLOAT64).reshape(-1, 3)
        return arguments, dtype
