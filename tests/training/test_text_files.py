"""Text, `.ts`, CSV and TSV files as people save them."""

import codecs
import re
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from arrayattn.training import InputError
from arrayattn.training._readers import limits
from tests.training.samples import public_data, read, read_observations, read_series

pytestmark = pytest.mark.filterwarnings("ignore:.*read as utf-16")

NAN = np.nan
TS = "@problemName Café\n@classLabel true Banana bé\n@data\n1,?,3:4,5,6:Banana\n7,8:9,10:bé\n"
CSV = "time,café,load\n1,1.5,10\n2.5,,20\n4,-3.25,1200\n"
TOKENS = "text,label\nthe café,good\nno no no,bad\n"

ENCODINGS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
}
LAYOUTS = {
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n"),
    "spaces": lambda text: text.replace(",", " , ").replace(":", " : ").replace("\n", " \n"),
    "title": lambda text: "Export of 3 May\n\n" + text,
    "no last line end": str.rstrip,
    "separate accents": lambda text: unicodedata.normalize("NFD", text),
}
TABLE_LAYOUTS = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "sep line": lambda text: "sep=|\n" + text.replace(",", "|"),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "padded title": lambda text: "Export,,\n,,\n" + text,
    "repeated header": lambda text: text + text.splitlines()[0],
}


def saved_as(*layouts):
    forms = dict(ENCODINGS)
    for layout in layouts:
        forms |= {name: lambda text, f=f: f(text).encode() for name, f in layout.items()}
    return pytest.mark.parametrize("save", forms.values(), ids=forms)


def words(series):
    return [[series.words[index] for index in case] for case in series.values]


@saved_as()
def test_a_corpus_is_mapped_and_reads_the_same(write, save):
    content = read("text", write("a.txt", save("Café\n\n  two\n")))[0].content
    assert isinstance(content, np.memmap)
    assert bytes(content) == "Café\n\n  two\n".encode()


@saved_as(LAYOUTS, {"tag case": lambda text: re.sub(r"@\w+|true", lambda m: m[0].upper(), text)})
def test_ts(write, save):
    (series,) = read_series(write("a.ts", save(TS)))
    assert series.labels == ["Banana", "bé"]
    assert_array_equal(series.values[0], [[1, 4], [NAN, 5], [3, 6]])
    assert_array_equal(series.values[1], [[7, 9], [8, 10]])


@saved_as(LAYOUTS, TABLE_LAYOUTS)
def test_observations(write, save):
    found = read_observations(write("a.csv", save(CSV)))
    assert found.channels == ["café", "load"]
    assert_array_equal(found.times, [1, 2.5, 4])
    assert_array_equal(found.values, [[1.5, 10], [NAN, 20], [-3.25, 1200]])


@saved_as(LAYOUTS, TABLE_LAYOUTS)
def test_token_sequences(write, save):
    (series,) = read_series(write("a.csv", save(TOKENS)))
    assert (words(series), series.labels) == ([["the", "café"], ["no"] * 3], ["good", "bad"])


def test_utf_8_is_never_taken_for_a_tidier_encoding(write):
    rows = "".join(f"{n // 4},{n % 4},−0.{n + 10},{'ab'[n // 4 % 2]}\n" for n in range(24))
    assert read_series(write("a.csv", f"id,time,x,label\n{rows}"))[0].values[0][0] == -0.1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["1 2 3", "\x1b[31mré\x1b[0m\n" * 9, "# coding: cp1252\né"])
def test_utf_8_is_read_without_a_warning(write, text):
    assert bytes(read("text", write("a.txt", text))[0].content) == text.encode()


def test_windows_1252_is_read_with_a_warning(write):
    with pytest.warns(UserWarning, match="not UTF-8"):
        assert read_observations(write("a.csv", CSV.encode("cp1252"))).channels[0] == "café"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PK\3\4\0\0" + bytes(range(256)), "not text"),
        (b"caf\xc3\xa9 \x81\x8d\xff\n" * 9, "not text"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not UTF-8")
def test_what_is_not_text_is_refused(write, content, message):
    with pytest.raises(InputError, match=message):
        read("text", write("a.txt", content))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.ts").open("wb") as file:
        file.truncate(limits.MAX_PARSED_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        read_series(tmp_path / "a.ts")


def test_ts_timestamps_are_merged_across_dimensions(write):
    header = "@timeStamps true\n@classLabel true a\n@data\n"
    day = "2024-01-01 00:0"
    case = f"({day}0:00,1),({day}3:00,2):({day}1:00,5),({day}3:00,6),({day}3:00,7):a"
    (series,) = read_series(write("a.ts", header + case))
    assert_array_equal(series.times[0], 1_704_067_200 + np.array([0, 60, 180, 180]))
    assert_array_equal(series.values[0], [[1, NAN], [NAN, 5], [2, 6], [NAN, 7]])


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("@univariate true", "line 5: @univariate is true"),
        ("@dimensions 3", "line 5: @dimensions is 3"),
        ("@equalLength true", "line 6: @equalLength is true"),
        ("@seriesLength 3", "line 6: @seriesLength is 3"),
        ("@missing false", "line 5: @missing is false"),
        ("@timeStamps true", "line 5: .* @timeStamps true"),
        ("@classLabel true Banana", "line 6: the label 'bé'"),
        ("@missing maybe", "line 3: .*true or false"),
    ],
)
def test_a_header_that_contradicts_its_data(write, tag, message):
    with pytest.raises(InputError, match=f"a.ts, {message}"):
        read_series(write("a.ts", TS.replace("@data", f"{tag}\n@data")))


