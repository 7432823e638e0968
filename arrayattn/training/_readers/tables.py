"""A table from a file or a DataFrame: its columns by name, and where each row came from."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Array, listing, plain_times, zones_of
from arrayattn.training._errors import InputError
from arrayattn.training._readers.cells import MISSING, TEXT, is_number, parse_numbers, refuse
from arrayattn.training._readers.delimited import SAMPLE_ROWS, read_cells
from arrayattn.training._readers.limits import check_file, refusing
from arrayattn.training._readers.times import Times, parse_times

Rows = list[list[str]]

TIME_NAMES = ("time", "times", "date", "datetime", "date_time", "date time", "timestamp")
PARQUET = (".parquet", ".pq")
_PARTS = {"quarter": r"Q\1", "hour": r"\1:00"}  # how their numbers are written within a date


class Table:
    """`frame` has text, or a typed source's numbers and dates. `marks` are the decimal ones.

    `spacing` counts the empty rows above each row. It is NaN at the top and below a header.
    """

    def __init__(self, name: str, headings: Any, frame: Any, marks: str, spacing: Any = np.nan):
        self.name, self.headings, self.frame, self.marks = name, headings, frame, marks
        self.spacing = pd.Series(spacing, frame.index)
        given = headings or [""] * frame.shape[1]
        self.names = [heading or f"column {i}" for i, heading in enumerate(given, 1)]
        self.frame.columns = self.columns = list(range(len(given)))
        if self.frame.empty:
            raise InputError(f"{self.name} has a header and no rows")
        last = self.frame[0].tail(1).astype(TEXT)
        refuse(last, last.isin(["Total", "TOTAL", "Sum"]), "this is a row of totals; remove it")
        if headings and headings[0] in ("", "Unnamed: 0") and self.text(0).str.isdigit().all():
            self.columns = self.columns[1:]  # the row numbers that pandas and R write

    def refuse(self, faulty: Any, problem: str) -> None:
        refuse(self.frame[0], faulty, problem)

    def find(self, names: Collection[str]) -> list[int]:
        return [i for i, cell in enumerate(self.headings or []) if cell.casefold() in names]

    def chosen(self, names: str | Sequence[str] | None, usual: Collection[str] = ()) -> list[int]:
        """By heading in any case, or by number. "none" is none, and no names are the `usual`."""
        columns, given = [], [names] if isinstance(names, str) else names or []
        parts = ([x] if self.find([x.casefold()]) else x.split(",") for x in given)
        for name in (name for part in parts for name in part):
            found = [i for i, x in enumerate(self.names) if x in (name, f"column {name}")]
            if len(found := found or self.find([name.casefold()])) != 1 and name != "none":
                problem = f"expected one column called {name!r} among {listing(self.names)}"
                raise InputError(f"{self.name}: {problem}")
            columns += found
        return columns if names else self.find(usual)

    def text(self, column: int, rows: int | None = None) -> Any:
        return self.frame[column].iloc[:rows].astype(TEXT).fillna("")

    def is_numeric(self, column: int) -> bool:
        """Mostly, so that a slip in a column of numbers is reported as one."""
        cells = [x for x in self.text(column, SAMPLE_ROWS) if x.lower() not in MISSING]
        return 2 * sum(map(is_number, cells)) > len(cells) or not cells

    def numbers(self, columns: Sequence[int], advice: str = "") -> Array:
        """(rows, columns). They are parsed together, so that they share a decimal mark."""
        if not columns:
            raise InputError(f"{self.name}: no channel is left of {listing(self.names)}{advice}")
        values = np.empty((len(columns), len(self.frame)))
        typed = np.array([self.frame[column].dtype.kind in "iuf" for column in columns])
        values[typed] = self.frame[np.array(columns)[typed]].to_numpy(float, na_value=np.nan).T
        if written := np.array(columns)[~typed].tolist():
            names = [repr(self.names[i]) for i in written]
            cells = pd.concat(map(self.text, written), keys=names, names=["under"]).swaplevel()
            values[~typed] = parse_numbers(cells, self.marks, advice).reshape(len(written), -1)
        return values.T

    def times(self, columns: Sequence[int], series: Array, form: str | None) -> Times:
        """From one column, or from the parts of a time in order. From none, the rows' order."""
        if not columns:
            return Times(np.asarray(pd.Series(series).groupby(series).cumcount()))
        if len(columns) == 1 and (dates := self.frame[columns[0]]).dtype.kind == "M":
            self.refuse(dates.isna(), "the time is missing")
            return Times(plain_times(dates), zones_of(dates))
        cells: Any = ""
        for column in columns:
            spelled = _PARTS.get(self.names[column].lower(), r"\1") if columns[1:] else r"\1"
            cells += " " + self.text(column).str.replace(r"^(\d+)$", spelled, regex=True)
        return parse_times(cells, series, self.marks, form)

    def ids(self, columns: Sequence[int]) -> Any:
        """What names each row's series. A spreadsheet's 3.0 is 3."""
        parts = [self.text(i).str.replace(r"^(\d+)[.,]0$", r"\1", regex=True) for i in columns]
        self.refuse(np.any([part == "" for part in parts], axis=0), "the id is missing")
        return sum(("/" + part for part in parts[1:]), parts[0]) if parts else None

    def roles(self, **roles: Sequence[int]) -> dict[str, list[str]]:
        roles["unused"] = sorted(set(self.columns).difference(*roles.values()))
        return {role: [self.names[i] for i in found] for role, found in roles.items() if found}


