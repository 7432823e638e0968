"""`arrayattn predict RUN PATH`."""

import argparse
from typing import Any

from arrayattn._cli.trained import add_run_and_data, emit, open_run_and_data
from arrayattn.training._reports import as_csv


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_and_data(parser, evaluation=False)
    parser.add_argument(
        "--frequency",
        default=argparse.SUPPRESS,
        metavar="TEXT",
        help="of a forecast's dates, as in pandas: D, B, 15min, MS",
    )
    parser.set_defaults(run=run)


def run(out: str | None, **options: Any) -> None:
    model, source = open_run_and_data(options, out)
    header, columns = zip(*model._predicted_columns(source, **options), strict=True)
    emit(as_csv(header, zip(*columns, strict=True)), out)
