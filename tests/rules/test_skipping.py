"""Tiles that the formula hides or starves are left out, and no result or gradient notices."""

import pickle

import numpy as np
import pytest

import arrayattn as aa
from arrayattn.analysis import visited_tiles
from arrayattn_backends import tiles
from arrayattn_backends.cpu import pairwise as cpu
from arrayattn_backends.skipping import boxes, relevance
from examples import gallery
from tests.backends import Backend
from tests.libraries import LIBRARIES
from tests.rules.random_rules import exact, random_call, random_options
from tests.rules.rule_calls import RuleCall

N, WIDTH = 450, 8
IMPLS = ["fused", "portable"]


@pytest.fixture(autouse=True)
def _small_calls_skip(monkeypatch):
    """With small tiles on the portable path, and a search of several levels."""
    monkeypatch.setattr(cpu, "_WORK_TO_HIDE", 0)
    monkeypatch.setattr(cpu, "_WORK_TO_FADE", 0)
    monkeypatch.setattr(tiles, "_SHORTEST_SIDE", 64)
    monkeypatch.setattr(tiles, "_LONGEST_SIDE", 64)
    monkeypatch.setattr(boxes, "_FAN", 2)
    monkeypatch.setattr(boxes, "_WIDEST_TOP", 2)
    monkeypatch.setattr(boxes, "_MOST_AT_ONCE", 50)


def data(seed=0, batch=1, length=N):
    rng = np.random.default_rng(seed)
    return {name: exact(rng.standard_normal((batch, 2, length, WIDTH))) for name in "qkv"}


def fades(xp, pair, slope):
    return pair.score - slope * abs(pair.lag)


def weighs(xp, pair, rate):
    return pair.score * xp.exp(-rate * abs(pair.lag))


