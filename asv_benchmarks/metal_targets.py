"""The speed targets on an Apple GPU, in 16 bits, as ratios of interleaved runs.

python -m asv_benchmarks.metal_targets {device,rfa,delta}
"""

import platform
import sys
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import arrayattn as aa
from asv_benchmarks.benchmarks._libraries import MLX, Array, Function
from asv_benchmarks.benchmarks._measure import Work, interleave
from asv_benchmarks.benchmarks._workloads import assert_close, random_arrays
from asv_benchmarks.gpu_targets import Result, print_results

_TOLERANCE = 2e-3  # relative L2 error; four units of float16's rounding


class Targets(NamedTuple):
    shape: tuple[int, int, int, int] = (4, 8, 2048, 64)
    seconds: float = 2.0  # for each ratio
    calls: int = 10  # queued between two waits for the device
    delta_shape: tuple[int, int, int, int] = (1, 16, 4096, 128)

    def rfa(self) -> Iterator[Result]:
        host = [x.astype(np.float16) for x in random_arrays(4, self.shape)]
        *data, cotangent = map(mx.array, host)
        exact = aa.rfa_dynamics(self.shape[1], self.shape[3], like=np.zeros(1, np.float32))
        dynamics = aa.Dynamics(*map(mx.array, exact))

        # As in a layer, everything but omega is learned.
        def ours(q: Array, k: Array, v: Array, *noise: Array) -> Array:
            learned = aa.Dynamics(dynamics.omega, *noise)
            return aa.rfa_attention(q, k, v, learned, causal=True, impl="fused")

        def baseline(q: Array, k: Array, v: Array) -> Array:
            scale = self.shape[3] ** -0.5
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal")

        args = [*data, *dynamics[1:]]
        *last, last_cotangent = (x[-1:].astype(np.float32) for x in host)
        out, pullback = aa.vjp(aa.rfa_attention, *last, exact, causal=True, impl="portable")
        expected = [out, *pullback(last_cotangent)[:3]]
        for found, right in zip(MLX().differentiate(ours, args, cotangent), expected, strict=False):
            assert_close(np.array(found[-1:]), right, _TOLERANCE)

        for backward, limit in ((False, 1.5), (True, 2.0)):
            pull = cotangent if backward else None
            works = self._work(ours, args, pull), self._work(baseline, data, pull)
            timed = interleave(*works, budget=self.seconds)
            passes = "forward and backward" if backward else "forward"
            title = f"causal SC-RFA {self.shape}, {passes}, time over mx.fast's"
            times = (1e3 * x / self.calls for x in (timed.seconds, timed.baseline_seconds))
            yield Result(
                title, timed.ratio, limit, True, "{:.3f} ms against {:.3f} ms".format(*times)
            )

    def delta(self) -> Iterator[Result]:
        shape, rng = self.delta_shape, np.random.default_rng(0)
        q, k, v, d_out = random_arrays(4, shape)
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        *data, cotangent = (mx.array(x).astype(mx.bfloat16) for x in (q, k, v, d_out))
        g, beta = mx.array(rng.random((2, *shape[:3]), np.float32))
        args = [*data, -0.2 * g, beta]

        def ours(q: Array, k: Array, v: Array, g: Array, beta: Array, impl: str = "fused") -> Array:
            return aa.recurrent_attention(q, k, v, log_decay=g, beta=beta, scale=1.0, impl=impl)

        def baseline(q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
            return mx.fast.gated_delta_update(q, k, v, mx.exp(g), beta)[0]

        def last_head(x: Array) -> Array:
            return np.array(x[-1:, -1:].astype(mx.float32))

        exact = partial(aa.vjp, aa.recurrent_attention, scale=1.0, impl="portable")
        gates = dict(zip(("log_decay", "beta"), map(last_head, args[3:]), strict=True))
        out, pullback = exact(*map(last_head, data), wrt=list(gates), **gates)
        expected = [out, *pullback(last_head(cotangent))]
        *by_token, turned = (mx.contiguous(x.swapaxes(1, 2)) for x in (*args, cotangent))
        found = [baseline(*by_token).swapaxes(1, 2), *MLX().differentiate(ours, args, cotangent)]
        for x, right in zip(found, [out, *expected], strict=True):
            assert_close(last_head(x), right, 8 * _TOLERANCE)  # bfloat16 has three bits fewer

        for passes, pulls in (("forward", (None, None)), ("with backward", (cotangent, turned))):
            works = self._work(ours, args, pulls[0]), self._work(baseline, by_token, pulls[1])
            timed = interleave(*works, budget=self.seconds)
            title = f"Gated DeltaNet {shape}, {passes}, time over mx.fast's"
            times = (1e3 * x / self.calls for x in (timed.seconds, timed.baseline_seconds))
            yield Result(
                title, timed.ratio, 1.2, True, "{:.3f} ms against {:.3f} ms".format(*times)
            )

    def _work(self, function: Function, args: list[Array], cotangent: Array | None) -> Work:
        def once() -> Array:
            return function(*args) if cotangent is None else mx.vjp(function, args, [cotangent])

        def run() -> None:
            for _ in range(self.calls):
                mx.async_eval(once())
            mx.synchronize()

        run()  # compiles
        return run


def main(name: str) -> int:
    if name == "device":
        print(f"Python {platform.python_version()}, macOS {platform.mac_ver()[0]}")
        print(f"MLX {metadata.version('mlx')} sees Metal: {mx.metal.is_available()}")
        print(mx.device_info())
        return int(not mx.metal.is_available())
    return print_results(getattr(Targets(), name)())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
