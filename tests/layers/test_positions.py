"""`attend` with `positions`, which stand in for the tokens' places in the row."""

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_close

HEADS = np.random.default_rng(0).normal(size=(3, 1, 2, 6, 4))
PLACES = np.array([0, 1, 4, 5])


@aa.score_rule(table="lag")
def everywhere(xp, pair, table):
    i, j = pair.query_index, pair.key_index
    return pair.score + table + xp.sin(0.7 * j) + xp.where(i - j == 3, 1.0, 0.0) - 0.1 * pair.lag


def build(framework, name, **options):
    declared = {"rule": everywhere, "operands": {"table": np.arange(7.0) % 3}}
    framework.layers["mine"] = type("Mine", (framework.module.RuleAttention,), declared)
    return framework.build(name, causal=True, **options)


def attend(framework, layer, heads=HEADS[..., PLACES, :], **options):
    array = framework.library.array
    arrays = {name: array(x) for name, x in options.items() if isinstance(x, np.ndarray)}
    out = layer.attend(*(array(x, "float32") for x in heads), **options | arrays)
    return framework.library.numpy(out)


@pytest.mark.parametrize(
    ("name", "options", "given"),
    [
        ("alibi", {}, {}),
        ("alibi", {}, {"softcap": 0.5, "scale": 2.0}),
        ("rope", {}, {}),
        ("sc-rfa", {}, {}),
        ("scaled", {"length": 6}, {}),
        ("mine", {}, {}),
    ],
)
def test_positions_equal_a_row_with_hidden_tokens_in_the_gaps(framework, name, options, given):
    layer = build(framework, name, **options)
    expected = attend(framework, layer, HEADS, key_mask=np.isin(range(6), PLACES), **given)
    found = attend(framework, layer, positions=PLACES, **given)
    assert_close(found, expected[:, :, PLACES], 1e-5)


def test_a_layer_takes_positions_only_where_it_can_follow_them(framework):
    mine = build(framework, "mine")
    with pytest.raises(ValueError, match="reads no positions"):
        attend(framework, build(framework, "softmax"), positions=PLACES)
    with pytest.raises(ValueError, match=r"positions has shape \(2,\)"):
        attend(framework, mine, positions=PLACES[:2])
    with pytest.raises(TypeError, match="must be integers"):
        attend(framework, mine, positions=PLACES.astype(np.float32))
    with pytest.raises(ValueError, match="cannot decode with positions"):
        attend(framework, mine, positions=PLACES, state=aa.DecodeState())
    past_the_end = attend(framework, build(framework, "scaled", length=5), positions=PLACES)
    assert np.isnan(past_the_end[:, :, -1]).all()
