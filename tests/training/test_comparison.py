import csv
import itertools
import json
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from arrayattn.training import InputError, TrainingError, compare
from arrayattn.training._memory import PeakMemory
from arrayattn.training._plots import (
    curves_figure,
    length_plot,
    lines_figure,
    loss_plot,
    rendered,
    scores_figure,
)
from arrayattn.training._reports import as_csv, print_table
from tests.training.samples import SMALL, SMALL_FLAGS, TEXT, interrupted, ramps, table, train, waves

pytestmark = pytest.mark.usefixtures("no_plots")

AWKWARD = ["$\\nonsense{$", "[red]x[/blue]", "=1+1", "../up", "\x1b[2J"]


def test_the_table_holds_paired_statistics_and_finished_runs_are_skipped(tmp_path):
    options = SMALL | {"length": 8, "eval_limit": 64, "attention": ["rope", "rpc/alibi"]}
    rows = compare("text", TEXT, TEXT, out=tmp_path, seeds=[3, 4], **options)

    def bits(folder):
        files = sorted(tmp_path.glob(f"{folder}/seed*/metrics.json"))
        return [json.loads(file.read_text())["test_bits_per_byte"]["64"] for file in files]

    differences = np.subtract(bits("rpc+alibi"), bits("rope"))
    first, second = (row for row in rows if row.metric == "test_bits_per_byte@64")
    assert (first.runs, first.difference) == (2, None)
    assert second.mean == pytest.approx(statistics.mean(bits("rpc+alibi")))
    assert second.spread == pytest.approx(statistics.stdev(bits("rpc+alibi")))
    assert second.difference == pytest.approx(statistics.mean(differences))
    assert second.difference_spread == pytest.approx(statistics.stdev(differences))
    interval = stats.ttest_rel(bits("rpc+alibi"), bits("rope")).confidence_interval(0.95)
    assert (second.difference_low, second.difference_high) == pytest.approx(tuple(interval))
    assert (first.difference_low, first.learning_rates) == (None, (6e-3,))
    with (tmp_path / "comparison.csv").open() as file:
        assert [float(row["mean"]) for row in csv.DictReader(file)] == [row.mean for row in rows]
    for name in ("comparison", "curves", "positions"):
        Image.open(tmp_path / f"{name}.png").verify()

    with interrupted(at_step=0):
        assert compare("text", TEXT, TEXT, out=tmp_path, seeds=[3, 4], **options) == rows


@pytest.mark.parametrize(
    ("task", "data", "options", "count", "total"),
    [
        ("series", ramps(), {}, "scored_cases", 24),
        ("forecast", waves(), {"length": 8}, "scored_values", np.isfinite(waves()[1][100:]).sum()),
    ],
)
def test_without_test_data_there_are_folds(tmp_path, no_figures, task, data, options, count, total):
    compare(task, data, out=tmp_path, attention=["linear"], **SMALL, **options)
    runs = [json.loads(file.read_text()) for file in tmp_path.glob("linear/*fold*/metrics.json")]
    assert (len(runs), sum(run[count] for run in runs)) == (3, total)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": ["agf", "agf:order=x"]}, "valid integer"),
        ({"attention": ["agf", "agf"]}, "twice"),
        ({"test": ramps(), "folds": 3}, "when there is test data"),
        ({"seeds": [0, -1]}, "seed: input should be greater"),
        ({"seed": 1}, "seeds, not seed"),
        ({"learning_rates": [0.1, 0]}, "learning_rate: input should be greater"),
        ({"learning_rates": [0.1, 1e-1]}, "twice"),
        ({"learning_rates": [0.1], "learning_rate": 0.1}, "takes the place of learning_rate"),
        ({"learning_rates": [0.1], "validation": 0}, "needs validation"),
        ({"figures": "eps"}, "png, pdf, svg, not 'eps'"),
    ],
)
def test_a_bad_comparison_trains_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compare("series", ramps(), out=tmp_path, **SMALL, **options)
    assert not list(tmp_path.iterdir())


def test_progress_names_the_fold_and_baselines_share_the_models_axes(tmp_path, capsys):
    with mock.patch("arrayattn.training._figures.scores_figure", wraps=scores_figure) as plot:
        options = SMALL | {"length": 8, "attention": "linear", "folds": 2, "progress": True}
        compare("forecast", waves(), out=tmp_path, **options)
    assert "linear, seed 0, fold 1" in capsys.readouterr().err
    rows = plot.call_args[0][0]
    assert list(rows) == ["linear", "(persistence)", "(seasonal)"]
    assert {tuple(row) for row in rows.values()} == {("test_mse", "test_mae", "test_mase")}


