"""Sums between a key and a query, and differences of float64 operands."""

import numpy as np
import pytest
import torch

import arrayattn as aa
from examples.gallery import forgetting_attention
from tests.compare import assert_close
from tests.rules.random_rules import random_data
from tests.rules.rule_calls import RuleCall

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:array_api_strict")

N = 40
RNG = np.random.default_rng(0)
DATA = random_data(RNG, (2, 2, N, N), 4)
GATES = np.log(RNG.uniform(0.5, 1, (2, 2, N))).astype(np.float32).astype(float)
SEGMENTS = np.array([np.repeat([0, 1, 2], [7, 1, 32]), np.repeat([0, 1], [33, 7])])
REAL = RNG.uniform(size=(2, N)) < 0.8
OPTIONS = {
    "causal": {"causal": True},
    "both ways": {"g": GATES[0, 0]},
    "packed and padded": {"segments": SEGMENTS, "key_mask": REAL, "causal": True},
    "few queries": {"q": DATA["q"][:, :, :3], "window": (9, 2), "g": GATES[0]},
    "a start for each item": {
        "q": DATA["q"][:, :, :9],
        "query_start": np.array([3, 30]),
        "g": GATES[0],
    },
}


def gated(**options):
    return RuleCall(lambda xp, p, g: p.score + g, {"g": "span"}, DATA | {"g": GATES} | options)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_span_matches_its_dense_formula(backend, name):
    gated(**OPTIONS[name]).check(backend)


def test_two_spans_without_a_softmax(backend):
    def retention(xp, p, g, h):
        return p.score * xp.exp(g) * xp.cos(h)

    arguments = DATA | {"g": GATES, "h": GATES[::-1].copy(), "causal": True}
    RuleCall(retention, {"g": "span", "h": "span"}, arguments, softmax=False).check(backend)


@pytest.mark.parametrize("low", [-np.inf, -3e38, -1e9, -1e6])
def test_a_gate_that_closes_starts_a_document(backend, low):
    opens = np.diff(SEGMENTS, axis=1, prepend=0)[:, None, :] > 0
    found = gated(g=np.where(opens, low, GATES), causal=True).run(backend)
    for name, expected in gated(segments=SEGMENTS, causal=True).reference().items():
        assert_close(found[name], expected, 2e-5, name=name)


def test_a_gate_of_nan_reaches_the_rows_that_span_it(backend):
    call = gated(window=(3, 0), key_mask=np.arange(N) != 20)
    out = call.but(g=np.where(np.arange(N) % 10 == 0, np.nan, GATES)).run(backend)["out"]
    spanning = np.isin(np.arange(N), [10, 11, 12, 30, 31, 32])
    assert np.isnan(out[:, :, spanning]).all()
    assert_close(out[:, :, ~spanning], call.reference()["out"][:, :, ~spanning], 2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_span_is_accurate_at_any_length(backend, dtype):
    library, length = backend.library, 2**17
    if dtype not in library.dtypes:
        dtype = "float16" if "float16" in library.dtypes else "float32"
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, 1, length, 2)).astype(np.float32)
    gates = -rng.integers(1, 256, length) / 128 * np.where(np.arange(length) % 50, 1, 2**-10)
    gates[:1000] = -4096

    def last_rows(count):
        data = [library.array(x, "float32") for x in (q[:, -8:], k[:, -count:], v[:, -count:])]
        out, pullback = aa.vjp(
            forgetting_attention,
            *data,
            library.array(gates[-count:], dtype),
            window=(16, 0),
            impl=backend.impl,
        )
        return library.numpy(out), library.numpy(pullback(data[0])[3])[-20:]

    for found, expected in zip(last_rows(length), last_rows(24), strict=True):
        assert_close(found, expected, 2e-6 if dtype == "float32" or found.ndim > 1 else 1e-3)


