"""Takes from a decoding cache the keys that a rule hides from every query still to come.

The proof is the formula's bounds, over all later positions and any query, time or operand that a
later token may bring. It takes the parameters as they are, so those that it needed must stay so.
"""

import functools
import math
import operator
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from arrayattn._calls.cache import Cache, Gaps
from arrayattn._engines.arrays import working_dtype
from arrayattn._rules.recording import KEY_INDEX, QUERY_INDEX
from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.bounds import intervals
from arrayattn_backends.problems import Array, Attended, Pairwise
from arrayattn_backends.protocols import Backend

Kinds = Mapping[str, str]  # of the operands, as the rule declares them
_Ends = dict[graph.Node, tuple[Array, Array]]

POSITIONS = "positions"  # the run that a cache with gaps has
_RELIED_ON = "relied on: "
# A state can go back this far from the start of its last call, as speculative decoding needs.
_MARGIN = 64
_LEAST_INTERVAL = 128  # tokens from one look for such keys to the next


def _parameters(problem: Pairwise, kinds: Kinds) -> Iterator[tuple[int, str, Array]]:
    """The place, name and (B or 1, H or 1, 1) value of each operand that belongs to no token.

    Of a lag table, an old key reads the last entry alone.
    """
    for place, (name, kind, _) in enumerate(problem.formula.operands):
        declared, x = kinds.get(name) or kinds.get(name.partition(".")[0]), problem.operands[place]
        if kind == "lag":
            yield place, name, x[None, :, -1:]
        elif kind == "head" and declared not in ("query", "pair"):
            yield place, name, x[None, :, None]
        elif declared == "batch":
            yield place, name, x[:, :, :1]


