"""The launches of the factorised engine for packed documents. They work in float32."""

import math

from arrayattn_backends.metal import programs
from arrayattn_backends.metal.launch import Launcher, Shape, groups_for
from arrayattn_backends.problems import Array, Factorised, FactorisedGradients, Summary

_LANES_A_COLUMN = 8  # in documents.metal


class Documents:
    """A problem, with its keys weighed."""

    def __init__(self, launch: Launcher, problem: Factorised, width: int) -> None:
        self.launch, self.problem, self.programs = launch, problem, programs.factors(width)
        xp, shape = launch.xp, tuple(problem.k.shape)
        self.common = dict(zip(("batch", "heads", "tokens", "width"), problem.q.shape, strict=True))
        self.sharing = self.common["sharing"] = problem.q.shape[1] // shape[1]
        self.common["stops"] = problem.segments and problem.segments.stop
        self.v = launch.cast(problem.v, xp.float32)
        if problem.key_mask is not None:
            self.v = xp.where(problem.key_mask[:, None, :, None], self.v, 0.0)

        values = {"heads": shape[1], "is_linear": problem.filter is None, "k": problem.k}
        values["key_mask"] = problem.key_mask
        self.weights, self.slopes, self.peaks, self.totals = launch(
            self.programs.right,
            groups_for(shape[0] * shape[1] * shape[3]),
            self.common | values,
            zeroed=False,
            **dict.fromkeys(("weights", "slopes", "peaks", "totals"), shape),
        )

    def forward(self) -> tuple[Array, Summary]:
        (left,) = self._left(None, left=self.problem.q.shape)
        out, k = self._read(left, self.weights, self.v), self.problem.k
        shape, xp = (*k.shape[:2], k.shape[3], self.v.shape[3]), self.launch.xp
        # A packed row's summary has no meaning.
        blanks = (shape[:3], shape[:3], shape)
        return out, Summary(
            *(xp.zeros(x, dtype=xp.float32, device=self.launch.device) for x in blanks)
        )

    def backward(self, cotangent: Array) -> FactorisedGradients:
        xp, problem, shape = self.launch.xp, self.problem, self.problem.q.shape
        cotangent = self.launch.cast(cotangent, xp.float32)
        d_left = self._read(cotangent, self.v, self.weights)
        shapes = dict.fromkeys(("left", "dq", "d_totals"), shape)
        if problem.filter is not None:
            shapes |= {"ds": shape, "d_theta": (*shape[:3], problem.filter.theta.shape[1])}
        left, dq, d_totals, *of_filter = self._left(d_left, **shapes)

        dv = self._read(self.weights, left, cotangent, backward=True)
        d_weights = self._read(self.v, cotangent, left, extra=d_totals, backward=True)
        grouped = xp.reshape(d_weights, (shape[0], -1, self.sharing, *shape[2:]))
        dk = xp.sum(grouped, axis=2) * self.slopes
        data = [self.launch.cast(x, problem.q.dtype) for x in (dq, dk, dv, *of_filter[:1])]
        return FactorisedGradients(*data, *(xp.sum(x, axis=2) for x in of_filter[1:]))

    def _left(self, d_left: Array | None, **shapes: Shape) -> list[Array]:
        xp, q = self.launch.xp, self.problem.q
        values = {"q": q, "peaks": self.peaks, "totals": self.totals, "d_left": d_left, "terms": 0}
        if self.problem.filter is not None:
            s, theta, recurrence = self.problem.filter
            # The kernel takes one step more than it uses.
            steps = [*recurrence, (0.0, 0.0, 0.0)]
            steps = xp.asarray(steps, dtype=xp.float32, device=self.launch.device)
            values |= {"s": s, "theta": theta, "recurrence": steps, "terms": theta.shape[1]}
        groups = groups_for(32 * math.prod(q.shape[:3]))
        return self.launch(self.programs.left, groups, self.common | values, zeroed=False, **shapes)

    def _read(self, reader: Array, inner: Array, outer: Array, **more: Array) -> Array:
        (batch, heads, tokens, _), widths = self.problem.q.shape, (inner.shape[3], outer.shape[3])
        values = {"reader": reader, "inner": inner, "outer": outer, "backward": False}
        values |= {"inner_width": widths[0], "outer_width": widths[1]}
        return self.launch(
            self.programs.documents,
            batch * heads * groups_for(_LANES_A_COLUMN * widths[1]),
            self.common | values | more,
            out=(batch, heads, tokens, widths[1]),
        )[0]
