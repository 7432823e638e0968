"""The tasks. Each file has a task's settings, batches, metrics and predictions."""

from arrayattn.training._errors import InputError
from arrayattn.training._model import AnyModel
from arrayattn.training._tasks.forecast import ForecastModel
from arrayattn.training._tasks.images import ImageModel
from arrayattn.training._tasks.recall import RecallModel
from arrayattn.training._tasks.series import SeriesModel
from arrayattn.training._tasks.text import TextModel

TASKS: dict[str, type[AnyModel]] = {
    "text": TextModel,
    "series": SeriesModel,
    "forecast": ForecastModel,
    "images": ImageModel,
    "recall": RecallModel,
}


def task_named(name: str) -> type[AnyModel]:
    if name not in TASKS:
        raise InputError(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    return TASKS[name]
