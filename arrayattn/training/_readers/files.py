"""Opening files: size limits, text encodings, and `.npz` archives without pickles."""

import codecs
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from arrayattn.training._data import Array, Corpus, spill
from arrayattn.training._errors import InputError

GIB = 2**30
MAX_PARSED_BYTES = 2 * GIB  # .ts, CSV and TSV files
MAX_OBSERVATION_BYTES = GIB // 2  # a table of numbers takes ten times its size to parse
MAX_ARRAY_BYTES = 8 * GIB  # .npz archives and image folders, once unpacked
MAX_CORPUS_BYTES = 64 * GIB

_CHUNK = 2**20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{what} takes {size / GIB:.1f} GiB; the limit is {limit / GIB:g} GiB")


def check_file(path: Path, limit: int) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty")
    check_size(path, path.stat().st_size, limit)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, whatever its encoding, line ends and way of writing accents."""
    check_file(path, MAX_PARSED_BYTES)
    with path.open(encoding=_encoding(path)) as file:
        yield from (unicodedata.normalize("NFC", line) for line in file)


def read_corpus(path: Path) -> Corpus:
    """Map a text file as UTF-8 with plain line ends, converting it on disk if it is not."""
    check_file(path, MAX_CORPUS_BYTES)
    encoding = _encoding(path)
    if encoding == "utf-8" and not any(b"\r" in chunk for chunk in _chunks(path)):
        return Corpus(np.memmap(path, np.uint8, mode="r"), str(path))
    with path.open(encoding=encoding) as file:
        pieces = iter(lambda: file.read(_CHUNK).encode(), b"")
        return Corpus(spill((np.frombuffer(p, np.uint8) for p in pieces), np.uint8), str(path))


def read_archive(path: Path) -> list[dict[str, Array]]:
    """The arrays of an `.npz` file by lower-case name: one set, or a training and a test set."""
    check_file(path, MAX_ARRAY_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        check_size(f"{path}, unpacked,", unpacked, MAX_ARRAY_BYTES)
        with np.load(path, allow_pickle=False) as contents:
            arrays = {name.lower(): np.asarray(contents[name]) for name in contents.files}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise InputError(
            f"{path} is not a whole .npz file of plain, unpickled arrays: {error}"
        ) from error
    if "x" in arrays:
        return [arrays]
    parts = [
        {name.removesuffix(end): array for name, array in arrays.items() if name.endswith(end)}
        for end in ("_train", "_test")
        if f"x{end}" in arrays
    ]
    if not parts:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}; "
            "expected x and y, or x_train, y_train, x_test and y_test"
        )
    return parts


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), "")
    if not encoding and b"\0" in head:
        # UTF-16 without a mark: mostly-Latin text has a zero in every other byte.
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) < len(head) / 4 or min(even, odd) > len(head) / 50:
            raise InputError(
                f"{path} has NUL characters, so it is not text; "
                "unpack an archive, and save a spreadsheet as CSV"
            )
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    line = _undecodable_line(path, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8"
    partly_utf8 = any(not chunk.decode(errors="ignore").isascii() for chunk in _chunks(path))
    if encoding or partly_utf8 or _undecodable_line(path, "cp1252"):
        raise InputError(f"{path}, line {line}: not valid {encoding or 'utf-8'}; save it as UTF-8")
    warnings.warn(f"{path}, line {line}: not UTF-8, so it is read as Windows-1252", stacklevel=2)
    return "cp1252"


def _undecodable_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None
