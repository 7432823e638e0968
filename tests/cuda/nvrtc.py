"""Compiles a program with NVRTC, which needs no GPU and no driver."""

import re

from cuda.bindings import nvrtc

from arrayattn_backends.cuda import programs

# CuPy adds the first two to every compilation. Do not add --Ofast-compile to save time: NVRTC keeps
# part of it for later compilations in the process, which then spill.
OPTIONS = ("-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v")
REPORT = re.compile(
    r"Function properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
    r"(\d+) bytes spill loads",
    re.DOTALL,
)


def compile_source(source, architecture):
    """Each kernel's stack frame, spill stores and spill loads, in bytes. A warning is an error."""
    options = [x.encode() for x in (*programs.OPTIONS, *OPTIONS, f"-arch={architecture}")]
    _, handle = nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        buffer = b" " * nvrtc.nvrtcGetProgramLogSize(handle)[1]
        nvrtc.nvrtcGetProgramLog(handle, buffer)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
    log = buffer.decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    assert "warning" not in log, log
    return {name: tuple(map(int, sizes)) for name, *sizes in REPORT.findall(log)}
