"""Finding files, the largest that the readers take, and what a damaged one gets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from arrayattn.training._errors import InputError

GIB = 2**30
MAX_PARSED_BYTES = 2 * GIB  # .ts, CSV and TSV files
MAX_OBSERVATION_BYTES = GIB // 2  # a table of numbers takes ten times its size to parse
MAX_CASE_BYTES = GIB // 4  # one case of a .ts file, in float64
MAX_ARRAY_BYTES = 8 * GIB  # .npz archives and image folders, once unpacked
MAX_CORPUS_BYTES = 64 * GIB


def check_size(what: object, size: int, limit: int = MAX_ARRAY_BYTES) -> None:
    if size > limit:
        raise InputError(f"{what} takes {size / GIB:,.2f} GiB; the limit is {limit / GIB:g} GiB")


def check_file(path: Path, limit: int) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty")
    check_size(path, path.stat().st_size, limit)


@contextmanager
def refusing(problem: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Libraries raise a dozen kinds of error for a damaged file."""
    try:
        yield
    except kind as error:
        asked = getattr(error, "_total_size", 0)  # NumPy allocates what a header says, however wild
        if isinstance(error, InputError | MemoryError) and asked <= MAX_ARRAY_BYTES:
            raise
        raise InputError(f"{problem}: {error}") from error


def visible(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MAC")))


def files_under(path: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.resolve() in above:
        raise InputError(f"{path} is a link to a folder that holds it")
    return [file for x in visible(path) for file in files_under(x, above | {path.resolve()})]
