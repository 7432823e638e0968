"""CSV and TSV files: find the separator and the header, and keep each row's line number."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from arrayattn.training._errors import InputError
from arrayattn.training._readers.text import read_lines

_SEPARATORS = "\t;|,"  # by preference: commas also turn up inside numbers and text
_SAMPLE_LINES = 200
_MAX_CELL = 2**24


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class Table:
    """Rows of equal width, stripped of spaces. The first is the header, if there is one."""

    path: Path
    separator: str
    rows: list[Row]

    def where(self, row: Row) -> str:
        return f"{self.path}, line {row.line}"

    def body(self, *, headed: bool) -> list[Row]:
        """The rows of data. Files that were joined end to end repeat their header."""
        rows = (
            [row for row in self.rows if row.cells != self.rows[0].cells] if headed else self.rows
        )
        if not rows:
            raise InputError(f"{self.path} has a header and no rows")
        if rows[-1].cells[0] in ("Total", "TOTAL", "Sum"):
            raise InputError(f"{self.where(rows[-1])}: this is a row of totals; remove it")
        return rows

    def find(self, names: Collection[str]) -> list[int]:
        """The columns whose heading is one of `names`, whatever its case."""
        wanted = {name.casefold() for name in names}
        return [i for i, cell in enumerate(self.rows[0].cells) if cell.casefold() in wanted]

    def column(self, name: str) -> int:
        header = self.rows[0]
        found = [i for i, cell in enumerate(header.cells) if cell == name] or self.find([name])
        if len(found) != 1:
            raise InputError(
                f"{self.where(header)}: expected one column called {name!r} among {header.cells}"
            )
        return found[0]


def read_table(path: Path) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    sample = list(itertools.islice(read_lines(path), _SAMPLE_LINES))
    declared = re.fullmatch(r'"?sep=([^"\w \n])"?\n?', sample[0]) if sample else None
    separator = declared[1] if declared else _separator(sample)

    def table(rows: Callable[[Path, Iterable[str], str], Iterator[Row]]) -> Table:
        found = list(rows(path, read_lines(path), separator))[bool(declared) :]
        return Table(path, separator, _squared(path, found))

    if separator != "\t":
        return table(_quoted_rows)
    # Corpora in TSV hold stray quotes, and spreadsheets quote tabs and line breaks as in CSV.
    readings = [_plain_rows, _quoted_rows]
    if path.suffix.lower() == ".csv" and not any("\t" in line for line in sample):
        readings.reverse()  # a CSV file of one column
    try:
        return table(readings[0])
    except InputError:
        with suppress(InputError):
            return table(readings[1])
        raise


def _squared(path: Path, rows: list[Row]) -> list[Row]:
    """Without titles and empty columns, and all of one width."""
    if not rows:
        raise InputError(f"{path} has no rows")
    rows = _without_titles(rows)
    width = max(_filled_width(rows[0]), Counter(map(_filled_width, rows)).most_common(1)[0][0])
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(f"{path}, line {line}: expected {width} cells, got {len(cells)}")
    used = [column for column in range(width) if any(row.cells[column] for row in rows)]
    for _, cells in rows:
        cells[:] = [cells[column] for column in used]
    return rows


def _separator(sample: list[str]) -> str:
    """The separator that cuts most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # a stray quote that opens a cell past the limit
            widths.update(map(len, csv.reader(sample, delimiter=separator)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=agreement)
    return best if agreement(best) * 3 >= sum(bool(line.strip()) for line in sample) else "\t"


def _plain_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """A row a line. A quote that does not wrap a whole cell is ordinary text."""
    for number, line in enumerate(lines, 1):
        cells = [_unquoted(cell.strip()) for cell in line.split(separator)]
        if any(cells):
            yield Row(number, cells)


def _quoted_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    spaced = re.compile(rf'" +(?={re.escape(separator)}|$)')
    tidy = (spaced.sub('"', line) for line in lines)
    reader = csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells):
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: bad quoting: {error}") from error


def _unquoted(cell: str) -> str:
    wrapped = re.fullmatch(r'"((?:[^"]|"")*)"', cell) if cell.startswith('"') else None
    return wrapped[1].replace('""', '"').strip() if wrapped else cell


def _filled_width(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)


def _without_titles(rows: list[Row]) -> list[Row]:
    """Drop titles and comments: leading rows of words that fill fewer cells than is usual."""
    filled = [sum(map(bool, row.cells)) for row in rows[:_SAMPLE_LINES]]
    usual = Counter(filled).most_common(1)[0][0]
    for index, (row, count) in enumerate(zip(rows, filled, strict=False)):
        first = next(cell for cell in row.cells if cell)
        unnamed_index = not row.cells[0] and count == usual - 1 > 1
        looks_like_data = first[0].isdigit() and len(row.cells) >= usual and count > 1
        comment = first.startswith("# ") and index + 1 < len(rows)
        if not comment and (count >= usual or unnamed_index or looks_like_data):
            return rows[index:]
    return rows
