"""CSV and TSV files. pandas reads them; the separator and the first row are decided here."""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError
from arrayattn.training._readers.cells import MISSING, TEXT, is_number
from arrayattn.training._readers.limits import check_size, refusing
from arrayattn.training._readers.text import read_text

SAMPLE_ROWS = 200
_SPARE_COLUMNS = 2  # for later rows that end in more separators than the first ones


def read_cells(path: Path) -> tuple[Any, Array, str]:
    """Cells by line, without titles and empty rows; each row's number among all; the separator."""
    text = read_text(path)
    if declared := re.match(r'"?sep=([\t#-/:-@^|~])"?(?=\n)', text):
        text = text[declared.end() :]
    sample = text[: 2**23].split("\n")[:SAMPLE_ROWS]
    separator = declared[1] if declared else _separator(sample)
    # pandas passes over a quote that is never closed, and joins rows. Corpora in TSV have those.
    stray = _stray_quote(text, separator)
    tabbed = separator == "\t" and (path.suffix.lower() != ".csv" or "\t" in "".join(sample))
    by_line = tabbed and (stray is not None or _has_even_tabs(text))
    if stray is not None and not by_line:
        raise InputError(f"{path}, line {stray}: bad quoting: a quote must wrap the whole cell")
    quoting: Any = csv.QUOTE_NONE if by_line else csv.QUOTE_MINIMAL
    width = _usual_width(path, _widths(sample, separator, quoting)) + _SPARE_COLUMNS
    check_size(f"{path}, as a table,", 32 * text.count("\n") * width)
    with refusing(f"{path} cannot be read as a table", pd.errors.ParserError):
        frame = pd.read_csv(
            io.BytesIO(f"{separator.join(map(str, range(width)))}\n{text}".encode()),
            sep=separator,
            quoting=quoting,
            dtype=TEXT,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    quoted = frame.items() if '"' in text else ()  # only those may span lines
    lines = sum((x.str.count("\n").to_numpy(int) for _, x in quoted), np.ones(len(frame), int))
    frame = frame.set_axis(np.cumsum(lines) - lines + 1).apply(_tidy, by_line=by_line)
    return *_body(path, frame.rename_axis(f"{path}, line")), separator


def _widths(sample: list[str], separator: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[int]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    rows = csv.reader(filter(str.strip, sample), delimiter=separator, quoting=quoting)
    return list(map(len, rows))


def _usual_width(path: Path, widths: list[int]) -> int:
    """pandas takes long over each column, so one stray line may not add thousands of them."""
    *others, widest = sorted([1, *widths])
    if sum(others) > 2 and widest > others[-1] + 2**14:  # a lone row may have a title
        raise InputError(f"{path}: expected {others[-1]} cells in a row, got {widest}")
    return widest


def _separator(sample: list[str]) -> str:
    """The one that cuts most lines alike. Commas come last: they turn up in numbers and text."""

    def agreement(separator: str) -> int:
        counts = Counter(width for width in _widths(sample, separator) if width > 1)
        return max(counts.values(), default=0)

    best = max("\t;|,", key=agreement)
    widths = _widths(sample, best)
    return best if 3 * agreement(best) >= len(widths) or 1 not in widths else "\t"


def _stray_quote(text: str, separator: str) -> int | None:
    """The line of the first cell that begins with a quote and does not end with it."""
    edge = f"[^{re.escape(separator)}\n]"
    cells = re.finditer(f'(?<!{edge}) *+"(?:[^"]++|"")*+(" *(?!{edge}))?', text * ('"' in text))
    return next((text.count("\n", 0, cell.start()) + 1 for cell in cells if not cell[1]), None)


def _has_even_tabs(text: str) -> bool:
    tabs = (line.count("\t") for line in text.split("\n") if line.strip())
    return len(set(itertools.dropwhile(lambda count: not count, tabs))) <= 1


def _tidy(cells: Any, by_line: bool) -> Any:
    """Without spaces around. Read by line, a quote is text unless it wraps a whole cell."""
    cells = cells.str.strip()
    if by_line and (wrapped := cells.str.fullmatch('"([^"]|"")*"')).any():
        return cells.mask(wrapped, cells.str[1:-1].str.replace('""', '"').str.strip())
    return cells


def _body(path: Path, frame: Any) -> tuple[Any, Array]:
    """Without titles, empty rows and empty columns. A row may omit its last cells."""
    filled = (frame != "").to_numpy(bool)
    if not len(rows := np.flatnonzero(filled.any(axis=1))):
        raise InputError(f"{path} has no rows")
    rows = rows[_titles(frame.iloc[rows[:SAMPLE_ROWS]].to_numpy()) :]
    used = filled.shape[1] - filled[rows, ::-1].argmax(axis=1)
    width = max(used[0], np.bincount(used).argmax())
    for long in np.flatnonzero(used > width)[:1]:
        problem = f"expected {width} cells, got {used[long]}"
        raise InputError(f"{path}, line {frame.index[rows[long]]}: {problem}")
    kept, numbers = filled[rows].any(axis=0), np.flatnonzero(frame.iloc[rows[0]].map(is_number))
    if len(numbers):  # between numbers, an empty column is a step that is missing
        kept[numbers[0] : numbers[-1]] = True
    return frame.iloc[rows, kept], rows


def _titles(rows: Any) -> int:
    """How many are titles and comments: leading rows that fill fewer cells than usual."""
    filled = [[cell for cell in row if cell] for row in rows]
    usual = statistics.median_high(map(len, filled))
    numbers = [sum(is_number(x) or x.lower() in MISSING for x in cells) for cells in filled]
    headed = any(len(x) >= usual and not count for x, count in zip(filled, numbers, strict=True))
    for index, cells in enumerate(filled):
        least = 1 if cells[0][0].isdigit() else 2
        is_data = not headed and len(cells) > 1 and numbers[index] >= least
        unnamed_index = not rows[index][0] and len(cells) == usual - 1 > 1
        comment = cells[0].startswith("# ") and index + 1 < len(rows)
        if not comment and (len(cells) >= usual or unnamed_index or is_data):
            return index
    return 0
