"""Numbers as people write them. What could mean two things is refused, not guessed."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError

Locate = Callable[[int], str]  # from a cell's index to its file and line

MISSING = frozenset({"", "?", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"})

_SPELLINGS = str.maketrans("−－．，\xa0\u202f’", "--.,  '")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.translate(_SPELLINGS)) for pattern in _NUMBER.values())


def decimal_mark(cells: Iterable[tuple[str, str]], *, point_is_usual: bool) -> str:
    """The decimal mark of a whole table, from pairs of a cell and where it stands."""
    doubtful = None
    for cell, where in cells:
        if "." in cell or "," in cell:
            fits = [mark for mark, n in _NUMBER.items() if n.fullmatch(cell.translate(_SPELLINGS))]
            if len(fits) == 1:
                return fits[0]
            if fits and not doubtful and ("," in cell or not point_is_usual):
                doubtful = (
                    f"{where}: {cell!r} may have a decimal mark or a thousands separator; "
                    "say which mark is decimal with --decimal point or --decimal comma"
                )
    if doubtful:
        raise InputError(doubtful)
    return "."


def parse_numbers(cells: Sequence[str], mark: str, locate: Locate, advice: str = "") -> Array:
    """float64, with NaN for a missing value."""
    pattern = _NUMBER[mark]
    plain = str.maketrans({".": None, ",": None, " ": None, "'": None} | {mark: "."})
    numbers = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        if cell.lower() in MISSING:
            continue
        text = cell.translate(_SPELLINGS)
        number = float(text.translate(plain)) if pattern.fullmatch(text) else math.inf
        if math.isinf(number):
            raise InputError(
                f"{locate(index)}: {cell!r} is not a finite number with {mark!r} as its "
                f"decimal mark{advice}"
            )
        numbers[index] = number
    return numbers
