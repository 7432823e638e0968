"""Cases with a label each: sequences and images."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from arrayattn.training._data.common import (
    MAX_LENGTH,
    Array,
    Roles,
    as_channels,
    as_times,
    by_name,
    columns_line,
    extent,
    hashed,
    held_name,
    kept_name,
    listing,
    rectangular,
    span,
)
from arrayattn.training._errors import InputError

Labels = list[int] | list[str] | list[float]  # floats are the targets of a regression

REGRESSION_ADVICE = (
    "these look like regression targets, and a classifier needs class labels. To predict the "
    "numbers, use train series --regression; to keep them as classes, --no-regression"
)


class _Labelled:
    """Cases that split so that each class keeps its share."""

    name: str
    labels: Labels | None
    names: Sequence[str] | None = None  # shown beside predictions
    regression = False

    def take(self, indices: Array) -> Self:
        part = copy.copy(self)
        part.labels = self.labels and [self.labels[i] for i in indices]
        part.names = self.names and [self.names[i] for i in indices]
        return part

    def required_labels(self) -> Labels:
        if self.labels is None:
            raise InputError(
                f"{self.name} has no {'targets' if self.regression else 'class labels'}"
            )
        return self.labels

    def _describe_labels(self) -> dict[str, str]:
        if self.labels and self.regression:
            return {"targets": f"from {min(self.labels):g} to {max(self.labels):g}"}
        counts = Counter[object](self.labels or []).most_common()
        return {"classes": listing([f"{label} ({count:,})" for label, count in counts])}

    def split(self, share: float, fold: int = 0) -> tuple[Self, Self]:
        _, classes = np.unique(self.required_labels(), return_inverse=True)
        classes *= not self.regression
        # A fixed seed: every run of a comparison must hold out the same cases.
        shuffled = np.random.default_rng(0).permutation(len(classes))
        order, sizes = shuffled[np.argsort(classes[shuffled], kind="stable")], np.bincount(classes)
        places_in_class = np.argsort(order) - (sizes.cumsum() - sizes)[classes]
        quantile = (places_in_class + 0.5) / sizes[classes]
        held = np.zeros(len(classes), bool)
        held[np.argsort(quantile, kind="stable")[slice(*span(len(classes), share, fold))]] = True
        held &= np.isin(classes, classes[~held])  # no class may vanish from training
        if not held.any():
            raise InputError(f"{self.name} has too few cases ({len(held)}) to hold out {share:.0%}")
        rest, part = self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))
        rest.name, part.name = kept_name(self.name), held_name(self.name)
        return rest, part


class Series(_Labelled):
    """Sequences of any lengths, each with a class label or, in a `regression`, a number.

    A case in `values` is an array `(length, channels)` or `(length,)` with NaN for a missing
    value, a DataFrame, a list of string tokens, or a pair of such lists. `times` has one array
    `(length,)` a case, of numbers or dates. Prediction needs no `labels`.
    """

    def __init__(
        self,
        values: Iterable[Any],
        labels: Any = None,
        times: Iterable[ArrayLike] | None = None,
        *,
        regression: bool | None = None,
        name: str = "the series",
        roles: Roles | None = None,
    ) -> None:
        self.name, self.roles, self.regression = name, roles or {}, bool(regression)
        self.columns: list[str] | None = None  # of a table: its channels, or its steps if wide
        self.cuts: list[int] = []  # in a pair, the two sequences are joined after this many tokens
        self._ids: dict[str, int] = {}
        dates: list[Any] = []
        self.values = [self._case(case, number, dates) for number, case in enumerate(values, 1)]
        if not self.values:
            raise InputError(f"{name} has no cases")
        for number, case in enumerate(self.values, 1):
            if case.shape[1:] != self.values[0].shape[1:]:
                raise InputError(
                    f"{name}: case {number} has shape {case.shape} and case 1 has "
                    f"{self.values[0].shape}; all need (length, channels) with the same channels, "
                    "or channels_first for (channels, length)"
                )
        if self.cuts and len(self.cuts) != len(self):
            raise InputError(f"{name}: some cases are pairs and some are not")
        self.labels = _labels(labels, len(self), name, regression)
        times = dates or None if times is None else times
        self.times = None if times is None else [as_times(row, name) for row in times]
        if self.times is not None and list(map(len, self.times)) != list(map(len, self.values)):
            raise InputError(f"{name}: times must hold one time for each step of each case")

    @property
    def words(self) -> list[str]:
        """For token sequences, the tokens that the numbers in `values` stand for."""
        return list(self._ids)

    @property
    def kind(self) -> str:
        return kind_of_case(bool(self._ids), bool(self.cuts), self.values[0].shape[-1], self.times)

    def _case(self, case: Any, number: int, dates: list[Any]) -> Array:
        where = f"{self.name}: case {number}"
        if isinstance(case, str) or not hasattr(case, "__len__"):
            raise InputError(f"{where} is a single value; expected an array or a list of tokens")
        if isinstance(case, pd.DataFrame):
            case = self._frame(case, where, dates)
        elif isinstance(case, pd.Series):
            case = rectangular(case, where) if case.dtype.kind in "buif" else case.tolist()
        elif isinstance(case, tuple | list) and len(case) == 2 and all(map(_is_tokens, case)):
            self.cuts.append(len(case[0]))
            case = [*case[0], *case[1]]
        if not 0 < len(case) <= MAX_LENGTH:
            raise InputError(f"{where} has {len(case):,} steps; the limits are 1 to {MAX_LENGTH:,}")
        if _is_tokens(case):
            ids = self._ids
            return np.array([ids.setdefault(str(word), len(ids)) for word in case], np.int32)
        return as_channels(case, where)

    def _frame(self, frame: Any, where: str, dates: list[Any]) -> Array:
        """Its columns in the first case's order. Dates in a column or the index are its times."""
        dated = [name for name, dtype in frame.dtypes.items() if dtype.kind in "mM"]
        frame = frame.set_index(dated[0]) if dated else frame
        if frame.index.dtype.kind in "mM" or isinstance(frame.index, pd.PeriodIndex):
            dates.append(frame.index)
        names = list(map(str, frame.columns))
        self.columns = self.columns or names
        by_name(self.columns, names, "case 1")
        return rectangular(frame, where)[:, by_name(names, self.columns, where)]

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: Array) -> Self:
        part = super().take(indices)
        part.values = [self.values[i] for i in indices]
        part.times = self.times and [self.times[i] for i in indices]
        part.cuts = self.cuts and [self.cuts[i] for i in indices]
        return part

    def labelled(self, labels: Any, regression: bool | None) -> Self:
        self.labels = _labels(labels, len(self), self.name, regression)
        return self

    def matched(self, columns: Sequence[str] | None) -> Self:
        """With those channels in that order, if both have names."""
        if columns is None or self.columns in (None, columns):
            return self
        part, found = copy.copy(self), self.columns or []
        if "steps" not in self.roles:
            places = by_name(found, columns, self.name)
            part.values = [case[:, places] for case in self.values]
        elif sorted(found) == sorted(columns):
            places = by_name(found, columns, self.name)
            blank = np.full((len(found), 1), np.nan)
            rows = (np.vstack([case, blank])[places] for case in self.values)
            part.values = [row[: len(row) - np.isnan(row[::-1]).argmin()] for row in rows]
        elif found[: len(columns)] != list(columns[: len(found)]):  # not just longer or shorter
            raise InputError(f"{self.name} has the steps {listing(found)}, not {listing(columns)}")
        part.columns = list(columns)
        return part

    @classmethod
    def join(cls, parts: Sequence["Series"]) -> "Series":
        first, name = parts[0], listing([part.name for part in parts], 3)
        cases: list[Any] = []
        for part in parts:
            if (part.kind, part.regression) != (first.kind, first.regression):
                raise InputError(f"{part.name} has {part.kind}, and {first.name} has {first.kind}")
            words = np.array(part.words, object)
            own = [words[x] if len(words) else x for x in part.matched(first.columns).values]
            cases += [np.split(x, [cut]) for x, cut in zip(own, part.cuts, strict=False)] or own
        times = [row for part in parts for row in part.times or []] or None
        labels = [label for part in parts for label in part.labels or []] or None
        whole = cls(cases, labels, times, regression=first.regression, name=name, roles=first.roles)
        whole.columns = first.columns
        if all(part.names for part in parts):
            whole.names = [name for part in parts for name in part.names or []]
        return whole

    def describe(self) -> dict[str, str]:
        cases = f"{len(self):,}, of {extent(map(len, self.values))} steps: {self.kind}"
        roles = self.roles or ({"channels": self.columns} if self.columns else {})
        return columns_line(roles) | {"cases": cases} | self._describe_labels()

    def digest(self) -> str:
        return hashed([*self.values, *(self.times or [])], self.labels, self.words, *self.cuts)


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
        array = np.asarray(rectangular(pixels, name))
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
        self.labels = _labels(labels, len(array), name)

    def __len__(self) -> int:
        return len(self.pixels)

    def unit(self, indices: Array | slice) -> Array:
        """Some of the images, as float32 from 0 to 1."""
        chosen = self.pixels[indices]
        return chosen.astype(np.float32) / (255 if chosen.dtype == np.uint8 else 1)

    def take(self, indices: Array) -> Self:
        part = super().take(indices)
        part.pixels = self.pixels[indices]
        return part

    @classmethod
    def join(cls, parts: Sequence["Images"]) -> "Images":
        name = listing([part.name for part in parts], 3)
        if len({(part.pixels.shape[1:], part.pixels.dtype) for part in parts}) > 1:
            raise InputError(f"{name} differ in the size, channels or type of their pixels")
        labels = [label for part in parts for label in part.labels or []] or None
        names = [x for part in parts for x in part.names or [part.name] * len(part)]
        return cls(np.concatenate([part.pixels for part in parts]), labels, names=names, name=name)

    def describe(self) -> dict[str, str]:
        shape = " × ".join(map(str, self.pixels.shape[1:]))
        return {"images": f"{len(self):,}, of {shape}"} | self._describe_labels()

    def digest(self) -> str:
        return hashed([self.pixels], self.labels)


