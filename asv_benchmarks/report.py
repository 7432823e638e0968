"""Print the tables of docs/performance.md as Markdown, and draw its plot.

    python -m asv_benchmarks.report
    python -m asv_benchmarks.report --only memory 'speed/rfa-512/torch' 'speed/agf/.*/forward$'

Every cell is one of the asv benchmarks, and `--list` names them. A table of ratios runs in a
process of its own, and so does each cell that measures memory or a first call.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from asv_benchmarks import plot
from asv_benchmarks.tables import TABLES, Case, Table


def measure(name: str, cases: Sequence[Case], seconds: float | None) -> dict[Case, str]:
    """The text of each cell where the benchmark applies."""
    texts, threads = {}, os.environ["OMP_NUM_THREADS"]
    for case in cases:
        os.environ["OMP_NUM_THREADS"] = threads  # the last case may have taken one thread
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(int(threads))
        benchmark = TABLES[name].benchmark()
        try:
            benchmark.setup(*case)
        except NotImplementedError:
            continue
        if seconds is not None:
            benchmark.budget = seconds
        texts[case] = TABLES[name].cell(benchmark, case)
    return texts


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a fresh process, which no earlier run's heap or threads can disturb."""
    # Not a fork, in which the kernels could not share torch's threads as they usually do.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def markdown(table: Table, cells: dict[Case, str]) -> str:
    rows = dict.fromkeys(case[: table.row_axes] for case in cells)
    columns = dict.fromkeys(case[table.row_axes :] for case in cells)
    headings = [*table.row_headings, *(", ".join(column) or "Measured" for column in columns)]
    lines = [headings, ["---"] * len(headings)]
    for row in rows:
        lines.append([*table.describe_row(row), *(cells.get(row + c, "") for c in columns)])
    return f"### {table.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def setting() -> str:
    from asv.machine import Machine

    machine = Machine.get_defaults()
    wanted = ("arrayattn", "numpy", "torch", "openvino", "onnxruntime")
    found = {d.name: d.version for name in wanted for d in metadata.distributions(name=name)}
    versions = ", ".join(f"{name} {version}" for name, version in found.items())
    return (
        f"{machine['cpu']}, {machine['num_cpu']} logical cores, "
        f"OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']} and float32 unless stated; "
        f"{versions}.\n"
        "A ratio is the median over interleaved pairs, with our time beside it. "
        "Bold misses its target.\n"
    )


def chosen_cells(patterns: Sequence[str]) -> list[Case]:
    cells = [(name, *case) for name, table in TABLES.items() for case in table.cases()]
    return [c for c in [*cells, ("plot",)] if any(re.match(p, "/".join(c)) for p in patterns)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="REGEX", help="cells whose names start so"
    )
    parser.add_argument("--seconds", type=float, help="of pairs for each ratio, not its own number")
    parser.add_argument("--list", action="store_true", help="name the cells and measure nothing")
    parser.add_argument(
        "--plot", type=Path, default=Path("docs/images/performance.png"), metavar="FILE"
    )
    options = parser.parse_args()

    chosen = chosen_cells(options.only)
    if not chosen:
        parser.error("--only matches no cell; --list names them")
    if options.list:
        print(*map("/".join, chosen), sep="\n")
        return

    print(setting(), flush=True)
    for name, group in itertools.groupby(chosen, key=lambda cell: cell[0]):
        if name == "plot":
            plot.draw(
                {point: isolated(plot.measure, *point) for point in plot.POINTS}, options.plot
            )
            print(
                f"![Time and memory against length]({options.plot.parent.name}/{options.plot.name})"
            )
        else:
            table, cases, measured = TABLES[name], [cell[1:] for cell in group], {}
            for some in [cases] if table.shares_a_process else [[case] for case in cases]:
                measured |= isolated(measure, name, some, options.seconds)
            print(markdown(table, measured) if measured else f"{table.title}: n/a\n", flush=True)


if __name__ == "__main__":
    main()
