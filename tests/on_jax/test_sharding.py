"""JAX arrays on two host devices, against the literal references."""

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import MECHANISMS, random_call
from tests.compare import assert_close, assert_results_close

jax = pytest.importorskip("jax")
AxisType, NamedSharding, P = (
    getattr(jax.sharding, x) for x in ("AxisType", "NamedSharding", "PartitionSpec")
)

PADDING = np.arange(7) >= np.array([[0], [2]])
SPLITS = {"batch": P("x"), "heads": P(None, "x")}
by_batch_and_heads = pytest.mark.parametrize("split", SPLITS)


def some(*sampled):
    """Every mechanism. The portable code takes seconds to compile, so `make test` samples it."""
    return [
        pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in sampled)) for x in MECHANISMS
    ]


@pytest.fixture(autouse=True)
def _in_several_strips(monkeypatch):
    monkeypatch.setattr("arrayattn._engines.strips._STRIP_SCORES", 0)
    monkeypatch.setattr("arrayattn._engines.strips._FEWEST_ROWS", 3)


def mesh_of(kind):
    return jax.make_mesh((2,), ("x",), (getattr(AxisType, kind),), devices=jax.devices("cpu")[:2])


def specs_of(call, split):
    """How each of the call's inputs is split, and its key mask. Devices share the rest."""
    parameters = P("x") if split == "heads" else P()
    specs = {x: SPLITS[split] if x in call.data_names else parameters for x in call.inputs}
    return specs, P("x") if split == "batch" else P()


def attention(call, **more):
    def attend(inputs, key_mask):
        args, _ = call.arrange(inputs, aa.Dynamics)
        return getattr(aa, call.function)(*args, **call.options | {"key_mask": key_mask} | more)

    return attend


def check(call, attend, mesh, split, transform=jax.jit):
    """The output and the gradients are right, and lie where their arrays do."""
    expected, (specs, mask_spec) = call.reference(), specs_of(call, split)

    def placed(x, spec):
        return jax.device_put(x, NamedSharding(mesh, spec))

    def both(inputs, key_mask, cotangent):
        out, pullback = jax.vjp(lambda x: attend(x, key_mask), inputs)
        return {"out": out} | {f"grad_{name}": x for name, x in pullback(cotangent)[0].items()}

    inputs = {name: placed(x, specs[name]) for name, x in call.inputs.items()}
    cotangent = placed(call.cotangent_for(expected["out"].shape), SPLITS[split])
    found = transform(both)(inputs, placed(PADDING, mask_spec), cotangent)
    assert_results_close(found, expected, call.tolerance("float32"))
    for name in ("out", *(f"grad_{x}" for x in call.data_names)):
        assert found[name].sharding.is_equivalent_to(cotangent.sharding, 4), name


def causal_call(name):
    # The released rule's threshold depends on the number of heads that a call is given.
    options = {"rule": "admm", "lam": 0.25} if name == "rpc" else {}
    return random_call(name, causal=True, key_mask=PADDING, **options)


def mapped(call, mesh, split, **more):
    specs = specs_of(call, split)
    return jax.shard_map(
        attention(call, **more), mesh=mesh, in_specs=specs, out_specs=SPLITS[split]
    )


@by_batch_and_heads
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", some("linear"))
def test_sharded_arrays(name, kind, split):
    call = causal_call(name)
    check(call, attention(call), mesh_of(kind), split)


@by_batch_and_heads
@pytest.mark.parametrize("name", some("linear"))
def test_our_own_vjp_with_explicit_axes(name, split):
    call, mesh = causal_call(name), mesh_of("Explicit")

    def ours(inputs, key_mask, cotangent):
        args, options = call.arrange(inputs, aa.Dynamics)[0], call.options | {"key_mask": key_mask}
        out, pullback = aa.vjp(getattr(aa, call.function), *args, **options)
        gradients = zip(call.inputs, jax.tree.leaves(pullback(cotangent)), strict=True)
        return {"out": out} | {f"grad_{name}": x for name, x in gradients}

    check(call, None, mesh, split, lambda _: jax.jit(ours))
    if name == "linear" and split == "batch":
        check(call, None, mesh, split, lambda _: ours)


@by_batch_and_heads
def test_shard_map_runs_the_kernel_on_each_device(mechanism, split):
    call, mesh = causal_call(mechanism), mesh_of("Explicit")
    check(call, mapped(call, mesh, split, impl="fused"), mesh, split)


@pytest.mark.parametrize("impl", ["auto", "portable"])
@pytest.mark.parametrize("name", some("softmax"))
def test_shard_map_on_devices_with_no_kernel(name, impl, monkeypatch):
    monkeypatch.setattr("arrayattn_backends.jax.JaxBackend.kernels", lambda *_: "none")
    call, mesh = causal_call(name), mesh_of("Auto")
    check(call, mapped(call, mesh, "batch", impl=impl), mesh, "batch")


@pytest.mark.parametrize(("kind", "split"), [("Auto", "batch"), ("Explicit", "heads")])
def test_without_jit(kind, split):
    call, mesh = causal_call("softmax"), mesh_of(kind)
    x = jax.device_put(call.args["q"], NamedSharding(mesh, SPLITS[split]))
    expected = aa.softmax_attention(*[call.args["q"]] * 3, causal=True)
    whole = aa.softmax_attention(x, x, x, causal=True)
    for found in (whole, aa.decode(aa.softmax_attention, aa.DecodeState(), x, x, x)):
        assert_close(found, expected, 2e-5)
        assert found.sharding.is_equivalent_to(x.sharding, 4)


def test_a_mesh_that_is_set_and_outputs_of_other_shapes():
    mesh, x = mesh_of("Explicit"), random_call("softmax").args["q"]

    def results(x):
        options = {
            "dropout": 0.5,
            "seed": 3,
            "segments": x[:, 0, :, 0].astype(int),
            "return_lse": True,
        }
        return *aa.softmax_attention(aa.rope(x), x, x, **options), aa.agf_orthogonality(x, x)

    expected = results(x)
    with jax.set_mesh(mesh):
        found = jax.jit(results)(jax.device_put(x, P("x")))
    for part, right in zip(found, expected, strict=True):
        assert_close(part, right, 2e-5)
        assert part.sharding.spec[0] == "x"


def test_a_split_that_only_the_compiler_sees():
    sharding, x = NamedSharding(mesh_of("Auto"), P("x")), random_call("softmax").args["q"]

    def attend(x):
        return aa.softmax_attention(*[jax.lax.with_sharding_constraint(x, sharding)] * 3)

    assert_close(jax.jit(attend)(x), aa.softmax_attention(x, x, x), 2e-5)


def test_the_kernel_leaves_split_arrays_to_the_portable_path_and_says_why():
    x = jax.device_put(np.ones((2, 1, 3, 4)), NamedSharding(mesh_of("Auto"), P("x")))
    with pytest.raises(aa.NoKernelError, match=r"several devices.*shard_map"):
        aa.softmax_attention(x, x, x, impl="fused")


def test_results_stay_on_the_second_device(mechanism):
    call, second = random_call(mechanism), jax.devices("cpu")[1]
    args, _ = call.arrange(jax.device_put(call.inputs, second), aa.Dynamics)
    function = getattr(aa, call.function)
    out, pullback = aa.vjp(function, *args, **call.options)
    decoded = aa.decode(function, aa.DecodeState(), *args, **call.options)
    for x in jax.tree.leaves([out, pullback(out), decoded]):
        assert x.devices() == {second}
