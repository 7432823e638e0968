"""The causal scan through the real launchers."""

import numpy as np
import pytest

import arrayattn as aa
from tests import spoiled_tokens
from tests.calls import random_call
from tests.compare import TOLERANCE, assert_close
from tests.metal.comparison import check, normal
from tests.packed_factors import assert_nan_stays_in_its_document

both = pytest.mark.parametrize("mechanism", ["agf", "linear"])
KEY_MASK = np.arange(45) % 7 > 1


@both
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 1, "width": 1},
        {"length": 45, "heads": 4, "kv_heads": 2, "width": 9, "value_width": 19},
        {"length": 9, "queries": 5, "batch": (), "width": 70, "value_width": 128},
    ],
    ids=["tiny", "shared heads", "wide"],
)
def test_against_the_literal_references(metal, mechanism, sizes):
    metal.check(random_call(mechanism, causal=True, **sizes), via="autodiff")


@pytest.mark.parametrize("basis", ["monomial", "legendre", "chebyshev"])
def test_each_basis(metal, basis):
    metal.check(random_call("agf", causal=True, basis=basis))


@both
def test_masked_keys_may_hold_anything(metal, mechanism):
    call = random_call(mechanism, length=45, causal=True, key_mask=KEY_MASK)
    hidden = {x: np.where(KEY_MASK[:, None], call.args[x], np.nan) for x in "kv"}
    metal.check(call.but(**hidden), expected=call.reference())


@both
def test_keys_that_differ_by_hundreds(metal, mechanism):
    call = random_call(mechanism, length=45, causal=True)
    metal.check(call.but(k=np.round(100 * call.args["k"])))


@both
@pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])
def test_packed_documents(metal, mechanism, causal):
    call = random_call(mechanism, length=45, heads=4, kv_heads=2)
    segments = np.array([np.repeat([0, 1, 0], [1, 30, 14]), np.repeat([0, 1], [44, 1])])
    options = {"causal": causal, "segments": segments, "key_mask": KEY_MASK}
    check(metal, getattr(aa, call.function), *call.args.values(), **options)


def test_half_precision(metal):
    data = (normal(seed, 2, 45, 8) for seed in range(3))
    check(metal, aa.linear_attention, *data, dtype="float16", causal=True)


def test_a_long_sum_does_not_drift(metal):
    ones = metal.library.array(np.full((1, 20_000, 1), 0.1), "float32")
    out = aa.linear_attention(ones, ones, ones, causal=True, impl="fused")
    assert_close(metal.library.numpy(out)[0, -1], [0.1], TOLERANCE["float32"] / 10)


@pytest.mark.parametrize("name", spoiled_tokens.LINEAR_CASES)
def test_a_spoiled_token_reaches_only_the_rows_that_see_it(metal, name):
    spoiled_tokens.LINEAR_CASES[name].check(metal, gradients="q")


@pytest.mark.parametrize("causal", [False, True])
def test_nan_stays_in_its_document(metal, causal):
    assert_nan_stays_in_its_document(metal, "agf", causal)
