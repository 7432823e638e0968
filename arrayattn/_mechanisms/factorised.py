"""What AGF and linear attention, which are both left·(rightᵀ·v), have in common."""

import math
from dataclasses import dataclass

from arrayattn._calls.cache import Cache
from arrayattn._calls.call import Call, Operation, Results
from arrayattn._engines.arrays import cast, last_tokens, sum_heads
from arrayattn._engines.causal_factors import as_recurrent
from arrayattn_backends.problems import (
    Array,
    Cotangents,
    Factorised,
    Gradients,
    GraphFilter,
    Recurrent,
    StateCotangents,
    Summary,
)
from arrayattn_backends.protocols import Arrays, Backend
from arrayattn_backends.tiles import repeat_heads

_STATE = ("values", "peak", "total")


@dataclass(frozen=True)
class FactorisedOperation(Operation):
    """One call of the factorised engine or, if it is causal, of the recurrent one."""

    causal: bool

    queries = "q"  # their name among the arrays

    def graph_filter(self, arrays: Arrays) -> GraphFilter | None:
        return None

    def _factors(self, call: Call, arrays: Arrays) -> Factorised:
        """With as many key heads as value heads and, if causal or packed, queries as keys."""
        backend, xp, graph_filter = call.backend, call.backend.xp, self.graph_filter(arrays)
        q, k, v, key_mask = arrays[self.queries], arrays["k"], arrays["v"], arrays.get("key_mask")
        if k.shape[1] != v.shape[1]:
            heads = math.lcm(k.shape[1], v.shape[1])
            k, v = repeat_heads(xp, k, heads), repeat_heads(xp, v, heads)
        if (self.causal or "segments" in arrays) and q.shape[2] < k.shape[2]:
            q = _padded(backend, q, k.shape[2])
            if graph_filter is not None:
                graph_filter = graph_filter._replace(s=_padded(backend, graph_filter.s, k.shape[2]))
        elif self.causal and q.shape[2] > k.shape[2]:
            if key_mask is None:
                shape = (k.shape[0], k.shape[2])
                key_mask = xp.ones(shape, dtype=xp.bool, device=backend.device(k))
            k, v = _padded(backend, k, q.shape[2]), _padded(backend, v, q.shape[2])
            key_mask = _padded(backend, key_mask, q.shape[2], axis=1)
        return Factorised(q, k, v, graph_filter, key_mask, call.segments(arrays))

    def problem(self, call: Call, arrays: Arrays) -> Factorised | Recurrent:
        factors = self._factors(call, arrays)
        return as_recurrent(factors) if self.causal else factors

    def _like_queries(self, call: Call, arrays: Arrays, out: Array) -> Array:
        q = arrays[self.queries]
        return cast(call.backend.xp, last_tokens(out, q.shape[2]), q.dtype)

    def forward(self, call: Call, arrays: Arrays) -> Results:
        problem = self.problem(call, arrays)
        if isinstance(problem, Recurrent):
            out, _ = call.kernel(problem).recurrent_forward(problem)
            return [self._like_queries(call, arrays, out)]
        out, summary = call.kernel(problem).factorised_forward(problem)
        return self._like_queries(call, arrays, out), *summary

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        problem = self.problem(call, arrays)
        d_out = _padded(call.backend, cotangents.out, problem.q.shape[2])
        if isinstance(problem, Recurrent):
            # Every gradient, since that is the backward which the CPU kernel has compiled in.
            every = frozenset(x.name for x in problem.formula.operands if x.type == "float")
            start = StateCotangents(d_out, None, every)
            found = call.kernel(problem, every).recurrent_backward(problem, start)
        else:
            summary = Summary(*results[1:])
            found = call.kernel(problem).factorised_backward(problem, summary, d_out)._asdict()
        found = {self.queries if name == "q" else name: x for name, x in found.items()}
        for name, x in found.items():
            if name in cotangents.wanted and name != "theta":
                _, heads, length, _ = arrays[name].shape
                found[name] = sum_heads(call.backend.xp, last_tokens(x, length), heads)
        return found

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        problem = as_recurrent(self._factors(call, arrays))
        if cache.fixed:
            problem = problem._replace(initial=tuple(map(cache.fixed.get, _STATE)))
        out, last = call.kernel(problem).recurrent_forward(problem)
        cache.fixed, cache.summed = dict(zip(_STATE, last, strict=True)), True
        return [self._like_queries(call, arrays, out)]


def _padded(backend: Backend, x: Array, length: int, axis: int = 2) -> Array:
    """With zeros in front."""
    if x.shape[axis] == length:
        return x
    shape = (*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :])
    zeros = backend.xp.zeros(shape, dtype=x.dtype, device=backend.device(x))
    return backend.xp.concat([zeros, x], axis=axis)
