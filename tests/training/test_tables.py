"""What the columns of a table are taken for, in files and in DataFrames."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from arrayattn.training import InputError, load
from tests.training.samples import SMALL_FLAGS, read_observations, read_series, table, train

LEARN = {"steps": 80, "learning_rate": 0.01, "layers": 1, "batch": 16, "dropout": 0}
MONTHS = pd.date_range("1998-01-01", periods=36, freq="MS")
NAN = np.nan


def lines(header, rows):
    return "\n".join([header, *rows]) + "\n"


@pytest.mark.parametrize(
    ("header", "spelled"),
    [
        ("Month", "{:%b-%y}"),
        ("Month", "{:%y-%m}"),
        ("period", "{:%Y-%m}"),
        ("when", "{:%B %Y}"),
        ("date", "{:%YM%m}"),
        ("date", "{0:%Y}.{0.month}"),
        ("month,year", "{0:%B},{0:%Y}"),
        ("Year,Month", "{0:%Y},{0.month}"),
    ],
)
def test_months_come_in_order(write, header, spelled):
    rows = [f"{spelled.format(month)},{n}" for n, month in enumerate(MONTHS)]
    found = read_observations(write("a.csv", lines(f"{header},sales", rows)))
    assert_array_equal(found.stamps(slice(None)), MONTHS)
    assert found.values[:, 0].tolist() == list(range(36))


@pytest.mark.parametrize("spelled", ["{} Q{}", "{}Q{}", "{}-Q{}", "Q{1} {0}"])
def test_quarters(write, spelled):
    rows = [f"{spelled.format(x.year, x.quarter)},1" for x in MONTHS[::3]]
    found = read_observations(write("a.csv", lines("quarter,gdp", rows)))
    assert_array_equal(found.stamps(slice(None)), MONTHS[::3])


def test_one_year_of_short_months_could_be_days(write):
    path = write("a.csv", lines("Month,x", [f"{month:%b}-21,1" for month in MONTHS[:12]]))
    with pytest.raises(InputError, match=r"line 2: .*'Jan-21'.*--time-format"):
        read_observations(path)
    assert read_observations(path, time_format="%b-%y").stamps(0) == np.datetime64("2021-01")


@pytest.mark.parametrize("form", [None, "%b %d"])
def test_dates_without_a_year_are_not_sorted_across_a_new_year(write, form):
    months = [month.strftime(form or "%b") for month in MONTHS[8:14]]
    path = write("a.csv", lines("date,x", [f"{month},1" for month in months]))
    with pytest.raises(InputError, match="line 6: the date goes back; add the year"):
        read_observations(path, time_format=form)


@pytest.mark.parametrize(
    ("form", "frequency"),
    [
        *((form, "MS") for form in ["%m.%Y", "%m.%y", "%m%Y", "%y%m", "%m.%d.%Y"]),
        *((form, "5D") for form in ["%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y"]),
    ],
)
@pytest.mark.parametrize("zeros", ["", "0"], ids=["with leading zeros", "without"])
def test_dates_that_pass_for_others_need_their_format(write, form, frequency, zeros):
    dates = pd.date_range("1999-10-01", periods=30, freq=frequency)
    path = write("a.csv", lines("date,x", [f"{x.lstrip(zeros)},1" for x in dates.strftime(form)]))
    with pytest.raises(InputError, match=r"line 2: .*order.*--time-format"):
        read_observations(path)
    assert_array_equal(read_observations(path, time_format=form).stamps(slice(None)), dates)


@pytest.mark.parametrize("form", ["%y/%m/%d", "%y.%m.%d"])
@pytest.mark.parametrize("frequency", ["D", "B", "W", "MS"])
def test_a_short_year_is_not_taken_for_the_day(write, form, frequency):
    dates = pd.date_range("2023-11-01", periods=50, freq=frequency)
    path = write("a.csv", lines("date,x", [f"{x},1" for x in dates.strftime(form)]))
    with pytest.raises(InputError, match=r"line 2: the order of day, month and year in '23"):
        read_observations(path)


def test_days_that_were_sorted_as_text_keep_their_reading(write):
    dates = pd.date_range("2022-01-03", periods=400, freq="B")
    path = write("a.csv", lines("date,x", sorted(dates.strftime("%d/%m/%y,1"))))
    assert_array_equal(np.sort(read_observations(path).stamps(slice(None))), dates)


@pytest.mark.parametrize(
    "form", ["%d%b%y:%H:%M:%S", "%d%b%y:%H:%M", "%d%b%Y:%H:%M:%S", "%d/%b/%Y:%H:%M:%S"]
)
def test_a_year_before_a_colon_is_not_the_hour(write, form):
    dates = pd.date_range("2016-08-26 16:00", periods=12, freq="h")
    path = write("a.csv", lines("time,x", [f"{x},1" for x in dates.strftime(form)]))
    assert_array_equal(read_observations(path).stamps(slice(None)), dates)


@pytest.mark.parametrize("time", ["2024-01-01 10+02", "20240101 100000+0200"])
def test_a_clock_without_colons_keeps_its_zone(write, time):
    found = read_observations(write("a.csv", f"time,x\n{time},1\n"))
    assert found.local_stamps([0])[0].isoformat() == "2024-01-01T10:00:00+02:00"


def test_years_without_a_heading_are_no_row_numbers(write):
    found = read_observations(write("a.csv", ",people,cars\n1998,10,5\n1999,12,3\n2000,15,4\n"))
    assert (found.times.tolist(), found.channels) == ([1998, 1999, 2000], ["people", "cars"])


def test_a_step_that_every_case_lacks_keeps_its_place(write):
    (series,) = read_series(write("a.csv", "0.5,,2.5,a\n1.5,,3.5,b\n2.5,,1.5,a\n"))
    assert_array_equal(series.values[0][:, 0], [0.5, NAN, 2.5])


@pytest.mark.parametrize(("name", "levels"), [("hour", 7), ("dose", 30), ("T", 30)])
def test_a_measurement_is_not_taken_for_the_time(write, name, levels):
    path = write("a.csv", lines(f"{name},load", [f"{n * 11 % levels},{n}" for n in range(30)]))
    with pytest.raises(InputError, match="--time-column none"):
        read_observations(path)
    assert read_observations(path, time_column="none").values[:, 1].tolist() == list(range(30))


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ('x\n\n1\n\n""\n4\n5\n\n\n', [1, NAN, NAN, 4, 5]),
        ("1\t1\n\t\n3\t3\n4\t4\n\t\n", [1, NAN, 3, 4]),
        ("x\r\r\n1\r\r\n2\r\r\n3\r\r\n", [1, 2, 3]),
        ('x,y\n1,"1\n"\n2,2\n\nx,y\n\n3,3\n', [1, 2, 3]),
        ("unique_id,x\na,1\na,2\n\nb,3\nb,4\n", [1, 2, 3, 4]),
    ],
    ids=["one column", "no header", "double-spaced", "joined files", "between series"],
)
def test_without_a_time_an_empty_row_is_a_gap(write, content, values):
    found = read_observations(write("a.csv", content), time_column="none")
    assert_array_equal(found.values[:, 0], values)
    assert_array_equal(found.times, found.places)


@pytest.mark.parametrize(
    "content",
    ["1\n\n2\n\n\n3", "unique_id,x\na,1\na,2\na,3\n,\na,4", "x,y\n1,1\n2,2\n \n,\n3,3"],
    ids=["double-spaced", "no id", "no separators"],
)
def test_an_empty_row_that_may_be_layout_is_refused(write, content):
    with pytest.raises(InputError, match="line 6: an empty row above this one may"):
        read_observations(write("a.csv", content), time_column="none")


def test_interleaved_series_are_not_sorted_across_midnight(write):
    rows = [f"{name},{clock},1" for clock in ("23:00", "00:00") for name in "ab"]
    with pytest.raises(InputError, match="line 4: the clock goes back"):
        read_observations(write("a.csv", lines("unique_id,time,x", rows)))


def test_shuffled_rows_are_sorted_by_a_column_that_is_named_like_a_time(write):
    path = write("a.csv", lines("day,load", [f"{n * 11 % 30},{n * 11 % 30}" for n in range(30)]))
    assert read_observations(path).values[:, 0].tolist() == list(range(30))


@pytest.mark.parametrize(
    ("header", "options", "times"),
    [
        ("V1,V2,V3,V4,V5", {}, [1, 2, 3, 4]),
        ("Country,1998,1999,2000,2001", {}, [1998, 1999, 2000, 2001]),
        ("Page,Jan 1998,Feb 1998,Mar 1998,Apr 1998", {}, MONTHS[:4]),
        ("", {"id_column": 1}, [1, 2, 3, 4]),
    ],
)
def test_a_series_a_row(write, header, options, times):
    path = write("a.csv", lines(header, ["Q2,1,,3,4", "Q1,5,6,,", "Q3,7,8,9"]))
    found = read_observations(path, **options)
    assert (found.ids, found.sizes.tolist()) == (["Q1", "Q2", "Q3"], [2, 4, 3])
    assert_array_equal(found.values[:, 0], [5, 6, 1, NAN, 3, 4, 7, 8, 9])
    assert_array_equal(found.stamps(slice(2, 6)), times)


def test_numbered_channels_beside_a_time_are_no_steps(write):
    found = read_observations(write("a.csv", "when,V1,V2,V3\n2024-01-01,1,2,3\n2024-01-02,4,5,6"))
    assert (found.ids, found.channels) == (None, ["V1", "V2", "V3"])


TSF = """# A comment
@relation made_up
@attribute series_name string
@attribute start_timestamp date
@frequency monthly
@data
b:2024-01-31 06-00-00:1,?,3.5
a:1750-03-01 00-00-00:4,5
"""


@pytest.mark.parametrize(
    ("frequency", "later"),
    [
        ("monthly", ["2024-02-29T06", "2024-03-31T06"]),
        ("daily", ["2024-02-01T06", "2024-02-02T06"]),
        ("10_minutes", ["2024-01-31T06:10", "2024-01-31T06:20"]),
    ],
)
def test_tsf(write, frequency, later):
    found = read_observations(write("a.tsf", TSF.replace("monthly", frequency)))
    assert (found.ids, found.stamps(0)) == (["a", "b"], np.datetime64("1750-03-01"))
    assert_array_equal(found.values[:, 0], [4, 5, 1, NAN, 3.5])
    assert_array_equal(found.stamps([3, 4]), np.array(later, "M8[s]"))


def test_a_tsf_file_without_dates_counts_its_steps(write):
    found = read_observations(write("a.tsf", "@attribute series_name string\n@data\na:4,5\nb:6"))
    assert (found.dated, found.times.tolist()) == (False, [0, 1, 0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("monthly", "often", "@frequency must be yearly"),
        ("a:1750", "b:1750", "line 8: an earlier series is also called 'b'"),
        ("a:1750", "1750", "line 8: expected series_name, start_timestamp, values"),
        ("1750-03", "1750-13", "line 8: .* is not a time"),
    ],
)
def test_a_bad_tsf_file(write, old, new, message):
    with pytest.raises(InputError, match=message):
        read_observations(write("a.tsf", TSF.replace(old, new)))


@pytest.mark.parametrize("ids", [(1, 2), ("north", "south"), ("s1", "s2")])
@pytest.mark.parametrize("time", ["date", "week"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_series_are_never_mixed_in_silence(write, ids, time, interleaved):
    times = [f"2024-01-{n + 1:02}" if time == "date" else n for n in range(20)]
    rows = [(t, f"{x},{t},{n}.5") for x in ids for n, t in enumerate(times)]
    path = write(
        "a.csv",
        lines(f"site,{time},sales", [x for _, x in (sorted(rows) if interleaved else rows)]),
    )
    with pytest.raises(InputError, match="--id-column"):
        read_observations(path)
    found = read_observations(path, id_column="site")
    assert (found.ids, found.channels) == (list(map(str, ids)), ["sales"])
    assert found.values[:, 0].tolist() == [n + 0.5 for n in range(20)] * 2


@pytest.mark.parametrize("times", [range(20), range(20, 0, -1), MONTHS[:20].date])
@pytest.mark.parametrize("levels", [(0, 400), (0, 400, 800)])
def test_series_stacked_without_an_id_are_not_mixed(write, times, levels):
    rows = [f"{time},{level + n}" for level in levels for n, time in enumerate(times)]
    path = write("a.csv", lines("time,sales", rows))
    with pytest.raises(InputError, match=r"line 22: the times start again.*--id-column none"):
        read_observations(path)
    with pytest.raises(InputError, match="row 21: the times start again"):
        read_observations(pd.read_csv(path))
    assert len(read_observations(path, id_column="none")) == len(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [(n // 2, n) for n in range(40)],
        [(n * 7 % 40 // 2, n) for n in np.random.default_rng(0).permutation(40)],
        [(n, n) for n in [*range(20), *range(5, 25)]],
        [(time, n) for n, time in enumerate([*range(20), *range(19, 39)])],
        [(n, n) for n in [*range(20, 40), *range(20)]],
    ],
    ids=["two readings a time", "shuffled", "overlapping exports", "clock put back", "late first"],
)
def test_one_series_may_repeat_its_times(write, rows):
    found = read_observations(write("a.csv", lines("time,x", [f"{t},{x}" for t, x in rows])))
    assert found.values[:, 0].tolist() == [x for _, x in sorted(rows, key=lambda row: row[0])]


def test_nixtlas_columns_need_no_options_and_ids_may_have_parts(write):
    found = read_observations(write("a.csv", "unique_id,ds,y\n7,1,5\n8,1,6\n7,2,7\n8,2,8\n"))
    assert (found.ids, found.values[:, 0].tolist()) == (["7", "8"], [5, 7, 6, 8])
    path = write("b.csv", "shop,item,t,y\na,x,0,1\na,y,0,2\nb,x,0,3\n")
    for named in ("shop,item", ["shop", "item"]):
        assert read_observations(path, id_column=named).ids == ["a/x", "a/y", "b/x"]


def test_several_files_continue_a_series_or_are_one_each(write):
    early, late = write("early.csv", "t,a,b\n0,1,2\n1,3,4\n"), write("late.csv", "t,b,a\n2,6,5\n")
    found = read_observations([late, early])
    assert (found.ids, found.values.tolist()) == (None, [[2, 1], [4, 3], [6, 5]])
    assert read_observations([early, write("too.csv", "t,a,b\n1,0,0\n")]).ids == ["early", "too"]
    with pytest.raises(InputError, match="differ in columns"):
        read_observations([early, write("other.csv", "t,c\n5,1\n")])
    with pytest.raises(InputError, match="named twice"):
        read_observations([early, str(early)])


def test_a_repeated_train_drops_no_file(command, write, no_plots):
    for name, label in (("a", "x"), ("b", "y"), ("c", "z")):
        write(f"{name}.csv", lines("text,label", [f"{name} {n},{label}" for n in range(5)]))
    out = command(f"train series --train a.csv --train b.csv c.csv --out r {SMALL_FLAGS}")
    assert "x (5), y (5), z (5)" in out
    assert len(table(command("predict r"))) == 3
    assert len(table(command("predict r --data a.csv --data b.csv"))) == 10


def test_frames_and_parquet_are_matched_by_name(tmp_path):
    times = pd.date_range("2024-03-30", periods=60, freq="h", tz="Europe/Oslo")
    frame = pd.DataFrame({"a": np.sin(range(60)), "b": range(60)}, times).convert_dtypes()
    frame.iloc[5, 0] = pd.NA
    model = train("forecast", frame)
    expected = model.predict(
        (times.tz_convert(None).to_numpy(), frame.to_numpy(float, na_value=NAN))
    )
    frame[["b", "a"]].to_parquet(tmp_path / "a.parquet")
    in_a_column = frame[["b", "a"]].reset_index(names="when").assign(note="x")
    for data in (
        frame[["b", "a"]],
        (times, frame[["b", "a"]]),
        in_a_column,
        tmp_path / "a.parquet",
    ):
        found = model.predict(data)
        assert_array_equal(found.values, expected.values)
        assert found.times.tolist() == list(times[1:])
        assert str(found.times[-1].tz) == "Europe/Oslo"
    for data in (frame[["a"]], (times, frame.rename(columns={"b": "c"}))):
        with pytest.raises(InputError, match=r"expected .*b"):
            model.predict(data)
    (tmp_path / "a.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(InputError, match="not a whole Parquet file"):
        model.predict(tmp_path / "a.parquet")


def test_a_list_of_frames_is_matched_by_name():
    rng = np.random.default_rng(0)
    frames = [pd.DataFrame(rng.normal(size=(5, 2)), range(7, 12), ["a", "b"]) for _ in range(10)]
    model = train("series", (frames, ["x", "y"] * 5))
    expected = model.predict([frame.to_numpy() for frame in frames]).probabilities
    assert_array_equal(model.predict([x[["b", "a"]] for x in frames]).probabilities, expected)


@pytest.mark.parametrize("blank", [None, NAN, pd.NA])
def test_a_missing_label_is_no_class(blank):
    with pytest.raises(InputError, match="label of case 2 is missing"):
        read_series((np.ones((3, 4)), ["a", blank, "b"]))
    with pytest.raises(InputError, match="row 2: the label is missing"):
        read_series(pd.DataFrame({"text": list("xyz"), "label": ["a", blank, "b"]}))


def test_aeons_arrays_are_series_and_not_single_steps():
    x, y = np.arange(60.0).reshape(2, 1, 30), [0, 1]
    assert read_series((x, y))[0].values[0].shape == (30, 1)
    assert read_series((x, y), channels_first=False)[0].values[0].shape == (1, 30)
    with pytest.warns(UserWarning, match="2 steps of 30 channels; say --channels-first"):
        read_series((x.repeat(2, axis=1), y))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ucr.tsv", "1\t0.5\t1.5\t2\n-1\t3.5\t4\tNaN\n1\t5.5\t6\t7.25\n"),
        ("last.csv", "0.5,1.5,2,1.0\n3.5,4,,-1.0\n5.5,6,7.25,1.0\n"),
        ("wide.csv", "id,t0,t1,t2,label\n8,0.5,1.5,2,1\n9,3.5,4,,-1\n10,5.5,6,7.25,1\n"),
        ("cells.csv", "sequence,label\n0.5 1.5 2,1\n3.5 4,-1\n5.5 6 7.25,1\n"),
        ("lists.csv", 'x,y\n"[0.5, 1.5, 2]",1\n"[3.5, 4]",-1\n"[5.5, 6, 7.25]",1\n'),
        (
            "long.csv",
            "id,time,x,label\np,1,1.5,1\np,0,0.5,1\nq,0,3.5,-1\np,2,2,1\nq,1,4,-1\n"
            "r,0,5.5,1\nr,1,6,1\nr,2,7.25,1\n",
        ),
    ],
)
def test_tables_of_numeric_series(write, name, content):
    (series,) = read_series(write(name, content))
    assert [x[:, 0].tolist() for x in series.values] == [[0.5, 1.5, 2], [3.5, 4], [5.5, 6, 7.25]]
    assert series.labels == ["1", "-1", "1"]


def test_a_long_table_needs_its_id_and_one_label_a_case(write):
    rows = [f"{case},{step}.5,{'ab'[case % 2]}" for case in range(4) for step in range(3)]
    path = write("a.csv", lines("walker,speed,label", rows))
    with pytest.raises(InputError, match="--id-column"):
        read_series(path)
    assert len(read_series(path, id_column="walker")[0]) == 4
    with pytest.raises(InputError, match="line 14: the label changes"):
        read_series(write("b.csv", lines("id,speed,label", [*rows, "0,1,b"])))


@pytest.mark.parametrize("read", [read_series, read_observations])
def test_a_table_whose_columns_all_have_other_roles(write, read):
    path = write("a.csv", "unique_id,ds,y\na,1,u\na,2,u\nb,1,v\n")
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="no channel"):
        read(path)


def test_a_slip_among_numbers_is_named_and_makes_no_tokens(write):
    long = lines("id,x,label", ["0,1.5,a", "0,#DIV/0!,a", "1,2,b", "1,3,b"])
    cells = lines("sequence,label", ["1.5 " * 20 + ",a", "2 #DIV/0!,b"])
    for content, where in ((long, "line 3, under 'x'"), (cells, "line 3")):
        with pytest.raises(InputError, match=f"{where}: '#DIV/0!' is not a finite number"):
            read_series(write("a.csv", content))


def test_whole_numbers_in_a_cell_are_tokens_unless_said_otherwise(write):
    path = write("a.csv", "sequence,label\n1 2 3,a\n4 5,b\n")
    assert read_series(path)[0].words == list("12345")
    assert read_series(path, numbers=True)[0].values[1].tolist() == [[4], [5]]


@pytest.mark.parametrize("texts", [["see you soon", "win a prize"] * 3, list("uvwxyz")])
def test_a_label_may_come_first(write, texts):
    labels = ["ham", "spam"] * 3
    path = write("a.tsv", "".join(f"{y}\t{x}\n" for x, y in zip(texts, labels, strict=True)))
    assert read_series(path)[0].labels == labels


def test_a_wide_model_takes_columns_by_name_and_rows_without_labels(write):
    frame = pd.DataFrame(np.arange(40).reshape(10, 4) % 7 + 1, columns=list("pqrs"))
    model = train("series", (frame, [0, 1] * 5))
    expected = model.predict(frame.to_numpy()).probabilities
    bare = write("a.tsv", frame.to_csv(sep="\t", header=False, index=False))
    for data in (frame[list("sqrp")], bare):
        assert_array_equal(model.predict(data).probabilities, expected)


def test_regression(command, write, no_plots):
    levels = np.random.default_rng(0).permutation(60)
    rows = [f"{1000 + 10 * x},{x}.5,{x}.25,{x}" for x in levels]
    path = write("a.csv", lines("target,t0,t1,t2", rows))
    error = command("train series --train a.csv", status=1)
    assert "look like regression targets" in error
    assert "--regression" in error
    metrics = train("series", path, regression=True, out="r", **LEARN).metrics
    assert metrics["test_mse"] < 0.05 * metrics["mean_mse"]
    found = np.array([float(row["value"]) for row in table(command("predict r a.csv"))])
    assert load("r").evaluate(path)["test_mae"] == pytest.approx(
        abs(found - 1000 - 10 * levels).mean()
    )


def test_pairs_in_long_range_arenas_layout_are_compared(write):
    rng = np.random.default_rng(0)
    topics = rng.integers(2, size=(120, 2))
    rows = [
        f"{float(a == b)}\tP{n}-1\tW{n}-2\t{'xy'[a] * (2 + n % 3)} a b c d\t{'xy'[b] * 3} e f g h"
        for n, (a, b) in enumerate(topics)
    ]
    model = train(
        "series",
        write("a.tsv", "\n".join(rows)),
        characters=True,
        max_tokens=4,
        **LEARN,
    )
    assert (model.metrics["test_accuracy"], model.preparation.length) == (1, 8)
    assert model.predict([(list("xx"), list("yyy")), (list("yy a"), list("yyy"))]).labels == [
        "0",
        "1",
    ]
    with pytest.raises(InputError, match="the training data had pairs of tokens"):
        model.predict([list("xx")])


def test_ids_that_differ_only_in_spelling_are_pointed_out(write):
    rows = [f"{store},{n},1" for store in ("north", "North.") for n in range(4)]
    with pytest.warns(UserWarning, match=r"'North\.' and 'north' .* two series"):
        assert read_observations(write("a.csv", lines("unique_id,ds,y", rows))).sizes.tolist() == [
            4,
            4,
        ]


def test_a_label_could_be_at_either_end(write):
    rows = [f"{label}\tsee you at {n}\tchecked" for n, label in enumerate(["ham", "spam"] * 5)]
    with pytest.raises(InputError, match="--label-column"):
        read_series(write("a.tsv", "\n".join(rows)))
