"""Cells are a pandas Series of text, whose index says where each is. Here they become numbers."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError

TEXT = pd.StringDtype("pyarrow")
MISSING = frozenset({"", ".", "?", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"})

_SPELLINGS = str.maketrans("−－．，\xa0\u202f’", "--.,  '")
_FORM = r"[+-]?((\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_NUMBER = {".": _FORM, ",": _FORM.replace("[, ", "[. ").replace(r"\.", ",")}  # by decimal mark
_EITHER = re.compile("|".join(_NUMBER.values()))


def is_number(cell: str) -> bool:
    return _EITHER.fullmatch(cell.translate(_SPELLINGS)) is not None


def numbered(texts: list[str], unit: str) -> Any:
    """As cells, counted from 1 in a unit such as "a.csv, line"."""
    return pd.Series(texts, pd.RangeIndex(1, len(texts) + 1, name=unit), object)


def refuse(cells: Any, faulty: Any, problem: str) -> None:
    """Say where the first faulty cell is. Its text goes in the problem's first {}."""
    for row in np.flatnonzero(faulty)[:1]:
        where = ", ".join(map("{} {}".format, cells.index.names, np.ravel(cells.index[row])))
        raise InputError(f"{where}: {problem.replace('{}', repr(cells.iloc[row]), 1)}")


def parse_numbers(cells: Any, marks: str = ".", advice: str = "") -> Array:
    """float64, with NaN for a missing value. Of two `marks`, the cells must settle one."""
    written = cells.reset_index(drop=True).astype(TEXT)
    text = written.mask(written.str.lower().isin(MISSING))
    foreign = text[text.str.contains("[^ -~]", na=False)].str.translate(_SPELLINGS)
    text[foreign.index] = ["".join(str(unicodedata.decimal(c, c)) for c in x) for x in foreign]
    fits = {mark: text.str.fullmatch(_NUMBER[mark], na=True).to_numpy(bool) for mark in marks}
    mark = marks[0]
    if (telling := fits[mark] != fits[marks[-1]]).any():
        mark = mark if fits[mark][telling.argmax()] else marks[-1]
    elif len(marks) > 1:  # beside semicolons, where the comma comes first, a point is in doubt too
        doubtful = fits[mark] & text.str.contains("[,.]" if mark == "," else ",", na=False)
        problem = "{} may have a decimal mark or a thousands separator; say which mark is decimal"
        refuse(cells, doubtful, f"{problem} with --decimal point or comma")
    text = text.where(fits[mark], "inf").str.replace(f"[^-+0-9einfE{mark}]", "", regex=True)
    found = text.str.replace(",", ".").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    problem = f"{{}} is not a finite number with the decimal mark {mark!r}{advice}"
    refuse(cells, np.isinf(found), problem)
    return np.asarray(found)