def read_table(source: Any, limit: int, header: Callable[[Rows], int | None], how: Any) -> Table:
    """From a text file's first rows, `header` says which holds the headings, if any does."""
    marks = {"point": ".", "comma": ",", None: ""}[how.decimal]
    if isinstance(source, pd.DataFrame):
        return _typed("the DataFrame", source, marks or ".,")
    check_file(path := Path(source), limit)
    if path.suffix.lower() in PARQUET:
        with refusing(f"{path} is not a whole Parquet file"):
            frame = pd.read_parquet(path)
        return _typed(str(path), frame, marks or ".,")
    frame, numbers, separator = read_cells(path)
    rows, headings, kept = frame.head(SAMPLE_ROWS).to_numpy().tolist(), None, numbers >= 0
    if (top := header(rows)) is not None:
        headings = rows[top]  # which joined files repeat
        kept = (numbers > numbers[top]) & (frame != headings).any(axis=1).to_numpy(bool)
    spacing = np.diff(np.where(kept, numbers, np.nan), prepend=np.nan) - 1
    marks = marks or (",." if separator == ";" else ".,")
    return Table(str(path), headings, frame[kept], marks, spacing[kept])


def is_data(rows: Rows) -> bool:
    """Whether the first row has numbers and dates where the next ones do, and so is no header."""
    kinds = [[(is_number(x), bool(re.search(r"\d", x))) for x in row] for row in rows[:20]]
    columns = zip(rows[0], *kinds, strict=True)
    alike = (x.lower() in MISSING or kind[0] or kind in rest for x, kind, *rest in columns)
    return bool(rows[0][0]) and any(number for number, _ in kinds[0]) and all(alike)


def _typed(name: str, frame: Any, marks: str) -> Table:
    """Numbers and dates stay as they are. The rest is spelled out, and read as a file's cells."""

    def cells(column: Any) -> Any:
        if isinstance(column.dtype, pd.PeriodDtype):
            return column.dt.to_timestamp()
        if column.dtype.kind in "bm":
            return column.astype("Int8") if column.dtype.kind == "b" else column.dt.total_seconds()
        if column.dtype.kind in "iufM":
            return column
        if any(map(pd.api.types.is_list_like, column.head(1))):
            column = column.map(lambda x: " ".join(map(str, np.ravel(x))), na_action="ignore")
        return column.astype(TEXT).fillna("").str.strip().str.normalize("NFC")

    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    columns = pd.DataFrame({i: cells(column).array for i, (_, column) in enumerate(frame.items())})
    columns.index = pd.RangeIndex(1, len(columns) + 1, name=f"{name}, row")
    return Table(name, [str(x).strip() for x in frame.columns], columns, marks)
