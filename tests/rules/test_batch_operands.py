"""An operand with one number for each batch item."""

import numpy as np
import pytest

import arrayattn as aa
from examples.gallery import prefix_lm_attention
from tests.calls import rounded
from tests.compare import assert_close
from tests.rules.rule_calls import RuleCall

RNG = np.random.default_rng(0)


def tempered(xp, pair, heat, prefix, is_local):
    visible = (pair.key_index < prefix) | (pair.lag >= 0)
    return xp.where(visible & (~is_local | (pair.lag < 3)), pair.score * heat, -xp.inf)


@pytest.mark.parametrize("via", ["vjp", "autodiff"])
@pytest.mark.parametrize("items", [3, 1], ids=["own", "shared"])
def test_against_the_dense_formula(backend, via, items):
    """There are as many heads and queries as batch items, so no other axis would fail."""
    q, k, v = (rounded(RNG.standard_normal((3, 3, n, 4)), "float32") for n in (3, 9, 9))
    operands = {"heat": [0.5, 1.0, 2.0], "prefix": [8, 0, 9], "is_local": [False, True, False]}
    arguments = {"q": q, "k": k, "v": v} | {n: np.array(x[:items]) for n, x in operands.items()}
    RuleCall(tempered, dict.fromkeys(operands, "batch"), arguments).check(backend, via=via)


def test_it_broadcasts_to_the_batch_axes():
    x, prefixes = RNG.standard_normal((2, 3, 2, 6, 4)), np.array([[1], [4]])
    found = prefix_lm_attention(x, x, x, prefixes)
    for item, (prefix,) in enumerate(prefixes):
        assert_close(found[item], prefix_lm_attention(*[x[item]] * 3, int(prefix)), 1e-12)
        assert_close(found[item, 0], prefix_lm_attention(*[x[item, 0]] * 3, np.array(prefix)), 1e-9)
    with pytest.raises(ValueError, match=r"prefix has shape \(2,\); expected the batch axes"):
        prefix_lm_attention(x, x, x, prefixes[:, 0])


def test_float64_is_subtracted_before_it_is_rounded():
    rule = aa.score_rule(now="batch", then="key")(lambda xp, pair, now, then: -abs(now - then))
    x, now = RNG.standard_normal((2, 1, 5, 4), np.float32), np.array([1.0, 3.0])
    then = np.arange(5.0)
    assert_close(rule(x, x, x, now + 1.7e9, then + 1.7e9), rule(x, x, x, now, then), 1e-6)


def test_a_layer_has_no_source_for_one():
    from arrayattn.layers.torch import RuleAttention

    with pytest.raises(TypeError, match="no source for the batch operand 'prefix'"):

        class Prefixed(RuleAttention):
            rule, operands = prefix_lm_attention, {"prefix": 4}
