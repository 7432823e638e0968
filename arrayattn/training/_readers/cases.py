"""Cases in tables: a text or two in each row, a series in each row (wide), or a step (long)."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from arrayattn.training._data import Series, listing
from arrayattn.training._errors import InputError
from arrayattn.training._readers.archives import read_archive, series_in
from arrayattn.training._readers.cells import MISSING, is_number, parse_numbers
from arrayattn.training._readers.limits import MAX_PARSED_BYTES
from arrayattn.training._readers.tables import PARQUET, TIME_NAMES, Table, is_data, read_table
from arrayattn.training._readers.ts import read_ts

_LABEL_NAMES = ("label", "labels", "target", "class", "category", "y")
_TEXT_NAMES = ("source", "text", "sequence", "tokens", "sentence", "input", "x")
_PAIR_NAMES = ("text1", "text2", "sentence1", "sentence2", "premise", "hypothesis")
_ID_NAMES = ("id", "unique_id", "series_id", "case_id", "case")
_LISTOPS_OPERATOR = re.compile(r"\[(MAX|MIN|MED|SM)\b")
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)([.,]0*)?([eE]\+?0+)?")


def read_series(path: Path, how: Any, needs_labels: bool = True) -> list[Series]:
    """The file's one set of cases, or its training and test sets. `how` is the task's settings."""
    if (kind := path.suffix.lower()) not in (".ts", ".npz", ".csv", ".tsv", ".txt", *PARQUET):
        raise InputError(f"{path}: expected a .ts, .npz, .csv, .tsv or .parquet file")
    how.refuse(str(path), *(how.for_tables if kind in (".ts", ".npz") else ()))
    if kind == ".npz":
        return [series_in(arrays, how, path) for arrays in read_archive(path)]
    how.refuse(str(path), "channels_first")
    return [read_ts(path, how.regression) if kind == ".ts" else read_cases(path, how, needs_labels)]


def read_cases(source: Any, how: Any, needs_labels: bool = True) -> Series:
    table = read_table(source, MAX_PARSED_BYTES, lambda rows: _header(rows, how), how)
    if not how.label_column:
        label = table.find(_LABEL_NAMES[:-1]) or table.find(["y"]) or _unnamed_label(table, how)
    else:
        present = needs_labels or not table.headings or table.find([how.label_column.casefold()])
        label = table.chosen(how.label_column) if present else []
    texts, channels = table.chosen(how.text_column), table.chosen(how.channels)
    label = [i for i in label if i not in texts + channels]
    rest = [i for i in table.columns if i not in label]
    if not texts and not channels:
        texts = rest if len(rest) == 1 else _texts(table, rest, how)
    if len(label) > 1 or len(texts) > 2 or not rest or (needs_labels and not (label or texts)):
        problem = f"cannot tell which of {listing(table.names)} hold the sequence and the label"
        raise InputError(f"{table.name}: {problem}; give --text-column and --label-column")
    labels = _labels(table, label[0], how, needs_labels) if label else None
    if not texts:
        return _in_columns(table, label, labels, how)
    cases, roles = _in_cells(table, texts, how), table.roles(sequence=texts, label=label)
    return Series(cases, labels, regression=how.regression, name=table.name, roles=roles)


def _texts(table: Table, rest: list[int], how: Any) -> list[int]:
    if not table.headings:  # Long Range Arena's pairs are a label, two ids and two texts
        return [i for i in rest if table.text(i, 100).str.contains(r"\s\D|\D\s|.{40}").any()]
    if len(pair := [i for name in _PAIR_NAMES for i in table.find([name])]) == 2:
        return pair
    measured = [i for i in table.find(["x", "input"]) if table.is_numeric(i) and not how.characters]
    found = [i for i in table.find(_TEXT_NAMES) if i not in measured]
    return found if len(found) == 1 else []


def _header(rows: list[list[str]], how: Any) -> int | None:
    first = [cell.casefold() for cell in rows[0]]
    texts, labels = ({*first} & {*names} for names in (_TEXT_NAMES + _PAIR_NAMES, _LABEL_NAMES))
    named = np.hstack([how.text_column or [], how.label_column or []])
    if (texts and labels) or not all(re.fullmatch(r"[\d,]+|none", name) for name in named):
        return 0
    # The first row is a case if one of its cells comes again, as labels do.
    ends = [i for i in (0, -1) if len(first) == 2 or not is_number(first[i])] * (len(first) > 1)
    others = [row for row in rows[1:] if row != rows[0] or not (texts or labels)]
    if any(row[i] == rows[0][i] for row in others for i in ends):
        return None
    if texts or labels or (len(first) > 2 and first == list(map(str, range(len(first))))):
        return 0
    return None if len(first) == 1 or is_data(rows) else 0


def _unnamed_label(table: Table, how: Any) -> list[int]:
    """Without a header it is at one end: first in the UCR archive, and last in many others."""
    if table.headings or len(table.columns) == 1:
        return []
    ends, words = [table.columns[-1], 0], [i for i in table.columns if not table.is_numeric(i)]

    def unlike_labels(column: int) -> tuple[int, ...]:
        kinds, spaces = table.frame[column].nunique(), table.text(column).str.count(" ").min()
        return kinds > len(table.frame) / 2, spaces > 0, kinds > 100

    if len(table.columns) == 2 or len(words) > 1:
        is_tied = len(table.columns) > 2 and unlike_labels(ends[0]) == unlike_labels(0)
        return ends if is_tied else [min(ends, key=unlike_labels)]
    found = [i for i in ends if i in words]
    found = found or [i for i in ends if all(map(_WHOLE_NUMBER.fullmatch, table.text(i)))]
    return [0] if table.name.lower().endswith(".tsv") and (found[1:] or how.regression) else found


def _labels(table: Table, column: int, how: Any, needed: bool) -> Any:
    """As written, except that a spreadsheet's 3.0 is 3."""
    cells = table.text(column)
    numeric = how.regression or table.is_numeric(column)
    blank = cells.str.lower().isin(MISSING if numeric else ["", "nan"])  # "NA" may be a class
    if blank.any() and not needed:
        return None
    table.refuse(blank, "the label is missing")
    if how.regression:
        return table.numbers([column])[:, 0]
    if all(map(is_number, cells.unique())):
        cells = cells.str.replace(f"^{_WHOLE_NUMBER.pattern}$", r"\1", regex=True)
    whole = table.frame[column].dtype.kind in "iuf" and cells.str.fullmatch(r"-?\d{1,18}").all()
    return cells.to_numpy(object).astype(int if whole else object)


