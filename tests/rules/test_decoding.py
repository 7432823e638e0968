"""Decoding takes every kind of operand, and drops the keys that a rule hides for good."""

import itertools

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._mechanisms import dropping
from arrayattn._routing.dispatch import NUMPY
from examples.gallery import soft_capped, streaming_attention
from tests.calls import rounded
from tests.compare import TOLERANCE, assert_close
from tests.rules.rule_calls import RuleCall

BATCH, HEADS, LENGTH, MARGIN = 2, 2, 60, 3
CHUNKS = [9, 1, 1, 0, 7, 1, 1, 1, 14, 1, 0, 5, 1, 17, 1]


@pytest.fixture
def eager(monkeypatch):
    """Drops keys early and often."""
    monkeypatch.setattr(dropping, "_MARGIN", MARGIN)
    monkeypatch.setattr(dropping, "_LEAST_INTERVAL", 2)


def normal(*shape):
    return rounded(np.random.default_rng(sum(shape)).standard_normal(shape), "float32")


Q, K, V = normal(BATCH, HEADS, LENGTH, 4), *normal(2, BATCH, 1, LENGTH, 4)
BY_TOKEN, PAIRS = normal(BATCH, HEADS, LENGTH), normal(BATCH, 1, LENGTH, LENGTH)
PLACES = np.arange(LENGTH)
TIMES = rounded(np.cumsum(abs(normal(BATCH, LENGTH)), axis=1), "float32")


def in_stream(xp, pair, logit, recent=5):
    visible = (pair.key_index < 2) | (pair.query_index - pair.key_index < recent)
    return xp.where(visible, logit, -xp.inf)


def call_of(formula, softmax=True, options=(), **operands):
    """Each operand is (kind, value)."""
    arguments = {"q": Q, "k": K, "v": V, "causal": True, **dict(options)}
    arguments |= {name: value for name, (_, value) in operands.items()}
    return RuleCall(formula, {name: x[0] for name, x in operands.items()}, arguments, softmax)


def sloped(xp, pair):
    return in_stream(xp, pair, pair.score - 0.03 * pair.lag)


def windowed(xp, pair, recent):
    return in_stream(xp, pair, pair.score, recent)


def shifted(xp, pair, shift):
    return in_stream(xp, pair, pair.score + shift)


TURNING = {"omega": normal(HEADS, 2), "rotate_values": True}
DROPS = {
    "lag": call_of(sloped),
    "omega": call_of(sloped, options=TURNING),
    "times": call_of(sloped, options=TURNING | {"times": TIMES}),
    "query_times": call_of(sloped, options=TURNING | {"query_times": TIMES}),
    "masks": call_of(sloped, options={"mask": PAIRS < 1, "key_mask": BY_TOKEN[:, 0] < 1}),
    "sinks": call_of(sloped, options={"sinks": normal(HEADS)}),
    "head": call_of(windowed, recent=("head", np.array([2, 7]))),
    "batch": call_of(windowed, recent=("batch", np.array([7, 2]))),
    "key": call_of(windowed, recent=("key", np.where(PLACES % 11 == 3, 30, 4))),
    "query": call_of(shifted, shift=("query", BY_TOKEN)),
    "pair": call_of(shifted, shift=("pair", PAIRS)),
    "span": call_of(shifted, shift=("span", -abs(BY_TOKEN) / 16)),
    "table": call_of(shifted, shift=("lag", normal(HEADS, 19))),
    "table that ends": call_of(
        lambda xp, pair, table: pair.score + table, table=("lag", np.r_[normal(8), -np.inf])
    ),
    "added": call_of(lambda xp, pair: pair.score + in_stream(xp, pair, 0.0)),
    "weights": call_of(lambda xp, pair: xp.where(pair.lag < 6, pair.score, 0.0), softmax=False),
    "strided": call_of(
        lambda xp, pair: xp.where((pair.key_index % 8 == 0) | (pair.lag < 3), pair.score, -xp.inf)
    ),
}
# In these a key is hidden for long, but a late query sees it.
KEEPS = {
    "query": call_of(windowed, recent=("query", np.where(PLACES == 58, 99, 3))),
    "pair": call_of(shifted, options={"window": (9, 0)}, shift=("pair", PAIRS)),
    "dilated": call_of(lambda xp, pair: xp.where(pair.lag % 25 < 3, pair.score, -xp.inf)),
    "late": call_of(
        lambda xp, pair: xp.where((pair.lag < 3) | (pair.query_index > 57), pair.score, -xp.inf)
    ),
    "score": call_of(
        lambda xp, pair: xp.where((pair.lag < 3) | (pair.dot > 5), pair.score, -xp.inf)
    ),
    "unsorted times": call_of(
        lambda xp, pair: xp.where(abs(pair.lag) < 3, pair.score, -xp.inf),
        options={"times": PLACES % 50},
    ),
}


