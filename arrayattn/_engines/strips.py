"""The pairwise engine for a backend that compiles loops: one step, repeated over strips of queries.

The program is then the same size at every length. Each strip meets all the keys.
"""

from typing import Any

from arrayattn._engines import pairwise
from arrayattn._engines.arrays import working_dtype
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Gradients,
    Pairwise,
    gradient_shapes,
)
from arrayattn_backends.protocols import Backend

_STRIP_SCORES, _FEWEST_ROWS = 2**19, 32


class _Strips:
    """All have one height, so the last goes back over rows of the one before."""

    def __init__(self, backend: Backend, problem: Pairwise) -> None:
        self.xp, self.problem = backend.xp, problem
        batch, heads, self.queries, _ = problem.q.shape
        scores = _STRIP_SCORES * (32 if backend.on_accelerator(problem.q) else 1)
        self.height = max(scores // max(batch * heads * problem.k.shape[2], 1), _FEWEST_ROWS)
        self.are_many = self.height < self.queries
        self.starts = self.xp.arange(0, self.queries, self.height, dtype=backend.index_dtype)

    def rows(self, start: Array) -> Array:
        return self.xp.minimum(start, self.queries - self.height) + self.xp.arange(self.height)

    def cut(self, x: Array | None, rows: Array, axis: int = 2) -> Array | None:
        return x if x is None or x.shape[axis] == 1 else self.xp.take(x, rows, axis=axis)

    def part(self, rows: Array) -> Pairwise:
        problem = self.problem
        named = zip(problem.formula.operands, problem.operands, strict=True)
        return problem._replace(
            q=self.cut(problem.q, rows),
            operands=tuple(
                self.cut(x, rows) if by_query(kind, x) else x for (_, kind, _), x in named
            ),
            query_start=problem.query_start + rows[:1],
            mask=self.cut(problem.mask, rows),
            query_times=self.cut(problem.query_times, rows, axis=1),
        )

    def joined(self, stacked: Array) -> Array:
        """(strips, B, H, height, ...) → (B, H, Nq, ...)."""
        xp, whole = self.xp, (stacked.shape[0] - 1) * self.height
        earlier = xp.moveaxis(stacked[:-1], 0, 2)
        earlier = xp.reshape(earlier, (*earlier.shape[:2], whole, *earlier.shape[4:]))
        return xp.concat([earlier, stacked[-1][:, :, whole - self.queries :]], axis=2)


def by_query(kind: str, operand: Array) -> bool:
    return kind in ("query", "pair") and operand.shape[2] > 1


def forward(backend: Backend, problem: Pairwise, traced: bool) -> Attended:
    strips = _Strips(backend, problem)
    if not strips.are_many:
        return pairwise.forward(backend, problem, traced)

    def step(_: None, start: Array) -> tuple[None, Attended]:
        return None, pairwise.forward(backend, strips.part(strips.rows(start)), traced)

    return Attended(*map(strips.joined, backend.scan(step, None, strips.starts)[1]))


def backward(
    backend: Backend, problem: Pairwise, attended: Attended, cotangents: Cotangents, traced: bool
) -> Gradients:
    xp, strips = backend.xp, _Strips(backend, problem)
    if not strips.are_many:
        return pairwise.backward(backend, problem, attended, cotangents, traced)
    named = zip(problem.formula.operands, problem.operands, strict=True)
    joined = {"q", "query_times", *(name for (name, kind, _), x in named if by_query(kind, x))}
    shapes = gradient_shapes(problem, cotangents.wanted)

    def step(sums: Gradients, start: Array) -> tuple[Gradients, Gradients]:
        rows = strips.rows(start)
        is_new, d_lse = rows >= start, strips.cut(cotangents.lse, rows)
        own = Cotangents(
            xp.where(is_new[:, None], strips.cut(cotangents.out, rows), 0.0),
            None if d_lse is None else xp.where(is_new, d_lse, 0.0),
            cotangents.wanted,
        )
        results = Attended(*(strips.cut(x, rows) for x in attended))
        found = pairwise.backward(backend, strips.part(rows), results, own, traced)
        return {name: x + found.pop(name, 0.0) for name, x in sums.items()}, found

    dtype: Any = working_dtype(xp, problem.q.dtype)
    zeros = {
        name: xp.zeros(shape, dtype=dtype) for name, shape in shapes.items() if name not in joined
    }
    sums, stacked = backend.scan(step, zeros, strips.starts)
    gradients: Gradients = sums | {name: strips.joined(x) for name, x in stacked.items()}
    return gradients
