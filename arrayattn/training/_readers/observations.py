"""A table with a time, channels, and perhaps an id that tells its series apart."""

import itertools
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Array, Observations, is_path, listing
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import MAX_OBSERVATION_BYTES
from arrayattn.training._readers.panels import is_count, read_rows, read_tsf
from arrayattn.training._readers.tables import TIME_NAMES, Rows, Table, is_data, read_table
from arrayattn.training._readers.text import read_text

_LIKE_A_TIME = re.compile(r"(?i)t|ds|time\w*|(year|month|week|day|hour|minute|sec(ond)?|step)s?")
_LIKE_A_DATE = re.compile(r"(?i)\d[-/.: wqmt]+\d|\b[jfmasond][a-z]{2,8}\W+\d|\d\W?[a-z]{3}|q\d\W")
_LIKE_AN_ID = re.compile(r"(?i)(.*[ _])?(id|series|store|item|sensor|station|symbol|ticker)")
_ID_ADVICE = "list what tells series apart in --id-column, or say --id-column none for one series"


def read_observations(source: Any, how: Any) -> Observations:
    """`how` is the forecast task's settings."""
    if is_path(source) and Path(source).suffix.lower() == ".tsf":
        how.refuse(str(source), *how.for_reading)
        return read_tsf(Path(source)).matched(how.channels)
    table = read_table(source, MAX_OBSERVATION_BYTES, lambda rows: _header(rows, how), how)
    keys = table.chosen(how.id_column, ["unique_id", "series_id"])
    if not how.time_column and how.id_column != "none" and (layout := _series_a_row(table, keys)):
        return read_rows(table, *layout, how).matched(how.channels)
    columns, targets = table.chosen(how.channels), table.chosen(how.targets)
    keys = [i for i in keys if i not in columns]
    ids, free = table.ids(keys), [i for i in table.columns if i not in keys + columns + targets]
    series = pd.factorize(ids)[0] if keys else np.zeros(len(table.frame), int)
    clock = table.chosen(how.time_column) if how.time_column else _clock(table, free, series)
    times, zones = table.times(clock, series, how.time_format)
    free = [i for i in free if i not in clock]
    if how.id_column != "none":
        spare = free if len(free + columns + targets) > 1 else []
        _check_series_are_apart(table, spare, series, times)
    if not columns:
        doubtful = [i for i in free if not table.text(i, 1).str.contains(r"\d").any()]
        words = [i for i in doubtful if not table.text(i).str.contains(r"\d").any()]
        for name in (table.names[i] for i in words):
            warnings.warn(f"{table.name}: {name!r} has no numbers and is left out", stacklevel=2)
        columns = sorted({*free, *targets} - {*words})
    columns += [i for i in targets if i not in columns]
    values = table.numbers(columns, "; --channels chooses the columns")
    if not clock and (gaps := _gaps(table, ids)).any():
        values = np.insert(values, np.repeat(np.arange(len(gaps)), gaps), np.nan, axis=0)
        times = np.arange(len(values))
    labels = [table.names[i] for i in columns] if table.headings else None
    roles = table.roles(time=clock, id=keys, channels=columns, targets=targets)
    return Observations(times, values, labels, ids=ids, zones=zones, name=table.name, roles=roles)


def _header(rows: Rows, how: Any) -> int | None:
    """Rows such as "Site,Oslo" may stand above a header which starts with the time."""
    names = [how.time_column.casefold()] if isinstance(how.time_column, str) else [*TIME_NAMES, "t"]
    if any(cell.casefold() in names and not cell.isdigit() for cell in rows[0]):
        return 0
    if rows[0][0][:1].isalpha() and _are_years(rows[0][-3:]):  # the steps of a series a row
        return 0
    wordy = enumerate(itertools.takewhile(lambda row: row[0][:1].isalpha(), rows))
    found = (index for index, row in wordy if row[0].casefold() in names)
    return next(found, None if is_data(rows) else 0)


def _are_years(cells: list[str]) -> bool:
    years = [int(cell) for cell in cells if re.fullmatch(r"(1[89]|20)\d\d", cell)]
    return len(years) == len(cells) and set(np.diff(years)) == {1}


def _series_a_row(table: Table, keys: list[int]) -> tuple[list[int], list[int]] | None:
    """The id and the steps, if names that differ in each row come before columns of steps."""
    names = list(itertools.takewhile(lambda i: i in keys or not table.is_numeric(i), table.columns))
    steps = table.columns[len(names) :]
    if not names or len(steps) < 3 or not (table.headings or keys):
        return None
    if {*table.find(TIME_NAMES), *_hinted(table, names), *_dated(table, names)} - {*keys}:
        return None
    headings, keys = [table.names[i] for i in steps], keys or names[:1]
    dated = all(map(_LIKE_A_DATE.search, headings)) or _are_years(headings)
    return (keys, steps) if (dated or is_count(headings)) and table.ids(keys).is_unique else None


