"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("backends/arrayattn_backends/cpu/src")
INCLUDE = Path("backends/arrayattn_backends/include")

# Never -ffast-math: the kernels rely on NaN, infinities and the order of sums.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]

# Only these files may hold newer instructions. The module asks the processor before it calls them.
X86_FLAGS = {
    "isa_avx2.cpp": ["-mavx2", "-mfma"],
    "isa_avx512.cpp": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}


def flags_for(source: str) -> list[str]:
    flags = X86_FLAGS.get(Path(source).name, [])
    if sys.platform == "darwin":  # one command may build for both architectures
        return [word for flag in flags for word in ("-Xarch_x86_64", flag)]
    return flags if platform.machine().lower() in ("x86_64", "amd64") else []


class BuildKernels(build_ext):
    """Compiles the files side by side, each with its own instruction set."""

    def build_extension(self, extension: Extension) -> None:
        compile_together = self.compiler.compile

        def compile_apart(sources, *, extra_postargs, **options):
            def compile_one(source):
                flags = [*extra_postargs, *flags_for(source)]
                return compile_together([source], extra_postargs=flags, **options)[0]

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_apart
        super().build_extension(extension)


KERNELS = Extension(
    "arrayattn_backends.cpu._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.cpp")),
    depends=sorted(path.as_posix() for path in [*SOURCES.glob("*.h"), *INCLUDE.glob("*.h")]),
    include_dirs=[INCLUDE.as_posix()],
    libraries=["dl", "pthread"] if sys.platform == "linux" else [],
    extra_compile_args=FLAGS,
    language="c++",
    optional=True,  # with no compiler, the package runs its portable path
)

if __name__ == "__main__":  # tests/stress/kernels imports the settings above
    setup(
        cmdclass={"build_ext": BuildKernels},
        # The kernels need POSIX and GCC's vector types.
        ext_modules=[] if sys.platform == "win32" else [KERNELS],
    )
