"""Checks that a token with NaN or infinity reaches the rows that see it, and no others."""

from dataclasses import dataclass

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import TOLERANCE, assert_close

LENGTH, SPOILED, WIDTH = 75, 37, 8
_I, _J = np.arange(LENGTH)[:, None], np.arange(LENGTH)
_CAUSAL, _DOCUMENTS = _J <= _I, np.repeat([0, 1, 2], [35, 6, 34])
_PACKED = _DOCUMENTS[:, None] == _DOCUMENTS
_SCATTERED = np.random.default_rng(0).uniform(size=(LENGTH, LENGTH)) < 0.1
_NEAR = abs(_I - _J) <= 3
_DYNAMICS = aa.rfa_dynamics(2, WIDTH, damping=5)


@aa.score_rule(slope="head")
def hides_by_where(xp, pair, slope):
    return xp.where(abs(pair.lag) <= 3, pair.score - slope * pair.key_norm2, -xp.inf)


@aa.score_rule(table="lag")
def hides_by_a_sum(xp, pair, table):
    return pair.score + table + xp.where(abs(pair.lag) <= 3, 0.0, -xp.inf)


@aa.score_rule(shift="key", softmax=False)
def hides_by_zero(xp, pair, shift):
    return (2 + xp.tanh(pair.score + shift)) * (abs(pair.lag) <= 3)


@aa.score_rule(softmax=False)
def multiplies_the_score(xp, pair):
    return xp.where(abs(pair.lag) <= 3, pair.score, 0.0)


@dataclass
class Case:
    """`visible` says which keys reach each row. Every float array in `more` has a gradient."""

    function: object
    visible: np.ndarray
    more: dict
    data: str = "qkv"
    features: object = 1  # those to spoil

    def run(self, backend, dtype, data, cotangent=None):
        library = backend.library
        given = {name: library.array(x, dtype) for name, x in data.items()}
        names = list(given)
        for name, x in self.more.items():
            is_array = isinstance(x, np.ndarray)
            given[name] = x
            if is_array and x.dtype.kind == "f":
                given[name] = library.array(x, "float32")
                names.append(name)
            elif is_array:
                given[name] = library.array(x)
        if self.function is aa.rfa_attention:
            given["dynamics"] = aa.Dynamics(*(library.array(x, "float32") for x in _DYNAMICS))
            names.append("dynamics")
        if cotangent is None:
            return library.numpy(self.function(**given, impl=backend.impl)), {}
        out, pullback = aa.vjp(self.function, **given, wrt=names, impl=backend.impl)
        found = dict(zip(names, pullback(library.array(cotangent, dtype)), strict=True))
        if "dynamics" in found:
            found |= found.pop("dynamics")._asdict()
        return library.numpy(out), {name: library.numpy(x) for name, x in found.items()}

    def check(self, backend, dtype="float32", gradients=True):
        """Spoil one token in the first head, in each array of data in turn.

        `gradients` may be "q", for those of the queries in the other rows alone.
        """
        shape, tolerance = (1, 2, LENGTH, WIDTH), 5 * TOLERANCE[dtype]
        *arrays, cotangent = np.random.default_rng(1).normal(size=(len(self.data) + 1, *shape))
        clean = dict(zip(self.data, arrays, strict=True))
        for name, garbage in zip(self.data[::-1], [np.inf, np.nan, np.nan], strict=False):
            dirty = clean | {name: clean[name].copy()}
            dirty[name][0, 0, SPOILED, self.features] = garbage
            rows = np.zeros(shape[:3], bool)
            rows[0, 0] = _J == SPOILED if name == "q" else self.visible[:, SPOILED]
            assert 0 < rows.sum() < LENGTH
            ignoring = np.where(rows[..., None], 0.0, cotangent) if gradients else None
            expected, d_expected = self.run(backend, dtype, clean, ignoring)
            out, found = self.run(backend, dtype, dirty, ignoring)
            assert not np.isfinite(out[rows]).all(axis=-1).any(), name
            assert_close(out[~rows], expected[~rows], tolerance, name=f"out beside {name}")
            if not gradients:
                continue
            if gradients == "q":
                assert_close(found["q"][~rows], d_expected["q"][~rows], 10 * tolerance, name=name)
                continue
            # A loss that ignores the spoiled rows has the gradients that it would have had.
            for of, gradient in found.items():
                assert_close(gradient, d_expected[of], 10 * tolerance, name=f"d{of} beside {name}")
            # One that uses them gets NaN for the keys that they see, and for no others.
            keys = np.zeros_like(rows)
            keys[0, 0] = self.visible[rows[0, 0]].any(axis=0)
            found = self.run(backend, dtype, dirty, cotangent)[1]
            for of in self.data:
                reached = rows if of == "q" else keys
                assert not np.isfinite(found[of][reached]).all(axis=-1).any(), f"d{of}, {name}"
                assert_close(found[of][~reached], d_expected[of][~reached], 10 * tolerance, name=of)


