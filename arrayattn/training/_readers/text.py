"""Text files in the encodings and line ends that people save them with."""

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet
import numpy as np

from arrayattn.training._data import Array, Corpus, spill
from arrayattn.training._errors import InputError
from arrayattn.training._readers import limits

_UNMARKED = ["utf-16-le", "utf-16-be", "windows-1252"]
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", *_UNMARKED]
_SAMPLE, _PIECE = 2**26, 2**20


def read_text(path: Path) -> str:
    """With plain line ends, and one way of writing accents."""
    limits.check_file(path, limits.MAX_PARSED_BYTES)
    text = unicodedata.normalize("NFC", "".join(_pieces(path, _encoding(path))))
    if "\0" in text:
        raise InputError(f"{path} has NUL characters, so it is not text")
    return text


def read_corpus(paths: Sequence[Path], name: str) -> Corpus:
    """Map files and folders as UTF-8 with plain line ends, converting them on disk if need be."""
    for path in (path for path in paths if not path.is_dir()):
        limits.check_file(path, limits.MAX_CORPUS_BYTES)
    found = (file for path in paths for file in limits.files_under(path))
    if not (files := [file for file in found if file.stat().st_size]):
        raise InputError(f"{name} holds no text")
    limits.check_size(name, sum(path.stat().st_size for path in files), limits.MAX_CORPUS_BYTES)
    encodings, sizes = list(map(_encoding, files)), np.zeros(len(files), np.int64)
    if encodings == ["utf-8"] and not any("\r" in x for x in _pieces(files[0], "utf-8", "")):
        return Corpus(np.memmap(files[0], np.uint8, mode="r"), name)

    def converted() -> Iterator[Array]:
        for index, path in enumerate(files):
            for piece in map(str.encode, _pieces(path, encodings[index])):
                sizes[index] += len(piece)
                yield np.frombuffer(piece, np.uint8)

    return Corpus(spill(converted(), np.uint8), name, breaks=sizes.cumsum())


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE)
    found = chardet.detect(sample, max_bytes=_SAMPLE, include_encodings=_ENCODINGS)
    encoding = (found["encoding"] or "ascii").lower().replace("ascii", "utf-8")
    if encoding in _UNMARKED:
        warnings.warn(f"{path} is not UTF-8, so it is read as {encoding}", stacklevel=2)
    return encoding


def _pieces(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    problem = f"{path} is not text; unpack an archive, and save anything else as UTF-8 text or CSV"
    with (
        limits.refusing(problem, UnicodeError),
        path.open(encoding=encoding, newline=newline) as file,
    ):
        if "\0" in (start := file.read(4096)):
            raise InputError(problem)
        yield start
        yield from iter(lambda: file.read(_PIECE), "")
