"""A column of text as times. pandas reads them; which number is the day is decided here."""

import datetime
import re
import zoneinfo
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from arrayattn.training._data import Array
from arrayattn.training._readers.cells import MISSING, TEXT, is_number, parse_numbers, refuse
from arrayattn.training._readers.limits import refusing

_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_MONTH = r"(19|20)\d\d\.([1-9]|1[0-2])"
_ISO = rf"(\d{{4}}-\d\d-\d\d|{_COMPACT})([T ]\d\d(:?\d\d(:?\d\d(\.\d+)?)?)? ?(Z|[+-][\d:]+)?)?"
_OFFSET = r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?"
_ZONE = rf"(?:[:H]\d\d|(?:T|\d{{8}} |-\d\d-\d\d )\d{{2,6}}|[AP]M)(?:[.,]\d+)? ?({_OFFSET})\b"
_CLOCK = re.compile(
    r"T?(?<![\d:])(\d\d?(?:[:H]\d\d(?::\d\d(?:[.,]\d+)?)?|(?= ?[AP]\.?M\b))"
    rf"(?: ?[AP]\.?M\b\.?)?(?: ?(?:{_OFFSET}))?)"
)
# As in 26AUG16:16:00, where the first 16 is the year.
_YEAR_AND_COLON = re.compile(r"(\d[A-Z]{3}\d+|[-/. ]\d+(?=(?::\d\d){3})):")
_DAYS_AS_NUMBERS = ["%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y", "%d.%m"]
_MONTHS_AS_NUMBERS = ["%m%Y", "%y%m", "%m%y", "%m.%Y", "%m.%y", "%Y.%m"]
_FILLER = r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=[\d ])(ST|ND|RD|TH|M)(?![A-Z])|\b(AT|OF)\b"
_ADVICE = "give the format with --time-format, such as '%d/%m/%Y', or choose another column"


class Times(NamedTuple):
    values: Array  # numbers, or datetime64: in UTC if there are zones
    zones: Array | None = None  # the tzinfo of each


def parse_times(cells: Any, series: Array, marks: str = ".", form: Any = None) -> Times:
    """`series` tells whose each cell is, and `form` is the user's format."""
    codes = pd.factorize(cells)[0]
    written = texts = cells.iloc[np.unique(codes, return_index=True)[1]].astype(TEXT).str.strip()
    refuse(written, texts.str.lower().isin(MISSING), "the time is missing")
    if not form and _are_numbers(texts):
        numbers = parse_numbers(texts, marks)
        if not _is_sorted(numbers) and _are_sorted_as_dates(texts):
            refuse(written, True, f"the rows are in order only if {{}} is a date; {_ADVICE}")
        return Times(numbers[codes])
    refuse(written, (texts.str.len() > 100) | texts.isin(["now", "today"]), "{} is not a time")
    if form:
        dates = _dates(_padded(texts, form), form)
    else:  # after a date, 18.00 and 18-00-00 are clocks
        texts = texts.str.replace(r"(\d +\d\d?)[.-](\d\d)[.-](\d\d)$", r"\1:\2:\3", regex=True)
        texts = texts.str.replace(r"(\d +\d\d?)[.-](\d\d)$", r"\1:\2", regex=True).str.upper()
        is_iso = texts.str.fullmatch(_ISO).all()
        dates = _dates(texts, "ISO8601") if is_iso else _days_and_clocks(texts, written)
    expected = f"in the format {form!r}" if form else f"in the column's format; {_ADVICE}"
    refuse(written, ~dates.dt.year.between(1, 9999), f"{{}} is not a time {expected}")
    values = dates.to_numpy("datetime64[us]")[codes]
    back = pd.Series(values).groupby(series).diff() < pd.Timedelta(0)
    if _CLOCK.fullmatch(texts.iloc[0].upper()):
        refuse(cells, back, "the clock goes back; add the date")
    lacks_year = not re.search("%[yYGcx]", form) if form else texts.iloc[0].isalpha()
    if lacks_year and back.mean() < 1 / 3:  # more would be a shuffle
        refuse(cells, back, "the date goes back; add the year")
    if form and "%Z" in form:  # pandas keeps only the offset of a zone's name
        known = sorted(map(re.escape, zoneinfo.available_timezones()), key=len, reverse=True)
        kinds, names = pd.factorize(texts.str.extract(f"({'|'.join(known)})")[0])
        refuse(written, kinds < 0, "{} names no time zone such as UTC or Europe/Paris")
        return Times(values, np.array([zoneinfo.ZoneInfo(x) for x in names])[kinds[codes]])
    zoned = texts.str.count(_ZONE).to_numpy(bool)
    if not zoned.any() or (form and "%z" not in form):
        return Times(values)
    refuse(written, zoned != zoned[0], "some times have a time zone and some have none")
    kinds, offsets = pd.factorize(texts.str.extract(_ZONE)[0])
    with refusing(f"{cells.index.name} {cells.index[0]}: this column's zones cannot be read"):
        zones = np.array([pd.Timestamp(f"2000-01-01 00:00 {x}").tzinfo for x in offsets])
    return Times(values, zones[kinds[codes]])


def _are_numbers(texts: Any) -> bool:
    """Unlike 20240131, and unlike the months 2024.9 and 2024.10."""
    months = texts.str.fullmatch(_MONTH).all() and texts.str.endswith(".10").any()
    return is_number(texts.iloc[0]) and not (months or texts.str.fullmatch(_COMPACT).all())


