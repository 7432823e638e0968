"""Running maxima and sums along (..., N, D) tokens, for N a power of two.

Each begins from the (..., 1, D) `start`, and afresh at the tokens that `opens` marks. Neighbours
are combined in pairs, and the pairs are scanned in the same way, so the work is a few passes.
"""

from collections.abc import Callable
from typing import Any

from arrayattn._engines.arrays import lowest
from arrayattn_backends.problems import Array

# Takes the result before a run of tokens past that run, given its fade and its own result.
_Step = Callable[[Array, Array, Array], Array]


def running_maxima(xp: Any, x: Array, start: Array, opens: Array | None) -> Array:
    if opens is not None:  # a document's peak is finite, as the start is
        x = xp.maximum(x, xp.full_like(start, lowest(xp, x.dtype)))
    return _scan(xp, lambda before, _, own: xp.maximum(before, own), None, x, start, opens, False)


def decayed_sums(
    xp: Any, fades: Array, x: Array, start: Array, opens: Array | None, reverse: bool = False
) -> Array:
    """y = fade·(the last y) + x."""
    return _scan(xp, lambda before, fade, own: fade * before + own, fades, x, start, opens, reverse)


def _scan(
    xp: Any, step: _Step, fades: Array, x: Array, start: Array, opens: Array, reverse: bool
) -> Array:
    def past(before: Array, fade: Array, own: Array, opened: Array) -> Array:
        found = step(before, fade, own)
        return found if opened is None else xp.where(opened, own, found)

    if x.shape[-2] == 1:
        return past(start, fades, x, opens)
    first: list[Array]
    second: list[Array]
    first, second = (
        [None if y is None else y[..., place::2, :] for y in (fades, x, opens)]
        for place in ((1, 0) if reverse else (0, 1))
    )
    fades = None if fades is None else first[0] * second[0]
    opens = None if opens is None else first[2] | second[2]
    ends = _scan(xp, step, fades, past(first[1], *second), start, opens, reverse)
    before = [ends[..., 1:, :], start] if reverse else [start, ends[..., :-1, :]]
    middles = past(xp.concat(before, axis=-2), *first)
    return xp.reshape(xp.concat([ends, middles] if reverse else [middles, ends], axis=-1), x.shape)
