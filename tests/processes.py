"""Python in a new process that has imported nothing of ours.

On Linux it is forked from a server that has imported torch, which saves each process five seconds.
A test of what happens before torch is imported needs `subprocess`.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

# How such a process can start others. Only Linux can fork once torch is imported.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    _CONTEXT.set_forkserver_preload(["torch._dynamo"])


def _main(code, arguments, environment, output):
    gc.freeze()
    gc.set_threshold(100_000)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    if output:
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
    exec(code, {})


@contextmanager
def started(code, *arguments, output=None, **environment):
    """`python -c code *arguments`, as a `multiprocessing.Process` that is killed on the way out."""
    given = (code, list(map(str, arguments)), os.environ | environment, output)
    process = _CONTEXT.Process(target=_main, args=given)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def printed_by(code, *arguments, **environment):
    """The same, run to a successful end."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        with started(code, *arguments, output=output, **environment) as process:
            process.join(600)
            assert process.exitcode == 0
        return output.read_text("utf-8")


def on_two_processes(work, folder):
    """`work(rank, folder)` in both. They can reach each other over the loopback device alone."""
    code = f"""if True:
        import pathlib, sys, torch
        from {work.__module__} import {work.__name__} as work
        given = (pathlib.Path(sys.argv[1]),)
        torch.multiprocessing.start_processes(work, given, 2, start_method={START_METHOD!r})
    """
    printed_by(code, folder, **LOOPBACK)
