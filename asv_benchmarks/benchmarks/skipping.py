"""Rules that hide or starve most pairs, against our plain softmax with the same `causal`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import arrayattn as aa

from ._libraries import Array, Torch
from ._measure import QUICK, Work
from ._ratio import Ratio
from ._workloads import PASSES, assert_close, native_work, parameters, random_arrays
from .rules import _gallery

SHAPE = (1, 2, 512 if QUICK else 16384, 64)
_COLUMNS, _GROUP, _SINKS, _WINDOW = 128, 1024, 4, 512
_CHECKED_ROWS = 64


class Target(NamedTuple):
    title: str
    causal: bool
    limit: float


TARGETS = {
    "neighbourhood": Target(f"a 7 × 7 neighbourhood, {_COLUMNS} to a row", False, 0.15),
    "blocks": Target(f"groups of {_GROUP:,}, from operands", False, 0.15),
    "sinks": Target(f"{_SINKS} sinks and a window of {_WINDOW}", True, 0.15),
    "gaussian": Target("a Gaussian fall-off, σ = 60", False, 0.15),
    "forgetting": Target("a forgetting gate that loses 0.06 a token", True, 0.25),
    "fade": Target("a fade of 0.08 a token, no softmax", True, 0.2),
    "alibi": Target("`alibi` of 2⁻³ and 2⁻⁶", True, 0.35),
}


def _blocks(xp: Any, pair: Any, mine: Any, theirs: Any) -> Any:
    return xp.where(mine == theirs, pair.score, -xp.inf)


def _sinks(xp: Any, pair: Any) -> Any:
    return xp.where((pair.key_index < _SINKS) | (pair.lag < _WINDOW), pair.score, -xp.inf)


def _gaussian(xp: Any, pair: Any, width: Any) -> Any:
    return pair.score - 0.5 * (pair.lag / width) ** 2


def _fade(xp: Any, pair: Any, rate: Any) -> Any:
    return pair.score * xp.exp(-rate * pair.lag)


def _alibi(q: Array, k: Array, v: Array, slopes: Array, **options: Any) -> Array:
    return aa.softmax_attention(q, k, v, alibi=slopes, **options)


def _rule(name: str, length: int) -> tuple[Callable[..., Array], list[Array], dict[str, Any]]:
    """The attention, the operands that are learned, and the others."""
    gallery, heads = _gallery(), SHAPE[1]
    if name == "neighbourhood":
        return gallery["neighbourhood_attention"], [], {"columns": _COLUMNS, "radius": 3}
    if name == "blocks":
        groups = np.arange(length) // _GROUP
        rule = aa.score_rule(_blocks, mine="query", theirs="key")
        return rule, [], {"mine": groups, "theirs": groups}
    if name == "sinks":
        return aa.score_rule(_sinks), [], {}
    if name == "gaussian":
        return aa.score_rule(_gaussian, width="head"), [np.full(heads, 60.0)], {}
    if name == "forgetting":
        gates = -np.random.default_rng(2).uniform(0, 0.12, (1, heads, length))
        return gallery["forgetting_attention"], [gates], {}
    if name == "fade":
        return aa.score_rule(_fade, rate="head", softmax=False), [np.full(heads, 0.08)], {}
    return _alibi, [np.array([2.0**-3, 2.0**-6])], {}


def local_work(name: str, passes: str, length: int = SHAPE[2]) -> Work:
    """With every gradient. Its last rows are checked on the portable path, in float64."""
    torch, (rule, learned, fixed) = Torch(), _rule(name, length)
    q, k, v = random_arrays(3, (*SHAPE[:2], length, SHAPE[3]))
    options: dict[str, Any] = {"causal": TARGETS[name].causal}
    given = {x: torch.array(y) if isinstance(y, np.ndarray) else y for x, y in fixed.items()}
    function = partial(rule, **options, **given, impl="fused")
    work = native_work(torch, function, [q, k, v, *(x.astype(np.float32) for x in learned)], passes)

    rows = slice(-_CHECKED_ROWS, None)
    fixed |= {"mine": fixed["mine"][rows]} if "mine" in fixed else {}
    wide = (x.astype(np.float64) for x in (q[:, :, rows], k, v))
    expected = rule(*wide, *learned, **options, **fixed, impl="portable")
    assert_close(torch.numpy(work()[0])[:, :, rows], expected, 1e-4)
    return work


class LocalRules(Ratio):
    params = (list(TARGETS), PASSES)
    param_names = ("rule", "passes")

    def setup(self, name: str, passes: str) -> None:
        self.work, self.limit = local_work(name, passes), TARGETS[name].limit
        plain = partial(aa.softmax_attention, causal=TARGETS[name].causal, impl="fused")
        self.baseline = native_work(Torch(), plain, random_arrays(3, SHAPE), passes)


class TenTimesLonger(Ratio):
    """Linear time gives 10, and quadratic time 100."""

    params = (["neighbourhood", "sinks", "forgetting"], PASSES)
    param_names = ("rule", "passes")
    limit = 12.0

    def setup(self, name: str, passes: str) -> None:
        self.work, self.baseline = (local_work(name, passes, n * SHAPE[2]) for n in (10, 1))


def _near(_b: Array, _h: Array, i: Array, j: Array) -> Array:
    rows, columns = i // _COLUMNS - j // _COLUMNS, i % _COLUMNS - j % _COLUMNS
    return (rows.abs() <= 3) & (columns.abs() <= 3)


def _sunk(_b: Array, _h: Array, i: Array, j: Array) -> Array:
    return (i >= j) & ((j < _SINKS) | (i - j < _WINDOW))


class AgainstBlockMasks(Ratio):
    """Forward. FlexAttention is compiled first, and its block mask is made beforehand."""

    params = (["neighbourhood", "sinks"],)
    param_names = ("rule",)
    limit = 1.0

    def setup(self, name: str) -> None:
        if QUICK:
            raise NotImplementedError("FlexAttention takes too long to compile for a quick run")
        library, self.work = Torch(), local_work(name, "forward")
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        shown = _near if name == "neighbourhood" else _sunk
        start = time.perf_counter()
        blocks = create_block_mask(shown, 1, 1, SHAPE[2], SHAPE[2], "cpu")
        self.mask_seconds = time.perf_counter() - start
        tensors = map(library.array, random_arrays(3, SHAPE))
        self.baseline = partial(library.torch.compile(flex_attention), *tensors, None, blocks)
        assert_close(library.numpy(self.baseline()), library.numpy(self.work()[0]), 1e-4)

    def track_mask_creation(self, name: str) -> float:
        return self.mask_seconds

    track_mask_creation.unit = "seconds"  # type: ignore[attr-defined]


class AgainstFarField(Ratio):
    """RFA with a Huber weight, under the general bound, against RFA. Causal, damping 5, forward."""

    limit = float("inf")

    def setup(self) -> None:
        torch, data = Torch(), random_arrays(3, SHAPE)
        omega, *noise = map(torch.array, parameters("rfa", SHAPE[1], SHAPE[3], damping=5.0))
        rule, options = _gallery()["huber_rfa"], {"causal": True, "impl": "fused"}

        def huber(*data: Array) -> Array:
            return rule(*data, *noise, 0.5, omega=omega, rotate_values=True, **options)

        def rfa(*data: Array) -> Array:
            return aa.rfa_attention(*data, aa.Dynamics(omega, *noise), **options)

        self.work, self.baseline = (native_work(torch, x, data, "forward") for x in (huber, rfa))
