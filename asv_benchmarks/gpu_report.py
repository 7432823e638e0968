"""Test and time the CUDA kernels, and write one report. It needs no network and no installation.

    python asv_benchmarks/gpu_report.py [--output gpu_report.md] [--minutes 8]

Each step runs in processes of its own with a time limit, so a fault or a hang in one step still
leaves a report of all. The exit status is 0 only if every step ended well and met its targets.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BENCHMARKS = ("flash", "agf", "dense")
_PYTEST = ("-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider")
_MOST_WORKERS = 8  # each holds a CUDA context
_TESTS_END = 0.65  # of the whole time
_GRACE_SECONDS = 5


class Outcome(NamedTuple):
    passed: bool
    text: str


def python(arguments: Sequence[str], deadline: float, threads: int | None = None) -> Outcome:
    paths = [str(ROOT), str(ROOT / "backends"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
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


def run_tests(deadline: float) -> Outcome:
    """Deal the tests out to several processes: most of their time goes on CuPy's compiling."""
    listing = python([*_PYTEST, "--collect-only"], deadline)
    lines = listing.text.splitlines()
    names = [line for line in lines if line.startswith("tests/") and "::" in line]
    if not names:
        return Outcome(False, f"No GPU test was collected.\n{listing.text}")
    workers = min(_MOST_WORKERS, os.cpu_count() or 1, len(names))

    def run_share(worker: int) -> Outcome:
        share = names[worker::workers]
        return python([*_PYTEST, "--tb=line", "-rfEs", *share], deadline, threads=1)

    with ThreadPoolExecutor(workers) as pool:
        outcomes = list(pool.map(run_share, range(workers)))
    if not listing.passed:
        errors = [line for line in lines if line not in names]
        outcomes.append(Outcome(False, "\n".join(errors)))
    texts = [f"{len(names)} tests in {workers} processes", *(o.text for o in outcomes)]
    return Outcome(all(o.passed for o in outcomes), "\n".join(texts))


def write_report(output: Path, seconds: float) -> bool:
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

    tests_end, end = start + _TESTS_END * seconds, start + seconds - 2 * _GRACE_SECONDS
    measure = ["-m", "asv_benchmarks.gpu_targets"]
    if not record("Device", python([*measure, "device"], tests_end)):
        return False
    with ThreadPoolExecutor(1) as pool:
        checks = pool.submit(python, ["-m", "arrayattn", "info", "--check"], tests_end, 1)
        tests = run_tests(tests_end)
        record("First-use checks", checks.result())
    record("Tests", tests)
    for name in BENCHMARKS:
        record(f"Benchmark {name}", python([*measure, name], end))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--minutes", type=float, default=8.0, help="the limit for the whole run")
    options = parser.parse_args()
    passed = write_report(options.output, 60 * options.minutes)
    print(f"The report is in {options.output}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
