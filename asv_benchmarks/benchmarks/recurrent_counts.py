"""What Gated DeltaNet costs the CUDA kernels, in bfloat16: counts, and an estimate from them.

They need the `nvrtc` extra but no GPU. The library is imported late, since asv reads this file for
older commits too.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _machine_code
from ._measure import QUICK
from ._workloads import PASSES

SHAPES = ["4, 16, 4096, 128", "1, 16, 32768, 128"]
# An H100 SXM, taken to reach 80% of its bandwidth and half of its schedulers' peak.
PROCESSORS, BYTES_A_SECOND, INSTRUCTIONS_A_SECOND = 132, 0.8 * 3.35e12, 0.5 * 4 * 1.755e9

# The rounds of each loop that stays one in the machine code, outer ones first. None is the number
# of chunks. A loop that is not listed has one round.
_ROUNDS = {
    "++step, chunk += direction) {": None,
    "step < count; ++step) {": 32,
    "row < kRows; ++row) {": 0,
    "for (int i = 0; i < count; ++i) {": 64,
    "e < kValueWidth; e += 8) {": 16,
    "k < kDepth; k += 8) {": 16,
    "UNROLL_4 for (int i = 0; i < kRows; ++i) {": 32,
}


class Launch(NamedTuple):
    stage: Any
    blocks: int
    flags: tuple[tuple[str, bool], ...]
    chunks: int
    bytes: int  # as if each array went to or from memory once


class _Recorder:
    """A device on which nothing runs."""

    scans_at_once = 2 * PROCESSORS

    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def strided(self, x: Any) -> tuple[Any, Sequence[int]]:
        return x, x.strides

    def launch(
        self, stage: Any, blocks: int, values: Mapping[str, Any], shapes: Mapping[str, Any]
    ) -> list[Any]:
        from arrayattn_backends.gpu.declarations import members

        types = {x.name: "f2" if x.type == "Data" else "f4" for x in members(stage.outputs)}
        outputs = [_blank(shape, types[name]) for name, shape in shapes.items()]
        inputs = {x.name: values.get(x.name) for x in members(stage.inputs)}
        flags = {x.name: values[x.name] for x in members(stage.numbers) if x.type == "bool"}
        flags |= {f"has_{name}": x is not None for name, x in inputs.items()}
        moved = sum(x.nbytes for x in [*inputs.values(), *outputs] if x is not None)
        self.launches.append(Launch(stage, blocks, tuple(flags.items()), values["chunks"], moved))
        return outputs


def _blank(shape: Sequence[int], dtype: str) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape)


def launches(shape: Sequence[int], passes: str) -> list[Launch]:
    from arrayattn._mechanisms.gated import gated_formula
    from arrayattn_backends.gpu.recurrent import Launches, variant_of
    from arrayattn_backends.problems import Recurrent, StateCotangents

    formula = gated_formula("scale:head:float log_decay:token:float beta:token:float ")
    x, gate, device = _blank(shape, "f2"), _blank(shape[:3], "f4"), _Recorder()
    problem = Recurrent(x, x, x, formula, (_blank((1, 1), "f4"), gate, gate), shape[1], shape[1])
    variant = variant_of(problem, lambda x: "bfloat16" if x.itemsize == 2 else "float32", "")
    Launches(device, problem, variant).forward()
    if passes != "forward":
        wanted = frozenset(["q", "k", "v", "log_decay", "beta"])
        Launches(device, problem, variant).backward(StateCotangents(x, None, wanted))
    return device.launches[:1] if QUICK else device.launches


@functools.cache
def _marked_code(stage: Any, flags: tuple[tuple[str, bool], ...]) -> str:
    """The machine code with the launch's flags as constants, and a numbered mark in each loop."""
    from arrayattn_backends.cuda.recurrent import source

    text = source(stage)
    for name, value in flags:
        text = re.sub(rf"\bcall\.{name}\b", str(value).lower(), text)
    for number, loop in enumerate(_ROUNDS):
        text = text.replace(loop, f'{loop} asm volatile("pmevent {number};");')
    return _machine_code.listing(text)


def instructions(launch: Launch) -> float:
    """Those of all its warps, as if each took every branch that the flags leave."""
    listing = _marked_code(launch.stage, launch.flags)
    rounds = [launch.chunks if x is None else x for x in _ROUNDS.values()]
    each = _machine_code.weighed_count(listing, f"recurrent_{launch.stage.name}", rounds)
    return 4 * launch.blocks * each


def seconds(launch: Launch) -> float:
    busy = min(launch.blocks, PROCESSORS)
    return max(launch.bytes / BYTES_A_SECOND, instructions(launch) / busy / INSTRUCTIONS_A_SECOND)


class GatedDeltaNetOnCuda:
    params = (SHAPES, PASSES)
    param_names = ("shape", "passes")

    def setup(self, shape: str, passes: str) -> None:
        sizes = [int(x) for x in shape.split(",")]
        try:
            import cuda.bindings.nvrtc  # noqa: F401

            self.launches, self.tokens = launches(sizes, passes), math.prod(sizes[:3])
        except ImportError as error:
            raise NotImplementedError("needs the 'nvrtc' extra") from error

    def track_bytes(self, *_: str) -> float:
        return sum(x.bytes for x in self.launches) / self.tokens

    def track_instructions(self, *_: str) -> float:
        return sum(map(instructions, self.launches)) / self.tokens

    def track_estimate(self, *_: str) -> float:
        return 1e3 * sum(map(seconds, self.launches))

    track_bytes.unit = "bytes a token and head (a count)"
    track_instructions.unit = "warp instructions a token and head (a count)"
    track_estimate.unit = "ms on an H100 (an estimate)"
