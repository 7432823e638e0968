"""Time the report's cells in this tree against an earlier commit, in interleaved pairs.

    python -m asv_benchmarks.against_commit 36e4d26 speed overhead 'portable/rfa'

The commit is built in a temporary folder. Each side runs this tree's benchmarks in a process of its
own, and the two take turns. Patterns pick cells, as the report's `--only` does.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from asv_benchmarks.benchmarks._measure import seconds_for

_ROOT = Path(__file__).parents[1]
_PAUSE = 0.03  # until the other side's threads have stopped spinning
_TURN, _PAIRS = 0.05, 15


def _serve(tree: Path, name: str, case: tuple[str, ...], line: Connection) -> None:
    sys.path[:0] = [str(tree), str(tree / "backends")]
    import arrayattn
    from asv_benchmarks.tables import TABLES

    assert Path(arrayattn.__file__).is_relative_to(tree)
    benchmark = TABLES[name].benchmark()
    try:
        benchmark.setup(*case)
    except NotImplementedError:
        return line.send(None)
    line.send(seconds_for(benchmark.work))
    while calls := line.recv():
        benchmark.work()  # wakes the threads
        line.send(seconds_for(benchmark.work, calls))


def compare(trees: list[Path], name: str, case: tuple[str, ...]) -> float | None:
    """The median of the first tree's time over the second's, if both can run the cell."""
    context, lines, processes, first = multiprocessing.get_context("spawn"), [], [], []
    for tree in trees:
        line, theirs = context.Pipe()
        # A daemon, so that one side's failure does not leave the other waiting.
        args = (tree, name, case, theirs)
        processes.append(context.Process(target=_serve, args=args, daemon=True))
        processes[-1].start()
        theirs.close()
        lines.append(line)
        first.append(line.recv())
    ratios = []
    for pair in range(0 if None in first else _PAIRS):
        seconds = [0.0, 0.0]
        for side in (pair % 2, 1 - pair % 2):
            time.sleep(_PAUSE)
            lines[side].send(max(1, round(_TURN / first[1])))
            seconds[side] = lines[side].recv()
        ratios.append(seconds[0] / seconds[1])
    for process in processes:
        process.terminate()
        process.join()
    return statistics.median(ratios) if ratios else None


def main() -> None:
    from asv_benchmarks.benchmarks._ratio import Ratio
    from asv_benchmarks.report import chosen_cells
    from asv_benchmarks.tables import TABLES

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit")
    parser.add_argument("patterns", nargs="+", metavar="REGEX")
    options = parser.parse_args()
    cells = [
        cell
        for cell in chosen_cells(options.patterns)
        if cell[0] in TABLES and issubclass(TABLES[cell[0]].benchmark, Ratio)
    ]
    if not cells:
        parser.error("no timed cell matches; the report's --list names them")

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=_ROOT)
        subprocess.run(["tar", "-x", "--exclude=asv_benchmarks"], input=archive, cwd=folder)
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, check=True)
        for name, *case in cells:
            ratio = compare([_ROOT, Path(folder)], name, tuple(case))
            print("/".join([name, *case]), "n/a" if ratio is None else f"{ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
