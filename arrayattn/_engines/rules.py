"""What the pairwise engine asks of a score rule, and the plainest one: the dot product."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from arrayattn._engines.arrays import cast, hide, widen
from arrayattn._engines.tiles import Tile
from arrayattn_backends.problems import Array, DotProduct, Pairwise, PairwiseGradients
from arrayattn_backends.protocols import Backend


class Scores(NamedTuple):
    """One tile of scores: out_i = Σ_j softmax_j(logits)·gain·v_j."""

    logits: Array
    gain: Array | None
    # (d_logits, d_gain) → the gradients of the dot products and of each of the rule's terms
    pull_back: Callable[[Array, Array], tuple[Array, Sequence[Array]]]


class Rule(Protocol):
    """A problem's operands in the working dtype, and the way from their dot products to scores."""

    q: Array
    k: Array
    v: Array
    terms: Sequence[Array]  # what else has gradients; each broadcasts to (B, H, Nq, Nk)

    def score(self, dots: Array, tile: Tile) -> Scores: ...

    def to_output(self, mixed: Array) -> Array:
        """From the frame of `v` to the caller's."""

    def from_output(self, out: Array) -> Array:
        """The inverse of `to_output`, and also its pullback."""

    def frame_gradient(
        self, tile: Tile, q: Array, d_dots: Array, weights: Array, d_rows: Array
    ) -> Array | None:
        """One tile's share of the gradient of whatever turned q, k and v, if anything did."""

    def gradients(
        self, sums: PairwiseGradients, d_terms: Sequence[Array], d_frame: Array | None
    ) -> PairwiseGradients:
        """The problem's gradients, from those of this rule's q, k, v, terms and frame."""


class DotProductRule:
    """logit = scale·q·k + bias − alibi·|i − j|."""

    def __init__(self, backend: Backend, problem: Pairwise, rule: DotProduct) -> None:
        self.xp = xp = backend.xp
        self.rule = rule
        self.q = widen(xp, problem.q) * rule.scale
        self.k = hide(xp, widen(xp, problem.k), problem.key_mask)
        self.v = hide(xp, widen(xp, problem.v), problem.key_mask)
        self.bias = None if rule.bias is None else cast(xp, rule.bias, self.q.dtype)
        self.slopes = None if rule.alibi is None else rule.alibi[None, :, None, None]
        self.terms: Sequence[Array] = [x for x in (self.bias, self.slopes) if x is not None]

    def distance(self, tile: Tile) -> Array:
        return self.xp.astype(self.xp.abs(tile.offsets()), self.q.dtype)

    def addend(self, tile: Tile) -> Array | None:
        """What the rule adds to the dot products, if anything."""
        bias = None if self.bias is None else tile.of(self.bias)
        if self.slopes is None:
            return bias
        penalty = -self.slopes * self.distance(tile)
        return penalty if bias is None else bias + penalty

    def score(self, dots: Array, tile: Tile) -> Scores:
        def pull_back(d_logits: Array, _: None) -> tuple[Array, list[Array]]:
            d_terms = [] if self.bias is None else [d_logits]
            if self.slopes is not None:
                d_terms.append(d_logits * -self.distance(tile))
            return d_logits, d_terms

        addend = self.addend(tile)
        return Scores(dots if addend is None else dots + addend, None, pull_back)

    def to_output(self, mixed: Array) -> Array:
        return mixed

    def from_output(self, out: Array) -> Array:
        return out

    def frame_gradient(
        self, tile: Tile, q: Array, d_dots: Array, weights: Array, d_rows: Array
    ) -> Array | None:
        return None

    def gradients(
        self, sums: PairwiseGradients, d_terms: Sequence[Array], d_frame: Array | None
    ) -> PairwiseGradients:
        return sums._replace(
            q=sums.q * self.rule.scale,
            bias=None if self.bias is None else d_terms[0],
            alibi=None if self.slopes is None else d_terms[-1][0, :, 0, 0],
        )
