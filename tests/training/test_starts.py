"""Runs that start from another run, and runs with a user's own layer."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from arrayattn.training import InputError, compare, load, train_forecast, train_series
from tests.training.samples import (
    PLUGIN,
    SMALL,
    SMALL_FLAGS,
    TASKS,
    TEXT,
    contents,
    interrupted,
    ramps,
    same_weights,
    train,
    waves,
    write_ts,
)

pytestmark = pytest.mark.usefixtures("no_plots")

STILL = {"steps": 1, "learning_rate": 1e-30}


@pytest.mark.parametrize("task", TASKS)
def test_a_run_starts_as_the_trained_model(finished, task):
    folder, trained = finished(task)
    started = train(task, init=folder, seed=5, **STILL)
    assert started.preparation == trained.preparation
    torch.testing.assert_close(started.network.state_dict(), trained.network.state_dict())


def test_more_steps_need_neither_the_data_nor_the_settings_again(command):
    write_ts(Path())
    command(f"train series --train a.ts --attention rope --out first {SMALL_FLAGS}")
    before = contents(Path("first"))
    line = "train series --init first --steps 40 --learning-rate 0.01 --quiet"
    command(f"{line} --out whole")
    with interrupted(at_step=9):
        command(f"{line} --checkpoint-every 4", status=130)
    command(f"{line} --resume")
    first, whole = load("first"), load("whole")
    assert same_weights(load("runs/series-from-first-rope-seed0"), whole)
    assert whole.metrics["train_loss"] < first.metrics["train_loss"]
    assert contents(Path("first")) == before
    again = f"train series --train a.ts --attention rope --out whole --resume {SMALL_FLAGS}"
    assert "it started from" in command(again, status=1)


def test_new_classes_get_a_new_head_and_new_words_new_rows(tmp_path):
    old = train("series", ([["m"], ["z"]] * 5, [0, 1] * 5), out=tmp_path).network
    with pytest.warns(UserWarning, match="trained head cannot suit this run"):
        new = train_series(([["a"], ["z"]] * 5, ["p", "q"] * 5), init=tmp_path, seed=1, **STILL)
    assert (new.preparation.words, new.preparation.labels) == (["m", "z", "a"], ["p", "q"])
    assert torch.equal(new.network.embedding.weight[:3], old.embedding.weight)
    assert torch.equal(new.network.blocks[1].mlp[0].weight, old.blocks[1].mlp[0].weight)


def test_a_forecaster_moves_to_data_on_another_scale(finished):
    folder, trained = finished("forecast")
    times, values = waves()
    moved = train_forecast((times, 1000 * values), init=folder, **STILL)
    expected = 1000 * trained.predict((times, values)).values
    np.testing.assert_allclose(moved.predict((times, 1000 * values)).values, expected, atol=0.1)


@pytest.mark.parametrize(
    ("task", "data", "options", "message"),
    [
        ("series", ramps(), {"heads": 4}, "has heads 2, which must stay"),
        ("series", ramps(), {"attention": "rfa"}, "rfa does not fit the weights"),
        ("series", None, {}, "was given arrays"),
        ("text", ramps(), {}, "holds a text run, not a series run"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(finished, task, data, options, message):
    with pytest.raises(InputError, match=message):
        train_series(data, init=finished(task)[0], **options)


def test_a_plugin_runs_only_when_it_is_named(command, write, no_figures):
    write("a.txt", TEXT)
    rules = write("my_rules.py", PLUGIN)
    line = f"compare text --train a.txt --length 8 --eval-limit 64 --seeds 0 --out r {SMALL_FLAGS}"
    assert "no attention 'mine'" in command(f"{line} --attention rope mine", status=1)
    assert "mine" in command(f"{line} --plugin my_rules.py --attention rope,mine")
    Path("ran").unlink()
    for use in ("eval", "predict", "generate"):
        assert f"pass --plugin {rules}" in command(f"{use} r/mine/seed0", status=1)
        assert command(f"{use} --plugin my_rules.py r/mine/seed0") == command(f"{use} r/rope/seed0")
    assert "--plugin" in command("train text --init r/mine/seed0", status=1)
    assert json.loads(Path("r/rope/seed0/run.json").read_text())["plugins"] == {}

    # An edited rule must not inherit the old one's verdict.
    rules.write_text(PLUGIN + "# edited\n")
    with pytest.raises(InputError, match="never imports code"):
        load("r/mine/seed0")
    assert not Path("ran").exists()
    assert "plugin of 'mine' has changed" in command(f"{line} --plugin my_rules.py", status=1)
    with pytest.warns(UserWarning, match="has changed since"):
        assert load("r/mine/seed0", plugin=rules).generate(count=1)


def test_a_faulty_or_idle_plugin_is_named(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"bad\.py, line 2: ZeroDivisionError"):
        compare("series", ramps(), out="r", plugin=write("bad.py", "\n1 / 0"), **SMALL)
    with pytest.warns(UserWarning, match="names none of the plugin's layers: mine"):
        train("series", plugin=[write("idle.py", PLUGIN)], steps=1)
