"""Train small Transformers with any mechanism, on text, series, forecasts, images and recall."""

from arrayattn._support.optional import needs_extra

with needs_extra("train"):
    from arrayattn.training._api import (
        train_forecast,
        train_images,
        train_recall,
        train_series,
        train_text,
        training_step,
    )
    from arrayattn.training._comparison import compare
    from arrayattn.training._errors import InputError, TrainingError
    from arrayattn.training._loading import load
    from arrayattn.training._summary import ComparisonRow
    from arrayattn.training._tasks.classes import Prediction
    from arrayattn.training._tasks.forecast import Forecast, ForecastModel
    from arrayattn.training._tasks.images import ImageModel
    from arrayattn.training._tasks.recall import RecallModel
    from arrayattn.training._tasks.series import SeriesModel
    from arrayattn.training._tasks.text import TextModel

__all__ = [
    "ComparisonRow",
    "Forecast",
    "ForecastModel",
    "ImageModel",
    "InputError",
    "Prediction",
    "RecallModel",
    "SeriesModel",
    "TextModel",
    "TrainingError",
    "compare",
    "load",
    "train_forecast",
    "train_images",
    "train_recall",
    "train_series",
    "train_text",
    "training_step",
]
