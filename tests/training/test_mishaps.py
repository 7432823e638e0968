"""What goes wrong with files and runs, on every task and through every command."""

import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from arrayattn._cli import main
from arrayattn.training import load
from arrayattn.training._folders import CHECKPOINT, RunFolder
from arrayattn.training._readers import limits
from arrayattn.training._tasks import TASKS
from tests.training.samples import (
    FILES,
    SMALL_FLAGS,
    bars,
    contents,
    same_weights,
    table,
    timeless,
    without_plots,
    write_ts,
)

every_task = pytest.mark.parametrize("task", FILES)
OPTIONS = {
    "text": "--length 8 --eval-lengths 8 --eval-limit 64",
    "series": "",
    "forecast": "--length 8 --validation 0",
    "images": "--patch 3 --pgd-steps 1",
}


@pytest.fixture(autouse=True, scope="module")
def no_plots_at_all():
    with (
        without_plots(),
        mock.patch("arrayattn.training._comparison.comparison_figures", return_value=[]),
    ):
        yield


def trainers(task, data, out="new"):
    """A `train` and a `compare` that write the same run, `out/linear/seed0`."""
    shared = f"{task} --train {data} {SMALL_FLAGS} {OPTIONS[task]} --attention linear --layers 1"
    shared += " --checkpoint-every 2"
    return f"train {shared} --out {out}/linear/seed0", f"compare {shared} --seeds 0 --out {out}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For each task, its file and a finished run, which tests must not change."""
    root, runs = tmp_path_factory.mktemp("trained"), {}
    for task in FILES:
        data = FILES[task](root)
        assert main(trainers(task, data, root / task)[0].split()) == 0
        runs[task] = data, root / task / "linear" / "seed0"
    return runs


@pytest.mark.parametrize("task", ["text", "series", "forecast"])
def test_a_file_as_windows_saves_it_is_the_same_data(command, trained, task):
    data, run = trained[task]
    content = data.read_text()
    if task != "text":
        content = "My export\n\n" + content.replace("\n", " \n\n").replace("@data", "@DATA")
    if task == "forecast":
        content = content.replace(",", ";").replace(".", ",")
    Path(data.name).write_text(content, "utf-16", newline="\r\n")
    for line in ("eval", "predict"):
        assert command(f"{line} {run} {data.name}") == command(f"{line} {run} {data}")
    # A comparison takes over the finished run only if the data are the same.
    shutil.copytree(run, "new/linear/seed0")
    command(trainers(task, data.name)[1])
    assert contents(Path("new/linear/seed0")) == contents(run)


def refusals(command, trained, task, bad, *, predict=True):
    """The errors of each command that reads `bad`, none of which may write anything."""
    data, run = trained[task]
    lines = [*trainers(task, bad), *(f"{line} --test {bad}" for line in trainers(task, data))]
    lines += [f"eval {run} {bad} --out new", *[f"predict {run} {bad} --out new"] * predict]
    errors = [command(line, status=1) for line in lines]
    assert not Path("new").exists()
    return errors


@pytest.mark.parametrize(
    ("task", "name", "content", "message", "predict"),
    [
        ("text", "b.txt", "short", "shorter than one window", False),
        ("series", "b.ts", "@dimensions 2\n@data\n1,2", "line 3: @dimensions is 2", True),
        ("series", "b.csv", "text,label\na,0.5\nb,1.25", "regression targets", True),
        ("forecast", "b.csv", "1,2,3\n2,3,4\n3,4,5,6", "line 3: expected 3 cells", True),
        ("images", "b.npz", {"x": bars(2)[0], "y": [0.5, 1]}, "regression targets", True),
    ],
)
def test_unusable_data(command, trained, task, name, content, message, predict):
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        np.savez(name, **content)
    for error in refusals(command, trained, task, name, predict=predict):
        assert message in error
        assert name in error


@pytest.mark.parametrize("task", ["series", "images"])
def test_a_label_that_training_never_saw(command, trained, task):
    np.savez("b.npz", x=bars(2)[0], y=["0", "new"])
    bad = write_ts(Path(), ("a", "new")) if task == "series" else "b.npz"
    data, run = trained[task]
    for line in (*trainers(task, data), f"eval {run}"):
        assert "never saw: ['new']" in command(f"{line} --test {bad}", status=1)
    assert not Path("new").exists()
    assert table(command(f"predict {run} {bad}"))


