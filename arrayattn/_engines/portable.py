"""The engines' implementations in Python, each with a kernel's interface."""

from arrayattn._engines import factorised, pairwise, recurrent, strips
from arrayattn._engines.arrays import lowest, working_dtype
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Factorised,
    FactorisedGradients,
    Gradients,
    Pairwise,
    Recurrent,
    StateCotangents,
    Summary,
)
from arrayattn_backends.protocols import Backend, UsualTraits
from arrayattn_backends.skipping.live import LiveTiles
from arrayattn_backends.tiles import repeat_heads


class Portable(UsualTraits):
    """The array-API code, which takes every problem. If `traced`, autodiff is following it."""

    name, engines = "portable", (Pairwise, Recurrent, Factorised)

    def __init__(self, backend: Backend, traced: bool = False) -> None:
        self.backend, self.traced = backend, traced
        self._pairwise = strips if backend.compiles_loops else pairwise

    def refusal(self, problem: Pairwise | Recurrent | Factorised) -> str | None:
        return None

    def pairwise_forward(self, problem: Pairwise) -> Attended:
        attended: Attended = self._pairwise.forward(self.backend, problem, self.traced)
        return attended

    def live_tiles(self, problem: Pairwise) -> LiveTiles:
        return pairwise.live_tiles(self.backend, problem, self.traced)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        found: Gradients = self._pairwise.backward(
            self.backend, problem, attended, cotangents, self.traced
        )
        return found

    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, recurrent.State]:
        return recurrent.forward(self.backend, problem, self.traced)

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients:
        return recurrent.backward(self.backend, problem, cotangents, self.traced)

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
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        return {}

    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, recurrent.State]:
        (batch, _, length, width), heads = problem.v.shape, problem.state_heads
        state = problem.initial or recurrent.empty_state(self.backend, problem, heads)
        last = tuple(repeat_heads(self.backend.xp, x, heads) + 0.0 for x in state)
        return self._zeros(problem.q, batch, problem.heads, length, width), last

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients:
        return {} if cotangents.state is None else {"initial_state": cotangents.state + 0.0}

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        q, (batch, heads, _, width), value_width = problem.q, problem.k.shape, problem.v.shape[3]
        total = self._zeros(q, batch, heads, width)
        values = self._zeros(q, batch, heads, width, value_width)
        summary = Summary(total + lowest(self.backend.xp, total.dtype), total, values)
        return self._zeros(q, *q.shape[:3], value_width), summary

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients:
        arrays = (*problem[:3], *(problem.filter[:2] if problem.filter else ()))
        return FactorisedGradients(*(self.backend.xp.zeros_like(x) for x in arrays))
