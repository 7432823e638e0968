"""From the metrics of a comparison's runs to its table: means, spreads and paired differences."""

import math
import statistics
import sys
import warnings
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arrayattn._support.optional import require
from arrayattn.training._data import Array, listing
from arrayattn.training._errors import InputError
from arrayattn.training._figures import BASELINES, Outcome
from arrayattn.training._folders import METRICS
from arrayattn.training._model import Metrics
from arrayattn.training._reports import as_csv

_COSTS = ("tokens_per_second", "peak_memory")  # older runs lack them
_MEASURES = ("test_", "swapped_bits", "swapped_perplexity", "accuracy_", *BASELINES)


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
    difference_low: float | None = None  # a 95% confidence interval over the seeds; None for one
    difference_high: float | None = None
    tokens_per_second: int | None = None
    peak_memory: int | None = None  # bytes
    learning_rates: tuple[float, ...] = ()  # one, unless the folds chose differently


def numbers_of(metrics: Metrics, file: Path) -> Metrics:
    """What a comparison uses. A measure keyed by length becomes one for each length."""
    found = {
        name: metrics[name] for name in ("parameters", "train_seconds", *_COSTS) if name in metrics
    }
    if isinstance(by_position := metrics.get("by_position"), dict):
        for key, x in by_position.items():
            if isinstance(x, dict) and x.get("loss") is not None:
                found[f"loss_by_position@{key}"] = x["loss"]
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


def shared_scores(results: dict[str, list[Metrics]]) -> dict[str, dict[str, list[float]]]:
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


def comparison_rows(
    outcomes: dict[str, list[Outcome]], scores: dict[str, dict[str, list[float]]], seeds: int
) -> list[ComparisonRow]:
    first = next(iter(scores))
    rows = []
    for metric, mechanism in product(scores[first], scores):
        values, runs = np.array(scores[mechanism][metric]), [x.metrics for x in outcomes[mechanism]]
        differences = values - scores[first][metric]
        paired, repeated = mechanism != first, len(runs) > 1
        # A seed's folds share their data, so together they count as one observation.
        by_seed = differences.reshape(seeds, -1).mean(axis=1)
        low, high = _interval(by_seed) if paired and seeds > 1 else (None, None)
        speeds, peaks = ([run[name] for run in runs if name in run] for name in _COSTS)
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
                difference_low=low,
                difference_high=high,
                tokens_per_second=round(statistics.median(speeds)) if speeds else None,
                peak_memory=max(peaks, default=None),
                learning_rates=tuple(sorted({x.learning_rate for x in outcomes[mechanism]})),
            )
        )
    return rows


def _interval(values: Array) -> tuple[float, float]:
    """Student's 95% interval for their mean."""
    quantile = require("scipy.special", extra="train").stdtrit(len(values) - 1, 0.975)
    reach = quantile * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - reach), float(values.mean() + reach)


def comparison_table(rows: list[ComparisonRow], positions: dict[str, str]) -> str:
    listed = ([*x[:-1], " ".join(map(str, x.learning_rates)), positions[x.attention]] for x in rows)
    return as_csv([*ComparisonRow._fields, "positions"], listed)
