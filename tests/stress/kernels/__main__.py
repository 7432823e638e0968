"""Runs the CPU kernels' tests on a build of their own: under sanitizers, or for Arm under qemu.

The kernels run in a program with no Python in it, so all of it is instrumented and it can be
cross-built. There every array has its exact extent, results start as NaN, and some calls come from
several callers at once. The target `installed` tests another Python's extension instead. Run this
from the repository's root; other arguments go to pytest.
"""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.stress.kernels.bridge import Bridge
from tests.stress.kernels.build import HERE, TARGETS, build

TESTS = (
    "tests/cpu/test_random_calls.py",
    "tests/cpu/test_rules.py",
    "tests/cpu/test_sixteen_bits.py",
    "tests/cpu/test_decoding.py",
    "tests/cpu/test_packed_factors.py",
    "tests/cpu/test_recurrent.py",
    "tests/cpu/test_tokenwise.py",
    "tests/cpu/test_tiles.py",
    "tests/cpu/test_far_field.py",
    "tests/cpu/test_threads.py::test_any_number_of_threads_is_right_and_repeats",
)
# A changed program may read scratch that nothing wrote, and only this build fills that.
ADDRESS_TESTS = ("tests/cpu/test_programs.py", "tests/cpu/test_step_programs.py")


def build_runner(name, compiler):
    """The command that runs it."""
    target = TARGETS[name]._replace(compiler=compiler or TARGETS[name].compiler)
    emulator = target.emulator.split()
    for program in (shlex.split(target.compiler)[0], *emulator):
        if not shutil.which(program):
            sys.exit(f"{program} is missing. On Debian or Ubuntu: apt install {target.packages}")
    return [*emulator, build(target, Path("build/kernels", name))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("target", choices=[*TARGETS, "installed"])
    parser.add_argument("--python", help="for `installed`: a command, such as a Python under qemu")
    parser.add_argument("--seed", type=int, default=0, help="of the first random call")
    parser.add_argument("--cases", type=int, default=200, help="the number of random calls")
    parser.add_argument("--compiler", help="a command, such as clang++")
    options, pytest_options = parser.parse_known_args()

    if options.target == "installed":
        runner = [*shlex.split(options.python), "-I", HERE / "installed.py"]
    else:
        runner = build_runner(options.target, options.compiler)

    os.environ["ARRAYATTN_TEST_SEEDS"] = f"{options.seed}:{options.seed + options.cases}"
    os.environ.setdefault("TSAN_OPTIONS", "halt_on_error=1")
    os.environ.setdefault("UBSAN_OPTIONS", "print_stacktrace=1")
    bridge = Bridge(runner, options.seed)
    bridge.install()
    tests = TESTS + (ADDRESS_TESTS if options.target == "address" else ())
    failed = pytest.main(["-q", "--exitfirst", *tests, *pytest_options])
    print(f"{options.target}: {bridge.calls} calls on {', '.join(bridge.instruction_sets)}")
    if not bridge.calls:
        sys.exit("no test reached the runner")
    sys.exit(failed or bridge.close())


if __name__ == "__main__":
    main()
