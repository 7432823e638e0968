"""The `arrayattn` command. Only the chosen command's module is imported, so `info` needs no extra.

A command's module has `configure(parser)`, which adds its arguments and sets `run`.
"""

import argparse
import errno
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from arrayattn import __version__
from arrayattn._support.optional import MissingExtraError, needs_extra
from arrayattn._support.terminal import printable

_COMMANDS = {
    "info": "list the backends, devices and kernels found",
    "demo": "run every mechanism and a new rule, then train two small language models",
    "train": "train a Transformer on text, series, a forecast, images or recall",
    "compare": "train with several mechanisms and seeds, and tabulate the results",
    "eval": "score a trained model",
    "predict": "write a trained model's predictions as CSV",
    "generate": "sample text from a trained language model",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="arrayattn",
        description="Attention mechanisms with a theory behind them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"arrayattn {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _prepare_output()
    expected: tuple[type[Exception], ...] = (MissingExtraError, OSError, MemoryError)
    try:
        for name, summary in _COMMANDS.items():
            command = commands.add_parser(
                name, help=summary, description=summary, allow_abbrev=False
            )
            if arguments[:1] == [name]:
                with needs_extra("train"):
                    if name != "info":
                        from arrayattn.training import InputError, TrainingError

                        expected += (InputError, TrainingError)
                    importlib.import_module(f"{__name__}.{name}").configure(command)
        options = vars(parser.parse_args(arguments or ["--help"]))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return options.pop("run")(**options) or 0
    except expected as error:
        if _is_broken_pipe(error):  # as in `arrayattn predict RUN | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        _say(f"error: {str(error) or 'out of memory'}", *getattr(error, "__notes__", []))
        return 1
    except KeyboardInterrupt as interruption:
        _say("interrupted", *getattr(interruption, "__notes__", []))
        return 130


def _prepare_output() -> None:
    # Windows would write a file or a pipe in its old code page, which lacks most letters.
    encoding = "utf-8" if os.name == "nt" and not os.environ.get("PYTHONIOENCODING") else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a label may not fit the terminal's encoding
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def _is_broken_pipe(error: Exception) -> bool:
    if os.name == "nt" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None  # its name for one, and for a bad file name too
    return isinstance(error, BrokenPipeError)


def _say(*parts: str) -> None:
    print(f"arrayattn: {printable('; '.join(parts))}", file=sys.stderr)
