"""Run folders: resuming, refusing, and what survives a failure."""

import csv
import errno
import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from arrayattn.training import InputError, TrainingError, load
from arrayattn.training._folders import CHECKPOINT, RunFolder
from arrayattn.training._loading import own_test_data
from arrayattn.training._tasks.series import SeriesModel
from tests.training.samples import (
    TASKS,
    TEXT,
    byte_level_tokenizer,
    contents,
    interrupted,
    ramps,
    same_weights,
    timeless,
    train,
)

pytestmark = pytest.mark.usefixtures("no_plots")

# One run in each format version, stopped after step 4 of 6. Later versions must still read them.
STORED = [Path(__file__).parent / f"version_{number}" for number in (1, 2, 3)]
STORED_OPTIONS = {"attention": "sc-rfa/agf", "width": 8, "expansion": 1, "learning_rate": 0.02}
STORED_PREDICTIONS = [0.858658, 0.439213, 0.749517]


def steps_saved(folder):
    return len(RunFolder(folder).checkpoint()["losses"])


@pytest.mark.parametrize("task", TASKS)
def test_a_loaded_model_is_the_trained_one(finished, task):
    folder, trained = finished(task)
    model, data = load(folder, device="cpu"), TASKS[task][0]
    assert model.metrics == trained.metrics == json.loads((folder / "metrics.json").read_text())
    assert model.evaluate(data) == trained.evaluate(data)
    with pytest.raises(InputError, match="width: not an option of this trained model"):
        model.evaluate(data, width=3)
    with pytest.raises(InputError, match="was given arrays"):
        own_test_data(folder, model)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("text", {"dropout": 0.2}),
        ("series", {"optimiser": "radam", "accumulate": 2, "steps": 9}),
        ("series", {"precision": "float16"}),
        ("forecast", {"learning_rate": 0.3}),
        ("images", {"attention": "rpc/scaled"}),
    ],
)
def test_resuming_gives_the_uninterrupted_run(tmp_path, task, options):
    whole = train(task, out=tmp_path / "whole", **options)
    with interrupted(at_step=5), pytest.raises(KeyboardInterrupt):
        train(task, out=tmp_path / "cut", checkpoint_every=2, **options)
    assert steps_saved(tmp_path / "cut") == 4
    assert load(tmp_path / "cut").metrics == {}
    with interrupted(at_step=3):  # which it must not take again
        resumed = train(task, out=tmp_path / "cut", resume=True, **options)
    assert same_weights(resumed, whole)
    assert timeless(resumed.metrics) == timeless(whole.metrics)
    assert contents(tmp_path / "cut")["loss.csv"] == contents(tmp_path / "whole")["loss.csv"]


def test_training_leaves_the_callers_random_numbers_alone():
    before = torch.get_rng_state()
    train("series", dropout=0.5)
    assert torch.equal(torch.get_rng_state(), before)


def test_validation_keeps_the_best_weights(tmp_path):
    # The held-out end contradicts the rest, so its loss rises as the model learns.
    data = ("text", b"ab" * 200 + b"xxyy" * 25, b"ab" * 40)
    options = {"schedule": "constant", "learning_rate": 0.05, "validation": 0.2}
    model = train(*data, out=tmp_path, steps=12, **options)
    with (tmp_path / "loss.csv").open() as file:
        losses = [float(row["validation"]) for row in csv.DictReader(file)]
    best = model.metrics["best_step"]
    assert best == np.argmin(losses) + 1 < 12
    assert same_weights(load(tmp_path, device="cpu"), train(*data, steps=best, **options))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    writes = iter(range(100))

    def fsync(descriptor):
        if next(writes) == 3:  # after run.json and steps 0 and 2
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=f"No space.*{CHECKPOINT}"):
        train("series", out=tmp_path, checkpoint_every=2)
    assert sorted(contents(tmp_path)) == [CHECKPOINT, "run.json"]
    assert steps_saved(tmp_path) == 2
    assert same_weights(train("series", out=tmp_path, resume=True), train("series"))


