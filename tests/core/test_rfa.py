"""What is special to RFA: its softmax limit, far field, starting values and constraints."""

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import DYNAMICS, Call, random_call
from tests.compare import assert_close

rfa_only = pytest.mark.parametrize("mechanism", ["rfa"])


@rfa_only
def test_the_still_gaussian_limit_is_softmax(backend, mechanism):
    call = random_call(mechanism, heads=1, length=20, weight="gaussian", causal=True)
    q, k, v = (call.args[name] for name in "qkv")
    k = 2 * k / np.linalg.norm(k, axis=-1, keepdims=True)
    call = call.but(k=k, omega=np.zeros((1, 2)), mu=np.zeros(1), sigma2=np.zeros(1))
    tau, nu, eta2, gamma2 = (call.args[name].item() for name in ("tau", "nu", "eta2", "gamma2"))
    options = {"causal": True, "scale": 2 * tau / (nu * (eta2 + gamma2))}
    softmax = Call("softmax_attention", {"q": q, "k": k, "v": v}, options)
    assert_close(backend.forward(call), softmax.reference()["out"], 2e-5)


def test_the_undamped_gaussian_limit_is_softmax_with_rope():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 20, 16))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    omega = -np.tile(10000.0 ** (-np.arange(8) / 8), (2, 1))  # RFA turns the other way
    plain = aa.Dynamics(omega, mu=0.0, sigma2=0.0, eta2=0.5, gamma2=1.0, nu=8.0, tau=1.0)
    rfa = aa.rfa_attention(q, k, v, plain, weight="gaussian", rotate_values=False, causal=True)
    turned = (aa.rope(x, pairing="adjacent") for x in (q, k))
    assert_close(rfa, aa.softmax_attention(*turned, v, scale=2 / (8 * 1.5), causal=True), 1e-9)


def far_field_calls():
    rng, length = np.random.default_rng(0), 300
    call = random_call("rfa", batch=(1,), length=length, causal=True).but(mu=np.array([0.5, 2.0]))
    k, v = call.args["k"].copy(), call.args["v"].copy()
    k[..., 5, :] *= 2.0**30
    v[..., 9, :] *= 2.0**40
    times = np.cumsum(rng.exponential(1, length))
    return {
        "plain": call,
        "both ways": call.but(causal=False),
        "padded": call.but(key_mask=rng.random((1, length)) < 0.5),
        "padded with times": call.but(key_mask=rng.random((1, length)) < 0.5, times=times),
        "windowed": call.but(causal=False, window=(200, 90)),
        "unsorted": call.but(times=np.roll(times, 150)),
        "forecast": call.but(times=times, query_times=times[::-1] + 1),
        "outlying key": call.but(k=k),
        "outlying value": call.but(v=v),
        "far keys outweigh near ones": call.but(k=8 * call.args["k"], weight="gaussian"),
    }


FAR_FIELD = far_field_calls()


@rfa_only
@pytest.mark.libraries("numpy", "cupy")
@pytest.mark.parametrize("name", FAR_FIELD)
def test_the_far_field_changes_no_row(backend, mechanism, name):
    call = FAR_FIELD[name]
    expected = call.reference()
    for dtype in ("float32", "float64"):
        if backend.supports(call, dtype):
            out = backend.check(call, dtype, expected=expected)["out"]
            # Row by row, or the rows beside an outlier would hide the errors in all the others.
            size = np.linalg.norm(expected["out"], axis=-1, keepdims=True) + 1e-3
            assert_close(out / size, expected["out"] / size, call.tolerance(dtype))


def test_coupled_starting_values():
    dynamics = aa.rfa_dynamics(8, 16)
    assert all(type(field) is np.ndarray for field in dynamics)
    assert dynamics._fields == DYNAMICS
    omega, mu = dynamics.omega, dynamics.mu
    bank = 10000.0 ** (-np.arange(32) / 32)
    assert_close(omega[:, 1::2], -omega[:, 0::2], 0)
    assert_close(np.sort(omega[:, 0::2]) / bank[::-1].reshape(8, 4), np.ones((8, 4)), 1e-7)
    assert_close(mu, 0.05 * omega.max(-1) * (np.arange(8) >= 2), 1e-7)
    assert_close(dynamics.sigma2[2:], 0.2 * mu[2:], 1e-7)
    assert ((dynamics.sigma2[:2] > 0) & (dynamics.sigma2[:2] < 0.01)).all()
    for field in (dynamics.eta2, dynamics.gamma2, dynamics.tau):
        assert_close(field, np.full(8, 1.3), 0.03)
    assert_close(dynamics.nu, np.full(8, 4 * 8 + 2), 0.03)


