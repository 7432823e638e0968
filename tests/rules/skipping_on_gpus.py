"""What the search for live tiles must do on any GPU. tests/cuda and tests/metal each run it.

Emulation is slow and each rule is several programs to build, so `make test` runs very few.
"""

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._routing import choice, first_use, samples
from arrayattn.analysis import visited_tiles
from arrayattn_backends import numpy as numpy_adapter
from arrayattn_backends.cpu import pairwise as cpu
from arrayattn_backends.skipping import device, proof
from examples import gallery
from tests.compare import TOLERANCE, assert_close
from tests.libraries import LIBRARIES
from tests.rules.random_rules import exact, random_call
from tests.rules.rule_calls import RuleCall
from tests.rules.test_skipping import (
    RULES,
    WIDTH,
    N,
    assert_same,
    call_of,
    call_with_options,
    data,
    under_a_fade,
)

slow = pytest.mark.slow_to_emulate
KEYS_TO_HIDE, KEYS_TO_FADE = device._KEYS_TO_HIDE, device._KEYS_TO_FADE
GENTLE = np.array([0.25, 0.25])  # leaves tiles out from 193 keys away


def sampled(first, *others):
    return [first, *(pytest.param(x, marks=slow) for x in others)]


def one_head(call):
    heads = {x: call.arguments[x][:1] for x, kind in call.kinds.items() if kind == "head"}
    return call.but(**heads, **{x: call.arguments[x][:, :1] for x in "qkv"})


def gently(name, arrays):
    operands = {x: GENTLE for x in ("slope", "rate") if x in RULES[name][1]}
    return one_head(call_of(name, **arrays, **operands))


def tiles_of(call, backend):
    found = visited_tiles(call.function, **call.on(backend.library), impl="fused")
    return backend.library.numpy(found.visited), found.height


def pulled_back(function, arrays, cotangent, backend=None, **options):
    """The output and the float arrays' gradients. With no backend, from one tile of float64."""
    library, dtype = (backend.library, "float32") if backend else (LIBRARIES["numpy"], "float64")
    given = {n: library.array(x, dtype if x.dtype.kind == "f" else None) for n, x in arrays.items()}
    names = [name for name, x in arrays.items() if x.dtype.kind == "f"]
    with np.errstate(all="ignore"):
        impl = "fused" if backend else "portable"
        out, pullback = aa.vjp(function, **given, **options, impl=impl, wrt=names)
        found = [out, *pullback(library.array(cotangent, dtype))]
    return dict(zip(["out", *names], map(library.numpy, found), strict=True))


def assert_rows_close(found, expected, tolerance=1e-4):
    scale = np.abs(expected).max(axis=3, keepdims=True)
    assert (np.abs(found - expected) <= tolerance * scale + 1e-35).all()


def _long_key(x):
    x["q"][..., -1, :], x["k"][..., 63, :] = 1, 40


def _large_value(x):
    x["v"][..., 63, :] = 2.0**60


def _nothing_near(x):
    x["v"][..., 64:, :] = 0


def _tiny_values(x):
    x["v"][..., 64:, :] *= 2.0**-80
    x["v"][..., :64, :] *= 2.0**-20


