"""A loop over blocks of tokens. A library that compiles loops traces its step only once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend
from arrayattn_backends.tiles import join, spans

Carry = TypeVar("Carry")
Blocks = Any  # one array for each block: a list, or an array with the blocks on its first axis


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()


def pad_tokens(backend: Backend, x: Array, length: int, fill: float) -> Array:
    """(..., N, D) → (..., length, D)."""
    if x.shape[-2] == length:
        return x
    xp, shape = backend.xp, (*x.shape[:-2], length - x.shape[-2], x.shape[-1])
    filler = xp.full(shape, fill, dtype=x.dtype, device=backend.device(x))
    return xp.concat([x, filler], axis=-2)


class TokenBlocks:
    """Cuts (..., N, D) arrays into blocks, the last of which is padded to a power of two."""

    def __init__(self, backend: Backend, length: int, longest: int) -> None:
        self.backend, self.xp, self.length = backend, backend.xp, length
        self.size = min(longest, power_of_two(length))
        self.spans = spans(length, self.size)
        self.compiled = backend.compiles_loops
        rest = length % self.size
        self.is_padded = rest != 0 and (self.compiled or rest != power_of_two(rest))

    def cut(self, x: Array | None, fill: float = 0) -> Blocks:
        if x is None:
            return None
        if self.compiled:
            count = len(self.spans)
            x = pad_tokens(self.backend, x, count * self.size, fill)
            x = self.xp.reshape(x, (*x.shape[:-2], count, self.size, x.shape[-1]))
            return self.xp.moveaxis(x, -3, 0)
        *whole, last = (x[..., rows, :] for rows in self.spans)
        return [*whole, pad_tokens(self.backend, last, power_of_two(last.shape[-2]), fill)]

    def join(self, blocks: Blocks) -> Array:
        """The inverse of `cut`."""
        if self.compiled:
            x = self.xp.moveaxis(blocks, 0, -3)
            x = self.xp.reshape(x, (*x.shape[:-3], -1, x.shape[-1]))
        else:
            x = join(self.xp, blocks, -2)
        return x if x.shape[-2] == self.length else x[..., : self.length, :]

    def sum(self, blocks: Blocks) -> Array:
        return self.xp.sum(blocks if self.compiled else self.xp.stack(blocks), axis=0)

    def scan(
        self,
        step: Callable[..., tuple[Carry, Sequence[Array]]],
        carry: Carry,
        inputs: Sequence[Blocks],
        reverse: bool = False,
    ) -> tuple[Carry, Sequence[Blocks]]:
        """Runs `carry, outputs = step(carry, *block)`. An input may be None for every block."""
        if self.compiled:
            return self.backend.scan(lambda x, block: step(x, *block), carry, inputs, reverse)
        found: list[Sequence[Array]] = []
        order = -1 if reverse else 1
        for index in range(len(self.spans))[::order]:
            given = [x[index] for x in inputs if x is not None]
            ready = iter(self.backend.after(given, found[-1] if found else ()))
            block = [None if x is None else next(ready) for x in inputs]
            carry, outputs = step(carry, *block)
            found.append(outputs)
        return carry, list(zip(*found[::order], strict=True))
