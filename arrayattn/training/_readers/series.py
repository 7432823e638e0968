"""Labelled sequences: `.ts` files, `.npz` archives, and tables of token sequences."""

import re
from pathlib import Path

import numpy as np

from arrayattn.training._data import Array, Series
from arrayattn.training._errors import InputError
from arrayattn.training._readers.archives import read_archive
from arrayattn.training._readers.numbers import is_number
from arrayattn.training._readers.tables import Table, read_table
from arrayattn.training._readers.ts import read_ts

_LABEL_NAMES = ("label", "labels", "target", "class", "category", "y")
_TEXT_NAMES = ("source", "text", "sequence", "tokens", "sentence", "input", "x")
_LISTOPS_OPERATOR = re.compile(r"\[(MAX|MIN|MED|SM)\b")
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)([.,]0*)?([eE]\+?0+)?")


def read_series(
    path: Path,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    characters: bool = False,
    channels_first: bool = False,
    needs_labels: bool = True,
) -> list[Series]:
    """The file's one set of cases, or its training and test sets."""
    suffix = path.suffix.lower()
    if suffix not in (".ts", ".npz", ".csv", ".tsv", ".txt"):
        raise InputError(f"{path}: expected a .ts, .npz, .csv or .tsv file")
    if suffix in (".ts", ".npz") and (text_column or label_column or characters):
        raise InputError(f"{path}: text_column, label_column and characters are for CSV and TSV")
    if suffix != ".npz" and channels_first:
        raise InputError(f"{path}: channels_first is for .npz files")
    if suffix == ".ts":
        return [read_ts(path)]
    if suffix == ".npz":
        return [_from_arrays(part, channels_first, str(path)) for part in read_archive(path)]
    table = read_table(path)
    if label_column and not needs_labels and not table.find([label_column]):
        label_column = None
    return [_from_table(table, text_column, label_column, characters)]


def _from_arrays(arrays: dict[str, Array], channels_first: bool, name: str) -> Series:
    x, times = arrays["x"], arrays.get("times")
    if x.ndim not in (2, 3) or x.dtype.kind not in "buif" or x.size == 0:
        raise InputError(
            f"{name}: x must be numbers of shape (cases, length) or (cases, length, channels), "
            f"got {x.dtype} of shape {x.shape}"
        )
    x = x[..., None] if x.ndim == 2 else x.swapaxes(1, 2) if channels_first else x
    if "lengths" in arrays:
        lengths = arrays["lengths"]
        whole = lengths.shape == x.shape[:1] and lengths.dtype.kind in "ui"
        if not whole or lengths.min() < 1 or lengths.max() > x.shape[1]:
            raise InputError(f"{name}: lengths must be {len(x)} integers from 1 to {x.shape[1]}")
    else:  # steps at the end with no value at all are padding
        lengths = x.shape[1] - np.argmin(np.isnan(x[:, ::-1]).all(axis=2), axis=1)
    if times is not None and times.shape not in (x.shape[:2], x.shape[1:2]):
        raise InputError(f"{name}: times must have shape {x.shape[:2]}, got {times.shape}")

    def trimmed(rows: Array) -> list[Array]:
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    stamps = None if times is None else trimmed(np.broadcast_to(times, x.shape[:2]))
    return Series(trimmed(x), arrays.get("y"), stamps, name=name)


def _from_table(
    table: Table, text_column: str | None, label_column: str | None, characters: bool
) -> Series:
    text, label, headed = _columns(table, text_column, label_column)
    rows = table.body(headed=headed)
    for row in rows:
        if not row.cells[text] or (label is not None and not row.cells[label]):
            raise InputError(f"{table.where(row)}: the sequence or its label is empty")
    labels = None if label is None else _labels([row.cells[label] for row in rows], table.path)
    arena = bool(table.find(["source"]))

    def tokens(cell: str) -> list[str]:
        # Long Range Arena's ListOps wraps each step in round brackets, which the task leaves out.
        skipped = ("(", ")") if arena and _LISTOPS_OPERATOR.search(cell) else ()
        return list(cell) if characters else [word for word in cell.split() if word not in skipped]

    return Series((tokens(row.cells[text]) for row in rows), labels, name=str(table.path))


def _columns(
    table: Table, text_column: str | None, label_column: str | None
) -> tuple[int, int | None, bool]:
    """The columns of the sequences and the labels, and whether the first row is a header."""
    first = table.rows[0]
    texts = [table.column(text_column)] if text_column else table.find(_TEXT_NAMES)
    labels = [table.column(label_column)] if label_column else table.find(_LABEL_NAMES)
    width = len(first.cells)
    if width == 1 and not labels:
        return 0, None, bool(texts)
    # The first row is a case if its second cell comes again, as labels do.
    named = label_column or text_column or (texts and labels)
    if width == 2 and not named and any(row.cells[1] == first.cells[1] for row in table.rows[1:]):
        return 0, 1, False
    if width == 2 and len(labels) == 1:
        texts = [1 - labels[0]]
    if len(texts) == 1 and len(labels) <= 1:
        return texts[0], labels[0] if labels else None, True
    raise InputError(
        f"{table.where(first)}: cannot tell which of {[cell[:30] for cell in first.cells[:8]]} "
        "hold the sequence and the label; head them 'sequence' and 'label', or name them with "
        "--text-column and --label-column"
    )


def _labels(cells: list[str], path: Path) -> list[str]:
    """As written, except that a spreadsheet's 3.0 is 3."""
    distinct = set(cells)
    if not all(map(is_number, distinct)):
        return cells
    whole = {cell: match[1] for cell in distinct if (match := _WHOLE_NUMBER.fullmatch(cell))}
    if len(whole) < len(distinct) and len(distinct) > len(cells) / 2:
        raise InputError(
            f"{path} has regression targets, such as {min(distinct - set(whole))}, "
            "and a classifier needs class labels"
        )
    return [whole.get(cell, cell) for cell in cells]
