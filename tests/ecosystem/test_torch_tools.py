"""Every torch layer under torch's own tools, against the same layer run plainly."""

import copy
import io

import pytest
import torch
import torch._inductor.config
from torch.utils.checkpoint import checkpoint

import arrayattn as aa
from arrayattn.layers.torch import LAYERS
from tests.compare import assert_close

every_layer = pytest.mark.parametrize("name", LAYERS)
every_impl = pytest.mark.parametrize("impl", ["portable", "fused"])
# Tracing the backward doubles the time, and every mechanism's is the same opaque operator.
AHEAD_OF_TIME = ("sc-rfa", "gla")
TWINS = ("rfa", "gated-delta")  # sc-rfa and kda trace the same code


def build(name, impl="auto", seed=0, causal=True):
    """A layer moved off its starting values, some of which are zeros that would hide errors."""
    torch.manual_seed(seed)
    layer = LAYERS[name](16, 2, causal=causal, impl=impl)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer


def inputs_for(layer, length=7):
    generator = torch.Generator().manual_seed(length)
    x = torch.randn(3, length, 16, generator=generator, requires_grad=True)
    options = {"key_mask": torch.arange(length) >= torch.tensor([[0], [2], [1]])}
    if layer.takes_times:
        options["times"] = torch.rand(3, length, generator=generator).cumsum(-1)
    return x, options | {"return_penalty": True}


def loss_of(out, penalty):
    return out.float().sin().sum() + penalty.sum()


def results(layer, call=None, length=7):
    """The output, and the gradients of the input and all parameters as one vector."""
    x, options = inputs_for(layer, length)
    out, penalty = (layer if call is None else call)(x, **options)
    gradients = torch.autograd.grad(loss_of(out, penalty), [x, *layer.parameters()])
    return out.detach().float(), torch.cat([g.ravel() for g in gradients])


def assert_same(found, expected, tolerance=2e-5):
    for name, a, b in zip(("output", "gradients"), found, expected, strict=True):
        assert_close(a, b, tolerance, name=name)


def check_compiled(layer, backend):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    assert_same(results(layer, compiled), results(layer), 1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (11, 300):
            assert_same(results(layer, compiled, length), results(layer, length=length), 1e-4)


@pytest.mark.parametrize("name", [x for x in LAYERS if x not in (*AHEAD_OF_TIME, *TWINS)])
def test_one_graph_serves_every_length(name):
    check_compiled(build(name), "eager")


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in AHEAD_OF_TIME)) for x in LAYERS],
)
def test_the_backward_is_traced_once_for_every_length_too(name):
    check_compiled(build(name), "aot_eager")


@pytest.mark.parametrize(
    "compiler", ["eager", pytest.param("aot_eager", marks=pytest.mark.exhaustive)]
)
def test_the_portable_path_compiles_too(compiler):
    check_compiled(build("scaled", "portable", causal=False), compiler)


@pytest.mark.exhaustive  # from an empty cache it runs the C++ compiler for a minute
def test_inductor_compiles_a_layer():
    check_compiled(build("softmax"), "inductor")


def test_inductor_compiles_a_call_on_views():
    def attend(*data):
        out = aa.softmax_attention(*(x.transpose(1, 2) for x in data), causal=True)
        return out.transpose(1, 2) + 1

    def run(function, length):
        torch.manual_seed(0)
        data = [torch.randn(2, length, 3, 4, requires_grad=True) for _ in "qkv"]
        out = function(*data)
        return out.detach(), torch.stack(torch.autograd.grad(out.square().sum(), data))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    # Its probes for vector instructions and its pool of compilers would take most of the time.
    lean = {"cpp.vec_isa_ok": False, "compile_threads": 1, "cpp_cache_precompile_headers": False}
    with torch._inductor.config.patch(lean):
        assert_same(run(compiled, 7), run(attend, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run(compiled, 300), run(attend, 300))


@every_layer
@every_impl
def test_autocast_narrows_the_output_and_keeps_the_answer(name, impl):
    layer = build(name, impl)

    def narrow(x, **options):
        with torch.autocast("cpu", torch.bfloat16):
            out, penalty = layer(x, **options)
        assert out.dtype == torch.bfloat16
        return out, penalty

    assert_same(results(layer, narrow), results(layer), 3e-2)


@every_layer
@every_impl
def test_func_grad_matches_autograd(name, impl):
    layer = build(name, impl)
    x, options = inputs_for(layer)

    def loss(x, parameters):
        return loss_of(*torch.func.functional_call(layer, parameters, (x,), options))

    d_x, d_parameters = torch.func.grad(loss, argnums=(0, 1))(x, dict(layer.named_parameters()))
    found = torch.cat([g.detach().ravel() for g in (d_x, *d_parameters.values())])
    assert_close(found, results(layer)[1], 2e-5)


@every_layer
@every_impl
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(name, impl, reentrant):
    layer = build(name, impl)
    x, options = inputs_for(layer)
    loss_of(*checkpoint(lambda x: layer(x, **options), x, use_reentrant=reentrant)).backward()
    found = torch.cat([leaf.grad.ravel() for leaf in (x, *layer.parameters())])
    assert_close(found, results(layer)[1], 1e-6)


@every_layer
def test_a_deep_copy_is_equal_and_independent(name):
    layer = build(name)
    expected = results(layer)
    twin = copy.deepcopy(layer)
    for tensor in layer.state_dict().values():
        tensor.zero_()
    assert_same(results(twin), expected, 0)


@every_layer
def test_the_state_dict_holds_the_whole_layer(name):
    layer, other, file = build(name), build(name, seed=1), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    assert_same(results(other), results(layer), 0)
