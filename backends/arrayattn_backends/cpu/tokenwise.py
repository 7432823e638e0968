"""Hands RoPE and AGF's penalty to src/tokenwise_binding.cpp."""

import numpy as np

from arrayattn_backends.cpu import extension
from arrayattn_backends.cpu.binding import FLOAT64, INT32, Arguments, Binding, Dtype, aligned
from arrayattn_backends.problems import Array, Rotation, SoftmaxFactor


class TokenwiseBinding(Binding):
    def tokenwise_refusal(self) -> str | None:
        return extension.absence()

    def rotate(self, problem: Rotation) -> Array:
        arguments, dtype = self._start(None, problem.x, None, None)
        if problem.positions is not None:
            arguments["positions"] = self._view(problem.positions, FLOAT64)
        else:
            first = 0 if problem.segments is None else self._to_numpy(problem.segments.first)
            arguments["positions"] = (np.arange(float(problem.x.shape[2]))[None] - first)[..., None]
        arguments["omega"], arguments["adjacent"] = problem.omega, problem.adjacent
        out = arguments["out"] = aligned(problem.x.shape, dtype)
        extension.native.rotary(arguments)
        return self._from_numpy(out)

    def gram_forward(self, problem: SoftmaxFactor) -> Array:
        arguments, dtype = self._gram_arguments(problem)
        excess = arguments["excess"] = np.empty(problem.x.shape[:2], dtype)
        extension.native.gram(arguments)
        return self._from_numpy(excess)

    def gram_backward(self, problem: SoftmaxFactor, d_excess: Array) -> Array:
        arguments, dtype = self._gram_arguments(problem)
        arguments["d_excess"] = self._view(d_excess, dtype)
        d_x = arguments["d_x"] = np.empty(problem.x.shape, dtype)
        extension.native.gram(arguments)
        return self._from_numpy(d_x)

    def _gram_arguments(self, problem: SoftmaxFactor) -> tuple[Arguments, Dtype]:
        arguments, dtype = self._start(None, problem.x, None, problem.key_mask)
        arguments["over_tokens"] = problem.over_tokens
        if problem.segments is not None:
            arguments["stops"] = self._view(problem.segments.stop, INT32)
        return arguments, dtype
