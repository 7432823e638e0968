"""The `.ts` format of the UEA and UCR archives: `@` tags, then one case a line."""

import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from arrayattn.training._data import Array, Series
from arrayattn.training._errors import InputError
from arrayattn.training._readers.cells import MISSING, numbered, parse_numbers, refuse
from arrayattn.training._readers.limits import MAX_CASE_BYTES, check_size
from arrayattn.training._readers.text import read_text
from arrayattn.training._readers.times import parse_times

_FLAGS = ("timestamps", "missing", "univariate", "equallength", "classlabel", "targetlabel")
_COUNTS = ("dimensions", "serieslength")  # some writers put 0 or -1 for "varies"
_OTHER_SPELLINGS = {"dimension": "dimensions", "classlabels": "classlabel"}
_STAMPED_FIELD = re.compile(r"((?:\([^()]*\)|[^:])*+):")  # a colon within brackets is a clock's
_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)\s*(?:,|$|(?=:))")


def read_tagged(path: Path) -> tuple[dict[str, Any], Any]:
    """The tags, and the lines after @data."""
    lines = numbered(read_text(path).split("\n"), f"{path}, line").str.strip()
    lines = lines[~lines.str.match("[#%]|$")]
    ends = np.flatnonzero(lines.iloc[:-1].str.match(r"(?i)@\s*data(?!\S)"))
    if not len(ends):
        raise InputError(f"{path} has no @data line with series after it, as {path.suffix} needs")
    titles = lines.str.startswith("@").argmax()
    return _tags(lines.iloc[titles : ends[0]]), lines.iloc[ends[0] + 1 :]


def read_ts(path: Path, regression: bool | None = None) -> Series:
    tags, lines = read_tagged(path)
    targets, stamped = tags.get("targetlabel") == "true", tags.get("timestamps") == "true"
    if targets and regression is False:
        raise InputError(f"{path} has regression targets, and a classifier needs class labels")
    labelled, regression = targets or tags.get("classlabel") == "true", targets or regression
    # All the times of a file are parsed together, in one format.
    cells = lines.str.findall(_PAIR).explode().dropna().str[0] if stamped else lines.head(0)
    parsed: Any = parse_times(cells, cells.index.to_numpy()).values if len(cells) else []
    moments, cases, labels, times = dict(zip(cells, parsed, strict=True)), [], [], []
    entries = []  # a case stays a shape and its given values until all are known to fit
    for number, line in lines.items():
        where = f"{path}, line {number}"
        if line.startswith("(") != stamped and not line.startswith(":"):
            raise InputError(f"{where}: this case contradicts @timeStamps {str(stamped).lower()}")
        fields = _STAMPED_FIELD.findall(f"{line}:") if stamped else line.split(":")
        label = fields.pop().strip() if labelled else None
        if labelled and not (fields and label):
            raise InputError(f"{where}: the header promises a label, but this case has none")
        if stamped:
            columns, steps, stamps = _stamped(fields, moments, where)
            times.append(stamps)
        else:  # a dimension that ends early is missing from there on
            columns = [field.split(",") for field in fields]
            steps = [slice(len(column)) for column in columns]
        length = len(stamps) if stamped else max(map(len, columns))
        # Ragged dimensions can make a short line stand for a vast array.
        check_size(f"{where}: this case", 8 * length * len(columns), MAX_CASE_BYTES)
        cases.append(np.broadcast_to(np.nan, (length, len(columns))))
        entries.append((steps, [parse_values(column, tags, where) for column in columns]))
        labels += [parse_values([label], tags, where) if regression else label] if label else []
        lengths = {length, len(cases[0]), *([] if stamped else map(len, columns))}
        if problem := _contradiction(tags, cases[-1], cases[0], sorted(lengths), label):
            raise InputError(f"{where}: {problem}")
    check_size(f"{path}, as float64,", sum(case.nbytes for case in cases))
    filled = (_filled(case, *own) for case, own in zip(cases, entries, strict=True))
    return Series(filled, labels or None, times or None, regression=regression, name=str(path))


def _filled(blank: Array, steps: list[Any], columns: list[Array]) -> Array:
    case = blank.copy()
    for channel, column in enumerate(columns):
        case[steps[channel], channel] = column
    return case


def _tags(lines: Any) -> dict[str, Any]:
    """Each one's first word, in lower case; and lists of all attributes and classes."""
    refuse(lines, ~lines.str.startswith("@"), "expected a tag, or @data before the first case")
    words = lines.str.extract(r"@\s*(\S*)\s*(\S*)(.*)")
    names, values = words[0].str.lower().replace(_OTHER_SPELLINGS), words[1].str.lower()
    flags, counts = values[names.isin(_FLAGS)], values[names.isin(_COUNTS)]
    refuse(flags, ~flags.isin(["true", "false"]), "expected true or false, got {}")
    refuse(counts, ~counts.str.fullmatch(r"-?\d{1,18}"), "expected a whole number, got {}")
    classes = "".join(words[2][names == "classlabel"].tail(1)).split()
    attributes = values[names == "attribute"].tolist()
    return dict(zip(names, values, strict=True), attributes=attributes, classes=classes)


def _contradiction(tags: Any, case: Array, first: Array, lengths: list[int], label: Any) -> str:
    (length, channels), classes = case.shape, tags["classes"] or [label]
    if tags.get("univariate") == "true" and channels > 1:
        return f"@univariate is true, but this case has {channels} dimensions"
    if 0 < int(tags.get("dimensions", 0)) != channels:
        return f"@dimensions is {tags['dimensions']}, but this case has {channels}"
    if channels != first.shape[1]:
        return f"this case has {channels} dimensions, and the first has {first.shape[1]}"
    if tags.get("equallength") != "false" and 0 < int(tags.get("serieslength", 0)) != length:
        return f"@seriesLength is {tags['serieslength']}, but this case has {length}"
    if tags.get("equallength") == "true" and lengths[1:]:
        return f"@equalLength is true, but the lengths {lengths} occur"
    return "" if label in classes else f"the label {label!r} is not in @classLabel's {classes}"


def parse_values(cells: list[str], tags: dict[str, Any], where: str) -> Array:
    cells = ["nan" if cell.lower() in MISSING else cell for cell in map(str.strip, cells)]
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([np.inf])
    values = parse_numbers(numbered(cells, f"{where}, value")) if np.isinf(values).any() else values
    if tags.get("missing") == "false" and np.isnan(values).any():
        raise InputError(f"{where}: @missing is false, but this case has a missing value")
    return values


def _stamped(fields: list[str], moments: Any, where: str) -> Any:
    """By dimension, the values and their steps; and the steps' times. A repeat is another step."""
    pairs = [_PAIR.findall(field) for field in fields]
    if not any(pairs) or any(_PAIR.sub("", field).strip() for field in fields):
        raise InputError(f"{where}: expected (time,value) pairs separated by commas")
    repeats: Any = defaultdict(itertools.count)
    keys = [[(t := moments[x], next(repeats[i, t])) for x, _ in own] for i, own in enumerate(pairs)]
    steps = {key: step for step, key in enumerate(sorted(set().union(*keys)))}
    values, times = [[x for _, x in own] for own in pairs], np.array([time for time, _ in steps])
    return values, [[steps[key] for key in own] for own in keys], times
