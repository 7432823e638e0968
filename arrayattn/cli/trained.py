"""What `eval`, `predict` and `generate` share: a run folder in, and text out."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from arrayattn.cli.flags import add_fields
from arrayattn.training import InputError, load
from arrayattn.training.folders import write_atomically
from arrayattn.training.settings import Runtime

_RUNTIME = ("device", "impl")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument("folder", metavar="RUN", help="a folder that `arrayattn train` wrote")
    add_fields(parser, "running", Runtime, _RUNTIME)


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="PATH", help="if not the run's own test data")
    parser.add_argument("--data", "--test", metavar="PATH", help="the same")
    parser.add_argument("--out", metavar="FILE", help="a new file, in place of standard output")


def chosen_data(path: str | None, data: str | None) -> str | None:
    if path and data:
        raise InputError(f"give one path, not both {path} and {data}")
    return path or data


def open_run(folder: str, options: dict[str, Any], *, out: str | None = None) -> Any:
    """Takes the options that loading needs out of `options`."""
    if out and Path(out).exists():
        raise InputError(f"{out} already exists; --out needs a new file")
    model = load(folder, **{name: options.pop(name) for name in _RUNTIME if name in options})
    if not model.metrics:
        warnings.warn(f"{folder} is unfinished, so this is its last checkpoint", stacklevel=1)
    return model


def emit(text: str, out: str | None) -> None:
    if out:
        write_atomically(Path(out), text)
    else:
        sys.stdout.write(text)
