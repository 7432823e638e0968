"""Tables and progress bars in which users' labels and paths stay plain text."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from arrayattn._support.terminal import printable
from arrayattn.training._readers.cells import is_number

_NESTED = {"channels": "channel", "by_step": "step", "by_position": "position"}
_STEPS_SHOWN = 12


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet runs these as formulas unless an apostrophe comes first.
        formula = value.lstrip().startswith(("=", "+", "-", "@")) and not is_number(value)
        return "'" * formula + printable(value)

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(cell, row) for row in [header, *rows])
    return file.getvalue()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    def cell(value: object) -> Text:
        if isinstance(value, float):
            return Text(f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}")
        if isinstance(value, int):
            return Text(f"{value:,}")
        return Text("–" if value is None else printable(str(value)))

    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)


def print_metrics(metrics: Mapping[str, Any], keyed_by: str = "length") -> None:
    """Those keyed by length or the like, or by channel, step or position, get their own tables."""
    tables: dict[str, dict[str, Any]] = {x: {} for x in (*_NESTED.values(), keyed_by)}
    plain = []
    for name, value in metrics.items():
        if not isinstance(value, dict):
            plain.append((name, ", ".join(map(str, value)) if isinstance(value, list) else value))
        elif name in _NESTED:
            tables[_NESTED[name]] = {key: x for key, x in value.items() if isinstance(x, dict)}
        else:
            tables[keyed_by][name] = value
    print_table(["metric", "value"], plain)
    steps = list(tables["step"].items())  # one step would repeat the totals
    shown = np.linspace(0, len(steps) - 1, min(len(steps), _STEPS_SHOWN) * (len(steps) > 1))
    tables["step"] = dict(steps[round(index)] for index in shown)
    for first, rows in tables.items():
        if rows:
            print()
            header = list(next(iter(rows.values())))
            print_table([first, *header], ([name, *map(x.get, header)] for name, x in rows.items()))


@contextmanager
def progress_bar(
    title: str, done: int, steps: int, *, show: bool
) -> Iterator[Callable[[int, str], None]]:
    """Gives `update(done, note)`."""
    if not show:
        yield lambda done, note: None
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(printable(title), total=steps, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
