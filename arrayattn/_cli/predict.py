"""`arrayattn predict RUN PATH`."""

import argparse
from typing import Any

import numpy as np

from arrayattn._cli.trained import add_run_and_data, emit, open_run_and_data
from arrayattn.training._reports import as_csv


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_and_data(parser, evaluation=False)
    parser.set_defaults(run=run)


def run(out: str | None, **options: Any) -> None:
    model, source = open_run_and_data(options, out)
    cases = model._take_to_predict(source, options)
    if model.task == "text":
        # A window of the training length, which every mechanism handles well.
        tokens = model._vocabulary.encode(cases.content)[-model.settings.length :]
        table = as_csv(["token", "probability"], model.predict(model._vocabulary.decode(tokens)))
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
