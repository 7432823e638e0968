"""Packed AGF and linear attention without `causal`, through the real launchers."""

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import random_call
from tests.compare import TOLERANCE, assert_close
from tests.metal.comparison import check, normal
from tests.packed_factors import assert_nan_stays_in_its_document

SEGMENTS = np.array([np.repeat([0, 1, 0], [1, 30, 14]), np.repeat([0, 1], [44, 1])])


@pytest.mark.parametrize("mechanism", ["agf", "linear"])
@pytest.mark.parametrize(("width", "value_width", "shift"), [(9, 19, 400), (70, 128, 0)])
def test_packed_documents(metal, mechanism, width, value_width, shift):
    sizes = {"heads": 2, "kv_heads": 1, "width": width, "value_width": value_width}
    call = random_call(mechanism, length=45, **sizes)
    args = call.but(k=np.round(16 * call.args["k"]) / 16 + shift).args.values()
    check(
        metal, getattr(aa, call.function), *args, segments=SEGMENTS, key_mask=np.arange(45) % 7 > 1
    )


def test_half_precision(metal):
    data = (normal(seed, 2, 1, 45, 8) for seed in range(3))
    check(metal, aa.linear_attention, *data, dtype="float16", segments=SEGMENTS)


def test_a_long_sum_does_not_drift(metal):
    ones = metal.library.array(np.full((1, 20_000, 1), 0.1), "float32")
    segments = metal.library.array(np.zeros(20_000, np.int32))
    out = aa.linear_attention(ones, ones, ones, segments=segments, impl="fused")
    assert_close(metal.library.numpy(out)[0, -1], [0.1], TOLERANCE["float32"] / 10)


def test_nan_stays_in_its_document(metal):
    assert_nan_stays_in_its_document(metal, "agf", False)
