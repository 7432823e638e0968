"""Decoding in chunks or token by token gives the whole causal call's output."""

import itertools

import numpy as np
import pytest

import arrayattn as aa
from tests.backends import Backend
from tests.calls import random_call, rounded
from tests.compare import assert_close
from tests.libraries import LIBRARIES

NUMPY = Backend(LIBRARIES["numpy"], "auto")
PAIRS = rounded(np.random.default_rng(0).random((2, 2, 12, 12)), "float32")
rfa_only = pytest.mark.parametrize("mechanism", ["rfa"])


def tokens(call, start, stop):
    """The call for some new tokens. One that has no padding among them gives no `key_mask`."""
    part = call.map_data(lambda x: x[..., start:stop, :])
    del part.options["causal"]
    for name in {"key_mask", "times"} & part.options.keys():
        part.options[name] = part.options[name][..., start:stop]
    for name in {"mask", "bias"} & part.options.keys():
        part.options[name] = part.options[name][..., start:stop, :stop]
    if part.options.get("key_mask", np.False_).all():
        del part.options["key_mask"]
    return part


def step(backend, state, call, dtype="float32"):
    with backend.library.using(dtype):
        function, args, options = backend.bind(call, dtype)
        out = aa.decode(function, state, *args, **options)
        assert out.dtype == args[0].dtype
        return backend.library.numpy(out)


def check(backend, call, chunks, state=None, dtype="float32", rows=True):
    state = aa.DecodeState() if state is None else state
    edges = itertools.pairwise([0, *itertools.accumulate(chunks)])
    out = np.concatenate([step(backend, state, tokens(call, *e), dtype) for e in edges], axis=-2)
    assert state.length == sum(chunks)
    assert_close(rows * out, rows * call.reference(gradients=False)["out"], call.tolerance(dtype))
    return state


@pytest.mark.parametrize("chunks", [[9], [4, 1, 0, 4], [1] * 9], ids=["whole", "chunks", "tokens"])
def test_any_split_gives_the_same_output(backend, mechanism, chunks):
    shared = {} if mechanism == "rpc" else {"heads": 4, "kv_heads": 2}
    check(backend, random_call(mechanism, length=9, causal=True, **shared), chunks)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_other_dtypes(backend, mechanism, dtype):
    call = random_call(mechanism, causal=True).map_data(lambda x: rounded(x, dtype))
    check(backend, call, [3, 1, 3], dtype=dtype)


@pytest.mark.libraries("numpy", "torch", "cupy")
def test_chunks_that_cross_tiles(backend, mechanism):
    call = random_call(mechanism, batch=(), length=300, causal=True)
    check(backend, call, [129, 1, 1, 31, 138])


@pytest.mark.parametrize("padding", ["left", "late"])
def test_padding(backend, mechanism, padding):
    key_mask = np.ones((2, 9), bool)
    key_mask[0, slice(0, 5) if padding == "left" else slice(3, 5)] = False
    call = random_call(mechanism, length=9, causal=True, key_mask=key_mask)
    hide = {n: np.where(key_mask[:, None, :, None], call.args[n], np.nan) for n in "kv"}
    call = call.but(**hide)
    check(backend, call, [3, 1, 2, 1, 2])
    if mechanism == "rfa":
        times = np.where(key_mask, 1.7e9 + np.arange(18).reshape(2, 9) ** 1.2, np.nan)
        check(backend, call.but(times=times), [3, 1, 2, 1, 2])


