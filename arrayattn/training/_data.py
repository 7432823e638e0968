"""The four kinds of data, checked and held in memory or mapped from disk. NumPy only."""

import copy
import hashlib
import json
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrayattn.training._errors import InputError

Array = NDArray[Any]
Labels = list[int] | list[str]

MAX_LENGTH = 65_536  # tokens in one example
MAX_MAGNITUDE = 1e100  # of a value or a time, so that squares and ratios stay finite


class Data(Protocol):
    name: str

    def split(self, share: float, fold: int = 0) -> tuple[Self, Self]:
        """The data to learn from, and a held-out share that ends `fold` shares before the end."""

    def digest(self) -> str:
        """A hash of the contents, whichever file or encoding they came from."""


class Corpus:
    """Text as UTF-8 bytes."""

    def __init__(self, content: Array, name: str = "the text") -> None:
        self.content, self.name = content, name

    def split(self, share: float, fold: int = 0) -> tuple["Corpus", "Corpus"]:
        start, stop = map(self._character_start, _span(len(self.content), share, fold))
        rest = self.content[:start]
        if stop < len(self.content):
            rest = spill([rest, self.content[stop:]], np.uint8)
        return Corpus(rest, _kept(self.name)), Corpus(self.content[start:stop], _held(self.name))

    def _character_start(self, at: int) -> int:
        while at < len(self.content) and self.content[at] & 0xC0 == 0x80:
            at += 1
        return at

    def digest(self) -> str:
        return _digest([self.content])


class _Labelled:
    """Cases with a class each, which split so that each class keeps its share."""

    name: str
    labels: Labels | None

    def take(self, indices: Array) -> Self:
        part = copy.copy(self)
        part.labels = self.labels and [self.labels[i] for i in indices]
        return part

    def required_labels(self) -> Labels:
        if self.labels is None:
            raise InputError(f"{self.name} has no class labels")
        return self.labels

    def split(self, share: float, fold: int = 0) -> tuple[Self, Self]:
        _, classes = np.unique(self.required_labels(), return_inverse=True)
        # A fixed seed: every run of a comparison must hold out the same cases.
        shuffled = np.random.default_rng(0).permutation(len(classes))
        quantile = np.empty(len(classes))
        for index in range(classes.max() + 1):
            members = shuffled[classes[shuffled] == index]
            quantile[members] = (np.arange(len(members)) + 0.5) / len(members)
        held = np.zeros(len(classes), bool)
        held[np.argsort(quantile, kind="stable")[slice(*_span(len(classes), share, fold))]] = True
        held &= np.isin(classes, classes[~held])  # no class may vanish from training
        if not held.any():
            raise InputError(f"{self.name} has too few cases ({len(held)}) to hold out {share:.0%}")
        rest, part = self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))
        rest.name, part.name = _kept(self.name), _held(self.name)
        return rest, part


class Series(_Labelled):
    """Sequences of any lengths, each with one class label.

    A case in `values` is an array `(length, channels)` or `(length,)` with NaN for a missing
    value, or a list of string tokens. `times` has one array `(length,)` a case, of numbers or
    datetime64. Prediction needs no `labels`.
    """

    def __init__(
        self,
        values: Iterable[Any],
        labels: ArrayLike | None = None,
        times: Iterable[ArrayLike] | None = None,
        *,
        name: str = "the series",
    ) -> None:
        self.name = name
        self._ids: dict[str, int] = {}
        self.values = [self._case(case, number) for number, case in enumerate(values, 1)]
        if not self.values:
            raise InputError(f"{name} has no cases")
        for number, case in enumerate(self.values, 1):
            if case.shape[1:] != self.values[0].shape[1:]:
                raise InputError(
                    f"{name}: case {number} has shape {case.shape} and case 1 has "
                    f"{self.values[0].shape}; all need (length, channels) with the same channels"
                )
        self.labels = _class_labels(labels, len(self.values), name)
        self.times = None if times is None else [_times(row, name) for row in times]
        if self.times is not None and list(map(len, self.times)) != list(map(len, self.values)):
            raise InputError(f"{name}: times must hold one time for each step of each case")

    @property
    def words(self) -> list[str]:
        """For token sequences, the tokens that the numbers in `values` stand for."""
        return list(self._ids)

    def _case(self, case: Any, number: int) -> Array:
        where = f"{self.name}: case {number}"
        if isinstance(case, str) or not hasattr(case, "__len__"):
            raise InputError(f"{where} is a single value; expected an array or a list of tokens")
        if not 0 < len(case) <= MAX_LENGTH:
            raise InputError(f"{where} has {len(case):,} steps; the limits are 1 to {MAX_LENGTH:,}")
        if isinstance(case[0], str):
            ids = self._ids
            return np.array([ids.setdefault(str(word), len(ids)) for word in case], np.int32)
        return _channels(case, where)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: Array) -> Self:
        part = super().take(indices)
        part.values = [self.values[i] for i in indices]
        part.times = self.times and [self.times[i] for i in indices]
        return part

    def digest(self) -> str:
        return _digest([*self.values, *(self.times or [])], self.labels, self.words)


