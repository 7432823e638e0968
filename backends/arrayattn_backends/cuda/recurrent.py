"""Compiles and launches the recurrent engine's stages, which `gpu` defines."""

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from arrayattn_backends.cuda import programs
from arrayattn_backends.cuda.runtimes import Runtime
from arrayattn_backends.gpu.declarations import Member, members
from arrayattn_backends.gpu.stages import THREADS, Stage
from arrayattn_backends.problems import Array

_CODES = {"long": "q", "int": "i", "uint": "I", "bool": "?"}
_DTYPES = {"float": "float32", "int": "int32"}  # `Data` is that of q


class _Arguments(NamedTuple):
    arrays: list[Member]
    optional: list[str]
    numbers: list[Member]
    layout: struct.Struct  # of the three, in that order, as a C compiler lays them out


@functools.lru_cache(maxsize=1024)
def _arguments(stage: Stage) -> _Arguments:
    arrays, numbers = members(stage.inputs) + members(stage.outputs), members(stage.numbers)
    optional = [x.name for x in arrays if x.optional]
    codes = "".join(f"{x.size or 1}{_CODES[x.type]}" for x in numbers)
    return _Arguments(
        arrays, optional, numbers, struct.Struct(f"{len(arrays)}Q{len(optional)}?{codes}0q")
    )


def source(stage: Stage) -> str:
    arrays, optional, numbers, _ = _arguments(stage)
    types = {"long": "long long", "uint": "unsigned"}
    types["Data"] = "float" if stage.dtype == "float32" else "recurrent::Narrow"
    inputs = members(stage.inputs)
    fields = [f"{'const ' * (x in inputs)}{types.get(x.type, x.type)}* {x.name}" for x in arrays]
    fields += [f"bool has_{name}" for name in optional]
    fields += [
        f"{types.get(x.type, x.type)} {x.name}{f'[{x.size}]' if x.size else ''}" for x in numbers
    ]
    return "\n".join(
        [
            f"#define DTYPE {stage.dtype}\n#define WIDTH 64",
            programs.with_includes("recurrent.cuh"),
            f"struct Call {{ {'; '.join(fields)}; }};",
            f"namespace recurrent {{\n{stage.code}}}",
            f"KERNEL({THREADS}, {stage.resident}) recurrent_{stage.name}(ARGUMENT Call call) {{",
            "    recurrent::run(call);\n}\n",
        ]
    )


class _Module(NamedTuple):
    stage: Stage

    def __str__(self) -> str:
        return f"recurrent_{self.stage.name}"

    def code(self) -> tuple[str, Mapping[str, int]]:
        return source(self.stage), {str(self): 4 * self.stage.shared}


class CudaDevice:
    """That of `like`, which must be current.

    An array may be freed once its last launch is queued: the allocator reuses memory only in the
    stream's order.
    """

    def __init__(self, runtime: Runtime, like: Array) -> None:
        self.runtime, self.like, self.index = runtime, like, runtime.device_index(like)
        self.scans_at_once = 2 * runtime.device(self.index).processors

    def strided(self, x: Array) -> tuple[Array, Sequence[int]]:
        x = self.runtime.resolved(x)
        return x, [stride // x.itemsize for stride in self.runtime.layout(x)[1]]

    def launch(
        self,
        stage: Stage,
        blocks: int,
        values: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> Sequence[Array]:
        runtime, (arrays, optional, numbers, layout) = self.runtime, _arguments(stage)
        outputs = {
            x.name: runtime.empty(shapes[x.name], self.like, _DTYPES.get(x.type))
            for x in arrays
            if x.name in shapes
        }
        given = (outputs.get(x.name, values.get(x.name)) for x in arrays)
        fields = [0 if x is None else runtime.layout(x)[0] for x in given]
        fields += [values.get(name) is not None for name in optional]
        for x in numbers:
            fields += values[x.name] if x.size else [values[x.name]]
        module = _Module(stage)
        runtime.launch(module, self.index, str(module), blocks, THREADS, layout.pack(*fields))
        return [outputs[name] for name in shapes]
