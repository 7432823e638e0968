"""A recurrence's graphs as array-API calls on a block of tokens, all (B, H, N, width or 1)."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from arrayattn._engines import factors
from arrayattn._engines.arrays import lowest
from arrayattn._engines.scans import decayed_sums, running_maxima
from arrayattn_backends.formulas.evaluation import Arithmetic
from arrayattn_backends.formulas.graph import ACROSS, Node, in_order
from arrayattn_backends.formulas.recurrence import Basis
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend
from arrayattn_backends.spoiled import is_at_hand


@lru_cache(maxsize=1024)
def _in_order(outputs: tuple[Node, ...], given: tuple[Node, ...]) -> list[Node]:
    return in_order(outputs, given)


class TokenArithmetic(Arithmetic):
    """What all the blocks of a problem share."""

    def __init__(
        self,
        backend: Backend,
        like: Array,
        dtype: Any,
        widths: dict[str, int],
        basis: Basis,
        traced: bool,
    ) -> None:
        super().__init__(backend, like, dtype)
        self.widths, self.basis = widths, basis
        self.reads_values = not (traced or backend.compiles_loops) and is_at_hand(backend, like)
        self.backend = backend

    def is_known_zero(self, x: Array) -> bool:
        """A peak seldom rises, so most blocks can skip its scan and all their decay."""
        found = self.backend.host_copy(self.xp.any(x != 0)) if self.reads_values else None
        return found is not None and not found

    def number(self, node: Node) -> Array:
        if node not in self._constants:
            value = self.widths[node.value] if node.op == "width" else node.value
            self._constants[node] = self._number(value, self.dtypes[node.type])
        return self._constants[node]

    def elementwise(self, op: str, args: list[Array]) -> Array:
        return self._apply(op, args)


class TokenValues:
    """The values of one block. Each is computed once.

    `carried` holds the peak and the total before the block, and `d_total` the gradient of the total
    after it. All three are replaced by what the block hands on. `opens` marks the tokens that start
    a document, and `closes` those that end one. Tokens that are not `live` are passed over.
    """

    def __init__(
        self,
        arithmetic: TokenArithmetic,
        shape: Sequence[int],
        operands: Sequence[Array],
        carried: Sequence[Array],
        live: Array | None,
        opens: Array | None,
        closes: Array | None,
    ) -> None:
        self.arithmetic, self.xp, self.shape = arithmetic, arithmetic.xp, tuple(shape)
        self.backend = arithmetic.backend
        self.operands, self.live, self.opens, self.closes = operands, live, opens, closes
        self.earlier, self.carried = tuple(carried), list(carried)
        self.d_later_total: Array = None
        self.d_total: Array = None
        self.known: dict[Node, Array] = {}
        self.given: tuple[Node, ...] = ()  # known from an earlier pass
        self._terms: list[Array] = []  # of the series

    def compute(self, nodes: Iterable[Node]) -> None:
        for node in _in_order(tuple(nodes), self.given):
            if node not in self.known:
                self.known[node] = self._value(node, [self.known[x] for x in node.args])

    def spread(self, nodes: Iterable[Node], axes: Iterable[str]) -> list[Array]:
        """Each with the full shape for its axis, and with zeros for tokens that are not live."""
        outputs = tuple(nodes)
        self.compute(outputs)
        pairs = zip(outputs, axes, strict=True)
        return [self._of_live(self._full(self.known[x], axis), 0.0) for x, axis in pairs]

    def of_head(self, gradient: Node) -> Array:
        """A "head" operand's gradient, (B, H, entries)."""
        if gradient.op != "series_moments":
            return self.xp.sum(self.spread([gradient], ["token"])[0], axis=2)
        self.compute([gradient])
        return self.known[gradient]

    def _full(self, x: Array, axis: str) -> Array:
        shape = (*self.shape, self.arithmetic.widths.get(axis, 1))
        return x if tuple(x.shape) == shape else self.xp.broadcast_to(x, shape)

    def _of_live(self, x: Array, otherwise: float) -> Array:
        return x if self.live is None else self.xp.where(self.live, x, otherwise)

    def _value(self, node: Node, args: list[Array]) -> Array:
        xp = self.xp
        if node.op == "operand":
            return self.operands[node.value]
        if not args:
            return self.arithmetic.number(node)
        if node.op not in ACROSS:
            return self.arithmetic.elementwise(node.op, args)
        if node.op.startswith("sum"):
            return xp.sum(self._full(args[0], node.args[0].scope), axis=-1, keepdims=True)
        if node.op.startswith("series"):
            return self._series(node, *args)
        if node.op == "largest":
            return xp.max(args[0], axis=-1, keepdims=True)
        if node.op == "earlier_peak":
            return self._earlier_peak(self._full(args[0], "like_k"))
        g, x = args[0], self._of_live(self._full(args[1], "like_k"), 0.0)
        is_plain = self.opens is None and self.arithmetic.is_known_zero(g)
        fades = None if is_plain else xp.exp(self._of_live(self._full(g, "like_k"), 0.0))
        if node.op == "running_total":
            totals = decayed_sums(self.backend, fades, x, self.earlier[1], self.opens)
            self.carried[1] = totals[..., -1:, :]
            return totals
        return self._later_total(fades, x)

    def _series(self, node: Node, table: Array, x: Array, dy: Array = None) -> Array:
        xp, basis, table = self.xp, self.arithmetic.basis, table[:, :, :, None, :]
        if node.op == "series":
            return factors.filter_response(xp, x, table, basis)
        self._terms = self._terms or list(factors.polynomials(xp, x, basis))
        if node.op == "series_slope":
            return factors.filter_slope(x, table, basis, self._terms)
        return factors.filter_moments(xp, self._of_live(dy, 0.0), self._terms)

    def _earlier_peak(self, x: Array) -> Array:
        xp, least, earlier = self.xp, lowest(self.xp, x.dtype), self.earlier[0]
        if self.opens is None and self.arithmetic.reads_values:
            rise = xp.maximum(xp.max(x, axis=-2, keepdims=True), earlier) - earlier
            if self.arithmetic.is_known_zero(rise):
                return earlier
        peaks = running_maxima(self.backend, self._of_live(x, least), earlier, self.opens)
        self.carried[0] = peaks[..., -1:, :]
        found = xp.concat([earlier, peaks[..., :-1, :]], axis=-2)
        return found if self.opens is None else xp.where(self.opens, least, found)

    def _later_total(self, fades: Array | None, d_totals: Array) -> Array:
        xp = self.xp
        if fades is None:
            found = decayed_sums(
                self.backend, None, d_totals, self.d_later_total, None, reverse=True
            )
            self.d_total = found[..., :1, :]
            return found
        following = xp.concat([fades[..., 1:, :], xp.ones_like(fades[..., :1, :])], axis=-2)
        found = decayed_sums(
            self.backend, following, d_totals, self.d_later_total, self.closes, reverse=True
        )
        self.d_total = found[..., :1, :] * fades[..., :1, :]
        return found
