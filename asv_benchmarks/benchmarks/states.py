"""State rules on one thread, from torch, against other libraries and against each other."""

import inspect
import math
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import arrayattn as aa

from ._libraries import Array, Torch, require
from ._measure import QUICK, Work, added_host_memory
from ._peers import onnxruntime_session
from ._ratio import Ratio
from ._workloads import PASSES, Workload, assert_close, random_arrays
from .peers import multiply_adds
from .rules import Target

SHAPE = (1, 2, 128, 32) if QUICK else (1, 8, 2048, 128)
_CHECKED_TOKENS = 200


def _gallery() -> dict[str, Any]:
    if not hasattr(aa, "state_rule"):
        raise NotImplementedError("this commit has no state rules")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "state_gallery.py"))


def _unpublished(xp: Any, state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    """Stands for a user's own: it erases along a mix of k and q, and squashes what it reads."""
    state = xp.exp(-xp.square(g)) * state
    state = state + xp.outer(k, beta * (v - (0.75 * k + 0.25 * q) @ state))
    return state, xp.tanh(q @ state)


def arguments(name: str, shape: tuple[int, ...]) -> list[Array]:
    """Keys of unit length, and gates that lose about a tenth a token unless they are steep."""
    q, k, v = random_arrays(3, shape)
    rng, gates = np.random.default_rng(2), shape if "kda" in name else shape[:3]
    g = -rng.random(gates, np.float32) * np.float32(10 if "steep" in name else 0.2)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    return [q, k, v, g, rng.random(shape[:3], np.float32)]


def _work(function: Callable[..., Array], arrays: list[Array], cotangent: Array | None) -> Work:
    library = Torch()
    tensors = [library.array(x) for x in arrays]
    if cotangent is None:
        return lambda: [function(*tensors)]
    weights = library.array(cotangent)
    return lambda: library.differentiate(function, tensors, weights)


class Recurrence:
    """One rule on one set of arrays. Making it leaves torch one thread."""

    def __init__(self, name: str, passes: str = "forward", shape: tuple[int, ...] = SHAPE) -> None:
        gallery, self.torch = _gallery(), require("torch")
        self.torch.set_num_threads(1)
        own = aa.state_rule(g="token", beta="token")(_unpublished) if name == "own" else None
        self.rule = own or gallery[name.removeprefix("steep ")]
        self.arrays = arguments(name, shape)
        self.cotangent = None if passes == "forward" else random_arrays(1, shape, seed=1)[0]
        self.ours = partial(self.rule, impl="fused")

    def unchecked(self, function: Callable[..., Array]) -> Work:
        return _work(function, self.arrays, self.cotangent)

    def checked(self, function: Callable[..., Array]) -> Work:
        """Its work, once a call at full size matches float64 on the first tokens, gradients too."""
        part, cotangent = np.s_[:, :, :_CHECKED_TOKENS], None
        if self.cotangent is not None:
            cotangent = np.zeros_like(self.cotangent)
            cotangent[part] = self.cotangent[part]
        *exact, weights = (
            x if x is None else x[part].astype(float) for x in [*self.arrays, cotangent]
        )
        expected = _work(partial(self.rule, impl="portable"), exact, weights)()
        for x, y in zip(_work(function, self.arrays, cotangent)(), expected, strict=True):
            assert_close(x.detach().numpy()[part], y.detach().numpy(), 1e-4)
        return self.unchecked(function)


class AgainstOnnxRuntime(Ratio):
    """The forward pass, against its own `LinearAttention`, which takes the heads side by side."""

    params = (["gated_deltanet", "kda"],)
    param_names = ("rule",)
    limit = 0.6

    def setup(self, name: str) -> None:
        call, (batch, heads, length, _) = Recurrence(name), SHAPE
        packed = [np.moveaxis(x, 1, 2).reshape(batch, length, -1).copy() for x in call.arrays]
        feed = dict(zip(["q", "k", "v", "g", "beta"], packed, strict=True))
        settings = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0}
        inputs = ["q", "k", "v", "", "g", "beta"]
        session = onnxruntime_session("LinearAttention", inputs, ["out", "state"], feed, settings)

        def theirs(*_: Array) -> Array:
            out = call.torch.from_numpy(session.run(None, feed)[0])
            return out.view(batch, length, heads, -1).transpose(1, 2)

        self.work, self.baseline = call.checked(call.ours), call.checked(theirs)


class AgainstTransformers(Ratio):
    """Gated DeltaNet, against the chunked torch code that Qwen3.5 runs without Triton."""

    params = (PASSES,)
    param_names = ("passes",)
    limit, budget = 0.3, 4.0

    def setup(self, passes: str) -> None:
        if QUICK:
            raise NotImplementedError("Transformers takes too long to import for a quick run")
        call, module = Recurrence("gated_deltanet", passes), "qwen3_5.modeling_qwen3_5"
        chunked = inspect.unwrap(
            require(f"transformers.models.{module}").torch_chunk_gated_delta_rule
        )

        def theirs(*arrays: Array) -> Array:
            return chunked(*(x.transpose(1, 2) for x in arrays))[0].transpose(1, 2)

        # It divides q by √D, which the check undoes and the timing does not pay for.
        call.checked(lambda *x: theirs(*x) * SHAPE[3] ** 0.5)
        self.work, self.baseline = call.checked(call.ours), call.unchecked(theirs)


