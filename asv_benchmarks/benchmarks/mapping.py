"""`vmap` over many small calls, against one call with a batch axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

import arrayattn as aa

from ._libraries import Array, require
from ._measure import QUICK
from ._ratio import Ratio
from ._workloads import assert_close, random_arrays

SHAPE = (4 if QUICK else 256, 2, 32, 16)  # items, heads, length, width


class Vmap(Ratio):
    """Causal calls. "gradients" are each item's own, which for RFA includes those of its decay.

    The baseline's are the batch's. JAX runs under `jit`.
    """

    params = (["torch", "jax", "mlx"], ["softmax", "rfa"], ["forward", "gradients"])
    param_names = ("library", "mechanism", "pass")
    budget = 1.0

    def setup(self, library: str, mechanism: str, direction: str) -> None:
        module = require({"mlx": "mlx.core"}.get(library, library))
        transforms = module.func if library == "torch" else module
        to_array = module.numpy.asarray if library == "jax" else module.asarray
        x = to_array(random_arrays(1, SHAPE)[0])
        dynamics = aa.rfa_dynamics(SHAPE[1], SHAPE[3], like=x)

        def attend(x: Array, mu: Array) -> tuple[Array]:
            if mechanism == "rfa":
                return (aa.rfa_attention(x, x, x, dynamics._replace(mu=mu), causal=True),)
            return (aa.softmax_attention(x, x, x, causal=True),)

        def gradients(x: Array, mu: Array) -> tuple[Array, ...]:
            return tuple(transforms.grad(lambda *x: attend(*x)[0].sum(), (0, 1))(x, mu))

        def finished(function: Callable[..., Any]) -> Callable[[], Any]:
            function = module.jit(function) if library == "jax" else function
            return lambda: [np.asarray(found) for found in function(x, dynamics.mu)]

        function = attend if direction == "forward" else gradients
        self.work = finished(transforms.vmap(function, (0, None)))
        self.baseline = finished(function)
        assert_close(self.work()[0], self.baseline()[0], 1e-4)