def _radius(problem: Pairwise) -> int:
    named = zip(problem.formula.operands, problem.operands, strict=True)
    return max((x.shape[1] // 2 for operand, x in named if operand.kind == "lag"), default=0)


def _is_due(cache: Cache) -> bool:
    return cache.length >= max(cache.next_review, _LEAST_INTERVAL)


def checked(
    backend: Backend, cache: Cache, problem: Pairwise, kinds: Kinds, attended: Attended
) -> Attended:
    """The result, unless it may lack a key that was dropped under other parameters."""
    if cache.gaps is None or 0 in problem.q.shape:
        return attended
    if _radius(problem) > cache.length - cache.gaps.whole_from:
        raise ValueError("a lag table has grown, and now reaches keys that this state has dropped")
    xp, verdicts = backend.xp, []
    # Raising would wait for the device in every step.
    may_wait = _is_due(cache) or not backend.on_accelerator(problem.q)
    for _, name, x in _parameters(problem, kinds):
        if (old := cache.fixed.get(_RELIED_ON + name)) is None:
            continue
        if may_wait and bool(xp.all(x == old)):
            continue
        is_same = xp.all((x == old) | ((x != x) & (old != old)))
        if not may_wait:
            verdicts.append(is_same)
        elif not bool(is_same):
            raise ValueError(
                f"{name.partition('.')[0]} has changed, but this state has dropped the keys that "
                'its old value hid for good. A value that changes must be a "query" operand'
            )
    if not verdicts:
        return attended
    same = functools.reduce(operator.and_, verdicts)
    return Attended(*(xp.where(same, x, math.nan) for x in attended))


def drop_hidden_keys(backend: Backend, cache: Cache, problem: Pairwise, kinds: Kinds) -> None:
    """Now and then. `problem` is the step that has just been made, over all the held keys."""
    if not _is_due(cache) or problem.left is not None or 0 in problem.q.shape:
        return
    (batch, heads, count, _), held, like = problem.q.shape, problem.k.shape[2], problem.q
    earliest = cache.length - _MARGIN
    # With so many whole before any query, a lag table's last entry serves across a gap.
    whole_from = earliest - _radius(problem)
    if cache.gaps is None:
        positions = np.arange(cache.length + count)
    else:
        positions = backend.to_numpy(cache.runs[POSITIONS].view()[0, 0, :, 0])
    old = int(np.searchsorted(positions, whole_from))
    dropped, relied_on = _proof(backend, cache, problem, kinds, positions[:old], earliest)
    cache.next_review = cache.length + max((held - int(dropped.sum())) // 4, _LEAST_INTERVAL)
    if not dropped.any():
        return

    for _, name, x in _parameters(problem, kinds):
        if name in relied_on:
            own = np.broadcast_to(backend.to_numpy(x), (batch, heads, 1)).copy()
            cache.fixed[_RELIED_ON + name] = backend.from_numpy(own, like, x.dtype)
    if cache.gaps is None:
        cache.runs.pop(f"operand {KEY_INDEX.name}", None)
        places = backend.from_numpy(positions, like, backend.index_dtype)[None, None, :, None]
        cache.extend(backend, POSITIONS, backend.xp.broadcast_to(places, (batch, 1, held, 1)))
    kept = np.concatenate([np.flatnonzero(~dropped), np.arange(old, held)])
    cache.keep_only(backend, backend.from_numpy(kept, like, backend.index_dtype))
    before = cache.gaps or Gaps(0, 0)
    cache.gaps = Gaps(max(whole_from, before.whole_from), max(earliest, before.shortest))


def _proof(
    backend: Backend, cache: Cache, problem: Pairwise, kinds: Kinds, keys: Array, earliest: int
) -> tuple[Array, Collection[str]]:
    """Which of the first keys no query from `earliest` on can see, and the parameters that say so.

    `keys` holds their positions.
    """
    xp, formula, count = backend.xp, problem.formula, len(keys)
    if count == 0:
        return np.zeros(0, bool), ()
    dtype = np.float64 if working_dtype(xp, problem.q.dtype) == xp.float64 else np.float32
    of_tokens = _token_ends(backend, problem, keys, earliest, float(np.finfo(dtype).max))
    parameters = {
        name: (graph.operand_leaf(formula.operands, place), _collapsed(backend.to_numpy(x)))
        for place, name, x in _parameters(problem, kinds)
    }
    padded = np.zeros((), bool)
    if problem.key_mask is not None:
        padded = ~backend.to_numpy(problem.key_mask[:, None, :count])

    def hidden_given(names: Collection[str]) -> Array:
        given = of_tokens | {leaf: (x, x) for leaf, x in map(parameters.__getitem__, names)}
        output = formula.logit if formula.softmax or formula.gain is None else formula.gain
        ((low, high, wild),) = intervals([output], given, dtype, backend.index_dtype == xp.int64)
        hidden = (high == -np.inf if formula.softmax else (low == 0) & (high == 0)) & ~wild
        hidden = hidden & np.ones((1, 1, count), bool)
        # Padding alone drops nothing, so a rule that hides no pair can always be truncated.
        return (hidden | padded).all(axis=(0, 1)) & hidden.any(axis=(0, 1))

    hidden = hidden_given(parameters)
    needed = {name for name in parameters if _RELIED_ON + name in cache.fixed}
    if hidden.any() and len(needed) < len(parameters) and not hidden_given(needed)[hidden].all():
        undecided, needed = [x for x in parameters if x not in needed], set(parameters)
        for name in undecided:
            if hidden_given(needed - {name})[hidden].all():
                needed.remove(name)
    return hidden, needed


def _token_ends(
    backend: Backend, problem: Pairwise, keys: Array, earliest: int, largest: float
) -> _Ends:
    """What is known of the leaves that are no parameters. Any other may be anything."""
    operands, count, width = problem.formula.operands, len(keys), problem.q.shape[3]
    # These are finite, since an engine decides what is hidden without a token's NaN or infinity.
    ends: _Ends = {
        graph.DOT: (-largest, largest),
        graph.KEY_NORM2: (0, largest),
        graph.QUERY_NORM2: (0, largest),
        graph.WIDTH: (width, width),
        graph.OFFSET: (earliest - keys, np.inf),
    }
    for place, operand in enumerate(operands):
        if operand == QUERY_INDEX:
            ends[graph.operand_leaf(operands, place)] = earliest, np.inf
        elif operand.kind == "key":
            x = _collapsed(backend.to_numpy(problem.operands[place][:, :, :count]))
            ends[graph.operand_leaf(operands, place)] = x, x
    return ends


def _collapsed(x: Array) -> Array:
    """With one entry on the batch axis, and on the head axis, where all are the same."""
    x = x[:1] if (x == x[:1]).all() else x
    return x[:, :1] if (x == x[:, :1]).all() else x