@pytest.mark.parametrize("window", [None, (0, 0), (5, 0)], ids=str)
def test_decoding_carries_the_sums(backend, window):
    library, state = backend.library, aa.DecodeState()
    gates = np.where(np.arange(N) == 17, -np.inf, GATES)
    gates[..., 1] = -1e7
    call = gated(g=gates, key_mask=REAL, causal=True, window=window)
    given, outs = call.on(library), []
    for part in (slice(0, 11), slice(11, 12), slice(12, 18), slice(18, 19), slice(19, N)):
        new = {x: given[x][:, :, part, ...] for x in "qkvg"} | {
            "key_mask": given["key_mask"][:, part]
        }
        out = aa.decode(call.function, state, **new, window=window, impl=backend.impl)
        outs.append(library.numpy(out))
    # A padded query may see no key but across the closed gates.
    real = np.broadcast_to(REAL[:, None, :], (2, 2, N))
    assert_close(np.concatenate(outs, axis=2)[real], call.reference()["out"][real], 2e-5)


def test_second_derivatives_and_compilation():
    q, k, v = (torch.tensor(DATA[x][:1, :1, :5]) for x in "qkv")
    gates, segments = torch.tensor(GATES[0, 0, :5], requires_grad=True), torch.arange(5) // 3

    def attend(gates):
        return forgetting_attention(q, k, v, gates, causal=True, segments=segments)

    assert torch.autograd.gradcheck(attend, gates, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, gates, fast_mode=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    found, expected = (
        torch.autograd.grad(f(gates).sin().sum(), gates)[0] for f in (compiled, attend)
    )
    assert_close(found, expected, 1e-12)


@pytest.mark.parametrize("impl", ["portable", "fused"])
def test_under_jit_no_value_is_read(impl):
    jax = pytest.importorskip("jax")
    call = gated(g=np.where(np.arange(N) == 17, -np.inf, GATES), causal=True)
    q, k, v, gates = (jax.numpy.asarray(call.arguments[x], "float32") for x in "qkvg")

    def loss(gates):
        return (call.function(q, k, v, gates, causal=True, impl=impl) * call.cotangents()[0]).sum()

    assert_close(jax.jit(jax.grad(loss))(gates), call.reference()["grad_g"], 2e-5)


def test_a_span_needs_floats_and_a_place_for_each_query():
    q, k, v = (DATA[x] for x in "qkv")
    with pytest.raises(TypeError, match="log_gates must be a plain real floating point array"):
        forgetting_attention(q, k, v, np.ones(N, int))
    with pytest.raises(ValueError, match="outside the 40 keys, so some have no span"):
        forgetting_attention(q, k, v, GATES, query_start=1)


FAR = 1.7e9 + 0.3
DIFFERENCES = {
    "bracketed": lambda xp, p, a, b, c: p.score + (a - b),
    "added first": lambda xp, p, a, b, c: xp.tanh(p.score) + a - 1 - b,
    "negated": lambda xp, p, a, b, c: (p.score, xp.exp(-abs(-b + a))),
    "from a number": lambda xp, p, a, b, c: p.score * xp.sin(b - c) + xp.cos(a - FAR) * p.dot,
    "compared": lambda xp, p, a, b, c: xp.where(a <= b, p.score, 0.0),
}


@pytest.mark.parametrize("name", DIFFERENCES)
@pytest.mark.parametrize("impl", ["portable", "fused"])
def test_a_difference_of_float64_operands_keeps_its_precision(name, impl):
    sums = FAR + np.cumsum(GATES, axis=-1)
    arguments = DATA | {"a": sums, "b": sums + 0.01, "c": FAR, "causal": True}
    call = RuleCall(DIFFERENCES[name], {"a": "query", "b": "key", "c": "head"}, arguments)
    narrow = {x: DATA[x].astype(np.float32) for x in "qkv"}
    out, pullback = aa.vjp(call.function, **arguments | narrow, wrt=["q", "b"], impl=impl)
    expected = call.reference()
    assert_close(out, expected["out"], 2e-5)
    for of, found in zip("qb", pullback(call.cotangents()[0]), strict=True):
        assert_close(found, expected[f"grad_{of}"], 2e-5, name=of)
