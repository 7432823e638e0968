"""The command line, in this process where that is enough."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from arrayattn import __main__
from arrayattn._cli import agreement, main
from arrayattn.training import load
from arrayattn.training._folders import RunFolder
from tests.processes import LOOPBACK, START_METHOD, printed_by, started
from tests.training.samples import (
    SMALL_FLAGS,
    TEXT,
    bars,
    same_weights,
    table,
    waves,
    write_csv,
    write_ts,
)

ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
}


def test_text(command):
    Path("a.txt").write_bytes(TEXT)
    out = command(f"train text --train a.txt --test a.txt --length 8 --seed 2 {SMALL_FLAGS}")
    run = "runs/text-a-sc-rfa-seed2"
    assert run in out
    Image.open(f"{run}/loss.png").verify()
    metrics = json.loads(Path(run, "metrics.json").read_text())
    assert list(metrics["test_bits_per_byte"]) == ["8", "16", "32", "64"]
    assert json.loads(command(f"eval {run} --device cpu")).items() <= metrics.items()
    longer = json.loads(command(f"eval {run} a.txt --eval-lengths 100,200 --swap-rate 0"))
    assert list(longer["test_perplexity"]) == ["100", "200"]
    assert len(table(command(f"predict {run} a.txt"))) == 10
    assert command(f"generate {run} --prompt fox --count 5 --top-k 3").startswith("fox")
    assert "epsilon: not an option" in command(f"eval {run} --epsilon 1", status=1)
    Path("a.txt").write_bytes(TEXT[1:])
    assert "a.txt has changed" in command(f"eval {run}", status=1)


def test_series_with_awkward_labels_and_paths(command, no_plots):
    write_ts(Path(), ("=1+1", "../[red]"), "[red]$x^$.ts")
    out = command(
        f"compare series --train [red]$x^$.ts --attention agf,rope --seeds 1 {SMALL_FLAGS}"
    )
    assert "compare-series-[red]$x^$" in out
    run = "runs/compare-series-[red]$x^$/rope/seed1"
    rows = table(command(f"predict {run} --data [red]$x^$.ts"))
    assert len(rows) == 20
    assert {row["label"] for row in rows} <= {"'=1+1", "../[red]"}
    assert "only text models" in command(f"generate {run}", status=1)


def test_forecast(command, no_plots):
    times, values = waves(100)
    dates = np.datetime64("2024-01-01T00:00") + (60 * times).astype("timedelta64[m]")
    rows = [f"{date},{x},{y}" for date, (x, y) in zip(dates, values, strict=True)]
    Path("a.csv").write_text("\n".join(["when,x,y", *rows]))
    assert "persistence_mse" in command(
        f"train forecast --data a.csv --length 8 --out r {SMALL_FLAGS}"
    )
    Path("b.csv").write_text("\n".join(["when,y,x", "2024-05-01,50,0", "2024-05-01 01:00,,"]))
    command("predict r b.csv --out ahead.csv")
    (row,) = table(Path("ahead.csv").read_text())
    assert np.datetime64(row["time"]) == np.datetime64("2024-05-01T01:00")
    assert abs(float(row["x"])) < 5 < 40 < float(row["y"])
    assert "already exists" in command("predict r b.csv --out a.csv", status=1)


def test_images(command, no_plots):
    pixels, labels = bars()
    np.savez("a.npz", x_train=pixels, y_train=labels, x_test=pixels[:7], y_test=labels[:7])
    command(f"train images --data a.npz --attention rpc --out r {SMALL_FLAGS}")
    assert json.loads(command("eval r --pgd-steps 1"))["scored_cases"] == 7
    Image.fromarray(pixels[0]).convert("RGB").save("one.png")
    (row,) = table(command("predict r one.png"))
    assert row == table(command("predict r"))[0] | {
        "case": "one.png",
        "probability": row["probability"],
    }
    assert "cannot apply" in command("train images --data a.npz --test-share 0.5", status=1)


def test_reading_options_can_suit_another_file(command, no_plots):
    Path("a.csv").write_text("dna,species\n" + "ACG,cat\nTT,dog\n" * 5)
    columns = "--text-column dna --label-column species --characters"
    command(f"train series --train a.csv {columns} --out tokens {SMALL_FLAGS}")
    Path("b.csv").write_text("dna\nGA\n")
    assert len(table(command("predict tokens b.csv"))) == 1
    # Another column must never stand in for the labels that were named.
    Path("c.csv").write_text("dna,label\nGA,cat\n")
    assert "species" in command("eval tokens c.csv", status=1)
    for use in ("eval", "predict"):
        assert "specis" in command(f"{use} tokens c.csv --label-column specis", status=1)

    np.savez("a.npz", x=np.arange(40).reshape(10, 1, 4), y=["a", "b"] * 5)
    command(f"train series --train a.npz --channels-first --out numbers {SMALL_FLAGS}")
    assert len(table(command(f"predict numbers {write_ts(Path())} --no-channels-first"))) == 20


@pytest.mark.parametrize("line", ["--vers", "info --che", "demo --ste 1", "train text --ste 1"])
def test_flags_cannot_be_abbreviated(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


@pytest.mark.parametrize("line", ["train text", "compare forecast", "eval", "generate", "demo"])
def test_help(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*line.split(), "--help"])
    assert f"usage: arrayattn {line}" in capsys.readouterr().out


@pytest.fixture
def quick_agreement(monkeypatch):
    monkeypatch.setattr(agreement, "SHAPE", (1, 2, 9, 8))
    monkeypatch.setattr(agreement, "_LEAST_SECONDS", 0)


def test_demo(command, monkeypatch, quick_agreement):
    monkeypatch.setattr(
        agreement, "_backends", lambda: {"numpy": np.asarray, "torch": torch.tensor}
    )
    Path("a.txt").write_bytes(TEXT * 4)
    out = command("demo a.txt --steps 2")
    for expected in ("All of them agree", "SC-RFA attention runs on the", "1024 bytes (8×)"):
        assert expected in out
    assert "xp.tanh(pair.score / cap)\n\n   It runs on the cpu path (fused)" in out
    assert "q @ state\n\n   It runs on the cpu path (fused)" in out
    Image.open("runs/demo.png").verify()
    assert "does not exist" in command("demo b.txt", status=1)


def test_the_demo_notices_a_wrong_backend(monkeypatch, quick_agreement):
    monkeypatch.setattr(agreement, "_backends", lambda: {"wrong": lambda x: 1.01 * x})
    assert all(result.error > result.tolerance for result in agreement.measure())


def test_info_fails_when_a_check_does(command, monkeypatch, capsys):
    monkeypatch.setattr("arrayattn._cli.info.survey", lambda: [("numpy", "fine")])
    checks = [("one", lambda: None)]
    monkeypatch.setattr("arrayattn._cli.checks.all_checks", lambda: checks)
    assert "one: ok" in command("info --check")
    # This check fails with all that was printed before it ran.
    checks.append(("two", lambda: capsys.readouterr().out.splitlines()[-1]))
    assert main(["info", "--check"]) == 1
    assert capsys.readouterr().out == "FAILED: two: \n"


def test_with_numpy_alone_info_works_and_the_rest_name_the_extra():
    script = """if True:
        import sys
        for name in "torch mlx cupy jax rich pydantic matplotlib PIL safetensors".split():
            sys.modules[name] = None
        from arrayattn._cli import main
        assert main(["info", "--check"]) == 0
        assert main(["demo"]) == main(["train", "text"]) == 1
    """
    done = subprocess.run(
        [sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "not installed" in done.stdout
    assert done.stderr.count("'train' extra") == 2


def test_a_pipe_gets_every_letter_and_may_close_early():
    script = """if True:
        from arrayattn._cli import info, main
        def run(check):
            while True:
                print("\\u4e2d")
        info.run = run
        raise SystemExit(main(["info"]))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=ENVIRONMENT, **pipes) as process:
        line = process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert line.decode().strip() == "中"


