"""The `.ts` format of the UEA and UCR archives: `@` tags, then one case a line."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from arrayattn.training._data import Array, Series
from arrayattn.training._errors import InputError
from arrayattn.training._readers.cells import MISSING, parse_numbers
from arrayattn.training._readers.limits import MAX_CASE_BYTES, check_size
from arrayattn.training._readers.text import read_text
from arrayattn.training._readers.times import parse_times

_FLAGS = ("timestamps", "missing", "univariate", "equallength", "classlabel", "targetlabel")
_OTHER_SPELLINGS = {"dimension": "dimensions", "classlabels": "classlabel"}
_STAMPED_FIELD = re.compile(r"((?:\([^()]*\)|[^:])*+):")  # a colon within brackets is a clock's
_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)\s*(?:,|$|(?=:))")


def read_tagged(path: Path) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """The tags, and the lines after @data, each with its place."""
    numbered = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    lines = ((f"{path}, line {n}", line) for n, line in numbered if line and line[0] not in "#%")
    return _tags(path, lines), list(lines)


def read_ts(path: Path, regression: bool | None = None) -> Series:
    tags, rows = read_tagged(path)
    targets, stamped = tags.get("targetlabel"), tags.get("timestamps", False)
    if targets and regression is False:
        raise InputError(f"{path} has regression targets, and a classifier needs class labels")
    labelled, regression = targets or tags.get("classlabel"), targets or regression
    # All the times of a file are parsed together, in one format.
    found = [(n, x) for n, (_, line) in enumerate(rows * stamped) for x, _ in _PAIR.findall(line)]
    owners, cells = np.array([n for n, _ in found]), [x for _, x in found]
    parsed: Any = parse_times(cells, lambda i: rows[owners[i]][0], owners).values if cells else []
    moments, cases, labels, times = dict(zip(cells, parsed, strict=True)), [], [], []
    for where, line in rows:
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
        cases.append(np.full((length, len(columns)), np.nan))
        for channel, column in enumerate(columns):
            cases[-1][steps[channel], channel] = parse_values(column, tags, where)
        labels += [parse_values([label], tags, where) if regression else label] if label else []
        lengths = {length, len(cases[0]), *([] if stamped else map(len, columns))}
        if problem := _contradiction(tags, cases[-1], cases[0], sorted(lengths), label):
            raise InputError(f"{where}: {problem}")
    return Series(cases, labels or None, times or None, regression=regression, name=str(path))


def _tags(path: Path, lines: Iterator[tuple[str, str]]) -> dict[str, Any]:
    tags: dict[str, Any] = {"attributes": []}
    for where, line in itertools.dropwhile(lambda title: title[1][0] != "@", lines):
        if line[0] != "@":
            raise InputError(f"{where}: expected a tag, or @data before the first case")
        tag, value, *_ = [*line[1:].lower().split(), "", ""]
        if (tag := _OTHER_SPELLINGS.get(tag, tag)) == "data":
            return tags
        if tag in _FLAGS:
            if value not in ("true", "false"):
                raise InputError(f"{where}: @{tag} must be true or false, got {value!r}")
            tags[tag], tags[f"{tag} words"] = value == "true", line[1:].split()[2:]
        elif tag in ("dimensions", "serieslength"):
            if not re.fullmatch(r"-?\d{1,18}", value):
                raise InputError(f"{where}: @{tag} must be a whole number, got {value!r}")
            if int(value) > 0:  # some writers put 0 or -1 for "varies"
                tags[tag] = int(value)
        elif tag == "attribute":
            tags["attributes"].append(value)
        elif tag == "frequency":
            tags[tag] = value
    raise InputError(f"{path} has no @data line, so it is not a {path.suffix} file")


def _contradiction(tags: Any, case: Array, first: Array, lengths: list[int], label: Any) -> str:
    (length, channels), classes = case.shape, tags.get("classlabel words") or [label]
    if tags.get("univariate") and channels > 1:
        return f"@univariate is true, but this case has {channels} dimensions"
    if tags.get("dimensions", channels) != channels:
        return f"@dimensions is {tags['dimensions']}, but this case has {channels}"
    if channels != first.shape[1]:
        return f"this case has {channels} dimensions, and the first has {first.shape[1]}"
    if tags.get("equallength", True) and tags.get("serieslength", length) != length:
        return f"@seriesLength is {tags['serieslength']}, but this case has {length}"
    if tags.get("equallength") and lengths[1:]:
        return f"@equalLength is true, but the lengths {lengths} occur"
    return "" if label in classes else f"the label {label!r} is not in @classLabel's {classes}"


def parse_values(cells: list[str], tags: dict[str, Any], where: str) -> Array:
    cells = ["nan" if cell.lower() in MISSING else cell for cell in map(str.strip, cells)]
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([np.inf])
    values = parse_numbers(cells, lambda _: where) if np.isinf(values).any() else values
    if tags.get("missing") is False and np.isnan(values).any():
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