def test_a_file_is_replaced_though_somebody_is_reading_it(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write(CHECKPOINT, "old")
    with (tmp_path / CHECKPOINT).open() as reader:
        threading.Timer(0.2, reader.close).start()  # which Windows makes the writer wait for
        folder.write(CHECKPOINT, "new")
    assert contents(tmp_path) == {CHECKPOINT: b"new"}


def test_a_nan_loss_stops_the_run(tmp_path, monkeypatch):
    real, factors = SeriesModel._loss, iter([1, 1, 1, torch.nan])
    monkeypatch.setattr(SeriesModel, "_loss", lambda *args: real(*args) * next(factors))
    with pytest.raises(TrainingError, match=r"loss is nan at step 4; .* checkpoint of step 2"):
        train("series", out=tmp_path, checkpoint_every=2)
    assert all(p.isfinite().all() for p in load(tmp_path).network.parameters())
    assert not (tmp_path / "metrics.json").exists()


def test_a_run_is_never_overwritten(finished):
    folder, model = finished("series")
    before = contents(folder)
    with pytest.raises(InputError, match="already holds a run"):
        train("series", out=folder)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train("series", out=folder, resume=True, seed=1)
    with pytest.raises(InputError, match="training data differ"):
        train("series", ramps(30), out=folder, resume=True)
    with RunFolder(folder).locked(), pytest.raises(InputError, match="another process"):
        train("series", out=folder, resume=True)
    with interrupted(at_step=0):
        assert same_weights(train("series", out=folder, resume=True), model)
    assert contents(folder) == before


def test_options_for_files_need_a_file():
    with pytest.raises(InputError, match="decimal: for reading a file"):
        train("forecast", decimal="comma")


def test_someone_elses_files_are_never_overwritten(tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    with pytest.raises(InputError, match=r"metrics\.json of something else"):
        train("series", out=tmp_path, resume=True)
    assert contents(tmp_path) == {"metrics.json": b"mine"}


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint was unpickled",)


def with_an_empty_tensor(checkpoint):
    stamp = json.loads(checkpoint[8 : 8 + int.from_bytes(checkpoint[:8], "little")])["__metadata__"]
    tensors = safetensors.torch.load(checkpoint) | {"weights.more": torch.ones(0)}
    return safetensors.torch.save(tensors, stamp)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (CHECKPOINT, lambda old: old[:-10], "truncated"),
        (CHECKPOINT, lambda old: pickle.dumps(Trap()), "not a safetensors file"),
        (CHECKPOINT, lambda old: safetensors.torch.save({"a": torch.ones(1)}), "not written by"),
        (CHECKPOINT, with_an_empty_tensor, "damaged"),
        (CHECKPOINT, lambda old: (STORED[0] / CHECKPOINT).read_bytes(), "belongs to another run"),
        (CHECKPOINT, lambda old: old.replace(b"weights.head", b"weights.tail"), "damaged"),
        ("run.json", lambda old: old[:50], "truncated"),
        ("run.json", lambda old: b"[" * 10**5, "not JSON"),
        ("run.json", lambda old: old.replace(b"0.001", b"NaN"), "not JSON"),
        ("metrics.json", lambda old: b"{}", "not written by"),
        ("run.json", lambda old: b"[]", "not written by"),
        ("run.json", lambda old: old.replace(b'"version": 3', b'"version": 4'), "version 4"),
        ("run.json", lambda old: old.replace(b'"train"', b'"rain"'), "damaged"),
    ],
)
def test_a_damaged_or_foreign_run_is_refused(finished, tmp_path, name, damage, message):
    folder = Path(shutil.copytree(finished("series")[0], tmp_path / "run"))
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        load(folder)
    with pytest.raises(InputError, match=message):
        train("series", out=folder, resume=True)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("optimiser.head.weight.exp_avg", lambda old: old[:1], r"shape \(1, 16\); expected"),
        ("optimiser.head.weight.exp_avg_sq", None, "is missing"),
        ("optimiser.head.weight.step", torch.neg, "is negative"),
        ("weights.head.bias", lambda old: old / 0, "is not finite"),
        ("losses", lambda old: old.repeat(2, 1), r"shape \(12, 2\)"),
    ],
)
def test_tensors_are_checked_before_the_optimiser_gets_them(
    finished, tmp_path, name, change, message
):
    run = RunFolder(shutil.copytree(finished("series")[0], tmp_path / "run"))
    tensors = run.checkpoint()
    old = tensors.pop(name)
    run.save_checkpoint(tensors | ({name: change(old)} if change else {}))
    with pytest.raises(InputError, match=f"damaged: {name} .*{message}"):
        train("series", out=run.path, resume=True)


@pytest.mark.parametrize(
    ("task", "field", "value"),
    [
        ("images", "patch", 0),
        ("images", "patch", 10**5),
        ("images", "mean", []),
        ("series", "deviation", [1.0]),
        ("series", "deviation", [1.0, 0.0]),
        ("forecast", "change", [1.0]),
        ("forecast", "time_scale", -1),
    ],
)
def test_an_edited_preparation_is_checked(finished, tmp_path, task, field, value):
    folder = Path(shutil.copytree(finished(task)[0], tmp_path / "run"))
    fields = json.loads((folder / "run.json").read_text())
    fields["preparation"][field] = value
    tensors = RunFolder(folder).checkpoint()
    (folder / "run.json").write_text(json.dumps(fields))
    RunFolder(folder).save_checkpoint(tensors)  # whose checksum now covers the edit
    with pytest.raises(InputError, match="is damaged: "):
        load(folder)