@pytest.mark.parametrize(
    ("task", "limit"),
    [
        ("text", limits.MAX_CORPUS_BYTES),
        ("series", limits.MAX_PARSED_BYTES),
        ("forecast", limits.MAX_OBSERVATION_BYTES),
        ("images", limits.MAX_ARRAY_BYTES),
    ],
)
def test_a_file_past_the_limit(command, trained, task, limit):
    sparse = Path(trained[task][0].name)
    with sparse.open("wb") as file:
        file.truncate(limit + 1)
    try:
        for error in refusals(command, trained, task, sparse):
            assert f"the limit is {limit / 2**30:g} GiB" in error
    finally:
        sparse.unlink()


def test_a_prompt_past_the_limit(command, trained):
    line = f"generate {trained['text'][1]} --prompt {'a' * 65_537}"
    assert "limits are 1 to 65536" in command(line, status=1)


def test_awkward_names_stay_text(command, trained):
    names = ["=1+1", "[red]$x^$"]
    for index, pixels in enumerate(bars(10)[0]):
        Path("$[red]", names[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("$[red]", names[index % 2], f"{index}.png"))
    assert "[red]/linear" in command(trainers("images", "$[red]", "[red]")[0])
    rows = table(command("predict [red]/linear/seed0 $[red]"))
    assert {row["label"] for row in rows} <= {"'=1+1", names[1]}
    assert rows[0]["case"] == str(Path("$[red]/=1+1/0.png"))

    Path("a.csv").write_text("time,=1+1,../[red]$\n" + trained["forecast"][0].read_text())
    assert "../[red]$" in command(trainers("forecast", "a.csv")[0])
    assert command("predict new/linear/seed0").startswith("time,'=1+1,../[red]$\n")

    out = command(f"generate {trained['text'][1]} --prompt [red]\x1b[2J --count 1")
    assert out.startswith(r"[red]\x1b[2J")


@every_task
def test_a_damaged_checkpoint_stops_every_command(command, trained, task):
    data, run = trained[task]
    copy = Path(shutil.copytree(run, "new/linear/seed0"))
    train, compare = trainers(task, data)
    assert "already holds a run" in command(train, status=1)
    assert "holds another run" in command(f"{compare} --width 8", status=1)
    (copy / CHECKPOINT).write_bytes((copy / CHECKPOINT).read_bytes()[:-1])
    before = contents(copy)
    users = [f"{name} {copy}" for name in ("eval", "predict", "generate")]
    for line in (f"{train} --resume", compare, *users):
        assert "is truncated" in command(line, status=1)
    assert contents(copy) == before


def press_control_c():
    raise KeyboardInterrupt


def run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


# In which function, in which call to it, what happens, the exit status, and the steps kept.
MISHAPS = {
    "interrupted": ("_loss", 3, press_control_c, 130, 2),
    "loss is nan at step 4": (
        "_loss",
        3,
        lambda: torch.tensor(torch.nan, requires_grad=True),
        1,
        2,
    ),
    "out of memory while taking step 4": ("_loss", 3, run_out_of_memory, 1, 2),
    "out of memory while evaluating": ("_measure", 0, run_out_of_memory, 1, 6),
    "No space left": ("fsync", 3, fill_the_disk, 1, 2),
}


# The tasks share the loop, so each mishap meets two of them: one that stops in each command.
@pytest.mark.parametrize(
    ("task", "message"), list(zip(itertools.cycle(FILES), sorted([*MISHAPS] * 2)))
)
def test_a_mishap_keeps_the_last_checkpoint(command, trained, task, message):
    name, when, mishap, status, kept = MISHAPS[message]
    owner = os if name == "fsync" else TASKS[task]
    real, calls = getattr(owner, name), itertools.count()
    data, whole = trained[task]
    # Half the tasks stop in a comparison and resume alone, and half the other way round.
    train, compare = trainers(task, data)
    first, second = [f"{train} --resume", compare][:: 1 if task in ("text", "images") else -1]
    with mock.patch.object(owner, name, lambda *a: mishap() if next(calls) == when else real(*a)):
        error = command(first, status=status)
    assert message in error
    assert error.count(f"step {kept}") == 1
    assert len(RunFolder("new/linear/seed0").checkpoint()["losses"]) == kept
    command(second)
    resumed, expected = load("new/linear/seed0"), load(whole)
    assert same_weights(resumed, expected)
    assert timeless(resumed.metrics) == timeless(expected.metrics)


def test_running_out_of_memory_while_reading(command, trained, monkeypatch):
    monkeypatch.setattr("numpy.lib.format.read_array", lambda *_, **__: bytes(2**55))
    for error in refusals(command, trained, "images", trained["images"][0]):
        assert "out of memory while reading" in error


def test_a_few_cases_of_the_fuzzer(tmp_path):
    pytest.importorskip("resource")
    from tests.stress.fuzz_training import TARGETS, attempt

    accepted = [attempt(target, 0, case, tmp_path) for target in TARGETS for case in range(2)]
    assert any(accepted)
    assert not all(accepted)
