"""A learned clock: gradients of floating `times`, `query_times` and `positions`."""

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn._engines import pairwise
from tests import references
from tests.batches.built_in import random_built_in
from tests.calls import random_call
from tests.compare import assert_close

TIMES = np.random.default_rng(0).integers(1, 9, (2, 9)).cumsum(-1) / 8
PADDING = np.arange(9) % 4 > np.array([[0], [-1]])
slow_on_jax = pytest.mark.slow_on("jax")


@pytest.mark.parametrize("via", ["autodiff"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"times": TIMES[0], "causal": True}, marks=slow_on_jax),
        pytest.param(
            {"times": TIMES, "key_mask": PADDING, "segments": np.arange(9) // 4}, marks=slow_on_jax
        ),
        {"times": TIMES, "query_times": TIMES[::-1] + 1 / 16},
        pytest.param({"query_times": TIMES + 1 / 16, "rotate_values": False}, marks=slow_on_jax),
    ],
    ids=lambda options: "-".join(options),
)
def test_rfa(backend, options, via):
    call = random_built_in("rfa", 0, keys=9, **options)
    found = call.check(backend, via=via, wanted=[x for x in options if "times" in x])
    assert all(np.abs(x).max() > 0.01 for x in found.values())


def test_vjp_takes_numpy_times_on_any_backend(library):
    call = random_call("rfa", length=9, times=TIMES)
    args, _ = call.arrange(
        {n: library.array(x, "float32") for n, x in call.args.items()}, aa.Dynamics
    )
    out, pullback = aa.vjp(aa.rfa_attention, *args, times=TIMES, wrt=["times"])
    times = torch.tensor(TIMES, requires_grad=True)
    exact, _ = call.arrange({name: torch.tensor(x) for name, x in call.args.items()})
    references.rfa_attention(*exact, times=times).square().sum().backward()
    assert_close(library.numpy(pullback(2 * out)[4]), times.grad, 2e-5)


@pytest.mark.parametrize("via", ["vjp", "autodiff"])
@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_rope(library, pairing, via):
    x, cotangent = (random_call("softmax", length=9).args[name] for name in "qk")
    positions = torch.tensor(TIMES[0], requires_grad=True)
    references.rope(torch.tensor(x), positions=positions, pairing=pairing).backward(
        torch.tensor(cotangent)
    )
    x, cotangent, given = (library.array(a, "float32") for a in (x, cotangent, TIMES[0]))
    if via == "vjp":
        found = aa.vjp(aa.rope, x, positions=given, pairing=pairing, wrt=["positions"])[1](
            cotangent
        )[1]
    else:
        turned = lambda at: aa.rope(x, **at, pairing=pairing)  # noqa: E731
        found = library.autodiff(turned, {"positions": given}, lambda _: cotangent)[1]["positions"]
    assert_close(library.numpy(found), positions.grad, 2e-5)


def test_second_derivatives_and_forward_mode():
    call = random_call("rfa", length=9)
    args, _ = call.arrange({name: torch.tensor(x) for name, x in call.args.items()}, aa.Dynamics)

    def attend(times):
        return aa.rope(aa.rfa_attention(*args, times=times, causal=True), positions=times)

    times = torch.tensor(TIMES, requires_grad=True)
    assert torch.autograd.gradcheck(attend, times, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, times, fast_mode=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_engine_is_asked_only_for_what_is_wanted(monkeypatch, compiled):
    asked, backward = [], pairwise.backward
    monkeypatch.setattr(pairwise, "backward", lambda *x: asked.append(x[3].wanted) or backward(*x))
    inputs = {name: torch.tensor(x) for name, x in random_call("rfa", length=9).args.items()}
    inputs["mu"].requires_grad_(), inputs["v"].requires_grad_()
    q, k, v, *dynamics = inputs.values()
    attend = torch.compile(aa.rfa_attention, backend="aot_eager") if compiled else aa.rfa_attention
    attend(
        q, k, v, aa.Dynamics(*dynamics), times=torch.tensor(TIMES), impl="portable"
    ).sum().backward()
    assert asked == [{"mu", "v"}]
