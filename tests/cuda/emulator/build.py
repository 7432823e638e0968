"""Builds CUDA source with the host's C++ compiler, and keeps the results by content."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE / "__pycache__" / "builds"
COMPILER = shutil.which("g++") or shutil.which("clang++")
ABSENCE = None if sys.platform == "linux" and COMPILER else "the emulator needs Linux and g++"

_COMMON = ("-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-exceptions")
_FOR_KERNELS = (
    "-Og",
    "-Wl,-Bsymbolic",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
)
_ENTRY = re.compile(r"^KERNEL\((\w+(?: \* \w+)?),.*\) (\w+)\(ARGUMENT (\w+) ", re.MULTILINE)


def _build(text, flags):
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    digest = hashlib.sha256(repr((COMPILER, flags, headers, text)).encode()).hexdigest()
    path = CACHE / f"{digest[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder, path.name)
            command = [COMPILER, *_COMMON, *flags, f"-I{HERE}", "-xc++", "-", "-o", built]
            done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
            os.replace(built, path)
    return str(path)


@functools.cache
def scheduler():
    # One file, so that it can undefine _FORTIFY_SOURCE before any header.
    text = "".join((HERE / name).read_text() for name in ("scheduler.cpp", "instructions.cpp"))
    flags = ("-O2", "-fcf-protection=none") if os.uname().machine == "x86_64" else ("-O2",)
    library = ctypes.CDLL(_build(text, (*flags, "-fno-semantic-interposition")), os.RTLD_GLOBAL)
    pointer, long, int_ = ctypes.c_void_p, ctypes.c_long, ctypes.c_int
    library.emulated_launch.argtypes = [pointer, pointer, pointer, long, int_, pointer, long, int_]
    library.emulated_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def program(source):
    """The source as it is, with each kernel's entry point, argument size and most threads."""
    entries = [
        f'extern "C" void call_{name}(const void* a) {{ {name}(*(const {structure}*)a); }}\n'
        f"int limits_{name}[2] = {{sizeof({structure}), {threads}}};\n"
        for threads, name, structure in _ENTRY.findall(source)
    ]
    scheduler()
    return ctypes.CDLL(_build("\n".join(['#include "device.h"', source, *entries]), _FOR_KERNELS))