def _in_cells(table: Table, columns: list[int], how: Any) -> Any:
    how.refuse(f"the texts of {table.name}", "id_column", "time_column", "time_format", "channels")
    texts, arena = [table.text(column) for column in columns], table.find(["source"])
    table.refuse(np.any([cells == "" for cells in texts], axis=0), "the sequence is empty")

    def tokens(cell: str) -> list[str]:
        # Long Range Arena's ListOps wraps each step in round brackets, which the task leaves out.
        skipped = ("(", ")") if arena and _LISTOPS_OPERATOR.search(cell) else ()
        found = cell if how.characters else [word for word in cell.split() if word not in skipped]
        return list(found[: how.max_tokens])

    def items(cell: str) -> list[str]:
        separator = r"[,;]?\s+|;" if re.search(r"[\s;]", cell) else ","
        return re.split(separator, cell.strip("[] "))[: how.max_tokens]

    # Whole numbers alone are as likely the numbers of tokens, so they stay tokens.
    sample = [x for cell in texts[0].head(100) for x in items(cell) if x.lower() not in MISSING]
    figures = list(filter(is_number, sample))
    whole = all(x.lstrip("+-").isdigit() for x in figures)
    measured = len(figures) > 0.9 * len(sample) and not whole
    if how.characters or texts[1:] or not (measured if how.numbers is None else how.numbers):
        how.refuse("characters or pairs", "numbers")
        cases = zip(*(map(tokens, cells) for cells in texts), strict=True)
        return (case if texts[1:] else case[0] for case in cases)
    cells = texts[0].astype(object).map(items).explode()
    advice = "; --no-numbers reads the cells as tokens"
    numbers = parse_numbers(cells, table.marks, advice)
    return np.split(numbers, np.flatnonzero(np.diff(cells.index)) + 1)


def _in_columns(table: Table, label: list[int], labels: Any, how: Any) -> Series:
    how.refuse(f"the numbers of {table.name}", "characters", "max_tokens")
    keys = table.chosen(how.id_column) if how.id_column else table.find(_ID_NAMES)[:1]
    clock = table.chosen(how.time_column, [*TIME_NAMES, "ds", "t", "step"])
    columns = table.chosen(how.channels) or sorted({*table.columns} - {*label, *keys, *clock})
    cases, names = pd.factorize(table.ids(keys)) if keys else (np.arange(len(table.frame)), None)
    long = bool(cases.max() + 1 < len(cases) or (keys and clock))
    if not long and how.id_column != "none" and (clock or (label and _has_runs(table, label[0]))):
        settle = "name its cases' column in --id-column, or say --id-column none for a case a row"
        raise InputError(f"{table.name} seems to have a step in each row; {settle}")
    advice = "; --channels chooses the columns of numbers, and --text-column one of text"
    values, times = table.numbers(columns, advice), None
    if long:
        stamps = table.times(clock, cases, how.time_format).values
        order, firsts = np.lexsort((stamps, cases)), np.unique(cases, return_index=True)[1]
        edges = np.flatnonzero(np.diff(cases[order])) + 1
        steps = np.split(values[order], edges)
        times = np.split(stamps[order], edges) if clock else None
        if labels is not None:
            table.refuse(labels != labels[firsts][cases], "the label changes within a case")
            labels = labels[firsts]
    else:  # missing values at the end of a row are padding
        table.refuse((table.frame[columns] == "").all(axis=1), "this case has no values")
        steps = [row[: len(row) - np.isnan(row[::-1]).argmin()] for row in values]
    kind = {"channels" if long else "steps": columns}
    roles = table.roles(id=keys, time=clock * long, label=label, **kind)
    found = Series(steps, labels, times, regression=how.regression, name=table.name, roles=roles)
    found.columns = [table.names[i] for i in columns] if table.headings else None
    found.names = None if names is None else names.tolist()
    return found


def _has_runs(table: Table, label: int) -> bool:
    """Whether the first column goes like an id: one run of rows for each value, and one label."""
    first = table.text(next(i for i in table.columns if i != label))
    runs, pairs = np.count_nonzero(np.diff(pd.factorize(first)[0])) + 1, first + table.text(label)
    return bool(table.frame[label].nunique() < runs == pairs.nunique() <= len(first) / 3)