def kind_of_case(tokens: bool, pairs: bool, channels: int, times: object) -> str:
    values = "tokens" if tokens else f"{channels} channel{'s' * (channels != 1)}"
    return f"{'pairs of ' * pairs}{values} {'without' if times is None else 'with'} times"


def channels_last(cases: Any, channels_first: bool | None) -> Any:
    """With None, aeon's (cases, 1, length) is turned: one step would be no series."""
    if channels_first is None and (_is_array(cases) or isinstance(cases, list)):
        channels_first = all(_is_array(case) and case.shape[:-1] == (1,) for case in cases)
    if not channels_first:
        return cases
    return cases.swapaxes(1, -1) if _is_array(cases) else [np.transpose(case) for case in cases]


def _is_array(case: Any) -> bool:
    return isinstance(case, np.ndarray) and case.ndim > 1


def _is_tokens(case: Any) -> bool:
    listed = isinstance(case, list | tuple) or (isinstance(case, np.ndarray) and case.ndim > 0)
    return listed and len(case) > 0 and isinstance(case[0], str)


def _labels(labels: Any, count: int, name: str, regression: bool | None = None) -> Labels | None:
    if labels is None:
        return None
    array = np.asarray(labels)
    if array.shape not in ((count,), (count, 1)):
        raise InputError(f"{name}: expected {count} labels, one a case, got shape {array.shape}")
    if array.dtype.kind == "V":
        raise InputError(f"{name}: labels must be numbers or text, got dtype {array.dtype}")
    # NumPy spells a NaN among strings as "nan", so a list is searched as it came.
    if (
        missing := pd.isna(np.asarray(labels, object) if isinstance(labels, list) else array)
    ).any():
        raise InputError(f"{name}: the label of case {missing.argmax() + 1} is missing")
    array = array.reshape(count)
    if regression:
        numbers = pd.Series(array) if array.dtype == object else array
        return as_channels(numbers, f"{name}: the targets").ravel().tolist()
    if array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = (np.abs(array) < np.float64(2**53)) & (array == np.round(array))
        if not whole.all() and regression is None:
            raise InputError(f"{name} has labels such as {array[~whole][0]}; {REGRESSION_ADVICE}")
        array = array if whole.all() else array.astype(str)
    if array.dtype.kind in "buif":
        return [int(label) for label in array]
    # Bytes that are not UTF-8, in an archive or in a folder's name, are spelled out.
    raw = (x if isinstance(x, bytes) else str(x).encode(errors="backslashreplace") for x in array)
    return [label.decode(errors="backslashreplace") for label in raw]