@pytest.mark.parametrize(
    ("mechanism", "options"),
    [
        ("softmax", {"alibi": np.array([0.5, 0.25]), "scale": 0.75}),
        ("softmax", {"alibi": np.array([0.5, 0.25]), "window": (2, 0)}),
        ("softmax", {"window": (0, 0)}),
        ("softmax", {"mask": PAIRS[0] < 0.7, "bias": PAIRS[1, 0]}),
        ("softmax", {"mask": PAIRS[0, 0] < 0.7, "bias": PAIRS, "window": (3, 0)}),
        ("rfa", {"mask": PAIRS < 0.7}),
        ("rpc", {"rule": "admm", "lam": 0.3, "iterations": 3, "scale": 0.25}),
        ("scaled", {"s": np.random.default_rng(0).uniform(-1, 1, (2, 12, 12)), "scale": 0.25}),
        ("agf", {"basis": (1.5, -1.5)}),
        ("rfa", {"weight": "gaussian", "rotate_values": False}),
        ("rfa", {"window": (3, 0)}),
        ("rfa", {"window": (3, 0), "times": np.arange(12) ** 2 % 11 + 1_700_000_000 * 10**9}),
    ],
    ids=lambda x: x if isinstance(x, str) else "+".join(x),
)
def test_options(backend, mechanism, options):
    call = random_call(mechanism, length=12, causal=True).but(**options)
    check(backend, call, [5, 1, 1, 4, 1])


def test_rfas_bias_and_a_mask_that_only_some_calls_have():
    mask = (PAIRS < 0.7) | (np.arange(12) != 6)[:, None]
    call, state = random_call("rfa", length=12, causal=True, bias=PAIRS[0]), aa.DecodeState()
    masked = call.but(mask=mask)
    parts = [tokens(call, 0, 6), tokens(masked, 6, 7), tokens(call, 7, 12)]
    function, args, options = NUMPY.bind(masked)
    found = np.concatenate([step(NUMPY, state, x) for x in parts], axis=2)
    assert_close(found, function(*args, **options), 2e-5)


@rfa_only
def test_an_empty_first_chunk_with_times_that_the_batch_shares(backend, mechanism):
    call = random_call(mechanism, causal=True, times=np.arange(7) ** 1.5 + 1.7e9)
    check(backend, call, [0, 3, 0, 4])


@rfa_only
@pytest.mark.parametrize("irregular", [False, True], ids=["regular", "irregular"])
def test_a_horizon_counts_the_keys_that_it_drops(backend, mechanism, irregular):
    rng = np.random.default_rng(0)
    call = random_call(mechanism, length=50, causal=True, key_mask=rng.random((2, 50)) < 0.8)
    call = call.but(mu=np.array([2.0, 4.0]))
    rows = True
    if irregular:
        key_mask = call.options["key_mask"] & (np.arange(50) >= np.array([[0], [23]]))
        call = call.but(times=np.cumsum(rng.uniform(1, 2, (2, 50)), axis=-1), key_mask=key_mask)
        # A padded query after the first real one stands at that one's time, beside dropped keys.
        rows = (key_mask | (key_mask.cumsum(-1) == 0))[:, None, :, None]
    check(backend, call, [20, 1, 1, 27, 1], aa.DecodeState(horizon=10), rows=rows)


def sizes_while_decoding(call, state, count):
    function, args, options = NUMPY.bind(tokens(call, 0, 1))
    sizes = []
    for _ in range(count):
        aa.decode(function, state, *args, **options)
        sizes.append(state.nbytes)
    return sizes


@pytest.mark.parametrize("mechanism", ["linear", "agf"])
def test_a_factorised_state_is_of_constant_size(mechanism):
    sizes = sizes_while_decoding(random_call(mechanism, causal=True), aa.DecodeState(), 40)
    assert 0 < min(sizes) == max(sizes)


@pytest.mark.parametrize(
    ("mechanism", "options", "horizon"),
    [("softmax", {"window": (5, 0)}, None), ("rfa", {"window": (5, 0)}, None), ("rfa", {}, 5)],
)
def test_a_window_or_horizon_bounds_the_state(mechanism, options, horizon):
    call = random_call(mechanism, causal=True, **options)
    sizes = sizes_while_decoding(call, aa.DecodeState(horizon=horizon), 300)
    assert 0 < max(sizes[100:]) <= max(sizes[:100])


@pytest.mark.parametrize("mechanism", ["softmax", "rpc", "scaled", "rfa"])
def test_a_growing_state_is_reallocated_rarely_and_wastes_little(mechanism):
    sizes = sizes_while_decoding(random_call(mechanism, causal=True), aa.DecodeState(), 300)
    keys_and_values = 300 * 2 * (2 * 2 * 4) * 4
    assert len(set(sizes)) <= 16
    assert keys_and_values <= sizes[-1] <= 6 * keys_and_values