class Images(_Labelled):
    """Images `(count, height, width)` or `(count, height, width, channels)`, and their classes.

    Pixels are integers from 0 to 255 or floats from 0 to 1. `names` are shown beside predictions.
    """

    def __init__(
        self,
        pixels: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        names: Sequence[str] | None = None,
        name: str = "the images",
    ) -> None:
        self.name, self.names = name, names
        array = np.asarray(_rectangular(pixels, name))
        if array.ndim not in (3, 4) or array.size == 0 or array.dtype.kind not in "uif":
            raise InputError(
                f"{name}: expected numbers of shape (count, height, width) or (count, height, "
                f"width, channels), got {array.dtype} of shape {array.shape}"
            )
        if array.ndim == 3:
            array = array[..., None]
        elif array.shape[1] in (1, 3) and array.shape[3] > 4:
            array = np.moveaxis(array, 1, 3)
        floating = array.dtype.kind == "f"
        if not 0 <= array.min() <= array.max() <= (1 if floating else 255):
            raise InputError(
                f"{name}: {array.dtype} pixels run from {array.min()} to {array.max()}; "
                "expected integers from 0 to 255 or floats from 0 to 1"
            )
        self.pixels = array.astype(np.float32 if floating else np.uint8, copy=False)
        self.labels = _class_labels(labels, len(array), name)

    def __len__(self) -> int:
        return len(self.pixels)

    def unit(self, indices: Array | slice) -> Array:
        """Some of the images, as float32 from 0 to 1."""
        chosen = self.pixels[indices]
        return chosen.astype(np.float32) / (255 if chosen.dtype == np.uint8 else 1)

    def take(self, indices: Array) -> Self:
        part = super().take(indices)
        part.pixels = self.pixels[indices]
        part.names = self.names and [self.names[i] for i in indices]
        return part

    def digest(self) -> str:
        return _digest([self.pixels], self.labels)


class Observations:
    """One stream: `times` `(rows,)`, as numbers or datetime64, and `values` `(rows, channels)`.

    NaN is a missing value. Rows are put in time order. Dates become seconds since 1970.
    """

    def __init__(
        self,
        times: ArrayLike,
        values: ArrayLike,
        channels: Sequence[str] | None = None,
        *,
        name: str = "the observations",
    ) -> None:
        self.name = name
        self.dated = np.asarray(times).dtype.kind == "M"
        seconds, table = _times(times, name), _channels(values, name)
        if len(seconds) != len(table):
            raise InputError(f"{name}: {len(seconds)} times for {len(table)} rows of values")
        self.channels = None if channels is None else list(channels)
        if self.channels is not None and len(set(self.channels)) != table.shape[1]:
            raise InputError(f"{name}: expected {table.shape[1]} distinct names, got {channels}")
        order = np.argsort(seconds, kind="stable")
        self.times, self.values = seconds[order], table[order]
        self.start = 0  # earlier rows are context, and never scored

    def __len__(self) -> int:
        return len(self.times)

    def split(self, share: float, fold: int = 0) -> tuple[Self, Self]:
        """Training sees only the rows before the held-out ones."""
        start, stop = _span(len(self), share, fold)
        before, part = copy.copy(self), copy.copy(self)
        before.times, before.values = self.times[:start], self.values[:start]
        part.times, part.values, part.start = self.times[:stop], self.values[:stop], start
        before.name, part.name = _kept(self.name), _held(self.name)
        return before, part

    def digest(self) -> str:
        return _digest([self.times, self.values], self.channels, self.start)


