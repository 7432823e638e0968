"""Builds CUDA source with the host's C++ compiler."""

import ctypes
import functools
import os
import re
from pathlib import Path

from tests.emulation.build import shared_library
from tests.emulation.launch import scheduler

HERE = Path(__file__).parent
_FOR_KERNELS = (
    "-Og",
    "-nostdlib",  # Python has loaded the C library, and linking to it takes a sixth of the time
    "-fno-asynchronous-unwind-tables",
    "-Wl,-Bsymbolic",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
)
_ENTRY = re.compile(r"^KERNEL\((\w+(?: \* \w+)?),.*\) (\w+)\(ARGUMENT (\w+) ", re.MULTILINE)


@functools.cache
def instructions():
    scheduler()
    text = (HERE / "instructions.cpp").read_text()
    path = shared_library(text, ("-O2", "-fno-semantic-interposition"), [HERE])
    return ctypes.CDLL(path, os.RTLD_GLOBAL)


@functools.cache
def program(source):
    """The source as it is, with each kernel's entry point, argument size and most threads."""
    entries = [
        f'extern "C" void call_{name}(const void* a) {{ {name}(*(const {structure}*)a); }}\n'
        f"int limits_{name}[2] = {{sizeof({structure}), {threads}}};\n"
        for threads, name, structure in _ENTRY.findall(source)
    ]
    instructions()
    text = "\n".join(['#include "device.h"', source, *entries])
    return ctypes.CDLL(shared_library(text, _FOR_KERNELS, [HERE]))
