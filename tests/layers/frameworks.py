"""torch's and MLX's layers behind one small interface, with NumPy going in and out."""

import importlib

import numpy as np
import pytest
import torch

from tests.calls import rounded
from tests.libraries import LIBRARIES

NAMES = ("softmax", "rope", "alibi", "linear", "rpc", "scaled", "agf", "rfa", "sc-rfa")
RECURRENT = ("gated-delta", "kda", "gla", "mamba2")
X = rounded(np.random.default_rng(0).standard_normal((2, 6, 10)), "float32")
TIMES = np.array([[0, 1, 3, 3, 4, 9], [2, 3, 5, 8, 13, 21]], float)

every_layer = pytest.mark.parametrize("name", NAMES)


class Framework:
    def __init__(self, name):
        self.library = LIBRARIES[name]
        if self.library.absence:
            pytest.skip(self.library.absence)
        self.seed = torch.manual_seed if name == "torch" else self.library.xp.random.seed
        self.seed(0)
        self.module = importlib.import_module(f"arrayattn.layers.{name}")
        self.layers = dict(self.module.LAYERS)

    def build(self, name, **options):
        """A layer whose weights have left their starting values, which switch some parts off."""
        layer = self.layers[name](10, 2, **{"head_width": 4} | options)
        rng = np.random.default_rng(1)
        weights = sorted(self.trainable(layer).items())
        moved = {key: rng.uniform(-0.5, 0.5, tuple(x.shape)) for key, x in weights}
        self.assign(layer, {key: self.library.array(x, "float32") for key, x in moved.items()})
        return layer

    def arrays(self, x, **options):
        """On the framework, but for times, which may stay in NumPy."""
        dtypes = {"key_mask": None, "mask": None, "segments": None, "context": "float32"}
        for name, dtype in dtypes.items():
            if options.get(name) is not None:
                options[name] = self.library.array(options[name], dtype)
        return self.library.array(x, "float32"), options

    def apply(self, layer, x=X, **options):
        x, options = self.arrays(x, **options)
        with torch.no_grad():
            result = layer(x, **options)
        if isinstance(result, tuple):
            return tuple(map(self.library.numpy, result))
        return self.library.numpy(result)

    def gradients(self, layer, x=X, **options):
        x, options = self.arrays(x, **options)

        def loss():
            out, penalty = layer(x, return_penalty=True, **options)
            return (out**2).sum() + penalty.sum()

        return {key: self.library.numpy(g) for key, g in self.differentiate(layer, loss).items()}


class TorchFramework(Framework):
    def trainable(self, layer):
        return {key: x for key, x in layer.named_parameters() if x.requires_grad}

    def assign(self, layer, weights):
        layer.load_state_dict(weights, strict=False)

    def differentiate(self, layer, loss):
        weights = self.trainable(layer)
        return dict(zip(weights, torch.autograd.grad(loss(), [*weights.values()]), strict=True))

    def save(self, layer, path):
        pytest.importorskip("safetensors.torch").save_file(layer.state_dict(), path)

    def load(self, layer, path):
        layer.load_state_dict(pytest.importorskip("safetensors.torch").load_file(path))


class MLXFramework(Framework):
    def trainable(self, layer):
        from mlx.utils import tree_flatten

        return dict(tree_flatten(layer.trainable_parameters()))

    def assign(self, layer, weights):
        layer.load_weights(list(weights.items()), strict=False)

    def differentiate(self, layer, loss):
        from mlx import nn
        from mlx.utils import tree_flatten

        return dict(tree_flatten(nn.value_and_grad(layer, loss)()[1]))

    def save(self, layer, path):
        layer.save_weights(str(path))

    def load(self, layer, path):
        layer.load_weights(str(path))
