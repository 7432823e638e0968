"""Causal AGF and linear attention, which carry a peak and a total beside the state."""

import numpy as np
import pytest

import arrayattn as aa
from tests import spoiled_tokens
from tests.calls import rounded
from tests.compare import TOLERANCE, assert_close
from tests.cuda.cases import call_in, padding, with_garbage
from tests.packed_factors import assert_nan_stays_in_its_document, packed_case

exhaustive = pytest.mark.exhaustive
both = pytest.mark.parametrize("mechanism", ["agf", pytest.param("linear", marks=exhaustive)])


def causal(mechanism, dtype="float32", **sizes):
    return call_in(dtype, mechanism, causal=True, **sizes)


def test_agf_with_shared_heads_and_garbage_in_masked_keys(backend):
    key_mask = padding(2, 45)
    key_mask[1, :35] = False
    sizes = {"batch": (2,), "heads": 2, "kv_heads": 1, "length": 45, "width": 9, "value_width": 19}
    call = causal("agf", **sizes, key_mask=key_mask)
    result = backend.check(with_garbage(call), expected=call.reference())
    assert not result["out"][1, :, :35].any()


@both
@pytest.mark.parametrize("keys", ["leaping", *(pytest.param(x, marks=exhaustive) for x in "+-")])
def test_keys_that_differ_by_hundreds(backend, mechanism, keys):
    call = causal(mechanism, heads=1, length=100, key_mask=padding(1, 100))
    trend = 3.0 * np.arange(100)[:, None]
    leaps = np.random.default_rng(0).choice([-300, 0, 400], (100, 4), p=[0.5, 0.49, 0.01])
    k = call.args["k"] + {"+": trend, "-": -trend, "leaping": leaps}[keys]
    backend.check(call.but(k=rounded(k, "float32")))


@both
def test_nan_stays_in_its_document(backend, mechanism):
    assert_nan_stays_in_its_document(backend, mechanism, True)


@both
def test_decoding_in_pieces(backend, mechanism):
    call = causal(mechanism, kv_heads=1, length=75, width=8, key_mask=padding(1, 75))
    function, args, options = backend.bind(call)
    count, state, pieces = len(call.data_names), aa.DecodeState(), []
    for piece in (np.s_[:37], np.s_[37:38], np.s_[38:]):
        tokens = [x[:, :, piece] for x in args[:count]]
        key_mask = options["key_mask"][:, piece]
        out = aa.decode(function, state, *tokens, *args[count:], key_mask=key_mask, impl="fused")
        pieces.append(backend.library.numpy(out))
    expected = call.reference(gradients=False)["out"]
    assert_close(np.concatenate(pieces, axis=2), expected, TOLERANCE["float32"])


@exhaustive
@pytest.mark.parametrize("mechanism", ["agf", "linear"])
def test_packed_documents(backend, mechanism):
    call, expected = packed_case(mechanism, True)
    backend.check(call, expected=expected)


@exhaustive
@pytest.mark.parametrize("mechanism", ["agf", "linear"])
@pytest.mark.parametrize(("length", "queries"), [(1, 1), (70, 20), (20, 70), (530, 530)])
def test_lengths(backend, mechanism, length, queries):
    backend.check(causal(mechanism, heads=1, length=length, queries=queries))


@exhaustive
@pytest.mark.parametrize(
    ("mechanism", "dtype", "width"), [("agf", "float16", 70), ("linear", "bfloat16", 128)]
)
def test_sixteen_bits(backend, mechanism, dtype, width):
    backend.check(causal(mechanism, dtype, heads=1, length=70, width=width), dtype)


@exhaustive
@pytest.mark.parametrize(("order", "basis"), [(0, "legendre"), (7, (1.5, -1.5)), (32, "chebyshev")])
def test_filters(backend, order, basis):
    theta = rounded(np.random.default_rng(0).uniform(-1, 1, order + 1), "float32")
    backend.check(causal("agf", length=35, basis=basis).but(theta=theta))


@exhaustive
def test_a_long_sum_does_not_drift(backend):
    ones = backend.library.array(np.full((1, 20_000, 1), 0.1), "float32")
    out = aa.linear_attention(ones, ones, ones, causal=True, impl="fused")
    assert_close(backend.library.numpy(out)[0, -1], [0.1], TOLERANCE["float32"] / 10)


@exhaustive
@pytest.mark.parametrize("name", spoiled_tokens.LINEAR_CASES)
def test_a_spoiled_token_reaches_only_the_rows_that_see_it(backend, name):
    spoiled_tokens.LINEAR_CASES[name].check(backend, gradients="q")
