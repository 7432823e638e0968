"""Robust Filter Attention (Racioppo 2025, arXiv 2509.04154).

Tokens are noisy measurements of a damped rotation. Each key is carried to the query's time, and
weighed by how well it then predicts the query. The score rule is in `_engines.robust_filter`.
"""

from dataclasses import dataclass

from arrayattn._arguments import Arguments
from arrayattn._cache import Cache
from arrayattn._call import Call, mechanism
from arrayattn._dynamics import Dynamics, as_dynamics
from arrayattn._engines.arrays import cast, nonzero, repeat_heads, softplus, sum_to, widen
from arrayattn._engines.robust_filter import far_logit, per_head
from arrayattn._engines.rotation import rotate
from arrayattn._engines.times import elapsed, first_unmasked, phases, positions
from arrayattn._operation import Arrays, Operation
from arrayattn._options import band, choice, flag
from arrayattn._routing import Engines
from arrayattn_backends.problems import Array, Attended, Pairwise, RobustFilter

WEIGHTS = ("student", "gaussian")
_SCALAR_NAMES = [f"dynamics.{field}" for field in Dynamics._fields[1:]]


@mechanism
def rfa_attention(
    q: Array,
    k: Array,
    v: Array,
    dynamics: Dynamics,
    *,
    times: Array | None = None,
    query_times: Array | None = None,
    weight: str = "student",
    rotate_values: bool = True,
    causal: bool = False,
    key_mask: Array | None = None,
    mask: Array | None = None,
    window: tuple[int, int] | None = None,
    impl: str = "auto",
) -> Call:
    """Filter the values under `dynamics`. Adjacent features are d = D/2 complex channels.

        q̃ = q·exp(−iωt), likewise k̃ and ṽ        Δ = |t_i − t_j|        E = exp(−μΔ)
        Σ = σ²·(1 − E²)/(2μ) + η²·E² + γ²          R² = ‖q̃_i − E·k̃_j‖²
        logit = τ·(−log Σ − (ν + d)/d·log(1 + R²/(νΣ)))
        out_i = exp(iωt_i)·Σ_j softmax_j(logit)·E·ṽ_j

    Distant keys keep their share of the softmax but add no value, so a damped head's output shrinks
    as the sequence grows. Give long streams a `window`.

    Args:
        dynamics: see `Dynamics` and `rfa_dynamics`.
        times: (..., Nk), with no head axis; 0, 1, 2, ... by default. They may be irregular, tied or
            unsorted, since `causal` and `window` go by position. They may be integer or float64
            whatever the data's dtype, and a NumPy array on any backend. They have no gradient.
            A padded token's time is ignored: as a query it stands at the first unmasked time.
        query_times: (..., Nq), to forecast at other times than the last Nq of `times`.
        weight: "gaussian" replaces the logit's second term by R²/(νΣ).
        rotate_values: False leaves the values unrotated, and their width free.

    The other arguments are those of `softmax_attention`.
    """
    arguments = Arguments(q=q, k=k, v=v)
    arguments.require_keys_and_values()
    arguments.require_pairs("q", "RFA reads adjacent features as complex numbers")
    if flag("rotate_values", rotate_values) and v.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"v has width {v.shape[-1]}; expected q's {q.shape[-1]}, unless rotate_values=False"
        )
    if query_times is None and arguments.length("q") > arguments.length("k"):
        raise ValueError(
            f"q has {arguments.length('q')} tokens and k only {arguments.length('k')}, so the "
            "queries cannot take the last of the keys' times: give query_times"
        )
    omega, *scalars = as_dynamics("dynamics", dynamics)
    arguments.per_head("dynamics.omega", omega, (q.shape[-1] // 2,), shared=False, exact=True)
    for name, scalar in zip(_SCALAR_NAMES, scalars, strict=True):
        arguments.per_head(name, scalar)
    arguments.times("times", times, "k")
    arguments.times("query_times", query_times, "q")
    arguments.key_mask(key_mask)
    arguments.per_pair("mask", mask, "bool")
    student = choice("weight", weight, WEIGHTS) == "student"
    return Call(Rfa(student, bool(rotate_values), *band(causal, window)), arguments, impl)


@dataclass(frozen=True)
class Rfa(Operation):
    student: bool
    rotate_values: bool
    left: int | None
    right: int | None

    differentiable = 10
    has_far_field = True

    def _times(
        self, engines: Engines, arrays: Arrays, start: int = 0, origin: Array | None = None
    ) -> tuple[Array, Array]:
        """The keys' and the queries' times since `origin`, by default the first unmasked one."""
        xp, (q, k, *_, times, query_times, key_mask, _) = engines.xp, arrays
        if times is None:
            key_times = positions(engines.backend, start, start + k.shape[2], q)
        else:
            origin = first_unmasked(xp, times, key_mask) if origin is None else origin
            key_times = elapsed(xp, times, origin, key_mask)
        if query_times is not None:
            return key_times, elapsed(xp, query_times, origin)
        extra = k.shape[2] - q.shape[2]
        return key_times, key_times[:, extra:, :] if extra else key_times

    def problem(self, engines: Engines, arrays: Arrays) -> Pairwise:
        q, k, v, omega, *noise, times, query_times, key_mask, mask = arrays
        is_regular = times is None and query_times is None
        both_times = (None, None) if is_regular else self._times(engines, arrays)
        noise_rows = engines.xp.stack(noise)
        rule = RobustFilter(noise_rows, omega, self.student, self.rotate_values, *both_times)
        return Pairwise(q, k, v, rule, self.left, self.right, key_mask, mask)

    def forward(self, engines: Engines, arrays: Arrays) -> Arrays:
        return engines.pairwise(self.problem(engines, arrays))

    def backward(self, engines: Engines, arrays: Arrays, results: Arrays, d_out: Array) -> Arrays:
        d = engines.pairwise_backward(self.problem(engines, arrays), Attended(*results), d_out)
        assert d.noise is not None
        noise = sum_to(engines.xp, d.noise, tuple(d.noise.shape[-2:]))
        return d.q, d.k, d.v, d.omega, *(noise[row, :] for row in range(6))

    def decode(self, engines: Engines, arrays: Arrays, cache: Cache) -> Array:
        """The cache holds keys and values already rotated, so each is turned only once."""
        xp, backend = engines.xp, engines.backend
        q, k, v, omega, *noise, times, query_times, new_mask, _ = arrays
        if cache.horizon is not None and self.left is not None:
            raise ValueError("give a window or a horizon, not both")
        keep = self.left if cache.horizon is None else cache.horizon
        origin = None if times is None else _origin(engines, cache, times, new_mask, q.shape[0])
        key_times, at = self._times(engines, arrays, cache.length, origin)

        dtype, heads = q.dtype, q.shape[1]
        q, k, v = widen(xp, q), widen(xp, k), widen(xp, v)
        key_cos, key_sin = cos, sin = phases(backend, key_times, omega, q.dtype)
        if query_times is not None:
            cos, sin = phases(backend, at, omega, q.dtype)
        q, k = rotate(xp, q, cos, -sin), rotate(xp, repeat_heads(xp, k, heads), key_cos, -key_sin)
        if self.rotate_values:
            v = rotate(xp, repeat_heads(xp, v, heads), key_cos, -key_sin)
        k, v = cache.extend(backend, "k", k, keep), cache.extend(backend, "v", v, keep)
        key_mask = cache.extend_mask(backend, new_mask, k, keep)

        rule = RobustFilter(xp.stack(noise), None, self.student, False)
        if times is not None:
            held_times = cache.extend(backend, "times", key_times[:, None, ...], keep)[:, 0, ...]
            rule = rule._replace(key_times=held_times, query_times=at)
        elif query_times is not None:
            stop = cache.length + q.shape[2]
            held_times = positions(backend, stop - k.shape[2], stop, arrays[0])
            rule = rule._replace(key_times=held_times, query_times=at)
        problem = Pairwise(q, k, v, rule, keep, 0, key_mask)
        attended = engines.pairwise(problem)
        out = attended.out
        if cache.horizon is not None:
            out = out * _near_share(engines, cache, problem, rule, attended)
        return cast(xp, rotate(xp, out, cos, sin) if self.rotate_values else out, dtype)


def _origin(
    engines: Engines, cache: Cache, times: Array, key_mask: Array | None, batch: int
) -> Array:
    """Each item's first unmasked time. With left padding it may come in any call."""
    xp, device = engines.xp, engines.backend.device(times)
    if key_mask is None:
        key_mask = xp.ones((batch, times.shape[1]), dtype=xp.bool, device=device)
    origin, started = first_unmasked(xp, times, key_mask), xp.any(key_mask, axis=1)[:, None, None]
    if "origin" in cache.fixed:
        origin = xp.where(cache.fixed["started"], cache.fixed["origin"], origin)
        started = started | cache.fixed["started"]
    cache.fixed.update(origin=origin, started=started)
    return origin


def _near_share(
    engines: Engines, cache: Cache, problem: Pairwise, rule: RobustFilter, near: Attended
) -> Array:
    """The share of the softmax that the keys past the horizon leave to those within it."""
    xp, q, key_mask = engines.xp, problem.q, problem.key_mask
    (batch, _, queries, _), keys = q.shape, problem.k.shape[2]
    assert cache.horizon is not None
    horizon = min(cache.horizon, keys)
    # Counts stay integers, which float32 would stop adding to at 2²⁴.
    like = {"dtype": xp.int32, "device": engines.backend.device(q)}
    real = xp.ones((batch, keys), **like) if key_mask is None else xp.astype(key_mask, xp.int32)
    dropped = cache.fixed.get("dropped", xp.zeros((batch, 1), **like))
    before = xp.concat([dropped, dropped + xp.cumulative_sum(real, axis=1, dtype=xp.int32)], axis=1)
    leaving = keys - horizon
    cache.fixed["dropped"] = before[:, leaving : leaving + 1] + 0
    first_near = xp.arange(keys - queries, keys, device=like["device"]) - horizon
    far_keys = xp.take(before, xp.where(first_near < 0, 0, first_near), axis=1)

    far_count = xp.astype(far_keys, q.dtype)[:, None, :, None]
    logit = far_logit(xp, q, per_head(rule.noise), rule.student)
    log_ratio = logit - near.peak[..., None] + xp.log(nonzero(xp, far_count))
    log_ratio = log_ratio - xp.log(nonzero(xp, near.total[..., None]))
    return xp.where(far_count == 0, 1.0, xp.exp(-softplus(xp, log_ratio)))
