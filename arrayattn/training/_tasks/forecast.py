"""Prediction of the next observation of a stream, at regular or irregular times.

The token of row i holds the last value seen in each channel, its change, which channels row i
has, and the gaps before and after it. So every mechanism knows the times, and RoPE and RFA get
them as `times` too. The output is the change from the last value seen to row i + 1.
"""

import math
import os
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from arrayattn.training._data import MAX_LENGTH, Array, Observations, spread
from arrayattn.training._errors import InputError
from arrayattn.training._model import Batch, Examples, Metrics, Model, in_groups
from arrayattn.training._network import Inputs, Layout
from arrayattn.training._readers.embedded import noisy_oscillator
from arrayattn.training._readers.observations import read_observations
from arrayattn.training._settings import Record, Settings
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
    for_evaluation = ("eval_limit",)
    for_reading = ("time_column", "time_format", "decimal")

    length: int = Field(64, ge=2, le=MAX_LENGTH, description="rows in a window")
    loss: Literal["squared", "huber"] = Field("squared", description="huber suits outliers")
    time_column: str | None = Field(None, description="if not the one so named, or the first")
    channels: list[str] | None = Field(None, min_length=1, description="if not all other columns")
    time_format: str | None = Field(None, description="as for strptime, such as %d/%m/%Y")
    decimal: Literal["point", "comma"] | None = Field(None, description="if the file leaves doubt")
    eval_limit: int = Field(100_000, ge=0, description="test rows to score; 0 for all")


class ForecastPreparation(Record):
    channels: list[str]
    named: bool  # otherwise channels go by their order
    mean: list[Level]
    deviation: list[Scale]
    change: list[Scale]  # root mean square of the step from one value to the next
    time_scale: Scale  # the typical gap; in seconds if `dated`
    dated: bool

    def model_post_init(self, _: object) -> None:
        if not len(self.channels) == len(self.mean) == len(self.deviation) == len(self.change):
            raise ValueError("each channel needs a mean, a deviation and a change")


class Forecast(NamedTuple):
    """What a forecaster predicts."""

    times: Array  # (rows,)
    values: Array  # (rows, channels), each row predicted from the rows before it


class _Stream(NamedTuple):
    """By row, for all rows but the last."""

    features: Tensor
    times: Array
    last: Array  # the latest value of each channel, NaN before its first
    following: Array  # the next row


