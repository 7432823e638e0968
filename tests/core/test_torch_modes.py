"""Torch's modes and tracers, which cannot see a kernel's work and must not take it for constant."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import arrayattn as aa
from arrayattn.layers.torch import LAYERS
from tests.backends import Backend
from tests.calls import random_call
from tests.compare import assert_close
from tests.libraries import LIBRARIES

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def of_first_argument(mechanism):
    """The public function, its first argument, and the others."""
    function, args, options = Backend(LIBRARIES["torch"], "auto").bind(
        random_call(mechanism, causal=True), "float64"
    )
    return function, args[0], args[1:], options


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_graph_from_make_fx_follows_new_inputs(mode):
    x = torch.randn(2, 5, 4, dtype=torch.float64)
    graph = make_fx(lambda x: aa.softmax_attention(x, x, x), tracing_mode=mode)(x)
    assert_close(graph(x + 1), aa.softmax_attention(x + 1, x + 1, x + 1), 1e-9)


def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.compile"):
        torch.jit.trace(lambda x: aa.softmax_attention(x, x, x), torch.ones(2, 5, 4))


def test_vmap_over_no_items():
    gradient = torch.func.grad(lambda x: aa.softmax_attention(x, x, x).sum())
    assert torch.func.vmap(gradient)(torch.ones(0, 2, 5, 4)).shape == (0, 2, 5, 4)


def test_a_default_device_and_a_parameter_keep_the_kernel():
    x = torch.nn.Parameter(torch.ones(2, 5, 4))
    with torch.device("cpu"):
        assert aa.explain(aa.softmax_attention, x, x, x).path == "cpu"


def test_forward_mode_passes_through_vjp_and_is_refused_by_decode(mechanism):
    function, x, rest, options = of_first_argument(mechanism)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        expected = forward_ad.unpack_dual(function(dual, *rest, **options)).tangent
        found = forward_ad.unpack_dual(aa.vjp(function, dual, *rest, **options)[0]).tangent
        with pytest.raises(RuntimeError, match="no gradients"):
            aa.decode(function, aa.DecodeState(), dual, *rest, **options)
    assert_close(found, expected, 1e-9)


def test_autograd_follows_a_pullbacks_cotangent(mechanism):
    function, x, rest, options = of_first_argument(mechanism)
    out, pullback = aa.vjp(function, x, *rest, **options)
    cotangent = out.sin().requires_grad_()
    # The transpose of a pullback is the forward derivative.
    (found,) = torch.autograd.grad(pullback(cotangent)[0], cotangent, x.cos())
    expected = torch.func.jvp(lambda x: function(x, *rest, **options), (x,), (x.cos(),))[1]
    assert_close(found, expected, 1e-9)


def test_a_state_from_inference_mode_goes_on_outside_it():
    layer, state, x = LAYERS["rfa"](8, 2, causal=True), aa.DecodeState(), torch.randn(1, 5, 8)
    with torch.inference_mode():
        layer(x[:, :4], state=state)
    with torch.no_grad():
        assert_close(layer(x[:, 4:], state=state), layer(x)[:, 4:], 2e-5)


def test_a_compiler_does_not_trace_the_state():
    state, x = aa.DecodeState(), torch.randn(3, 4)
    operations = []

    def record(graph, _):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    @torch.compile(backend=record)
    def step(x):
        return 2 * aa.decode(aa.softmax_attention, state, x, x, x)

    steps = torch.cat([step(x[i : i + 1]) for i in range(3)])
    assert_close(steps, 2 * aa.softmax_attention(x, x, x, causal=True), 2e-5)
    assert operations
    assert not any("setitem" in name for name in operations)


def test_a_sixteen_bit_default_dtype_spares_the_frequencies():
    expected = LAYERS["rfa"](16, 2).raw_omega
    torch.set_default_dtype(torch.bfloat16)
    try:
        layer = LAYERS["rfa"](16, 2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert layer.q_proj.weight.dtype == torch.bfloat16
    assert torch.equal(layer.raw_omega, expected)
