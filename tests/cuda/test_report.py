"""The GPU report's own code. The times seen here are the emulator's, and are thrown away."""

import time
import zipfile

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


@pytest.mark.exhaustive
def test_gated_deltanet_is_checked_and_then_timed_against_its_peers(gpu):
    tiny = TINY._replace(delta_shape=(1, 2, 20, 8), long_delta_shape=(1, 1, 40, 8))
    assert [x.limit for x in tiny.delta()] == [0.3, 0.2]
    assert {"delta", "fla"} < set(gpu_report.BENCHMARKS)

    gpu.cupy.pick_blocks = lambda name, blocks: blocks[:-1] if "pull" in name else blocks
    with pytest.raises(SystemExit, match="Not timed"):
        list(tiny.delta())


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_local_rules_are_checked_and_then_timed_against_their_peers(gpu, monkeypatch):
    tiny = TINY._replace(local_shape=(1, 1, 70, 16))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr("arrayattn_backends.skipping.device.fewest_keys", lambda _: 0)
    assert [x.limit for x in (*tiny.local(), *tiny.flex())] == [0.3] * 4 + [1.0] * 2
    assert "list_tiles" in {x.name for x in gpu.cupy.launches}
    assert {"local", "flex"} < set(gpu_report.BENCHMARKS)

    gpu.cupy.pick_blocks = lambda name, blocks: blocks[:-1] if "key_" in name else blocks
    with pytest.raises(SystemExit, match="Not timed"):
        list(tiny.local())


def test_a_step_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(gpu_report, "_GRACE_SECONDS", 0.1)
    code = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    outcome = gpu_report.python(["-c", code], deadline=time.monotonic() + 0.5)
    assert not outcome.passed
    assert outcome.text.endswith("OUT OF TIME")


def test_no_step_starts_after_the_deadline(monkeypatch):
    monkeypatch.delattr(gpu_report.subprocess, "Popen")
    assert gpu_report.python(["-c", ""], deadline=time.monotonic()) == (False, "OUT OF TIME")


def test_a_failed_step_fails_the_report_and_the_rest_still_run(monkeypatch, tmp_path):
    def python(arguments, deadline, threads=None):
        if "--collect-only" in arguments:
            file = "tests/cuda/a.py" if "tests/cuda" in arguments else "tests/b.py"
            return gpu_report.Outcome(True, f"{file}::one\n{file}::two\nSKIPPED [1] needs that")
        return gpu_report.Outcome("tests/cuda/a.py::two" not in arguments, " ".join(arguments))

    monkeypatch.setattr(gpu_report, "python", python)
    assert not gpu_report.write_report(tmp_path / "report.md", 60, "")
    report = (tmp_path / "report.md").read_text()
    assert report.count("tests/cuda/a.py::one") == report.count("tests/b.py::two") == 1
    assert "needs that" in report
    assert report.count("run_checks(") == gpu_report._workers()
    steps = ["kernels' tests: FAILED", "Benchmark dense: ok", "other tests: ok"]
    assert sorted(steps, key=report.index) == steps


def test_only_missing_pure_python_packages_come_from_wheels(tmp_path):
    wheels = {"absent": "py3-none-any", "pytest": "py3-none-any", "native": "cp311-abi3-linux"}
    for name, tags in wheels.items():
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tags}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    gpu_report.unpack_missing(tmp_path, tmp_path / "unpacked")
    assert [path.name for path in (tmp_path / "unpacked").iterdir()] == ["absent.py"]


def test_only_a_missing_package_turns_a_failure_into_a_skip(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "conftest.py").write_text("import absent_one")
    (tmp_path / "test_file.py").write_text("import absent_two")
    (tmp_path / "test_calls.py").write_text(
        "def test_absent(): import absent_three\ndef test_broken(): import json.absent"
    )
    arguments = ["-m", "pytest", "-q", "-rs", "-p", "tests.missing_extras", str(tmp_path)]
    text = gpu_report.python(arguments, time.monotonic() + 120).text
    assert "1 failed, 3 skipped" in text
    assert all(f"needs absent_{name}, which" in text for name in ("one", "two", "three"))
