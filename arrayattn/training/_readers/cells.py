"""A column of text as numbers or times, in one format. What could mean two things is refused."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import refusing

Locate = Callable[[int], str]  # from a cell's index to its file and line

TEXT = pd.StringDtype("pyarrow")
MISSING = frozenset({"", "?", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"})

_SPELLINGS = str.maketrans("−－．，\xa0\u202f’", "--.,  '")
_FORM = r"[+-]?((\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_NUMBER = {".": _FORM, ",": _FORM.replace("[, ", "[. ").replace(r"\.", ",")}  # by decimal mark
_EITHER = re.compile("|".join(_NUMBER.values()))

_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_ISO = rf"(\d{{4}}-\d\d-\d\d|{_COMPACT})([T ]\d\d(:?\d\d(:?\d\d(\.\d+)?)?)? ?(Z|[+-][\d:]+)?)?"
_CLOCK = re.compile(
    r"T?(?<![\d:])(\d\d?([:H]\d\d(:\d\d([.,]\d+)?)?|(?= ?[AP]\.?M\b))( ?[AP]\.?M\b\.?)?"
    r"( ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?))?)"
)
_ZONED = r"(?i)\d\d:?\d\d.*(?:Z|UTC|GMT|:\d\d(?:[.,]\d+)?(?: ?[AP]M)? ?[+-]\d\d(?::?\d\d)?)$"
_FILLER = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(ST|ND|RD|TH)\b|\b(AT|OF)\b")
# These formats read a date's words and numbers, after a leap year for those that name none.
_WHOLE = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%Y %b %d"]
_WHOLE += ["%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y%m%d", "%G W %V 0%u"]
_WHOLE += ["%Y %m", "%m %Y", "%Y M %m", "%Y %b", "%b %Y"]
_SHORT = ["%b %y", "%y %b", "%y %m", "%m %y", "%b %d", "%d %b", "%m %d", "%d %m", "%b"]


def is_number(cell: str) -> bool:
    return _EITHER.fullmatch(cell.translate(_SPELLINGS)) is not None


def _refuse(texts: Any, locate: Locate, faulty: Any, problem: str) -> None:
    """The first faulty text goes in the problem's first {}."""
    for row in np.flatnonzero(faulty)[:1]:
        raise InputError(f"{locate(row)}: {problem.replace('{}', repr(texts[row]), 1)}")


def parse_numbers(cells: Any, locate: Locate, marks: str = ".", advice: str = "") -> Array:
    """float64, with NaN for a missing value. Of two `marks`, the cells must settle one."""
    written = pd.Series(cells, dtype=TEXT).reset_index(drop=True)
    refuse = partial(_refuse, written, locate)
    text = written.mask(written.str.lower().isin(MISSING))
    foreign = text[text.str.contains("[^ -~]", na=False)].str.translate(_SPELLINGS)
    text[foreign.index] = ["".join(str(unicodedata.decimal(c, c)) for c in x) for x in foreign]
    fits = {mark: text.str.fullmatch(_NUMBER[mark], na=True).to_numpy(bool) for mark in marks}
    mark = marks[0]
    if (telling := fits[mark] != fits[marks[-1]]).any():
        mark = mark if fits[mark][telling.argmax()] else marks[-1]
    elif len(marks) > 1:  # beside semicolons, where the comma comes first, a point is in doubt too
        doubtful = fits[mark] & text.str.contains(f"[,{',.'[mark == ',']}]", na=False)
        settle = "say which mark is decimal with --decimal point or --decimal comma"
        refuse(doubtful, f"{{}} may have a decimal mark or a thousands separator; {settle}")
    text = text.where(fits[mark], "inf").str.replace(f"[^-+0-9einfE{mark}]", "", regex=True)
    found = text.str.replace(",", ".").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    refuse(np.isinf(found), f"{{}} is not a finite number with the decimal mark {mark!r}{advice}")
    return found


