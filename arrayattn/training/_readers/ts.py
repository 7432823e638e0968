"""The `.ts` format of the UEA and UCR archives: `@` tags, then one case a line."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from arrayattn.training._data import Array, Series
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import MAX_CASE_BYTES, check_size
from arrayattn.training._readers.numbers import parse_numbers
from arrayattn.training._readers.text import read_lines
from arrayattn.training._readers.times import parse_times

_FLAGS = ("timestamps", "missing", "univariate", "equallength", "classlabel", "targetlabel")
_COUNTS = ("dimensions", "serieslength")
_OTHER_SPELLINGS = {"dimension": "dimensions", "classlabels": "classlabel"}
_STAMPED_FIELD = re.compile(r"((?:\([^()]*\)|[^:])*+):")  # a colon within brackets is a clock's
_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)\s*(?:,|$)")


class _Header:
    def __init__(self, path: Path, lines: Iterator[tuple[str, str]]) -> None:
        self.flags: dict[str, bool] = {}
        self.counts: dict[str, int] = {}
        self.classes: list[str] = []
        started = False
        for where, line in lines:
            if not line.startswith("@"):
                if started:
                    raise InputError(f"{where}: expected a tag, or @data before the first case")
                continue  # a title
            started = True
            tag, *words = line[1:].split() or [""]
            if tag.lower() == "data":
                return
            self._add(_OTHER_SPELLINGS.get(tag.lower(), tag.lower()), words, where)
        raise InputError(f"{path} has no @data line, so it is not a .ts file")

    def _add(self, tag: str, words: list[str], where: str) -> None:
        value = words[0].lower() if words else ""
        if tag in _FLAGS:
            if value not in ("true", "false"):
                raise InputError(f"{where}: @{tag} must be true or false, got {value!r}")
            self.flags[tag] = value == "true"
        elif tag in _COUNTS:
            if not re.fullmatch(r"-?\d{1,18}", value):
                raise InputError(f"{where}: @{tag} must be a whole number, got {value!r}")
            if int(value) > 0:  # some writers put 0 or -1 for "varies"
                self.counts[tag] = int(value)
        if tag == "classlabel":
            self.classes = words[1:]
        if tag == "targetlabel" and self.flags[tag]:
            raise InputError(
                f"{where}: @targetLabel marks regression targets, and a classifier needs class "
                "labels"
            )

    def check(self, case: Array, first: Array, label: str | None, where: str) -> None:
        length, channels = case.shape
        if self.flags.get("univariate") and channels > 1:
            problem = f"@univariate is true, but this case has {channels} dimensions"
        elif self.counts.get("dimensions", channels) != channels:
            problem = f"@dimensions is {self.counts['dimensions']}, but this case has {channels}"
        elif channels != first.shape[1]:
            problem = f"this case has {channels} dimensions, and the first has {first.shape[1]}"
        elif self._equal_length and self.counts.get("serieslength", length) != length:
            problem = f"@seriesLength is {self.counts['serieslength']}, but this case has {length}"
        elif self.flags.get("equallength") and length != len(first):
            problem = f"@equalLength is true, but the lengths {len(first)} and {length} both occur"
        elif self.classes and label not in self.classes:
            problem = f"the label {label!r} is not among those of @classLabel, {self.classes}"
        else:
            return
        raise InputError(f"{where}: {problem}")

    @property
    def _equal_length(self) -> bool:
        return self.flags.get("equallength", True)


def read_ts(path: Path) -> Series:
    stripped = ((f"{path}, line {n}", line.strip()) for n, line in enumerate(read_lines(path), 1))
    lines = ((where, line) for where, line in stripped if line and line[0] not in "#%")
    header = _Header(path, lines)
    labelled = header.flags.get("classlabel", False)
    stamped = header.flags.get("timestamps", False)
    cases: list[Array] = []
    labels, times = [], []
    for where, line in lines:
        if line.startswith("(") != stamped and not line.startswith(":"):
            raise InputError(f"{where}: this case contradicts @timeStamps {str(stamped).lower()}")
        fields = _STAMPED_FIELD.findall(f"{line}:") if stamped else line.split(":")
        label = fields.pop().strip() if labelled else None
        if labelled and not (fields and label):
            raise InputError(f"{where}: @classLabel is true, but this case has no label")
        if stamped:
            case, case_times = _stamped_case(fields, header, where)
            times.append(case_times)
        else:
            case = _plain_case(fields, header, where)
        cases.append(case)
        labels.append(label or "")
        header.check(case, cases[0], label, where)
    return Series(cases, labels if labelled else None, times if stamped else None, name=str(path))


def _values(cells: list[str], header: _Header, where: str) -> Array:
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([np.nan])
    if not np.isfinite(values).all():
        values = parse_numbers([cell.strip() for cell in cells], ".", lambda _: where)
    if header.flags.get("missing") is False and np.isnan(values).any():
        raise InputError(f"{where}: @missing is false, but this case has a missing value")
    return values


def _blank_case(length: int, channels: int, where: str) -> Array:
    # Ragged dimensions can make a short line stand for a vast array.
    check_size(f"{where}: this case", 8 * length * channels, MAX_CASE_BYTES)
    return np.full((length, channels), np.nan)


def _plain_case(fields: list[str], header: _Header, where: str) -> Array:
    """A dimension that ends early counts as missing from there on."""
    columns = [_values(field.split(","), header, where) for field in fields]
    lengths = sorted({len(column) for column in columns})
    if len(lengths) > 1 and header.flags.get("equallength"):
        raise InputError(f"{where}: @equalLength is true, but dimensions have lengths {lengths}")
    case = _blank_case(lengths[-1], len(columns), where)
    for channel, column in enumerate(columns):
        case[: len(column), channel] = column
    return case


def _stamped_case(fields: list[str], header: _Header, where: str) -> tuple[Array, Array]:
    """One step for each time of any dimension; the other dimensions are missing there."""
    pairs: list[tuple[int, str, str]] = []
    for channel, field in enumerate(fields):
        if _PAIR.sub("", field).strip():
            raise InputError(f"{where}: expected (time,value) pairs separated by commas")
        pairs += [(channel, time.strip(), value) for time, value in _PAIR.findall(field)]
    if not pairs:
        raise InputError(f"{where}: this case has no values")
    times = parse_times([time for _, time, _ in pairs], lambda _: where)
    values = _values([value for _, _, value in pairs], header, where)
    seen: Counter[tuple[int, object]] = Counter()
    keys = []
    for (channel, _, _), time in zip(pairs, times, strict=True):
        keys.append((time, seen[channel, time]))  # a repeated time is another step
        seen[channel, time] += 1
    steps = {key: step for step, key in enumerate(sorted(set(keys)))}
    case = _blank_case(len(steps), len(fields), where)
    case[[steps[key] for key in keys], [channel for channel, _, _ in pairs]] = values
    return case, np.array([time for time, _ in steps])
