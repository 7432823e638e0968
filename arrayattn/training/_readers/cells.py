"""Numbers and times as people write them. What could mean two things is refused, not guessed."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime

import numpy as np
from dateutil import parser as dates

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError

Locate = Callable[[int], str]  # from a cell's index to its file and line

MISSING = frozenset({"", "?", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"})

_SPELLINGS = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "’": "'"})
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_YEAR_LAST = re.compile(r"(?<![\d:])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)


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


def parse_times(
    cells: Sequence[str], locate: Locate, *, mark: str = ".", time_format: str | None = None
) -> Array:
    """float64 for a column of numbers, and datetime64 in UTC for one of dates."""
    for index, cell in enumerate(cells):
        if cell.lower() in MISSING:
            raise InputError(f"{locate(index)}: the time is missing")
    if not time_format and is_number(cells[0]) and not all(map(_COMPACT_DATE.fullmatch, cells)):
        return parse_numbers(cells, mark, locate)
    day_first = not time_format and _day_first(cells, locate)
    moments: list[datetime] = []
    for index, cell in enumerate(cells):
        try:
            moment = datetime.strptime(cell, time_format) if time_format else _date(cell, day_first)
        except (ValueError, OverflowError, dates.UnknownTimezoneWarning) as error:
            expected = f"in the format {time_format!r}" if time_format else "like the first row's"
            raise InputError(f"{locate(index)}: {cell!r} is not a time {expected}") from error
        if moments and (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise InputError(f"{locate(index)}: some times have a time zone and some have none")
        if moments and _CLOCK.fullmatch(cell) and moment < moments[-1]:
            raise InputError(f"{locate(index)}: the clock goes back to {cell}; add the date")
        moments.append(moment)
    naive = [m.astimezone(UTC).replace(tzinfo=None) if m.tzinfo else m for m in moments]
    return np.array(naive, "datetime64[us]")


def _date(cell: str, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        if is_number(cell):  # dateutil would take it for a day of the month
            raise
    with warnings.catch_warnings():
        warnings.simplefilter("error", dates.UnknownTimezoneWarning)
        day_first = day_first and _YEAR_LAST.search(cell) is not None
        return dates.parse(cell, default=datetime(2000, 1, 1), dayfirst=day_first)


def _day_first(cells: Sequence[str], locate: Locate) -> bool:
    """The order of day and month, which one date with a field above 12 settles for all."""
    found = {i: match for i, cell in enumerate(cells) if (match := _YEAR_LAST.search(cell))}
    day_first = [i for i, match in found.items() if int(match[1]) > 12 or match[2] == "."]
    month_first = [i for i, match in found.items() if int(match[3]) > 12]
    maybe_year_first = [i for i, match in found.items() if match[2] == "-" and len(match[4]) == 2]
    if maybe_year_first:
        index = maybe_year_first[0]
    elif day_first and month_first:
        index = max(day_first[0], month_first[0])
    elif found and not day_first and not month_first:
        index = min(found)
    else:
        return bool(day_first)
    raise InputError(
        f"{locate(index)}: the order of day, month and year in {cells[index]!r} is not clear; "
        "give it with --time-format, such as '%d/%m/%Y %H:%M'"
    )
