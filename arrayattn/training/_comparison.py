"""Several mechanisms on the same data, seeds and folds, summed up in one table and one plot."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from arrayattn.training._devices import is_first_process
from arrayattn.training._errors import InputError
from arrayattn.training._folders import Folder, write_atomically
from arrayattn.training._model import AnyModel, Metrics
from arrayattn.training._plots import length_plot, score_plot
from arrayattn.training._reports import as_csv
from arrayattn.training._runs import Dataset, Run, separate
from arrayattn.training._tasks import task_named

TABLE, PLOT = "comparison.csv", "comparison.png"

_REPEATS = 3
_MEASURES = ("test_", "swapped_bits", "swapped_perplexity", "accuracy_", "persistence_")


class ComparisonRow(NamedTuple):
    """One mechanism on one metric. A spread is a sample standard deviation; None for one run."""

    metric: str
    attention: str
    runs: int
    mean: float
    spread: float | None
    difference: float | None  # from the first mechanism, paired by seed and fold
    difference_spread: float | None
    parameters: int
    train_seconds: float


def compare(
    task: str,
    train: Any = None,
    test: Any = None,
    *,
    out: Folder,
    attention: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    folds: int | None = None,
    **options: Any,
) -> list[ComparisonRow]:
    """Train each mechanism with each seed on each fold, in a folder of its own under `out`.

    With neither `seeds` nor `folds` there are three seeds, or three folds if there is no test
    data. Finished runs are skipped and unfinished ones resume. `options` are those of training.
    """
    model_type = task_named(task)
    mechanisms = [attention] if isinstance(attention, str) else attention or model_type._baseline
    if "seed" in options:
        raise InputError("a comparison takes seeds, not seed")
    for name, values in (("attention", map(folder_name, mechanisms)), ("seeds", seeds or [])):
        _check_distinct(name, values)
    settings, runtime = separate(model_type, options)
    dataset = Dataset.read(model_type, train, test, settings)
    chosen_split = {"test_share", "fold"} & set(options)
    if dataset.test is not None and (folds is not None or chosen_split):
        raise InputError("folds, fold and test_share cannot apply when there is test data")
    if folds is not None and (folds < 2 or chosen_split):
        raise InputError("folds must be at least 2, and takes the place of fold and test_share")
    if folds is None and not seeds and dataset.test is None and not chosen_split:
        folds = _REPEATS
    splits: dict[str, dict[str, Any]] = {"": {}}
    if folds:
        # A forecast learns from earlier rows only, so its first part is never tested.
        share = 1 / (folds + (task == "forecast"))
        splits = {f"-fold{fold}": {"fold": fold, "test_share": share} for fold in range(folds)}
    repeats = list(itertools.product(seeds or range(1 if folds else _REPEATS), splits))

    def build(mechanism: str, seed: int, split: str) -> Run[AnyModel]:
        changes = {"attention": mechanism, "seed": seed} | splits[split]
        return Run(model_type, dataset, separate(model_type, options | changes)[0], runtime)

    # A slip in a later mechanism, fold or seed should not cost the time of those before it.
    for mechanism in mechanisms[1:]:
        build(mechanism, *repeats[0])
    for split in list(splits)[1:]:
        build(mechanisms[0], repeats[0][0], split)
    for seed in seeds or []:
        separate(model_type, options | {"seed": seed})
    results: dict[str, list[Metrics]] = {mechanism: [] for mechanism in mechanisms}
    for (seed, split), mechanism in itertools.product(repeats, mechanisms):
        folder = Path(out, folder_name(mechanism), f"seed{seed}{split}")
        results[mechanism].append(build(mechanism, seed, split).finish(folder, resume=True).metrics)

    scores = {mechanism: _scores(runs) for mechanism, runs in results.items()}
    rows = _rows(results, scores)
    if is_first_process():
        write_atomically(Path(out, TABLE), as_csv(ComparisonRow._fields, rows))
        title = f"{Path(dataset.train.name).name}, {len(repeats)} × {len(mechanisms)} runs"
        write_atomically(Path(out, PLOT), _plot(task, results, scores, title))
    return rows


def folder_name(attention: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", attention.replace("/", "+")).strip("._")


def _check_distinct(name: str, values: Iterable[object]) -> None:
    listed = list(values)
    if len(set(listed)) < len(listed):
        raise InputError(f"{name} lists the same thing twice: {listed}")


def _scores(runs: list[Metrics]) -> dict[str, list[float]]:
    """Each measure's value in each run; a measure keyed by length becomes one for each length."""
    scores: dict[str, list[float]] = {}
    for metrics in runs:
        for name, value in metrics.items():
            if name.startswith(_MEASURES):
                for key, number in value.items() if isinstance(value, dict) else [("", value)]:
                    label = f"{name}@{key}" if key else name
                    scores.setdefault(label, []).append(math.nan if number is None else number)
    return scores


def _rows(
    results: dict[str, list[Metrics]], scores: dict[str, dict[str, list[float]]]
) -> list[ComparisonRow]:
    first = next(iter(scores))
    rows = []
    for metric, mechanism in itertools.product(scores[first], scores):
        values, runs = np.array(scores[mechanism][metric]), results[mechanism]
        differences = values - scores[first][metric]
        paired, repeated = mechanism != first, len(runs) > 1
        rows.append(
            ComparisonRow(
                metric=metric,
                attention=mechanism,
                runs=len(runs),
                mean=float(values.mean()),
                spread=float(values.std(ddof=1)) if repeated else None,
                difference=float(differences.mean()) if paired else None,
                difference_spread=float(differences.std(ddof=1)) if paired and repeated else None,
                parameters=runs[0]["parameters"],
                train_seconds=round(float(np.mean([run["train_seconds"] for run in runs])), 1),
            )
        )
    return rows


def _plot(
    task: str,
    results: dict[str, list[Metrics]],
    scores: dict[str, dict[str, list[float]]],
    title: str,
) -> bytes:
    if task != "text":
        return score_plot(scores, title)
    by_length = {
        mechanism: {
            length: scores[mechanism][f"test_bits_per_byte@{length}"]
            for length in runs[0]["test_bits_per_byte"]
        }
        for mechanism, runs in results.items()
    }
    return length_plot(by_length, title)
