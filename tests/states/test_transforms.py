"""State rules under each library's compiler and higher derivatives."""

import io
from functools import partial

import numpy as np
import pytest
import torch

import arrayattn as aa
from examples.state_gallery import gated_deltanet, kda, rwkv7
from tests.backends import Backend
from tests.compare import assert_close
from tests.libraries import LIBRARIES
from tests.states.cases import busy_case, case


def tensors(call):
    args, options = call.arrays(LIBRARIES["torch"], "float32")
    return [x.requires_grad_() for x in args.values()], options


def check_torch(call, function):
    args, options = tensors(call)
    initial = options["initial_state"].requires_grad_()
    results = function(*args, **options, return_state=True)
    pairs = zip(["out", "state"], results, strict=True)
    cotangents = [torch.tensor(call.cotangent(n, x.shape), dtype=x.dtype) for n, x in pairs]
    found = [*results, *torch.autograd.grad(results, [*args, initial], cotangents)]
    for x, (name, expected) in zip(found, call.expected.items(), strict=True):
        assert_close(x.detach(), expected, 2e-5, name=name)


@pytest.mark.parametrize("name", ["mamba2", pytest.param("kda", marks=pytest.mark.exhaustive)])
def test_torch_compiles_one_graph_for_any_length(name):
    torch.compiler.reset()
    compiled = torch.compile(case(name).rule, backend="aot_eager", fullgraph=True, dynamic=True)
    check_torch(case(name).with_initial_state(), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_torch(case(name, 49).with_initial_state(), compiled)
    check_torch(busy_case(name), compiled)


class Mixer(torch.nn.Module):
    def forward(self, q, k, v, g, beta):
        ours = aa.recurrent_attention(q, k, v, log_decay=g, beta=beta, scale=1.0)
        return ours, *kda(q, k, v, g, beta, return_state=True)


def test_an_exported_program_is_saved_and_loaded():
    call, file = case("kda"), io.BytesIO()
    args = tuple(x.detach() for x in tensors(call)[0])
    torch.export.save(torch.export.export(Mixer(), args), file)
    found = torch.export.load(file).module()(*args)
    for x, name in zip(found, ["out", "out", "state"], strict=True):
        assert_close(x, call.expected[name], 2e-5)


@pytest.mark.parametrize("impl", ["portable", "fused"])
def test_higher_derivatives_on_torch(impl):
    call = case("rwkv7", 5, 2, 2, 1, 1)
    args = [torch.tensor(x, requires_grad=True) for x in call.args.values()]
    options = {"key_mask": torch.tensor([1, 1, 0, 1, 1]).bool(), "return_state": True, "impl": impl}
    function = partial(rwkv7, **options, segments=torch.tensor([0, 0, 1, 1, 1]))
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, args, fast_mode=True)


def test_vmap_on_torch():
    call = case("kda")
    found = torch.vmap(kda)(*(x.detach() for x in tensors(call)[0]))
    assert_close(found, call.expected["out"], 2e-5)


@pytest.mark.exhaustive  # on a CPU it calls a C++ compiler for each fused group
def test_mlx_compiles_it():
    mx = pytest.importorskip("mlx.core")
    call = case("gated_deltanet", 1)
    args, _ = call.arrays(LIBRARIES["mlx"], "float32")
    assert_close(np.array(mx.compile(gated_deltanet)(*args.values())), call.expected["out"], 2e-5)


@pytest.mark.parametrize("impl", [pytest.param("portable", marks=pytest.mark.exhaustive), "fused"])
def test_jit_and_grad(impl):
    jax = pytest.importorskip("jax")
    call = busy_case("kda")
    args, options = call.arrays(LIBRARIES["jax"], "float32")

    def loss(variables):
        *arrays, initial = variables
        results = kda(*arrays, **options | {"initial_state": initial}, return_state=True, impl=impl)
        pairs = zip(["out", "state"], results, strict=True)
        return sum((x * call.cotangent(n, x.shape)).sum() for n, x in pairs), results

    variables = [*args.values(), options["initial_state"]]
    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(variables)
    for x, (name, expected) in zip([*results, *gradients], call.expected.items(), strict=True):
        assert_close(x, expected, 2e-5, name=name)


@pytest.mark.parametrize("impl", ["portable", "fused"])
def test_decoding_steps_in_a_jax_scan(impl):
    jax = pytest.importorskip("jax")
    call = case("gated_deltanet").with_initial_state()
    args, options = call.arrays(LIBRARIES["jax"], "float32")

    def step(state, token):
        out, state = gated_deltanet(*token, initial_state=state, return_state=True, impl=impl)
        return state, out

    tokens = [jax.numpy.moveaxis(x, 2, 0)[:, :, :, None] for x in args.values()]
    state, outs = jax.jit(partial(jax.lax.scan, step))(options["initial_state"], tokens)
    assert_close(np.moveaxis(outs[:, :, :, 0], 0, 2), call.expected["out"], 2e-5)
    assert_close(state, call.expected["state"], 2e-5)


def test_nothing_is_made_on_another_device():
    call = busy_case("rwkv7").tokens(slice(20))  # three blocks, and the meta device is slow
    call = call.but(**{name: call.options[name][:, :20] for name in ("key_mask", "segments")})
    args, options = call.arrays(LIBRARIES["torch"], "float32")
    args, options = ({n: x.to("meta") for n, x in own.items()} for own in (args, options))
    out, pullback = aa.vjp(rwkv7, *args.values(), **options)
    assert {x.device.type for x in (out, *pullback(out))} == {"meta"}


@pytest.mark.parametrize("impl", ["portable", "fused"])
def test_the_same_call_gives_the_same_bits(impl):
    first, second = (busy_case("kda").run(Backend(LIBRARIES["numpy"], impl)) for _ in range(2))
    np.testing.assert_equal(first, second)
