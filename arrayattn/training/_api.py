"""The training calls.

Each `train_` call takes paths, DataFrames or arrays, or else embedded data. Without test data, a
share of the training data is held out. `out` is a run folder to write, and `resume` continues the
run in it. `options` are the command line's, with underscores: `attention="agf:order=3"`.
In place of `--quiet`, there is no progress bar unless `progress=True`.
The model that comes back has `metrics`, `evaluate` and `predict`.
"""

import itertools
from collections.abc import Callable
from typing import Any

from arrayattn.training._folders import Folder
from arrayattn.training._runs import Run
from arrayattn.training._tasks import task_named
from arrayattn.training._tasks.forecast import ForecastModel
from arrayattn.training._tasks.images import ImageModel
from arrayattn.training._tasks.recall import RecallModel
from arrayattn.training._tasks.series import SeriesModel
from arrayattn.training._tasks.text import TextModel


def train_text(
    train: Any = None,
    test: Any = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    **options: Any,
) -> TextModel:
    """Train a language model on files or folders, on `bytes`, or on a uint8 array of UTF-8.

    Each file, and each item of a list, is a document of its own.
    """
    return Run.of(TextModel, train, test, options).finish(out, resume=resume)


def train_series(
    train: Any = None,
    test: Any = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    **options: Any,
) -> SeriesModel:
    """Train a classifier on paths, a DataFrame, `(cases, labels)` or `(cases, labels, times)`.

    A case is an array `(length, channels)` with NaN for a missing value, a DataFrame, a list of
    strings, or a pair of such lists. With `regression=True` the labels are numbers to predict.
    """
    return Run.of(SeriesModel, train, test, options).finish(out, resume=resume)


def train_forecast(
    train: Any = None,
    test: Any = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    **options: Any,
) -> ForecastModel:
    """Train a forecaster on paths, a DataFrame, or a tuple `(times, values)`.

    `times` is `(rows,)`, as numbers or datetime64, and `values` is `(rows, channels)`.
    `id_column` tells a table's series apart, and `horizon` and `targets` say what to forecast.
    """
    return Run.of(ForecastModel, train, test, options).finish(out, resume=resume)


def train_images(
    train: Any = None,
    test: Any = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    **options: Any,
) -> ImageModel:
    """Train a ViT on a path, or on a tuple `(pixels, labels)`.

    `pixels` is `(count, height, width[, channels])`: integers to 255, or floats from 0 to 1.
    """
    return Run.of(ImageModel, train, test, options).finish(out, resume=resume)


def train_recall(*, out: Folder | None = None, resume: bool = False, **options: Any) -> RecallModel:
    """Train on multi-query associative recall, whose examples it makes itself."""
    return Run.of(RecallModel, None, None, options).finish(out, resume=resume)


def training_step(task: str, data: Any = None, **options: Any) -> Callable[[], float]:
    """For timing: a function that takes one optimiser step of a new model, and gives its loss."""
    trainer = Run.of(task_named(task), data, None, options).trainer
    counter = itertools.count()
    return lambda: trainer.step(next(counter) % trainer.steps)
