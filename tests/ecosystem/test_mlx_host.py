"""MLX's arrays on the CPU kernels, which compute outside its graph, and mx.fast in their place."""

import numpy as np
import pytest

import arrayattn as aa
from arrayattn_backends.cpu import CpuKernel
from tests.backends import Backend
from tests.calls import random_call
from tests.compare import assert_close
from tests.libraries import LIBRARIES
from tests.spoiled_tokens import CASES, hides_by_where

mx = pytest.importorskip("mlx.core")

RNG = np.random.default_rng(0)
X, W = (mx.array(x) for x in RNG.normal(size=(2, 1, 2, 6, 4)).astype(np.float32))
DYNAMICS = aa.rfa_dynamics(2, 4, damping=1, like=X)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def backwards(monkeypatch):
    """What each backward of the pairwise kernel is asked for."""
    asked, real = [], CpuKernel.pairwise_backward

    def watched(kernel, problem, attended, cotangents):
        asked.append(cotangents.wanted)
        return real(kernel, problem, attended, cotangents)

    monkeypatch.setattr(CpuKernel, "pairwise_backward", watched)
    return asked


def rfa(x, impl, **dynamics):
    return aa.rfa_attention(x, X.astype(x.dtype), x, DYNAMICS._replace(**dynamics), impl=impl)


def loss(x, impl, **dynamics):
    return mx.sin(rfa(x, impl, **dynamics)).sum()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (aa.rfa_attention, lambda x: (x, x, x, DYNAMICS)),
        (hides_by_where, lambda x: (x, x, x, 0.5)),
        (aa.recurrent_attention, lambda x: (x, x, x)),
        (aa.rope, lambda x: (x,)),
    ],
    ids=["rfa", "score rule", "state rule", "rope"],
)
def test_explain_says_what_hides_the_values(function, arguments):
    routes = []

    def look(x):
        routes.append(aa.explain(function, *arguments(x)))
        return x

    mx.vjp(look, [X], [X])
    mx.compile(look)(X)
    assert routes[0] == ("cpu", None)
    assert routes[1].path == "portable"
    assert "mx.compile" in routes[1].reason
    with pytest.raises(aa.NoKernelError, match=r"mx\.compile"):
        mx.compile(lambda x: function(*arguments(x), impl="fused"))(X)


def jacobian_rows(impl):
    return mx.vmap(lambda d: mx.vjp(lambda x: rfa(x, impl), [X], [d])[1][0])(mx.stack([X, W]))


