"""Several mechanisms on the same data, seeds and folds, summed up in one table and one plot."""

import itertools
import math
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from arrayattn._support.terminal import printable
from arrayattn.layers._choices import by_layer
from arrayattn.training._data import listing
from arrayattn.training._devices import is_first_process
from arrayattn.training._errors import InputError
from arrayattn.training._folders import METRICS, Folder, RunFolder, write_atomically
from arrayattn.training._model import AnyModel, Metrics
from arrayattn.training._plans import Plan
from arrayattn.training._plots import length_plot, score_plot
from arrayattn.training._reports import as_csv
from arrayattn.training._runs import Run
from arrayattn.training._tasks import task_named

TABLE, PLOT = "comparison.csv", "comparison.png"

_REPEATS = 3
_BASELINES = ("persistence_", "seasonal_", "mean_")
_MEASURES = ("test_", "swapped_bits", "swapped_perplexity", "accuracy_", *_BASELINES)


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
    plan = Plan.of(model_type, options)
    usual = [model_type._baseline[0], *(plan.plugins.sources or model_type._baseline[1:])]
    mechanisms = [attention] if isinstance(attention, str) else list(attention or usual)
    plan.warn_of_idle_plugins(mechanisms)
    if "seed" in options:
        raise InputError("a comparison takes seeds, not seed")
    for name, values in (("attention", map(folder_name, mechanisms)), ("seeds", seeds or [])):
        _check_distinct(name, values)
    dataset = plan.read(train, test)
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
        settings = plan.settings(attention=mechanism, seed=seed, **splits[split])
        return Run(plan, dataset, settings, folded=bool(folds))

    def folder_of(mechanism: str, seed: int, split: str) -> Path:
        return Path(out, folder_name(mechanism), f"seed{seed}{split}")

    # A slip in a later mechanism, fold or seed should not cost the time of those before it.
    positions = {
        x: _positions(build(x, *repeats[0]), [folder_of(x, *repeat) for repeat in repeats])
        for x in mechanisms
    }
    for split in list(splits)[1:]:
        build(mechanisms[0], repeats[0][0], split)
    for seed in seeds or []:
        plan.settings(seed=seed)
    results: dict[str, list[Metrics]] = {mechanism: [] for mechanism in mechanisms}
    for (seed, split), mechanism in itertools.product(repeats, mechanisms):
        folder = folder_of(mechanism, seed, split)
        metrics = build(mechanism, seed, split).finish(folder, resume=True).metrics
        results[mechanism].append(_numbers(metrics, folder / METRICS))

    scores = _shared_scores(results)
    rows = _rows(results, scores)
    if is_first_process():
        table = ([*row, positions[row.attention]] for row in rows)
        write_atomically(Path(out, TABLE), as_csv([*ComparisonRow._fields, "positions"], table))
        title = f"{Path(dataset.train.name).name}, {len(repeats)} × {len(mechanisms)} runs"
        write_atomically(Path(out, PLOT), _plot(scores, title))
    return rows


def folder_name(attention: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", attention.replace("/", "+")).strip("._")


def _positions(run: Run[AnyModel], folders: list[Path]) -> str:
    """Those that all of one mechanism's runs add to the input. Says what each layer has."""
    attention = run.settings.attention
    found = {run.positions_in(RunFolder(folder)) for folder in folders}
    if len(found) > 1:
        raise InputError(
            f"the runs of {attention} would differ in their positions, {listing(sorted(found))}, "
            f"since some in {folders[0].parent} began with others: choose another folder with --out"
        )
    (added,) = found
    if run.plan.describes:
        layers = by_layer(
            [
                m.name + ", which knows positions" * m.choice.layer.knows_positions
                for m in run.model.network.mechanisms
            ]
        )
        line = f"{attention}: positions added to the input: {added}; {'; '.join(layers)}"
        print(printable(line), flush=True)
    return added


def _check_distinct(name: str, values: Iterable[object]) -> None:
    listed = list(values)
    if len(set(listed)) < len(listed):
        raise InputError(f"{name} lists the same thing twice: {listed}")


def _numbers(metrics: Metrics, file: Path) -> Metrics:
    """What a comparison uses. A measure keyed by length becomes one for each length."""
    found = {name: metrics[name] for name in ("parameters", "train_seconds")}
    for name, value in metrics.items():
        if name.startswith(_MEASURES):
            for key, number in value.items() if isinstance(value, dict) else [("", value)]:
                found[f"{name}@{key}" if key else name] = math.nan if number is None else number
    for name, number in found.items():
        if type(number) not in (int, float) or abs(number) > sys.float_info.max:
            raise InputError(
                f"{file}: {name} should be a number, and is {number!r:.60}; "
                "delete the file, and the run will be scored again"
            )
    return found


def _shared_scores(results: dict[str, list[Metrics]]) -> dict[str, dict[str, list[float]]]:
    """By mechanism and measure, the value in each run. Older runs may lack some measures."""
    runs = [run for listed in results.values() for run in listed]
    names = dict.fromkeys(name for run in runs for name in run if name.startswith(_MEASURES))
    shared = [name for name in names if all(name in run for run in runs)]
    advice = f"delete a run's {METRICS}, and it will be scored again"
    if not shared:
        raise InputError(f"the runs have no measure in common; {advice}")
    if others := [name for name in names if name not in shared]:
        warnings.warn(f"only some runs have {listing(others)}; {advice}", stacklevel=3)
    return {
        mechanism: {name: [float(run[name]) for run in listed] for name in shared}
        for mechanism, listed in results.items()
    }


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


def _plot(scores: dict[str, dict[str, list[float]]], title: str) -> bytes:
    first = next(iter(scores.values()))
    lengths = [
        x[1] for name in first if (x := re.fullmatch(r"test_bits_per_byte@([1-9]\d{0,8})", name))
    ]
    if lengths:
        by_length = {
            mechanism: {n: found[f"test_bits_per_byte@{n}"] for n in lengths}
            for mechanism, found in scores.items()
        }
        return length_plot(by_length, title)
    # A baseline is one more row beside the models, on the axes of the same measure.
    rows = {
        mechanism: {name: x for name, x in found.items() if not name.startswith(_BASELINES)}
        for mechanism, found in scores.items()
    }
    for name, values in first.items():
        if name.startswith(_BASELINES):
            baseline, _, measure = name.partition("_")
            rows.setdefault(f"({baseline})", {})[f"test_{measure}"] = values
    return score_plot(rows if any(rows[name] for name in scores) else scores, title)