def test_strong_damping_leaves_no_head_undamped():
    dynamics = aa.rfa_dynamics(8, 16, damping=5)
    assert_close(dynamics.mu / dynamics.omega.max(-1), np.full(8, 5), 1e-7)
    assert (aa.rfa_dynamics(8, 16, undamped_heads=3).mu == 0).sum() == 3


def test_plain_starting_values_give_every_head_the_whole_bank():
    dynamics = aa.rfa_dynamics(8, 16, coupled=False)
    bank = np.tile(10000.0 ** (-np.arange(4) / 4)[::-1], (8, 1))
    assert_close(np.sort(dynamics.omega[:, 0::2]) / bank, np.ones((8, 4)), 1e-7)
    assert_close(dynamics.omega[:, 1::2], -dynamics.omega[:, 0::2], 0)
    assert_close(dynamics.mu, aa.rfa_dynamics(8, 16).mu, 1e-7)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_starting_values_follow_like(library, dtype):
    with library.using(dtype):
        like = library.array(np.zeros(1), dtype)
        made = [*aa.rfa_dynamics(4, 8, like=like), aa.alibi_slopes(6, like=like)]
        for array, expected in zip(made, [*aa.rfa_dynamics(4, 8), aa.alibi_slopes(6)], strict=True):
            assert array.dtype == (like.dtype if dtype == "float64" else library.xp.float32)
            assert_close(library.numpy(array), expected, 1e-15 if dtype == "float64" else 1e-7)


@pytest.mark.parametrize(
    ("word", "options"),
    [
        ("width", {"width": 6}),
        ("width", {"width": 0}),
        ("heads", {"heads": 0}),
        ("damping", {"damping": -1.0}),
        ("damping", {"damping": float("nan")}),
        ("undamped_heads", {"undamped_heads": 5}),
    ],
)
def test_starting_values_are_checked(word, options):
    with pytest.raises(ValueError, match=word):
        aa.rfa_dynamics(**{"heads": 4, "width": 8} | options)


def raw_dynamics():
    values = np.array([-200.0, -20.0, -1.0, 0.0, 0.5, 30.0, 200.0])
    return aa.Dynamics(values[:, None], *(np.roll(values, shift) for shift in range(6)))


def test_constrained_dynamics_are_valid_and_have_gradients(library):
    raw = raw_dynamics()
    arrays = aa.Dynamics(*(library.array(x, "float32") for x in raw))
    constrained, pullback = aa.vjp(aa.constrain_dynamics, arrays)
    (gradient,) = pullback(arrays)
    assert isinstance(constrained, aa.Dynamics)
    assert isinstance(gradient, aa.Dynamics)
    for name, x, value, slope in zip(DYNAMICS, raw, constrained, gradient, strict=True):
        expected = x if name == "omega" else np.logaddexp(x, 0) + 0.01 * (name == "gamma2")
        assert_close(
            library.numpy(value) / (abs(expected) + 1e-3), expected / (abs(expected) + 1e-3), 1e-5
        )
        sigmoid = 1 if name == "omega" else 1 / (1 + np.exp(-x))
        assert_close(library.numpy(slope), x * sigmoid, 1e-6, name=name)


@pytest.mark.libraries("torch", "mlx")
def test_autodiff_through_the_constraint(library):
    raw = raw_dynamics()

    def constrain(inputs):
        return aa.constrain_dynamics(aa.Dynamics(*[inputs["x"]] * 7)).tau

    x = library.array(raw.tau, "float32")
    _, gradients = library.autodiff(constrain, {"x": x}, library.xp.ones_like)
    assert_close(library.numpy(gradients["x"]), 1 / (1 + np.exp(-raw.tau)), 1e-6)


def test_unconstraining_inverts_constraining():
    dynamics = aa.rfa_dynamics(8, 256)  # with μ = 0 in two heads, and ν past exp's float32 range
    for dtype in (np.float64, np.float32):
        raw = aa.unconstrain_dynamics(aa.Dynamics(*(x.astype(dtype) for x in dynamics)))
        assert all(np.isfinite(x).all() for x in raw)
        for found, expected in zip(aa.constrain_dynamics(raw), dynamics, strict=True):
            assert_close(found, expected, 1e-5)