def _padded(texts: Any, form: str) -> Any:
    """With the leading zeros that a spreadsheet drops, or 1011994 would be 10 January."""
    if re.fullmatch("%[dmy](%[dmyYHMS])+", form):
        return texts.str.zfill(len(f"{datetime.datetime(2000, 1, 1):{form}}"))
    return texts.str.replace(r"^(\d)\b", r"0\1", regex=True)


def _is_sorted(times: Any) -> bool:
    """Either way round, and with none missing."""
    index = pd.Index(times)
    return bool(index.is_monotonic_increasing or index.is_monotonic_decreasing)


def _are_sorted_as_dates(texts: Any) -> bool:
    """Like 12.1993 and 01.1994. The first hundred spare a long column most of the formats."""
    return any(
        all(_is_sorted(_dates(_padded(part, form), form)) for part in (texts[:100], texts))
        for form in _DAYS_AS_NUMBERS + _MONTHS_AS_NUMBERS
    )


def _dates(texts: Any, form: str) -> Any:
    """In UTC, with NaT where the format does not fit."""
    with refusing(f"the time format {form!r} cannot be used"):
        dates = pd.to_datetime(texts, format=form, utc=True, errors="coerce").dt.tz_localize(None)
    years = np.unique(dates.dt.year.dropna())
    if "%y" in form and len(years) > 1 and np.diff(years).max() > 100 - np.ptp(years):
        # Two-digit years wrap after 68, and the century begins in their widest gap instead.
        wrapped = dates.dt.year > years[np.diff(years).argmax()]
        dates = dates.mask(wrapped, dates - pd.DateOffset(years=100))
    return dates.dt.as_unit("us")


def _days_and_clocks(texts: Any, cells: Any) -> Any:
    """Each distinct day and each distinct clock is read once."""
    spaced = (_YEAR_AND_COLON.sub(r"\1 ", text) for text in texts)
    parts = [_CLOCK.split(text, maxsplit=1) for text in spaced]  # before, the clock, and after
    which_day, days = pd.factorize(pd.Series([" ".join(part[::2]) for part in parts]))
    which_clock, clocks = pd.factorize(pd.Series(["".join(part[1:2]) for part in parts]))
    since_midnight = _dates("2000-01-01 " + pd.Series(clocks), "mixed") - pd.Timestamp(2000, 1, 1)
    return pd.Series(_days(days, cells)[which_day] + since_midnight.to_numpy()[which_clock])


def _days(written: Any, cells: Any) -> Any:
    """In the one order of day, month and year that fits every date. A refusal quotes `cells`."""
    if list(written) == [" "]:  # there are only clocks
        return np.array(["2000-01-01"], "M8[us]")
    words = pd.Series([_words(date) for date in written])
    first = words[0].split()
    if len(words) > 1 and all(map(_spans_two_years, words)):
        refuse(cells, True, "{} looks like a fiscal year; keep only the year in which it starts")
    orders = {1: ["b"], 2: ["ym", "my", "md", "dm"]}.get(len(first), ["dmy"])
    if len(first) == 3 and not re.search(r"\d\.\d+\.\d", written[0]):
        orders.append("mdy")  # which is seldom written with points
    if len(first) == 3 and (len(first[0]) == 4 or re.search(r"\d-\d+-\d", written[0])):
        orders.append("ymd")  # a short year seldom comes first without dashes
    readings = [_in_order(words, order) for order in orders]
    fitting = [dates for dates in readings if dates.notna().all()]
    if len(first) == 2:  # Jan-21 is a month if that spaces the rows evenly, or else a day
        fitting = list(filter(_is_even, fitting)) or fitting
    if len(first) == 3 and fitting and not _is_even(fitting[0]):
        rare = (_in_order(words, order) for order in ("mdy", "ymd") if order not in orders)
        fitting += [dates for dates in rare if _is_likelier(dates, fitting[0])]
    if not all(dates.equals(fitting[0]) for dates in fitting):
        refuse(cells, True, f"the order of day, month and year in {{}} is not clear; {_ADVICE}")
    return max(fitting or readings, key=pd.Series.count).to_numpy()


def _spans_two_years(date: str) -> bool:
    return date[:4].isdecimal() and date[4:] == f" {(int(date[:4]) + 1) % 100:02}"


def _in_order(words: Any, order: str) -> Any:
    form = ""
    for part, word in zip(order, words[0].split(), strict=False):
        long_year, named_month = part == "y" and len(word) == 4, part == "m" and word.isalpha()
        form += " %" + ("Y" if long_year else "b" if named_month else part)
    # Dates that name no year get a leap year.
    return _dates(words, form.strip()) if "y" in order else _dates("2000 " + words, "%Y" + form)


def _is_even(dates: Any) -> bool:
    gaps = np.diff(np.sort(dates))
    return bool((gaps <= 1.2 * gaps[:1]).all())


def _is_likelier(rare: Any, usual: Any) -> bool:
    """Dates that were sorted as text are in a rare order too, but that leaves far wider gaps."""
    rare_gap, usual_gap = (dates.sort_values().diff().max() for dates in (rare, usual))
    mends_order = not _is_sorted(usual) and rare_gap < 2 * usual_gap
    return _is_sorted(rare) and (mends_order or _is_even(rare))


def _words(date: str) -> str:
    """A date's numbers and month. A quarter is its first month, and a week its Monday."""
    with suppress(ValueError):
        date = str(datetime.date.fromisoformat(date.strip().replace(" W", "-W")))
    date = re.sub(r"Q ?([1-4])\b", lambda quarter: f" {3 * int(quarter[1]) - 2}", date)
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(_FILLER, " ", date))
    return " ".join(x.zfill(2) if x.isdigit() else x[:3] for x in words)
