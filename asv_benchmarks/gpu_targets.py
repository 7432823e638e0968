"""The GPU speed targets, in bfloat16, as ratios of interleaved runs. gpu_report.py runs these.

python -m asv_benchmarks.gpu_targets {device,flash,agf,dense,delta,fla,local,flex}
"""

import importlib.util
import inspect
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import arrayattn as aa
from arrayattn_backends import cuda
from asv_benchmarks.benchmarks._dense import Dense
from asv_benchmarks.benchmarks._libraries import Array, Function, Torch, TorchCUDA
from asv_benchmarks.benchmarks._measure import Comparison, Work, interleave
from examples import gallery

_COLUMNS, _RADIUS = 128, 3  # of the image, and of each pixel's neighbourhood
_TOLERANCE = 0.02  # relative L2 error; five units of bfloat16's rounding


class Result(NamedTuple):
    title: str
    value: float
    limit: float
    is_ceiling: bool
    detail: str

    @property
    def met(self) -> bool:
        return self.value <= self.limit if self.is_ceiling else self.value >= self.limit

    def __str__(self) -> str:
        target = f"{'at most' if self.is_ceiling else 'at least'} {self.limit}"
        verdict = "met" if self.met else "MISSED"
        return f"{self.title}: {self.value:.2f} ({target}: {verdict}); {self.detail}"