def parse_times(cells: Any, at: Locate, series: Array, marks: str = ".", form: Any = None) -> Array:
    """float64 for a column of numbers, and datetime64 in UTC for one of dates."""
    codes, distinct = pd.factorize(pd.Series(cells, dtype=TEXT))
    texts, locate = pd.Series(distinct).str.strip(), lambda i: at(int(np.argmax(codes == i)))
    refuse = partial(_refuse, texts, locate)
    refuse(texts.str.lower().isin(MISSING), "the time is missing")
    if not form and is_number(texts[0]) and not texts.str.fullmatch(_COMPACT).all():
        return parse_numbers(texts, locate, marks)[codes]
    advice = "give the format with --time-format, such as '%d/%m/%Y', or choose another column"
    refuse(texts.str.len() > 100, "{} is not a time")
    if form:
        moments = _dates(texts.str.replace(r"^(\d)\b", r"0\1", regex=True), form)  # for %y
    elif texts.str.fullmatch(_ISO).all():
        moments = _dates(texts, "ISO8601")
    else:
        moments = _inferred(texts, lambda problem: refuse([True], f"{problem}; {advice}"))
    expected = f"in the format {form!r}" if form else f"in the column's format; {advice}"
    refuse(~moments.dt.year.between(1, 9999), f"{{}} is not a time {expected}")
    zoned = texts.str.contains(_ZONED).to_numpy(bool)
    refuse((zoned != zoned[0]) & (not form), "some times have a time zone and some have none")
    times: Array = moments.to_numpy("datetime64[us]")[codes]
    back = (times[1:] < times[:-1]) & (series[1:] == series[:-1])
    if _CLOCK.fullmatch(texts[0].upper()) and back.any():
        raise InputError(f"{at(int(back.argmax()) + 1)}: the clock goes back; add the date")
    return times


def _dates(texts: Any, form: str) -> Any:
    """NaT where the format does not fit."""
    with refusing(f"the time format {form!r} cannot be used"):
        dates = pd.to_datetime(texts, format=form, utc=True, errors="coerce").dt.tz_localize(None)
    years = np.unique(dates.dt.year.dropna())
    if "%y" in form and len(years) > 1 and np.diff(years).max() > 100 - np.ptp(years):
        # Two-digit years wrap after 68, and the century begins in their widest gap instead.
        wrapped = dates.dt.year > years[np.diff(years).argmax()]
        dates = dates.mask(wrapped, dates - pd.DateOffset(years=100))
    return dates.mask(texts.isin(["now", "today"])).dt.as_unit("us")


def _inferred(texts: Any, refuse: Callable[[str], None]) -> Any:
    """By the one format that fits every date. Clocks can be read in one way only."""
    parts = [_CLOCK.split(text.upper(), maxsplit=1) for text in texts]
    days, written = pd.factorize(pd.Series([x[0] + x[-1] if x[1:] else x[0] for x in parts]))
    words = pd.Series([_words(date) for date in written])
    short = {form: f"%Y {form}" for form in _SHORT if "%y" not in form}
    readings = {form: _dates(words, form) for form in _WHOLE + _SHORT if form not in short}
    readings |= {form: _dates("2000 " + words, leap) for form, leap in short.items()}
    if re.search(r"\d\.\d+\.\d", written[0]):  # points are not used with the month first
        del readings["%m %d %Y"], readings["%m %d %y"]
    if not re.search(r"\d-\d+-\d", written[0]):  # and a short year comes first only with dashes
        del readings["%y %m %d"]
    most = max(dates.count() for dates in readings.values())
    best = {form: dates for form, dates in readings.items() if dates.count() == most}
    if most == len(words) and set(best) <= set(_SHORT):  # Jan-21: a month, or a day?
        gaps = {form: np.diff(np.sort(dates)) for form, dates in best.items()}
        best = {f: x for f, x in best.items() if (gaps[f] <= 1.2 * gaps[f][:1]).all()} or best
    dates, *others = best.values()
    if most == len(words) and not all(dates.equals(other) for other in others):
        refuse("the order of day, month and year in {} is not clear")
    clocks, distinct = pd.factorize(pd.Series([part[1] if part[1:] else "" for part in parts]))
    since_midnight = _dates("2000-01-01 " + pd.Series(distinct), "mixed") - pd.Timestamp(2000, 1, 1)
    return pd.Series(dates.to_numpy()[days] + since_midnight.to_numpy()[clocks])


def _words(date: str) -> str:
    """Without punctuation and weekdays. A quarter is its first month, and a week its Monday."""
    date = re.sub(r"Q ?([1-4])\b", lambda quarter: f" {3 * int(quarter[1]) - 2}", date)
    words = re.findall(r"\d+|[^\W\d_]+", _FILLER.sub(" ", re.sub(r"W\d\d$", r"\g<0>-1", date)))
    return " ".join(x.zfill(2) if x.isdigit() else x[:3] for x in words) or "2000 01 01"