def test_one_flipped_bit_anywhere_in_a_checkpoint_is_refused(finished, tmp_path):
    run = RunFolder(shutil.copytree(finished("forecast")[0], tmp_path / "run"))
    whole = (run.path / CHECKPOINT).read_bytes()
    body = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:body])
    in_tensors = [body + x["data_offsets"][0] for x in header.values() if "data_offsets" in x]
    for place in [*range(300), *range(300, body, 211), *in_tensors[::4], len(whole) - 1]:
        flipped = bytes([whole[place] ^ 1 << place % 8])
        (run.path / CHECKPOINT).write_bytes(whole[:place] + flipped + whole[place + 1 :])
        with pytest.raises(InputError, match="damaged"):
            run.checkpoint()
    for use in (load, lambda out: train("forecast", out=out, resume=True)):
        with pytest.raises(InputError, match="damaged: its contents do not match its checksum"):
            use(run.path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("run.json", b'"time_scale": 120', b'"time_scale": 121'),
        ("run.json", b'"up"', b'"uq"'),
        (CHECKPOINT, b'"version":"3"', b'"version":"1"'),
        (CHECKPOINT, b'"F64"', b'"I64"'),
    ],
)
def test_a_changed_byte_that_still_parses_is_refused(finished, tmp_path, name, old, new):
    folder = Path(shutil.copytree(finished("series")[0], tmp_path / "run"))
    (folder / name).write_bytes((folder / name).read_bytes().replace(old, new))
    with pytest.raises(InputError, match="damaged"):
        load(folder)


def test_a_changed_tokenizer_is_refused(tmp_path):
    byte_level_tokenizer(TEXT.decode()).save(str(tmp_path / "own.json"))
    train("text", out=tmp_path, tokens=str(tmp_path / "own.json"), steps=1, eval_lengths=[8])
    kept = tmp_path / "tokenizer.json"
    kept.write_bytes(kept.read_bytes().replace(b'"!":0', b'"!":1'))
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path)


def test_a_run_may_resume_in_more_parts(tmp_path):
    with interrupted(at_step=3), pytest.raises(KeyboardInterrupt):
        train("forecast", out=tmp_path, checkpoint_every=2)
    resumed = train("forecast", out=tmp_path, resume=True, accumulate=3).metrics
    assert resumed["test_mse"] == pytest.approx(train("forecast").metrics["test_mse"], rel=1e-4)


@pytest.mark.parametrize("stored", STORED, ids=["1", "2", "3"])
def test_every_format_version_still_loads_and_resumes(tmp_path, stored):
    cases, _, times = ramps(3)
    chances = load(stored).predict((cases, None, times)).probabilities[:, 0]
    np.testing.assert_allclose(chances, STORED_PREDICTIONS, atol=1e-5)
    folder = shutil.copytree(stored, tmp_path / "run")
    with interrupted(at_step=3):
        train("series", out=folder, resume=True, **STORED_OPTIONS)
    assert steps_saved(folder) == 6
    assert contents(folder)["run.json"] == contents(stored)["run.json"]
    whole = (folder / CHECKPOINT).read_bytes()  # which has a checksum from now on
    (folder / CHECKPOINT).write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    with pytest.raises(InputError, match="checksum"):
        load(folder)


def test_a_resumed_run_keeps_the_preparation_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr("arrayattn.training._tasks.forecast.settings.usual_season", lambda *_: 3)
    with interrupted(at_step=0), pytest.raises(KeyboardInterrupt):
        train("forecast", out=tmp_path, steps=1)
    monkeypatch.undo()
    assert train("forecast", out=tmp_path, steps=1, resume=True).metrics["season"] == 3


def test_options_for_reading_reach_the_runs_own_file(command):
    rows = "".join(f"{n},{n * n},{n % 5}\n" for n in range(80))
    Path("a.csv").write_text(f"time,dose,y\n{rows}")
    metrics = train("forecast", "a.csv", out="run", channels="y", steps=1).metrics
    Path("a.csv").write_text(f"when,time,y\n{rows}")
    assert "not read as it was in training" in command("eval run", status=1)
    assert json.loads(command("eval run --time-column when")).items() <= metrics.items()