TRANSFORMS = {
    "checkpoint": lambda impl: mx.grad(mx.checkpoint(lambda x: loss(2 * x, impl)))(W),
    "a parameter alone": lambda impl: mx.grad(lambda tau: loss(W, impl, tau=tau))(DYNAMICS.tau),
    "grad of vmap": lambda impl: mx.grad(lambda x: mx.vmap(lambda x: loss(x, impl))(x).sum())(W),
    "vmap of grad": lambda impl: mx.vmap(mx.grad(lambda x: loss(x, impl)))(W),
    "vmap of cotangents": jacobian_rows,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_first_derivative_comes_from_the_kernel(name, backwards):
    found = TRANSFORMS[name]("auto")
    assert backwards
    assert_close(np.array(found), np.array(TRANSFORMS[name]("portable")), 1e-4)


def test_a_gradient_that_nobody_wants_is_not_computed(backwards):
    bias = mx.zeros((6, 6))
    mx.grad(lambda q: aa.softmax_attention(q, X, X, bias=bias).sum())(W)
    assert backwards == [{"q"}]


def through_the_inputs(impl):
    def gradient(x):
        return aa.vjp(aa.rfa_attention, x, x, x, DYNAMICS, impl=impl)[1](W)[0]

    return mx.grad(lambda x: mx.sin(gradient(x)).sum())(X)


def through_the_cotangent(impl):
    _, pullback = aa.vjp(aa.rfa_attention, X, X, X, DYNAMICS, impl=impl)
    return mx.grad(lambda d: mx.sin(pullback(d)[0]).sum())(W)


def of_the_inner_constant(impl):
    def gradient(tau):
        return mx.grad(lambda x: loss(x, impl, tau=tau))(W)

    return mx.grad(lambda tau: mx.sin(gradient(tau)).sum())(DYNAMICS.tau)


@pytest.mark.parametrize(
    "derivative", [through_the_inputs, through_the_cotangent, of_the_inner_constant]
)
def test_a_derivative_of_a_gradient(derivative):
    expected = np.array(derivative("portable"))
    assert expected.all()
    assert_close(np.array(derivative("auto")), expected, 1e-4)


@pytest.mark.parametrize("way", ["vmap of grad", "jvp"])
def test_bfloat16_under_transforms(way):
    """NumPy has none, so the call keeps one more result than its twins would."""

    def attend(x):
        return aa.linear_attention(x, x, x)

    def derivative(x):
        if way == "jvp":
            return mx.jvp(attend, [x], [x])[1][0]
        return mx.vmap(mx.grad(lambda x: attend(x).square().sum()))(x)

    narrow = W.astype(mx.bfloat16)
    found, expected = derivative(narrow), derivative(narrow.astype(mx.float32))
    assert found.dtype == mx.bfloat16
    assert_close(np.array(found.astype(mx.float32)), np.array(expected), 1.6e-2)


def test_decoding_refuses_a_gradient_of_its_parameters():
    def step(tau):
        dynamics = DYNAMICS._replace(tau=tau)
        return aa.decode(aa.rfa_attention, aa.DecodeState(), X, X, X, dynamics).sum()

    with pytest.raises(RuntimeError, match="outside MLX's transforms"):
        mx.grad(step)(DYNAMICS.tau)


@pytest.fixture
def on_mx_fast(monkeypatch):
    """The path that mx.compile takes, without its C++ compiler."""
    monkeypatch.setattr("arrayattn_backends.mlx._HAS_HOST", False)
    return Backend(LIBRARIES["mlx"], "fused")


PAIRS = RNG.uniform(size=(7, 7))
FAST_CALLS = {
    "in one call": random_call("softmax", heads=4, kv_heads=2, queries=3, causal=True),
    "empty rows": random_call("softmax", queries=9, causal=True, key_mask=np.arange(7) != 0),
    "biases": random_call("softmax", mask=PAIRS > 0.5, bias=PAIRS, alibi=np.array([0.5, 0.25])),
    "strips": random_call("softmax", batch=(), length=600, window=(40, 3)),
    "rpc": random_call("rpc", causal=True),
    "scaled": random_call("scaled"),
}


@pytest.mark.parametrize("name", FAST_CALLS)
def test_mx_fast(on_mx_fast, name):
    function, args, options = on_mx_fast.bind(FAST_CALLS[name])
    assert aa.explain(function, *args, **options).path == "mx.fast"
    on_mx_fast.check(FAST_CALLS[name], via="autodiff")


def test_mx_fast_in_documents(on_mx_fast):
    call = random_call("softmax", batch=(), length=600, segments=np.arange(600) // 250)
    assert_close(on_mx_fast.forward(call), Backend(LIBRARIES["numpy"], "fused").forward(call), 2e-5)


@pytest.mark.parametrize("name", ["causal", "mask", "bias"])
def test_mx_fast_keeps_nan_from_the_rows_that_cannot_see_it(on_mx_fast, name):
    CASES[name].check(on_mx_fast, gradients=False)


@pytest.mark.parametrize("option", [{"softcap": 2.0}, {"return_lse": True}, {"dropout": 0.5}])
def test_mx_fast_refuses_what_it_lacks(on_mx_fast, option):
    with pytest.raises(aa.NoKernelError, match=r"mx\.fast has"):
        aa.softmax_attention(X, X, X, **option, impl="fused")
