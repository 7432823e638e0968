"""Where a score rule mixes NumPy's numbers, conditions and integers, it gets NumPy's values."""

from types import SimpleNamespace

import numpy as np
import pytest

import arrayattn as aa
from arrayattn_backends.formulas import evaluation

EYE, PLACES = np.eye(9, dtype=np.float32), np.arange(9)


def assert_weights_are_numpys(weight, impl="auto"):
    def formula(xp, pair):
        return weight(xp, pair.query_index, pair.key_index)

    expected = formula(np, SimpleNamespace(query_index=PLACES[:, None], key_index=PLACES))
    found = aa.score_rule(softmax=False)(formula)(EYE, EYE, EYE, impl=impl)
    np.testing.assert_array_equal(found, np.broadcast_to(expected, found.shape))


WEIGHTS = {
    "a NumPy number compared": lambda xp, i, j: (np.sqrt(8.0) < i) * 2 + (np.int64(3) == j),
    "a NumPy number before ^": lambda xp, i, j: (np.int64(6) ^ i) + (np.True_ ^ (i < j)),
    "abs and floor of conditions": lambda xp, i, j: abs(i > 2) + ~xp.floor(j > 2),
    "a clipped condition": lambda xp, i, j: ~xp.clip(i > 2, j > 6, j > 2),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_mixed_types(name):
    assert_weights_are_numpys(WEIGHTS[name])


def test_a_power_of_integers_is_exact_even_if_the_devices_pow_is_not(monkeypatch):
    monkeypatch.setitem(evaluation._OPERATORS, "pow", lambda a, b: a**b * (1 - 2.0**-22))
    assert_weights_are_numpys(lambda xp, i, j: j % 2 ** (i % 4) == 0, "portable")


def test_an_overflow_is_refused_with_its_line():
    with pytest.raises(TypeError, match=r"cannot be a rule: int too large(.|\n)*test_like_numpy"):
        aa.score_rule(lambda xp, pair: pair.score * 10**400)