class SkippingOnGpus:
    """A subclass gives the fixtures `on_gpu`, a backend, and `products`, which counts work."""

    @pytest.fixture(autouse=True)
    def _short_calls_search(self, monkeypatch):
        for module, name in [(device, "_KEYS_TO_"), (cpu, "_WORK_TO_")]:
            monkeypatch.setattr(module, f"{name}HIDE", 0)
            monkeypatch.setattr(module, f"{name}FADE", 0)

    @pytest.fixture
    def tiles_on_cpu(self, monkeypatch):
        def find(call):
            with monkeypatch.context() as patch:
                kernels = [numpy_adapter._CPU_KERNEL]
                patch.setattr(numpy_adapter.NumpyBackend, "kernels", lambda *_: kernels)
                return visited_tiles(call.function, **call.on(LIBRARIES["numpy"])).visited

        return find

    @pytest.mark.parametrize("name", sampled(*RULES))
    def test_a_local_rule_visits_the_cpus_tiles_and_matches_its_formula(
        self, on_gpu, tiles_on_cpu, name
    ):
        call = one_head(call_of(name)) if name == "fades" else call_of(name)
        (found, side), expected = tiles_of(call, on_gpu), tiles_on_cpu(call)
        assert side == 64
        if name in ("neighbours", "grouped", "sunk"):
            np.testing.assert_array_equal(found, expected)
        # A probe knows the floors better than the CPU's guess does: here by a tile on each side.
        assert (found <= expected).all()
        assert (expected.sum(3) - found.sum(3)).max() <= 2
        assert found.mean() < 0.6
        call.check(on_gpu)

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("name", ["fades", "sunk"])
    def test_both_passes_leave_the_tiles_out(self, gpu, products, monkeypatch, name):
        call = one_head(call_of(name))
        listed = products(call)
        monkeypatch.setattr(device, "_KEYS_TO_HIDE", N + 1)
        monkeypatch.setattr(device, "_KEYS_TO_FADE", N + 1)
        for few, all_of_them in zip(listed, products(call), strict=True):
            assert 0 < few < 0.8 * all_of_them  # with the probe

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("seed", range(14))
    def test_skipping_goes_with_every_option(self, on_gpu, seed):
        call_with_options(seed).check(on_gpu)

    @slow
    def test_the_band_the_documents_and_the_key_mask_feed_the_list(self, on_gpu, tiles_on_cpu):
        arrays, places = data(batch=2), np.arange(N)
        call = call_of(
            "sunk",
            q=arrays["q"][:, :, :200],
            k=arrays["k"][:, :1],
            v=arrays["v"][:, :1],
            query_start=np.array([250, 31]),
            window=(300, 5),
            segments=np.stack([places > 400, places > 100]).astype(int),
            key_mask=np.stack([places // 64 != 4, places % 3 > 0]),
        )
        np.testing.assert_array_equal(tiles_of(call, on_gpu)[0], tiles_on_cpu(call))
        call.check(on_gpu)

    @slow
    @pytest.mark.parametrize(("name", "queries", "keys"), [("fades", 70, 2200), ("sunk", 2200, 70)])
    def test_several_strips_and_panels_that_grow(self, on_gpu, monkeypatch, name, queries, keys):
        q, (_, k, v) = data(length=queries)["q"], data(1, length=keys).values()
        call = one_head(call_of(name, q=q, k=k, v=v))
        call.check(on_gpu)
        monkeypatch.setattr(device, "_MOST_PANELS", 9)
        assert tiles_of(call, on_gpu)[1] == 256
        call.check(on_gpu)

    @slow
    def test_more_strips_than_a_warp_has_lanes(self, on_gpu, tiles_on_cpu):
        _, k, v = data(length=66_000).values()
        call = one_head(call_of("sunk", q=k[:, :, :70], k=k, v=v))
        found = tiles_of(call, on_gpu)[0]
        np.testing.assert_array_equal(found, tiles_on_cpu(call))
        assert found[..., 0].all()
        assert found[..., -1].all()

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("seed", range(6))
    def test_a_random_rule_under_a_fade(self, on_gpu, seed):
        under_a_fade(random_call(seed, batch=1, keys=260)).check(on_gpu)

    @slow
    @pytest.mark.parametrize("case", ["gates", "a closed gate", "alibi"])
    def test_forgetting_and_alibi(self, on_gpu, case):
        gates = -exact(np.random.default_rng(1).uniform(0, 2, (2, N)))
        gates[:, 200] = -np.inf if case == "a closed gate" else 0
        function, more = gallery.forgetting_attention, {"log_gates": gates}
        if case == "alibi":
            function, more = aa.softmax_attention, {"alibi": np.array([1.0, 2.0])}
        arrays = data() | more
        given = {name: on_gpu.library.array(x, "float32") for name, x in arrays.items()}
        assert aa.explain(function, **given, causal=True, impl="fused").visited < 0.4
        found, expected = (
            pulled_back(function, arrays, arrays["v"], x, causal=True) for x in (on_gpu, None)
        )
        assert_same(found, expected)

    @slow
    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_sixteen_bits(self, on_gpu, dtype):
        def alibi(q, k, v, slope, **options):
            return aa.softmax_attention(q, k, v, alibi=slope, **options)

        q, k, v, slope = call_of("fades").on(on_gpu.library, dtype).values()
        expected = alibi(*call_of("fades").arguments.values(), impl="portable")
        found = on_gpu.library.numpy(alibi(q, k, v, slope, impl="fused"))
        assert_close(found, expected, TOLERANCE[dtype])
        assert aa.explain(aa.softmax_attention, q, k, v, alibi=slope).visited < 0.7
        call_of("fades").check(on_gpu, dtype)

    @pytest.mark.parametrize(
        ("name", "change"),
        [
            ("fades", _large_value),
            pytest.param("fades", _long_key, marks=slow),
            pytest.param("weighs", _large_value, marks=slow),
            *(
                pytest.param(name, change, marks=slow)
                for name in ("fades", "weighs")
                for change in (_nothing_near, _tiny_values)
            ),
        ],
    )
    def test_what_is_far_but_counts_still_arrives(self, on_gpu, name, change):
        arrays = data()
        assert not tiles_of(gently(name, arrays), on_gpu)[0][:, :, 5:, 0].any()
        change(arrays)
        call = gently(name, arrays)
        found = call.function(**call.on(on_gpu.library), impl="fused")
        expected = call.function(**call.arguments, impl="portable")
        assert_rows_close(on_gpu.library.numpy(found), expected)

    @slow
    def test_a_far_cotangent_that_is_large_arrives_and_a_small_one_keeps_its_digits(self, on_gpu):
        call = gently("fades", data())
        cotangent = data(1)["v"][:, :1]
        cotangent[:, :, 256] *= 2.0**60
        found, expected = (
            pulled_back(call.function, call.arguments, cotangent, x) for x in (on_gpu, None)
        )
        assert_same(found, expected, 1e-4)
        assert_rows_close(found["q"], expected["q"], 1e-3)

    @slow
    @pytest.mark.parametrize("name", ["fades", "weighs", "sunk", "gained"])
    @pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
    def test_nan_reaches_what_it_would_without_skipping(self, on_gpu, monkeypatch, name, spoiled):
        call = gently(name, data())
        given = call.arguments | {"cotangent": np.ones_like(call.arguments["v"])}
        given[spoiled] = given[spoiled].copy()
        given[spoiled][0, 0, 100], given[spoiled][0, 0, 440, 0] = np.nan, np.inf
        cotangent = given.pop("cotangent")
        found = pulled_back(call.function, given, cotangent, on_gpu)
        monkeypatch.setattr(device, "_KEYS_TO_HIDE", N + 1)
        monkeypatch.setattr(device, "_KEYS_TO_FADE", N + 1)
        expected = pulled_back(call.function, given, cotangent, on_gpu)
        assert np.isnan(expected["q"][0, 0, 100]).any()
        assert_same(found, expected)

    @slow
    def test_a_key_that_turns_by_no_time_spoils_far_rows(self, on_gpu):
        times = np.where(np.arange(N) == 3, np.nan, np.arange(N))[None]
        rule = aa.score_rule(lambda xp, pair: pair.score - abs(pair.query_index - pair.key_index))
        arrays = data() | {"omega": np.ones(WIDTH // 2), "times": times}
        given = {name: on_gpu.library.array(x, "float32") for name, x in arrays.items()}
        assert np.isnan(on_gpu.library.numpy(rule(**given, impl="fused"))).all()

    @slow
    def test_a_gradient_that_only_faint_pairs_make(self, on_gpu):
        @aa.score_rule(bonus="head")
        def rule(xp, pair, bonus):
            return pair.score - 0.25 * abs(pair.lag) + xp.where(pair.lag > 260, bonus, 0.0)

        arrays = data() | {"bonus": np.ones(2)}
        found, expected = (pulled_back(rule, arrays, arrays["v"], x) for x in (on_gpu, None))
        assert (abs(expected["bonus"]) > 0).all()
        assert_same(found, expected, 1e-4)

    @slow
    def test_weights_of_zero_keep_their_gradient(self, on_gpu):
        def formula(xp, pair, size):
            return xp.where(abs(pair.lag) < 99, size * pair.score, 0.0)

        call = RuleCall(formula, {"size": "head"}, data() | {"size": np.zeros(2)}, softmax=False)
        assert not tiles_of(call, on_gpu)[0].any()
        assert (call.check(on_gpu)["grad_size"] != 0).all()

    @slow
    def test_each_batch_item_has_its_own_tiles_beside_a_dense_operand(self, on_gpu):
        def formula(xp, pair, reach, bias, on):
            return xp.where((abs(pair.lag) < reach) & on, pair.score + bias, -xp.inf)

        bias = exact(np.random.default_rng(0).standard_normal((N, N)))
        operands = {
            "reach": np.array([1, 60])[:, None, None],
            "bias": bias,
            "on": np.arange(N) < 380,
        }
        kinds = {"reach": "query", "bias": "pair", "on": "key"}
        call = RuleCall(formula, kinds, data(batch=2) | operands)
        found = tiles_of(call, on_gpu)[0]
        assert found[0].mean() < found[1].mean() < 0.4
        assert not found[..., 6:].any()
        call.check(on_gpu)

    @slow
    @pytest.mark.parametrize("rule", ["gates", "neighbours", "grows"])
    def test_the_first_use_check_has_tiles_that_are_left_out(self, on_gpu, monkeypatch, rule):
        """With the real thresholds. The rule that grows is spared its far keys."""
        monkeypatch.setattr(device, "_KEYS_TO_HIDE", KEYS_TO_HIDE)
        monkeypatch.setattr(device, "_KEYS_TO_FADE", KEYS_TO_FADE)
        function, *operands = {
            "gates": (
                gallery.forgetting_attention,
                on_gpu.library.array(np.zeros(4096), "float32"),
            ),
            "neighbours": (gallery.neighbourhood_attention, 64, 3),
            "grows": (aa.score_rule(lambda xp, pair: pair.score * xp.exp(pair.lag / 40)),),
        }[rule]
        x = on_gpu.library.array(np.zeros((1, 2, 4096, WIDTH)), "float16")
        asked = []
        monkeypatch.setattr(choice, "first_use_failure", lambda *args: asked.append(args))
        aa.explain(function, x, x, x, *operands, causal=True, impl="fused")
        kernel, backend, model, _ = asked[-1]
        *_, far = first_use.samples(backend, model, lambda _: False)
        assert kernel.live_tiles(far[1].problem).share < 0.7
        monkeypatch.setattr(first_use, "samples", lambda *_: [far])
        assert first_use.failure(kernel, backend, model, frozenset("qkv")) is None

    @slow
    def test_a_wrong_search_fails_its_first_use(self, on_gpu, monkeypatch):
        monkeypatch.setattr(choice, "first_use_failure", first_use.first_use_failure)
        monkeypatch.setattr(first_use, "_failures", {})
        monkeypatch.setattr(samples, "_LENGTH", 8)
        call = one_head(call_of("fades"))
        given, short = call.on(on_gpu.library), call.but(q=call.arguments["q"][:, :, :64])
        assert aa.explain(call.function, **short.on(on_gpu.library)).reason is None
        monkeypatch.setattr(proof, "allowance", lambda *_: 99.0)
        with pytest.warns(RuntimeWarning, match="the output differs"):
            assert aa.explain(call.function, **given).path == "portable"
