"""Which figures a comparison draws, and from what."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from arrayattn.training._data import Array, listing
from arrayattn.training._data.common import held_name
from arrayattn.training._datasets import Dataset
from arrayattn.training._model import Metrics
from arrayattn.training._plots import Scores, curves_figure, lines_figure, scores_figure

BASELINES = ("persistence_", "seasonal_", "mean_")
_AXES = {
    "test_bits_per_byte": ("tokens of context", "bits per byte"),
    "test_accuracy": ("pairs to remember", "accuracy"),
}


class Outcome(NamedTuple):
    """What a comparison keeps of a run."""

    metrics: Metrics  # numbers alone
    losses: Array  # as `Trainer.losses`
    learning_rate: float


def comparison_figures(
    outcomes: Mapping[str, Sequence[Outcome]], scores: Scores, dataset: Dataset
) -> Iterator[tuple[str, Figure]]:
    """Each with its file's name."""
    trained = _named(dataset.train_paths, dataset.train.name)
    scored = _named(dataset.test_paths, dataset.test.name) if dataset.test else held_name(trained)
    title, runs = f"Scored on {scored}", len(next(iter(outcomes.values())))
    title += f"\nmean and standard deviation of {runs} runs" * (runs > 1)
    for measure, labels in _AXES.items():
        if lines := _lines(outcomes, measure):
            yield "comparison", lines_figure(lines, title, *labels)
            break
    else:
        yield "comparison", scores_figure(_beside_baselines(scores), title)
    if lines := _lines(outcomes, "loss_by_position"):
        yield "positions", lines_figure(lines, title, "position in the window", "nats a token")
    losses = {name: [run.losses for run in listed] for name, listed in outcomes.items()}
    yield "curves", curves_figure(losses, f"Trained on {trained}")


def _named(paths: list[str], name: str) -> str:
    return listing([Path(path).name for path in paths], 3) or name


def _lines(outcomes: Mapping[str, Sequence[Outcome]], measure: str) -> Scores:
    """A measure that is keyed by a number, at the keys that every run has."""
    runs = [run.metrics for listed in outcomes.values() for run in listed]
    matches = (re.fullmatch(rf"{measure}@([1-9]\d{{0,8}})", name) for name in runs[0])
    shared = [x for x in matches if x and all(x[0] in run for run in runs)]
    return {
        name: {x[1]: [run.metrics[x[0]] for run in listed] for x in shared}
        for name, listed in outcomes.items()
        if shared
    }


def _beside_baselines(scores: Scores) -> Scores:
    """A baseline is one more row beside the models, on the axes of the same measure."""
    rows = {
        mechanism: {name: x for name, x in found.items() if not name.startswith(BASELINES)}
        for mechanism, found in scores.items()
    }
    for name, values in next(iter(scores.values())).items():
        if name.startswith(BASELINES):
            baseline, _, measure = name.partition("_")
            rows.setdefault(f"({baseline})", {})[f"test_{measure}"] = values
    return rows if any(rows[name] for name in scores) else scores
