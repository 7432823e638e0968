"""Which positions a model adds to its input, and that a stored run keeps its own."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from arrayattn.training import InputError, compare, load
from tests.training.samples import SMALL, TASKS, TEXT, train

pytestmark = pytest.mark.usefixtures("no_plots")

# Stopped after step 4 of 6 by a release that gave a rule which reads the lag no sinusoids. The
# figures below are that release's too.
STORED = Path(__file__).with_name("version_2_plugin")
PLUGIN = STORED / "plugin.py"
OPTIONS = {"width": 8, "layers": 1, "expansion": 1, "learning_rate": 0.02, "plugin": PLUGIN}


def assert_is_the_stored_model(model):
    logits = model.logits(torch.tensor([list(b"the quick")]))[0, -1, :4].detach()
    np.testing.assert_allclose(logits, [-0.318317, -0.112326, -0.126963, -0.663007], atol=1e-5)


def compare_text(out, attention, seeds, **options):
    options |= SMALL | TASKS["text"][1] | OPTIONS
    return compare("text", TEXT, out=out, attention=attention, seeds=seeds, **options)


def test_equal_functions_get_equal_positions_and_compare_says_which(tmp_path, capsys, no_figures):
    rows = compare_text(tmp_path, ["softmax", "fading:rate=0", "alibi"], [0], describe=True)
    softmax, fading, _ = (row.mean for row in rows if row.metric == "test_bits_per_byte@8")
    assert fading == pytest.approx(softmax, abs=0.01)  # the rate is learned, from zero
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "fading:rate=0: positions added to the input: sinusoidal; layer 0: fading",
        "alibi: positions added to the input: none; layer 0: alibi, which knows positions",
    ]
    with (tmp_path / "comparison.csv").open() as file:
        positions = [row["positions"] for row in csv.DictReader(file)]
    assert positions[:3] == ["sinusoidal", "sinusoidal", "none"]


def test_an_older_run_loads_and_resumes_with_its_own_positions(tmp_path):
    assert_is_the_stored_model(load(STORED, plugin=PLUGIN))
    folder = shutil.copytree(STORED, tmp_path / "run")
    metrics = train("text", out=folder, resume=True, attention="fading", **OPTIONS).metrics
    assert metrics["test_bits_per_byte"]["8"] == pytest.approx(7.155977, abs=1e-4)
    assert metrics["positions"] == "none"


def test_a_run_that_starts_from_an_older_one_records_its_positions(tmp_path):
    train("text", init=STORED, out=tmp_path, **OPTIONS | {"steps": 1, "learning_rate": 1e-30})
    assert_is_the_stored_model(load(tmp_path, plugin=PLUGIN))
    described = tmp_path / "run.json"
    described.write_text(described.read_text().replace('"none"', '"sinusoidal"'))
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path, plugin=PLUGIN)


def test_a_comparison_never_mixes_one_mechanisms_positions(tmp_path):
    shutil.copytree(STORED, tmp_path / "fading" / "seed0")
    with pytest.raises(InputError, match="fading would differ in their positions"):
        compare_text(tmp_path, ["fading"], [0, 1])
    compare_text(tmp_path, ["fading"], [0])
    assert (tmp_path / "comparison.csv").read_text().endswith(",none\n")
