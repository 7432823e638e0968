"""Small problems that run the same compiled code as a given recurrent one.

Nothing says which values make a user's rule decay. So a few choices of sign are tried on the
portable path, and the first under which the results stay moderate is taken.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from arrayattn._engines.arrays import working_dtype
from arrayattn._engines.documents import segments_of
from arrayattn._engines.portable import Portable
from arrayattn._routing.dispatch import NUMPY
from arrayattn_backends.formulas.graph import ZERO, in_order
from arrayattn_backends.formulas.recurrence import DECAY
from arrayattn_backends.problems import Array, Recurrent, Segments, StateCotangents
from arrayattn_backends.protocols import Backend

_HEADS = 2
_LONG = 530  # kernels split a head of this length between blocks
_BUSY, _SHORT = 75, 9
_DOCUMENTS = (3, 1, 40, 31)
_STRONG = 1024  # times a mild gate
_RISEN = 16  # a key, far above the others
_MODERATE = 256.0  # far from float16's limit


class StateSample(NamedTuple):
    problem: Recurrent
    cotangents: StateCotangents  # which want nothing yet


class _Choice(NamedTuple):
    length: int
    strong: bool  # some gates all but erase the state
    positive: bool  # q, k and v
    negated: tuple[int, ...]  # the places of some gates


def state_samples(backend: Backend, model: Recurrent) -> Iterator[tuple[StateSample, StateSample]]:
    """Each in float64 NumPy arrays, and beside `model`.

    They are a long row; one with documents, a mask and shared heads; and one token. In each, some
    gates all but erase the state. The long row and the token keep a mild head too.
    """
    formula = model.formula
    leaves = (x for x in in_order([formula.terms.get(DECAY, ZERO)]) if x.op == "operand")
    gates = tuple(x.value for x in leaves if x.value > 2 and x.type == "float")
    signs = list(dict.fromkeys([gates, *((x,) for x in gates), ()]))
    for length in (_LONG, _BUSY, 1):
        lengths, strengths = (length, min(length, _SHORT)), (True, False)
        for choice in dict.fromkeys(itertools.product(lengths, strengths, (False, True), signs)):
            sample = _sample(model, _Choice(*choice), gates, is_busy=length == _BUSY)
            with np.errstate(all="ignore"):
                out, (last, *_) = Portable(NUMPY).recurrent_forward(sample.problem)
            if all((np.abs(x) < _MODERATE).all() for x in (out, last)):
                break
        with backend.scope(model.q):
            placed = _placed(backend, model, sample)
        yield sample, placed


def _sample(
    model: Recurrent, choice: _Choice, gates: tuple[int, ...], is_busy: bool
) -> StateSample:
    rng, formula, length = np.random.default_rng(0), model.formula, choice.length
    # Kernels pad rows to a multiple of 32.
    width, value_width = (32 * math.ceil(x.shape[3] / 32) - 2 * is_busy for x in model[1:3])
    unit = 1.0 if formula.carries else 2.0 ** -math.ceil(math.log2(width) / 2)
    key_heads = 1 if is_busy else _HEADS

    def normal(*shape: int) -> Array:
        return np.round(16 * rng.standard_normal((1, *shape))) / 16  # exact in every float type

    q, k = (unit * normal(heads, length, width) for heads in (_HEADS, key_heads))
    data = [q, k, normal(key_heads, length, value_width)]
    steep = np.s_[:, :, 5::37] if is_busy else np.s_[:, 0, length // 2]
    if choice.strong and formula.carries and is_busy:  # whose state decays when its keys rise
        k[:, :, 4:9] = -40
    elif choice.strong and formula.carries:
        k[steep] = _RISEN

    operands = []
    tails = {"token": (), "like_k": (width,), "like_v": (value_width,)}
    for place, given in enumerate(model.operands, 3):
        _, kind, type = formula.operands[place]
        shape = (_HEADS, given.shape[1]) if kind == "head" else (1, _HEADS, length, *tails[kind])
        x = rng.integers(16, 60, shape) / 64
        if place in gates:
            x /= -32 if place in choice.negated else 32
            x[np.s_[:1] if kind == "head" else steep] *= _STRONG**choice.strong
        elif kind == "like_k":
            x *= unit
        operands.append(x > 0.4 if type == "bool" else x)

    state_heads = key_heads if formula.carries else _HEADS
    initial = [unit * normal(state_heads, width, value_width)]
    if formula.carries:
        initial += [np.zeros(initial[0].shape[:3]), 1 + np.abs(normal(state_heads, width))]
    q, k, v = map(np.abs, data) if choice.positive else data
    problem = Recurrent(q, k, v, formula, tuple(operands), _HEADS, state_heads, (*initial,), True)
    if is_busy:
        labels = np.repeat(np.arange(len(_DOCUMENTS)), _DOCUMENTS)[None, :length]
        key_mask = None if formula.carries else rng.random((1, length)) < 0.8
        problem = problem._replace(key_mask=key_mask, segments=segments_of(NUMPY, labels))
    d_last = None if formula.carries else normal(state_heads, width, value_width)
    cotangents = StateCotangents(normal(_HEADS, length, value_width), d_last, frozenset())
    return StateSample(problem, cotangents)


def _placed(backend: Backend, model: Recurrent, sample: StateSample) -> StateSample:
    (problem, cotangents), working = sample, working_dtype(backend.xp, model.q.dtype)

    def place(x: Array, dtype: object = None) -> Array:
        return None if x is None else backend.from_numpy(x, model.q, dtype)

    q, k, v, d_out = (place(x, model.q.dtype) for x in (*problem[:3], cotangents.out))
    pairs = zip(problem.operands, model.operands, strict=True)
    problem = problem._replace(
        q=q,
        k=k,
        v=v,
        operands=tuple(place(x, like.dtype) for x, like in pairs),
        initial=tuple(place(x, working) for x in problem.initial or ()),
        key_mask=place(problem.key_mask),
        segments=problem.segments and Segments(*map(place, problem.segments)),
    )
    return StateSample(
        problem, StateCotangents(d_out, place(cotangents.state, working), frozenset())
    )
