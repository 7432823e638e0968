"""What the kinds of data share: checks on numbers and times, splitting, and hashes."""

import datetime
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from arrayattn.training._errors import InputError

Array = NDArray[Any]
Roles = Mapping[str, Sequence[str]]  # the columns of a table, by what they were taken for

MAX_LENGTH = 65_536  # tokens in one example
MAX_MAGNITUDE = 1e100  # of a value or a time, so that squares and ratios stay finite


class Data(Protocol):
    name: str

    def describe(self) -> dict[str, str]:
        """What was read, for the user to check."""

    def split(self, share: float, fold: int = 0) -> tuple[Self, Self]:
        """The data to learn from, and a held-out share that ends `fold` shares before the end."""

    def digest(self) -> str:
        """A hash of the contents, whichever file or encoding they came from."""


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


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


def listing(names: Sequence[object], most: int = 8) -> str:
    texts = map(str, names[:most])
    shown = ", ".join(text if len(text) <= 60 else f"{text[:15]}...{text[-40:]}" for text in texts)
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def extent(counts: Iterable[int]) -> str:
    least, *others = sorted(set(counts))
    return f"{least:,} to {others[-1]:,}" if others else f"{least:,}"


def columns_line(roles: Roles) -> dict[str, str]:
    line = "; ".join(f"{role}: {listing(names)}" for role, names in roles.items())
    return {"columns": line} if roles else {}


def by_name(found: Sequence[str], wanted: Sequence[str], where: str) -> list[int]:
    """The place of each wanted column among those found."""
    places = {name: place for place, name in enumerate(found)}
    if len(places) < len(found) or not places.keys() >= set(wanted):
        raise InputError(f"{where} has the columns {listing(found)}; expected {listing(wanted)}")
    return [places[name] for name in wanted]


def span(count: Any, share: float, fold: int) -> tuple[Any, Any]:
    """Where a held-out share starts and stops, for one count or an array of them."""
    if (fold + 1) * share > 1 + 1e-9:
        raise InputError(f"there is no fold {fold} when each holds out {share:.0%} of the data")
    start, stop = (np.round(count * (1 - n * share)).astype(np.int64) for n in (fold + 1, fold))
    return start, stop


def kept_name(name: str) -> str:
    return name if name.startswith("the training part") else f"the training part of {name}"


def held_name(name: str) -> str:
    return f"the held-out part of {name}"


def hashed(arrays: Iterable[Array], *details: object) -> str:
    digest = hashlib.sha256(json.dumps(details).encode())
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def rectangular(values: Any, where: str) -> Array:
    if isinstance(values, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(values).infer_objects()
        if words := [name for name, dtype in frame.dtypes.items() if dtype.kind not in "buif"]:
            raise InputError(f"{where}: the column {words[0]!r} does not hold numbers")
        values = values.to_numpy(float, na_value=np.nan)
    try:
        array: np.ndarray = np.asanyarray(values)
        return array
    except ValueError as error:
        raise InputError(f"{where}: the rows differ in length") from error


def as_channels(values: Any, where: str) -> Array:
    array = rectangular(values, where)
    if array.dtype.kind not in "buif" or array.ndim not in (1, 2) or array.size == 0:
        raise InputError(
            f"{where}: expected real numbers of shape (length, channels), "
            f"got {array.dtype} of shape {array.shape}"
        )
    return bounded(array, f"{where} holds a value").reshape(len(array), -1)


def bounded(array: Array, what: str) -> Array:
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


def plain_times(times: Any) -> Array:
    """pandas' and Python's kinds of time as NumPy's, in UTC."""
    array = np.asarray(times) if isinstance(times, list | tuple | range) else times
    if isinstance(array, pd.Series | pd.Index) or np.asarray(array).dtype == object:
        index = pd.Index(array, tupleize_cols=False) if np.ndim(array) == 1 else pd.Index([None])
        if isinstance(index, pd.PeriodIndex):
            index = index.to_timestamp()
        if index.dtype.kind == "M" or index.inferred_type in ("datetime", "date"):
            return np.asarray(pd.to_datetime(index, utc=True).tz_localize(None))
        array = index.to_numpy(float, na_value=np.nan) if index.dtype.kind in "uif" else index
    return np.asarray(array)


def zones_of(times: Any) -> Array | None:
    """The tzinfo of each time, if they have any."""
    if getattr(next(iter(times), None), "tzinfo", None) is None:
        return None
    return np.array([time.tzinfo or datetime.UTC for time in times], object)


def as_times(times: Any, name: str) -> Array:
    """Dates become seconds since 1970."""
    array = plain_times(times)
    if array.dtype.kind == "m":
        array = array / np.timedelta64(1, "s")
    if array.dtype.kind == "M":
        if np.datetime_data(array.dtype)[0] in ("ps", "fs", "as"):
            array = array.astype("datetime64[ns]")  # NumPy cannot compare these with seconds
        array = (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if array.dtype.kind not in "uif" or array.ndim != 1 or not np.isfinite(array).all():
        raise InputError(f"{name}: times must be finite numbers or datetime64, one for each step")
    return bounded(array, f"{name} holds a time")
