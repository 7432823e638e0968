"""The work around a long float32 attention: rotation, AGF's penalty, bfloat16 and single tokens."""

import inspect
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import arrayattn as aa

from ._libraries import LIBRARIES, Array, Function, Library, Torch, use_one_thread
from ._measure import QUICK, Comparison, Work, interleave
from ._ratio import Ratio
from ._workloads import PASSES, Workload, assert_close, parameters, random_arrays
from .targets import CPU_LIBRARIES


def _work(library: Library, function: Any, arrays: list[Array], cotangent: Array) -> Work:
    args = [library.array(x) for x in arrays]
    if cotangent is None:
        return lambda: [function(*args)]
    if library.has_autodiff:
        return partial(library.differentiate, function, args, library.array(cotangent))

    def with_backward() -> list[Array]:
        out, pullback = aa.vjp(function.func, *args, **function.keywords)
        return [out, *pullback(cotangent)]

    return with_backward


def _checked(library: Library, function: Function, arrays: list[Array], cotangent: Array) -> Work:
    """The fused call, once its last batch item matches the portable path's in NumPy float64."""
    if "impl" not in inspect.signature(aa.rope).parameters:
        raise NotImplementedError("this commit has no kernel for rope or for AGF's penalty")
    work = _work(library, partial(function, impl="fused"), arrays, cotangent)
    *last, weights = (x if x is None else x[-1:].astype(np.float64) for x in [*arrays, cotangent])
    expected = _work(Library(), partial(function, impl="portable"), last, weights)()
    floor = np.abs(expected[-1]).max()  # u's gradient can be truly zero
    for found, exact in zip(work(), expected, strict=True):
        assert_close(library.numpy(found)[-1:], exact, 1e-4, floor)
    return work


class Rope(Ratio):
    """Against multiplying by one, which reads and writes as much."""

    params = (["halves", "adjacent"], CPU_LIBRARIES, PASSES)
    param_names = ("pairing", "library", "passes")
    shape, limit = (8, 8, 1024, 64), 1.5

    def setup(self, pairing: str, name: str, passes: str) -> None:
        library, (x, cotangent) = LIBRARIES[name](), random_arrays(2, self.shape)
        cotangent = None if passes == "forward" else cotangent
        self.work = _checked(library, partial(aa.rope, pairing=pairing), [x], cotangent)
        if cotangent is None or library.has_autodiff:
            self.baseline = _work(library, lambda x: x * 1, [x], cotangent)
        else:
            self.baseline = lambda: [x * 1, cotangent * 1]


class Orthogonality(Ratio):
    """AGF's penalty against the attention that it goes with."""

    params = (CPU_LIBRARIES, PASSES)
    param_names = ("library", "passes")
    shape, limit = (8, 2, 4096, 32), 1.0

    def setup(self, name: str, passes: str) -> None:
        cotangent = None if passes == "forward" else np.ones(self.shape[0], np.float32)
        arrays = random_arrays(2, self.shape)
        self.work = _checked(LIBRARIES[name](), aa.agf_orthogonality, arrays, cotangent)
        self.baseline = Workload("agf", name, self.shape, passes, causal=False).checked()


class Bfloat16(Ratio):
    """Causal SC-RFA from torch, against the same numbers in float32."""

    params = (PASSES,)
    param_names = ("passes",)
    shape, limit = (1, 8, 2048, 64), 0.75

    def setup(self, passes: str) -> None:
        wide = Workload("rfa", "torch", self.shape, passes).checked()
        narrow = Workload("rfa", "torch", self.shape, passes)
        narrow.arrays[:3] = [x.bfloat16() for x in wide.arrays[:3]]
        wide.arrays[:3] = [x.float() for x in narrow.arrays[:3]]
        if wide.cotangent is not None:
            narrow.cotangent = wide.cotangent.bfloat16()
            wide.cotangent = narrow.cotangent.float()
        for found, expected in zip(narrow()[:4], wide()[:4], strict=True):
            assert_close(*(x.detach().float().numpy() for x in (found, expected)), 1.6e-2)
        self.work, self.baseline = narrow, wide
        if passes == "forward":
            self.limit = 1.0


class OneToken(Ratio):
    """A decoding step, against SDPA on the same keys and values, which need no appending."""

    params = (["softmax", "rfa"], CPU_LIBRARIES)
    param_names = ("mechanism", "library")
    heads, key_heads, length, width = 8, 2, 4096, 64
    calls, restarts = 8, 1 if QUICK else 101

    def setup(self, mechanism: str, name: str) -> None:
        library, self.limit = LIBRARIES[name](), 0.7 if mechanism == "softmax" else 0.9
        if mechanism == "rfa":
            use_one_thread()
        (q,) = random_arrays(1, (1, self.heads, self.length + 1, self.width), seed=1)
        k, v = random_arrays(2, (1, self.key_heads, self.length + 1, self.width))
        function = getattr(aa, f"{mechanism}_attention")
        dynamics = parameters(mechanism, self.heads, self.width, damping=0.05)

        def arguments(arrays: Sequence[Array], convert: Function = library.array) -> list[Any]:
            rest = [aa.Dynamics(*map(convert, dynamics))] if dynamics else []
            return [*(convert(np.ascontiguousarray(x)) for x in arrays), *rest]

        self.prompt, token = aa.DecodeState(), arguments([x[:, :, -1:] for x in (q, k, v)])
        aa.decode(function, self.prompt, *arguments([x[:, :, :-1] for x in (q, k, v)]))
        self.work = lambda: aa.decode(function, self.state, *token, impl="fused")
        exact = arguments([q[:, :, -1:], k, v], lambda x: x.astype(np.float64))
        self.state = self.prompt.copy()
        assert_close(library.numpy(self.work()), function(*exact, impl="portable"), 1e-4)

        host = Torch()
        sdpa = host.torch.nn.functional.scaled_dot_product_attention
        self.baseline = partial(sdpa, *map(host.array, (q[:, :, -1:], k, v)), enable_gqa=True)

    def compare(self) -> Comparison:
        """Each step lengthens the state, so short rounds start again from the prompt."""
        rounds = []
        for _ in range(self.restarts):
            self.state = self.prompt.copy()
            self.work()  # a copy may put off its allocation until now
            rounds.append(interleave(self.work, self.baseline, budget=0, calls=self.calls))
        return Comparison(*map(statistics.median, zip(*rounds, strict=True)))
