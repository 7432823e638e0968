"""The forecasting task: from tables to batches, errors and predictions."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from arrayattn.training._data import Array, Observations, is_path, listing, spread
from arrayattn.training._data.embedded import noisy_oscillator
from arrayattn.training._data.observations import spelled
from arrayattn.training._errors import InputError
from arrayattn.training._model import Batch, Examples, Metrics, Model, NamedColumns, in_groups
from arrayattn.training._network import Inputs, Layout
from arrayattn.training._plots import Panel, forecast_plot
from arrayattn.training._readers.observations import read_observations
from arrayattn.training._tasks.forecast import errors
from arrayattn.training._tasks.forecast.calendar import next_times
from arrayattn.training._tasks.forecast.season import usual_season
from arrayattn.training._tasks.forecast.settings import ForecastPreparation, ForecastSettings
from arrayattn.training._tasks.forecast.stream import Stream

_PANELS, _PLOTTED_ROWS = 6, 200
_FAR = 5  # new data this many times off the old data's scale gets a scale of its own


class _Rows(NamedTuple):
    times: Array  # (rows,): numbers, datetime64, or Timestamps if zoned. NaT is an unknown date
    values: Array  # (rows, targets)


class Forecast(_Rows):
    """What a forecaster predicts. It unpacks as `times, values`."""

    ids: list[str] | None = None  # the series of each row, if the data names them
    targets: list[str] | None = None  # the columns of `values`
    steps: Array | None = None  # with a horizon, each row's number after its series' last value


class ForecastModel(Model[ForecastSettings, ForecastPreparation, Observations]):
    """A forecaster of one series or many, from a table with a time column and channels."""

    task = "forecast"
    _baseline = ("softmax", "sc-rfa")
    _splits_in_time = True
    _settings_type = ForecastSettings
    _preparation_type = ForecastPreparation

    def predict(self, data: Any, *, frequency: str | None = None, **options: Any) -> Forecast:
        """With `horizon=N`, the N rows after each series' last value.

        Otherwise each row after the first, from the rows before it, where rows at the end that
        have only a time look ahead. If there are none, the horizon is that of training, unless 1.
        Later dates keep to the calendar that the data shows, or to a pandas `frequency`.
        """
        data, settings = self._take_to_predict(data, options)
        known, horizon = self.preparation, settings.horizon
        self._check_kind(data)
        valued = ~np.isnan(data.values[:, known.predicted]).all(axis=1)
        filled = np.ones_like(data.sizes)  # the rows of each series up to its last value
        np.maximum.at(filled, data.series[valued], data.places[valued] + 1)
        asked = "horizon" in options or frequency is not None
        only_ahead = asked or (horizon > 1 and (filled == data.sizes).all())
        undated = np.zeros(len(data), bool)
        if only_ahead:
            data = data.head(np.minimum(data.sizes, filled + horizon))
            data, undated = self._extended(data, filled + horizon, frequency)
        stream, blank = self._stream(data), data.sizes - filled
        values = np.full((len(data), len(known.predicted)), np.nan)
        origins = data.firsts + filled - 1
        with self._inference():
            for rows, found in [] if only_ahead else self._direct(stream, limit=0):
                values[rows + 1] = found[:, 0]
            for group in in_groups(np.flatnonzero(blank), settings.length):
                most = blank[group].max()
                found = stream.roll(self._run, origins[group], most, settings.length, given=True)
                rows, exists = stream.later(origins[group], np.arange(1, most + 1))
                values[rows[exists]] = found[exists]
        others = np.delete(data.values, known.predicted, axis=1)
        read = data.places >= (filled + stream.horizon - 1)[data.series]
        if (
            blank.max() > stream.horizon
            and np.isnan(others[read & (data.places < (data.sizes - 1)[data.series])]).any()
        ):
            self._warn_of_held_channels()
        shown = data.places >= (filled if only_ahead else np.maximum(data.context, 1))[data.series]
        forecast = Forecast(data.local_stamps(shown), values[shown])
        if undated.any():
            forecast.times[undated[shown]] = np.datetime64("NaT") if data.zones is None else pd.NaT
        if only_ahead:
            forecast.steps = (data.places + 1 - filled[data.series])[shown]
        forecast.ids = data.ids and [data.ids[index] for index in data.series[shown]]
        forecast.targets = [known.channels[index] for index in known.predicted]
        return forecast

    def _predicted_columns(self, source: Any, **options: Any) -> NamedColumns:
        """Steps are numbered where a date is unknown."""
        frequency = options.pop("frequency", None)
        data = self._take_to_predict(source, options)[0]
        forecast: Any = self.predict(data, frequency=frequency, **options)
        times, id_heading = spelled(forecast.times), "/".join(data.roles.get("id", ["id"]))
        columns: NamedColumns = [] if forecast.ids is None else [(id_heading, forecast.ids)]
        if None in times:
            columns.append(("step", forecast.steps.tolist()))
        if set(times) != {None}:
            columns.append(("time", times))
        return [*columns, *zip(forecast.targets, forecast.values.T.tolist(), strict=True)]

    def _extended(
        self, data: Observations, sizes: Array, frequency: str | None
    ) -> tuple[Observations, Array]:
        """With blank rows up to those sizes; and by row, whether its date is unknown."""
        times, known = next_times(data, sizes - data.sizes, self.preparation.time_scale, frequency)
        if not known.all():
            which = f" for {listing(np.array(data.ids)[~known].tolist(), 3)}" if data.ids else ""
            warnings.warn(
                f"the dates of {data.name} show no pattern that covers the horizon{which}, so the "
                "steps are numbered; give --frequency, such as D or h, or end the file with rows "
                "that have only a time",
                stacklevel=3,
            )
        longer = data.with_blank_rows(times)
        return longer, ~known[longer.series] & (longer.places >= data.sizes[longer.series])

    def _warn_of_held_channels(self) -> None:
        known = self.preparation
        if others := [x for i, x in enumerate(known.channels) if i not in known.predicted]:
            warnings.warn(
                f"past the trained horizon of {self.settings.horizon}, the last known values of "
                f"{listing(others)} stand in for later ones; training with a longer --horizon "
                "avoids that",
                stacklevel=3,
            )

    def _layout(self) -> Layout:
        known, horizon = self.preparation, self.settings.horizon
        inputs, outputs = 3 * len(known.channels) + 1 + horizon, horizon * len(known.predicted)
        return Layout(inputs, outputs, self.settings.length, causal=True)

    @classmethod
    def _sources(cls, source: Any) -> list[Any]:
        frames = isinstance(source, list) and {type(x) for x in source} == {pd.DataFrame}
        return source if frames else super()._sources(source)

    @classmethod
    def _read_one(
        cls,
        source: Any,
        settings: ForecastSettings,
        like: Observations | ForecastPreparation | None = None,
    ) -> list[Observations]:
        named = isinstance(like, Observations) or (like and like.named)
        channels = like.channels if like and named else None
        source = source.to_frame() if isinstance(source, pd.Series) else source
        if is_path(source) or isinstance(source, pd.DataFrame):
            how = settings.model_copy(update={"channels": channels or settings.channels})
            return [read_observations(source, how)]
        if like is None and settings.channels:
            raise InputError("channels chooses among a table's columns, and there is no table")
        if source is None:
            return [noisy_oscillator()]
        if isinstance(source, tuple) and len(source) in (2, 3):
            source = Observations(*source)
        if not isinstance(source, Observations):
            raise InputError(
                f"expected a path, a DataFrame or a tuple (times, values), got {source!r:.60}"
            )
        return [source.matched(channels)]

    @classmethod
    def _prepare(
        cls, settings: ForecastSettings, train: Observations, earlier: Any = None
    ) -> ForecastPreparation:
        found = ForecastPreparation.of(train, settings)
        if (
            earlier is None
            or earlier.by_series
            or found.by_series
            or earlier.channels != found.channels
        ):
            return found.model_copy(
                update={"by_series": True} if earlier and earlier.by_series else {}
            )
        ratios = np.divide(found.change + found.deviation, earlier.change + earlier.deviation)
        shifts = np.subtract(found.mean, earlier.mean) / earlier.deviation
        if max(ratios.max(), 1 / ratios.min(), np.abs(shifts).max()) > _FAR:
            return found
        kept = earlier.model_dump(include={"mean", "deviation", "change"})
        return found.model_copy(update=kept)

    def _check_kind(self, data: Observations) -> None:
        known = self.preparation
        if data.values.shape[1] != len(known.channels):
            found = data.channels or data.values.shape[1]
            raise InputError(f"{data.name} has channels {found}; the model has {known.channels}")
        if data.dated != known.dated:
            kinds = ("numbers", "dates")
            raise InputError(
                f"{data.name} has {kinds[data.dated]} for times, "
                f"and the training data had {kinds[known.dated]}"
            )

    def _stream(self, data: Observations) -> Stream:
        self._check_kind(data)
        if data.sizes.max() < 2:
            raise InputError(
                f"{data.name} has one row in a series; a forecast needs an earlier one"
            )
        return Stream(data, self.preparation, self.settings.horizon)

    def _examples(self, data: Observations) -> Examples:
        stream = self._stream(data)
        windows = stream.windows(self.settings.length)
        if not len(windows.starts):
            raise InputError(f"{data.name} has no rows")

        def batch(indices: Array, rng: np.random.Generator | None) -> Batch:
            if rng is None:
                rows, owned = stream.rows(windows, indices)
                targets = np.where(owned[..., None], stream.wanted(rows), math.nan)
            else:
                shifts = rng.integers(windows.length, size=len(indices))
                rows = stream.shifted(windows.starts[indices], shifts, windows.length)
                targets = stream.wanted(rows)
            return Batch(stream.inputs(rows), torch.from_numpy(targets).float())

        return Examples(len(windows.starts), batch)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = (outputs.float() - targets.nan_to_num()).where(~targets.isnan(), 0)
        if self.settings.loss == "huber":
            return torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="sum")
        return errors.square().sum()

    def _check(self, data: Observations, settings: ForecastSettings) -> None:
        stream = self._stream(data)
        context = np.maximum(data.context, 1)
        if (most := (data.sizes - context).max()) < settings.horizon > 1:
            raise InputError(
                f"{data.name} has {most} rows to score in a series, fewer than the horizon of "
                f"{settings.horizon}; give more test data, or a shorter --horizon"
            )
        origins = np.flatnonzero(data.places >= context[data.series]) - 1
        if np.isnan(stream.truth(origins, 1)[:, 0] - stream.last[origins][:, stream.targets]).all():
            raise InputError(f"{data.name} has no value to score")

    def _measure(self, data: Observations, settings: ForecastSettings) -> Metrics:
        stream, horizon, limit = self._stream(data), settings.horizon, settings.eval_limit
        # A run of format version 1 has no season.
        season = settings.season or self.preparation.season or usual_season(data, None)
        if horizon <= stream.horizon:
            forecasts = ((rows, found[:, :horizon]) for rows, found in self._direct(stream, limit))
            return errors.measure(stream, forecasts, horizon, season)
        self._warn_of_held_channels()
        origins = np.flatnonzero(data.places >= np.maximum(data.context, 1)[data.series]) - 1
        origins = origins[spread(len(origins), limit and max(1, limit // horizon))]
        rolled = (
            (rows, stream.roll(self._run, rows, horizon, settings.length, given=False))
            for rows in in_groups(origins, settings.length)
        )
        return errors.measure(stream, rolled, horizon, season)

    def _run(self, inputs: Inputs) -> Array:
        outputs: Array = self.network(inputs)[0].cpu().numpy()
        return outputs

    def _direct(self, stream: Stream, limit: int) -> Iterator[tuple[Array, Array]]:
        """Groups of about `limit` origins in all, with their forecasts over the trained horizon."""
        windows = stream.windows(self.settings.length)
        most = limit and max(1, limit // math.ceil(windows.length / 2))
        for group in in_groups(spread(len(windows.starts), most), windows.length):
            rows, owned = stream.rows(windows, group)
            origins, outputs = rows[owned], self._run(stream.inputs(rows))[owned]
            yield origins, stream.forecasts(origins, outputs, stream.last[origins])

    def _plot(self, data: Observations, title: str) -> bytes:
        """The first test rows of a few series and targets, forecast a horizon at a time."""
        stream, horizon, length = self._stream(data), self.settings.horizon, self.settings.length
        context = np.maximum(data.context, 1)
        scored, panels = np.flatnonzero(data.sizes > context), []
        for series in scored[spread(len(scored), max(1, _PANELS // len(stream.targets)))]:
            first, start = data.firsts[series], data.firsts[series] + context[series]
            stop = min(first + data.sizes[series], start + max(_PLOTTED_ROWS, horizon))
            origins = np.arange(start - 1, stop - 1, horizon)
            with self._inference():
                groups = in_groups(origins, length)
                found = np.concatenate(
                    [stream.roll(self._run, x, horizon, length, False) for x in groups]
                )
            rows = np.arange(max(first, start - max(horizon, (stop - start) // 4)), stop)
            for place, channel in enumerate(stream.targets[:_PANELS]):
                name = self.preparation.channels[channel]
                name = f"{data.ids[series]}: {name}" if data.ids else name
                forecast = found[..., place].ravel()[: stop - start]
                truth = data.values[rows, channel]
                panels.append(Panel(name, data.wall_stamps(rows), truth, forecast))
        return forecast_plot(panels, horizon, title)
