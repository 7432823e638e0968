"""Edge cases of who attends to whom: empty rows, padding, causality and shared heads."""

import numpy as np
import pytest

from tests.calls import Call, random_call
from tests.compare import assert_close, assert_results_close

either_way = pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])
softmax_only = pytest.mark.parametrize("mechanism", ["softmax"])


def flat(queries, values, **options):
    """Softmax with q = k = 0, so each row is the mean of the values that it may see."""
    v = np.array(values, float)[None, :, None]
    args = {"q": np.zeros((1, queries, 1)), "k": np.zeros_like(v), "v": v}
    return Call("softmax_attention", args, options)


@softmax_only
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (flat(2, [5, np.nan], key_mask=np.array([True, False])), [5, 5]),
        (flat(1, [1, 2, 6], causal=True), [3]),
        (flat(3, [2, 4], causal=True), [0, 2, 3]),
        (flat(3, [1, 2, 6], window=(1, 0)), [1, 1.5, 4]),
        (flat(3, [1, 2, 6], window=(0, 1)), [1.5, 4, 6]),
        (flat(3, [1, 2, 6], window=(0, 5), causal=True), [1, 2, 6]),
        (flat(3, [1, 2, 6], window=(2**40, 2**40)), [3, 3, 3]),
    ],
)
def test_worked_examples(backend, mechanism, call, expected):
    assert_close(backend.forward(call).ravel(), expected, 1e-6)


def test_a_row_that_the_mask_empties_is_zero(portable):
    mask = np.array([[True, True], [False, False]])
    assert_close(portable.check(flat(2, [1, 3], mask=mask))["out"].ravel(), [2, 0], 1e-6)
    result = portable.check(random_call("rfa", length=2, mask=mask))
    assert not result["out"][..., 1, :].any()
    assert not result["grad_q"][..., 1, :].any()


@either_way
def test_an_item_that_is_all_padding_is_zero(backend, mechanism, causal):
    call = random_call(mechanism, causal=causal, key_mask=np.array([[False] * 7, [True] * 7]))
    result = backend.check(call)
    for name in ["out", *(f"grad_{name}" for name in call.data_names)]:
        assert not result[name][0].any(), name


@either_way
@pytest.mark.parametrize(
    "sizes", [{"length": 0, "queries": 3}, {"queries": 0}, {"length": 0}, {"batch": (0,)}], ids=str
)
def test_empty_axes(backend, mechanism, causal, sizes):
    if mechanism == "rpc":
        sizes = sizes if "batch" in sizes else {"length": 0}
    call = random_call(mechanism, causal=causal, **sizes)
    if mechanism == "rfa" and sizes.get("queries"):
        call = call.but(query_times=np.arange(3.0))
    result = backend.run(call)
    assert result["out"].shape == call.args[call.data_names[0]].shape
    assert not result["out"].any()
    for name, x in call.inputs.items():
        assert result[f"grad_{name}"].shape == x.shape
        assert not result[f"grad_{name}"].any()


@either_way
@pytest.mark.parametrize("via", ["vjp", "autodiff"])
def test_garbage_under_the_key_mask_is_hidden(backend, mechanism, causal, via):
    key_mask = np.array([[0, 1, 1, 0, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0]], bool)
    call = random_call(mechanism, causal=causal, key_mask=key_mask)
    hidden = np.broadcast_to(~key_mask[:, None, :, None], (2, 2, 7, 4))
    garbage = np.resize([np.nan, np.inf, -np.inf, 3e38, -3e38], hidden.shape)
    dirty = call.but(**{name: np.where(hidden, garbage, call.args[name]) for name in "kv"})
    if mechanism == "rfa":
        times = np.tile(np.arange(7.0) ** 1.5, (2, 1))
        call, dirty = call.but(times=times), dirty.but(times=np.where(key_mask, times, np.nan))
    result = backend.check(dirty, via=via, expected=call.reference())
    assert not result["grad_k"][hidden].any()
    assert not result["grad_v"][hidden].any()


