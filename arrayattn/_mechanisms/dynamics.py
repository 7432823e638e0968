"""RFA's parameters: their record, starting values and unconstrained form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arrayattn._calls.data import check_kind
from arrayattn._calls.options import count, flag, is_number, number
from arrayattn._engines.arrays import at_least, softplus, widen, working_dtype
from arrayattn._routing.dispatch import NUMPY, backend_of
from arrayattn_backends.problems import Array

LEAST_QUERY_NOISE = 0.01  # keeps the variance, and so every logit, away from its singularity
_BANK_BASE = 10000.0
_STEADY_VARIANCE = 0.1  # σ²/2μ at the start
_UNDAMPED_NOISE = 1e-6  # σ² where μ = 0
_NEAR_ZERO = 1e-30  # stands in for zero, whose inverse softplus is infinite


class Dynamics(NamedTuple):
    """The linear system that RFA filters, for H heads of d complex channels.

    `omega` has shape (H, d). Each other field has shape (H,), or is a scalar.
    """

    omega: Array  # angular frequency
    mu: Array  # decay rate, ≥ 0
    sigma2: Array  # process noise, ≥ 0
    eta2: Array  # key noise, ≥ 0
    gamma2: Array  # query noise, > 0
    nu: Array  # degrees of freedom, > 0
    tau: Array  # inverse temperature


Dynamics.__module__ = "arrayattn"  # so that a pickle names no private module


def like_array(host: Array, like: Array | None) -> Array:
    """A float64 NumPy array in the library and device of `like`, and in its working dtype.

    In 16 bits, ω would drift in phase along a sequence.
    """
    if like is None:
        return host
    backend = backend_of(like=like)
    check_kind(backend.kind(like), "like", like, ["float"])
    return backend.from_numpy(host, like, working_dtype(backend.xp, like.dtype))


def rfa_dynamics(
    heads: int,
    width: int,
    *,
    coupled: bool = True,
    damping: float = 0.05,
    undamped_heads: int | None = None,
    like: Array | None = None,
) -> Dynamics:
    """The paper's starting values for heads of `width` real features.

    Channels alternate +ω and −ω, with ω from the bank 10000^(−n/M). `coupled` gives SC-RFA, which
    deals one bank out over the heads, slowest first. Plain RFA gives every head a whole bank. In
    both, head h decays at `damping` times the top frequency of its SC-RFA share, except that the
    first `undamped_heads` do not decay: by default a quarter of them if damping < 1, else none.

    The arrays follow `like` in library, device and dtype, but are at least float32. Without it
    they are NumPy float64.
    """
    heads, width = count("heads", heads), count("width", width)
    if width % 4:
        raise ValueError(f"width must be a multiple of 4, for pairs of ±ω channels, not {width}")
    damping = number("damping", damping, least=0)
    if undamped_heads is None:
        undamped_heads = heads // 4 if damping < 1 else 0
    if count("undamped_heads", undamped_heads, least=0) > heads:
        raise ValueError(f"undamped_heads is {undamped_heads}, but there are only {heads} heads")

    def bank(size: int) -> Array:
        return _BANK_BASE ** (-np.arange(size) / size)

    shares = bank(heads * width // 4).reshape(heads, -1)[::-1]
    frequencies = shares if flag("coupled", coupled) else np.tile(bank(width // 4), (heads, 1))
    mu = np.where(np.arange(heads) < undamped_heads, 0.0, damping * shares.max(axis=1))
    fields = Dynamics(
        omega=np.stack([frequencies, -frequencies], axis=-1).reshape(heads, -1),
        mu=mu,
        sigma2=np.where(mu > 0, 2 * mu * _STEADY_VARIANCE, _UNDAMPED_NOISE),
        eta2=np.full(heads, 1.3),
        gamma2=np.full(heads, 1.3),
        nu=np.full(heads, 2.0 * width + 2),
        tau=np.full(heads, 1.3),
    )
    return Dynamics(*(like_array(field, like) for field in fields))


def as_dynamics(name: str, value: object) -> Dynamics:
    if not isinstance(value, Dynamics):
        raise TypeError(f"{name} must be a Dynamics, not {type(value).__name__}")
    return value


def _map_positive(name: str, fields: Dynamics, convert: Callable[..., Array]) -> Dynamics:
    """Apply `convert(xp, x, floor)` to every field but omega."""
    omega, *positive = as_dynamics(name, fields)  # torch 2.7 cannot compile a slice of it
    converted = []
    for field, x in zip(Dynamics._fields[1:], positive, strict=True):
        floor, label = LEAST_QUERY_NOISE if field == "gamma2" else 0.0, f"{name}.{field}"
        if is_number(x):
            converted.append(float(convert(NUMPY.xp, np.float64(x), floor, label)))
        else:
            backend = backend_of(**{label: x})
            check_kind(backend.kind(x), label, x, ["float"])
            converted.append(convert(backend.xp, x, floor, label))
    return Dynamics(omega, *converted)


def constrain_dynamics(raw: Dynamics) -> Dynamics:
    """Valid dynamics from any real numbers, for fitting by gradient descent.

    `omega` stays as it is, `gamma2` is 0.01 + softplus(raw), and the others are softplus(raw).
    """
    return _map_positive("raw", raw, lambda xp, x, floor, _: floor + softplus(xp, x))


def constrain_heads(xp: Any, omega: Array, mu: Array, *others: Array) -> Dynamics:
    """`constrain_dynamics` in half the operations, for a layer, whose fields are all (H,).

    μ stays out of the stack, where it would get a gradient though it is seldom learned.
    """
    sigma2, eta2, gamma2, nu, tau = softplus(xp, widen(xp, xp.stack(others)))
    omega, mu = widen(xp, omega), softplus(xp, widen(xp, mu))
    return Dynamics(omega, mu, sigma2, eta2, gamma2 + LEAST_QUERY_NOISE, nu, tau)


def constrain_dynamics_backward(raw: Dynamics, cotangent: Dynamics) -> Dynamics:
    slopes = _map_positive("raw", raw, lambda xp, x, *_: xp.exp(-softplus(xp, -x)))
    as_dynamics("cotangent", cotangent)
    for name, x, d in zip(Dynamics._fields, raw, cotangent, strict=True):
        expected, found = (tuple(getattr(y, "shape", ())) for y in (x, d))
        if found != expected:
            raise ValueError(f"cotangent.{name} has shape {found}; expected {expected}")
    return Dynamics(
        cotangent.omega, *(a * b for a, b in zip(slopes[1:], cotangent[1:], strict=True))
    )


def unconstrain_dynamics(dynamics: Dynamics) -> Dynamics:
    """The inverse of `constrain_dynamics`. A zero comes back as 1e-30, and stays there in a fit."""

    def invert(xp: Any, x: Array, floor: float, label: str) -> Array:
        if not bool(xp.all((x >= floor) & xp.isfinite(x))):
            raise ValueError(f"{label} must be finite and at least {floor}, not {x}")
        smallest = max(_NEAR_ZERO, float(xp.finfo(x.dtype).smallest_normal))
        excess = at_least(xp, x - floor, smallest)
        return excess + xp.log(-xp.expm1(-excess))

    return _map_positive("dynamics", dynamics, invert)
