"""Attentive Graph Filter (Wi, Choi and Park 2025, arXiv 2505.08516).

Attention is learned as its own singular value decomposition, U·F·Rᵀ, and a polynomial filters the
singular values. The factors themselves are in `_engines.factors`.
"""

from dataclasses import dataclass

from arrayattn._calls.arguments import Arguments, Checked
from arrayattn._calls.call import BY_TOKEN
from arrayattn._calls.options import choice, flag, number
from arrayattn._calls.public import mechanism
from arrayattn._mechanisms.factorised import FactorisedOperation
from arrayattn_backends.formulas import recurrence as formulas
from arrayattn_backends.problems import Array, GraphFilter
from arrayattn_backends.protocols import Arrays, Axes

Basis = str | tuple[float, float]

_NAMED_BASES = {"monomial": (None, None), "legendre": (0.0, 0.0), "chebyshev": (-0.5, -0.5)}


@mechanism
def agf_attention(
    u: Array,
    s: Array,
    k: Array,
    v: Array,
    theta: Array,
    *,
    basis: Basis = "legendre",
    causal: bool = False,
    key_mask: Array | None = None,
    impl: str = "auto",
    segments: Array | None = None,
) -> Checked:
    """(U ⊙ F)·(Rᵀ·v), in O(N·D²) time.

        U = softmax(u) over features         R = softmax(k) over unmasked tokens
        F = Σ_n theta_n·T_n(sigmoid(s))

    Args:
        u, s: (..., H, Nq, D), projections of the tokens before any activation.
        k, v: as in `softmax_attention`.
        theta: (order + 1,) or (H, order + 1).
        basis: the polynomials T_n: "monomial", or Jacobi's for a pair (alpha, beta), in their
            standard normalisation. "legendre" is (0, 0) and "chebyshev" is (−½, −½).
        causal: row i normalises R over the tokens up to i. This is not in the paper.
        key_mask, impl, segments: as in `softmax_attention`.
    """
    arguments = Arguments(u=u, s=s, k=k, v=v)
    arguments.require_keys_and_values()
    arguments.require_same_shape("u", "s")
    arguments.per_head("theta", theta, tail=None)
    arguments.key_mask(key_mask)
    arguments.segments(segments)
    arguments.require_places()
    alpha, beta = jacobi_pair(basis, order=theta.shape[-1] - 1)
    return arguments.checked(Agf(flag("causal", causal), alpha, beta), impl)


def jacobi_pair(basis: Basis, order: int) -> tuple[float | None, float | None]:
    """(alpha, beta), or (None, None) for monomials."""
    if not isinstance(basis, (tuple, list)):
        return _NAMED_BASES[choice("basis, unless a pair (alpha, beta),", basis, _NAMED_BASES)]
    if len(basis) != 2:
        raise ValueError(f"basis must be a name or a pair (alpha, beta), not {basis!r}")
    alpha, beta = number("basis's alpha", basis[0]), number("basis's beta", basis[1])
    for n in range(2, order + 1):
        if min(abs(n + alpha + beta), abs(2 * n + alpha + beta - 2)) < 1e-12:
            raise ValueError(f"basis {basis!r} makes Jacobi's recurrence divide by zero at T_{n}")
    return alpha, beta


def recurrence(alpha: float | None, beta: float | None, order: int) -> formulas.Basis:
    """(a, b, c) in T_n = (a·x + b)·T_(n−1) − c·T_(n−2), for n = 1..order."""
    if alpha is None or beta is None:
        return ((1.0, 0.0, 0.0),) * order
    steps = [((alpha + beta + 2) / 2, (alpha - beta) / 2, 0.0)]
    for n in range(2, order + 1):
        m = 2 * n + alpha + beta
        divisor = 2 * n * (n + alpha + beta) * (m - 2)
        a = (m - 1) * m * (m - 2) / divisor
        b = (m - 1) * (alpha**2 - beta**2) / divisor
        steps.append((a, b, 2 * (n + alpha - 1) * (n + beta - 1) * m / divisor))
    return tuple(steps[:order])


@dataclass(frozen=True)
class Agf(FactorisedOperation):
    alpha: float | None
    beta: float | None

    queries = "u"

    def axes(self) -> Axes:
        return Axes(("theta",), BY_TOKEN)

    def graph_filter(self, arrays: Arrays) -> GraphFilter:
        theta = arrays["theta"]
        steps = recurrence(self.alpha, self.beta, int(theta.shape[1]) - 1)
        return GraphFilter(arrays["s"], theta, steps)