def spill(chunks: Iterable[Array], dtype: type) -> Array:
    """Join arrays in a temporary file and map it, so that the whole is never in memory."""
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, dtype).data)
        file.flush()
        return np.memmap(file, dtype, mode="r") if file.tell() else np.empty(0, dtype)


def spread(count: int, limit: int) -> Array:
    """At most `limit` evenly spaced indices below `count`; all of them when `limit` is 0."""
    chosen = min(count, limit or count)
    return np.arange(chosen) * count // chosen


def _span(count: int, share: float, fold: int) -> tuple[int, int]:
    if (fold + 1) * share > 1 + 1e-9:
        raise InputError(f"there is no fold {fold} when each holds out {share:.0%} of the data")
    return round(count * (1 - (fold + 1) * share)), round(count * (1 - fold * share))


def _kept(name: str) -> str:
    return name if name.startswith("the training part") else f"the training part of {name}"


def _held(name: str) -> str:
    return f"the held-out part of {name}"


def _digest(arrays: Iterable[Array], *details: object) -> str:
    digest = hashlib.sha256(json.dumps(details).encode())
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _rectangular(values: ArrayLike, where: str) -> Array:
    try:
        return np.asanyarray(values)
    except ValueError as error:
        raise InputError(f"{where}: the rows differ in length") from error


def _channels(values: ArrayLike, where: str) -> Array:
    array = _rectangular(values, where)
    if array.dtype.kind not in "buif" or array.ndim not in (1, 2) or array.size == 0:
        raise InputError(
            f"{where}: expected real numbers of shape (length, channels), "
            f"got {array.dtype} of shape {array.shape}"
        )
    return _bounded(array, f"{where} holds a value").reshape(len(array), -1)


def _bounded(array: Array, what: str) -> Array:
    """As float64, with NaN for a masked entry."""
    with np.errstate(over="ignore", invalid="ignore"):
        numbers: Array = np.ma.filled(array.astype(np.float64), np.nan)
    if (np.abs(numbers) > MAX_MAGNITUDE).any():
        raise InputError(
            f"{what} that is infinite or past the limit of {MAX_MAGNITUDE:g}; "
            "write a missing value as NaN"
        )
    numbers[np.isnan(numbers)] = np.nan  # a signalling NaN would set off warnings
    return numbers


def _times(times: ArrayLike, name: str) -> Array:
    array = np.asarray(times)
    if array.dtype.kind == "M":
        if np.datetime_data(array.dtype)[0] in ("ps", "fs", "as"):
            array = array.astype("datetime64[ns]")  # NumPy cannot compare these with seconds
        array = (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if array.dtype.kind not in "uif" or array.ndim != 1 or not np.isfinite(array).all():
        raise InputError(f"{name}: times must be finite numbers or datetime64, one for each step")
    return _bounded(array, f"{name} holds a time")


def _class_labels(labels: ArrayLike | None, count: int, name: str) -> Labels | None:
    if labels is None:
        return None
    array = np.asarray(labels)
    if array.shape not in ((count,), (count, 1)):
        raise InputError(f"{name}: expected {count} labels, one a case, got shape {array.shape}")
    array = array.reshape(count)
    if array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = (np.abs(array) < np.float64(2**53)) & (array == np.round(array))
        if not whole.all():
            raise InputError(f"{name} has regression targets, and a classifier needs class labels")
    if array.dtype.kind in "buif":
        return [int(label) for label in array]
    # Bytes that are not UTF-8, in an archive or in a folder's name, are spelled out.
    raw = (x if isinstance(x, bytes) else str(x).encode(errors="backslashreplace") for x in array)
    return [label.decode(errors="backslashreplace") for label in raw]
