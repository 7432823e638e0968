"""Files to forecast with a series in each row: tables like M4's, and Monash's `.tsf`."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Array, Observations, listing
from arrayattn.training._errors import InputError
from arrayattn.training._readers.cells import numbered, refuse
from arrayattn.training._readers.limits import MAX_OBSERVATION_BYTES, check_file
from arrayattn.training._readers.tables import Table
from arrayattn.training._readers.times import Times, parse_times
from arrayattn.training._readers.ts import parse_values, read_tagged

_START = "%Y-%m-%d %H-%M-%S"
_MONTHS = {"monthly": 1, "quarterly": 3, "yearly": 12}
_SECONDS = {"minutely": 60, "half_hourly": 1800, "hourly": 3600, "daily": 86_400, "weekly": 604_800}
_SECONDS |= {"seconds": 1, "minutes": 60, "hours": 3600}  # after a count, as in 10_minutes


def read_rows(table: Table, keys: list[int], steps: list[int], how: Any) -> Observations:
    """The headings of `steps` are times, or a count such as V2, V3. Last gaps are padding."""
    headings = numbered(table.names, f"{table.name}, heading").iloc[steps]
    times = Times(np.arange(1, len(steps) + 1))
    if how.time_format or not is_count(headings.tolist()):
        times = parse_times(headings, np.zeros(len(steps)), table.marks, how.time_format)
    values = table.numbers(steps)
    table.refuse(np.isnan(values).all(axis=1), "this series has no values")
    sizes = len(steps) - np.isnan(values[:, ::-1]).argmin(axis=1)
    rows, places = np.nonzero(np.arange(len(steps)) < sizes[:, None])
    return Observations(
        times.values[places],
        values[rows, places],
        ["value"],
        ids=pd.Categorical(table.ids(keys))[rows],
        zones=None if times.zones is None else times.zones[places],
        name=table.name,
        roles=table.roles(id=keys, steps=steps),
    )


def is_count(headings: list[str]) -> bool:
    """Whether they are one word with a number that goes up by one."""
    if not (first := re.fullmatch(r"(\D+)(\d{1,9})", headings[0])):
        return False
    numbers = (heading.removeprefix(first[1]).lstrip("0") for heading in headings[1:])
    return all(number == str(count) for count, number in enumerate(numbers, int(first[2]) + 1))


def read_tsf(path: Path) -> Observations:
    """A line is a series' attributes and then its values, with colons between them."""
    check_file(path, MAX_OBSERVATION_BYTES)
    tags, lines = read_tagged(path)
    names = [*tags["attributes"], "values"]
    colons = lines.str.count(":")
    refuse(lines, colons != len(names) - 1, f"expected {listing(names)}, between colons")
    fields = {names[i]: x.str.strip() for i, x in lines.str.split(":", expand=True).items()}
    ids = fields.get("series_name", pd.Series(range(1, len(lines) + 1)))
    refuse(ids, ids.duplicated(), "an earlier series is also called {}")
    written = fields["values"].items()
    series = [parse_values(x.split(","), tags, f"{path}, line {number}") for number, x in written]
    rows = np.repeat(np.arange(len(series)), list(map(len, series)))
    times = np.concatenate([np.arange(len(values)) for values in series])
    if "start_timestamp" in names and "frequency" in tags:
        starts = parse_times(fields["start_timestamp"], np.arange(len(series)), form=_START).values
        times = _later(starts[rows], times, tags["frequency"], path)
    values = np.concatenate(series)
    return Observations(times, values, ["value"], ids=pd.Categorical(ids)[rows], name=str(path))


def _later(starts: Array, steps: Array, frequency: str, path: Path) -> Any:
    if frequency in _MONTHS:  # a day that a month lacks becomes its last
        days, months = starts.astype("M8[D]"), starts.astype("M8[M]")
        later = months + steps * _MONTHS[frequency]
        last_days = (later + 1).astype("M8[D]") - 1
        return np.minimum(later + (days - months), last_days) + (starts - days)
    found = re.fullmatch(r"(?:([1-9]\d{0,3})_)?(\w+)", frequency)
    if not found or found[2] not in _SECONDS:
        known = "yearly, quarterly, monthly, weekly, daily, hourly or the like of 10_minutes"
        raise InputError(f"{path}: @frequency must be {known}, got {frequency!r}")
    return starts + steps * np.timedelta64(int(found[1] or 1) * _SECONDS[found[2]], "s")
