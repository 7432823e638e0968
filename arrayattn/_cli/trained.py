"""What `eval`, `predict` and `generate` share: a run folder in, and text out."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from arrayattn._cli.flags import add_changes, add_fields
from arrayattn.training import InputError, load
from arrayattn.training._folders import write_atomically
from arrayattn.training._loading import own_test_data
from arrayattn.training._settings import Runtime

_RUNTIME = ("plugin", "device", "impl")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a folder that `arrayattn train` wrote")
    add_fields(parser, "running", Runtime, _RUNTIME, after_path=True)


def add_run_and_data(parser: argparse.ArgumentParser, *, evaluation: bool) -> None:
    add_run(parser)
    path = parser.add_argument("path", metavar="[PATH]", help="if not the run's own test data")
    path.required = False  # with nargs="?", it could not follow a flag
    parser.add_argument(
        "--data", "--test", action="append", metavar="PATH", help="the same; it may be repeated"
    )
    parser.add_argument("--out", metavar="FILE", help="a new file, in place of standard output")
    add_changes(parser, evaluation=evaluation)


def open_run(options: dict[str, Any]) -> Any:
    """The model. This takes `add_run`'s options out of `options`."""
    folder = options.pop("folder")
    model = load(folder, **{name: options.pop(name) for name in _RUNTIME if name in options})
    if not model.metrics:
        warnings.warn(f"{folder} is unfinished, so this is its last checkpoint", stacklevel=1)
    return model


def open_run_and_data(options: dict[str, Any], out: str | None) -> tuple[Any, Any]:
    """Likewise, with the path or the data to use it on."""
    folder, path, data = options["folder"], options.pop("path"), options.pop("data")
    if path and data:
        raise InputError(f"give one path, not both {path} and {data[0]}")
    if out and Path(out).exists():
        raise InputError(f"{out} already exists; --out needs a new file")
    if out and not Path(out).parent.is_dir():
        raise InputError(f"there is no folder {Path(out).parent} for --out")
    model = open_run(options)
    return model, path or data or own_test_data(folder, model, **options)


def emit(text: str, out: str | None) -> None:
    if out:
        write_atomically(Path(out), text)
    else:
        sys.stdout.write(text)
