"""Runs every benchmark at a small size, to show that it works. Each checks its own result.

asv would start a process for each case, and spend most of its time on imports. This runs in one,
and takes only enough cases to meet each value of each parameter.
"""

import argparse
import contextlib
import itertools
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from asv_runner.discovery import disc_benchmarks

BENCHMARKS = Path(__file__).resolve().with_name("benchmarks")


def run_cases(benchmark: Any) -> int:
    """How many ran. A case that cannot run here leaves its values to the others."""
    cases = dict(enumerate(set(enumerate(x)) for x in itertools.product(*benchmark.params)))
    unmet, count = set().union(*cases.values()), 0
    benchmark.set_cache(benchmark.do_setup_cache())
    while cases:
        index = max(cases, key=lambda i: len(cases[i] & unmet))
        case = cases.pop(index)
        if count and not case & unmet:
            break
        benchmark.set_param_idx(index)
        with contextlib.redirect_stdout(None):
            if benchmark.do_setup():
                continue
        benchmark.func(*benchmark._build_params())
        benchmark.do_teardown()
        unmet, count = unmet - case, count + 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--bench", default="", help="a regular expression for their names")
    pattern = parser.parse_args().bench
    os.environ["ARRAYATTN_BENCH_QUICK"] = "1"
    sys.path.insert(0, str(BENCHMARKS.parent))
    chosen = [x for x in disc_benchmarks(str(BENCHMARKS)) if re.search(pattern, x.name)]
    if not chosen:
        parser.error(f"no benchmark's name matches {pattern}")
    failed = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        while chosen:
            benchmark, start = chosen.pop(0), time.process_time()  # popped, to free its arrays
            try:
                outcome = f"{count} ok" if (count := run_cases(benchmark)) else "n/a"
            except Exception:
                traceback.print_exc()
                outcome = f"FAILED on {benchmark._current_params}"
                failed.append(benchmark.name)
            seconds = time.process_time() - start
            print(f"{benchmark.name:<60} {seconds:5.1f} CPU s  {outcome}", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
