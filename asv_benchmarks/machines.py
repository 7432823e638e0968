"""Write a page that compares machines, from what `make bench` stored on each.

    python -m asv_benchmarks.machines .asv/results results-from-the-laptop

Seconds say little across machines, so the page has the benchmarks that time us against a baseline
on the same machine. Each machine shows its latest run of each case.
"""

import argparse
import ast
import itertools
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from asv.results import Results
from asv.util import UserError

from asv_benchmarks.tables import TABLES, Case

_RATIO = ".track_ratio"
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
h2 { font-size: 1.1em; margin: 2em 0 0.4em; }
h2 small, th small { display: block; font-weight: normal; color: #555; }
table { border-collapse: collapse; }
th, td { padding: 0.25em 0.8em; border-bottom: 1px solid #ddd; text-align: left; }
th { vertical-align: bottom; }
.ratio { text-align: right; font-variant-numeric: tabular-nums; }
.lowest { background: #e3f1e3; }
"""


class Measured(NamedTuple):
    ratio: float
    commit: str


class Machine(NamedTuple):
    name: str
    processor: str
    ratios: dict[tuple[str, Case], Measured]  # by benchmark and case


def _text(parameter: str) -> str:
    """asv stores a parameter's repr."""
    return str(ast.literal_eval(parameter)) if parameter[0] in "'\"" else parameter


def read_machine(folder: Path) -> Machine:
    files = [Results.load(str(x)) for x in folder.glob("*.json") if x.name != "machine.json"]
    runs = [(x, key) for x in files for key in x.get_all_result_keys() if key.endswith(_RATIO)]
    if not runs:
        raise ValueError(f"{folder} holds no benchmark that is a ratio")
    ratios = {}
    for results, key in sorted(runs, key=lambda run: run[0].started_at.get(run[1], 0)):
        parameters = results.get_result_params(key)
        values = results.get_result_value(key, parameters)
        for case, ratio in zip(itertools.product(*parameters), values, strict=True):
            if ratio is not None and not math.isnan(ratio):  # it failed, or does not apply
                place = key.removesuffix(_RATIO), tuple(map(_text, case))
                ratios[place] = Measured(ratio, results.commit_hash[:7])
    about = results.params
    return Machine(about["machine"], f"{about.get('cpu')}, {about.get('num_cpu')} cores", ratios)


def read_machines(paths: Sequence[Path]) -> list[Machine]:
    """A path is a machine's folder, or a folder of those."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [*path.glob("machine.json"), *sorted(path.glob("*/machine.json"))]
        if not found:
            raise ValueError(f"{path} holds no machine's results: make bench fills .asv/results")
        folders |= {x.parent.resolve(): x.parent for x in found}
    machines = [read_machine(x) for x in folders.values()]
    if len(machines) < 2:
        raise ValueError(
            f"there are results of {machines[0].name!r} alone: name another machine's folder too"
        )
    names = [x.name for x in machines]
    return [
        x._replace(name=f"{x.name} ({folder})") if names.count(x.name) > 1 else x
        for x, folder in zip(machines, folders.values(), strict=True)
    ]


def _cells(tag: str, texts: Sequence[str], style: str = "") -> str:
    opening = f'<{tag} class="{style}">' if style else f"<{tag}>"
    return "".join(f"{opening}{escape(text)}</{tag}>" for text in texts)


def _ratio_cells(ratios: Sequence[float | None]) -> Iterator[str]:
    known = [x for x in ratios if x is not None]
    for x in ratios:
        style = "ratio lowest" if len(known) > 1 and x == min(known) else "ratio"
        yield _cells("td", ["n/a" if x is None else f"{x:.2f}"], style)
    yield _cells("td", [f"{max(known) / min(known):.2f}" if len(known) > 1 else ""], "ratio")


def _section(benchmark: str, machines: Sequence[Machine]) -> Iterator[str]:
    cases = dict.fromkeys(case for x in machines for name, case in x.ratios if name == benchmark)
    title, headings, rows = benchmark, ["Case"], {case: [", ".join(case)] for case in cases}
    for table in TABLES.values():
        name = f"{table.benchmark.__module__.rpartition('.')[2]}.{table.benchmark.__name__}"
        # The report says what each row is measured against, unless its cases have since changed.
        if name == benchmark and cases.keys() <= set(table.cases()):
            title, axes = table.title.replace("`", ""), table.row_axes
            headings = [*(x.replace("`", "") for x in table.row_headings), "Case"]
            rows = {x: [*table.describe_row(x[:axes]), ", ".join(x[axes:])] for x in cases}
    yield f"<h2>{escape(title)}<small>{escape(benchmark) * (title != benchmark)}</small></h2>"
    columns = [*(x.name for x in machines), "Highest over lowest"]
    yield f"<table><tr>{_cells('th', headings)}{_cells('th', columns, 'ratio')}</tr>"
    for case, labels in rows.items():
        found = (x.ratios.get((benchmark, case)) for x in machines)
        ratios = [None if x is None else x.ratio for x in found]
        yield f"<tr>{_cells('td', labels)}{''.join(_ratio_cells(ratios))}</tr>"
    yield "</table>"


def page(machines: Sequence[Machine]) -> str:
    commits = [sorted({x.commit for x in machine.ratios.values()}) for machine in machines]
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f"<title>arrayattn across machines</title><style>{_STYLE}</style>",
        "<h1>arrayattn across machines</h1>",
        "<p>Each figure is our time over the baseline's on the same machine, so lower is better."
        " The lowest of a row is shaded. Each benchmark is described in its source.</p>",
        f"<table><tr>{_cells('th', ['Machine', 'Processor', 'Commit'])}</tr>",
    ]
    for machine, own in zip(machines, commits, strict=True):
        lines.append(f"<tr>{_cells('td', [machine.name, machine.processor, ', '.join(own)])}</tr>")
    lines.append("</table>")
    if len({commit for own in commits for commit in own}) > 1:
        lines.append("<p><b>The commits differ, so a difference may come from the code.</b></p>")
    for benchmark in sorted({name for machine in machines for name, _ in machine.ratios}):
        lines += _section(benchmark, machines)
    return "\n".join([*lines, "</html>\n"])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "results", nargs="*", type=Path, default=[Path(".asv/results")], metavar="FOLDER"
    )
    parser.add_argument("--out", type=Path, default=Path(".asv/machines.html"), metavar="FILE")
    options = parser.parse_args(arguments)
    try:
        text = page(read_machines(options.results))
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(text, encoding="utf-8")
    except (OSError, UserError, ValueError) as error:
        parser.error(str(error))
    print(options.out)


if __name__ == "__main__":
    main()
