"""`arrayattn info`, which runs with NumPy alone."""

import argparse
import itertools
import platform

from arrayattn import __version__
from arrayattn._routing.dispatch import survey


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="compare each GPU kernel with the portable path"
    )
    parser.set_defaults(run=run)


def run(check: bool) -> int:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    _print([("arrayattn", f"{__version__}, {python}"), *survey()])
    if not check:
        return 0
    print()
    return run_checks()


def run_checks(first: int = 0, step: int = 1) -> int:
    """Several processes may each take a share, since most of the time goes on compiling."""
    from arrayattn._cli.checks import all_checks

    failures = []
    for label, run_check in itertools.islice(all_checks(), first, None, step):
        # The name goes out first, so that a crash or a hang shows where it happened.
        print(f"{label}: ", end="", flush=True)
        failures.append(failure := run_check())
        print(f"FAILED: {failure}" if failure else "ok", flush=True)
    if not failures:
        print("No GPU kernel can run here, so nothing was checked.")
    return int(any(failures))


def _print(rows: list[tuple[str, str]]) -> None:
    width = max((len(name) for name, _ in rows), default=0)
    for name, state in rows:
        print(f"{name:{width}}  {state}")
