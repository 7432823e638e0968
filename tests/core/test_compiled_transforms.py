"""torch.func inside torch.compile, where an opaque operator would give a tangent of zeros."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import arrayattn as aa
from tests.backends import Backend
from tests.calls import MECHANISMS, random_call
from tests.compare import assert_close
from tests.libraries import LIBRARIES
from tests.rules import random_rules

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def attention(mechanism):
    call = random_call(mechanism, causal=True, batch=(1,), length=3, width=2)
    function, (x, *rest), options = Backend(LIBRARIES["torch"], "auto").bind(call, "float64")
    return lambda x: function(x, *rest, **options), x


def dual_tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "dual": dual_tangent,
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, x.sin()])),
}


def check(name, f, x, backend="aot_eager"):
    expected = TRANSFORMS[name](f, x)
    assert expected.abs().max() > 0.01
    assert_close(compiled(lambda x: TRANSFORMS[name](f, x), backend)(x), expected, 1e-9)


@pytest.mark.parametrize("mechanism", [x for x in MECHANISMS if x != "softmax"])  # which is next
def test_forward_mode_gives_the_eager_tangent(mechanism):
    check("jvp", *attention(mechanism), backend="eager")


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform(name):
    check(name, *attention("softmax"))


def test_forward_mode_around_a_compiled_call():
    f, x = attention("linear")
    found = TRANSFORMS["jvp"](torch.compile(f, backend="aot_eager"), x)
    assert_close(found, TRANSFORMS["jvp"](f, x), 1e-9)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_numpy_times_in_one_graph(dtype):
    x, dynamics = torch.randn(2, 5, 4), aa.rfa_dynamics(2, 4, like=torch.ones(1))

    def both(x, times):
        return aa.rfa_attention(x, x, aa.rope(x, positions=times), dynamics, times=times)

    function = compiled(both)
    for step in (1, 3):
        times = (1_700_000_000 + step * np.arange(5)).astype(dtype)
        assert_close(function(x, times), both(x, times), 1e-6)


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x > 502)) for x in range(500, 506)]
)
def test_random_rules_and_options_in_one_graph(seed):
    call = random_rules.random_call(seed, keys=9)
    given = call.on(LIBRARIES["torch"], "float64")
    inputs = [given[name].requires_grad_() for name in call.inputs]

    def loss(given):
        found = call.function(**given)
        return sum(
            x.nan_to_num(neginf=0).sin().sum()
            for x in (found if given.get("return_lse") else [found])
        )

    found, expected = (torch.autograd.grad(f(given), inputs) for f in (compiled(loss), loss))
    for gradient, right in zip(found, expected, strict=True):
        assert_close(gradient, right, 1e-9, floor=1e-3)


@pytest.mark.parametrize("as_seed", [int, torch.tensor])
def test_a_new_seed_or_length_does_not_recompile(as_seed):
    graphs = []

    def packed(x, segments, seed):
        return aa.softmax_attention(x, x, x, segments=segments, dropout=0.5, seed=seed)

    function = compiled(packed, lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for length, seed in [(9, 5), (11, 6), (70, 2**40), (13, -7)]:
        given = torch.randn(2, 3, length, 4), torch.arange(length) // 4, as_seed(seed)
        assert torch.equal(function(*given), packed(*given))
    assert len(graphs) == 1


@aa.score_rule()
def by_index(xp, pair):
    return pair.score * (1 + pair.query_index / 8)


KEYS = torch.randn(1, 2, 20, 4, generator=torch.Generator().manual_seed(0))
DYNAMICS = aa.rfa_dynamics(2, 4, like=KEYS)
WITH_AN_INTEGER = {
    "start": lambda q, n: aa.softmax_attention(q, KEYS, KEYS, causal=True, query_start=n),
    "window": lambda q, n: aa.softmax_attention(q, KEYS, KEYS, window=(n, 0)),
    "segments": lambda q, n: by_index(q, KEYS, KEYS, query_start=n, segments=torch.arange(20) // 7),
    "times": lambda q, n: aa.rfa_attention(
        q, KEYS, KEYS, DYNAMICS, query_start=n, times=torch.arange(20.0) ** 2
    ),
    "length": lambda q, n: by_index(q, KEYS[:, :, : n + 2], KEYS[:, :, : n + 2]),
}


@pytest.mark.parametrize("name", WITH_AN_INTEGER)
def test_a_new_integer_option_does_not_recompile(name):
    counter, attend = CompileCounterWithBackend("aot_eager"), WITH_AN_INTEGER[name]
    function, q = compiled(attend, counter), KEYS[:, :, :3].cos().requires_grad_()
    for n in range(2, 12):
        found, expected = function(q, n), attend(q, n)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(x.sin().sum(), q)[0] for x in (found, expected)))
    assert counter.frame_count == 2  # torch takes an integer for a constant until it changes
