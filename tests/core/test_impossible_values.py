"""A value that cannot be right is refused, or gives NaN where it cannot be checked."""

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import random_call
from tests.compare import assert_close


@pytest.mark.filterwarnings("ignore::RuntimeWarning:array_api_strict")
@pytest.mark.parametrize("mechanism", ["rfa"])
@pytest.mark.parametrize("name", ["mu", "sigma2", "eta2", "gamma2", "nu"])
def test_a_negative_parameter_of_rfa_gives_its_head_nan(backend, mechanism, name):
    call = random_call("rfa", causal=True)
    out = backend.forward(call.but(**{name: call.args[name] * [1, -1e-3]}))
    assert np.isnan(out[:, 1]).all()
    assert_close(out[:, 0], backend.forward(call)[:, 0], 1e-6)


def test_so_it_does_where_every_key_is_far():
    x, dynamics = np.ones((1, 60, 4)), aa.Dynamics(np.ones((1, 2)), 1.0, 1.0, 1.0, 1.0, 9.0, 1.0)
    dynamics = dynamics._replace(sigma2=np.full(1, -0.01))
    out = aa.rfa_attention(x, x, x, dynamics, query_times=np.full(60, 1e4), return_lse=True)
    assert np.isnan(out[1]).all()


def test_a_negative_number_is_refused():
    x, dynamics = np.ones((1, 3, 4)), aa.rfa_dynamics(1, 4)
    with pytest.raises(ValueError, match=r"dynamics\.eta2 must be at least 0, not -1"):
        aa.rfa_attention(x, x, x, dynamics._replace(eta2=-1.0))
    with pytest.raises(ValueError, match=r"dynamics\.nu must be above 0"):
        aa.rfa_attention(x, x, x, dynamics._replace(nu=0))


def test_the_variance_of_a_negative_noise_is_nan_on_arrays_and_in_a_rule():
    @aa.score_rule(eta2="key", softmax=False)
    def variance(xp, pair, eta2):
        return aa.rfa_decay_and_variance(xp, pair.lag, 0.1, 1.0, eta2, 1.0)[1]

    x, eta2 = np.ones((3, 2)), np.array([1.0, 1.0, -0.1])
    assert np.isnan(variance(x, x, x, eta2, causal=True)[:, 0]).tolist() == [False, False, True]
    found = aa.rfa_decay_and_variance(np, np.arange(3.0), 0.1, 1.0, eta2, 1.0)[1]
    assert np.isnan(found).tolist() == [False, False, True]


@pytest.mark.libraries("jax")
@pytest.mark.parametrize("option", ["segments", "times"])
def test_queries_outside_the_keys_are_nan_under_jit(backend, option):
    import jax

    rule = aa.score_rule(lambda xp, pair: pair.score + 0 * xp.minimum(pair.lag, 1.0))
    x, options = jax.numpy.ones((3, 1, 6, 4)), {option: jax.numpy.arange(6) // 3}

    @jax.jit
    def attend(start):
        options.update(causal=True, query_start=start, impl=backend.impl, return_lse=True)
        return rule(x[:, :, :2], x, x, **options)

    out, lse = attend(jax.numpy.array([-1, 4, 5]))
    outside = [[True, False], [False, False], [False, True]]
    assert np.isnan(out[:, 0, :, 0]).tolist() == np.isnan(lse[:, 0]).tolist() == outside


@pytest.mark.parametrize("mechanism", ["softmax"])
def test_a_soft_cap_that_is_not_positive_gives_nan(portable, mechanism):
    library = portable.library
    x, cap = (
        library.array(np.ones((2, 3, 4)), "float32"),
        library.array(np.array([1, -1.0]), "float32"),
    )
    with np.errstate(invalid="ignore"):
        out = library.numpy(aa.softmax_attention(x, x, x, softcap=cap))
    assert np.isnan(out).all(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.libraries("jax")
def test_times_that_jax_has_narrowed_are_right_or_refused(backend):
    import jax

    x = jax.random.normal(jax.random.key(0), (1, 12, 4))
    dynamics = aa.rfa_dynamics(1, 4, like=x)

    def attend(times):
        return aa.rfa_attention(x, x, x, dynamics, times=times, causal=True, impl=backend.impl)

    milliseconds = 1_700_000_000_000 + 3 * np.arange(12)
    assert_close(jax.jit(attend)(milliseconds), attend(milliseconds), 1e-6)
    for times in (2**40 + 2**31 - 5 + np.arange(12), 86_400_000_000 * np.arange(12)):
        assert np.isfinite(attend(times)).all()
        assert np.isnan(jax.jit(attend)(times)).all()
        with pytest.raises(ValueError, match="narrowed large integers to 32 bits"):
            attend(jax.numpy.asarray(times))
        with pytest.raises(ValueError, match="positions lie"):
            aa.rope(x, positions=jax.numpy.asarray(times))
