"""`.npz` archives, without pickles, and the series in them."""

from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from arrayattn.training._data import Array, Series, channels_last
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import MAX_ARRAY_BYTES, check_file, check_size, refusing


def read_archive(path: Path) -> list[dict[str, Array]]:
    """The arrays of an `.npz` file by lower-case name: one set, or a training and a test set."""
    check_file(path, MAX_ARRAY_BYTES)
    with refusing(f"{path} cannot be read as a whole, unpickled .npz"), ZipFile(path) as npz:
        check_size(f"{path}, unpacked,", sum(x.file_size for x in npz.infolist()), MAX_ARRAY_BYTES)
        files = {x[:-4].lower(): npz.open(x) for x in npz.namelist() if x.endswith(".npy")}
        arrays = {k: np.lib.format.read_array(x, allow_pickle=False) for k, x in files.items()}
    ends = [""] if "x" in arrays else [end for end in ("_train", "_test") if f"x{end}" in arrays]
    if not ends:
        expected = "x and y, or x_train, y_train, x_test and y_test"
        raise InputError(f"{path} holds {', '.join(arrays) or 'nothing'}; expected {expected}")
    return [{k.removesuffix(end): x for k, x in arrays.items() if k.endswith(end)} for end in ends]


def series_in(arrays: dict[str, Array], how: Any, name: Path) -> Series:
    x, times = arrays["x"], arrays.get("times")
    if x.ndim not in (2, 3) or x.dtype.kind not in "buif" or x.size == 0:
        expected = "numbers of shape (cases, length) or (cases, length, channels)"
        raise InputError(f"{name}: x must be {expected}, got {x.dtype} of shape {x.shape}")
    x = x[..., None] if x.ndim == 2 else channels_last(x, how.channels_first)
    if (lengths := arrays.get("lengths")) is None:  # steps at the end with no value are padding
        lengths = x.shape[1] - np.isnan(x[:, ::-1]).all(axis=2).argmin(axis=1)
    whole = lengths.shape == x.shape[:1] and lengths.dtype.kind in "ui"
    if not whole or lengths.min() < 1 or lengths.max() > x.shape[1]:
        raise InputError(f"{name}: lengths must be {len(x)} integers from 1 to {x.shape[1]}")
    if times is not None and times.shape not in (x.shape[:2], x.shape[1:2]):
        raise InputError(f"{name}: times must have shape {x.shape[:2]}, got {times.shape}")
    cases = [row[:length] for row, length in zip(x, lengths, strict=True)]
    rows: Any = [] if times is None else np.broadcast_to(times, x.shape[:2])
    stamps = [row[:length] for row, length in zip(rows, lengths, strict=False)] or None
    return Series(cases, arrays.get("y"), stamps, regression=how.regression, name=str(name))
