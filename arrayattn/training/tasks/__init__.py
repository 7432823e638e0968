"""The four tasks. Each file has a task's settings, batches, metrics and predictions."""

from typing import Any

from arrayattn.training.errors import InputError
from arrayattn.training.model import Model
from arrayattn.training.tasks.forecast import ForecastModel
from arrayattn.training.tasks.images import ImageModel
from arrayattn.training.tasks.series import SeriesModel
from arrayattn.training.tasks.text import TextModel

TASKS: dict[str, type[Model[Any, Any, Any]]] = {
    "text": TextModel,
    "series": SeriesModel,
    "forecast": ForecastModel,
    "images": ImageModel,
}


def task_named(name: str) -> type[Model[Any, Any, Any]]:
    if name not in TASKS:
        raise InputError(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    return TASKS[name]
