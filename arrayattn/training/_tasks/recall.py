"""Multi-query associative recall (Arora et al. 2023), which tells how much a state can hold.

An example lists n pairs of a key and a value, and then the n keys again in another order. The
target at each of those is its value. The first half of the vocabulary is keys, and the rest values.
"""

from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field

from arrayattn.training._data import MAX_LENGTH, Array
from arrayattn.training._data.common import hashed, held_name
from arrayattn.training._errors import InputError
from arrayattn.training._model import UNSCORED, Batch, Examples, Metrics, Model, in_groups
from arrayattn.training._network import Inputs, Layout
from arrayattn.training._settings import Record, Settings

_EPOCH = 100_000  # examples, though none comes twice
_SCORED_QUERIES = 8192  # for each number of pairs


class Draws(NamedTuple):
    """An endless stream of examples, independent of those with other numbers."""

    number: int
    name: str

    def describe(self) -> dict[str, str]:
        return {}

    def split(self, share: float, fold: int = 0) -> tuple["Draws", "Draws"]:
        return self, Draws(self.number + 2, held_name(self.name))

    def digest(self) -> str:
        return hashed([], "recall", self.number)


class RecallSettings(Settings):
    defaults: ClassVar[dict[str, Any]] = {
        "attention": "gated-delta",
        "layers": 1,
        "heads": 1,
        "width": 32,
        "head_width": 8,
        "expansion": 1,
        "positions": "none",
        "batch": 32,
        "learning_rate": 1e-2,
    }
    for_evaluation = ("pairs",)
    fixed_by_init = (*Settings.fixed_by_init, "vocabulary", "shift")

    pairs: list[Annotated[int, Field(ge=1, le=MAX_LENGTH // 3)]] = Field(
        [2, 4, 8, 16, 32], min_length=1, description="in an example; each batch has one of these"
    )
    vocabulary: int = Field(64, ge=4, le=65_536, description="half keys and half values")
    shift: bool = Field(True, description="embed each token together with the one before it")


class RecallModel(Model[RecallSettings, Record, Any]):
    """Multi-query associative recall: see pairs of a key and a value, then give each key's."""

    task = "recall"
    _baseline = ("softmax", "gated-delta", "linear")
    _keyed_by = "pairs"
    _settings_type = RecallSettings
    _preparation_type = Record

    def _layout(self) -> Layout:
        size, length = self.settings.vocabulary, 3 * max(self.settings.pairs)
        return Layout(size * (1 + self.settings.shift), size, length, tokens=True, causal=True)

    @classmethod
    def _read_one(cls, source: Any, settings: RecallSettings, like: object = None) -> list[Draws]:
        if isinstance(source, Draws):
            return [source]
        if source is not None:
            raise InputError("the recall task makes its own examples, and takes no data")
        return [Draws(0, "random recall examples"), Draws(1, "unseen recall examples")]

    @classmethod
    def _prepare(cls, settings: RecallSettings, train: Draws, earlier: Any = None) -> Record:
        return Record()

    def evaluate(self, data: Any = None, **options: Any) -> Metrics:
        """The accuracy on unseen examples. `pairs` may differ from those of the training."""
        return super().evaluate(self._read(data, self.settings)[-1], **options)

    def _examples(self, data: Draws) -> Examples:
        def batch(indices: Array, rng: np.random.Generator | None) -> Batch:
            rng = rng or np.random.default_rng([data.number, *indices])
            return self._batch(len(indices), int(rng.choice(self.settings.pairs)), rng)

        return Examples(_EPOCH, batch)

    def _batch(self, size: int, pairs: int, rng: np.random.Generator) -> Batch:
        vocabulary = self.settings.vocabulary
        keys = rng.random((size, vocabulary // 2)).argsort()[:, :pairs]
        values = rng.integers(vocabulary // 2, vocabulary, (size, pairs))
        asked = np.arange(size)[:, None], rng.random((size, pairs)).argsort()
        listed = np.stack([keys, values], axis=2).reshape(size, 2 * pairs)
        tokens = np.concatenate([listed, keys[asked]], axis=1)
        targets = np.concatenate([np.full_like(listed, UNSCORED), values[asked]], axis=1)
        if self.settings.shift:
            # The first token follows a value, as the other keys of the list do.
            before = np.insert(tokens[:, :-1], 0, vocabulary - 1, axis=1)
            tokens = np.stack([tokens, vocabulary + before], axis=2)
        return Batch(Inputs(torch.from_numpy(tokens)), torch.from_numpy(targets))

    def _check(self, data: Draws, settings: RecallSettings) -> None:
        if 2 * (most := max(settings.pairs)) > settings.vocabulary:
            raise InputError(
                f"{most} pairs need a vocabulary of {2 * most}, and it is {settings.vocabulary}"
            )
        self.network.check_length(3 * most)

    def _measure(self, data: Draws, settings: RecallSettings) -> Metrics:
        accuracy = {}
        for pairs in sorted(set(settings.pairs)):
            rng, right, scored = np.random.default_rng([data.number, pairs]), 0, 0
            for group in in_groups(np.arange(-(-_SCORED_QUERIES // pairs)), 3 * pairs):
                batch = self._batch(len(group), pairs, rng)
                right += int((self.network(batch.inputs)[0].argmax(2).cpu() == batch.targets).sum())
                scored += batch.scored
            accuracy[str(pairs)] = right / scored
        return {"test_accuracy": accuracy}
