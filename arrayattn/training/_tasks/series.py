"""A class or a number for each whole sequence, of measurements or of tokens."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from arrayattn.training._data import (
    MAX_LENGTH,
    REGRESSION_ADVICE,
    Array,
    Labels,
    Series,
    channels_last,
    is_path,
    kind_of_case,
)
from arrayattn.training._data.embedded import digit_rows
from arrayattn.training._errors import InputError
from arrayattn.training._model import Batch, Examples, Metrics, Model, NamedColumns, in_groups
from arrayattn.training._network import Inputs, Layout
from arrayattn.training._readers.cases import read_cases, read_series
from arrayattn.training._readers.cells import is_number
from arrayattn.training._settings import Column, Columns, Record, Settings, Text
from arrayattn.training._tasks.classes import (
    Prediction,
    accuracies,
    check_finite,
    class_indices,
    classes_of,
    prediction,
    prediction_columns,
    sample,
)
from arrayattn.training._tasks.scaling import Level, Scale, mean_and_deviation, typical_gap

_FEW_CLASSES = 10  # so many whole numbers are classes, however few the cases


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
    for_files = ("characters", "max_tokens")
    for_reading = (
        "text_column",
        "label_column",
        "id_column",
        "time_column",
        "channels",
        "time_format",
        "decimal",
        "numbers",
        "channels_first",
    )
    for_tables: ClassVar[tuple[str, ...]] = for_files + for_reading[:-2]

    regression: bool | None = Field(None, description="the labels are numbers to predict")
    text_column: Column = Field(None, description="the column of sequences, or two for pairs")
    label_column: Text = Field(None, description="by its name, or by its number without a header")
    id_column: Column = Field(None, description="with a step in each row: what tells cases apart")
    time_column: Column = Field(None, description="with a step in each row: what orders them")
    channels: Columns = Field(None, description="the columns of numbers, if not all the others")
    time_format: str | None = Field(None, description="as for strptime, such as %d/%m/%Y")
    decimal: Literal["point", "comma"] | None = Field(None, description="if the file leaves doubt")
    numbers: bool | None = Field(None, description="a sequence in a cell is numbers, not tokens")
    characters: bool = Field(False, description="a token is a character, not a word")
    max_tokens: int | None = Field(None, ge=1, description="cut each sequence in a cell to this")
    channels_first: bool | None = Field(None, description="arrays are (cases, channels, length)")
    eval_limit: int = Field(10_000, ge=0, description="test cases to score; 0 for all")


class SeriesPreparation(Record):
    labels: Labels  # the classes; none in a regression
    length: int = Field(ge=1, le=MAX_LENGTH)
    words: list[str] | None = None  # for token sequences; index 0 is kept for unknown tokens
    mean: list[Level] = Field(default_factory=list)
    deviation: list[Scale] = Field(default_factory=list)
    flags_missing: bool = False  # otherwise a missing value is only replaced by the mean
    time_scale: Scale | None = None  # the typical gap, if the cases have times
    columns: list[str] | None = None  # a table's channels, or its steps if a row is a case
    pairs: bool = False
    target: tuple[Level, Scale] | None = None  # in a regression, its mean and deviation

    def model_post_init(self, _: object) -> None:
        if len(self.mean) != len(self.deviation):
            raise ValueError("each channel needs a mean and a deviation")
        if len(self.labels) < 2 and not self.regression:
            raise ValueError("a classifier needs two classes")

    @property
    def regression(self) -> bool:
        return self.target is not None

    @property
    def kind(self) -> str:
        return kind_of_case(self.words is not None, self.pairs, len(self.mean), self.time_scale)


class SeriesModel(Model[SeriesSettings, SeriesPreparation, Series]):
    """A classifier or regressor of series, texts or pairs of texts: .ts, .npz or a table."""

    task = "series"
    _baseline = ("softmax", "agf")
    _settings_type = SeriesSettings
    _preparation_type = SeriesPreparation

    def predict(self, data: Any, **options: Any) -> Prediction:
        """The class or number of each case of a table, a list, or `(cases, None, times)`."""
        series = self._take_to_predict(data, options)[0]
        with self._inference():
            outputs = self._outputs(series, np.arange(len(series)))
        if not self.preparation.regression:
            return prediction(outputs, self.preparation.labels)
        check_finite(outputs)
        return Prediction(outputs[:, 0].tolist(), outputs[:, :0])

    def _take_to_predict(
        self, source: Any, options: dict[str, Any], **how: Any
    ) -> tuple[Series, SeriesSettings]:
        # New cases need not have the label column that training named.
        needs_labels = options.get("label_column", "none") != "none"
        return super()._take_to_predict(source, options, needs_labels=needs_labels)

    def _predicted_columns(self, source: Any, **options: Any) -> NamedColumns:
        cases = self._take_to_predict(source, options)[0]
        return prediction_columns(self.predict(cases), cases.names)

    def _layout(self) -> Layout:
        known, outputs = self.preparation, len(self.preparation.labels) or 1
        if known.words is not None:
            return Layout(
                len(known.words) + 1, outputs, known.length, tokens=True, pairs=known.pairs
            )
        return Layout(len(known.mean) * (1 + known.flags_missing), outputs, known.length)

    @classmethod
    def _read(
        cls, source: Any, settings: SeriesSettings, like: Any = None, **how: Any
    ) -> list[Series]:
        if like is not None:  # what the training data settled is not decided again
            settled = {"regression": like.regression or settings.regression}
            settled["numbers"] = False if like.words else settings.numbers
            channels = like.values[0].shape[-1] if isinstance(like, Series) else len(like.mean)
            if channels > 1 and settings.channels_first is None:
                settled["channels_first"] = False
            settings = settings.model_copy(update=settled)
        found = super()._read(source, settings, like, **how)
        if like and not like.words and found[-1].words and all(map(is_number, found[-1].words)):
            found = super()._read(
                source, settings.model_copy(update={"numbers": True}), like, **how
            )
        if settings.regression is None and (like or not found[0].regression):
            _refuse_regression_targets(found[0], (like and like.labels) or [])
        if like is not None:
            return [series.matched(like.columns) for series in found]
        _warn_if_turned(found[0], settings)
        return found

    @classmethod
    def _read_one(
        cls, source: Any, settings: SeriesSettings, like: Any = None, needs_labels: bool = True
    ) -> list[Series]:
        if source is None:
            settings.refuse("the embedded digits", "regression", "channels_first")
            return [digit_rows()]
        if isinstance(source, Series):
            return [source]
        if is_path(source):
            found = read_series(Path(source), settings, needs_labels)
            if not needs_labels and _lost_a_step(found[-1], settings, like):
                return read_series(
                    Path(source), settings.model_copy(update={"label_column": "none"}), False
                )
            return found
        cases, *rest = source if isinstance(source, tuple) and source else (source,)
        if isinstance(cases, pd.Series) and all(isinstance(x, str) for x in cases.head(1)):
            cases = cases.to_frame("text")
        if not isinstance(cases, pd.DataFrame):
            cases = channels_last(cases, settings.channels_first)
            return [Series(cases, *rest, regression=settings.regression)]
        if rest[1:]:
            raise InputError("a DataFrame's times go in one of its columns")
        if not rest or rest[0] is None:
            return [read_cases(cases, settings, needs_labels)]
        unlabelled = read_cases(cases, settings.model_copy(update={"label_column": "none"}), False)
        return [unlabelled.labelled(rest[0], settings.regression)]

    @classmethod
    def _prepare(
        cls, settings: SeriesSettings, train: Series, earlier: SeriesPreparation | None = None
    ) -> SeriesPreparation:
        found: dict[str, Any] = {
            "length": max(map(len, train.values)),
            "time_scale": train.times and typical_gap(np.concatenate([*map(np.diff, train.times)])),
            "columns": train.columns,
            "pairs": bool(train.cuts),
        }
        if train.regression:
            (mean,), (deviation,) = mean_and_deviation(np.array(train.required_labels())[:, None])
            found |= {"labels": [], "target": (mean, deviation)}
        else:
            found["labels"] = classes_of(train, earlier.labels if earlier else [])
        steps, same = np.concatenate(train.values), earlier and earlier.kind == train.kind
        if words := train.words:
            known = (earlier and earlier.words) or []
            found["words"] = known + sorted({words[i] for i in np.unique(steps)} - set(known))
        else:
            found["mean"], found["deviation"] = mean_and_deviation(steps)
            found["flags_missing"] = bool(np.isnan(steps).any())
        if earlier and same:
            found |= earlier.model_dump(
                include={"mean", "deviation", "flags_missing", "time_scale"}
            )
            found["length"] = max(found["length"], earlier.length)
            if train.regression and earlier.regression:
                found["target"] = earlier.target
            if "channels" in train.roles and sorted(earlier.columns or []) == sorted(
                train.columns or []
            ):
                found["columns"] = earlier.columns
        return SeriesPreparation(**found)

    def _unsuited_parts(self, trained: "SeriesModel") -> set[str]:
        tokens = {model.preparation.words is None for model in (self, trained)}
        return super()._unsuited_parts(trained) | ({"embedding"} if len(tokens) > 1 else set())

    def _encoder(self, data: Series) -> Callable[[Array], Inputs]:
        """A function from the indices of some cases to their padded inputs."""
        known = self.preparation
        data = data.matched(known.columns)
        if data.kind != known.kind:
            raise InputError(f"{data.name} has {data.kind}, and the training data had {known.kind}")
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
            cases = [data.values[i] for i in indices]
            if known.pairs:
                cases = [half for i in indices for half in np.split(data.values[i], [data.cuts[i]])]
            x = pad_sequence(list(map(features, cases)), batch_first=True)
            real = torch.arange(x.shape[1]) < torch.tensor(list(map(len, cases)))[:, None]
            if known.pairs:
                x, real = x.unflatten(0, (-1, 2)), real.unflatten(0, (-1, 2))
            times = None
            if data.times and known.time_scale:
                times = np.zeros(real.shape)
                since_start = [data.times[i] - data.times[i][0] for i in indices]
                times[real.numpy()] = np.concatenate(since_start) / known.time_scale
            return Inputs(x, None if real.all() else real, times)

        return encode

    def _truth(self, data: Series) -> Array:
        if self.preparation.regression:
            return np.array(data.required_labels(), np.float64)
        return class_indices(data, self.preparation.labels)

    def _examples(self, data: Series) -> Examples:
        encode, truth = self._encoder(data), torch.from_numpy(self._truth(data))
        if target := self.preparation.target:
            truth = ((truth - target[0]) / target[1]).float()
        return Examples(len(data), lambda i, _: Batch(encode(i), truth[i]))

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.preparation.regression:
            return (outputs[:, 0].float() - targets).square().sum()
        return super()._loss(outputs, targets)

    def _measure(self, data: Series, settings: SeriesSettings) -> Metrics:
        chosen = sample(len(data), settings.eval_limit)
        outputs, truth = self._outputs(data, chosen), self._truth(data)[chosen]
        if self.preparation.target is None:
            return accuracies(outputs, truth)
        metrics: Metrics = {}
        for name, guess in {"test": outputs[:, 0], "mean": self.preparation.target[0]}.items():
            metrics[f"{name}_mse"] = float(np.mean((guess - truth) ** 2))
            metrics[f"{name}_mae"] = float(np.mean(np.abs(guess - truth)))
        return metrics | {"scored_cases": len(truth)}

    def _outputs(self, data: Series, chosen: Array) -> Array:
        """The probability of each class, or the one number of a regression."""
        encode = self._encoder(data)
        groups = in_groups(chosen, max(map(len, data.values)))
        outputs = torch.cat([self.network(encode(i))[0].cpu() for i in groups])
        if target := self.preparation.target:
            return (target[0] + target[1] * outputs.double()).numpy()
        return outputs.softmax(1).numpy()


def _refuse_regression_targets(data: Series, known: Labels) -> None:
    distinct = sorted(set(map(str, data.labels or [])) - set(map(str, known)))
    if len(distinct) > len(data) / 2 and all(map(is_number, distinct)):
        fractions = [label for label in distinct if not label.lstrip("+-").isdigit()]
        if fractions or len(distinct) > _FEW_CLASSES:
            raise InputError(
                f"{data.name} has {len(distinct):,} labels in {len(data):,} cases, such as "
                f"{(fractions or distinct)[0]}; {REGRESSION_ADVICE}"
            )


def _warn_if_turned(train: Series, settings: SeriesSettings) -> None:
    length, channels = max(map(len, train.values)), train.values[0].shape[-1]
    arrays = not (train.words or train.roles or train.columns or train.name.endswith(".ts"))
    if arrays and settings.channels_first is None and channels > 4 * length:
        warnings.warn(
            f"{train.name} is read as {length} steps of {channels} channels; say --channels-first "
            "if it is the other way round, or else --no-channels-first",
            stacklevel=2,
        )


def _lost_a_step(found: Series, settings: SeriesSettings, like: SeriesPreparation) -> bool:
    """Whether a table without a header has only the model's steps, so that none was a label."""
    steps = len(found.roles.get("steps", []))
    guessed = "label" in found.roles and not (found.columns or settings.label_column)
    return guessed and steps > 0 and steps + 1 == like.length
