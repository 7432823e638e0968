"""MLX layers inside mx.compile, against the same layers run plainly."""

import sys

import numpy as np
import pytest

from tests.compare import assert_close

mx = pytest.importorskip("mlx.core")
utils = pytest.importorskip("mlx.utils")
LAYERS = pytest.importorskip("arrayattn.layers.mlx").LAYERS

# Without a GPU, mx.compile spends about ten seconds a layer in a C++ compiler. There one layer of
# each engine stands for the rest, and an example compiles SC-RFA.
NAMES = list(LAYERS) if sys.platform == "darwin" else ["scaled", "linear"]


@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_step_follows_its_inputs_and_parameters(name):
    mx.random.seed(0)
    layer = LAYERS[name](8, 2, causal=True)

    def loss(parameters, x, options):
        layer.update(parameters)
        out, penalty = layer(x, **options, return_penalty=True)
        return mx.sin(out).sum() + penalty.sum()

    def flat(value, gradients):
        return np.concatenate([np.ravel(x) for _, x in utils.tree_flatten([value, gradients])])

    step = mx.value_and_grad(loss, argnums=(0, 1))
    compiled = mx.compile(step)
    parameters = layer.trainable_parameters()
    # The second round reuses the graph, so it fails if any value was frozen into it.
    for padding in (1, 2):
        parameters = utils.tree_map(lambda x: x + 0.1 * mx.random.normal(x.shape), parameters)
        options = {"key_mask": mx.arange(6)[None] >= padding}
        if layer.takes_times:
            options["times"] = mx.random.uniform(shape=(1, 6)).cumsum(-1)
        inputs = (parameters, mx.random.normal((1, 6, 8)), options)
        assert_close(flat(*compiled(*inputs)), flat(*step(*inputs)), 1e-4)
