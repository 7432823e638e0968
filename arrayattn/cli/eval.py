"""`arrayattn eval RUN`. It prints JSON, and leaves the run folder as it is."""

import argparse
from typing import Any

from arrayattn.cli.flags import add_changes
from arrayattn.cli.trained import add_data, add_run, chosen_data, emit, open_run
from arrayattn.training.folders import as_json
from arrayattn.training.runs import own_test_data


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_data(parser)
    add_changes(parser, evaluation=True)
    parser.set_defaults(run=run)


def run(folder: str, path: str | None, data: str | None, out: str | None, **options: Any) -> None:
    model, source = open_run(folder, options, out=out), chosen_data(path, data)
    metrics = model.evaluate(source or own_test_data(folder, model), **options)
    emit(as_json(metrics), out)