def test_a_killed_run_resumes(command, no_plots):
    write_ts(Path())
    line = f"train series --train a.ts {SMALL_FLAGS} --layers 1 --steps 150"
    script = "import runpy; runpy.run_module('arrayattn', run_name='__main__')"
    cut = RunFolder("cut")
    with started(script, *line.split(), "--checkpoint-every", "1", "--out", "cut") as process:
        while not cut.has("checkpoint.safetensors") or len(cut.checkpoint()["losses"]) < 3:
            assert process.is_alive()
            time.sleep(0.01)
    assert len(cut.checkpoint()["losses"]) < 150
    command(f"{line} --out cut --resume")
    command(f"{line} --out whole")
    assert same_weights(load("cut"), load("whole"))


@pytest.mark.skipif(sys.platform == "win32", reason="it names a loopback device")
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(["--start-method", START_METHOD, "--run-path", __main__.__file__], id="path"),
        pytest.param(["-m", "arrayattn"], id="module", marks=pytest.mark.exhaustive),
    ],
)
def test_two_processes_match_one_at_the_same_global_batch(command, no_plots, program):
    write_csv(Path())
    # Missing targets and an odd batch give the processes unequal shares.
    line = f"train forecast --data a.csv --length 8 --attention sc-rfa/agf {SMALL_FLAGS} --batch 7"
    line += " --clip 1000"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = "import arrayattn.training, torch.distributed.run as run; run.main()"
    place = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    arguments = *place, *program, *f"{line} --accumulate 2 --out two".split()
    environment = ENVIRONMENT | LOOPBACK | {"OMP_NUM_THREADS": "1"}
    assert printed_by(torchrun, *arguments, **environment).count("The model") == 1
    command(f"{line} --out one")
    one, two = (RunFolder(name).checkpoint() for name in ("one", "two"))
    torch.testing.assert_close(two["losses"], one["losses"], rtol=1e-4, atol=0)
    # Adam hides a gradient's scale from the weights, so look at its running mean too.
    moment = "optimiser.head.weight.exp_avg"
    torch.testing.assert_close(two[moment], one[moment], rtol=1e-3, atol=1e-6)
    assert load("two").metrics["test_mse"] == pytest.approx(load("one").metrics["test_mse"], 1e-4)
