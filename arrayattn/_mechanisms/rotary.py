"""Rotary position embedding (Su et al. 2021, arXiv 2104.09864)."""

import math
from dataclasses import dataclass

import numpy as np

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.call import Call, Operation, Results
from arrayattn._calls.operands import add_times, refuse_wrapped_times
from arrayattn._calls.options import TINY, choice, number
from arrayattn._calls.public import mechanism
from arrayattn._engines.arrays import cast, hide, widen
from arrayattn._engines.documents import key_indices
from arrayattn._engines.rotation import angle_gradient, rotate
from arrayattn._engines.times import distant_phases, phases, whole_times
from arrayattn._mechanisms.clock import by_part
from arrayattn._routing.choice import choose_tokenwise, tokenwise_impl
from arrayattn_backends.problems import Array, Cotangents, Gradients, Rotation
from arrayattn_backends.protocols import Arrays, Backend

PAIRINGS = ("halves", "adjacent")


@mechanism
def rope(
    x: Array,
    *,
    positions: Array | None = None,
    base: float = 10000.0,
    pairing: str = "halves",
    segments: Array | None = None,
    impl: str = "auto",
) -> Checked:
    """Turn feature pair c of each token by position·base^(−2c/D).

    Args:
        x: (..., H, N, D), with D even.
        positions: (..., N), with no head axis; 0, 1, 2, ... by default. They may be integer or
            float64 whatever the dtype of x, and a NumPy array on any backend. Floats have a
            gradient.
        pairing: "halves" pairs feature c with c + D/2, and "adjacent" pairs 2c with 2c + 1.
        segments: as in `softmax_attention`. The default positions restart in each document.
        impl: as in `softmax_attention`. The only kernel is for NumPy, torch and MLX on a CPU.
    """
    return _check(x, "positions", positions, None, 1.0, base, pairing, segments, impl)


@mechanism
def rope_in_layer(
    x: Array,
    *,
    times: Array | None,
    key_mask: Array | None,
    time_scale: float,
    base: float,
    pairing: str,
    segments: Array | None = None,
) -> Checked:
    """`rope` at times/time_scale, ignoring padding's times."""
    return _check(x, "times", times, key_mask, time_scale, base, pairing, segments, "auto")


def _check(
    x: Array,
    name: str,
    positions: Array | None,
    key_mask: Array | None,
    unit: float,
    base: float,
    pairing: str,
    segments: Array | None,
    impl: str,
) -> Checked:
    arguments = Arguments(x=x)
    arguments.require_pairs("x", "rope turns pairs of features")
    add_times(arguments, "times", positions, "x", name)
    arguments.key_mask(key_mask, "x")
    arguments.segments(segments, "x")
    if positions is not None:
        refuse_wrapped_times(arguments)
    adjacent = choice("pairing", pairing, PAIRINGS) == "adjacent"
    rotary = Rotary(number("base", base, above=TINY), adjacent, unit)
    return arguments.checked(rotary, tokenwise_impl(arguments.backend, impl))


def _rotated(backend: Backend, problem: Rotation) -> Array:
    xp, x, omega = backend.xp, widen(backend.xp, problem.x), problem.omega[None, :]
    if backend.widest_float(x) == xp.float64 and not backend.owns(omega):
        omega = backend.from_numpy(omega, x)
    if problem.positions is None:
        indices = key_indices(backend, problem.segments, x.shape[2], x)
        cos, sin = phases(backend, whole_times(backend, indices, x), omega, x.dtype)
    else:
        cos, sin = distant_phases(backend, problem.positions, omega, x.dtype)
    return rotate(xp, x, cos, sin, adjacent=problem.adjacent)


@dataclass(frozen=True)
class Rotary(Operation):
    base: float
    adjacent: bool
    unit: float

    def _frequencies(self, backend: Backend, x: Array) -> Array:
        """An accelerator with float64 makes them, since a copy would stall it."""
        there = backend.on_accelerator(x) and backend.widest_float(x) == backend.xp.float64
        maker, device = (backend.xp, backend.device(x)) if there else (np, None)
        pairs = maker.arange(x.shape[3] // 2, dtype=maker.float64, device=device)
        return maker.exp(pairs * (-2 * math.log(self.base) / max(x.shape[3], 1))) / self.unit

    def problem(self, call: Call, arrays: Arrays) -> Rotation:
        x, parts = arrays["x"], arrays.get("times")
        if parts is not None and "key_mask" in arrays:
            parts = call.backend.xp.where(arrays["key_mask"][:, :, None], parts, 0.0)
        segments = call.segments(arrays) if parts is None else None
        return Rotation(x, parts, segments, self._frequencies(call.backend, x), self.adjacent)

    def _turn(self, call: Call, problem: Rotation) -> Array:
        if call.blank or 0 in problem.x.shape:
            return call.backend.xp.zeros_like(problem.x)
        kernel = choose_tokenwise(call.backend, call.impl, problem)[0]
        return kernel.rotate(problem) if kernel else _rotated(call.backend, problem)

    def forward(self, call: Call, arrays: Arrays) -> Results:
        problem = self.problem(call, arrays)
        return [cast(call.backend.xp, self._turn(call, problem), problem.x.dtype)]

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        backend, xp, problem = call.backend, call.backend.xp, self.problem(call, arrays)
        x, omega = problem.x, problem.omega
        dx = self._turn(call, problem._replace(x=cotangents.out, omega=-omega))
        if "times" not in cotangents.wanted or 0 in x.shape:
            return {"x": dx}
        d_angle = angle_gradient(widen(xp, x), widen(xp, dx), adjacent=self.adjacent)
        if not backend.owns(omega):
            omega = backend.from_numpy(omega, x, d_angle.dtype)
        d_angle = hide(xp, d_angle, arrays.get("key_mask"))
        d_times = xp.sum(d_angle * cast(xp, omega, d_angle.dtype), axis=(1, 3))
        return {"x": dx, "times": by_part(backend, arrays["times"], d_times[:, :, None])}
