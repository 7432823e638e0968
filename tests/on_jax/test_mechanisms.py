"""JAX arrays under jax.jit and jax.grad, against the literal references."""

import numpy as np
import pytest

import arrayattn as aa
from arrayattn import analysis
from tests.calls import Call, random_call
from tests.compare import assert_close, assert_results_close
from tests.libraries import LIBRARIES
from tests.rules import random_rules

jax = pytest.importorskip("jax")
jnp = jax.numpy

PADDING = np.arange(7) >= np.array([[0], [2]])


def check(call, transform=jax.jit, **more):
    """Masks and times are arguments of the transformed function too, so they are traced."""
    arrays = {name: x for name, x in call.options.items() if isinstance(x, np.ndarray)}
    settings = {name: x for name, x in call.options.items() if name not in arrays}
    expected = call.reference()
    cotangent = jnp.asarray(call.cotangent_for(expected["out"].shape))

    def loss(inputs, arrays):
        args, differentiable = call.arrange(inputs, aa.Dynamics)
        out = getattr(aa, call.function)(*args, **settings, **more, **arrays | differentiable)
        return (out * cotangent).sum(), out

    inputs, arrays = jax.tree.map(jnp.asarray, (call.inputs, arrays))
    gradients, out = transform(jax.grad(loss, has_aux=True))(inputs, arrays)
    assert isinstance(out, jax.Array)
    assert out.dtype == cotangent.dtype
    found = {"out": out} | {f"grad_{name}": x for name, x in gradients.items()}
    assert_results_close(found, expected, call.tolerance(out.dtype.name))


@pytest.fixture(params=["cpu", "elsewhere"])
def device(request, monkeypatch):
    """Other devices have no kernel, and take the portable path in strips."""
    if request.param == "elsewhere":
        monkeypatch.setattr("arrayattn_backends.jax.JaxBackend.kernels", lambda *_: "none")
        monkeypatch.setattr("arrayattn._engines.strips._STRIP_SCORES", 0)
        monkeypatch.setattr("arrayattn._engines.strips._FEWEST_ROWS", 3)


def test_every_mechanism_under_jit_and_grad(mechanism, device):
    check(random_call(mechanism, causal=True, key_mask=PADDING))


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x > 601)) for x in range(600, 605)]
)
def test_random_rules_with_every_array_traced(seed, device):
    call = random_rules.random_call(seed, keys=11)
    given = call.on(LIBRARIES["jax"])
    arrays = {name: x for name, x in given.items() if isinstance(x, jax.Array)}

    def loss(inputs, arrays):
        found = call.function(**given | arrays | inputs)
        pairs = zip(found if given.get("return_lse") else [found], call.cotangents(), strict=False)
        return sum((jnp.where(x == -np.inf, 0, x) * d).sum() for x, d in pairs)

    gradients = jax.jit(jax.grad(loss))({name: arrays[name] for name in call.inputs}, arrays)
    expected = call.reference()
    expected.pop("lse", None)
    found = {"out": expected["out"]} | {f"grad_{name}": x for name, x in gradients.items()}
    assert_results_close(found, expected, 2e-5)


def test_jax_differentiates_the_portable_forward_itself(device):
    check(random_call("rfa", causal=True, key_mask=PADDING), impl="portable")


@pytest.mark.parametrize("kind", ["agf", "rpc"])
def test_those_with_other_code_when_not_causal(kind):
    check(random_call(kind, key_mask=PADDING))


def test_grad_without_jit():
    check(random_call("softmax", causal=True), transform=lambda function: function)


def test_bias_alibi_window_and_shared_heads():
    bias = np.random.default_rng(0).standard_normal((4, 7, 7)).astype(np.float32)
    options = {"bias": bias, "alibi": np.array([0.5, 0.25, 0.125, 1.0]), "window": (2, 1)}
    check(random_call("softmax", heads=4, kv_heads=2, **options))


def test_irregular_times():
    times = np.random.default_rng(0).integers(1, 9, (2, 7)).cumsum(-1) / 4
    check(random_call("rfa", causal=True, times=times, key_mask=PADDING))


def test_float64_when_jax_allows_it():
    jax.config.update("jax_enable_x64", True)
    try:
        check(random_call("rfa", causal=True))
    finally:
        jax.config.update("jax_enable_x64", False)


def test_rope_and_the_orthogonality_penalty():
    u, k = (random_call("agf").args[name] for name in ("u", "k"))
    check(Call("rope", {"x": u}))
    check(Call("agf_orthogonality", {"u": u, "k": k}, {"key_mask": PADDING}))


def test_other_devices_have_no_kernel_and_say_so(monkeypatch):
    x = jnp.ones((2, 3, 4))
    assert aa.explain(aa.softmax_attention, x, x, x).path == "cpu"
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(aa.NoKernelError, match="tpu"):
        aa.softmax_attention(x, x, x, impl="fused")


def test_the_analysis_tools_take_jax_arrays():
    def measure(q, k, v):
        weights = analysis.attention_weights(aa.softmax_attention, q, k, v, rows=[1, -1])
        return analysis.frequency_response(weights).y, analysis.linear_cka(k, v)

    arrays = np.random.default_rng(0).standard_normal((3, 2, 7, 4))
    for found, expected in zip(jax.jit(measure)(*arrays), measure(*arrays), strict=True):
        assert isinstance(found, jax.Array)
        assert_close(found, expected, 1e-4)