def test_an_edited_metrics_file_is_named_or_passed_over(tmp_path):
    def again():
        return compare("series", ramps(), out=tmp_path, attention="linear", seeds=[0, 1], **SMALL)

    again()
    file = tmp_path / "linear" / "seed1" / "metrics.json"
    metrics = json.loads(file.read_text())
    for name, value in [("test_accuracy", "high"), ("parameters", [1]), ("train_seconds", 10**400)]:
        file.write_text(json.dumps(metrics | {name: value}))
        with pytest.raises(InputError, match=f"seed1.metrics.json: {name} should be a number"):
            again()
    file.write_text(json.dumps(metrics | {"test_accuracy": {"a": 1}}))
    with pytest.warns(UserWarning, match="only some runs have test_accuracy"):
        assert [row.metric for row in again()] == ["test_balanced_accuracy"]


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_a_seeds_folds_are_one_observation_of_the_interval(tmp_path, no_figures):
    options = SMALL | {"length": 8, "attention": ["linear", "gla"], "folds": 2, "steps": 2}
    assert compare("forecast", waves(), out=tmp_path, **options)[1].difference_low is None
    row = compare("forecast", waves(), out=tmp_path, seeds=[0, 1, 2], **options)[1]

    def by_seed(arm):
        folders = (tmp_path.glob(f"{arm}/seed{seed}-fold*") for seed in range(3))
        return [np.mean([read_metrics(x)[row.metric] for x in folds]) for folds in folders]

    interval = stats.ttest_rel(by_seed("gla"), by_seed("linear")).confidence_interval(0.95)
    assert (row.difference_low, row.difference_high) == pytest.approx(tuple(interval))


def test_each_arm_takes_the_rate_that_is_best_on_validation_data(tmp_path, no_figures):
    # The test text has other letters, so the less a model learns, the better it scores there.
    options = SMALL | {"length": 8, "eval_lengths": [8], "eval_limit": 64, "seeds": [5, 6]}
    options |= {"attention": ["rope", "gla"], "learning_rates": [1e-6, 0.03, 1e30], "steps": 20}
    with pytest.warns(UserWarning, match=r"(rope|gla) diverged at rate 1e\+30"):
        rows = compare("text", TEXT, b"0123456789" * 20, out=tmp_path, **options)
    for arm, row in zip(options["attention"], rows, strict=False):
        slow, *kept = map(read_metrics, sorted(tmp_path.glob(f"{arm}/rate[01]*[36]/seed*"))[::-1])
        bits = [run["test_bits_per_byte"]["8"] for run in kept]
        assert (row.learning_rates, row.runs, len(kept)) == ((0.03,), 2, 2)
        assert row.mean == pytest.approx(np.mean(bits))
        assert slow["test_bits_per_byte"]["8"] < min(bits)
    *_, last, diverged = tried = table((tmp_path / "learning_rates.csv").read_text())
    assert [x["chosen"] for x in tried] == ["False", "True", "False"] * 2
    assert float(last["validation_loss"]) == kept[1]["validation_loss"]
    assert diverged["validation_loss"] == "inf"
    options["learning_rates"] = [1e30]
    with pytest.warns(UserWarning, match="diverged"), pytest.raises(TrainingError, match="every"):
        compare("text", TEXT, b"0123456789" * 20, out=tmp_path, **options)


def test_each_fold_chooses_its_own_rate(tmp_path, no_figures):
    def loss(finish, trial):
        return abs(trial.rate - {"-fold0": 0.01, "-fold1": 0.02}[trial.split])

    options = SMALL | {"attention": "linear", "folds": 2, "learning_rates": [0.01, 0.02]}
    with mock.patch("arrayattn.training._comparison._validation_loss", loss):
        assert compare("series", ramps(), out=tmp_path, **options)[0].learning_rates == (0.01, 0.02)
    folders = sorted(x.relative_to(tmp_path).parts[1:] for x in tmp_path.glob("*/*/seed*"))
    assert folders == [("rate0.01", "seed0-fold0"), ("rate0.02", "seed0-fold1")]