class Targets(NamedTuple):
    library: Torch
    rfa_shape: tuple[int, int, int, int] = (4, 16, 4096, 64)
    agf_shape: tuple[int, int, int, int] = (16, 8, 16384, 64)
    seconds: float = 2.0  # for each ratio
    calls: int = 10  # queued between two waits for the device
    delta_shape: tuple[int, int, int, int] = (4, 16, 4096, 128)
    long_delta_shape: tuple[int, int, int, int] = (1, 16, 32768, 128)
    local_shape: tuple[int, int, int, int] = (4, 16, 16384, 64)

    def flash(self) -> Iterator[Result]:
        data, dynamics, _ = self._checked_rfa()

        def baseline(q: Array, k: Array, v: Array) -> Array:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        for backward, limit in ((False, 1.5), (True, 2.0)):
            ours = self._work(_rfa, [*data, *dynamics], backward)
            found = self._compare(ours, self._work(baseline, data, backward))
            title = f"causal SC-RFA {self.rfa_shape}, {_passes(backward)}, time over SDPA's flash"
            yield Result(title, found.ratio, limit, True, self._times(found))

    def dense(self) -> Iterator[Result]:
        data, dynamics, formula = self._checked_rfa()
        args, compiled = [*data, *dynamics], torch.compile(formula)

        def baseline(*args: Array) -> Array:
            with torch.autocast(self.library.device, torch.bfloat16):
                return compiled(*args).to(torch.bfloat16)

        for backward in (False, True):
            ours = self._work(_rfa, args, backward)
            found = self._compare(ours, self._work(baseline, args, backward))
            title = f"the same, {_passes(backward)}, speed over the compiled dense formula's"
            yield Result(title, 1 / found.ratio, 5.0, False, self._times(found))

    def agf(self) -> Iterator[Result]:
        data = self._random(4, self.agf_shape)
        theta = torch.linspace(1, 0.2, 5, device=self.library.device).repeat(self.agf_shape[1], 1)

        def ours() -> Array:
            return aa.agf_attention(*data, theta, impl="fused")

        # The formula for whole AGF uses no positions, so it need not make N×N arrays of them.
        expected = Dense(self.library, 1, causal=False).agf(*(x[-1:].float() for x in data), theta)
        _require_close([ours()[-1:]], [expected])
        # Four arrays in and one out: the bytes that a copy of two and a half reads and writes.
        source = torch.zeros(5 * data[0].numel() // 2, dtype=torch.bfloat16, device=theta.device)
        target = torch.empty_like(source)
        found = self._compare(ours, lambda: target.copy_(source))
        bandwidth = 2 * source.nbytes * self.calls / found.baseline_seconds
        title = f"AGF {self.agf_shape}, order 4, forward, share of the copy bandwidth"
        detail = f"{self._times(found)}; the copy moves {bandwidth / 1e9:.0f} GB/s"
        yield Result(title, 1 / found.ratio, 0.5, False, detail)

    def delta(self) -> Iterator[Result]:
        args = self._checked_delta(self.long_delta_shape)

        def sdpa(q: Array, k: Array, v: Array) -> Array:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        found = self._compare(self._work(_delta, args, True), self._work(sdpa, args[:3], True))
        title = f"Gated DeltaNet {self.long_delta_shape}, {_passes(True)}, time over causal SDPA's"
        yield Result(title, found.ratio, 0.3, True, self._times(found))

        module = "transformers.models.qwen3_5.modeling_qwen3_5"
        # Its time is that of hundreds of launches, so a few calls are enough.
        yield from self._replace(calls=2)._delta_peer(module, "torch_chunk_gated_delta_rule", 0.2)

    def fla(self) -> Iterator[Result]:
        yield from self._delta_peer("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", 1.3)

    def _delta_peer(self, module: str, name: str, limit: float) -> Iterator[Result]:
        package = module.partition(".")[0]
        if importlib.util.find_spec(package) is None:
            print(f"Gated DeltaNet is not timed against {package}, which is not installed")
            return
        peer = getattr(importlib.import_module(module), name)
        if package == "transformers":  # whose wrapper would hand the call to fla
            peer = inspect.unwrap(peer)
        args = self._checked_delta(self.delta_shape)
        by_token = [x.transpose(1, 2).contiguous() for x in args]

        def theirs(q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
            return peer(q, k, v, g=g, beta=beta)[0]

        _require_close([theirs(*by_token).transpose(1, 2)], [_delta(*args).float()])
        found = self._compare(self._work(_delta, args, True), self._work(theirs, by_token, True))
        title = f"Gated DeltaNet {self.delta_shape}, {_passes(True)}, time over {package}'s"
        yield Result(title, found.ratio, limit, True, self._times(found))

    def _checked_delta(self, shape: Sequence[int]) -> list[Array]:
        """Inputs on whose last head the kernels match the portable path in float32."""
        q, k, v, cotangent = self._random(4, shape)
        q, k = (torch.nn.functional.normalize(x.float(), dim=-1).bfloat16() for x in (q, k))
        g, beta = torch.rand(2, *shape[:3], device=q.device)
        args = [q, k, v, -0.2 * g, beta]
        found = self.library.differentiate(_delta, args, cotangent)
        *last, d_last = (x[-1:, -1:].float() for x in (*args, cotangent))
        expected = self.library.differentiate(lambda *x: _delta(*x, impl="portable"), last, d_last)
        _require_close([x[-1:, -1:] for x in found], expected)
        return args

    def local(self) -> Iterator[Result]:
        for name, (rule, args, causal) in self._checked_local().items():
            sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
            for backward in (False, True):
                works = self._work(rule, args, backward), self._work(sdpa, args[:3], backward)
                found = self._compare(*works)
                title = f"{name} {self.local_shape}, {_passes(backward)}, time over SDPA's"
                yield Result(title, found.ratio, 0.3, True, self._times(found))

    def flex(self) -> Iterator[Result]:
        """Forward. Its block mask and the gates' running sums are made beforehand."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        compiled, length = torch.compile(flex_attention), self.local_shape[2]
        for name, (rule, args, causal) in self._checked_local().items():
            shown = _is_earlier if causal else _is_near
            blocks = create_block_mask(shown, None, None, length, length, self.library.device)
            change = _forgetting(args[3].cumsum(-1)) if causal else None
            theirs = partial(compiled, *args[:3], change, blocks)
            _require_close([theirs()], [rule(*args).float()])
            found = self._compare(self._work(rule, args, False), theirs)
            title = f"{name} {self.local_shape}, forward, time over FlexAttention's"
            yield Result(title, found.ratio, 1.0, True, self._times(found))

    def _checked_local(self) -> dict[str, tuple[Function, list[Array], bool]]:
        """Each rule, inputs on whose last head it matches the portable path, and its causality."""
        *data, cotangent = self._random(4, self.local_shape)
        gates = -0.12 * torch.rand(self.local_shape[:3], device=self.library.device)
        near = partial(gallery.neighbourhood_attention, columns=_COLUMNS, radius=_RADIUS)
        found = {}
        for name, function, args, causal in (
            ("a forgetting gate", gallery.forgetting_attention, [*data, gates], True),
            ("a 7 x 7 neighbourhood", near, data, False),
        ):
            rule, plain = (partial(function, causal=causal, impl=x) for x in ("fused", "portable"))
            *last, d_last = (x[-1:, -1:].float() for x in (*args, cotangent))
            ours = [x[-1:, -1:] for x in self.library.differentiate(rule, args, cotangent)]
            _require_close(ours, self.library.differentiate(plain, last, d_last))
            found[name] = rule, args, causal
        return found

    def _random(self, count: int, shape: Sequence[int]) -> list[Array]:
        torch.manual_seed(0)
        return [torch.randn(shape, device=self.library.device).bfloat16() for _ in range(count)]

    def _checked_rfa(self) -> tuple[list[Array], aa.Dynamics, Function]:
        """Inputs on which the kernels match the dense formula in float32, and that formula."""
        _, heads, length, width = self.rfa_shape
        *data, cotangent = self._random(4, self.rfa_shape)
        dynamics = aa.rfa_dynamics(heads, width, like=cotangent.float())
        formula = Dense(self.library, length, causal=True).rfa
        found = self.library.differentiate(lambda *x: _rfa(*x, *dynamics), data, cotangent)
        last = [x[-1:].float() for x in (*data, cotangent)]
        expected = self.library.differentiate(lambda *x: formula(*x, *dynamics), last[:3], last[3])
        _require_close([x[-1:] for x in found], expected)
        return data, dynamics, formula

    def _work(self, function: Function, args: Sequence[Array], backward: bool) -> Work:
        if backward:
            cotangent = torch.randn_like(args[0])
            return lambda: self.library.differentiate(function, args, cotangent)
        return lambda: function(*args)

    def _compare(self, ours: Work, baseline: Work) -> Comparison:
        def queued(work: Work) -> Callable[[], Any]:
            def run() -> None:
                for _ in range(self.calls):
                    work()
                self.library.finish([])

            run()  # compiles
            return run

        return interleave(queued(ours), queued(baseline), budget=self.seconds)

    def _times(self, found: Comparison) -> str:
        ours, theirs = (1e3 * x / self.calls for x in (found.seconds, found.baseline_seconds))
        return f"{ours:.3f} ms against {theirs:.3f} ms"


def _rfa(q: Array, k: Array, v: Array, *dynamics: Array) -> Array:
    return aa.rfa_attention(q, k, v, aa.Dynamics(*dynamics), causal=True, impl="fused")


def _delta(q: Array, k: Array, v: Array, g: Array, beta: Array, impl: str = "fused") -> Array:
    return aa.recurrent_attention(q, k, v, log_decay=g, beta=beta, impl=impl)


def _is_earlier(_b: Array, _h: Array, i: Array, j: Array) -> Array:
    return j <= i


def _is_near(_b: Array, _h: Array, i: Array, j: Array) -> Array:
    rows, columns = i // _COLUMNS - j // _COLUMNS, i % _COLUMNS - j % _COLUMNS
    return (rows.abs() <= _RADIUS) & (columns.abs() <= _RADIUS)


def _forgetting(sums: Array) -> Function:
    return lambda score, b, h, i, j: score + (sums[b, h, i] - sums[b, h, j])


def _passes(backward: bool) -> str:
    return "forward and backward" if backward else "forward"


def _require_close(found: Sequence[Array], expected: Sequence[Array]) -> None:
    for ours, right in zip(found, expected, strict=True):
        error = float((ours.detach().float() - right.detach()).norm() / right.detach().norm())
        if not error <= _TOLERANCE:
            raise SystemExit(f"Not timed: a result is off by {error:.2g}")


def print_results(results: Iterator[Result]) -> int:
    """Each as it comes, since the time may run out. The exit status says if all were met."""
    all_met = True
    for result in results:
        print(result)
        all_met &= result.met
    return int(not all_met)


def main(name: str) -> int:
    if name == "device":
        print(f"Python {platform.python_version()}, torch {torch.__version__}")
        print(f"CUDA kernels: {cuda.describe()}")
        print(f"torch sees a GPU: {torch.cuda.is_available()}")
        return int(isinstance(cuda.torch_kernel(), str) or not torch.cuda.is_available())
    return print_results(getattr(Targets(TorchCUDA()), name)())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
