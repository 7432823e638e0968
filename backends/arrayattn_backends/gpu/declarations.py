"""A kernel's arguments, in the short form from which its struct `Call` is generated."""

import re
from typing import NamedTuple


class Member(NamedTuple):
    type: str
    name: str
    size: int | None  # of an array of numbers, or of threadgroup memory
    optional: bool  # an input that may be None; `has_<name>` tells
    strided: bool  # an input that is read where it lies


def members(text: str) -> list[Member]:
    """From "float a, b[2]; int c?, d*", where ? marks an optional input and * a strided one."""
    found = []
    for declaration in filter(str.strip, text.split(";")):
        kind, names = declaration.split(maxsplit=1)
        for name, size, optional, strided in re.findall(r"(\w+)(?:\[(\d+)\])?(\??)(\*?)", names):
            found.append(
                Member(kind, name, int(size) if size else None, *map(bool, (optional, strided)))
            )
    return found


def enum(**values: int) -> str:
    return f"enum {{ {', '.join(f'{name} = {int(x)}' for name, x in values.items())} }};\n"
