"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import platform
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError
from setuptools.modified import newer_group

SOURCES = Path("backends/arrayattn_backends/cpu/src")

# Never -ffast-math: the kernels rely on NaN, infinities and the order of sums.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]

# Each *_kernels.cpp is compiled once for each instruction set, in the order of `InstructionSet` in
# calls.h. No other file may hold newer instructions: the module asks the processor first.
X86_FLAGS = [
    [],
    ["-mavx2", "-mfma"],
    ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
]

# `make wheels` names a wheel's platform, and a folder that holds a Python for it.
WHEEL = os.environ.get("ARRAYATTN_WHEEL")
PREFIX = Path(os.environ.get("ARRAYATTN_WHEEL_PREFIX", sys.base_prefix))
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class Target(NamedTuple):
    """How to build for a platform with no help from the machine's own compiler."""

    machine: str
    compiler: list[str]
    linking: list[str]
    headers: Path = PREFIX / "include/python3.11"
    suffix: str = ".abi3.so"


def zig(triple: str) -> list[str]:
    """Clang, with the libraries of every system. It links its C++ library statically."""
    return [sys.executable, "-m", "ziglang", "c++", "-target", triple]


FOR_MACOS = ["-Wl,-undefined,dynamic_lookup", "-Wl,-dead_strip"]
TARGETS = {
    # The kernels are tuned with GCC. This one links against glibc 2.28.
    "manylinux_2_28_x86_64": Target(
        "x86_64",
        [str(PREFIX / "bin/x86_64-conda-linux-gnu-g++")],
        ["-pthread", "-ldl", "-static-libstdc++", "-Wl,--exclude-libs,ALL"],
    ),
    "manylinux_2_28_aarch64": Target("aarch64", zig("aarch64-linux-gnu.2.28"), []),
    "macosx_11_0_arm64": Target("aarch64", zig("aarch64-macos.11.0"), FOR_MACOS),
    "macosx_11_0_x86_64": Target("x86_64", zig("x86_64-macos.11.0"), FOR_MACOS),
    "win_amd64": Target(
        "x86_64",
        zig("x86_64-windows-gnu"),
        [str(PREFIX / "libs/python3.lib")],
        PREFIX / "include",
        ".pyd",
    ),
}

# Visual Studio lacks GCC's vector types, so a source install on Windows builds as the wheel does.
ON_WINDOWS = sysconfig.get_platform() == "win-amd64" and HAS_STABLE_ABI
TARGET = TARGETS[WHEEL or "win_amd64"] if WHEEL or ON_WINDOWS else None

OWN_MACHINE = "any Mac" if sys.platform == "darwin" else platform.machine().lower()


def units(sources: list[str], machine: str = OWN_MACHINE) -> list[tuple[str, int, list[str]]]:
    """Each compilation: its source, the number of its instruction set, and its own flags."""
    found = [(source, 0, []) for source in sources if not source.endswith("_kernels.cpp")]
    for number, flags in enumerate(X86_FLAGS):
        if machine == "any Mac":  # one command may build for both architectures
            flags = [word for flag in flags for word in ("-Xarch_x86_64", flag)]
        elif machine not in ("x86_64", "amd64"):
            flags = []
        flags = [f"-DARRAYATTN_SET={number}", *flags]
        found += [(source, number, flags) for source in sources if source.endswith("_kernels.cpp")]
    return found[::-1]  # the slowest first


def side_by_side(compile_one, units: list[tuple[str, int, list[str]]]) -> list[str]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, *zip(*units, strict=True)))


class BuildKernels(build_ext):
    """With the machine's own compiler, and each file's own instruction set."""

    def build_extension(self, extension: Extension) -> None:
        compile_together = self.compiler.compile

        def compile_apart(sources, *, output_dir, extra_postargs, **options):
            def compile_one(source, number, flags):
                folder, flags = os.path.join(output_dir, f"set{number}"), extra_postargs + flags
                flags += ["-O0"] if self.debug else []
                return compile_together([source], folder, extra_postargs=flags, **options)[0]

            objects = side_by_side(compile_one, units(sources))
            # Unoptimised files share inline functions, so the plainest set must be linked first.
            return sorted(objects) if self.debug else objects

        self.compiler.compile = compile_apart
        super().build_extension(extension)


class BuildKernelsForTarget(build_ext):
    """With TARGET's compiler, and none of the settings of the Python that runs the build."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + TARGET.suffix

    def build_extension(self, extension: Extension) -> None:
        result = Path(self.get_ext_fullpath(extension.name))
        self.mkpath(self.build_temp)
        self.mkpath(str(result.parent))
        # Apart from the package, since a linker for Windows leaves other files beside its result.
        linked = os.path.join(self.build_temp, result.name)
        if self.force or newer_group([*extension.sources, *extension.depends, __file__], linked):
            self.compile_and_link(extension, linked)
        self.copy_file(linked, str(result))

    def compile_and_link(self, extension: Extension, linked: str) -> None:
        flags = ["-fPIC", "-fwrapv", "-DNDEBUG", *FLAGS]  # a local build has these from Python
        flags += ["-O0"] if self.debug else []
        flags += [f"-D{name}={value}" for name, value in extension.define_macros]
        compiler = os.environ.get("ARRAYATTN_WHEEL_COMPILER", "").split() or TARGET.compiler

        def run(*arguments: str) -> None:
            try:
                subprocess.run([*compiler, *flags, *arguments], check=True)
            except subprocess.CalledProcessError as error:
                raise CompileError(error) from None

        def compile_one(source, number, own_flags):
            compiled = os.path.join(self.build_temp, f"{Path(source).stem}{number}.o")
            run(*own_flags, f"-I{TARGET.headers}", "-c", source, "-o", compiled)
            return compiled

        objects = side_by_side(compile_one, units(extension.sources, TARGET.machine))
        run("-shared", "-s", *objects, *TARGET.linking, "-o", linked)


KERNELS = Extension(
    "arrayattn_backends.cpu._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
    libraries=["dl", "pthread"] if sys.platform == "linux" else [],
    extra_compile_args=FLAGS,
    language="c++",
    optional=not WHEEL,  # with no compiler, a source install runs the portable path, and says so
)

if __name__ == "__main__":  # tests/stress/kernels imports the settings above
    wheel_options = {
        "build": {"build_base": f"build/{WHEEL}"},
        "bdist_wheel": {"plat_name": WHEEL, "py_limited_api": "cp311"},
    }
    setup(
        cmdclass={"build_ext": BuildKernelsForTarget if TARGET else BuildKernels},
        ext_modules=[KERNELS],
        options=wheel_options if WHEEL else {},
    )