def test_a_copy_goes_its_own_way(portable, mechanism):
    call = random_call(mechanism, causal=True)
    expected = call.reference(gradients=False)["out"]
    state = aa.DecodeState()
    assert (state.length, state.nbytes) == (0, 0)
    step(portable, state, tokens(call, 0, 4))
    step(portable, state, tokens(call, 4, 5))
    fork = state.copy()
    step(portable, state, tokens(call, 5, 6))
    step(portable, fork, tokens(call, 0, 1))
    assert_close(step(portable, state, tokens(call, 6, 7)), expected[..., 6:, :], 1e-4)
    assert (state.length, fork.length) == (7, 6)


def test_the_state_does_not_alias_its_inputs(mechanism):
    call = random_call(mechanism, causal=True, key_mask=np.tile(np.arange(7) != 1, (2, 1)))
    function, args, options = Backend(LIBRARIES["torch"], "auto").bind(tokens(call, 0, 6))
    state = aa.DecodeState()
    aa.decode(function, state, *args, **options).zero_()
    for x in [*args[: len(call.data_names)], options["key_mask"]]:
        x.zero_()
    out = step(Backend(LIBRARIES["torch"], "auto"), state, tokens(call, 6, 7))
    assert_close(out, call.reference(gradients=False)["out"][..., 6:, :], 1e-4)


def test_a_refused_step_leaves_the_state_usable(mechanism):
    call = random_call(mechanism, causal=True)
    state, last = aa.DecodeState(), tokens(call, 6, 7)
    step(NUMPY, state, tokens(call, 0, 6))
    other = random_call("linear" if mechanism == "softmax" else "softmax", length=1)
    for backend, wrong, dtype in [
        (NUMPY, other, "float32"),
        (NUMPY, last, "float64"),
        (NUMPY, random_call(mechanism, length=1, batch=(3,)), "float32"),
        (NUMPY, random_call(mechanism, length=1, batch=(1,)), "float32"),
        (NUMPY, random_call(mechanism, length=1, width=6), "float32"),
        (NUMPY, last.but(key_mask=np.ones((2, 7), bool)), "float32"),
        (NUMPY, last.but(causal=False), "float32"),
        (Backend(LIBRARIES["numpy"], "fastest"), last, "float32"),
        (Backend(LIBRARIES["torch"], "auto"), last, "float32"),
    ]:
        with pytest.raises((TypeError, ValueError)):
            step(backend, state, wrong, dtype)
        assert state.length == 6
    assert_close(step(NUMPY, state, last), call.reference()["out"][..., 6:, :], 1e-4)


@pytest.mark.parametrize(
    ("word", "call", "horizon"),
    [
        ("no mask", random_call("rfa", mask=np.ones((7, 7), bool)), 4),
        ("or bias", random_call("rfa", bias=np.ones((7, 7))), 4),
        ("horizon", random_call("softmax"), 4),
        ("horizon", random_call("agf"), 4),
        ("horizon", random_call("rfa"), -1),
        ("horizon", random_call("rfa", window=(9, 0)), 4),
        (r"\(3, 3\)|3", random_call("scaled").but(s=np.ones((3, 3))), None),
        (r"\bq\b|quer", random_call("softmax", queries=3), None),
    ],
)
def test_what_decoding_cannot_do(word, call, horizon):
    with pytest.raises((TypeError, ValueError), match=word):
        step(NUMPY, aa.DecodeState(horizon=horizon), call)


@pytest.mark.parametrize(
    ("mechanism", "first", "second"),
    [
        ("softmax", {"window": (1, 0)}, {}),
        ("rpc", {"iterations": 2}, {"iterations": 3}),
        ("rfa", {"times": np.arange(7.0)}, {}),
        ("rfa", {}, {"times": np.arange(7.0)}),
        ("rfa", {}, {"rotate_values": False}),
    ],
)
def test_options_that_shaped_the_state_cannot_change(mechanism, first, second):
    state = aa.DecodeState()
    step(NUMPY, state, random_call(mechanism, **first))
    with pytest.raises(ValueError, match=next(iter(first | second))):
        step(NUMPY, state, random_call(mechanism, **second))
