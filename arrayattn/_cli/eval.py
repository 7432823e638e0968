"""`arrayattn eval RUN`. It prints JSON, and leaves the run folder as it is."""

import argparse
from typing import Any

from arrayattn._cli.trained import add_run_and_data, emit, open_run_and_data
from arrayattn.training._folders import as_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_and_data(parser, evaluation=True)
    parser.set_defaults(run=run)


def run(out: str | None, **options: Any) -> None:
    model, source = open_run_and_data(options, out)
    metrics = model.evaluate(source, **options)
    emit(as_json(metrics), out)
