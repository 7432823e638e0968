"""The engines' implementations in Python, each with a kernel's interface."""

import math

from arrayattn._engines import factorised, pairwise
from arrayattn._engines.arrays import lowest, repeat_heads, working_dtype
from arrayattn._engines.rules import DotProductRule
from arrayattn._engines.tiles import Tiling, join
from arrayattn_backends.problems import (
    Array,
    Attended,
    DotProduct,
    Factorised,
    FactorisedGradients,
    Pairwise,
    PairwiseGradients,
    Summary,
)
from arrayattn_backends.protocols import Backend


class Portable:
    """The array-API code, which takes every problem."""

    name = "portable"

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def refusal(self, problem: Pairwise | Factorised) -> str | None:
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        return pairwise.forward(self.backend, problem)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangent: Array
    ) -> PairwiseGradients:
        return pairwise.backward(self.backend, problem, attended, cotangent)

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        return factorised.forward(self.backend, problem)

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        return factorised.backward(self.backend, problem, summary, cotangent)


class Blank(Portable):
    """The results of having no keys: right for empty axes, and the right shapes for anything."""

    def _zeros(self, like: Array, *shape: int) -> Array:
        xp, device = self.backend.xp, self.backend.device(like)
        return xp.zeros(shape, dtype=working_dtype(xp, like.dtype), device=device)

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        q = problem.q
        out = self._zeros(q, *q.shape[:3], problem.v.shape[3])
        return Attended(out, self._zeros(q, *q.shape[:3]), self._zeros(q, *q.shape[:3]))

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangent: Array
    ) -> PairwiseGradients:
        rule = problem.rule
        if isinstance(rule, DotProduct):
            extras = (rule.bias, rule.alibi, None, None)
        else:
            extras = (None, None, rule.noise, rule.omega)
        zeros = [x if x is None else self.backend.xp.zeros_like(x) for x in (*problem[:3], *extras)]
        return PairwiseGradients(*zeros)

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        q, (batch, heads, _, width), value_width = problem.q, problem.k.shape, problem.v.shape[3]
        total = self._zeros(q, batch, heads, width)
        values = self._zeros(q, batch, heads, width, value_width)
        summary = Summary(total + lowest(self.backend.xp, total.dtype), total, values)
        return self._zeros(q, *q.shape[:3], value_width), problem.past or summary

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        arrays = (*problem[:3], *(problem.filter[:2] if problem.filter else ()))
        return FactorisedGradients(*(self.backend.xp.zeros_like(x) for x in arrays))


class Builtin(Portable):
    """MLX's own attention for the forward, in strips of queries so that memory stays linear."""

    name = "mx.fast"

    def refusal(self, problem: Pairwise | Factorised) -> str | None:
        if not isinstance(problem, Pairwise) or not isinstance(problem.rule, DotProduct):
            return "mx.fast has softmax attention only, which serves RPC and Scaled too"
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        backend, xp, attend = self.backend, self.backend.xp, self.backend.builtin_attention
        assert attend is not None
        assert isinstance(problem.rule, DotProduct)
        rule, tiling = DotProductRule(backend, problem, problem.rule), Tiling(backend, problem)
        heads = math.lcm(rule.k.shape[1], rule.v.shape[1])
        k, v = repeat_heads(xp, rule.k, heads), repeat_heads(xp, rule.v, heads)
        strips: list[Array] = []
        for rows in tiling.rows:
            (q,) = backend.after([rule.q[:, :, rows, :]], strips[-1:])
            columns = tiling.reach(rows)
            if columns.start == columns.stop:
                strips.append(xp.zeros((*q.shape[:3], v.shape[3]), dtype=q.dtype))
                continue
            tile = tiling.tile(rows, columns, strips[-1:])
            mask = allowed = tiling.allowed(tile)
            if (addend := rule.addend(tile)) is not None:
                mask = addend if allowed is None else xp.where(allowed, addend, -math.inf)
                allowed = mask != -math.inf
            if mask is not None:
                mask = xp.broadcast_to(mask, (*mask.shape[:-2], *tile.shape))
            out = attend(q, k[:, :, columns, :], v[:, :, columns, :], 1.0, mask)
            if allowed is not None:  # MLX gives a query with no key the mean of the values
                out = xp.where(xp.any(allowed, axis=-1, keepdims=True), out, 0.0)
            strips.append(out)
        # It reports no statistics, so the backward finds them again.
        unknown = xp.full(problem.q.shape[:3], math.nan, dtype=rule.q.dtype)
        return Attended(join(xp, strips, 2), unknown, unknown)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangent: Array
    ) -> PairwiseGradients:
        return super().pairwise_backward(problem, super().pairwise_forward(problem), cotangent)
