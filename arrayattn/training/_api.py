"""The four training calls.

Each takes paths or arrays, and embedded data if given neither. Without test data, a share of the
training data is held out. `out` is a run folder to write, and `resume` continues the run in it.
`options` are the command line's, with underscores: `attention="agf:order=3"`, `steps=500`.
The model that comes back has `metrics`, `evaluate` and `predict`.
"""

from typing import Any

from arrayattn.training import _runs
from arrayattn.training._runs import Folder
from arrayattn.training._tasks.forecast import ForecastModel
from arrayattn.training._tasks.images import ImageModel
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
    """Train a language model on a path, on `bytes`, or on a uint8 array of UTF-8."""
    return _runs.train(TextModel, train, test, out, resume, options)


def train_series(
    train: Any = None,
    test: Any = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    **options: Any,
) -> SeriesModel:
    """Train a classifier on a path, or on a tuple `(cases, labels)` or `(cases, labels, times)`.

    A case is an array `(length, channels)` with NaN for a missing value, or a list of strings.
    """
    return _runs.train(SeriesModel, train, test, out, resume, options)


def train_forecast(
    train: Any = None,
    test: Any = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    **options: Any,
) -> ForecastModel:
    """Train a one-step forecaster on a path, or on a tuple `(times, values)`.

    `times` is `(rows,)`, as numbers or datetime64, and `values` is `(rows, channels)`.
    """
    return _runs.train(ForecastModel, train, test, out, resume, options)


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
    return _runs.train(ImageModel, train, test, out, resume, options)
