"""The time and memory of one training step on ListOps expressions of about 2,000 tokens.

Each mechanism has a process of its own, and they take turns. Memory is measured on Linux only.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from listops import examples

MECHANISMS = ("softmax", "linear", "agf:order=4,penalty=0.01")
MODEL = {"layers": 2, "width": 64, "heads": 2, "dropout": 0, "batch": 4, "device": "cpu"}

step: Callable[[], float]  # this process's


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def first_step(attention: str, data: tuple[list[list[str]], list[int]]) -> float:
    """Build the model, and give the most memory that its first step adds."""
    from arrayattn.training import training_step

    global step
    step = training_step("series", data, attention=attention, **MODEL)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status_mib("VmRSS")
    step()
    return status_mib("VmHWM") - before


def timed_step() -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main(length: int, rounds: int) -> None:
    sources, values = zip(*examples(20, length - length // 40, length), strict=True)
    data = [source.split() for source in sources], list(values)
    spawn = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, spawn) for name in MECHANISMS}
    memory = {name: worker.submit(first_step, name, data) for name, worker in workers.items()}
    memory = {name: future.result() for name, future in memory.items()}
    seconds = {name: [] for name in workers}
    for _ in range(rounds):
        for name, worker in workers.items():
            seconds[name].append(worker.submit(timed_step).result())
    for name, worker in workers.items():
        worker.shutdown()
        ratios = [a / b for a, b in zip(seconds[name], seconds["softmax"], strict=True)]
        print(
            f"{name:26}{1000 * statistics.median(seconds[name]):6.0f} ms"
            f"{statistics.median(ratios):6.2f} of softmax's{memory[name]:6.0f} MiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=2000, help="tokens in the longest expression")
    parser.add_argument("--rounds", type=int, default=11, help="timed steps of each mechanism")
    main(**vars(parser.parse_args()))
