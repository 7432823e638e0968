"""Compiles and launches the recurrent engine's stages, which `gpu` defines."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from arrayattn_backends.gpu.declarations import enum
from arrayattn_backends.gpu.stages import Stage
from arrayattn_backends.metal.launch import Launcher, Shape
from arrayattn_backends.metal.programs import Program, assemble
from arrayattn_backends.problems import Array


@lru_cache(maxsize=1024)
def program(stage: Stage) -> Program:
    inputs, room = stage.inputs.replace("*", ""), f"float room[{stage.shared or 1}]"
    arguments = stage.numbers, inputs, stage.outputs, stage.dtype, enum(kBuiltIn=False), room
    assembled = assemble("operations recurrent rule", *arguments, rule=stage.code)
    return dataclasses.replace(assembled, label=f"recurrent_{stage.name}")


class MetalDevice:
    """Inputs are made contiguous, since their strides would take buffers, of which Metal has 31."""

    scans_at_once = 128  # torch does not tell a GPU's cores, and Apple's have 7 to 80

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def strided(self, x: Array) -> tuple[Array, Sequence[int]]:
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        return self.launcher.runtime.contiguous(x), strides

    def launch(
        self, stage: Stage, blocks: int, values: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> Sequence[Array]:
        return self.launcher(program(stage), blocks, values, zeroed=False, **shapes)
