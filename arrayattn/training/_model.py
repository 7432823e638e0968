"""What every task provides: from its data to batches, a loss, metrics and predictions."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from arrayattn.layers._choices import Layers
from arrayattn.layers.torch import LAYERS
from arrayattn.training._attention import Mechanism, mechanisms_of
from arrayattn.training._data import Array, Data, is_path
from arrayattn.training._errors import InputError, needs_memory
from arrayattn.training._network import Inputs, Layout, Transformer
from arrayattn.training._settings import Record, Settings

S = TypeVar("S", bound=Settings)
P = TypeVar("P", bound=Record)
D = TypeVar("D", bound=Data)

Metrics = dict[str, Any]
NamedColumns = list[tuple[str, Sequence[object]]]

UNSCORED = -100  # in place of a class index, as torch has it
_TOKENS_AT_ONCE = 4096  # outside training


class Batch(NamedTuple):
    inputs: Inputs
    targets: Tensor  # class indices, or numbers with NaN where there is nothing to predict

    @property
    def scored(self) -> int:
        blank = self.targets.isnan() if self.targets.is_floating_point() else self.targets < 0
        return int((~blank).sum())


class Examples(NamedTuple):
    """`batch(indices, rng)` gives those examples, moved at random if there is a generator."""

    size: int
    batch: Callable[[Array, np.random.Generator | None], Batch]


class Model(ABC, Generic[S, P, D]):
    """A network with all that it needs to take raw data. Training and `load` make one.

    `settings` made it, `preparation` is what it learned about the training data (labels,
    normalisation, time scale), `network` is the torch module, and `metrics` are its run's.
    """

    task: ClassVar[str]
    settings: S
    preparation: P
    network: Transformer
    metrics: Metrics
    _baseline: ClassVar[tuple[str, ...]]  # what a comparison holds by default
    _keyed_by: ClassVar[str] = "length"  # what a metric has one value for each of
    _splits_in_time: ClassVar[bool] = False  # it learns only from what precedes its test data
    _settings_type: type[S]
    _preparation_type: type[P]

    def __init__(
        self, settings: S, preparation: P, impl: str = "auto", layers: Layers = LAYERS
    ) -> None:
        self.settings, self.preparation = settings, preparation
        self.metrics = {}
        with (
            torch.random.fork_rng(devices=[]),
            needs_memory("building the model", "make it smaller"),
        ):
            torch.default_generator.manual_seed(settings.seed)
            self.network = Transformer(settings, self._mechanisms(layers), self._layout(), impl)
        self.network.eval()

    def _mechanisms(self, layers: Layers) -> list[Mechanism]:
        return mechanisms_of(self.settings.attention, self.settings.layers, layers)

    @abstractmethod
    def _layout(self) -> Layout: ...

    @classmethod
    def _sources(cls, source: Any) -> list[Any]:
        """Each of several paths, or else the one source."""
        if not (isinstance(source, list | tuple) and source and all(map(is_path, source))):
            return [source]
        if len(set(map(os.path.realpath, source))) < len(source):
            raise InputError(f"one file is named twice in {list(map(str, source))}")
        return list(source)

    @classmethod
    def _read(cls, source: Any, settings: S, like: D | P | None = None, **how: Any) -> list[D]:
        """One set of data, or a training and a test set. None is the embedded data.

        `like` is the training data or its preparation, when `source` has to match them.
        """
        found = [cls._read_one(x, settings, like, **how) for x in cls._sources(source)]
        if len(found) == 1:
            return found[0]
        if like is None and len(set(map(len, found))) > 1:
            raise InputError("some of the files hold test data as well, and some do not")
        sets = zip(*found, strict=True) if like is None else [[parts[-1] for parts in found]]
        join: Callable[..., D] = type(found[0][0]).join  # type: ignore[attr-defined]
        return list(map(join, sets))

    @classmethod
    @abstractmethod
    def _read_one(cls, source: Any, settings: S, like: D | P | None = None) -> list[D]: ...

    @classmethod
    @abstractmethod
    def _prepare(cls, settings: S, train: D, earlier: P | None = None) -> P:
        """`earlier` is that of a run to start from. What still suits the data is kept."""

    def _unsuited_parts(self, trained: Any) -> set[str]:
        """The layers of a run to start from whose weights would mean something else here."""
        labels = (getattr(x.preparation, "labels", None) for x in (self, trained))
        return set() if next(labels) == next(labels) else {"head"}

    def _plot(self, data: D, title: str) -> bytes | None:
        """Predictions against the truth, for a task that draws them."""
        return None

    @abstractmethod
    def _examples(self, data: D) -> Examples: ...

    def _check(self, data: D, settings: S) -> None:
        """Refuse data that `_measure` could not score."""
        self._examples(data)

    @abstractmethod
    def _measure(self, data: D, settings: S) -> Metrics: ...

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the batch's targets."""
        return torch.nn.functional.cross_entropy(
            outputs.float().flatten(0, -2), targets.flatten(), reduction="sum"
        )

    def evaluate(self, data: Any, **options: Any) -> Metrics:
        """The task's metrics on a file or on arrays. `options` change evaluation settings."""
        test, settings = self._take(data, options)
        with self._inference():
            self._check(test, settings)
            metrics: Metrics = _finite(self._measure(test, settings))
        return metrics

    def _take(self, source: Any, options: dict[str, Any], **how: Any) -> tuple[D, S]:
        if source is None:
            raise InputError("expected a path or arrays, got None")
        settings = self.settings.after_training(**options)
        with reading():
            return self._read(source, settings, self.preparation, **how)[-1], settings

    def _take_to_predict(self, source: Any, options: dict[str, Any], **how: Any) -> tuple[D, S]:
        evaluation = set(self.settings.for_evaluation) - set(self.settings.for_prediction)
        if unused := sorted(set(options) & evaluation):
            raise InputError(f"{', '.join(unused)}: for evaluation, not for prediction")
        return self._take(source, options, **how)

    def _predicted_columns(self, source: Any, **options: Any) -> NamedColumns:
        """What `arrayattn predict` writes."""
        raise InputError(f"a {self.task} model has no data of yours to predict: use eval")

    @contextmanager
    def _inference(self) -> Iterator[None]:
        was_training = self.network.training
        self.network.eval()
        try:
            with torch.no_grad(), needs_memory("evaluating", "use fewer or shorter examples"):
                yield
        finally:
            self.network.train(was_training)


AnyModel = Model[Any, Any, Any]


def reading() -> AbstractContextManager[None]:
    return needs_memory("reading and preparing the data", "use a part of it")


def in_groups(indices: Array, length: int) -> list[Array]:
    """Indices of examples with `length` tokens, in groups that are cheap to hold at once."""
    rows = max(1, _TOKENS_AT_ONCE // length)
    return [indices[start : start + rows] for start in range(0, len(indices), rows)]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so such a result becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
