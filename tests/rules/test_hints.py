"""The first mistakes of those who come from SDPA or FlexAttention get the remedy."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional

import arrayattn as aa
from examples.gallery import soft_capped
from tests.compare import assert_close

X = np.random.default_rng(0).standard_normal((2, 3, 5, 4))
TOKENS_FIRST = X.swapaxes(1, 2)
WAYS = {
    "call": lambda function, *args, **options: function(*args, **options),
    "vjp": aa.vjp,
    "explain": aa.explain,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"is_causal": True}, "Write causal=.*query_start=0"),
        ({"attn_mask": X}, "Write mask= for booleans"),
        ({"dropout_p": 0.1}, "Write dropout="),
        ({"enable_gqa": True}, "Leave it out"),
        ({"key_padding_mask": X}, "key_mask=~key_padding_mask"),
        ({"score_mod": abs}, "score_rule"),
        ({"block_mask": None}, "score_rule"),
        ({"mask": lambda b, h, i, j: i >= j}, "score_rule"),
        ({"mask": np.zeros((5, 5))}, 'logits as (bias=|a "pair" operand).*mask != 0'),
        ({"key_mask": np.ones((2, 5), int)}, "key_mask != 0"),
    ],
    ids=lambda x: "".join(x) if isinstance(x, dict) else "",
)
def test_keywords(way, options, advice):
    for function, *operands in [(aa.softmax_attention,), (soft_capped, 2.0)]:
        with pytest.raises(TypeError, match=advice):
            WAYS[way](function, X, X, X, *operands, **options)


def test_no_advice_names_a_keyword_that_the_function_lacks():
    with pytest.raises(TypeError, match=r"argument 'attn_mask'$"):
        aa.linear_attention(X, X, X, attn_mask=X)


def test_an_operand_may_have_such_a_name():
    rule = aa.score_rule(attn_mask="pair")(lambda xp, pair, attn_mask: pair.score + attn_mask)
    bias = X @ X.mT
    assert_close(rule(X, X, X, attn_mask=bias), aa.softmax_attention(X, X, X, bias=bias), 1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: aa.softmax_attention(x[:, :2], x, x),
        lambda x: aa.softmax_attention(x, x[:, :, :1], x[:, :, :1], mask=np.ones((5, 5), bool)),
        lambda x: aa.linear_attention(q=x, k=x, v=x, key_mask=np.ones((2, 5), bool)),
        lambda x: aa.rfa_attention(x, x, x, aa.rfa_dynamics(3, 4)),
        lambda x: aa.agf_attention(x, x, x, x, np.ones((3, 2))),
        lambda x: aa.rope(x, positions=np.arange(5)),
        lambda x: soft_capped(x, x, x, np.ones(3)),
    ],
)
def test_tokens_before_heads(call):
    with pytest.raises(ValueError, match=r"looks like \(batch, length, heads, width\)"):
        call(TOKENS_FIRST)


def test_a_layout_is_not_blamed_unless_that_would_mend_the_call():
    with pytest.raises(ValueError, match=r"with no head axis$"):
        aa.softmax_attention(X, X, X, key_mask=np.ones((2, 4), bool))


def test_a_compiled_call_gives_the_same_advice():
    attend = torch.compile(lambda x: aa.softmax_attention(x, x, x, is_causal=True), backend="eager")
    with pytest.raises(TypeError, match="Write causal="):
        attend(torch.from_numpy(X))


@pytest.mark.parametrize(
    "function", [lambda score, b, h, q_idx, kv_idx: score, lambda b, h, q_idx, kv_idx: q_idx > 0]
)
def test_flex_attentions_functions(function):
    with pytest.raises(TypeError, match=r"FlexAttention.*pair\.query_index"):
        aa.score_rule(function)


ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "log_sigmoid": functional.logsigmoid,
    "softplus": lambda x: functional.softplus(x, threshold=100),
    "silu": functional.silu,
    "relu": torch.relu,
}


@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_line_given_for_a_missing_function_is_right_to_the_last_digits(name, impl):
    with pytest.raises(TypeError, match=f"xp has no {name}") as of_scores:
        aa.score_rule(lambda xp, pair: getattr(xp, name)(pair.score))
    with pytest.raises(TypeError, match=f"xp has no {name}") as of_states:
        aa.state_rule(lambda xp, state, q, k, v: (state, getattr(xp, name)(v)))
    (line,) = {re.search("Write (.*)", str(x.value))[1] for x in (of_scores, of_states)}
    written = eval(f"lambda xp, x: {line}")

    x = torch.tensor([-60.0, -12, -0.5, 0.25, 3, 12], dtype=torch.float64, requires_grad=True)
    expected = ACTIVATIONS[name](x)
    (slopes,) = torch.autograd.grad(expected.sum(), x)
    np.testing.assert_allclose(written(np, x.detach().numpy()), expected.detach(), rtol=1e-12)

    weight = aa.score_rule(softmax=False, x="query")(lambda xp, pair, x: written(xp, x))
    output = aa.state_rule(x="token")(lambda xp, state, q, k, v, x: (state, v * written(xp, x)))
    ones = torch.ones(6, 1)
    for rule, keys in [(weight, 1), (output, 6)]:
        found = rule(ones, ones[:keys], ones[:keys], x.float(), impl=impl)[:, 0]
        np.testing.assert_allclose(found.detach(), expected.detach(), rtol=1e-5)
        np.testing.assert_allclose(torch.autograd.grad(found.sum(), x)[0], slopes, rtol=1e-5)
