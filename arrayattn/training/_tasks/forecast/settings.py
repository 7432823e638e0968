"""A forecaster's options, and what it learns about its training data."""

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from arrayattn.training._data import MAX_LENGTH, Observations, by_name
from arrayattn.training._errors import InputError
from arrayattn.training._settings import Column, Columns, Record, Settings
from arrayattn.training._tasks.forecast.season import usual_season
from arrayattn.training._tasks.scaling import (
    Level,
    Scale,
    mean_and_deviation,
    typical_change,
    typical_gap,
)


class ForecastSettings(Settings):
    defaults: ClassVar[dict[str, Any]] = {
        "attention": "sc-rfa",
        "steps": 600,
        "learning_rate": 2e-3,
        "validation": 0.15,
    }
    for_evaluation = ("eval_limit", "horizon", "season")
    for_prediction = ("horizon",)
    for_reading = ("time_column", "id_column", "time_format", "decimal")

    length: int = Field(64, ge=2, le=MAX_LENGTH, description="rows in a window")
    horizon: int = Field(1, ge=1, le=10_000, description="rows to forecast")
    loss: Literal["squared", "huber"] = Field("squared", description="huber suits outliers")
    time_column: Column = Field(None, description="or its parts; none takes the rows in order")
    id_column: Column = Field(None, description="what tells series apart; none for one series")
    channels: Columns = Field(None, description="the inputs, if not all other columns")
    targets: Columns = Field(None, description="what to forecast, if not all channels")
    time_format: str | None = Field(None, description="as for strptime, such as %d/%m/%Y")
    decimal: Literal["point", "comma"] | None = Field(None, description="if the file leaves doubt")
    season: int | None = Field(None, ge=1, le=10**9, description="the seasonal baseline's rows")
    eval_limit: int = Field(100_000, ge=0, description="test rows to score; 0 for all")


class ForecastPreparation(Record):
    channels: list[str]
    named: bool  # otherwise channels go by their order
    mean: list[Level]
    deviation: list[Scale]
    change: list[Scale]  # root mean square of the step from one value to the next
    time_scale: Scale  # the typical gap; in seconds if `dated`
    dated: bool
    targets: list[NonNegativeInt] | None = Field(None, min_length=1)  # among the channels, or all
    by_series: bool = False  # each series is scaled by its own past, and not by the lists above
    season: PositiveInt | None = Field(None, le=10**9)

    def model_post_init(self, _: object) -> None:
        if not len(self.channels) == len(self.mean) == len(self.deviation) == len(self.change):
            raise ValueError("each channel needs a mean, a deviation and a change")
        if max(self.targets or [0]) >= len(self.channels):
            raise ValueError("each target must be a channel")

    @property
    def predicted(self) -> list[int]:
        return self.targets or list(range(len(self.channels)))

    @classmethod
    def of(cls, train: Observations, settings: ForecastSettings) -> "ForecastPreparation":
        if (longest := train.sizes.max()) < max(settings.length, settings.horizon + 1):
            subject = "the longest series of " * (len(train.sizes) > 1) + train.name
            raise InputError(
                f"{subject} is shorter than one window: it has {longest} rows and needs "
                f"{max(settings.length, settings.horizon + 1)}; give more rows, or a shorter "
                + ("--length" if longest < settings.length else "--horizon")
            )
        names = train.channels or [f"column {i + 2}" for i in range(train.values.shape[1])]
        changes, series = [], train.series
        for name, column in zip(names, train.values.T, strict=True):
            present = ~np.isnan(column)
            steps = np.diff(column[present])[np.diff(series[present]) == 0]
            if not len(steps):
                raise InputError(f"{train.name} has fewer than two values of {name!r}")
            changes.append(typical_change(steps))
        targets = None
        if settings.targets:  # a table's reader has found them already, whatever their case
            wanted = train.roles.get("targets", settings.targets)
            among = names if train.channels else train.roles.get("channels", names)
            targets = by_name(among, list(dict.fromkeys(wanted)), train.name)
        mean, deviation = mean_and_deviation(train.values)
        return cls(
            channels=names,
            named=train.channels is not None,
            mean=mean,
            deviation=deviation,
            change=changes,
            time_scale=typical_gap(train.gaps()),
            dated=train.dated,
            targets=targets,
            by_series=len(train.sizes) > 1,
            season=usual_season(train, targets),
        )