def _hinted(table: Table, columns: list[int]) -> list[int]:
    return [i for i in columns if _LIKE_A_TIME.fullmatch(table.names[i])]


def _dated(table: Table, columns: list[int]) -> list[int]:
    return [i for i in columns if _LIKE_A_DATE.search(table.text(i, 1).iloc[0])]


def _clock(table: Table, free: list[int], series: Array) -> list[int]:
    """The columns that hold the time."""
    if len(date_and_time := table.find(["date"]) + table.find(["time"])) == 2:
        return date_and_time
    # "T" is as often a temperature, so its numbers have to speak for it.
    named = table.find(TIME_NAMES) or table.find(["ds"])
    named = named or [i for i in free if table.names[i] == "t"]
    words, hinted = [i for i in free if not table.is_numeric(i)], _hinted(table, free)

    def counts_on(column: int, repeats: float) -> bool:
        """Whether its numbers are in order, and that share at most repeat."""
        numbers = pd.Series(table.numbers([column])[:, 0])
        steps, gaps = (x.groupby(series[x.index]).diff() for x in (numbers, numbers.sort_values()))
        ordered = not (steps.min() < 0 < steps.max())
        if column in hinted and table.names[column] != "T":  # only its name excuses a shuffle
            ordered |= gaps.nunique() == 1 or (column == free[0] and gaps.min() > 0)
        return ordered and (gaps == 0).mean() <= repeats

    likely = named or _dated(table, words)[:1]
    if not likely and 0 not in table.columns and _are_years(table.text(0).tolist()):
        return [0]  # an index without a heading, which only looks like row numbers
    likely = likely or [i for i in free[:1] if i not in words and counts_on(i, 0.5)]
    year, within = table.find(["year"]), table.find(["month"]) or table.find(["quarter"])
    if year and within and (not likely or (likely == year and not counts_on(year[0], 0))):
        return year + within + table.find(["day"]) + table.find(["hour"])
    likely = likely or [i for i in hinted if i in words or counts_on(i, 1)][:1]
    if len(likely) != 1 or len(table.columns) < 2:
        raise InputError(
            f"{table.name}: cannot tell which of {listing(table.names)} is the time. Name it with "
            "--time-column, or keep the rows' order with --time-column none. Also "
            f"{_ID_ADVICE}. If each row is a series, give only --id-column"
        )
    return likely


def _gaps(table: Table, ids: Any) -> Any:
    """Without a time, the empty rows above each row are gaps, unless all rows are spaced alike."""
    above = table.spacing if ids is None else table.spacing.where(ids.duplicated())
    gaps = (above - above.min()).fillna(0).to_numpy(int)
    doubtful = gaps * (above.min() > 0 or ids is not None)
    if gaps.any() and len(table.names) > 1:  # a gap in several columns has its separators
        lines = [line.strip(" ") for line in read_text(Path(table.name)).split("\n")]
        ends = zip(table.frame.index - 1, gaps, strict=True)
        doubtful += ["" in lines[end - count : end] for end, count in ends]
    settle = "write NA for a missing value, and remove the empty rows"
    table.refuse(doubtful, f"an empty row above this one may or may not be a gap; {settle}")
    return gaps


def _check_series_are_apart(table: Table, spare: list[int], series: Array, times: Array) -> None:
    """Mixing many series into one stream would make any model seem to beat the baselines."""
    stamps = pd.DataFrame({"series": series, "time": np.unique(times, return_inverse=True)[1]})
    repeated, order = stamps.duplicated(), np.lexsort((times, series))
    for column in spare:
        (key, kinds), name = pd.factorize(table.frame[column]), table.names[column]
        changes = np.count_nonzero(np.diff(key[order])[np.diff(series[order]) == 0])
        few = changes and 3 * len(kinds) <= len(key)
        if not few or kinds.astype(str).str.match(r"-?\d*[.,]\d*[1-9]").any():  # a measurement
            continue
        in_blocks = np.count_nonzero(np.diff(key)) == key.max() < changes / 2
        parts_rows = len(stamps.assign(key=key).drop_duplicates()) > 1.2 * (~repeated).sum()
        if in_blocks or parts_rows or _LIKE_AN_ID.fullmatch(name):
            problem = f"{table.name}: {name!r} seems to tell {len(kinds):,} series apart"
            raise InputError(f"{problem}; {_ID_ADVICE}. Parts of the time go in --time-column")
    # Series may also stand one below another, with no column to tell them apart.
    steps = stamps.groupby("series").time.diff()
    again, shuffled = repeated & (steps != 0), min((steps < 0).mean(), (steps > 0).mean()) > 1 / 3
    if again.any() and not shuffled:
        again &= ~table.frame[table.columns].duplicated().to_numpy()  # exports may overlap
        table.refuse(again & (again.mean() > 0.2), f"the times start again; {_ID_ADVICE}")
