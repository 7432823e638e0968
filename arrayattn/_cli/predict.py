"""`arrayattn predict RUN PATH`."""

import argparse
from typing import Any

from arrayattn._cli.trained import add_run_and_data, emit, open_run_and_data
from arrayattn.training._data.observations import spelled
from arrayattn.training._errors import InputError
from arrayattn.training._reports import as_csv


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_and_data(parser, evaluation=False)
    parser.add_argument(
        "--frequency", metavar="TEXT", help="of a forecast's dates, as in pandas: D, B, 15min, MS"
    )
    parser.set_defaults(run=run)


def run(out: str | None, frequency: str | None, **options: Any) -> None:
    model, source = open_run_and_data(options, out)
    if frequency is not None and model.task != "forecast":
        raise InputError(f"frequency is for forecasts, and this is a {model.task} model")
    cases, _ = model._take_to_predict(source, options)
    if model.task == "text":
        # A window of the training length, which every mechanism handles well.
        last_document = cases.content[cases.breaks.max(initial=0) :]
        tokens = model._vocabulary.encode(last_document)[-model.settings.length :]
        table = as_csv(["token", "probability"], model.predict(model._vocabulary.decode(tokens)))
    elif model.task == "forecast":
        forecast = model.predict(cases, frequency=frequency, **options)
        table = _forecast_table(forecast, "/".join(cases.roles.get("id", ["id"])))
    else:
        labels, probabilities = model.predict(cases)
        names = getattr(cases, "names", None) or range(1, len(labels) + 1)
        if probabilities.size:
            chances = probabilities.max(axis=1).astype(float).round(6).tolist()
            table = as_csv(
                ["case", "label", "probability"], zip(names, labels, chances, strict=True)
            )
        else:
            table = as_csv(["case", "value"], zip(names, labels, strict=True))
    emit(table, out)


def _forecast_table(forecast: Any, id_heading: str) -> str:
    """Steps are numbered where a date is unknown."""
    times = spelled(forecast.times)
    columns = [] if forecast.ids is None else [(id_heading, forecast.ids)]
    if None in times:
        columns.append(("step", forecast.steps.tolist()))
    if set(times) != {None}:
        columns.append(("time", times))
    columns += zip(forecast.targets, forecast.values.T.tolist(), strict=True)
    header, cells = zip(*columns, strict=True)
    return as_csv(header, zip(*cells, strict=True))
