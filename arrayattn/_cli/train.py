"""`arrayattn train TASK`."""

import argparse
from typing import Any

from arrayattn._cli.flags import data_suffix, task_parsers
from arrayattn._support.terminal import printable
from arrayattn.training._comparison import folder_name
from arrayattn.training._devices import is_first_process
from arrayattn.training._reports import print_metrics
from arrayattn.training._runs import Run
from arrayattn.training._tasks import TASKS


def configure(parser: argparse.ArgumentParser) -> None:
    for _, task in task_parsers(parser):
        task.add_argument("--resume", action="store_true", help="continue the run in --out")
    parser.set_defaults(run=run)


def run(task: str, out: str | None, resume: bool, quiet: bool, **options: Any) -> None:
    data, train, test = data_suffix(options), options.pop("train"), options.pop("test")
    prepared = Run.of(TASKS[task], train, test, options | {"progress": not quiet, "describe": True})
    if out is None:
        settings = prepared.settings
        out = f"runs/{task}{data}-{folder_name(settings.attention)}-seed{settings.seed}"
    model = prepared.finish(out, resume=resume)
    if is_first_process():
        print_metrics(model.metrics, model._keyed_by)
        print(f"The model, metrics.json and the plots are in {printable(out)}")
