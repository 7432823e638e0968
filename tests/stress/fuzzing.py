"""What the fuzzers share: their options, and a loop that limits each case's time."""

import argparse
import itertools
import signal
import time
import traceback
from collections import Counter
from pathlib import Path


class TooSlow(BaseException):
    """Not an Exception, which a reader or a tracer might take for a fault in its input."""


def _give_up(*_):
    raise TooSlow


def parser_for(doc, targets, seconds):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(targets))
    parser.add_argument(
        "--seconds", type=float, default=seconds, help="of processor time, a target"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int)
    return parser


def run_cases(attempt, target, options, case_seconds, shown):
    """The count of each outcome, and the number of faults. `shown` of each kind are printed."""
    outcomes, faults, seed = Counter(), Counter(), options.seed
    signal.signal(signal.SIGPROF, _give_up)
    end = time.process_time() + options.seconds
    for case in itertools.takewhile(lambda _: time.process_time() < end, itertools.count()):
        signal.setitimer(signal.ITIMER_PROF, case_seconds)
        try:
            outcomes[attempt(target, seed, case)] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            faults[kind := _kind_of(error)] += 1
            if faults[kind] <= shown:
                repeat = f"{target} --seed {seed} --case {case}"
                print(f"  {repeat}: {kind}: {str(error)!r:.150}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return outcomes, faults.total()


def _kind_of(error):
    """Its type, and its last line in the library, or else the one that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([x for x in frames if "arrayattn" in Path(x.filename).parts] or frames)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
