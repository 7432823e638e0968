"""Compiles a program with NVRTC, which needs no GPU and no driver."""

import re
from typing import NamedTuple

from cuda.bindings import nvrtc

from arrayattn_backends.cuda import programs

# CuPy adds the first two to every compilation.
OPTIONS = ("-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v")
REPORT = re.compile(
    r"Function properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
    r"(\d+) bytes spill loads.*?Used (\d+) registers",
    re.DOTALL,
)


class Usage(NamedTuple):
    stack: int
    spill_stores: int
    spill_loads: int
    registers: int


class Compiled(NamedTuple):
    cubin: bytes
    log: str

    @property
    def usage(self):
        return {name: Usage(*map(int, rest)) for name, *rest in REPORT.findall(self.log)}


def _read(handle, size_of, read):
    buffer = b" " * size_of(handle)[1]
    read(handle, buffer)
    return buffer


def compile_source(source, architecture):
    options = [x.encode() for x in (*programs.OPTIONS, *OPTIONS, f"-arch={architecture}")]
    _, handle = nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = _read(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
        return Compiled(_read(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
