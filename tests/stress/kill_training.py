"""Stop `arrayattn train` at random moments, resume it, and compare with an uninterrupted run.

    python -m tests.stress.kill_training [TASK ...] [--kills N] [--seed N]

The kills go round the five tasks, five phases of a run, and SIGKILL and SIGINT. The process is
frozen before each signal, so that the phase printed is the one that the signal met.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from arrayattn.training._folders import CHECKPOINT, LOSS_TABLE, METRICS, RunFolder
from tests.training.samples import FILES, timeless

STEPS = 40
COMMON = f"--width 16 --heads 2 --steps {STEPS} --batch 6 --dropout 0.1 --device cpu --quiet"
COMMON += " --validation 0.2 --checkpoint-every 3"
OPTIONS = {
    "text": "--length 8 --attention sc-rfa/rope",
    "series": "--attention agf --optimiser radam --accumulate 2",
    "forecast": "--length 8 --attention rfa --precision float16",
    "images": "--attention rpc/scaled",
    "recall": "--attention gated-delta --pairs 2 4",
}
PHASES = ["start", "steps", "checkpoint", "evaluation", "reports"]

# Each process is forked from one that has imported torch, which takes longer than these runs.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["arrayattn._cli.train", "torch._dynamo"])


def command(arguments, log):
    from arrayattn._cli import main

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with log.open("w", buffering=1) as sys.stdout:
        sys.stderr = sys.stdout
        status = main(arguments)
    os._exit(status)


def start(line, folder):
    arguments = [*line.split(), "--out", str(folder), "--resume"]
    process = PROCESSES.Process(target=command, args=(arguments, folder.with_suffix(".log")))
    process.start()
    return process


def finish(line, folder):
    """What the run leaves, less its times."""
    process = start(line, folder)
    process.join()
    assert process.exitcode == 0, folder.with_suffix(".log").read_text()
    tensors = RunFolder(folder).checkpoint()
    return {
        "files": sorted(path.name for path in folder.iterdir() if path.name != ".lock"),
        "tensors": {name: x.numpy().tobytes() for name, x in tensors.items() if name != "seconds"},
        "metrics": timeless(json.loads((folder / METRICS).read_text())),
        "losses": (folder / LOSS_TABLE).read_text(),
    }


def progress(folder):
    """The run's phase, and the steps in its checkpoint, which must open whole at any moment."""
    run = RunFolder(folder)
    steps = len(run.checkpoint()["losses"]) if run.has(CHECKPOINT) else None
    signs = {
        "finished": run.has(METRICS),
        "reports": run.has(LOSS_TABLE),
        "checkpoint": run.has(f".{CHECKPOINT}.partial"),
        "evaluation": steps == STEPS,
        "steps": steps is not None,
        "start": True,
    }
    return next(phase for phase, seen in signs.items() if seen), steps


def kill(line, folder, wanted, stop, rng):
    """Send `stop` in the phase wanted, or as soon after it as can be."""
    least = rng.randrange(STEPS - 6) if wanted in ("steps", "checkpoint") else -1
    passed = {"finished", *PHASES[max(PHASES.index(wanted) + 1, 3) :]}
    process = start(line, folder)
    try:
        time.sleep(rng.uniform(0, 0.1))
        while True:
            assert process.is_alive(), folder.with_suffix(".log").read_text()
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(0.002)
            phase, steps = progress(folder)
            due = wanted == "start" or (phase == wanted and (steps or 0) >= least)
            if due or phase in passed:
                break
            os.kill(process.pid, signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.004))
        os.kill(process.pid, stop)
        if stop == signal.SIGINT:
            os.kill(process.pid, signal.SIGCONT)
        process.join(120)
    finally:
        process.kill()
    log = folder.with_suffix(".log")
    said = log.read_text() if log.exists() else ""
    if stop == signal.SIGINT and phase not in ("start", "finished"):
        assert process.exitcode == 130, said
        assert "Traceback" not in said, said
        assert "--resume" in said, said
    return phase, progress(folder)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(OPTIONS))
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, failures = random.Random(options.seed), 0
    plan = zip(
        range(options.kills),
        itertools.cycle(task for task in options.tasks or OPTIONS for _ in PHASES),
        itertools.cycle(PHASES),
        itertools.cycle([signal.SIGKILL, signal.SIGINT]),
    )
    with tempfile.TemporaryDirectory() as scratch:
        lines, whole = {}, {}
        for number, task, wanted, stop in plan:
            if task not in whole:
                data = f"--train {FILES[task](Path(scratch))}" if task in FILES else ""
                lines[task] = f"train {task} {data} {COMMON} {OPTIONS[task]}"
                whole[task] = finish(lines[task], Path(scratch, task))
            folder = Path(scratch, f"cut{number}")
            phase, steps = kill(lines[task], folder, wanted, stop, rng)
            resumed = finish(lines[task], folder)
            wrong = [part for part in resumed if resumed[part] != whole[task][part]]
            failures += bool(wrong)
            verdict = f"DIFFERENT {', '.join(wrong)}" if wrong else "the same bits"
            print(
                f"{task}: {stop.name} in {phase}, resumed at step {steps or 0}: {verdict}",
                flush=True,
            )
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
