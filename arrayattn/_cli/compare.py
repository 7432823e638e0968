"""`arrayattn compare TASK`."""

import argparse
import re
from pathlib import Path
from typing import Any

from arrayattn._cli.flags import ExtendAll, data_suffix, integers, task_parsers
from arrayattn._support.terminal import printable
from arrayattn.training._comparison import TABLE, compare
from arrayattn.training._devices import is_first_process
from arrayattn.training._plots import FORMATS
from arrayattn.training._reports import print_table
from arrayattn.training._summary import ComparisonRow
from arrayattn.training._tasks import TASKS

# An option has "=" after its name, and a tuple's items are numbers or none.
_COMMA_BEFORE_A_MECHANISM = re.compile(r"(?i),(?!none\b)(?=[^\W\d][\w-]*(?:[:,/]|$))")


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def configure(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": ExtendAll}
    for name, task in task_parsers(parser, without=["attention", "seed"]):
        task.add_argument(
            "--attention",
            type=_COMMA_BEFORE_A_MECHANISM.split,
            metavar="A",
            help=f"the first is the baseline (default: {' '.join(TASKS[name]._baseline)})",
            **many,
        )
        task.add_argument(
            "--seeds", "--seed", type=integers, metavar="N", help="(default: 0 1 2)", **many
        )
        task.add_argument(
            "--folds", type=int, metavar="K", help="without test data or --seeds, the default is 3"
        )
        task.add_argument(
            "--learning-rates",
            type=numbers,
            metavar="X",
            help="each mechanism takes its best of these, on validation data",
            **many,
        )
        task.add_argument(
            "--figures", nargs="+", action="extend", choices=FORMATS, help="formats beside PNG"
        )
        task.add_argument("--resume", action="store_true", help="a comparison always resumes")
    parser.set_defaults(run=run)


def run(task: str, out: str | None, quiet: bool, resume: bool, **options: Any) -> None:
    out = out or f"runs/compare-{task}{data_suffix(options)}"
    rows = compare(task, out=out, progress=not quiet, describe=True, **options)
    if is_first_process():
        header = ["metric", "attention", "runs", "mean", "±", "difference", "95% interval"]
        print_table(header, ([*row[:6], _interval(row)] for row in rows))
        print()
        header = ["attention", "learning rate", "parameters", "tokens/s", "peak MiB", "seconds"]
        print_table(header, map(_costs, {row.attention: row for row in rows}.values()))
        if any(row.difference is not None and row.difference_low is None for row in rows):
            print("An interval needs several seeds: add --seeds 0 1 2")
        print(printable(f"Saved as {Path(out, TABLE)}, with the figures beside it"))


def _interval(row: ComparisonRow) -> str | None:
    if row.difference_low is None:
        return None
    return f"{row.difference_low:.3g} to {row.difference_high:.3g}"


def _costs(row: ComparisonRow) -> list[object]:
    rates = ", ".join(f"{rate:g}" for rate in row.learning_rates)
    memory = None if row.peak_memory is None else row.peak_memory / 2**20
    return [row.attention, rates, row.parameters, row.tokens_per_second, memory, row.train_seconds]
