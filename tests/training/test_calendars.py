"""A forecast's dates: those that the data's own pattern gives, or else numbered steps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from arrayattn.training import InputError, load
from tests.training.samples import table, train, waves, without_plots


def every(frequency, periods=60, start="2023-01-02", **more):
    return pd.date_range(start, periods=periods, freq=frequency, **more)


def series(dates):
    return pd.Series(np.arange(len(dates)) % 5, dates, name="y")


def where(dates, condition):
    return dates[condition(dates)]


HOURS = every("h", 24 * 30)
IRREGULAR = pd.Timestamp("2023-01-01") + pd.to_timedelta(
    (np.arange(40) ** 2 % 11 + 1).cumsum(), "D"
)
NIGHT_SHIFTS = every("bh", 200, "2023-01-02 09:00") + pd.Timedelta(hours=11)
SUMMERS = where(every("W", 200), lambda x: (x.month > 3) & (x.month < 11))
CALENDARS = {
    **{x: every(x) for x in ["5h", "2D", "B", "W", "2W", "MS", "QE", "YS", "BME", "BQS"]},
    **{x: every(x) for x in ["SMS", "SME", "WOM-3FRI", "LWOM-THU"]},
    "twelve times four weeks": every("4W", 20, "2023-01-01"),
    "a few working days": every("B", 17),
    "Monday to Saturday": where(every("D"), lambda x: x.day_of_week < 6),
    "Sunday to Thursday": where(every("D"), lambda x: ~x.day_of_week.isin([4, 5])),
    "office hours": every("bh", 125, "2023-01-02 09:00"),
    "eight days of office hours": every("bh", 72, "2023-01-02 09:00"),
    "nine days of night shifts": NIGHT_SHIFTS[:84],
    "three days with lost hours": HOURS[:80].delete([5, 6, 7, 30]),
    "within a season": SUMMERS[:80],
    "one long break, a year ago": every("W", 120).delete(slice(55, 70)),
    "months, and then days": every("MS", 36, "2020-01-01").union(every("D")),
    "a lunch break and a short Saturday": where(
        HOURS[: 24 * 29 + 11],
        lambda x: (
            x.hour.isin([9, 10, 14])
            & ((x.day_of_week < 5) | ((x.day_of_week == 5) & (x.hour < 12)))
        ),
    ),
    "a market's minutes": where(every("5min", 4800), lambda x: (x.hour > 8) & (x.hour < 16))[:-3],
    "the 30th": pd.DatetimeIndex([x.replace(day=min(30, x.day)) for x in every("ME", 43)]),
    "holidays": every("B").delete([5, 30, 40]),
    "one stray Sunday": every("B").union([pd.Timestamp("2023-02-19")]),
    "lost hours": HOURS.delete([*range(0, 700, 37), *range(300, 400)]),
    "a lost month": every("MS").delete(45),
    "days into summer time": every("D", 88, tz="Europe/Berlin"),
    "hours into winter time": every("h", 32, "2023-10-28", tz="Europe/Berlin"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dated")
    with without_plots():
        train("forecast", series(every("D")), out=folder, steps=1, horizon=8, layers=1)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return load(run)


@pytest.mark.parametrize("dates", CALENDARS.values(), ids=CALENDARS)
def test_the_pattern_goes_on(model, dates):
    found = model.predict(series(dates[:-8])).times
    assert list(map(str, map(pd.Timestamp, found))) == list(map(str, dates[-8:]))


@pytest.mark.parametrize(
    "dates",
    [
        IRREGULAR,
        IRREGULAR.tz_localize("Asia/Tokyo"),
        every("D", 1),
        where(every("MS"), lambda x: (x.month > 3) & (x.month < 11)),
        where(every("D", 200), lambda x: x.day.isin([1, 11, 21])),
        SUMMERS[SUMMERS < "2025-10-20"],
        every("bh", 40, "2023-01-02 09:00"),
    ],
    ids=["irregular", "zoned", "one row", "summers", "thirds", "a season's end", "no weekend yet"],
)
def test_no_pattern_gives_no_dates(model, dates):
    with pytest.warns(UserWarning, match="steps are numbered; give --frequency"):
        found = model.predict(series(dates), horizon=3)
    assert pd.isna(found.times).all()
    assert found.steps.tolist() == [1, 2, 3]
    assert np.isfinite(found.values).all()


def test_a_frequency_dates_a_forecast_out_of_season(model):
    found = model.predict(series(SUMMERS[SUMMERS < "2025-11"]), horizon=1, frequency="W").times
    assert_array_equal(found, np.array(["2025-11-02"], "M8[D]"))


@pytest.mark.parametrize(("frequency", "form"), [("MS", "%Y%m"), ("h", "%Y%m%d%H")])
def test_numbers_that_spell_dates_go_on_as_dates(finished, frequency, form):
    codes = every(frequency, 51, "2023-01-01").strftime(form).astype(int)
    found = finished("forecast")[1].predict((codes[:48], waves(48)[1]), horizon=3)
    assert found.times.tolist() == codes[48:].tolist()


def test_a_named_zone_is_kept(command, tmp_path):
    dates = every("B", 62, tz="Europe/Paris")
    series(dates[:-3].strftime("%d.%m.%Y %H:%M Europe/Paris")).to_csv("a.csv", index_label="date")
    options = {"steps": 1, "layers": 1, "time_format": "%d.%m.%Y %H:%M %Z"}
    with without_plots():
        train("forecast", "a.csv", out=tmp_path / "zoned", **options)
    found = load(tmp_path / "zoned").predict("a.csv", horizon=3).times
    assert list(map(str, found)) == list(map(str, dates[-3:]))


def test_half_years_are_dated_and_fiscal_years_refused(model, tmp_path):
    rows = [f"{year},{month},{year % 5}" for year in range(2001, 2011) for month in (1, 7)]
    (path := tmp_path / "a.csv").write_text("\n".join(["year,month,y", *rows]))
    assert_array_equal(model.predict(path, horizon=1).times, np.array(["2011-01"], "M8[M]"))
    path.write_text("date,y\n2008-09,1\n2009-10,2\n2010-11,3\n")
    with pytest.raises(InputError, match="'2008-09' looks like a fiscal year"):
        model.predict(path, horizon=1)


def test_a_short_series_keeps_to_the_calendar_of_the_longest(model):
    dates = {"long": every("B", 40), "short": every("B", 5), "sundays": every("W", 3)}
    frame = pd.concat({k: series(x) for k, x in dates.items()}, names=["unique_id", "ds"])
    found = model.predict(frame, horizon=1).times
    assert_array_equal(found, np.array(["2023-02-27", "2023-01-09", "2023-01-29"], "M8[D]"))


def test_a_file_keeps_its_offsets_across_a_clock_change(command, run):
    dates = every("B", 69, tz="Europe/Paris")
    series(dates[:-4]).to_csv("a.csv", index_label="date")
    ahead = table(command(f"predict {run} a.csv --horizon 4"))
    assert [row["time"] for row in ahead] == [x.isoformat() for x in dates[-4:]]
    series(dates).astype(float).mask(dates > dates[-3]).to_csv("b.csv", index_label="date")
    every_row = table(command(f"predict {run} b.csv"))
    assert [row["time"] for row in every_row] == [x.isoformat() for x in dates[1:]]


@pytest.mark.filterwarnings("ignore:.*no pattern")
def test_steps_are_numbered_until_a_frequency_or_later_rows_date_them(command, run):
    def predicted(options=""):
        rows = table(command(f"predict {run} a.csv --horizon 2 {options}"))
        return [{name: cell for name, cell in row.items() if name != "y"} for row in rows]

    text = "date,y\n2023-01-01,1\n2023-01-04,2\n2023-01-05,3\n2023-01-13,4\n"
    Path("a.csv").write_text(text)
    assert predicted("--frequency B") == [{"time": "2023-01-16"}, {"time": "2023-01-17"}]
    assert predicted() == [{"step": "1"}, {"step": "2"}]
    Path("a.csv").write_text(f"{text}2023-02-01\n")
    assert predicted() == [{"step": "1", "time": "2023-02-01"}, {"step": "2", "time": ""}]
    Path("a.csv").write_text(f"{text}2023-02-01\n2023-02-03,\n")
    assert predicted() == [{"time": "2023-02-01"}, {"time": "2023-02-03"}]


@pytest.mark.parametrize(
    ("frequency", "message"),
    [("often", "one of pandas' frequencies"), ("-1D", "forwards"), ("9999YS", "be continued")],
)
def test_a_bad_frequency(model, frequency, message):
    with pytest.raises(InputError, match=message):
        model.predict(series(IRREGULAR), frequency=frequency)


def test_a_frequency_needs_a_forecast_with_dates(command, finished):
    with pytest.raises(InputError, match="has numbers for times"):
        finished("forecast")[1].predict(waves(), frequency="D")
    line = f"predict {finished('series')[0]} a.ts --frequency D"
    assert "frequency: not an option" in command(line, status=1)
