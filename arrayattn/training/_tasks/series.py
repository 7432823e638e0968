"""Classification of whole sequences, of measurements or of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch.nn.utils.rnn import pad_sequence

from arrayattn.training._data import MAX_LENGTH, Array, Series
from arrayattn.training._errors import InputError
from arrayattn.training._model import Batch, Examples, Metrics, Model, Reader, in_groups
from arrayattn.training._network import Inputs, Layout
from arrayattn.training._readers.embedded import digit_rows
from arrayattn.training._readers.series import read_series
from arrayattn.training._settings import Record, Settings
from arrayattn.training._tasks.classes import (
    Classes,
    Prediction,
    accuracies,
    class_indices,
    classes_of,
    prediction,
    read_cases,
    sample,
)
from arrayattn.training._tasks.scaling import Level, Scale, mean_and_deviation, typical_gap


class SeriesSettings(Settings):
    defaults: ClassVar[dict[str, Any]] = {"attention": "agf", "dropout": 0.1}
    paper: ClassVar[dict[str, Any]] = {
        "layers": 2,
        "width": 512,
        "heads": 8,
        "optimiser": "radam",
        "schedule": "constant",
        "learning_rate": 1e-3,
        "batch": 16,
        "epochs": 100,
    }
    for_evaluation = ("eval_limit",)
    for_files = ("characters",)
    for_reading = ("text_column", "label_column", "channels_first")

    text_column: str | None = Field(None, description="CSV and TSV: the column of sequences")
    label_column: str | None = Field(None, description="CSV and TSV: the column of labels")
    characters: bool = Field(False, description="CSV and TSV: a token is a character, not a word")
    channels_first: bool = Field(False, description=".npz: x is (cases, channels, length)")
    eval_limit: int = Field(10_000, ge=0, description="test cases to score; 0 for all")


class SeriesPreparation(Record):
    labels: Classes
    length: int = Field(ge=1, le=MAX_LENGTH)
    words: list[str] | None = None  # for token sequences; index 0 is kept for unknown tokens
    mean: list[Level] = Field(default_factory=list)
    deviation: list[Scale] = Field(default_factory=list)
    flags_missing: bool = False  # otherwise a missing value is only replaced by the mean
    time_scale: Scale | None = None  # the typical gap, if the cases have times

    def model_post_init(self, _: object) -> None:
        if len(self.mean) != len(self.deviation):
            raise ValueError("each channel needs a mean and a deviation")


class SeriesModel(Model[SeriesSettings, SeriesPreparation, Series]):
    """A classifier of series or token sequences, from .ts, .npz, CSV or TSV files."""

    task = "series"
    _baseline = ("softmax", "agf")
    _settings_type = SeriesSettings
    _preparation_type = SeriesPreparation

    def predict(self, data: Any, **options: Any) -> Prediction:
        """The class of each case of a file, a list of cases, or `(cases, None, times)`."""
        series = self._take_to_predict(data, options)
        with self._inference():
            probabilities = self._probabilities(series, np.arange(len(series)))
        return prediction(probabilities, self.preparation.labels)

    def _reader_to_predict(self, options: dict[str, Any]) -> Reader[Series]:
        # New cases need not have the label column that training named.
        return partial(self._read, needs_labels="label_column" in options)

    def _layout(self) -> Layout:
        known = self.preparation
        if known.words is not None:
            return Layout(len(known.words) + 1, len(known.labels), known.length, tokens=True)
        return Layout(len(known.mean) * (1 + known.flags_missing), len(known.labels), known.length)

    @classmethod
    def _read(
        cls, source: Any, settings: SeriesSettings, like: object = None, needs_labels: bool = True
    ) -> list[Series]:
        if source is None:
            return [digit_rows()]
        options = settings.model_dump(include={*settings.for_reading, *settings.for_files})
        return read_cases(
            source, Series, partial(read_series, **options, needs_labels=needs_labels)
        )

    @classmethod
    def _prepare(cls, settings: SeriesSettings, train: Series) -> SeriesPreparation:
        found: dict[str, Any] = {
            "labels": classes_of(train),
            "length": max(map(len, train.values)),
            "time_scale": train.times and typical_gap(train.times),
        }
        steps = np.concatenate(train.values)
        if words := train.words:
            return SeriesPreparation(**found, words=sorted(words[i] for i in np.unique(steps)))
        mean, deviation = mean_and_deviation(steps)
        missing = bool(np.isnan(steps).any())
        return SeriesPreparation(**found, mean=mean, deviation=deviation, flags_missing=missing)

    def _encoder(self, data: Series) -> Callable[[Array], Inputs]:
        """A function from the indices of some cases to their padded inputs."""
        known = self.preparation
        expected = _kind(known.words, len(known.mean), known.time_scale)
        found = _kind(data.words or None, data.values[0].shape[-1], data.times)
        if found != expected:
            raise InputError(f"{data.name} has {found}, and the training data had {expected}")
        self.network.check_length(max(map(len, data.values)))
        ids = {word: index for index, word in enumerate(known.words or [], 1)}
        translation = np.array([ids.get(word, 0) for word in data.words], np.int64)

        def features(case: Array) -> torch.Tensor:
            if known.words is not None:
                return torch.from_numpy(translation[case])
            scaled = np.nan_to_num((case - known.mean) / known.deviation)
            parts = [scaled, np.isnan(case)] if known.flags_missing else [scaled]
            return torch.from_numpy(np.concatenate(parts, axis=1)).float()

        def encode(indices: Array) -> Inputs:
            x = pad_sequence([features(data.values[i]) for i in indices], batch_first=True)
            lengths = torch.tensor([len(data.values[i]) for i in indices])
            real = torch.arange(x.shape[1]) < lengths[:, None]
            times = None
            if data.times and known.time_scale:
                times = np.zeros(real.shape)
                since_start = [data.times[i] - data.times[i][0] for i in indices]
                times[real.numpy()] = np.concatenate(since_start) / known.time_scale
            return Inputs(x, None if real.all() else real, times)

        return encode

    def _examples(self, data: Series) -> Examples:
        encode, truth = self._encoder(data), class_indices(data, self.preparation.labels)
        return Examples(len(data), lambda i, _: Batch(encode(i), torch.from_numpy(truth[i])))

    def _check(self, data: Series, settings: SeriesSettings) -> None:
        self._examples(data)

    def _measure(self, data: Series, settings: SeriesSettings) -> Metrics:
        chosen = sample(len(data), settings.eval_limit)
        truth = class_indices(data, self.preparation.labels)[chosen]
        return accuracies(self._probabilities(data, chosen), truth)

    def _probabilities(self, data: Series, chosen: Array) -> Array:
        encode = self._encoder(data)
        groups = in_groups(chosen, max(map(len, data.values)))
        return torch.cat([self.network(encode(i))[0].softmax(1).cpu() for i in groups]).numpy()


def _kind(words: object, channels: int, times: object) -> str:
    values = "tokens" if words is not None else f"{channels} channel{'s' * (channels != 1)}"
    return f"{values} {'without' if times is None else 'with'} times"
