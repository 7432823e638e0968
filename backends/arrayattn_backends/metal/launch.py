"""Launching a program through an array library."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from arrayattn_backends.metal.programs import THREADS, Program
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend

Shape = tuple[int, ...]
_DTYPE_NAMES = {"float": "float32", "int": "int32", "long": "int64", "bool": "bool"}


class Runtime(Protocol):
    """What differs between MLX and torch."""

    backend: Backend
    error: Any  # the exceptions by which a program fails to compile or start

    def contiguous(self, x: Array) -> Array: ...

    def run(
        self,
        program: Program,
        packed: Sequence[int],
        inputs: Sequence[Array],
        outputs: Sequence[tuple[Shape, Any]],
        groups: int,
        zeroed: bool,
    ) -> Sequence[Array]:
        """New arrays of the `outputs`' shapes and dtypes, from so many threadgroups."""


def groups_for(threads: int) -> int:
    return math.ceil(threads / THREADS)


class Launcher:
    """Launches beside one array."""

    def __init__(self, runtime: Runtime, like: Array) -> None:
        self.runtime, self.xp = runtime, runtime.backend.xp
        self.device = runtime.backend.device(like)
        self._absent: dict[Any, Array] = {}

    def cast(self, x: Array, dtype: Any) -> Array:
        return self.xp.astype(x, dtype, copy=False)

    def __call__(
        self,
        program: Program,
        groups: int,
        values: Mapping[str, Any],
        /,
        zeroed: bool = False,
        **shapes: Shape,
    ) -> list[Array]:
        """The outputs that have `shapes`, in that order. The program must not write to the others.

        `values` holds its numbers and inputs by name. Inputs are cast to their declared types.
        """
        values = {
            **values,
            **{f"has_{x.name}": values.get(x.name) is not None for x in program.inputs},
        }
        packed: list[int] = []
        for member in program.packed:
            given = values[member.name]
            numbers = [*given, *[0] * (member.size - len(given))] if member.size else [given]
            packed += map(_bits if member.type == "float" else int, numbers)

        inputs = []
        for member in program.inputs:
            dtype = self._dtype(program, member.type)
            if member.optional and values.get(member.name) is None:
                if dtype not in self._absent:
                    self._absent[dtype] = self.xp.zeros(8, dtype=dtype, device=self.device)
                inputs.append(self._absent[dtype])
            else:
                x = self.cast(values[member.name], dtype)
                inputs.append(x if member.strided else self.runtime.contiguous(x))

        outputs = []
        for member in program.outputs:
            shape = tuple(shapes.get(member.name, (1,)))
            outputs.append((shape if all(shape) else (1,), self._dtype(program, member.type)))
        results = self.runtime.run(program, packed, inputs, outputs, groups, zeroed)
        by_name = {member.name: x for member, x in zip(program.outputs, results, strict=True)}
        return [by_name[name] for name in shapes]

    def _dtype(self, program: Program, kind: str) -> Any:
        return getattr(self.xp, _DTYPE_NAMES.get(kind, program.dtype))


def _bits(x: float) -> int:
    return int(struct.unpack("i", struct.pack("f", x))[0])
