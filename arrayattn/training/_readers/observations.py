"""A table with a time column and channels."""

import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from arrayattn.training._data import Observations
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import MAX_OBSERVATION_BYTES, check_file
from arrayattn.training._readers.numbers import MISSING, decimal_mark, is_number, parse_numbers
from arrayattn.training._readers.tables import Table, read_table
from arrayattn.training._readers.times import parse_times

_TIME_NAMES = ("t", "time", "times", "date", "datetime", "date_time", "date time", "timestamp")


def read_observations(
    path: Path,
    *,
    time_column: str | None = None,
    channels: Sequence[str] | None = None,
    time_format: str | None = None,
    decimal: str | None = None,
) -> Observations:
    check_file(path, MAX_OBSERVATION_BYTES)
    table = read_table(path)
    _skip_details(table, [time_column.casefold()] if time_column else _TIME_NAMES)
    first = table.rows[0].cells
    if len(first) < 2:
        raise InputError(
            f"{table.where(table.rows[0])}: expected a time column and at least one channel, "
            "separated by commas, semicolons or tabs"
        )
    headed = not _is_data(first)
    names = first if headed else [f"column {number}" for number in range(1, len(first) + 1)]
    rows = table.body(headed=headed)
    if not headed:
        table.rows = [rows[0]._replace(cells=names), *rows]

    clock = [table.column(time_column)] if time_column else _time_columns(table)
    if channels:
        columns = [table.column(name) for name in channels]
    else:
        columns = [i for i in range(len(names)) if i not in clock and not _is_row_index(table, i)]
        for column in [i for i in columns if _is_prose([row.cells[i] for row in rows])]:
            warnings.warn(f"{path}: {names[column]!r} has no numbers and is left out", stacklevel=2)
            columns.remove(column)
    if not columns:
        raise InputError(f"{table.where(table.rows[0])}: there is no channel beside the time")

    if decimal:
        mark = {"point": ".", "comma": ","}[decimal]
    else:
        cells = ((row.cells[i], table.where(row)) for row in rows for i in columns + clock)
        mark = decimal_mark(cells, point_is_usual=table.separator != ";")
    times = parse_times(
        [" ".join(row.cells[i] for i in clock) for row in rows],
        lambda index: table.where(rows[index]),
        mark=mark,
        time_format=time_format,
    )
    values = [
        parse_numbers(
            [row.cells[column] for row in rows],
            mark,
            lambda index: table.where(rows[index]),
            f" (column {names[column]!r}; --channels chooses the columns)",
        )
        for column in columns
    ]
    labels = [names[column] or f"column {column + 1}" for column in columns]
    return Observations(times, np.stack(values, axis=1), labels if headed else None, name=str(path))


def _skip_details(table: Table, time_names: Sequence[str]) -> None:
    """Drop rows such as "Site,Oslo" that stand above a header which starts with the time."""
    wordy = itertools.takewhile(lambda row: row.cells[0][:1].isalpha(), table.rows)
    headers = [i for i, row in enumerate(wordy) if row.cells[0].casefold() in time_names]
    if headers and not table.find(time_names):
        del table.rows[: headers[0]]


def _is_data(cells: list[str]) -> bool:
    starts_with_time = re.search(r"\d", cells[0]) is not None
    return starts_with_time and all(is_number(c) or c.lower() in MISSING for c in cells[1:])


def _is_prose(cells: list[str]) -> bool:
    return not any(re.search(r"\d", cell) for cell in cells)


def _time_columns(table: Table) -> list[int]:
    header = table.rows[0]
    date_and_time = table.find(["date"]) + table.find(["time"])
    if len(date_and_time) == 2:
        return date_and_time
    # "T" is as often a temperature, so it counts only when nothing else does.
    named = table.find(_TIME_NAMES[1:]) or table.find(_TIME_NAMES[:1])
    if len(named) > 1:
        raise InputError(
            f"{table.where(header)}: {[header.cells[i] for i in named]} could each be the time; "
            "choose one with --time-column"
        )
    return named or [1 if _is_row_index(table, 0) and len(header.cells) > 2 else 0]


def _is_row_index(table: Table, column: int) -> bool:
    """The unnamed column of row numbers that pandas and R write."""
    unnamed = column == 0 and not table.rows[0].cells[0]
    return unnamed and all(row.cells[0].isdigit() for row in table.rows[1:])