def step(call, state, start, stop, given=None, **changes):
    """Decode these tokens of the call, whose arguments may be `given` on another library."""
    arguments = (given or call.arguments) | changes
    for name, x in arguments.items():
        kind = "pair" if name == "mask" else call.kinds.get(name)
        if name in ("q", "k", "v"):
            arguments[name] = x[..., start:stop, :]
        elif kind == "pair":
            arguments[name] = x[..., start:stop, :stop]
        elif kind in ("query", "key", "span") or name in ("key_mask", "times", "query_times"):
            arguments[name] = x[..., start:stop]
    return aa.decode(call.function, state, **arguments)


def expected_of(call):
    return call.reference(["q"])["out"]


def decoded(backend, call):
    state, library = aa.DecodeState(), backend.library
    with library.using("float32"):
        given, edges = call.on(library) | {"impl": backend.impl}, [0, *itertools.accumulate(CHUNKS)]
        parts = [library.numpy(step(call, state, *x, given)) for x in itertools.pairwise(edges)]
    assert_close(np.concatenate(parts, axis=2), expected_of(call), TOLERANCE["float32"])
    return state._cache


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("name", DROPS)
def test_dropping_changes_no_result(backend, name):
    assert decoded(backend, DROPS[name]).held("v") < LENGTH - 20


@pytest.mark.usefixtures("eager")
@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("name", KEEPS)
def test_a_key_that_may_be_seen_again_stays(backend, name):
    assert decoded(backend, KEEPS[name]).gaps is None


def after(call, length, **changes):
    state = aa.DecodeState()
    for token in range(length):
        step(call, state, token, token + 1, **changes)
    return state


@pytest.mark.usefixtures("eager")
def test_a_number_for_a_token_may_change_in_each_call():
    recent, shifts = np.where(PLACES == 58, 99, 3), BY_TOKEN[0, 0]

    @aa.score_rule(recent="query", shift="key")
    def rule(xp, pair, recent, shift):
        return in_stream(xp, pair, pair.score + shift, recent)

    state, whole = aa.DecodeState(), rule(Q, K, V, recent, shifts, causal=True)
    for n in range(LENGTH):
        data = (x[:, :, n : n + 1] for x in (Q, K, V))
        found = aa.decode(rule, state, *data, int(recent[n]), float(shifts[n]))
        assert_close(found, whole[:, :, n : n + 1], 1e-9)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize(("place", "is_seen"), [(1, True), (7, False)])
def test_nan_in_a_key_goes_where_it_does_in_a_whole_call(place, is_seen, impl):
    call = DROPS["added"].but(k=np.where(PLACES[:, None] == place, np.nan, K), impl=impl)
    found, whole = step(call, after(call, 50), 50, 51), call.function(**call.arguments)
    np.testing.assert_allclose(found, whole[:, :, 50:51], rtol=1e-9)
    assert np.isnan(found).all() == is_seen


def capped(xp, pair, recent, cap):
    return in_stream(xp, pair, cap * xp.tanh(pair.score), recent)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("kind", ["head", "batch"])
