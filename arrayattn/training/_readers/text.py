"""Text files in the encodings and line ends that people save them with."""

import codecs
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from arrayattn.training._data import Corpus, spill
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import MAX_CORPUS_BYTES, MAX_PARSED_BYTES, check_file

_CHUNK = 2**20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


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
