"""MLX's arrays on its CPU device, against the same call on NumPy's."""

import statistics
from functools import partial
from typing import Any

import numpy as np

import arrayattn as aa

from ._libraries import MLX, Array, Function, Library
from ._measure import QUICK, Comparison, Work, interleave
from ._ratio import Ratio
from ._workloads import MECHANISMS, PASSES, Workload, assert_close, random_arrays
from .decoding import Decoder

SHAPES = {"short": (1, 4, 256, 32), "long": (1, 8, 2048, 64)}


def _on_the_cpu() -> MLX:
    library = MLX()
    library.mx.set_default_device(library.mx.cpu)
    if aa.explain(aa.rope, library.array(np.zeros((1, 2), np.float32))).path != "cpu":
        raise NotImplementedError("this commit has no CPU kernels for MLX")
    return library


def _soft_capped(xp: Any, pair: Any) -> Any:
    return 30 * xp.tanh(pair.score / 30)


def _delta(xp: Any, state: Any, q: Any, k: Any, v: Any) -> Any:
    state = 0.9 * state + xp.outer(k, (v - k @ state) / k.shape[0])
    return state, q @ state


def _work(library: Library, function: Function, data: list[Array], passes: str) -> Work:
    *args, cotangent = map(library.array, data)
    fused = partial(function, impl="fused")
    if passes == "forward":
        return lambda: library.finish([fused(*args)])
    if library.has_autodiff:
        return lambda: library.finish(library.differentiate(fused, args, cotangent))

    def with_backward() -> list[Array]:
        out, pullback = aa.vjp(function, *args, impl="fused")
        return [out, *pullback(cotangent)]

    return with_backward


class AgainstNumPy(Ratio):
    """The mechanisms are causal. The backward is `mx.vjp`'s, against `aa.vjp`."""

    params = ([*MECHANISMS, "score rule", "state rule", "rope"], [*SHAPES][: 2 - QUICK], PASSES)
    param_names = ("work", "shape", "passes")
    limit, budget = 1.3, 1.0

    def setup(self, work: str, size: str, passes: str) -> None:
        mlx, shape = _on_the_cpu(), SHAPES[size]
        if work in MECHANISMS:
            self.work = Workload(work, "mlx", shape, passes).checked()
            self.baseline = Workload(work, "numpy", shape, passes)
            return
        rules = {"score rule": aa.score_rule(_soft_capped), "state rule": aa.state_rule(_delta)}
        function, data = rules.get(work, aa.rope), random_arrays(4 if work in rules else 2, shape)
        self.work, self.baseline = (_work(x, function, data, passes) for x in (mlx, Library()))
        for found, expected in zip(self.work(), self.baseline(), strict=True):
            assert_close(np.asarray(found), expected, 1e-5)


class TokenAgainstNumPy(Ratio):
    """A decoding step after 4,096 tokens, with 4 heads of 64."""

    params = (["softmax", "rfa", "agf"],)
    param_names = ("mechanism",)
    limit, calls = 1.3, 8

    def setup(self, mechanism: str) -> None:
        _on_the_cpu()
        self.decoders = [Decoder(mechanism, x, 256 if QUICK else 4096) for x in ("mlx", "numpy")]
        self.work, self.baseline = (partial(x.step, x.state) for x in self.decoders)

    def compare(self) -> Comparison:
        """Each step lengthens the state, so short rounds start again from the prompt."""
        rounds = []
        for _ in range(1 if QUICK else 51):
            sides = [partial(x.step, x.state.copy()) for x in self.decoders]
            for side in sides:
                side()  # a copy may put off its allocation until now
            rounds.append(interleave(*sides, budget=0, calls=self.calls))
        return Comparison(*map(statistics.median, zip(*rounds, strict=True)))
