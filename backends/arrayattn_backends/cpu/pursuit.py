"""Hands RPC's steps to src/pursuit_binding.cpp.

One call runs every iteration. With `segments`, `dropout` or gradients of over 32 iterations, Python
alternates the step and the pairwise kernel instead. An unmasked head of up to 256 tokens keeps its
symmetric logits, which leaves 1.5 of the forward's 2 products and 3.5 of the backward's 5.
"""

from collections.abc import Sequence

import numpy as np

from arrayattn_backends.cpu import extension
from arrayattn_backends.cpu.binding import Arguments, Binding, Dtype
from arrayattn_backends.cpu.program import program
from arrayattn_backends.problems import Array, Pursued, Pursuit

_MOST_KEPT = 32  # iterations, since a call takes only so many arrays
_KEPT_NAMES = [f"kept{place}" for place in range(5 * _MOST_KEPT)]


class PursuitBinding(Binding):
    most_kept_iterations = _MOST_KEPT

    def pursuit_forward(self, problem: Pursuit) -> tuple[Array, Array]:
        arguments, dtype = self._pursuit_arguments(problem)
        cleaned = arguments["cleaned"] = np.empty(problem.k.shape, dtype)
        pending = arguments["next"] = np.empty(problem.k.shape, dtype)
        extension.native.pursuit(arguments)
        return self._from_numpy(cleaned), self._from_numpy(pending)

    def pursuit_backward(self, problem: Pursuit, d_cleaned: Array, d_next: Array | None) -> Pursuit:
        arguments, dtype = self._pursuit_arguments(problem)
        arguments["d_cleaned"] = self._view(d_cleaned, dtype)
        arguments["d_next"] = self._view(d_next, dtype)
        room = [x if x is None else np.empty(x.shape, dtype) for x in problem]
        arguments["d_k"], arguments["d_low"], arguments["d_pending"], arguments["d_threshold"] = (
            room
        )
        extension.native.pursuit(arguments)
        return Pursuit(*self._results(*room))

    def pursuit_output(self, problem: Pursued) -> Array:
        arguments, dtype = self._rpc_arguments(problem, None)
        out = arguments["out"] = np.empty(arguments["k"].shape, dtype)
        extension.native.rpc(arguments)
        return self._from_numpy(out)

    def pursuit_kept(self, problem: Pursued) -> list[Array]:
        arguments, dtype = self._rpc_arguments(problem, None)
        like_k = arguments["k"].shape
        shapes = (like_k, like_k, like_k[:3], like_k[:3], like_k) * problem.iterations
        kept = [np.empty(shape, dtype) for shape in shapes]
        arguments.update(zip(_KEPT_NAMES, kept, strict=False))
        extension.native.rpc(arguments)
        return self._results(*kept)

    def pursuit_gradients(
        self, problem: Pursued, kept: Sequence[Array], cotangent: Array
    ) -> list[Array]:
        arguments, dtype = self._rpc_arguments(problem, frozenset("qkv"))
        arguments.update(zip(_KEPT_NAMES, (self._view(x, dtype) for x in kept), strict=False))
        arguments["cotangent"] = self._view(cotangent, dtype)
        d_k = arguments["d_k"] = np.empty(arguments["k"].shape, dtype)
        d_v = arguments["d_v"] = np.empty(arguments["k"].shape, dtype)
        extension.native.rpc(arguments)
        return self._results(d_k, d_v)

    def _rpc_arguments(
        self, problem: Pursued, wanted: frozenset[str] | None
    ) -> tuple[Arguments, Dtype]:
        attention = problem.attention
        arguments, dtype = self._start(None, attention.k, attention.v, attention.key_mask)
        arguments["causal"], arguments["scale"] = attention.right == 0, attention.scale
        arguments["program"] = program(attention.formula, wanted).words
        arguments["iterations"], arguments["weight"], arguments["inverse"] = problem[1:]
        return arguments, dtype

    def _pursuit_arguments(self, problem: Pursuit) -> tuple[Arguments, Dtype]:
        arguments, dtype = self._start(None, problem.k, None, None)
        arguments["low"] = self._view(problem.low, dtype)
        arguments["pending"] = self._view(problem.pending, dtype)
        arguments["threshold"] = self._view(problem.threshold, dtype)
        return arguments, dtype
