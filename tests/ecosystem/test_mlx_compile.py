"""MLX layers inside mx.compile."""

import io
import re
import sys

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_close

mx = pytest.importorskip("mlx.core")
utils = pytest.importorskip("mlx.utils")
LAYERS = pytest.importorskip("arrayattn.layers.mlx").LAYERS

METAL_ARRAYS = 27  # a kernel has 31 buffers, and MLX may use four for shapes and strides


def training_step(name):
    """The step, and what makes fresh inputs for it."""
    mx.random.seed(0)
    layer = LAYERS[name](8, 2, causal=True)
    start = layer.trainable_parameters()

    def loss(parameters, x, options):
        layer.update(parameters)
        out, penalty = layer(x, **options, return_penalty=True)
        return mx.sin(out).sum() + penalty.sum()

    def inputs(padding):
        parameters = utils.tree_map(lambda x: x + 0.1 * mx.random.normal(x.shape), start)
        options = {"key_mask": mx.arange(6)[None] >= padding}
        if layer.takes_times:
            options["times"] = mx.random.uniform(shape=(1, 6)).cumsum(-1)
        return parameters, mx.random.normal((1, 6, 8)), options

    return mx.value_and_grad(loss, argnums=(0, 1)), inputs


def leaves(tree):
    return [x for _, x in utils.tree_flatten(tree)]


@pytest.mark.parametrize("name", LAYERS)
def test_a_step_traces_into_kernels_that_metal_can_take(name):
    """MLX fuses alike on every device, and builds nothing until a value is needed."""
    step, inputs = training_step(name)
    mx.export_to_dot(text := io.StringIO(), *leaves(mx.compile(step)(*inputs(1))))
    graph = text.getvalue()
    fused = re.findall(r'(\d+) \[label ?="Compiled', graph)
    assert fused
    assert max(graph.count(f"-> {x}") + graph.count(f"{x} ->") for x in fused) <= METAL_ARRAYS


# On a CPU, running a compiled step costs ten seconds or more a layer in a C++ compiler.
@pytest.mark.parametrize("name", LAYERS if sys.platform == "darwin" else ["scaled"])
def test_a_compiled_step_follows_its_inputs_and_parameters(name):
    step, inputs = training_step(name)
    compiled = mx.compile(step)
    # The second round reuses the graph, so it fails if any value was frozen into it.
    for given in map(inputs, (1, 2)):
        found, expected = (list(map(np.ravel, leaves(f(*given)))) for f in (compiled, step))
        assert_close(np.concatenate(found), np.concatenate(expected), 1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_a_compiled_decoding_step_is_refused(name):
    """It would run once, and then replay that step on every token."""
    layer, state, x = LAYERS[name](8, 2, causal=True), aa.DecodeState(), mx.ones((1, 1, 8))
    layer(x, state=state)
    with pytest.raises(RuntimeError, match=r"mx\.compile"):
        mx.compile(lambda x: layer(x, state=state))(x)
    assert state.length == 1
