"""`.npz` archives, without pickles."""

import math
import zipfile
from pathlib import Path

from numpy.lib import format as npy

from arrayattn.training._data import Array
from arrayattn.training._errors import InputError
from arrayattn.training._readers.limits import MAX_ARRAY_BYTES, check_file, check_size


def read_archive(path: Path) -> list[dict[str, Array]]:
    """The arrays of an `.npz` file by lower-case name: one set, or a training and a test set."""
    check_file(path, MAX_ARRAY_BYTES)
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                unpacked = sum(member.file_size for member in members)
                check_size(f"{path}, unpacked,", unpacked, MAX_ARRAY_BYTES)
                arrays = {
                    member.filename.lower().removesuffix(".npy"): _array(archive, member)
                    for member in members
                    if member.filename.endswith(".npy")
                }
        except (InputError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy raise a dozen kinds for a damaged file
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


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        # NumPy allocates whatever the header asks for, before it reads.
        short = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"{member.filename} is too short for its shape, {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