TARGETS = {
    "kda": Target("KDA", "Gated DeltaNet", 1.5),
    "steep kda": Target("KDA with decays down to e⁻¹⁰ a token", "Gated DeltaNet", 2.5),
    "own": Target("a user's own rule with one write", "Gated DeltaNet", 1.4),
    "longer": Target("Gated DeltaNet at ten times the length", "Gated DeltaNet", 12.0),
    "threads": Target("Gated DeltaNet on two threads", "one thread", 0.6),
    "one head": Target("the same for one head of eight times the length", "one thread", 0.7),
}


class AgainstGatedDeltaNet(Ratio):
    params = (list(TARGETS), PASSES)
    param_names = ("work", "passes")

    def setup(self, name: str, passes: str) -> None:
        (batch, heads, length, width), self.limit = SHAPE, TARGETS[name].limit
        shape = (batch, 1, heads * length, width) if name == "one head" else SHAPE
        plain = other = Recurrence("gated_deltanet", passes, shape)
        if name == "longer":
            other = Recurrence("gated_deltanet", passes, (batch, heads, 10 * length, width))
        elif TARGETS[name].against != "one thread":
            other = Recurrence(name, passes)

        def on(threads: int, call: Recurrence) -> Work:
            def attend(*arrays: Array) -> Array:
                call.torch.set_num_threads(threads)
                return call.ours(*arrays)

            return call.checked(attend)

        self.work, self.baseline = on(1 + (other is plain), other), on(1, plain)


class AgainstPeak(Ratio):
    """Gated DeltaNet's forward against its three products with the state, made in registers."""

    flops = 2 * 3 * math.prod(SHAPE) * SHAPE[3]

    def setup(self) -> None:
        call, products = Recurrence("gated_deltanet"), multiply_adds("float32")
        rounds = round(self.flops / products(1))
        self.work, self.baseline = call.checked(call.ours), lambda: products(rounds)


class Costs:
    """In a process that has seen no state rule."""

    params = (["first gradient", "memory", "token"],)
    param_names = ("cost",)
    unit = "seconds, or bytes of memory"

    def setup(self, cost: str) -> None:
        self.limit = {"first gradient": 1.0, "memory": 640 * 2**20, "token": math.inf}[cost]
        if not hasattr(aa, "state_rule"):
            raise NotImplementedError("this commit has no state rules")

    def track_cost(self, cost: str) -> float:
        return {"first gradient": _first_gradient, "memory": _memory, "token": _token}[cost]()


def _first_gradient() -> float:
    """From a rule's definition, on NumPy."""
    arrays, start = arguments("own", SHAPE), time.perf_counter()
    rule = aa.state_rule(g="token", beta="token")(_unpublished)
    aa.vjp(rule, *arrays, impl="fused")[1](arrays[2])
    return time.perf_counter() - start


def _memory() -> float:
    """Added by KDA's forward and backward at eight times the length."""
    small = Recurrence("kda", PASSES[1], (1, 1, 64, SHAPE[3]))
    small.checked(small.ours)  # loads code, which is not counted
    call = Recurrence("kda", PASSES[1], (*SHAPE[:2], 8 * SHAPE[2], SHAPE[3]))
    added = added_host_memory(call.unchecked(call.ours))
    call.checked(call.ours)  # only now, since it would leave a peak of its own
    return added


def _token() -> float:
    """The median time of `decode` for one token of Gated DeltaNet."""
    call, state, seconds, outs = Recurrence("gated_deltanet"), aa.DecodeState(), [], []
    tensors = [call.torch.from_numpy(x[:, :, :_CHECKED_TOKENS]) for x in call.arrays]
    for token in zip(*(x.split(1, dim=2) for x in tensors), strict=True):
        start = time.perf_counter()
        outs.append(aa.decode(call.rule, state, *token, impl="fused"))
        seconds.append(time.perf_counter() - start)
    expected = call.rule(*(x.double() for x in tensors), impl="portable")
    assert_close(call.torch.cat(outs, 2).numpy(), expected.numpy(), 1e-4)
    return float(np.median(seconds))


class CausalFactors(Ratio):
    """Causal AGF and linear attention, which are state rules too, against causal softmax."""

    params = (["agf", "linear"], ["32", "64", "128"], PASSES)
    param_names = ("mechanism", "width", "passes")
    limit, budget = 1.0, 0.5

    def setup(self, mechanism: str, width: str, passes: str) -> None:
        shape = (*SHAPE[:3], int(width))
        self.work, self.baseline = (
            Workload(name, "numpy", shape, passes).checked() for name in (mechanism, "softmax")
        )
