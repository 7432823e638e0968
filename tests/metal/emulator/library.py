"""One Metal kernel, checked, built for the CPU and run on NumPy's memory."""

import ctypes
import functools
import hashlib
import os

import numpy as np

from tests.emulation import build
from tests.emulation.launch import KernelFaultError, launch, scheduler
from tests.emulation.memory import Guarded
from tests.metal.emulator import checker
from tests.metal.emulator.compiler import CLANG

# MLX puts its utils.h before a kernel's source. This is what of it the sources here rely on.
MLX_PRELUDE = """
#include <metal_stdlib>
using namespace metal;
typedef half float16_t;
typedef bfloat bfloat16_t;
"""

_NUMBERS = {
    "thread_index_in_simdgroup": "threadIdx.x % 32",
    "simdgroup_index_in_threadgroup": "threadIdx.x / 32",
    "thread_position_in_threadgroup": "{threadIdx.x, 0, 0}",
    "threadgroup_position_in_grid": "{blockIdx.x, 0, 0}",
}
_ENTRY = """
extern "C" void entry(const void* argument) {{
    const unsigned long* buffers = static_cast<const unsigned long*>(argument);
    {call};
}}
extern "C" __attribute__((weak)) char __start_threadgroup_memory[], __stop_threadgroup_memory[];
extern "C" char* threadgroup_start() {{ return __start_threadgroup_memory; }}
extern "C" long threadgroup_bytes() {{ return __stop_threadgroup_memory - threadgroup_start(); }}
"""
_FLAGS = ("-O0", "-Wl,-Bsymbolic", "-Wl,-z,start-stop-visibility=hidden")


@functools.cache
def instructions():
    scheduler()
    text = (checker.HERE / "instructions.cpp").read_text()
    return ctypes.CDLL(build.shared_library(text, ("-O2",)), os.RTLD_GLOBAL)


def check_once(text):
    """The walk takes longer than the build, so what has passed is remembered beside the builds."""
    rules = "".join(path.read_text() for path in sorted(checker.HERE.glob("[cs]*.*")))
    passed = build.CACHE / f"{hashlib.sha256((rules + text).encode()).hexdigest()[:24]}.passed"
    if not passed.exists():
        checker.check(text)
        build.CACHE.mkdir(parents=True, exist_ok=True)
        passed.touch()


class Library:
    """`arguments` are a kernel template's, with the types of its buffers among them."""

    def __init__(self, source, name, arguments="", folders=()):
        self.name = name
        text, _, self.parameters = checker.translate(source, name, folders)
        self.buffers = [x for x in self.parameters if x.attribute == "buffer"]
        values = [
            f"Pointer{{buffers[{self.buffers.index(x)}]}}" if x in self.buffers else _NUMBERS[x[2]]
            for x in self.parameters
        ]
        if arguments:
            text += f"template decltype({name}{arguments}) {name}{arguments};\n"
        check_once(text)
        pointer = (
            "struct Pointer { ulong at; template <class T> operator T*() { return (T*)at; } };"
        )
        text += pointer + _ENTRY.format(call=f"{name}{arguments}({', '.join(values)})")
        instructions()
        self.code = ctypes.CDLL(build.shared_library(text, _FLAGS, [checker.HERE], CLANG))
        self.code.threadgroup_start.restype = ctypes.c_void_p
        self.threadgroup_bytes = self.code.threadgroup_bytes()

    def run(self, inputs, outputs, groups, threads, order, zeroed=False):
        """Both map names to arrays. Inputs keep their strides, and outputs are filled in."""
        memory, addresses = {}, {}
        for name, x in inputs.items():
            memory[name], addresses[name] = _placed(x)
            memory[name].forbid_writing()
        for name, x in outputs.items():
            memory[name] = Guarded(x.nbytes)
            addresses[name] = memory[name].bytes.ctypes.data
            if zeroed:
                memory[name].bytes[:] = 0
        table = np.array([addresses[x.name] for x in self.buffers], np.uint64)
        kind = ctypes.c_uint8 * self.threadgroup_bytes
        shared = np.asarray(kind.from_address(self.code.threadgroup_start() or table.ctypes.data))
        launch(self.name, self.code.entry, table.ctypes.data, range(groups), threads, shared, order)
        for name, x in outputs.items():
            if not memory[name].is_intact():
                raise KernelFaultError(f"{self.name} wrote outside {name}")
            x[...] = memory[name].bytes.view(x.dtype).reshape(x.shape)


def _placed(x):
    """Guarded memory that holds x and poison in its gaps, and the address of its first element."""
    low, high = np.lib.array_utils.byte_bounds(x)
    memory, offset = Guarded(high - low), x.ctypes.data - low
    np.ndarray(x.shape, x.dtype, memory.bytes, offset, x.strides)[...] = x
    return memory, memory.bytes.ctypes.data + offset