@pytest.mark.parametrize(
    ("name", "cases", "channels", "longest"),
    [
        ("ts_formats/UnitTest_TRAIN.ts", 20, 1, 24),
        ("ts_formats/UnitTest_TEST.ts", 22, 1, 24),
        ("ts_formats/UnitTestTimeStamps_TRAIN.ts", 4, 1, 4),
        ("ts_formats/PickupGestureWiimoteZ_TRAIN.ts", 50, 1, 361),
        ("ts_formats/PickupGestureWiimoteZ_TEST.ts", 50, 1, 324),
        ("uea/JapaneseVowels/JapaneseVowels_TEST.ts", 370, 12, 29),
    ],
)
def test_files_of_the_archive(name, cases, channels, longest):
    (series,) = read_series(public_data(name))
    assert len(series) == cases
    assert max(case.shape for case in series.values) == (longest, channels)


def test_the_archives_regression_file_holds_numbers_and_no_classes():
    path = public_data("ts_formats/Covid3Month_TRAIN.ts")
    (series,) = read_series(path)
    assert (series.regression, len(series), series.labels[0]) == (True, 140, 0)
    with pytest.raises(InputError, match="regression targets"):
        read_series(path, regression=False)


@pytest.mark.parametrize(
    "times",
    [
        ("2024-01-02", "2024-01-13"),
        ("20240102", "20240113"),
        ("02/01/2024", "13/01/2024"),
        ("1/2/24 12:00 AM", "1/13/24 12:00 AM"),
        ("02.01.2024", "13.01.2024"),
        ("2024-01-02_00h00", "2024-01-13_00h00"),
        ("Tue, 02 Jan 2024 00:00:00 GMT", "Sat, 13 Jan 2024 00:00:00 GMT"),
        ("02/01/2024 00.00.00", "13/01/2024 00.00.00"),
        ("2024-01-02 00-00", "2024-01-13 00-00"),
        ("2024-W01-2", "2024-W02-6"),
        ("Jan 2nd, 2024", "Jan 13th, 2024"),
        ("2 Jan 2024", "13 Jan 2024"),
        ("2024-01-02T01:00+01:00", "2024-01-13T00:00Z"),
    ],
)
def test_dates_newest_first(write, times):
    found = read_observations(write("a.csv", f'x,Date\n2,"{times[1]}"\n1,"{times[0]}"\n'))
    assert_array_equal(found.times, [1_704_153_600, 1_704_153_600 + 11 * 86_400])
    assert_array_equal(found.values, [[1], [2]])


def test_doubt_is_refused_until_an_option_settles_it(write):
    path = write("a.csv", "date;x\n01/02/2024;1,234\n02/02/2024;2\n")
    with pytest.raises(InputError, match=r"line 2, under 'x': '1,234'.*--decimal"):
        read_observations(path, time_format="%d/%m/%Y")
    with pytest.raises(InputError, match=r"line 2: .*--time-format"):
        read_observations(path, decimal="comma")
    for decimal, value in (("comma", 1.234), ("point", 1234)):
        found = read_observations(path, decimal=decimal, time_format="%d/%m/%Y")
        assert (found.values[0, 0], np.diff(found.times)) == (value, 86_400)


@pytest.mark.parametrize(
    "content",
    [
        "0,5\n60,6\n",
        ",t,x\n0,0,5\n1,60,6\n",
        "Date,Time,x\n2024-01-01,10:00,5\n2024-01-01,10:01,6\n",
        "Date;Time;x;;\n13/01/2024;10.00.00;5;;\n13/01/2024;10.01.00;6;;\n;;;;\n",
        "Site,Oslo\nUnit,mm\ntime,x\n0,5\n60,6\n",
    ],
    ids=["no header", "row numbers", "date and time apart", "dotted clocks", "details above"],
)
def test_other_layouts_of_observations(write, content):
    found = read_observations(write("a.csv", content))
    assert (np.diff(found.times), found.values.tolist()) == (60, [[5], [6]])


@pytest.mark.parametrize("top", ["t,x,y\n", "", "2024,Report\nt,x,y\n"])
def test_a_dot_and_an_omitted_cell_are_missing_values(write, top):
    found = read_observations(write("a.csv", f"{top}0,1\n1,.,2\n2,3,4\n3\n4,5,6\n"))
    assert_array_equal(found.values, [[1, NAN], [NAN, 2], [3, 4], [NAN, NAN], [5, 6]])


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (read_observations, "date,x\n2024-01-01,1\n2024-01-02,2\n```", "is not a time"),
        (read_observations, "V1,V2,V3,V4\na,1,2,3\nb,4,5,6\nSource: us", "has no values"),
        (read_series, "label,t0,t1\na,1,2\nb,3,4\nSource: us", "this case has no values"),
    ],
)
def test_a_footnote_is_no_short_row(write, reader, content, message):
    with pytest.raises(InputError, match=f"line 4: .*{message}"):
        reader(write("a.csv", content))


