"""Test and time the CUDA kernels, or on a Mac the Metal ones, and write one report.

    python asv_benchmarks/gpu_report.py [--output gpu_report.md] [--minutes 8] [--wheels FOLDER]

It needs no network and no installation.
Each step runs in processes of its own with a time limit, so a fault or a hang in one step still
leaves a report of all. The kernels' tests run first. The benchmarks follow, with the peers that
are slow to compile last, so that the limit cuts those. The exit status is 0 only if every step
ended well and met its targets.
"""

import argparse
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BENCHMARKS = ("delta", "local", "flash", "agf", "flex", "fla", "dense")
_PYTEST = (
    "-m",
    "pytest",
    "-q",
    "-m",
    "gpu and not exhaustive",
    "-p",
    "no:cacheprovider",
    "-p",
    "tests.missing_extras",
)
_CHECKS = "from arrayattn._cli.info import run_checks; raise SystemExit(run_checks({}, {}))"
_MOST_WORKERS = 8  # for the tests, and for the checks beside them; each holds a CUDA context
# Shares of the whole time.
_KERNEL_TESTS_END, _LONGEST_BENCHMARK = 0.35, 0.3
_GRACE_SECONDS = 5


class Outcome(NamedTuple):
    passed: bool
    text: str


def steps() -> tuple[str, str, Sequence[str]]:
    """The folder of this GPU's own tests, the module of their targets, and its benchmarks."""
    if sys.platform == "darwin":
        return "tests/metal", "asv_benchmarks.metal_targets", ("delta", "rfa")
    return "tests/cuda", "asv_benchmarks.gpu_targets", BENCHMARKS


def python(arguments: Sequence[str], deadline: float, threads: int | None = None) -> Outcome:
    if time.monotonic() >= deadline:
        return Outcome(False, "OUT OF TIME")
    environment = dict(os.environ)
    if threads:
        environment["OMP_NUM_THREADS"] = environment["OPENBLAS_NUM_THREADS"] = str(threads)
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        in_time = _ends_within(process, deadline - time.monotonic())
        if not in_time:
            process.send_signal(signal.SIGINT)  # pytest then prints what has failed so far
            if not _ends_within(process, _GRACE_SECONDS):
                process.kill()
                process.wait()
        log.seek(0)
        text = log.read().decode(errors="replace")
    return Outcome(in_time and process.returncode == 0, text if in_time else f"{text}\nOUT OF TIME")


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def unpack_missing(wheels: Path, target: Path) -> str:
    """Unpack the pure-Python wheels of packages that are not installed, and say what was done."""
    lines = []
    for wheel in sorted(wheels.glob("*.whl")):
        if any(importlib.metadata.distributions(name=wheel.name.partition("-")[0])):
            lines.append(f"{wheel.name}: left out, since the package is installed")
        elif not wheel.name.endswith("-none-any.whl"):
            lines.append(f"{wheel.name}: left out, since it is not pure Python")
        else:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
            lines.append(f"{wheel.name}: taken")
    return "\n".join(lines) or f"There are no wheels in {wheels}. `make gpu-wheels` fetches them."


def _workers() -> int:
    return min(_MOST_WORKERS, os.cpu_count() or 1)


def _side_by_side(commands: Sequence[Sequence[str]], deadline: float) -> list[Outcome]:
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda arguments: python(arguments, deadline, threads=1), commands))


def run_checks(deadline: float) -> Outcome:
    """Those of `arrayattn info --check`, which one process could not compile in time."""
    shares = [["-c", _CHECKS.format(n, _workers())] for n in range(_workers())]
    outcomes = _side_by_side(shares, deadline)
    return Outcome(all(o.passed for o in outcomes), "\n".join(o.text.strip() for o in outcomes))


def run_tests(selection: Sequence[str], deadline: float) -> Outcome:
    """Deal the tests out to several processes: most of their time goes on CuPy's compiling."""
    listing = python([*_PYTEST, "--collect-only", "-rEs", *selection], deadline)
    lines = listing.text.splitlines()
    names = [line for line in lines if line.startswith("tests/") and "::" in line]
    if not names:
        return Outcome(False, f"No GPU test was collected.\n{listing.text}")
    workers = min(_workers(), len(names))
    shares = [[*_PYTEST, "--tb=line", "-rfEs", *names[n::workers]] for n in range(workers)]
    outcomes = _side_by_side(shares, deadline)
    notes = [line for line in lines if not line.startswith("tests/")]  # files skipped, or broken
    outcomes.append(Outcome(listing.passed, "\n".join(notes)))
    texts = [f"{len(names)} tests in {workers} processes", *(o.text for o in outcomes)]
    return Outcome(all(o.passed for o in outcomes), "\n".join(texts))


def write_report(output: Path, seconds: float, packages: str, rehearse: bool = False) -> bool:
    start = time.monotonic()
    sections, verdicts = ["# arrayattn on a GPU"], []

    def record(title: str, outcome: Outcome) -> bool:
        verdict = "ok" if outcome.passed else "FAILED"
        heading = f"{title}: {verdict}, at {time.monotonic() - start:.0f} s"
        print(heading, flush=True)
        sections.append(f"## {heading}\n\n```\n{outcome.text.strip()}\n```")
        verdicts.append(outcome.passed)
        output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        return outcome.passed

    tests_end, end = start + _KERNEL_TESTS_END * seconds, start + seconds - 2 * _GRACE_SECONDS
    own_tests, targets, benchmarks = steps()
    kernel_tests = [own_tests, "tests/gpu"]
    measure = ["-m", targets]
    record("Wheels", Outcome(True, packages))
    if not record("Device", python([*measure, "device"], tests_end)) and not rehearse:
        return False
    with ThreadPoolExecutor(1) as pool:
        checks = pool.submit(run_checks, tests_end)
        record("The kernels' tests", run_tests(kernel_tests, tests_end))
        record("First-use checks", checks.result())
    for name in benchmarks:
        deadline = min(time.monotonic() + _LONGEST_BENCHMARK * seconds, end)
        record(f"Benchmark {name}", python([*measure, name], deadline))
    record("The other tests", run_tests([f"--ignore={x}" for x in kernel_tests], end))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--minutes", type=float, default=8.0, help="the limit for the whole run")
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / "build" / "wheels", help="for missing packages"
    )
    parser.add_argument("--rehearse", action="store_true", help="carry on if there is no GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as unpacked:
        packages = unpack_missing(options.wheels, Path(unpacked))
        paths = [str(ROOT), str(ROOT / "backends"), os.environ.get("PYTHONPATH", ""), unpacked]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        passed = write_report(options.output, 60 * options.minutes, packages, options.rehearse)
    print(f"The report is in {options.output}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
