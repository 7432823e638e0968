"""Train small Transformers with any mechanism, on text, series, forecasts and images."""

from arrayattn._optional import needs_extra

with needs_extra("train"):
    from arrayattn.training._api import train_forecast, train_images, train_series, train_text
    from arrayattn.training._comparison import compare
    from arrayattn.training._errors import InputError, TrainingError
    from arrayattn.training._runs import load, training_step

__all__ = [
    "InputError",
    "TrainingError",
    "compare",
    "load",
    "train_forecast",
    "train_images",
    "train_series",
    "train_text",
    "training_step",
]
