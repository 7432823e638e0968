"""The multi-query associative recall task."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from arrayattn.training import InputError, RecallModel, load, train_recall
from arrayattn.training._runs import Run
from tests.training.samples import SMALL, interrupted, same_weights

pytestmark = pytest.mark.usefixtures("no_plots")

PLUGIN = Path(__file__).parents[2] / "examples" / "experiments" / "recurrences.py"


@pytest.mark.parametrize("shift", [False, True])
def test_an_example_lists_pairs_and_then_asks_for_each_value(shift):
    options = {"pairs": [3, 8], "vocabulary": 16, "shift": shift, "validation": 0.1}
    trainer = Run.of(RecallModel, None, None, SMALL | options).trainer
    batches = [*map(trainer.batch, range(8)), trainer.validation.batch(np.arange(6), None)]
    seen, reordered = set(), 0
    for (x, *_), targets in batches:
        if shift:
            assert torch.equal(x[:, 1:, 1], 16 + x[:, :-1, 0])
        for tokens, wanted in zip((x[..., 0] if shift else x).tolist(), targets, strict=True):
            n = len(tokens) // 3
            listed = dict(zip(tokens[: 2 * n : 2], tokens[1 : 2 * n : 2], strict=True))
            assert max(listed) < 8 <= min(listed.values())
            assert sorted(tokens[2 * n :]) == sorted(listed)
            assert wanted.tolist() == [-100] * 2 * n + [listed[key] for key in tokens[2 * n :]]
            reordered += tokens[2 * n :] != list(listed)
            seen.add(tuple(tokens))
    assert (len(seen), set(map(len, seen))) == (9 * 6, {9, 24})
    assert reordered > 40


def test_softmax_learns_it_and_is_scored_on_more_pairs():
    options = {"attention": "softmax", "pairs": [4], "vocabulary": 16, "learning_rate": 0.02}
    untrained, model = (train_recall(steps=steps, **options) for steps in (1, 150))
    assert untrained.metrics["test_accuracy"]["4"] < 0.2
    assert model.metrics["test_accuracy"]["4"] > 0.95
    found = model.evaluate(pairs=[8, 4])["test_accuracy"]
    assert (list(found), found["4"]) == (["4", "8"], model.metrics["test_accuracy"]["4"])
    with pytest.raises(InputError, match="9 pairs need a vocabulary of 18"):
        model.evaluate(pairs=[9])


def test_a_run_resumes_and_loads(tmp_path):
    options = SMALL | {"pairs": [2, 3], "checkpoint_every": 2}
    with interrupted(at_step=3), pytest.raises(KeyboardInterrupt):
        train_recall(out=tmp_path, **options)
    train_recall(out=tmp_path, resume=True, **options)
    assert same_weights(load(tmp_path), train_recall(**options))
    with pytest.raises(InputError, match="vocabulary 64, which must stay"):
        train_recall(init=tmp_path, vocabulary=128)


def test_a_plugins_state_rule_is_compared_in_one_command(command):
    line = "compare recall --steps 2 --pairs 2 4 --quiet --attention gated-delta delta --seeds 0 1"
    assert "95% interval" in command([*line.split(), "--plugin", str(PLUGIN), "--out", "out"])
    assert {x.name for x in Path("out").glob("*.*")} == {
        "comparison.csv",
        "comparison.png",
        "curves.png",
    }
    run = Path("out/gated-delta/seed0")
    scored = json.loads(command(f"eval {run}"))["test_accuracy"]
    assert scored == json.loads((run / "metrics.json").read_text())["test_accuracy"]
    assert "use eval" in command(f"predict {run}", status=1)
    assert "takes no data" in command("train recall --train a.txt", status=1)