def test_a_column_of_remarks_is_left_out_with_a_warning(write):
    with pytest.warns(UserWarning, match="'note' has no numbers"):
        assert read_observations(write("a.csv", "t,x,note\n0,1,fine\n1,2,\n")).channels == ["x"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,about 2,3", "line 3, under 'x': 'about 2' is not a finite number"),
        ("1,inf,3", "line 3, under 'x': 'inf'"),
        ("1,2,3,4", "line 3: expected 3 cells, got 4"),
        pytest.param("1," * 10**6 + "2", "expected 3 cells in a row, got 1000001", id="stray line"),
        (",2,3", "line 3: the time is missing"),
        ('1,"2,3', "line 3: bad quoting"),
        ('1,"2,3\n2,"3",4', "line 3: bad quoting"),
        ('1,"2\n\n",3\n2,x,3', "line 6, under 'x': 'x'"),
        ("1,2,3\n" * 200 + "1,2,3,4,5,6", "cannot be read as a table: .*saw 6"),
        ("Total,2,3", "line 3: this is a row of totals"),
    ],
)
def test_a_bad_row_is_named(write, rows, message):
    with pytest.raises(InputError, match=message):
        read_observations(write("a.csv", f"t,x,y\n0,1,2\n{rows}\n"))


def test_a_stray_line_beside_one_other_row(write):
    with pytest.raises(InputError, match="expected 3 cells in a row, got 50001"):
        read_observations(write("a.csv", "x," * 50_000 + "y\n0,1,2\n"))


def test_listops_drops_its_round_brackets(write):
    path = write("a.tsv", "Source\tTarget\n( ( ( [MAX 2 ) 9 ) ] )\t9\n( ( [SM 4 ) ] )\t4.0\n")
    (series,) = read_series(path)
    assert words(series) == [["[MAX", "2", "9", "]"], ["[SM", "4", "]"]]
    assert series.labels == ["9", "4"]


def test_token_columns(write):
    (headless,) = read_series(write("a.csv", "a b,y\nb,n\nc,y\n"))
    assert headless.labels == ["y", "n", "y"]
    path = write("b.csv", "id,dna,species\n1,ACG,cat\n2,TT,dog\n")
    with pytest.raises(InputError, match="--text-column"):
        read_series(path)
    (named,) = read_series(path, text_column="dna", label_column="species", characters=True)
    assert (words(named), named.labels) == ([list("ACG"), list("TT")], ["cat", "dog"])
    with pytest.raises(InputError, match="regression targets"):
        read_series(write("c.csv", "text,label\na,0.25\nb,1.5\n"))


def test_tsv_may_quote_line_breaks_and_tabs_or_hold_stray_quotes(write):
    (quoted,) = read_series(write("a.tsv", 'text\tlabel\n"a\nb"\tx\n"c\t""d"""\ty\n'))
    assert words(quoted) == [["a", "b"], ["c", '"d"']]
    (stray,) = read_series(write("b.tsv", 'text\tlabel\n"a\tx\nb"\ty\n'))
    assert (words(stray), stray.labels) == ([['"a'], ['b"']], ["x", "y"])
    (one_column,) = read_series(write("c.csv", 'text\n"a\nb"\nc\n'))
    assert words(one_column) == [["a", "b"], ["c"]]


def test_serial_dates_and_full_width_digits_are_numbers(write):
    found = read_observations(write("a.csv", "date,x\n45292,－１．５\n45292.5,2\n"))
    assert (found.dated, found.times.tolist()) == (False, [45292, 45292.5])
    assert found.values.tolist() == [[-1.5], [2]]


@pytest.mark.parametrize(
    ("tag", "case", "message"),
    [
        ("@timeStamps true", "(0001-01-01T00:00+23:00,1)", "is not a time"),
        ("@timeStamps true", f"(Jan {'1 ' * 10**5},1)", "is not a time"),
        ("@timeStamps true", "(0,1)" + ":" * 10**5 + "x", "expected .time,value. pairs"),
        ("@timeStamps true", "(0,1)," + " " * 10**5 + "x", "expected .time,value. pairs"),
        ("", "1," * 50_000 + "1" + ":1" * 1000, "this case takes 0.37 GiB"),
        ("", ("1," * 50_000 + "1" + ":1" * 659 + "\n") * 33, "as float64, takes 8.11 GiB"),
        ("@dimensions " + "9" * 5000, "1", "whole number"),
    ],
    ids=["year 0", "long date", "colons", "spaces", "ragged", "many ragged", "long count"],
)
def test_a_wild_line_gets_a_short_error(write, tag, case, message):
    with pytest.raises(InputError, match=message) as refusal:
        read_series(write("a.ts", f"{tag}\n@data\n{case}"))
    assert len(str(refusal.value)) < 1100
