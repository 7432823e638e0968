"""NaN or infinity in a token reaches the rows that see it, and no others."""

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_close
from tests.spoiled_tokens import CASES, LINEAR_CASES, hides_by_a_sum, names

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:array_api_strict")


@pytest.mark.parametrize("name", names(pytest.mark.slow_on("jax", "strict")))
def test_outputs_and_gradients(backend, name):
    CASES[name].check(backend)


@aa.score_rule(softmax=False)
def rectified(xp, pair):
    return xp.maximum(pair.score, 0) * (abs(pair.lag) <= 3)


@aa.score_rule()
def positive_scores_only(xp, pair):
    return xp.where((pair.score > 0) & (abs(pair.lag) <= 3), pair.score, -xp.inf)


@pytest.mark.parametrize("rule", [rectified, positive_scores_only])
def test_a_rule_cannot_hide_a_key_by_its_spoiled_score(backend, rule):
    library = backend.library
    q, k, v, cotangent = np.random.default_rng(0).normal(size=(4, 1, 2, 40, 4))
    k, v, dirty = k[:, :1], v[:, :1], k[:, :1].copy()
    dirty[..., 20, 0] = np.nan
    sees = abs(np.arange(40) - 20) <= 3
    cotangent[:, :, sees] = 0

    def run(k):
        arrays = (library.array(x, "float32") for x in (q, k, v))
        out, pullback = aa.vjp(rule, *arrays, impl=backend.impl)
        return [library.numpy(x) for x in (out, *pullback(library.array(cotangent, "float32")))]

    (expected, *d_expected), (out, *found) = run(k), run(dirty)
    assert np.isnan(out[:, :, sees]).all()
    assert_close(out[:, :, ~sees], expected[:, :, ~sees], 1e-5)
    for name, x, y in zip("qkv", found, d_expected, strict=True):
        assert_close(x, y, 1e-5, name=name)


@pytest.mark.parametrize(("place", "garbage"), [(0, np.nan), (20, np.inf)])
def test_a_spoiled_time_reaches_only_the_rows_that_see_it(backend, place, garbage):
    library, places = backend.library, np.arange(40)
    *data, cotangent = np.random.default_rng(0).normal(size=(4, 1, 2, 40, 4))
    sees = (places >= place) & (places <= place + 3)
    cotangent[:, :, sees] = 0
    q, k, v, cotangent = (library.array(x, "float32") for x in (*data, cotangent))
    dynamics, options = aa.rfa_dynamics(2, 4, like=q), {"window": (3, 0), "impl": backend.impl}

    def run(times):
        out, pullback = aa.vjp(aa.rfa_attention, q, k, v, dynamics, times=times, **options)
        *of_data, of_dynamics = pullback(cotangent)
        return [library.numpy(x) for x in (out, *of_data, *of_dynamics)]

    dirty = np.where(places == place, garbage, places / 4)
    (expected, *d_expected), (out, *found) = run(places / 4), run(dirty)
    for name, x, y in zip([*"qkv", *dynamics._fields], found, d_expected, strict=True):
        assert_close(x, y, 1e-4, name=name)
    state, decoded = aa.DecodeState(), []
    for part in (slice(0, 22), slice(22, 40)):
        new = (x[:, :, part, :] for x in (q, k, v))
        step = aa.decode(aa.rfa_attention, state, *new, dynamics, times=dirty[part], **options)
        decoded.append(library.numpy(step))
    for x in (out, np.concatenate(decoded, axis=2)):
        assert np.isnan(x[:, :, sees]).all()
        assert_close(x[:, :, ~sees], expected[:, :, ~sees], 1e-5)


@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.parametrize("name", ["k", "v"])
def test_decoding(backend, name, count):
    library, impl = backend.library, "auto" if backend.impl == "fused" else backend.impl
    clean = dict(zip("qkv", np.random.default_rng(0).normal(size=(3, 1, 2, 12, 4)), strict=True))
    dirty = clean | {name: clean[name].copy()}
    dirty[name][..., 3, 0] = np.nan
    for function, more in [
        (aa.softmax_attention, {"window": (3, 0)}),
        (hides_by_a_sum, {"table": library.array(np.zeros(1), "float32")}),
    ]:
        whole = function(
            *(library.array(x, "float32") for x in clean.values()), causal=True, **more
        )
        state, outs = aa.DecodeState(), []
        for start in range(0, 12, count):
            new = [
                library.array(x[..., start : start + count, :], "float32") for x in dirty.values()
            ]
            outs.append(library.numpy(aa.decode(function, state, *new, impl=impl, **more)))
        out, others = np.concatenate(outs, axis=2), [0, 1, 2, *range(7, 12)]
        assert np.isnan(out[:, :, 3:7, 0]).all()
        assert_close(out[:, :, others], library.numpy(whole)[:, :, others], 2e-5)


@pytest.mark.libraries("jax")
@pytest.mark.parametrize("masked", [False, True])
def test_under_jit_and_grad(backend, masked):
    import jax

    options = {"mask": jax.numpy.tri(9, dtype=bool)} if masked else {"causal": True}

    @jax.jit
    def early_rows(x):
        def loss(x):
            out = aa.softmax_attention(*x, impl=backend.impl, **options)
            return jax.numpy.sin(out[:, :6]).sum(), out

        return jax.grad(loss, has_aux=True)(x)

    x = jax.random.normal(jax.random.key(0), (3, 2, 9, 4))
    (expected, clean), (found, out) = early_rows(x), early_rows(x.at[:, :, 6].set(np.nan))
    assert np.isnan(out[:, 6:]).all()
    assert_close(out[:, :6], clean[:, :6], 2e-6)
    assert_close(found, expected, 2e-5)


@pytest.mark.parametrize("mechanism", ["linear"])
@pytest.mark.parametrize("name", LINEAR_CASES)
def test_linear_attention(backend, mechanism, name):
    LINEAR_CASES[name].check(backend, gradients="q")
