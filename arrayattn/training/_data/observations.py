"""Series to forecast."""

import copy
import datetime
import itertools
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from arrayattn.training._data.common import (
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
    plain_times,
    span,
    zones_of,
)
from arrayattn.training._errors import InputError


def _warn_of_like_ids(ids: Sequence[object], name: str) -> None:
    seen: dict[str, object] = {}
    for one in ids:
        plain = unicodedata.normalize("NFKC", str(one)).casefold().rstrip(".")
        if seen.setdefault(plain, one) != one:
            problem = (
                f"the ids {seen[plain]!r} and {one!r} are spelled apart, so they are two series"
            )
            return warnings.warn(f"{name}: {problem}", stacklevel=3)


class Observations:
    """`times` `(rows,)`, as numbers or dates, and `values` `(rows, channels)`, with NaN if missing.

    `ids` names each row's series, if there are several. Rows are put in the order of their ids,
    and then of their times. Dates become seconds since 1970, and `zones` keeps the tzinfo of each.
    """

    def __init__(
        self,
        times: Any,
        values: Any,
        channels: Sequence[str] | None = None,
        *,
        ids: Any = None,
        zones: Array | None = None,
        name: str = "the observations",
        roles: Roles | None = None,
    ) -> None:
        self.name, self.roles = name, roles or {}
        plain = plain_times(times)
        self.dated = plain.dtype.kind == "M"
        seconds, table = as_times(plain, name), as_channels(values, name)
        zones = zones_of(times) if zones is None else zones
        if len(seconds) != len(table):
            raise InputError(f"{name}: {len(seconds)} times for {len(table)} rows of values")
        if channels is None and isinstance(values, pd.DataFrame):
            channels = list(map(str, values.columns))
        self.channels = None if channels is None else list(channels)
        if self.channels is not None and len(set(self.channels)) != table.shape[1]:
            raise InputError(f"{name}: expected {table.shape[1]} distinct names, got {channels}")
        series = np.zeros(len(table), np.int64)
        self.ids: list[str] | None = None
        if ids is not None:
            series, names = pd.factorize(ids, sort=True)
            self.ids = names.tolist()
            _warn_of_like_ids(self.ids, name)
        order = np.lexsort((seconds, series))
        self.times, self.values = seconds[order], table[order]
        self.zones = None if zones is None else zones[order]
        self.sizes: Array = np.bincount(series)  # the rows of each series
        self.context: Array = np.zeros_like(self.sizes)  # how many of them come before any scored

    def __len__(self) -> int:
        return len(self.times)

    @property
    def series(self) -> Array:
        """By row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def firsts(self) -> Array:
        """The first row of each series."""
        first: Array = self.sizes.cumsum() - self.sizes
        return first

    @property
    def places(self) -> Array:
        """Each row's place in its series."""
        place: Array = np.arange(len(self)) - np.repeat(self.firsts, self.sizes)
        return place

    def stamps(self, rows: Any) -> Array:
        """The times of some rows, as dates again if they came as dates."""
        times: Array = self.times[rows]
        return np.round(times * 1e6).astype(np.int64).astype("M8[us]") if self.dated else times

    def local_stamps(self, rows: Any) -> Array:
        """Like `stamps`, which are in UTC, but pandas Timestamps in their zones if they had any."""
        if self.zones is None:
            return self.stamps(rows)
        return np.concatenate([part.astype(object) for part in self._in_zones(rows, self.zones)])

    def wall_stamps(self, rows: Any) -> Array:
        """Like `stamps`, but as the clocks of their zones showed them."""
        if self.zones is None:
            return self.stamps(rows)
        return np.concatenate([part.tz_localize(None) for part in self._in_zones(rows, self.zones)])

    def _in_zones(self, rows: Any, zones: Array) -> list[pd.DatetimeIndex]:
        """A part for each run of rows in one zone."""
        stamps, zones = pd.DatetimeIndex(self.stamps(rows), tz="UTC"), zones[rows]
        edges = [0, *np.flatnonzero(zones[1:] != zones[:-1]) + 1, len(zones)]
        runs = [(stamps[a:b], zones[a]) for a, b in itertools.pairwise(edges) if a < b]
        return [part.tz_convert(zone) for part, zone in runs] or [stamps]

    def gaps(self) -> Array:
        """Between successive rows of one series."""
        gaps: Array = np.diff(self.times)[self.places[1:] > 0]
        return gaps

    def head(self, sizes: Array) -> Self:
        """The first rows of each series."""
        part, rows = copy.copy(self), self.places < sizes[self.series]
        part.times, part.values, part.sizes = self.times[rows], self.values[rows], sizes
        part.zones = None if self.zones is None else self.zones[rows]
        part.context = np.zeros_like(sizes)
        return part

    def with_blank_rows(self, times: Sequence[Array]) -> Self:
        """With rows that have only a time, at the end of each series and in its last zone."""
        part, counts = copy.copy(self), np.array(list(map(len, times)))
        ends = np.repeat(self.sizes.cumsum(), counts)
        part.times = np.insert(self.times, ends, np.concatenate(times))
        part.values, part.sizes = np.insert(self.values, ends, np.nan, axis=0), self.sizes + counts
        if self.zones is not None:
            part.zones = np.insert(self.zones, ends, self.zones[ends - 1])
        return part

    def matched(self, channels: Sequence[str] | None) -> Self:
        """With those channels in that order, if both have names."""
        if channels is None or self.channels in (None, channels):
            return self
        part = copy.copy(self)
        part.values = self.values[:, by_name(self.channels or [], channels, self.name)]
        part.channels = list(channels)
        return part

    @classmethod
    def join(cls, parts: Sequence["Observations"]) -> "Observations":
        """Parts without ids continue one series if none overlap, and are otherwise one each."""
        ids = [Path(part.name).stem for part in parts]
        ids = ids if len(set(ids)) == len(ids) else [str(n) for n in range(1, len(ids) + 1)]
        first, name = parts[0], listing([part.name for part in parts], 3)
        kinds = [(set(x.channels or range(x.values.shape[1])), x.dated, not x.ids) for x in parts]
        for part, kind in zip(parts, kinds, strict=True):
            if kind != kinds[0]:
                raise InputError(f"{part.name} and {first.name} differ in columns or kind of time")
        spans = np.array(sorted((part.times[0], part.times[-1]) for part in parts))
        named = None
        if first.ids or (spans[1:, 0] <= spans[:-1, 1]).any():
            each = (np.repeat(x.ids or [own], x.sizes) for x, own in zip(parts, ids, strict=True))
            named = pd.Series(np.concatenate(list(each)), dtype=object)
        times = np.concatenate([part.times for part in parts])
        values = np.concatenate([part.matched(first.channels).values for part in parts])
        zones = None
        if any(part.zones is not None for part in parts):
            in_utc = (np.full(len(x), datetime.UTC) if x.zones is None else x.zones for x in parts)
            zones = np.concatenate(list(in_utc))
        whole = cls(times, values, first.channels, ids=named, zones=zones, name=name)
        whole.dated, whole.roles = first.dated, first.roles
        if first.ids and (whole.gaps() == 0).sum() > sum((x.gaps() == 0).sum() for x in parts):
            raise InputError(f"{name} hold the same series at the same times")
        return whole

    def describe(self) -> dict[str, str]:
        first, last = spelled(self.local_stamps([self.times.argmin(), self.times.argmax()]))
        times, gaps = f"{first} to {last}", self.gaps()
        if gaps.any():
            usual = float(np.median(gaps[gaps > 0]))
            times += f", usually {_duration(usual) if self.dated else f'{usual:g}'} apart"
        if repeated := np.count_nonzero(gaps == 0):
            times += f", with {repeated:,} repeated"
        named = f" ({listing(self.ids, 3)})" if self.ids else ""
        return columns_line(self.roles or {"channels": self.channels or ["unnamed"]}) | {
            "series": f"{len(self.sizes):,}{named}, of {extent(self.sizes.tolist())} rows",
            "times": times,
            "missing": f"{np.isnan(self.values).sum():,} of {self.values.size:,} values",
        }

    def split(self, share: float, fold: int = 0) -> tuple[Self, Self]:
        """Each series is split in time. Training sees only the rows before the held-out ones."""
        start, stop = span(self.sizes, share, fold)
        before, part = self.head(start), self.head(stop)
        before.name, part.name, part.context = kept_name(self.name), held_name(self.name), start
        return before, part

    def digest(self) -> str:
        many = [self.ids, self.sizes.tolist()] * (len(self.sizes) > 1)
        return hashed([self.times, self.values], self.channels, *self.context.tolist(), *many)


def spelled(stamps: Array) -> list[Any]:
    """Dates in ISO 8601, with None for an unknown one. Numbers stay as they are."""
    if stamps.dtype.kind == "f":
        return list(stamps.tolist())
    zoned = stamps.dtype == object
    texts = [x.isoformat() for x in stamps] if zoned else np.datetime_as_string(stamps, "auto")
    return [None if text == "NaT" else str(text) for text in texts]


def _duration(seconds: float) -> str:
    units = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
    unit = next((unit for unit, size in units.items() if seconds >= size), "second")
    count = seconds / units[unit]
    return f"{count:g} {unit}{'s' * (count != 1)}"
