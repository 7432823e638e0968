import tracemalloc

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn.analysis import attention_weights
from tests import references
from tests.backends import Backend
from tests.calls import random_call
from tests.compare import assert_close
from tests.libraries import LIBRARIES

NUMPY = Backend(LIBRARIES["numpy"], "portable")
PADDING = np.arange(7) >= np.array([[0], [2]])
RNG = np.random.default_rng(0)


def weights_of(backend, call, dtype="float32", **rows):
    with backend.library.using(dtype):
        fn, args, options = backend.bind(call, dtype)
        return backend.library.numpy(attention_weights(fn, *args, **rows, **options))


def literal_weights(call):
    """The reference's output when the values are the identity matrix."""
    v = call.args["v"]
    identity = np.broadcast_to(np.eye(v.shape[-2]), (*v.shape[:-1], v.shape[-2]))
    if call.mechanism == "rfa":
        call = call.but(rotate_values=False)
    if call.mechanism != "rpc":
        return call.but(v=identity).reference(gradients=False)["out"]

    # RPC's weights depend on its values, so take the arguments of the reference's last attention.
    attend, seen = references.softmax_attention, []

    def spy(q, k, v, **options):
        seen.append(attend(q, k, torch.tensor(identity), **options))
        return attend(q, k, v, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(references, "softmax_attention", spy)
        call.reference(gradients=False)
    return seen[-1].numpy()


@pytest.mark.parametrize("causal", [False, True])
def test_weights_match_the_reference(portable, mechanism, causal):
    call = random_call(mechanism, causal=causal, key_mask=PADDING)
    expected = literal_weights(call)
    assert_close(weights_of(portable, call), expected, 2e-5)
    assert_close(
        weights_of(portable, call, rows=[5, -1, 0, 5]), expected[..., [5, 6, 0, 5], :], 2e-5
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("softmax", {"window": (2, 1), "alibi": RNG.random(4), "scale": 0.3, "queries": 5}),
        ("softmax", {"bias": RNG.random((4, 7, 7)), "mask": RNG.random((7, 7)) < 0.5}),
        ("softmax", {"causal": True, "queries": 9}),
        ("linear", {"causal": True, "queries": 3}),
        ("agf", {"basis": (1.5, -1.5), "queries": 3, "value_width": 6}),
        ("scaled", {"queries": 3, "causal": True}),
        ("rfa", {"times": RNG.random((2, 7)) * 9, "key_mask": PADDING, "weight": "gaussian"}),
        ("rfa", {"times": np.arange(7), "query_times": np.array([7.5, 20]), "queries": 2}),
        ("rfa", {"window": (2, 0), "queries": 4}),
    ],
)
def test_options_and_shared_heads(kind, options):
    call = random_call(kind, heads=4, kv_heads=2, **options)
    expected = literal_weights(call)
    assert_close(weights_of(NUMPY, call, "float64"), expected, 1e-9)
    assert_close(weights_of(NUMPY, call, "float64", rows=[1]), expected[..., 1:2, :], 1e-9)


def test_scaled_with_a_whole_matrix():
    call = random_call("scaled", causal=True, key_mask=PADDING).but(s=RNG.random((2, 7, 7)))
    assert_close(weights_of(NUMPY, call, "float64"), literal_weights(call), 1e-9)


def test_weights_times_values_is_the_output_across_tiles(mechanism):
    call = random_call(mechanism, batch=(), length=600, causal=True)
    if mechanism == "rfa":
        call = call.but(rotate_values=False)
    weights = weights_of(NUMPY, call, "float64")
    assert_close(weights @ call.args["v"], NUMPY.forward(call, "float64"), 1e-9)


def test_garbage_under_the_mask_gets_no_weight(mechanism):
    call = random_call(mechanism, key_mask=PADDING)
    dirty = {name: np.where(PADDING[:, None, :, None], call.args[name], np.nan) for name in "kv"}
    assert_close(weights_of(NUMPY, call.but(**dirty)), literal_weights(call), 2e-5)


def test_chosen_rows_of_a_long_input_fit(mechanism):
    length = 4096
    fn, args, options = NUMPY.bind(random_call(mechanism, batch=(), heads=1, length=length))
    tracemalloc.start()
    try:
        weights = attention_weights(fn, *args, rows=[0, 2000, -1], **options | {"impl": "auto"})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weights.shape == (1, 3, length)
    assert peak < length * length * 4 / 4


def test_only_an_attention_has_weights():
    with pytest.raises(TypeError, match="not an attention"):
        attention_weights(aa.rope, np.ones((5, 4)))


@pytest.mark.parametrize("impl", ["portable", "auto"])
def test_autograd_sees_through_the_weights(mechanism, impl):
    def gradient(backend, attend):
        call = random_call(mechanism, causal=True)
        call = call.but(rotate_values=False) if mechanism == "rfa" else call
        fn, args, options = backend.bind(call, "float64")
        k, v = (args[[*call.args].index(name)] for name in "kv")
        k.requires_grad_()
        return torch.autograd.grad(attend(fn, args, options, v).square().sum(), k)[0]

    backend = Backend(LIBRARIES["torch"], impl)
    through_weights = gradient(backend, lambda f, a, o, v: attention_weights(f, *a, **o) @ v)
    assert_close(through_weights, gradient(backend, lambda f, a, o, v: f(*a, **o)), 1e-9)


def test_one_head_gives_one_matrix():
    x = RNG.random((5, 4))
    assert attention_weights(aa.softmax_attention, x, x, x, rows=slice(1, 4)).shape == (3, 5)
    assert attention_weights(aa.linear_attention, x, x, x, rows=[]).shape == (0, 5)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (np.matmul, {}, TypeError, "own functions"),
        (aa.softmax_attention, {"rows": [5]}, IndexError, "5 queries"),
        (aa.softmax_attention, {"rows": [0.5]}, TypeError, "rows"),
        (aa.softmax_attention, {"rows": [True]}, TypeError, "rows"),
        (aa.softmax_attention, {"casual": True}, TypeError, "casual"),
    ],
)
def test_bad_arguments_are_named(fn, options, error, message):
    x = np.ones((5, 4))
    with pytest.raises(error, match=message):
        attention_weights(fn, x, x, x, **options)