def test_figures_come_as_pdf_and_svg_and_name_the_scored_data(command, write):
    write("learned.txt", TEXT), write("scored.txt", TEXT)
    line = f"compare text {SMALL_FLAGS} --length 8 --eval-lengths 8 --attention rope --seeds 0"
    line += f" --train {Path('learned.txt').resolve()} --figures svg"
    assert "tokens/s  peak MiB" in command(f"{line} pdf --test scored.txt --out a")
    command(f"{line} --out b")
    for name, title in [
        ("a/comparison", "Scored on scored.txt"),
        ("a/positions", "Scored on scored.txt"),
        ("a/curves", "Trained on learned.txt"),
        ("b/comparison", "Scored on the held-out part of learned.txt"),
    ]:
        assert f"<!-- {title} -->" in Path(f"{name}.svg").read_text("utf-8")
    pdf = Path("a/curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf


def test_error_bars_span_a_standard_deviation():
    figure = lines_figure({"a": {"8": [1.0, 3.0], "16": [5.0, 5.0]}}, "", "", "")
    (bars,) = figure.axes[0].collections
    expected = [[[8, 2 - 2**0.5], [8, 2 + 2**0.5]], [[16, 5], [16, 5]]]
    np.testing.assert_allclose(bars.get_segments(), expected)


def test_runs_without_the_newer_metrics_still_compare(tmp_path):
    options = SMALL | {"length": 8, "eval_limit": 64, "attention": "rope", "seeds": [0]}
    row = compare("text", TEXT, TEXT, out=tmp_path, **options)[0]
    metrics = read_metrics(tmp_path / "rope/seed0")
    assert (row.tokens_per_second, row.peak_memory) == tuple(
        map(metrics.pop, ["tokens_per_second", "peak_memory"])
    )
    del metrics["by_position"]
    (tmp_path / "rope/seed0/metrics.json").write_text(json.dumps(metrics))
    older = row._replace(tokens_per_second=None, peak_memory=None)
    assert compare("text", TEXT, TEXT, out=tmp_path, **options)[0] == older


@pytest.mark.parametrize(
    ("task", "tokens"), [("text", 6 * 8), ("series", sum(map(len, ramps()[0])) / 4)]
)
def test_the_speed_counts_tokens_without_padding(task, tokens):
    data = {"text": TEXT, "series": ramps()}[task]
    with mock.patch("arrayattn.training._loop.time") as clock:
        clock.perf_counter.side_effect = itertools.count(step=0.5)
        assert train(task, data, data, steps=4).metrics["tokens_per_second"] == 2 * tokens


def test_peak_memory_counts_live_tensors_once():
    held = torch.zeros(100)
    with PeakMemory([held]) as memory:
        for _ in range(3):
            first = torch.zeros(1000)
            second = first[:10].view(2, 5) + torch.from_numpy(np.ones(5, np.float32))
            del first, second
    assert memory.peak == 4 * (100 + 1000 + 5 + 10)


def test_a_runs_peak_memory_holds_the_weights_and_follows_the_batch():
    one, two, three = (train("text", steps=1, batch=x).metrics for x in (64, 128, 192))
    growth = two["peak_memory"] - one["peak_memory"]
    assert growth == pytest.approx(three["peak_memory"] - two["peak_memory"], rel=0.01)
    assert growth > 64 * 8 * 256 * 4  # the logits alone
    assert one["peak_memory"] - growth >= 3 * 4 * one["parameters"]  # with Adam's two moments
    halved = train("text", steps=1, batch=128, accumulate=2).metrics
    assert halved["peak_memory"] == pytest.approx(one["peak_memory"], rel=0.02)


@pytest.mark.parametrize("lengths", [[7], [4, 3]], ids=["one document", "two"])
def test_the_loss_by_position_counts_the_context_in_a_document(finished, lengths):
    model, documents = finished("text")[1], [TEXT[n : 2 * n] for n in lengths]
    found = model.evaluate(documents, eval_lengths=[3, 6], swap_rate=0)["by_position"]
    losses = {}
    for tokens in map(torch.tensor, map(list, documents)):
        chances = model.logits(tokens[None, :-1])[0].detach().log_softmax(1)
        for place, end in enumerate("124466"[: len(tokens) - 1]):
            losses.setdefault(end, []).append(-chances[place, tokens[place + 1]].item())
    assert found == {
        end: {"loss": pytest.approx(np.mean(x), rel=1e-5), "tokens": len(x)}
        for end, x in losses.items()
    }


def test_awkward_text_stays_text(capsys):
    print_table(AWKWARD, [AWKWARD], AWKWARD[1])
    printed = capsys.readouterr().out
    assert "\x1b[2J" not in printed
    assert [printed.count(text) for text in AWKWARD[:4]] == [2, 3, 2, 2]
    assert as_csv(["a"], [["=1+1"], ["-2"], ["@x"]]) == "a\n'=1+1\n-2\n'@x\n"
    # As mathtext, the first of these would raise.
    name = AWKWARD[0]
    for png in (
        loss_plot(np.ones((3, 2)), name),
        length_plot({name: {"8": [1.0]}}, name),
        rendered(scores_figure({name: {name: [1.0]}}, name)),
        rendered(curves_figure({name: [np.ones((3, 2)), np.ones((4, 2))]}, name)),
    ):
        assert png.startswith(b"\x89PNG")
