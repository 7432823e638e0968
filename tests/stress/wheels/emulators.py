"""Installs a wheel into its platform's own Python, and runs tests there: under QEMU or Wine."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.stress.installs import PINS, ROOT, run

UNDER_WINE = [
    "tests/cpu",
    "tests/core/test_package.py",
    "tests/core/test_tokenwise.py",
    "tests/core/test_vjp.py",
    "tests/training/test_runs.py",
    "tests/training/test_commands.py",
]
WINE_SETTINGS = {
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",  # Microsoft's C library, and no add-ons
    "KMP_AFFINITY": "disabled",  # torch's OpenMP cannot read the processors' layout here
}

# safetensors, like all that is written in Rust, needs this function. Wine 8 has only its twin.
PROCESS_PRNG = ["-export:ProcessPrng=advapi32.SystemFunction036", "-out:bcryptprimitives.dll"]


def show(*command, cwd, env=None):
    """With no input and a pipe for output, since Wine cannot hand on every kind of file."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=cwd, env=os.environ | (env or {}), **pipes) as child:
        while output := child.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    if child.returncode:
        sys.exit(child.returncode)


def install(packages, platform, folder):
    """With uv, since pip would judge the packages' markers by this machine."""
    where = ["--python-platform", platform, "--python-version", "3.11", "--target", folder]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--only-binary", ":all:", *PINS, *where]
    run(*uv, "--reinstall-package", "arrayattn", *packages, cwd=ROOT)


def test_under_qemu(wheel, prefix, pytest_options):
    """The tests run in the project's own environment, and only their kernel calls are emulated."""
    install([wheel], "aarch64-manylinux_2_28", prefix / "lib/python3.11/site-packages")
    system = prefix / "aarch64-conda-linux-gnu/sysroot"
    python = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", str(system), str(prefix / "bin/python")]
    show(*python, "-I", "-m", "arrayattn", "info", cwd=prefix)
    tests = ["-m", "tests.stress.kernels", "installed", "--python", shlex.join(python)]
    show(ROOT / ".venv/bin/python", *tests, "--cases", "14", *pytest_options, cwd=ROOT)


def test_under_wine(wheel, prefix, pytest_options):
    install([f"{wheel}[train]", "pytest"], "x86_64-pc-windows-msvc", prefix / "Lib/site-packages")
    (prefix / "empty.c").touch()
    zig = partial(run, sys.executable, "-m", "ziglang", cwd=prefix)
    zig("cc", "-target", "x86_64-windows-gnu", "-c", "empty.c", "-o", "empty.o")
    zig("lld-link", "-dll", "-noentry", "empty.o", *PROCESS_PRNG)

    # Outside the checkout, so that only the wheel can be imported. Wine's own folder has a link to
    # the root, which setuptools would follow.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in ("tests", "examples"):
            shutil.copytree(ROOT / name, Path(folder, "copy", name))
        shutil.copy(ROOT / "pyproject.toml", Path(folder, "copy"))
        env = WINE_SETTINGS | {"WINEPREFIX": str(Path(folder, "wine")), "PYTHONPATH": ""}
        wine = partial(show, "wine", cwd=Path(folder, "copy"), env=env)
        wine("winecfg", "-v", "win10")
        wine(prefix / "python.exe", "-m", "arrayattn", "info")
        wine(prefix / "python.exe", "-m", "pytest", "-q", *(pytest_options or UNDER_WINE))
