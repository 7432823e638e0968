"""CSV and TSV files: find the separator and the first row, and keep each row's line number."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._errors import InputError
from arrayattn.training._readers.cells import TEXT
from arrayattn.training._readers.limits import check_size
from arrayattn.training._readers.text import read_text

SAMPLE_ROWS = 200


def read_cells(path: Path) -> tuple[Any, str]:
    """A frame of text, indexed by line, without titles and empty rows; and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    text = read_text(path)
    sample = text[: 2**23].split("\n")[:SAMPLE_ROWS]  # within that limit, whatever its quotes
    declared = re.match(r'"?sep=([\t#-/:-@^|~])"?(?=\n)', text)
    separator = declared[1] if declared else _separator(sample)
    text = text[declared.end() :] if declared else text
    # Corpora in TSV hold stray quotes, and spreadsheets quote tabs and line breaks as in CSV.
    if separator == "\t" and (path.suffix.lower() != ".csv" or "\t" in "".join(sample)):
        with suppress(InputError):
            return _frame(path, text.encode(), separator, csv.QUOTE_NONE), separator
    content = re.sub(rf'(?m)" +(?={re.escape(separator)}|$)', '"', text).encode()
    return _frame(path, content, separator, csv.QUOTE_MINIMAL), separator


def _separator(sample: list[str]) -> str:
    """The separator that cuts most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        widths = Counter(map(len, csv.reader(sample, delimiter=separator)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max("\t;|,", key=agreement)  # commas come last: they turn up in numbers and text too
    return best if agreement(best) * 3 >= sum(bool(line.strip()) for line in sample) else "\t"


def _frame(path: Path, content: bytes, separator: str, quoting: int) -> Any:
    dialect: dict[str, Any] = {"delimiter": separator, "quoting": quoting, "skipinitialspace": True}
    # pandas pads a short row and passes over bad quoting in silence, and it names no lines.
    reader = csv.reader(io.TextIOWrapper(io.BytesIO(content), "utf-8"), strict=True, **dialect)
    shapes = [(0, 1)]
    try:
        shapes.extend((reader.line_num, len(row)) for row in reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {shapes[-1][0] + 1}: bad quoting: {error}") from error
    ends, widths = np.array(shapes).T
    # pandas takes long over each column, so a stray line may not pass a spreadsheet's 2¹⁴ of them.
    if np.count_nonzero(widths) > 3 and widths.max() > 2**14 + np.sort(widths)[-2]:
        problem = f"expected {np.sort(widths)[-2]} cells, got {widths.max()}"
        raise InputError(f"{path}, line {ends[widths.argmax() - 1] + 1}: {problem}")
    check_size(f"{path}, as a table,", 32 * len(ends) * widths.max())
    file = io.BytesIO(separator.join(map(str, range(widths.max()))).encode() + b"\n" + content)
    frame = pd.read_csv(file, dtype=TEXT, na_filter=False, skip_blank_lines=False, **dialect)
    frame = frame.set_axis(ends[:-1] + 1).apply(lambda cells: _tidy(cells, quoting))
    filled = (frame != "").to_numpy(bool)
    if not len(rows := np.flatnonzero(filled.any(axis=1))):
        raise InputError(f"{path} has no rows")
    rows = rows[_titles(frame.iloc[rows[:SAMPLE_ROWS]].to_numpy(), widths[rows + 1]) :]
    used, widths = filled.shape[1] - filled[rows, ::-1].argmax(axis=1), widths[rows + 1]
    width = max(used[0], np.bincount(used).argmax())
    if len(odd := np.flatnonzero((widths < width) | (used > width))):
        problem = f"expected {width} cells, got {widths[odd[0]]}"
        raise InputError(f"{path}, line {frame.index[rows[odd[0]]]}: {problem}")
    return frame.iloc[rows, filled[rows].any(axis=0)]


def _tidy(cells: Any, quoting: int) -> Any:
    """Without spaces around. A quote that does not wrap a whole cell is ordinary text."""
    cells = cells.str.strip()
    if quoting == csv.QUOTE_NONE and (wrapped := cells.str.fullmatch('"([^"]|"")*"')).any():
        return cells.mask(wrapped, cells.str[1:-1].str.replace('""', '"').str.strip())
    return cells


def _titles(rows: Any, widths: Any) -> int:
    """How many are titles and comments: leading rows of words that fill fewer cells than usual."""
    filled = (rows != "").sum(axis=1)
    usual = Counter(filled).most_common(1)[0][0]
    for index, (row, count) in enumerate(zip(rows, filled, strict=True)):
        first = next(cell for cell in row if cell)
        unnamed_index = not row[0] and count == usual - 1 > 1
        looks_like_data = first[0].isdigit() and widths[index] >= usual and count > 1
        comment = first.startswith("# ") and index + 1 < len(rows)
        if not comment and (count >= usual or unnamed_index or looks_like_data):
            return index
    return 0
