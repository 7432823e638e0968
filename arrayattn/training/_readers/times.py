"""Times and dates as people write them. What could mean two things is refused, not guessed."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
from dateutil import parser as dates

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError
from arrayattn.training._readers.numbers import MISSING, Locate, is_number, parse_numbers

_YEAR_LAST = re.compile(r"(?<![\d:])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_LONGEST_DATE = 100  # characters; dateutil's work grows with the square of the length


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
            if moment.tzinfo:
                moment = moment.astimezone(UTC)
        except (ValueError, ArithmeticError, re.error, dates.UnknownTimezoneWarning) as error:
            expected = f"in the format {time_format!r}" if time_format else "like the first row's"
            raise InputError(f"{locate(index)}: {cell!r} is not a time {expected}") from error
        if moments and (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise InputError(f"{locate(index)}: some times have a time zone and some have none")
        if moments and _CLOCK.fullmatch(cell) and moment < moments[-1]:
            raise InputError(f"{locate(index)}: the clock goes back to {cell}; add the date")
        moments.append(moment)
    return np.array([moment.replace(tzinfo=None) for moment in moments], "datetime64[us]")


def _date(cell: str, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        # dateutil would take a number for a day of the month.
        if len(cell) > _LONGEST_DATE or is_number(cell):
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
