"""Counts the instructions that a CUDA sweep runs for one tile, in the machine code for sm_90.

It needs no GPU, only the `nvrtc` extra. A count is not a time: it knows nothing of stalls.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# CuPy adds these to every compilation.
_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
MARKER = 'asm volatile("pmevent 1;");'  # put it in a branch that the count is to take

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(@\S+ )?(\S+?)[ ;](.*)", re.MULTILINE)
_WORK = ("HMMA", "LDGSTS", "PMTRIG")  # products, copies and the marker


class Instruction(NamedTuple):
    name: str
    falls_through: bool
    target: str | None


def compiled(source: str, *options: str) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    from cuda.bindings import nvrtc

    from arrayattn_backends.cuda.programs import OPTIONS

    flags = [x.encode() for x in (*OPTIONS, *_CUPY_OPTIONS, *options)]
    _, handle = nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(flags), flags)
        # NVRTC writes into these. Into bytes of length 1, it would change them for all of Python.
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(handle)[1])
        nvrtc.nvrtcGetProgramLog(handle, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(log.decode())
        code = bytearray(nvrtc.nvrtcGetCUBINSize(handle)[1])
        nvrtc.nvrtcGetCUBIN(handle, code)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
    return code, log.decode()


@functools.cache
def listing(source: str) -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.cubin")
        path.write_bytes(compiled(source, "-arch=sm_90")[0])
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def tile_instructions(text: str, kernel: str) -> list[str]:
    """The names of those on the shortest way round the kernel's loop that does all its work.

    That is the way of a tile with no hidden pair, in which no row's peak rises.
    """
    code, labels = _parsed(text.split(f"\n.text.{kernel}:")[1].split("\n.text.")[0])
    products = [i for i, x in enumerate(code) if x.name.startswith("HMMA")]
    start, end = min(
        (
            (labels[x.target], i)
            for i, x in enumerate(code)
            if x.target and labels[x.target] <= products[0] and i >= products[-1]
        ),
        key=lambda loop: loop[1] - loop[0],
    )

    def cost(way: list[str]) -> tuple[int, int]:
        return -sum(name.startswith(_WORK) for name in way), len(way)

    best: dict[int, list[str]] = {start: []}  # the way to each instruction
    for i in range(start, end):
        if i not in best:
            continue
        name, falls_through, target = code[i]
        way = [*best[i], name]
        for after in [i + 1] * falls_through + ([labels[target]] if target else []):
            if after > i and (after not in best or cost(way) < cost(best[after])):
                best[after] = way
    return [name for name in [*best[end], code[end].name] if not name.startswith("PMTRIG")]


def weighed_count(text: str, kernel: str, rounds: list[int]) -> float:
    """A kernel's instructions, each times the rounds of the loops around it.

    A loop has `rounds[n]` if the lowest of its own marks is `pmevent n`, and otherwise one. If it
    has been partly unrolled, it has that mark several times.
    """
    text = text.split(f"\n.text.{kernel}:")[1].split("\n.text.")[0]
    code, labels = _parsed(text)
    bits = iter(re.findall(r"PMTRIG (\w+)", text))
    marks = {
        i: int(next(bits), 16).bit_length() - 1 for i, x in enumerate(code) if "PMTRIG" in x.name
    }
    weights = [float(i not in marks) for i in range(len(code))]
    ends = {labels[x.target]: i for i, x in enumerate(code) if x.target and labels[x.target] < i}
    for start, end in sorted(ends.items(), key=lambda loop: loop[1] - loop[0]):
        own = [marks.pop(i) for i in range(start, end) if i in marks]
        times = rounds[min(own)] / own.count(min(own)) if own else 1
        weights[start : end + 1] = [x * times for x in weights[start : end + 1]]
    return sum(weights)


def _parsed(text: str) -> tuple[list[Instruction], dict[str, int]]:
    code: list[Instruction] = []
    labels = {}
    for label, guard, name, operands in _LINE.findall(text):
        if label:
            labels[label] = len(code)
            continue
        target = re.search(r"\.L_x_\d+", operands) if name.startswith("BRA") else None
        is_jump = name in ("BRA", "EXIT") and not guard and "," not in operands
        code.append(Instruction(name, not is_jump, target and target[0]))
    return code, labels
