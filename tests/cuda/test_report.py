"""The GPU report's own code. The times seen here are the emulator's, and are thrown away."""

import time

import pytest
import torch

from asv_benchmarks import gpu_report, gpu_targets
from asv_benchmarks.benchmarks._libraries import Torch

TINY = gpu_targets.Targets(Torch(), (1, 2, 20, 8), (1, 2, 20, 8), seconds=0, calls=1)


@pytest.mark.parametrize(("name", "count"), [("flash", 2), ("agf", 1), ("dense", 2)])
def test_each_benchmark_checks_and_then_runs_the_kernels(gpu, monkeypatch, name, count):
    assert name in gpu_report.BENCHMARKS
    monkeypatch.setattr(torch, "compile", lambda function: function)
    assert len([str(result) for result in getattr(TINY, name)()]) == count
    assert gpu.cupy.launches

    gpu.cupy.pick_blocks = lambda name, blocks: blocks[1:] if "ward" in name else blocks[:-1]
    with pytest.raises((SystemExit, AssertionError), match=r"Not timed|illegal"):
        list(getattr(TINY, name)())


def test_a_step_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(gpu_report, "_GRACE_SECONDS", 0.1)
    code = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    outcome = gpu_report.python(["-c", code], deadline=time.monotonic() + 0.5)
    assert not outcome.passed
    assert outcome.text.endswith("OUT OF TIME")


def test_a_failed_step_fails_the_report_and_the_rest_still_run(monkeypatch, tmp_path):
    def python(arguments, deadline, threads=None):
        if "--collect-only" in arguments:
            return gpu_report.Outcome(True, "tests/a.py::one\ntests/a.py::two\n2 tests")
        return gpu_report.Outcome("tests/a.py::two" not in arguments, " ".join(arguments))

    monkeypatch.setattr(gpu_report, "python", python)
    assert not gpu_report.write_report(tmp_path / "report.md", 60)
    report = (tmp_path / "report.md").read_text()
    assert "Tests: FAILED" in report
    assert report.count("tests/a.py::one") == report.count("tests/a.py::two") == 1
    assert "Benchmark dense: ok" in report
