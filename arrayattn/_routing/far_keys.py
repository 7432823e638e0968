"""Gives a long first-use sample tiles that the search leaves out.

A mask hides some. The formula hides or starves others, if it would with real positions and gates.
"""

from typing import Any

import numpy as np

from arrayattn._engines.portable import Portable
from arrayattn._routing.dispatch import NUMPY
from arrayattn._rules.differences import SUM_PARTS
from arrayattn_backends.problems import Array, Pairwise

_HIDDEN = slice(60, 260)
_GATE = -1 / 64  # of each token
_NEAR = 150  # keys, as many as the other samples have
_LARGEST, _MOST_ERROR = 2.0**10, 1e-3


def far_keys(problem: Pairwise) -> tuple[Array, dict[int, Array]]:
    """A key mask for a problem in NumPy, and some new operands by their place."""
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    shown = np.ones((1, keys), bool)
    shown[:, _HIDDEN] = False
    positions = {"query": np.arange(keys - queries, keys), "key": np.arange(keys)}
    changed = {}
    for place, (name, kind, of_type) in enumerate(problem.formula.operands):
        if kind in positions and (of_type == "int" or name.endswith(f".{SUM_PARTS[0]}")):
            x = positions[kind] * (1 if of_type == "int" else _GATE)
            changed[place] = np.broadcast_to(x, problem.operands[place].shape).copy()
    operands = tuple(changed.get(place, x) for place, x in enumerate(problem.operands))
    if _suits_float32(problem._replace(key_mask=shown, operands=operands)):
        return shown, changed
    return np.arange(keys)[None] >= keys - _NEAR, {}


def _suits_float32(problem: Pairwise) -> bool:
    """Our numbers may make a rule grow with the distance where its user's make it fade."""

    def narrow(x: Any) -> Array:
        return x.astype(np.float32) if x is not None and x.dtype == np.float64 else x

    (q, k, v), operands = map(narrow, problem[:3]), tuple(map(narrow, problem.operands))
    narrowed = problem._replace(q=q, k=k, v=v, operands=operands, sinks=narrow(problem.sinks))
    with np.errstate(all="ignore"):
        right, found = (Portable(NUMPY).pairwise_forward(x).out for x in (problem, narrowed))
        size = abs(right).max()
        return bool(size <= _LARGEST and abs(found - right).max() <= _MOST_ERROR * size)