@either_way
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_a_live_input_shows_and_stays_in_its_item(backend, mechanism, causal):
    call = random_call(mechanism, causal=causal)
    clean = call.reference(gradients=False)["out"]
    for name in call.data_names:
        x = call.args[name].copy()
        x[0, 1, 3, 2] = np.nan
        out = backend.forward(call.but(**{name: x}))
        reached = out[0, 1, 3] if name in call.query_names else out[0, 1, 3:]
        assert np.isnan(reached[..., 2] if name == "v" else reached).all(), name
        assert_close(out[1], clean[1], 1e-4, name=name)


@pytest.mark.parametrize("mechanism", ["softmax", "linear", "scaled", "agf", "rfa"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (3, 2), (40, 3), (5, 70)])
def test_causal_queries_are_the_last_positions(backend, mechanism, queries, keys):
    call = random_call(mechanism, queries=queries, length=keys, causal=True)
    if mechanism == "rfa" and queries > keys:
        call = call.but(query_times=np.arange(queries) * 0.5)
    assert not backend.check(call)["out"][..., : max(queries - keys, 0), :].any()


@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
@pytest.mark.parametrize("window", [(0, 0), (1, 0), (0, 3), (16, 15), (100, 100)], ids=str)
def test_a_window_alone(backend, mechanism, window):
    backend.check(random_call(mechanism, batch=(), length=40, window=window))


def pad(x, left, right):
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(left, right), (0, 0)], constant_values=3.0)


@either_way
def test_padding_enters_no_statistic(backend, mechanism, causal):
    call = random_call(mechanism, causal=causal)
    padded = call.map_data(lambda x: pad(x, 19, 11))
    padded = padded.but(key_mask=np.pad(np.ones((2, 7), bool), [(0, 0), (19, 11)]))
    expected = call.reference(gradients=False)["out"]
    assert_close(backend.forward(padded)[..., 19:26, :], expected, call.tolerance("float32"))


@pytest.mark.parametrize("via", ["vjp", "autodiff"])
def test_padding_does_not_enter_the_penalty(portable, via):
    data = random_call("agf", batch=(3,), heads=4, kv_heads=2).args
    call = Call("agf_orthogonality", {"u": data["u"], "k": data["k"]})
    key_mask = np.pad(np.ones((3, 7), bool), [(0, 0), (2, 3)])
    key_mask[2] = False
    padded = call.map_data(lambda x: pad(x, 2, 3)).but(key_mask=key_mask)
    padded = padded.but(k=np.where(key_mask[:, None, :, None], padded.args["k"], np.nan))
    assert_close(portable.check(padded, via=via)["out"][:2], call.reference()["out"][:2], 2e-5)


def test_neither_the_future_nor_a_neighbour_leaks(backend, mechanism):
    call = random_call(mechanism, length=37, causal=True)

    def disturb(x):
        x = x.copy()
        x[0, :, -1] = 200 * x[0, :, 0]
        x[1] *= -30
        return x

    before, after = backend.forward(call), backend.forward(call.map_data(disturb))
    assert_close(after[0, :, :-1], before[0, :, :-1], 1e-5)
    assert not np.allclose(after[0, :, -1], before[0, :, -1])


@softmax_only
def test_consecutive_query_heads_share_a_head(backend, mechanism):
    v = np.array([10.0, 20.0]).reshape(2, 1, 1)
    call = Call("softmax_attention", {"q": np.zeros((4, 1, 1)), "k": 0 * v, "v": v})
    assert_close(backend.forward(call).ravel(), [10, 10, 20, 20], 1e-6)


@pytest.mark.parametrize("mechanism", ["softmax", "linear", "scaled", "agf", "rfa"])
@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (6, 2), (1, 3), (2, 3)])
def test_shared_heads(backend, mechanism, key_heads, value_heads):
    call = random_call(mechanism, heads=6, causal=key_heads == 2)
    call = call.but(k=call.args["k"][:, :key_heads], v=call.args["v"][:, :value_heads])
    assert_results_close(backend.run(call), call.reference(), 2e-5)