class ForecastModel(Model[ForecastSettings, ForecastPreparation, Observations]):
    """A predictor of the next row of a CSV file with a time column and channels."""

    task = "forecast"
    _baseline = ("softmax", "sc-rfa")
    _settings_type = ForecastSettings
    _preparation_type = ForecastPreparation

    def predict(self, data: Any, **options: Any) -> Forecast:
        """Each row after the first, from the rows before it.

        To look ahead, end the data with a row that has a time and no values.
        """
        observations = self._take_to_predict(data, options)
        stream = self._stream(observations)
        with self._inference():
            rows, values = self._predicted(stream, observations.start, limit=0)
        times = observations.times[rows + 1]
        if observations.dated:
            times = np.round(times * 1e6).astype(np.int64).astype("datetime64[us]")
        return Forecast(times, values)

    def _layout(self) -> Layout:
        channels = len(self.preparation.channels)
        return Layout(3 * channels + 2, channels, self.settings.length, causal=True)

    @classmethod
    def _read(
        cls,
        source: Any,
        settings: ForecastSettings,
        like: Observations | ForecastPreparation | None = None,
    ) -> list[Observations]:
        if isinstance(source, str | os.PathLike):
            options = settings.model_dump(include=set(settings.for_reading))
            channels = settings.channels
            if isinstance(like, Observations) or (like and like.named):
                channels = like.channels or channels
            return [read_observations(Path(source), channels=channels, **options)]
        if like is None and settings.channels:
            raise InputError("channels chooses among a file's columns, and there is no file")
        if source is None:
            return [noisy_oscillator()]
        if isinstance(source, tuple) and len(source) in (2, 3):
            source = Observations(*source)
        if not isinstance(source, Observations):
            raise InputError(f"expected a path or a tuple (times, values), got {source!r:.60}")
        return [source]

    @classmethod
    def _prepare(cls, settings: ForecastSettings, train: Observations) -> ForecastPreparation:
        if len(train) <= settings.length:
            raise InputError(
                f"{train.name} is shorter than one window: it has {len(train)} rows and needs "
                f"{settings.length + 1}; give more rows, or a shorter --length"
            )
        names = train.channels or [f"column {i + 2}" for i in range(train.values.shape[1])]
        changes = []
        for name, column in zip(names, train.values.T, strict=True):
            steps = np.diff(column[~np.isnan(column)])
            if not len(steps):
                raise InputError(f"{train.name} has fewer than two values of {name!r}")
            changes.append(typical_change(steps))
        mean, deviation = mean_and_deviation(train.values)
        return ForecastPreparation(
            channels=names,
            named=train.channels is not None,
            mean=mean,
            deviation=deviation,
            change=changes,
            time_scale=typical_gap([train.times]),
            dated=train.dated,
        )

    def _stream(self, data: Observations) -> _Stream:
        known, values = self.preparation, data.values
        renamed = known.named and data.channels not in (None, known.channels)
        if renamed or values.shape[1] != len(known.channels):
            found = data.channels or values.shape[1]
            raise InputError(f"{data.name} has channels {found}; the model has {known.channels}")
        if data.dated != known.dated:
            kinds = ("numbers", "dates")
            raise InputError(
                f"{data.name} has {kinds[data.dated]} for times, "
                f"and the training data had {kinds[known.dated]}"
            )
        if len(data) < 2:
            raise InputError(f"{data.name} has one row; a forecast needs an earlier one")
        present = ~np.isnan(values)
        latest = np.maximum.accumulate(np.where(present, np.arange(len(data))[:, None], 0))
        last = np.take_along_axis(values, latest, axis=0)
        level = (last - known.mean) / known.deviation
        change = np.diff(last, axis=0, prepend=last[:1]) / known.change
        times = (data.times - data.times[0]) / known.time_scale
        gaps = np.log1p(np.diff(times, prepend=times[0] - 1))[:, None] - math.log(2)
        # asinh is linear for usual values, and tames outliers and levels that drift away.
        squashed = 3 * np.arcsinh(np.nan_to_num(np.hstack([level, change])) / 3)
        features = np.hstack([squashed[:-1], ~present[:-1], gaps[:-1], gaps[1:]])
        return _Stream(torch.from_numpy(features).float(), times[:-1], last[:-1], values[1:])

    def _windows(self, stream: _Stream, first: int) -> tuple[Array, Array]:
        """Windows that cover the rows from `first` on, and which rows each one answers for.

        Windows overlap by half, so each such row has at least half a window before it.
        """
        count = len(stream.times)
        length = min(self.settings.length, count)
        stride = math.ceil(length / 2)
        owned_from = np.arange(first, count, stride)
        starts = (owned_from + stride - length).clip(0, count - length)
        rows = starts[:, None] + np.arange(length)
        return rows, (rows >= owned_from[:, None]) & (rows < owned_from[:, None] + stride)

    def _examples(self, data: Observations) -> Examples:
        stream = self._stream(data)
        changes = torch.from_numpy((stream.following - stream.last) / self.preparation.change)
        windows, owned = self._windows(stream, max(data.start - 1, 0))
        if not len(windows):
            raise InputError(f"{data.name} has no rows")
        length = windows.shape[1]
        starts = len(changes) - length + 1

        def batch(indices: Array, rng: np.random.Generator | None) -> Batch:
            if rng is None:
                rows = windows[indices]
                targets = changes[rows].where(torch.from_numpy(owned[indices, :, None]), math.nan)
            else:
                shifted = (windows[indices, 0] + rng.integers(length, size=len(indices))) % starts
                rows = shifted[:, None] + np.arange(length)
                targets = changes[rows]
            return Batch(_inputs(stream, rows), targets.float())

        return Examples(len(windows), batch)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = (outputs.float() - targets.nan_to_num()).where(~targets.isnan(), 0)
        if self.settings.loss == "huber":
            return torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="sum")
        return errors.square().sum()

    def _check(self, data: Observations, settings: ForecastSettings) -> None:
        stream = self._stream(data)
        if np.isnan(stream.following - stream.last)[max(data.start - 1, 0) :].all():
            raise InputError(f"{data.name} has no value to score")

    def _measure(self, data: Observations, settings: ForecastSettings) -> Metrics:
        stream = self._stream(data)
        rows, predicted = self._predicted(stream, data.start, settings.eval_limit)
        truth = stream.following[rows]
        scored = ~np.isnan(truth - stream.last[rows])
        errors = {"test": predicted - truth, "persistence": stream.last[rows] - truth}
        metrics: Metrics = {}
        for name, error in errors.items():
            metrics[f"{name}_mse"] = float(np.mean(error[scored] ** 2))
            metrics[f"{name}_mae"] = float(np.mean(np.abs(error[scored])))
        metrics["channels"] = {
            channel: {
                f"{name}_mse": float(np.mean(error[scored[:, index], index] ** 2))
                for name, error in errors.items()
            }
            for index, channel in enumerate(self.preparation.channels)
            if scored[:, index].any()
        }
        return metrics | {"scored_values": int(scored.sum())}

    def _predicted(self, stream: _Stream, start: int, limit: int) -> tuple[Array, Array]:
        """Rows of the stream, and what the model expects in the row after each."""
        windows, owned = self._windows(stream, max(start - 1, 0))
        chosen = spread(len(windows), limit and max(1, limit // owned[0].sum()))
        outputs = [
            self.network(_inputs(stream, windows[group]))[0].cpu().numpy()[owned[group]]
            for group in in_groups(chosen, windows.shape[1])
        ]
        rows = windows[chosen][owned[chosen]]
        last = np.where(np.isnan(stream.last[rows]), self.preparation.mean, stream.last[rows])
        return rows, last + np.concatenate(outputs) * np.array(self.preparation.change)


def _inputs(stream: _Stream, rows: Array) -> Inputs:
    times = stream.times[rows]
    return Inputs(stream.features[rows], times=times - times[:, :1])