def neighbours(xp, pair):
    i, j = pair.query_index, pair.key_index
    near = (abs(i // 30 - j // 30) <= 1) & (abs(i % 30 - j % 30) <= 2)
    return xp.where(near, pair.score, -xp.inf)


def grouped(xp, pair, mine, theirs):
    return xp.where(mine == theirs, pair.score, -xp.inf)


def sunk(xp, pair):
    return xp.where((pair.key_index < 4) | (abs(pair.lag) < 20), pair.score, -xp.inf)


def tabled(xp, pair, table):
    return pair.score + table


def gained(xp, pair, trust):
    return pair.score + 0.125 * (pair.key_norm2 - pair.query_norm2) - 0.01 * pair.lag**2, trust


_GROUPS, _SLOPES = np.arange(N) // 70, np.array([1.0, 2.0])
_TABLE = np.concatenate([[-np.inf], np.linspace(-1, 1, 39).round(1) // 0.25, [-300.0]])
RULES = {
    "fades": (fades, {"slope": ("head", _SLOPES)}),
    "weighs": (weighs, {"rate": ("head", _SLOPES)}),
    "neighbours": (neighbours, {}),
    "grouped": (grouped, {"mine": ("query", _GROUPS), "theirs": ("key", _GROUPS)}),
    "sunk": (sunk, {}),
    "tabled": (tabled, {"table": ("lag", _TABLE)}),
    "gained": (gained, {"trust": ("key", exact(np.cos(np.arange(N))))}),
}


def call_of(name, **more):
    formula, operands = RULES[name]
    arguments = data() | {x: own[1] for x, own in operands.items()} | more
    return RuleCall(
        formula, {x: own[0] for x, own in operands.items()}, arguments, name != "weighs"
    )


def backend_of(impl, library="numpy"):
    return Backend(LIBRARIES[library], impl)


def share(call, impl):
    return aa.explain(call.function, **call.on(LIBRARIES["numpy"]), impl=impl).visited


def with_and_without(monkeypatch, work):
    found = work()
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "varies_by_place", lambda _: False)
        patch.setattr("arrayattn._engines.walk.varies_by_place", lambda _: False)
        return found, work()


def assert_same(found, expected, tolerance=3e-5):
    """Each on its own scale, with NaN in the same places."""
    for name, x in expected.items():
        is_finite = np.isfinite(x)
        np.testing.assert_array_equal(np.isfinite(found[name]), is_finite, err_msg=name)
        error = np.abs(found[name][is_finite] - x[is_finite]).max(initial=0)
        assert error <= tolerance * np.abs(x[is_finite]).max(initial=0), name


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("name", RULES)
def test_a_local_rule_visits_few_tiles_and_matches_its_dense_formula(name, impl):
    call = call_of(name)
    assert share(call, impl) < 0.6
    call.check(backend_of(impl))


def call_with_options(seed):
    name, rng = list(RULES)[seed % len(RULES)], np.random.default_rng(seed)
    timed = name in ("fades", "weighs", "gained")
    options = random_options(rng, (2, 2, N, N), timed=timed, softmax=name != "weighs")
    if timed and seed % 2:
        options |= {"omega": exact(rng.uniform(-1, 1, (2, WIDTH // 2))), "rotate_values": True}
    call = call_of(name, **data(seed, batch=2), **options)
    if seed % 3 == 0:
        call = call.but(k=call.arguments["k"][:, :1], v=call.arguments["v"][:, :1])
    return call


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("seed", range(14))
def test_skipping_goes_with_every_option(seed, impl, monkeypatch):
    call = call_with_options(seed)
    assert_same(
        *with_and_without(monkeypatch, lambda: call.run(backend_of(impl), "float64")), 1e-12
    )


def under_a_fade(inner):
    def formula(xp, pair, f0, **operands):
        found = inner.formula(xp, pair, f0=f0, **operands)
        first, *rest = found if isinstance(found, tuple) else (found,)
        fade = -1.0 * abs(pair.query_index - pair.key_index)
        first = first + fade if inner.softmax else first * xp.exp(fade)
        return (first, *rest) if rest else first

    names = ", ".join(inner.kinds)
    keywords = ", ".join(f"{x}={x}" for x in inner.kinds)
    spelled = eval(f"lambda xp, pair, {names}: f(xp, pair, {keywords})", {"f": formula})
    return RuleCall(spelled, inner.kinds, inner.arguments, inner.softmax)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_rule_under_a_fade(seed):
    under_a_fade(random_call(seed, batch=1, keys=260)).check(backend_of("fused"))


@pytest.mark.parametrize(
    ("library", "impl"),
    [("torch", "auto"), ("torch", "portable"), ("jax", "auto"), ("mlx", "portable")],
)
def test_other_libraries(library, impl):
    pytest.importorskip(library)
    call_of("sunk", causal=True).check(backend_of(impl, library), via="autodiff")


@pytest.mark.parametrize("impl", IMPLS)
def test_forgetting_and_alibi(impl, monkeypatch):
    q, k, v = (x.astype(np.float32) for x in data().values())
    gates = -np.random.default_rng(1).uniform(0, 2, (2, N)).astype(np.float32)
    closed = np.where(np.arange(N) == 200, -np.inf, gates)
    options = {"causal": True, "impl": impl}
    for function, name, x in [
        (gallery.forgetting_attention, "log_gates", gates),
        (gallery.forgetting_attention, "log_gates", closed),
        (aa.softmax_attention, "alibi", _SLOPES.astype(np.float32)),
    ]:

        def work(function=function, name=name, x=x):
            names = ["q", "k", "v", name]
            out, pullback = aa.vjp(function, q, k, v, **{name: x}, **options, wrt=name)
            return dict(zip(["out", *names], [out, *pullback(v)], strict=True))

        assert aa.explain(function, q, k, v, **{name: x}, **options).visited < 0.4
        assert_same(*with_and_without(monkeypatch, work))


def _long_key(x):
    x["q"][..., -1, :], x["k"][..., 0, :] = 1, 400


def _large_value(x):
    x["v"][..., 0, :] = 1e150


def _nothing_near(x):
    x["v"][..., 1:, :] = 0


def _tiny_values(x):
    x["v"][..., 1:, :] *= 1e-200
    x["v"][..., 0, :] *= 1e-100


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fades", _long_key),
        *((x, y) for x in ("fades", "weighs") for y in (_large_value, _nothing_near, _tiny_values)),
    ],
)
def test_what_is_far_but_counts_still_arrives(name, change, impl, monkeypatch):
    arrays = data()
    change(arrays)
    call = call_of(name, **arrays, **dict.fromkeys(RULES[name][1], np.array([0.5, 0.5])))
    found, expected = with_and_without(monkeypatch, lambda: call.run(backend_of(impl), "float64"))
    assert_same(found, expected, 1e-12)
    scale = np.abs(expected["out"]).max(axis=3, keepdims=True)
    assert (np.abs(found["out"] - expected["out"]) <= 1e-12 * scale).all()
    assert (scale[:, :, -1] > 0).all()


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("name", ["fades", "weighs", "sunk", "gained"])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
def test_nan_reaches_what_it_would_without_skipping(name, spoiled, impl, monkeypatch):
    call = call_of(name, **dict.fromkeys({"slope", "rate"} & RULES[name][1].keys(), _SLOPES / 8))
    given = call.on(LIBRARIES["numpy"]) | {"cotangent": np.ones((1, 2, N, WIDTH), np.float32)}
    given[spoiled] = given[spoiled].copy()
    given[spoiled][0, 0, 10], given[spoiled][0, 1, 440, 0] = np.nan, np.inf
    cotangent = given.pop("cotangent")

    def work():
        with np.errstate(all="ignore"):
            out, pullback = aa.vjp(call.function, **given, impl=impl, wrt=[*call.inputs])
            return dict(zip(["out", *call.inputs], [out, *pullback(cotangent)], strict=True))

    found, expected = with_and_without(monkeypatch, work)
    assert np.isnan(expected["q"][0, :, [10, 440]]).any(axis=2).diagonal().all()
    assert (
        spoiled == "cotangent"
        or not np.isfinite(expected["out"][0, [0, 1], [10, 440]]).all(1).any()
    )
    assert_same(found, expected)


@pytest.mark.parametrize("impl", IMPLS)
def test_a_key_that_turns_by_no_time_spoils_far_rows(impl):
    times = np.where(np.arange(N) == 3, np.nan, np.arange(N))[None]
    rule = aa.score_rule(lambda xp, pair: pair.score - abs(pair.query_index - pair.key_index))
    with np.errstate(invalid="ignore"):
        out = rule(*data().values(), omega=np.ones(WIDTH // 2), times=times, impl=impl)
    assert np.isnan(out).all()


@pytest.mark.parametrize("impl", IMPLS)
def test_a_gradient_that_only_faint_pairs_make(impl, monkeypatch):
    def formula(xp, pair, bonus):
        return pair.score - 0.5 * abs(pair.lag) + xp.where(pair.lag > 300, bonus, 0.0)

    call = RuleCall(formula, {"bonus": "head"}, data() | {"bonus": np.ones(2)})
    found, expected = with_and_without(monkeypatch, lambda: call.run(backend_of(impl), "float64"))
    assert (abs(expected["grad_bonus"]) > 0).all()
    assert_same(found, expected, 1e-12)


@pytest.mark.parametrize("impl", IMPLS)
def test_weights_of_zero_keep_their_gradient(impl):
    def formula(xp, pair, size):
        return xp.where(abs(pair.lag) < 9, size * pair.score, 0.0)

    call = RuleCall(formula, {"size": "head"}, data() | {"size": np.zeros(2)}, softmax=False)
    assert share(call, impl) == 0
    assert (call.check(backend_of(impl))["grad_size"] != 0).all()


@pytest.mark.parametrize("impl", IMPLS)
def test_a_guess_that_is_too_high_is_mended(impl, monkeypatch):
    monkeypatch.setattr(relevance, "_OUTPUT_MARGIN", -200.0)
    monkeypatch.setattr(relevance, "_GRADIENT_MARGIN", -200.0)
    call_of("fades").check(backend_of(impl))
    call_of("weighs").check(backend_of(impl))


@pytest.mark.parametrize(
    ("options", "is_shorter"),
    [
        ({}, True),
        ({"query_start": -70}, True),
        ({"query_start": 30, "key_mask": np.arange(N)[None] < 400}, True),
        ({"mask": ~np.eye(N, dtype=bool)}, False),
        ({"key_mask": np.arange(N)[None] % 7 > 0}, False),
    ],
)
def test_the_guess_counts_on_a_querys_own_key_only_if_it_shows(options, is_shorter, monkeypatch):
    k, v = np.random.default_rng(0).standard_normal((2, 1, 2, N + 140, 64), np.float32)
    start = 70 + options.get("query_start", 0)
    q = np.repeat(2 * k[:, :, start : start + N], 2, axis=1)  # own keys outweigh all others
    k, v, lists, run = k[:, :, 70:-70], v[:, :, 70:-70], [], cpu.PairwiseBinding._forward

    def counted(kernel, problem, live):
        lists.append(len(live.numbers))
        return run(kernel, problem, live)

    monkeypatch.setattr(cpu.PairwiseBinding, "_forward", counted)
    rule = aa.score_rule(slope="head")(fades)
    found = rule(q, k, v, 0.4, **options)
    monkeypatch.setattr(relevance.Relevance, "_least_own_dots", lambda _: np.nan)
    assert_same({"out": found}, {"out": rule(q, k, v, 0.4, **options)})
    with_it, without = lists  # neither call ran twice
    assert (with_it < without) == is_shorter


@pytest.mark.parametrize("impl", IMPLS)
def test_each_batch_item_has_its_own_tiles(impl, monkeypatch):
    rule = aa.score_rule(reach="batch")(
        lambda xp, pair, reach: xp.where(abs(pair.lag) < reach, pair.score, -xp.inf)
    )
    arguments = [*data(batch=2).values(), np.array([1, 60])]
    near, far = visited_tiles(rule, *arguments, impl=impl).visited.mean(axis=(1, 2, 3))
    assert near < far < 0.6 if impl == "fused" else near == far < 0.6
    assert_same(*with_and_without(monkeypatch, lambda: {"out": rule(*arguments, impl=impl)}))


def test_threads_share_the_live_tiles(monkeypatch):
    call = call_of("sunk", **data(length=2000), causal=True)
    found = call.run(backend_of("fused"))
    monkeypatch.setattr("arrayattn_backends.numpy._CPU_KERNEL._threads", lambda: 5)
    assert_same(call.run(backend_of("fused")), found)


@pytest.mark.parametrize("impl", IMPLS)
def test_the_band_the_documents_and_the_masks_feed_the_list(impl):
    q, k, v = data(length=256).values()
    lower, blocks = np.tri(4, dtype=bool), np.arange(256) // 64
    for options, expected in [
        ({}, np.ones((4, 4), bool)),
        ({"causal": True}, lower),
        ({"window": (64, 0)}, lower & ~np.tri(4, k=-2, dtype=bool)),
        ({"segments": blocks[None]}, np.eye(4, dtype=bool)),
        ({"key_mask": blocks[None] != 1}, np.tile([True, False, True, True], (4, 1))),
        ({"mask": blocks[:, None] <= blocks}, lower.T),
    ]:
        found = visited_tiles(aa.softmax_attention, q, k, v, impl=impl, **options)
        np.testing.assert_array_equal(found.visited, np.broadcast_to(expected, (1, 2, 4, 4)))
        assert (found.height, found.width) == (64, 64)
        route = aa.explain(aa.softmax_attention, q, k, v, impl=impl, **options)
        assert route.visited == expected.mean()


@pytest.mark.parametrize(
    ("impl", "engine"),
    [
        ("fused", "arrayattn_backends.cpu.pairwise.PairwiseBinding._forward"),
        ("portable", "arrayattn._engines.pairwise._forward"),
    ],
    ids=IMPLS,
)
def test_the_tiles_of_a_rule_that_only_hides_are_listed_without_the_call(impl, engine, monkeypatch):
    monkeypatch.setattr(engine, lambda *_: pytest.fail("it computed the call"))
    arguments = (gallery.streaming_attention, *data().values(), 4, 64)
    assert aa.explain(*arguments, causal=True, impl=impl).visited < 0.4


def test_a_route_is_still_a_pair():
    q, k, v = data().values()
    route = aa.explain(aa.softmax_attention, q, k, v)
    assert (*route,) == ("cpu", None)
    assert repr(route) == "Route(path='cpu', reason=None)"
    assert pickle.loads(pickle.dumps(route)) == aa.Route("cpu")
    assert aa.explain(aa.linear_attention, q, k, v).visited is None
    with pytest.raises(ValueError, match="linear_attention walks no list of tiles"):
        visited_tiles(aa.linear_attention, q, k, v)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
@pytest.mark.parametrize("option", ["causal", "key_mask", "mask"])
@pytest.mark.parametrize("impl", ["auto", "portable"])
def test_an_empty_axis_leaves_nothing_to_search(empty, option, impl):
    batch, queries, keys = ({"batch": 1, "queries": N, "keys": N} | {empty: 0}).values()
    q, k = (np.ones((batch, 2, length, WIDTH), np.float32) for length in (queries, keys))
    masks = {"key_mask": np.ones((batch, keys), bool), "mask": np.ones((queries, keys), bool)}
    arguments = (aa.score_rule(slope="head")(fades), q, k, k, 1.0)
    options = {option: masks.get(option, True), "impl": impl}
    out, pullback = aa.vjp(*arguments, **options)
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
    for gradient, x in zip(pullback(np.ones_like(q)), (q, k, k), strict=False):
        np.testing.assert_array_equal(gradient, np.zeros_like(x), strict=True)
    assert aa.explain(*arguments, **options).visited is None