def test_only_the_parameters_that_hid_the_keys_must_stay(kind):
    recent = np.array([4, 6])
    call = call_of(capped, recent=(kind, recent), cap=(kind, np.array([1.0, 2.0])))
    state, changed = after(call, 40), call.but(cap=np.array([3.0, 0.5]))
    assert_close(step(changed, state, 40, 41), expected_of(changed)[:, :, 40:41], 1e-9)
    recent[1] = 30  # in place, as an optimiser would
    with pytest.raises(ValueError, match="recent has changed"):
        step(call, state, 41, 42)
    recent[1] = 6
    assert_close(step(call, state, 41, 42), expected_of(call)[:, :, 41:42], 1e-9)


@pytest.mark.usefixtures("eager")
def test_on_an_accelerator_a_changed_parameter_gives_nan_until_it_is_refused(monkeypatch):
    call = DROPS["head"]
    state, wider = after(call, 40), np.array([2, 30])
    state._cache.next_review = 42
    monkeypatch.setattr(NUMPY, "on_accelerator", lambda _: True)
    assert np.isnan(step(call, state, 40, 41, recent=wider)).all()
    assert_close(step(call, state, 41, 42), expected_of(call)[:, :, 41:42], 1e-9)
    with pytest.raises(ValueError, match="recent has changed"):
        step(call, state, 42, 43, recent=wider)


@pytest.mark.usefixtures("eager")
def test_a_lag_table_cannot_grow_across_a_gap():
    with pytest.raises(ValueError, match="lag table has grown"):
        step(DROPS["table"], after(DROPS["table"], 40), 40, 41, shift=normal(HEADS, 81))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("name", ["omega", "times", "masks", "span", "table", "key"])
def test_truncating_is_right_or_refused(name):
    call = DROPS[name]
    state, expected, reached = after(call, 45), expected_of(call), []
    for length in range(46):
        branch = state.copy()
        try:
            branch.truncate(length)
        except ValueError:
            assert branch.length == 45
            continue
        reached.append(length)
        for start, stop in [(length, length + 1), (length + 1, 55), (55, LENGTH)]:
            assert_close(step(call, branch, start, stop), expected[:, :, start:stop], 1e-9)
    assert 20 not in reached
    assert {0, *range(44 - MARGIN, 46)} <= set(reached)
    assert_close(step(call, state, 45, LENGTH), expected[:, :, 45:], 1e-9)


@pytest.mark.usefixtures("eager")
def test_selecting_takes_each_items_operand_along():
    call, order = DROPS["batch"], [1, 1, 0]
    state, moved = after(call, 40), {x: call.arguments[x][order] for x in (*"qkv", "recent")}
    state.select(order)
    with pytest.raises(ValueError, match="recent has changed"):
        step(call, state, 40, 41, **moved | {"recent": np.array([7, 7, 2])})
    assert_close(step(call, state, 40, 50, **moved), expected_of(call)[order, :, 40:50], 1e-9)


@pytest.mark.usefixtures("eager")
def test_a_rule_that_hides_nothing_goes_back_any_distance_despite_padding():
    state, options = aa.DecodeState(), {"key_mask": np.zeros((BATCH, LENGTH), bool)}
    for _ in range(3):
        aa.decode(soft_capped, state, Q, K, V, 2.0, **options)
    state.truncate(5)
    assert state.length == 5


def test_pairs_cover_every_key_so_far():
    state = after(DROPS["pair"], 4)
    with pytest.raises(ValueError, match=r"shift has shape \(3, 3\).*\(2, 2, 3, 7\)"):
        aa.decode(DROPS["pair"].function, state, *(x[:, :, :3] for x in (Q, K, V)), np.eye(3))


def test_memory_stays_constant_over_100_000_tokens():
    x, state, sizes = normal(1, 100_000, 4), aa.DecodeState(), []
    for start in range(0, 100_000, 250):
        out = aa.decode(streaming_attention, state, *[x[:, start : start + 250]] * 3, 4, 100)
        sizes.append(state.nbytes)
    assert max(sizes[10:]) <= max(sizes[:10])
    seen = np.concatenate([x[:, :4], x[:, -100:]], axis=1)
    assert_close(out[:, -1:], aa.softmax_attention(x[:, -1:], seen, seen), 1e-9)
