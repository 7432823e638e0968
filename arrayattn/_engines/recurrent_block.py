"""The recurrent engine's step for a block of tokens at once, and its adjoint.

A read at token t meets a key at j < t through the decay between them. To be a matrix product that
must split into a factor of t and a factor of j, and no one split suits decays that differ by
hundreds. So the block is halved again and again, and each later half reads its earlier half across
their border. Every exponent is then a sum of the decays that really lie between two tokens. None is
a difference, nor is any decay's gradient, and no token meets a later one, even through a zero.

Arrays are (B, H, rows, width). N is a power of two, and with W writes a token there are N·W rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from arrayattn_backends.problems import Array


class Documents(NamedTuple):
    """Where each token's document starts and stops, from the block's start: (B, 1, N, 1)."""

    first: Array
    stop: Array


class BlockGradients(NamedTuple):
    state: Array
    decay: Array | None
    keys: Array
    values: Array
    readers: list[Array]


class Block:
    """`readers` read the state before their token's step. With `has_feedback` the first of them has
    a row for each key, and what it reads is added to that key's value."""

    def __init__(
        self,
        xp: Any,
        device: Any,
        length: int,
        decay: Array | None,
        keys: Array,
        readers: Sequence[Array],
        has_feedback: bool,
        documents: Documents | None,
    ) -> None:
        self.xp, self.device, self.length, self.documents = xp, device, length, documents
        self.has_feedback, self.levels = has_feedback, length.bit_length() - 1
        # At each level, keys have decayed to the end of their run and readers from its start.
        self.keys = [self._alive(keys, 0, is_key=True)]
        self.readers = [[self._alive(x, 0, is_key=False) for x in readers]]
        self.factors: list[tuple[Array, Array] | None] = []
        for level in range(self.levels):
            factors = None
            if decay is not None:
                pairs = self._runs(decay, level)
                whole = xp.exp(pairs)
                ones = xp.ones_like(whole[..., :1, :, :])
                factors = (
                    xp.concat([whole[..., 1:, :, :], ones], axis=-3),
                    xp.concat([ones, whole[..., :1, :, :]], axis=-3),
                )
                decay = pairs[..., 0, 0, :] + pairs[..., 1, 0, :]
            self.factors.append(factors)
            self.keys.append(self._raised(self.keys[-1], level, is_key=True))
            self.readers.append([self._raised(x, level, is_key=False) for x in self.readers[-1]])
        self.fade = None if decay is None else xp.exp(decay).mT
        self.scores = [
            [self._later(x, level) @ self._earlier(self.keys[level], level).mT for x in readers]
            for level, readers in enumerate(self.readers[:-1])
        ]
        self.inverse = self._inverse() if has_feedback else None

    def _runs(self, x: Array, level: int) -> Array:
        """(B, H, pairs, 2, rows, width), for the pairs of runs of 2^level tokens."""
        pairs = self.length >> (level + 1)
        return self.xp.reshape(x, (*x.shape[:2], pairs, 2, x.shape[2] // (2 * pairs), x.shape[3]))

    def _earlier(self, x: Array, level: int) -> Array:
        return self._runs(x, level)[..., 0, :, :]

    def _later(self, x: Array, level: int) -> Array:
        return self._runs(x, level)[..., 1, :, :]

    def _added(self, x: Array, half: Array, level: int, is_key: bool) -> Array:
        """x, with this added to each pair's earlier run for keys, and its later for readers."""
        runs = self._runs(x, level)
        earlier, later = runs[..., 0, :, :], runs[..., 1, :, :]
        halves = [earlier + half, later] if is_key else [earlier, later + half]
        return self._alive(
            self.xp.reshape(self.xp.concat(halves, axis=-2), x.shape), level, is_key, x
        )

    def _alive(self, x: Array, level: int, is_key: bool, otherwise: Array = 0.0) -> Array:
        """Zeros for the tokens whose document ends with their run, or starts with it or in it."""
        if self.documents is None:
            return x
        xp, (first, stop) = self.xp, self.documents
        starts = xp.arange(self.length, dtype=first.dtype, device=self.device)[:, None] & -(
            1 << level
        )
        alive = stop > starts + (1 << level) if is_key else first < starts
        return xp.where(self._by_row(alive, x.shape[2]), x, otherwise)

    def _by_row(self, x: Array, rows: int) -> Array:
        if rows == self.length:
            return x
        copies = self.xp.broadcast_to(x, (*x.shape[:3], rows // self.length))
        return self.xp.reshape(copies, (*x.shape[:2], rows, 1))

    def _raised(self, x: Array, level: int, is_key: bool) -> Array:
        """From one level to the next or, for a gradient, back."""
        if (factors := self.factors[level]) is not None:
            x = self.xp.reshape(self._runs(x, level) * factors[not is_key], x.shape)
        return self._alive(x, level + 1, is_key)

    def _continued(self, state: Array) -> Array:
        """The state, if one document runs through the whole block and on."""
        if self.fade is not None:
            state = self.fade * state
        if self.documents is None:
            return state
        first, stop = (x[:, :, :1, :] for x in self.documents)
        return self.xp.where((first < 0) & (stop > self.length), state, 0.0)

    def _inverse(self) -> Array:
        """(I − A)⁻¹, where A holds the feedback's scores. This is substitution, by blocks."""
        xp, (*lead, rows, _) = self.xp, self.keys[0].shape
        size, like = rows // self.length, self.keys[0]
        eye = xp.eye(size, dtype=like.dtype, device=self.device)
        inverse = xp.broadcast_to(eye, (*lead, self.length, size, size))
        for scores, *_ in self.scores:
            pairs = xp.reshape(inverse, (*lead, inverse.shape[2] // 2, 2, size, size))
            earlier, later = pairs[..., 0, :, :], pairs[..., 1, :, :]
            # What is not finite keeps to its own row, away from the zeros of the earlier ones.
            fed = scores @ earlier
            is_finite = xp.isfinite(fed)
            corner = xp.where(is_finite, later @ xp.where(is_finite, fed, 0.0), math.nan)
            upper = xp.concat([earlier, xp.zeros_like(earlier)], axis=-1)
            inverse = xp.concat([upper, xp.concat([corner, later], axis=-1)], axis=-2)
            size *= 2
        return inverse[:, :, 0, :, :]

    def _solved(self, x: Array, transposed: bool) -> Array:
        """u = x + A·u, or with Aᵀ. NaN goes only where substitution would take it."""
        xp, rows = self.xp, x.shape[2]
        tokens = xp.arange(rows, device=self.device) // (rows // self.length)
        reaches = tokens[:, None] >= tokens
        if self.documents is not None:
            first = self._by_row(self.documents.first, rows)
            reaches = reaches & (first == first.mT)
        inverse, reaches = xp.where(reaches, self.inverse, 0.0), xp.astype(reaches, x.dtype)
        if transposed:
            inverse, reaches = inverse.mT, reaches.mT
        found = inverse @ xp.where(xp.isfinite(x), x, 0.0)
        # Substitution corrects each row for the rounding of those before. This step does as well.
        residual = (self._unmixed if transposed else self._mixed)(x - found, 0, found)
        spoiled = ~xp.isfinite(residual)
        found = found + inverse @ xp.where(spoiled, 0.0, residual)
        return xp.where(reaches @ xp.astype(spoiled, x.dtype) > 0, math.nan, found)

    def _mixed(self, x: Array, reader: int, written: Array) -> Array:
        """x, plus what a reader finds of the block's own earlier writes."""
        for level, scores in enumerate(self.scores):
            earlier = self._earlier(self._alive(written, level, is_key=True), level)
            x = self._added(x, scores[reader] @ earlier, level, is_key=False)
        return x

    def _unmixed(self, x: Array, reader: int, d_read: Array) -> Array:
        """x, plus the gradient that `_mixed` gives the writes."""
        for level, scores in enumerate(self.scores):
            later = self._later(self._alive(d_read, level, is_key=False), level)
            x = self._added(x, scores[reader].mT @ later, level, is_key=True)
        return x

    def _from_past(self, reader: int, state: Array) -> Array:
        return self._alive(self.readers[-1][reader] @ state, self.levels, is_key=False)

    def written(self, values: Array, state: Array) -> Array:
        """What goes into the state with each key."""
        if not self.has_feedback:
            return values
        return self._solved(values + self._from_past(0, state), transposed=False)

    def read(self, reader: int, written: Array, state: Array) -> Array:
        return self._mixed(self._from_past(reader, state), reader, written)

    def next_state(self, written: Array, state: Array) -> Array:
        return self._continued(state) + self.keys[-1].mT @ self._alive(written, self.levels, True)

    def backward(
        self,
        written: Array,
        state: Array,
        d_reads: Sequence[Array],
        d_written: Array,
        d_next: Array,
        wants_decay: bool,
    ) -> BlockGradients:
        """`d_reads` leaves out the feedback, and `d_written` is what came by any other way."""
        xp, top, d_reads = self.xp, self.levels, list(d_reads)
        d_written = d_written + self._alive(self.keys[-1] @ d_next, top, is_key=True)
        for reader, d_read in enumerate(d_reads, self.has_feedback):
            d_written = self._unmixed(d_written, reader, d_read)
        if self.has_feedback:
            d_written = self._solved(d_written, transposed=True)
            d_reads.insert(0, d_written)

        d_state = self._continued(d_next)
        d_decay = None
        if wants_decay:
            d_decay = xp.sum(self._continued(state * d_next), axis=-1, keepdims=True).mT
        d_keys = self._alive(written @ d_next.mT, top, is_key=True)
        d_readers = []
        for reader, d_read in zip(self.readers[-1], d_reads, strict=True):
            d_state = d_state + reader.mT @ self._alive(d_read, top, is_key=False)
            d_readers.append(self._alive(d_read @ state.mT, top, is_key=False))

        for level in reversed(range(top)):
            if d_decay is not None:
                d_decay = self._decay_gradient(level, d_decay, d_keys, d_readers)
            d_keys = self._raised(d_keys, level, is_key=True)
            values = self._earlier(self._alive(written, level, is_key=True), level)
            for n, d_read in enumerate(d_reads):
                d_scores = self._later(self._alive(d_read, level, False), level) @ values.mT
                to_keys = d_scores.mT @ self._later(self.readers[level][n], level)
                d_keys = self._added(d_keys, to_keys, level, is_key=True)
                to_reader = d_scores @ self._earlier(self.keys[level], level)
                d_reader = self._raised(d_readers[n], level, is_key=False)
                d_readers[n] = self._added(d_reader, to_reader, level, is_key=False)
        return BlockGradients(d_state, d_decay, d_keys, d_written, d_readers)

    def _decay_gradient(
        self, level: int, d_pairs: Array, d_keys: Array, d_readers: Sequence[Array]
    ) -> Array:
        """That of each run's whole decay, from those of the level above."""
        xp = self.xp
        to_later = self._earlier(self.keys[level + 1], level) * self._earlier(d_keys, level)
        halves = [d_pairs, d_pairs + xp.sum(to_later, axis=-2)]
        for reader, d_reader in zip(self.readers[level + 1], d_readers, strict=True):
            products = self._later(reader, level) * self._later(d_reader, level)
            halves[0] = halves[0] + xp.sum(products, axis=-2)
        batch, heads, pairs, width = d_pairs.shape
        return xp.reshape(xp.stack(halves, axis=-2), (batch, heads, 2 * pairs, width))
