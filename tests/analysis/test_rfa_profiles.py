import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import arrayattn as aa
from arrayattn import analysis
from arrayattn.layers.torch import LAYERS
from tests.analysis.test_weights import PADDING, literal_weights
from tests.calls import random_call
from tests.compare import assert_close

DYNAMICS = aa.Dynamics(
    omega=np.array([[0.7], [2.0], [0.1]]),
    mu=np.array([0.0, 0.3, 1.5]),
    sigma2=np.array([0.2, 0.5, 0.9]),
    eta2=np.array([0.4, 1.5, 0.1]),
    gamma2=np.array([0.3, 0.2, 0.05]),
    nu=4.0,
    tau=1.0,
)
LAGS = np.array([0.0, 0.25, 1.0, 3.0])


def drift(head):
    omega, mu = DYNAMICS.omega[head, 0], DYNAMICS.mu[head]
    return np.array([[-mu, -omega], [omega, -mu]])


def solve_lyapunov(head):
    """P′ = AP + PAᵀ + σ²I from P(0) = η²I, and the transition matrix from Φ′ = AΦ."""
    a, identity = drift(head), np.eye(2)

    def slope(_, flat):
        p, transition = flat.reshape(2, 2, 2)
        return np.ravel([a @ p + p @ a.T + DYNAMICS.sigma2[head] * identity, a @ transition])

    start = np.ravel([DYNAMICS.eta2[head] * identity, identity])
    solution = solve_ivp(slope, (0, LAGS[-1]), start, t_eval=LAGS, rtol=1e-10, atol=1e-12)
    return solution.y.T.reshape(-1, 2, 2, 2).swapaxes(0, 1)


def test_the_variance_solves_the_lyapunov_equation(library):
    dynamics = aa.Dynamics(*(library.array(x, "float32") for x in DYNAMICS))
    _, variance, precision, decay = map(library.numpy, analysis.lag_profile(dynamics, LAGS))
    for head in range(3):
        covariance, transition = solve_lyapunov(head)
        covariance = covariance + DYNAMICS.gamma2[head] * np.eye(2)
        assert_close(variance[head, :, None, None] * np.eye(2), covariance, 1e-6)
        assert_close(precision[head], np.linalg.inv(covariance)[:, 0, 0], 1e-6)
        assert_close(decay[head], np.linalg.norm(transition, 2, axis=(1, 2)), 1e-6)


@pytest.mark.parametrize("head", range(3))
def test_the_variance_is_that_of_simulated_paths(head):
    """A key observes the state, a query observes it later, and the key is carried forward."""
    rng, paths, step = np.random.default_rng(0), 5000, 0.005

    def noise(variance):
        return np.sqrt(variance[head]) * rng.standard_normal((paths, 2))

    state = rng.standard_normal((paths, 2))
    carried = state + noise(DYNAMICS.eta2)
    measured = []
    for n in range(round(LAGS[-1] / step) + 1):
        if np.isclose(n * step, LAGS).any():
            measured.append(np.mean((state + noise(DYNAMICS.gamma2) - carried) ** 2))
        state = state + step * state @ drift(head).T + noise(step * DYNAMICS.sigma2)
        carried = carried + step * carried @ drift(head).T

    # The sampling error is 1.4%, and Euler's steps add up to 3%.
    expected = analysis.lag_profile(DYNAMICS, LAGS).variance[head]
    np.testing.assert_allclose(measured, expected, rtol=0.07)


@pytest.mark.parametrize("lags", [[-1.0], [[1.0]], [np.nan]])
def test_bad_lags_are_refused(lags):
    with pytest.raises(ValueError, match="lags"):
        analysis.lag_profile(DYNAMICS, lags)


@pytest.mark.parametrize("rows", [None, [1, 6]])
def test_heads_side_by_side(portable, rows):
    times = 1.7e9 + np.random.default_rng(0).random((2, 7)).cumsum(-1) * 5
    call = random_call("rfa", causal=False, key_mask=PADDING, times=times)
    call = call.but(mu=np.array([0.0, 0.25]))
    _, args, options = portable.bind(call)
    summary = analysis.rfa_heads(*args, rows=rows, **options)
    summary = analysis.HeadSummary(*map(portable.library.numpy, summary))

    weights = literal_weights(call)
    lags = np.abs(times[:, None, :, None] - times[:, None, None, :])
    by_query = ((weights * lags).sum(-1) / weights.sum(-1)).swapaxes(0, 1)
    counted = PADDING & np.isin(range(7), rows or range(7))
    assert_close(summary.mean_lag, by_query[:, counted].mean(-1), 2e-5)
    assert summary.half_life.tolist() == [np.inf, pytest.approx(4 * np.log(2))]
    for field, name in [("process", "sigma2"), ("key", "eta2"), ("query", "gamma2")]:
        assert_close(getattr(summary, f"{field}_noise"), call.args[name], 1e-6)


def test_lazy_evaluation_does_not_hold_every_weight():
    mx = pytest.importorskip("mlx.core")
    length = 4096
    x = mx.ones((1, length, 4))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(analysis.rfa_heads(x, x, x, aa.rfa_dynamics(1, 4, like=x)).mean_lag)
    assert mx.get_peak_memory() - before < length * length * 4 / 2


def test_a_layers_undamped_head_has_no_half_life():
    _, args, options = LAYERS["sc-rfa"](16, 4).bind(torch.randn(1, 3, 16))
    half_life = analysis.rfa_heads(*args, **options).half_life
    assert half_life.isinf().tolist() == [True, False, False, False]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_own_call_can_be_analysed(name):
    layer, x = LAYERS[name](16, 2, causal=True), torch.randn(3, 5, 16)
    fn, args, options = layer.bind(x)
    weights = analysis.attention_weights(fn, *args, **options)
    assert weights.shape == (3, 2, 5, 5)
    assert not weights.triu(1).any()
    diagonal = weights.diagonal(dim1=-2, dim2=-1)
    assert (diagonal != 0 if layer.causal_only else diagonal > 0).all()  # q·k has either sign
    if fn is aa.rfa_attention:
        mean_lag = analysis.rfa_heads(*args, **options).mean_lag
        assert ((mean_lag > 0) & (mean_lag < 4)).all()
