"""Running maxima and sums along (..., N, D) tokens, for N a power of two.

Each begins from the (..., 1, D) `start`, and afresh at the tokens that `opens` marks. Neighbours
are combined in pairs, and the pairs are scanned in the same way, so the work is a few passes.
"""

from collections.abc import Callable

from arrayattn._engines.arrays import lowest
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend

# Takes the result before a run of tokens past that run, given its fade and its own result.
_Step = Callable[[Array, Array, Array], Array]


def running_maxima(backend: Backend, x: Array, start: Array, opens: Array | None) -> Array:
    xp = backend.xp
    if opens is not None:  # a document's peak is finite, as the start is
        x = xp.maximum(x, xp.full_like(start, lowest(xp, x.dtype)))
    return _scan(
        backend, lambda before, _, own: xp.maximum(before, own), None, x, start, opens, False
    )


def decayed_sums(
    backend: Backend, fades: Array, x: Array, start: Array, opens: Array, reverse: bool = False
) -> Array:
    """y = fade·(the last y) + x. Fades of None are ones, and then nothing opens."""
    if fades is None:
        xp = backend.xp
        if not reverse:
            return xp.cumulative_sum(x, axis=-2) + start
        return xp.flip(xp.cumulative_sum(xp.flip(x, axis=-2), axis=-2), axis=-2) + start
    return _scan(
        backend, lambda before, fade, own: fade * before + own, fades, x, start, opens, reverse
    )


def _scan(
    backend: Backend, step: _Step, fades: Array, x: Array, start: Array, opens: Array, reverse: bool
) -> Array:
    xp = backend.xp

    def past(before: Array, fade: Array, own: Array, opened: Array) -> Array:
        found = step(before, fade, own)
        return found if opened is None else xp.where(opened, own, found)

    if x.shape[-2] == 1:
        return past(start, fades, x, opens)
    if backend.compiles_loops:  # whose own loop is one step to compile

        def token(before: Array, own: list[Array]) -> tuple[Array, Array]:
            found = past(before, *own)
            return found, found

        inputs = [None if y is None else xp.moveaxis(y, -2, 0) for y in (fades, x, opens)]
        return xp.moveaxis(backend.scan(token, start[..., 0, :], inputs, reverse)[1], 0, -2)
    first: list[Array]
    second: list[Array]
    first, second = (
        [None if y is None else y[..., place::2, :] for y in (fades, x, opens)]
        for place in ((1, 0) if reverse else (0, 1))
    )
    fades = None if fades is None else first[0] * second[0]
    opens = None if opens is None else first[2] | second[2]
    ends = _scan(backend, step, fades, past(first[1], *second), start, opens, reverse)
    before = [ends[..., 1:, :], start] if reverse else [start, ends[..., :-1, :]]
    middles = past(xp.concat(before, axis=-2), *first)
    return xp.reshape(xp.concat([ends, middles] if reverse else [middles, ends], axis=-1), x.shape)
