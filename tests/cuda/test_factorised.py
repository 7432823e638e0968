"""The factorised kernels against the literal references, at sizes that cross chunks and runs."""

import numpy as np
import pytest

import arrayattn as aa
from arrayattn_backends.gpu.limits import DTYPES
from tests.backends import Backend
from tests.calls import rounded
from tests.compare import TOLERANCE, Reference, assert_close
from tests.cuda.cases import call_in, padding, with_garbage
from tests.libraries import LIBRARIES
from tests.packed_factors import assert_nan_stays_in_its_document, labels, packed_case

both_mechanisms = pytest.mark.parametrize("mechanism", ["agf", "linear"])


@both_mechanisms
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [64, 128])
def test_every_variant(cuda, mechanism, dtype, width):
    cuda.check(call_in(dtype, mechanism, heads=1, length=70, width=width), dtype)


@both_mechanisms
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 1},
        {"length": 33, "heads": 4, "kv_heads": 2, "batch": (2,), "width": 3, "value_width": 21},
        {"length": 270, "queries": 20, "heads": 1},
        {"length": 20, "queries": 270, "heads": 1},
    ],
    ids=str,
)
def test_shapes(cuda, mechanism, sizes):
    cuda.check(call_in("float32", mechanism, **sizes))


@both_mechanisms
def test_three_runs_with_padding(cuda, mechanism):
    key_mask = padding(3, 530)
    key_mask[1, :300] = key_mask[2] = False
    sizes = {"batch": (3,), "heads": 1, "length": 530}
    call = call_in("float32", mechanism, **sizes, key_mask=key_mask)
    result = cuda.check(with_garbage(call), expected=call.reference())
    assert not result["out"][2].any()
    assert not result["grad_k"][1, :, :300].any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("keys", ["rising", "falling", "leaping"])
def test_keys_that_differ_by_hundreds(cuda, dtype, keys):
    call = call_in(dtype, "agf", heads=1, length=290)
    trend = 3.0 * np.arange(290)[:, None]
    leaps = np.random.default_rng(0).choice([-300, 0, 400], (290, 4), p=[0.5, 0.49, 0.01])
    k = call.args["k"] + {"rising": trend, "falling": -trend, "leaping": leaps}[keys]
    call = call.but(k=rounded(k, dtype))
    expected = call.reference()
    if (dtype, keys) == ("float16", "rising"):
        # The last key has nearly all the weight, so its gradient's two terms all but cancel. Each
        # comes from sums that were rounded to TF32 twice, which counts as terms twice the size.
        sizes = call.term_sizes()
        expected = Reference(expected, lambda: sizes | {"grad_k": 2 * sizes["grad_k"]})
    cuda.check(call, dtype, expected=expected)


@both_mechanisms
def test_packed_documents(cuda, mechanism):
    call, expected = packed_case(mechanism, False)
    cuda.check(call, expected=expected)


def test_nan_stays_in_its_document(cuda):
    assert_nan_stays_in_its_document(cuda, "agf", False)


def test_a_document_across_three_runs_in_16_bits(cuda):
    segments = labels([(3, 20, 520, 9, 8)])
    call = call_in("bfloat16", "agf", heads=1, length=560, segments=segments)
    expected = Backend(LIBRARIES["numpy"], "portable").run(call, "float64")
    cuda.check(call, "bfloat16", expected=expected)


@pytest.mark.parametrize(("order", "basis"), [(0, "legendre"), (7, (1.5, -1.5)), (32, "chebyshev")])
def test_filters(cuda, order, basis):
    theta = rounded(np.random.default_rng(0).uniform(-1, 1, order + 1), "float32")
    cuda.check(call_in("float32", "agf", length=35, basis=basis).but(theta=theta))


@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
def test_decoding_in_pieces(cuda, mechanism):
    call = call_in("float32", mechanism, kv_heads=1, length=45, width=8, causal=True)
    function, args, _ = cuda.bind(call)
    count, state, pieces = len(call.data_names), aa.DecodeState(), []
    for piece in (slice(0, 37), slice(37, 38), slice(38, 45)):
        tokens = [x[:, :, piece] for x in args[:count]]
        out = aa.decode(function, state, *tokens, *args[count:], impl="fused")
        pieces.append(cuda.library.numpy(out))
    expected = call.reference(gradients=False)["out"]
    assert_close(np.concatenate(pieces, axis=2), expected, TOLERANCE["float32"])
