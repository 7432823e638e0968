"""The page on training: its code and commands run, and its tables are complete."""

import re
import shlex
from pathlib import Path

import pytest

from arrayattn import training
from arrayattn.training._attention import mechanisms_of
from tests.training.samples import (
    PLUGIN,
    SMALL_FLAGS,
    TASKS,
    TEXT,
    ramps,
    read_series,
    train,
    write_ts,
)

MANUAL = (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8")

# Later options win, so these shrink a command. A preset's tokenizer would need a download.
SHRINK = f"{SMALL_FLAGS} --steps 1 --layers 1"
SHRINK_TEXT = "--tokens bytes --length 8 --head-width 8"


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    assert found
    return found


def section(title):
    return re.search(rf"^## {title}\n(.*?)^## ", MANUAL, re.DOTALL | re.MULTILINE)[1]


def test_python(tmp_path, monkeypatch, no_plots):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks("python")), "training.md", "exec"), {})


def test_commands(command, no_plots, no_figures):
    for name in ("a.txt", "b.txt", "valid.txt", "test.txt"):
        Path(name).write_bytes(TEXT)
    for name in ("cases", "JapaneseVowels_TRAIN", "JapaneseVowels_TEST"):
        write_ts(Path(), name=f"{name}.ts")
    rows = (f"{store},{day},{day % 7}" for store in "ab" for day in range(100))
    Path("sales.csv").write_text("\n".join(["store,day,sales", *rows]))
    Path("my_rules.py").write_text(PLUGIN)
    lines = [x.removeprefix("arrayattn ") for x in "".join(blocks("sh")).splitlines()]
    lines += re.findall(r"^\| `((?:train|compare|eval) .*?)`", MANUAL, re.MULTILINE)
    for number, line in enumerate(lines):
        words = shlex.split(line.replace("RUN", "runs/one"))
        if words[0] in ("train", "compare"):
            words += SHRINK.split() + SHRINK_TEXT.split() * (words[1] == "text")
            words += ["--eval-limit", "64"]
            words += ["--out", str(number)] * ("--out" not in words)
        assert command(words)


def test_the_sample_file(write):
    (content,) = blocks("text")
    assert read_series(write("a.ts", content))[0].labels == ["Banana", "b"]


def test_attention_settings():
    settings = re.findall(r"`'?([\w-]+:\w+=[^`']*)'?`", section("Choosing the attention"))
    assert len(settings) > 5
    for setting in set(settings) - {"NAME:OPTION=VALUE,..."}:
        mechanisms_of(setting, 2)


def test_the_metrics_named_are_those_written(finished):
    written = {key for task in TASKS for key in finished(task)[1].metrics}
    written |= set(train("series", (ramps()[0], range(24)), regression=True).metrics)
    rows = re.findall(r"^\|[^|]*\|([^|]*)\|", section("What is measured"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == written


@pytest.mark.parametrize("task", TASKS)
def test_every_public_name_is_explained(finished, task):
    members = [name for name in dir(finished(task)[1]) if not name.startswith("_")]
    named = re.findall(r"`(?:training\.)?(\w+)", section("From Python"))
    assert {*members, *training.__all__} <= set(named)