def names(slow):
    """Those of `CASES`, with that mark on the ones that are much like others."""
    return [pytest.param(x, marks=[slow] * (x in _ALIKE)) for x in CASES]


def _softmax(visible, **more):
    return Case(aa.softmax_attention, visible, more)


_SLOPES, _MATRIX = np.array([0.5, 20.0]), np.random.default_rng(2).normal(size=_NEAR.shape) / 10
CASES = {
    "causal": _softmax(_CAUSAL, causal=True),
    "window": _softmax(_NEAR, window=(3, 3), sinks=_SLOPES / 10),
    "segments": _softmax(_PACKED, segments=_DOCUMENTS),
    "mask": _softmax(_SCATTERED, mask=_SCATTERED),
    "bias": _softmax(_SCATTERED, bias=np.where(_SCATTERED, 0.5, -np.inf)),
    # Weights that underflow are not hidden.
    "alibi": _softmax(_CAUSAL, causal=True, alibi=_SLOPES[::-1].copy()),
    "rfa": Case(aa.rfa_attention, _CAUSAL, {"causal": True}),
    "timed rfa": Case(aa.rfa_attention, _PACKED, {"segments": _DOCUMENTS, "times": _J * 0.25}),
    "rule's where": Case(hides_by_where, _NEAR, {"slope": _SLOPES / 100}),
    "rule's sum": Case(hides_by_a_sum, _NEAR, {"table": np.linspace(-1, 1, 5)}),
    "rule's zero": Case(hides_by_zero, _NEAR, {"shift": np.linspace(-1, 1, LENGTH)}),
    "rule's multiple": Case(multiplies_the_score, _NEAR, {}, features=...),
    "rpc": Case(aa.rpc_attention, _CAUSAL, {"causal": True, "iterations": 2, "lam": 1.5}, "kv"),
    "packed rpc": Case(aa.rpc_attention, _PACKED, {"segments": _DOCUMENTS, "iterations": 2}, "kv"),
    "scaled": Case(aa.scaled_attention, _CAUSAL, {"s": _SLOPES / 30, "causal": True}),
    "scaled by a matrix": Case(
        aa.scaled_attention, _PACKED, {"s": _MATRIX, "segments": _DOCUMENTS}
    ),
}
# These differ from others in Python that all backends share, so slow backends may leave them out.
_ALIKE = (
    "timed rfa",
    "rule's sum",
    "rule's multiple",
    "packed rpc",
    "scaled",
    "scaled by a matrix",
)
LINEAR_CASES = {
    "causal": Case(aa.linear_attention, _CAUSAL, {"causal": True}),
    "segments": Case(aa.linear_attention, _PACKED, {"segments": _DOCUMENTS}),
    "both": Case(aa.linear_attention, _PACKED & _CAUSAL, {"segments": _DOCUMENTS, "causal": True}),
}
