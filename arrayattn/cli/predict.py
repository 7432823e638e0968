"""`arrayattn predict RUN PATH`."""

import argparse
from typing import Any

import numpy as np

from arrayattn.cli.flags import add_changes
from arrayattn.cli.trained import add_data, add_run, chosen_data, emit, open_run
from arrayattn.training.reports import as_csv
from arrayattn.training.runs import own_test_data


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_data(parser)
    add_changes(parser, evaluation=False)
    parser.set_defaults(run=run)


def run(folder: str, path: str | None, data: str | None, out: str | None, **options: Any) -> None:
    model, source = open_run(folder, options, out=out), chosen_data(path, data)
    cases = model._take_to_predict(source or own_test_data(folder, model), options)
    if model.task == "text":
        # A window of the training length, which every mechanism handles well.
        tokens = model.vocabulary.encode(cases.content)[-model.settings.length :]
        table = as_csv(["token", "probability"], model.predict(model.vocabulary.decode(tokens)))
    elif model.task == "forecast":
        times, values = model.predict(cases)
        stamps = np.datetime_as_string(times, "auto") if model.preparation.dated else times
        rows = ([time, *row] for time, row in zip(stamps.tolist(), values.tolist(), strict=True))
        table = as_csv(["time", *model.preparation.channels], rows)
    else:
        labels, probabilities = model.predict(cases)
        names = getattr(cases, "names", None) or range(1, len(labels) + 1)
        chances = probabilities.max(axis=1).astype(float).round(6).tolist()
        table = as_csv(["case", "label", "probability"], zip(names, labels, chances, strict=True))
    emit(table, out)
