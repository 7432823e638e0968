"""Text files in the encodings and line ends that people save them with."""

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes

from arrayattn.training._data import Array, Corpus, spill
from arrayattn.training._errors import InputError
from arrayattn.training._readers import limits

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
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
    if encodings == ["utf_8"] and not any("\r" in x for x in _pieces(files[0], "utf_8", "")):
        return Corpus(np.memmap(files[0], np.uint8, mode="r"), name)

    def converted() -> Iterator[Array]:
        for index, path in enumerate(files):
            for piece in map(str.encode, _pieces(path, encodings[index])):
                sizes[index] += len(piece)
                yield np.frombuffer(piece, np.uint8)

    return Corpus(spill(converted(), np.uint8), name, breaks=sizes.cumsum())


def _encoding(path: Path) -> str:
    content = np.memmap(path, np.uint8, mode="r")
    # A large file's sample ends before an ASCII byte, so as not to split a character.
    ends = (end for end in range(_SAMPLE, len(content), 4) if content[end] < 128)
    sample = content[: next(ends, None)].tobytes()
    matches = from_bytes(sample, threshold=10, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    # Valid UTF-8 comes first, since a table with a few minus signs looks tidier as Windows-1252.
    likely = (x for x in matches if x.encoding == "utf_8" or x.bom or x.chaos < 0.5)
    texts = (x for x in likely if "\0" not in str(x)[:4096])
    if (found := min(texts, key=lambda x: x.encoding != "utf_8", default=None)) is None:
        raise InputError(f"{path} is not text; unpack an archive, and save a spreadsheet as CSV")
    if found.encoding != "utf_8" and not found.bom:
        warnings.warn(f"{path} is not UTF-8, so it is read as {found.encoding}", stacklevel=2)
    return "utf_8_sig" if found.bom and found.encoding == "utf_8" else found.encoding


def _pieces(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    whole = limits.refusing(f"{path} is not {encoding} throughout; save it as UTF-8", UnicodeError)
    with whole, path.open(encoding=encoding, newline=newline) as file:
        yield from iter(lambda: file.read(_PIECE), "")
