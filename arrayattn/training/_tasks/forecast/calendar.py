"""Which times come next. A calendar is what adds to a date to give the one after it."""

import copy
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from arrayattn.training._data import Array, Observations
from arrayattn.training._errors import InputError
from arrayattn.training._tasks.scaling import typical_gap

_DAY, _WEEK, _MONTH, _YEAR = (pd.Timedelta(days=days) for days in (1, 7, 30.44, 365.25))
_RECENT_ROWS, _RECENT_SECONDS = 30, 8 * _WEEK.total_seconds()  # whichever reaches further back
_LEAST_RIGHT = 0.75  # of the recent steps, which leaves room for holidays and lost rows
_FEW_ROWS = 10  # too few to show a week's pattern
_CODES = {6: "%Y%m", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by their digits


def next_times(
    data: Observations, counts: Array, usual_gap: float, frequency: str | None = None
) -> tuple[list[Array], Array]:
    """That many more times for each series, and whether they are known.

    Numbers go on at their usual gap. So do dates that keep to no calendar, for the model to read.
    """
    if coded := _as_dates(data):
        return _next_codes(*coded, counts, frequency)
    given = None if frequency is None else _offset(frequency, data)
    following, known = [], np.ones(len(counts), bool)
    by_series = np.split(np.arange(len(data)), data.firsts[1:])
    try:
        usual = _calendar(data, max(by_series, key=len)) if data.dated and not given else None
        for series, (rows, count) in enumerate(zip(by_series, counts, strict=True)):
            gaps = np.diff(data.times[rows[-_RECENT_ROWS:]])
            gap = typical_gap(gaps) if gaps.any() else usual_gap
            times = data.times[rows[-1]] + gap * np.arange(1, count + 1)
            if data.dated and count:
                calendar = given or _calendar(data, rows, usual)
                last = pd.Timestamp(data.local_stamps(rows[-1:])[0])
                dates = None if calendar is None else _continued(last, calendar, count)
                if dates is None or (
                    not given and _out_of_season(dates, np.unique(data.times[rows]))
                ):
                    known[series] = False
                else:
                    times = dates
            following.append(times)
    except (ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(f"{data.name}: its dates cannot be continued: {error}") from None
    return following, known


def _as_dates(data: Observations) -> tuple[Observations, str] | None:
    """With their format, if the numbers spell dates, as a leap from 202312 to 202401 shows."""
    digits = len(f"{data.times[0]:.0f}")
    if data.dated or digits not in _CODES or (data.times % 1).any() or len({*data.gaps()}) < 2:
        return None
    codes = pd.Series(data.times.astype(np.int64)).astype(str)
    dates = pd.to_datetime(codes, format=_CODES[digits], errors="coerce")
    if not (dates.dt.year.between(1800, 2199) & (codes.str.len() == digits)).all():
        return None
    dated = copy.copy(data)
    dated.dated, dated.times = True, dates.to_numpy("M8[s]").astype(float)
    return dated, _CODES[digits]


def _next_codes(
    dated: Observations, form: str, counts: Array, frequency: str | None
) -> tuple[list[Array], Array]:
    """The model goes on reading such dates as the numbers that it was trained on."""
    following, known = next_times(dated, counts, typical_gap(dated.gaps()), frequency)
    if not known.all():
        raise InputError(f"the dates of {dated.name} show no pattern; give --frequency, such as MS")
    spelled = (pd.to_datetime(x, unit="s").strftime(form) for x in following)
    return [np.array(x, float) for x in spelled], known


def _offset(frequency: str, data: Observations) -> Any:
    if not data.dated:
        raise InputError(f"a frequency needs dates, and {data.name} has numbers for times")
    expected = "one of pandas' frequencies, such as D, B, 15min, bh, W-MON, MS or ME"
    try:
        offset = to_offset(frequency)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"frequency must be {expected}: {error}") from None
    if offset.n < 1:
        raise InputError(f"frequency must go forwards, got {frequency!r}")
    return offset


def _continued(time: pd.Timestamp, calendar: Any, count: int) -> Array | None:
    """In seconds, or None if the calendar does not know them all.

    Hours pass evenly through a clock change, and days keep their time of day.
    """
    elapses = isinstance(calendar, pd.Timedelta | offsets.Tick)
    later = []
    for _ in range(count):
        if elapses and not isinstance(calendar, offsets.Day):
            time += calendar
        else:
            if (wall := time.tz_localize(None) + calendar) is pd.NaT:
                return None
            time = wall.tz_localize(time.tz, ambiguous=False, nonexistent="shift_forward")
        if time.year > 9999:
            raise OverflowError("the horizon passes the year 9999")
        later.append(time.to_datetime64())
    return np.array(later, "M8[us]").astype(np.int64) / 1e6


def _out_of_season(later: Array, times: Array) -> bool:
    """Whether, at the time of year of any `later` time, both past years had a long break."""
    after = times.searchsorted(later - _YEAR.total_seconds() * np.array([[1], [2]]))
    gaps = np.diff(times, prepend=times[0], append=times[-1])
    in_break = gaps[after] > np.maximum(2 * _WEEK.total_seconds(), 2.5 * gaps[after - 1])
    return bool((in_break.all(axis=0) & (after[0] != after[1])).any())


def _calendar(data: Observations, own: Array, usual: Any = None) -> Any:
    """The first that a series' rows keep to, or None. A short one tries the `usual` one first."""
    in_recent_weeks = int((data.times[own] >= data.times[own[-1]] - _RECENT_SECONDS).sum())
    recent = own[-max(in_recent_weeks, _RECENT_ROWS) :]
    dates = pd.DatetimeIndex(np.unique(data.wall_stamps(recent)))
    if usual is not None and len(dates) < _FEW_ROWS and _share_right(usual, dates) == 1:
        return usual
    gaps = np.unique(np.diff(np.unique(data.stamps(recent))))
    if len(gaps) == 1 and gaps[0] < _DAY:
        return pd.Timedelta(gaps[0])
    candidates = _candidates(dates) if len(dates) > 1 else []
    return next((x for x in candidates if _share_right(x, dates) >= _LEAST_RIGHT), None)


def _share_right(calendar: Any, dates: pd.DatetimeIndex) -> float:
    recent = list(dates[-_RECENT_ROWS:])
    right = [date + calendar == after for date, after in itertools.pairwise(recent)]
    return float(np.mean(right)) if right else 1


def _candidates(dates: pd.DatetimeIndex) -> Iterator[Any]:
    """Calendars that have all these dates, the plainest first."""
    gaps = (dates[1:] - dates[:-1]).sort_values()
    gap = gaps[(len(gaps) - 1) // 2]
    even = offsets.Day(gap.days) if gap == gap.days * _DAY else gap
    months, is_even = round(gap / _MONTH), gaps[0] == gaps[-1]
    if months and not is_even and dates.month.nunique() * months < min(12, len(dates) * months):
        return  # some months never come
    # The 30th of each month is February's last day, and a month's end is its "31st".
    day = 31 if dates.is_month_end.all() else int(dates.day.max())
    if months and (dates.day == np.minimum(day, dates.days_in_month)).all():
        yield pd.DateOffset(months=months, day=day)
    if is_even:
        yield even
    yield from _weeks(dates)
    if not (gaps % gap).total_seconds().any():
        yield even
    last: Any = dates[-1]
    months = max(months, 1)
    in_months = [
        offsets.BusinessMonthEnd(months),
        offsets.BusinessMonthBegin(months),
        offsets.WeekOfMonth(months, week=min((last.day - 1) // 7, 3), weekday=last.weekday()),
        offsets.LastWeekOfMonth(months, weekday=last.weekday()),
        offsets.SemiMonthBegin(day_of_month=int(np.clip(dates.day.max(), 2, 27))),
        offsets.SemiMonthEnd(day_of_month=int(np.clip(dates.day.min(), 1, 27))),
    ]
    yield from (x for x in in_months if all(map(x.is_on_offset, dates)))


@dataclass
class _Week:
    """The days and hours that a week has. pandas' business offsets give each day the same hours."""

    times: pd.TimedeltaIndex  # since Monday's midnight, in order
    in_doubt: Collection[pd.Timedelta] = ()  # those of them on days that may be closed

    def __radd__(self, date: pd.Timestamp) -> Any:
        monday = date.normalize() - date.weekday() * _DAY
        weeks, place = divmod(int(self.times.searchsorted(date - monday, "right")), len(self.times))
        time = self.times[place]
        return pd.NaT if time in self.in_doubt else monday + weeks * _WEEK + time


def _weeks(dates: pd.DatetimeIndex) -> Iterator[_Week]:
    """The week that these dates show, if their times of day repeat."""
    clocks = dates - dates.normalize()
    if len(dates) < max(6, 1.5 * clocks.nunique()):
        return
    if dates[-1] - dates[0] >= 2 * _WEEK:  # a rare time is no part of the pattern
        counts = (clocks + pd.to_timedelta(dates.day_of_week, "D")).value_counts()
        yield _Week(pd.TimedeltaIndex(counts.index[counts > counts.max() / 4]).sort_values())
    else:
        yield _week_of_like_days(dates, np.unique(clocks))


def _week_of_like_days(dates: pd.DatetimeIndex, clocks: Array) -> _Week:
    """Every day has the same hours, and only one that the dates pass over is known to be closed."""
    pauses = np.diff(clocks, prepend=clocks[-1] - _DAY.to_numpy())
    has_nights = pauses.max() > 2 * np.median(pauses)
    opening = clocks[pauses.argmax() if has_nights else 0]  # a night shift is one day
    days = (dates - opening).normalize()
    hours = opening + (clocks - opening) % _DAY.to_numpy()

    def times_on(weekdays: set[int]) -> pd.TimedeltaIndex:
        starts = np.array([*weekdays], "m8[D]")
        return pd.TimedeltaIndex(np.unique(np.add.outer(starts, hours) % _WEEK.to_numpy()))

    not_reached = {*range(7)} - {*pd.date_range(days[0], days[-1]).day_of_week}
    return _Week(
        times_on({*days.day_of_week} | not_reached), times_on(not_reached) if has_nights else ()
    )
