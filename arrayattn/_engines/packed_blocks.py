"""Sums over each token's document, in linear time and memory, without reading where they lie.

The row is cut into blocks. Only a block's first and last documents can reach outside it, so each
block has two *ends*, and the ends of all blocks form a shorter packed row of their own.
"""

import math
from collections.abc import Callable
from typing import Any

from arrayattn._engines.token_blocks import pad_tokens, power_of_two
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend

Combine = Callable[[Array, Array], Array]

_BLOCK = 64  # near a head's width, so that pairs within a block take as much room as its ends
_NO_DOCUMENT = -1


def _spread(xp: Any, combine: Combine, x: Array, documents: Array) -> Array:
    """Give each of (..., N, D) rows the combination of its document's. N is a power of two."""
    shape, size = x.shape, 1
    while size < shape[-2]:
        # Each half is done within itself, so only the document that spans the border changes.
        pairs = (shape[-2] // (2 * size), 2 * size)
        x = xp.reshape(x, (*shape[:-2], *pairs, shape[-1]))
        names = xp.reshape(documents, (*documents.shape[:-2], *pairs, 1))
        before, after = slice(size - 1, size), slice(size, size + 1)
        spans = (names == names[..., before, :]) & (names == names[..., after, :])
        x = xp.where(spans, combine(x[..., before, :], x[..., after, :]), x)
        size *= 2
    return xp.reshape(x, shape)


class PackedBlocks:
    """Arrays are (..., N, D). `documents` numbers each token's document, and is (..., N, 1)."""

    def __init__(self, backend: Backend, documents: Array) -> None:
        self.backend, self.xp, self.length = backend, backend.xp, documents.shape[-2]
        self.size = min(_BLOCK, power_of_two(self.length))
        self.count = -(-self.length // self.size)
        self.documents = blocks = self._cut(documents, _NO_DOCUMENT)
        first, last = blocks[..., :1, :], blocks[..., -1:, :]
        self.in_first = blocks == first
        self.in_last = (blocks == last) & ~self.in_first
        self.has_last = first != last
        self.ends = self._row_of_ends(first, last, _NO_DOCUMENT)

    def _cut(self, x: Array, fill: float = 0) -> Array:
        x = pad_tokens(self.backend, x, self.count * self.size, fill)
        return self.xp.reshape(x, (*x.shape[:-2], self.count, self.size, x.shape[-1]))

    def _join(self, x: Array) -> Array:
        x = self.xp.reshape(x, (*x.shape[:-3], self.count * self.size, x.shape[-1]))
        return x[..., : self.length, :]

    def _row_of_ends(self, first: Array, last: Array, fill: float = 0) -> Array:
        row = self.xp.concat([first, last], axis=-2)
        row = self.xp.reshape(row, (*first.shape[:-3], 2 * self.count, -1))
        return pad_tokens(self.backend, row, power_of_two(2 * self.count), fill)

    def _across_blocks(self, combine: Combine, first: Array, last: Array) -> tuple[Array, Array]:
        """From the (..., blocks, rows, D) shares of each block's ends to their documents' whole."""
        row = _spread(self.xp, combine, self._row_of_ends(first, last), self.ends)
        both = self.xp.reshape(
            row[..., : 2 * self.count, :], (*first.shape[:-2], 2, *first.shape[-2:])
        )
        return both[..., 0, :, :], both[..., 1, :, :]

    def reduce(self, combine: Combine, x: Array) -> Array:
        """Each token gets its document's sum, with `xp.add`, or maximum, with `xp.maximum`."""
        xp = self.xp
        x = _spread(xp, combine, self._cut(x), self.documents)
        first, last = x[..., :1, :], x[..., -1:, :]
        if combine is xp.add:  # a document that fills the block counts once
            last = xp.where(self.has_last, last, 0.0)
        first, last = self._across_blocks(combine, first, last)
        return self._join(xp.where(self.in_first, first, xp.where(self.in_last, last, x)))

    def mix(self, a: Array, b: Array, c: Array) -> Array:
        """Σ_j (a_i·b_j)·c_j, over the tokens j of i's document."""
        xp, (a, b, c) = self.xp, (self._cut(x) for x in (a, b, c))
        shares = [
            xp.where(end, b, 0.0).mT @ xp.where(end, c, 0.0)
            for end in (self.in_first, self.in_last)
        ]
        first, last = self._across_blocks(xp.add, *shares)
        # What is not finite would reach the block's other documents through their zero weights.
        together, is_finite = self.documents == self.documents.mT, xp.isfinite(c)
        inside = xp.where(together, a @ b.mT, 0.0) @ xp.where(is_finite, c, 0.0)
        is_spoiled = xp.astype(together, c.dtype) @ xp.astype(~is_finite, c.dtype) > 0
        inside = xp.where(is_spoiled, math.nan, inside)
        return self._join(
            xp.where(self.in_first, a @ first, xp.where(self.in_last, a @ last, inside))
        )
