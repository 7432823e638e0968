"""Threads, forks, and the state that a call must leave as it found it."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from arrayattn_backends import cpu
from arrayattn_backends.cpu import extension
from tests.calls import random_call
from tests.cpu.oracle import check

PADDING = np.random.default_rng(0).random((1, 500)) < 0.8
# Fewer heads than threads, so that each head is cut into parts.
ONE_ITEM = {"batch": (1,), "width": 24}
CALLS = {
    "softmax": random_call(
        "softmax", **ONE_ITEM, length=500, window=(130, 40), alibi=np.array([0.25, 0.0625])
    ),
    "rfa": random_call("rfa", **ONE_ITEM, length=500, causal=True, key_mask=PADDING).but(
        mu=np.array([0.5, 0.0])
    ),
    "agf": random_call("agf", **ONE_ITEM, length=1500, kv_heads=1),
    "causal agf": random_call("agf", **ONE_ITEM, length=1500, causal=True),
    "linear": random_call("linear", **ONE_ITEM, length=1500, queries=100),
    "rpc": random_call("rpc", heads=4, length=200, width=48),
    "long rpc": random_call("rpc", **ONE_ITEM, length=270, iterations=2, rule="admm", lam=0.25),
}


def assert_same_bits(results):
    first, *others = results
    for other in others:
        for name in first:
            np.testing.assert_array_equal(other[name], first[name], err_msg=name)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("threads", [2, 3, 16])
def test_any_number_of_threads_is_right_and_repeats(fused, name, threads):
    backend = fused(threads=threads)
    check(backend, CALLS[name])
    assert_same_bits([backend.run(CALLS[name]) for _ in range(3)])


def test_calls_from_several_threads_at_once(fused):
    backend = fused(threads=3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(backend.run, [CALLS["rfa"], CALLS["agf"]] * 4))
    assert_same_bits(results[0::2])
    assert_same_bits(results[1::2])


def test_a_thread_with_a_small_stack_is_enough(fused, instruction_set):
    """Half of what macOS gives a thread, and a quarter of what Windows does."""
    backend, usual = fused(instruction_set), threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            found = list(pool.map(backend.run, CALLS.values()))
    finally:
        threading.stack_size(usual)
    for results, call in zip(found, CALLS.values(), strict=True):
        assert_same_bits([results, backend.run(call)])


def test_the_callers_and_torchs_threads_keep_their_denormals(fused):
    tiny = torch.full((1 << 20,), 1e-40)  # long enough for torch to use all its threads
    fused(threads=4).run(CALLS["rfa"])
    assert (tiny * 2).numpy().view(np.int32).min() > 0


def test_a_caller_that_flushes_denormals_goes_on_doing_so(fused):
    tiny = torch.full((1,), 1e-40)
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush denormals on this processor")
    try:
        fused().run(CALLS["rfa"])
        doubled = tiny * 2
    finally:
        torch.set_flush_denormal(False)
    assert doubled.item() == 0


def run_script(*parts):
    prelude = """
        import os, signal, sys
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np

        def attend():
            from arrayattn_backends.cpu import CpuKernel
            from arrayattn._mechanisms.softmax import plain_softmax
            x = np.random.default_rng(0).standard_normal((1, 4, 300, 32))
            problem = plain_softmax(x, x, x, 0.1, False, None)
            return CpuKernel(threads=lambda: 3).pairwise_forward(problem).out.tobytes()

        def in_a_fork(test):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if test() else 1)
            assert os.waitpid(child, 0)[1] == 0
    """
    script = "".join(map(textwrap.dedent, (prelude, *parts)))
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


def test_the_kernels_own_threads_serve_several_callers_and_a_fork():
    run_script("""
        first = attend()
        with ThreadPoolExecutor(3) as pool:
            assert all(call.result() == first for call in [pool.submit(attend) for _ in range(9)])
        if hasattr(os, "fork"):
            in_a_fork(lambda: attend() == first)
        assert "torch" not in sys.modules
    """)


@pytest.mark.skipif(sys.platform != "win32", reason="the next test is for Linux")
def test_torchs_threads_are_borrowed_on_windows():
    run_script("""
        import ctypes, torch
        count_threads = getattr(ctypes.WinDLL("libiomp5md.dll"), "__kmpc_global_num_threads")
        assert count_threads(None) < 3
        first = attend()
        assert count_threads(None) == 3
        with ThreadPoolExecutor(3) as pool:
            assert all(call.result() == first for call in [pool.submit(attend) for _ in range(9)])
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and counts threads in /proc")
def test_a_fork_does_not_wait_for_torchs_threads():
    run_script("""
        import torch
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        in_a_fork(attend)  # the extension is first loaded in the child
        threads = len(os.listdir("/proc/self/task"))
        first = attend()
        assert len(os.listdir("/proc/self/task")) == threads
        in_a_fork(lambda: attend() == first)
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does the limit hold")
def test_threads_that_start_with_no_memory_to_spare_do_not_end_the_process():
    run_script("""
        import resource
        from arrayattn_backends.cpu import CpuKernel
        from arrayattn._mechanisms.softmax import plain_softmax
        x = np.ones((1, 4, 200, 8))
        kernel, problem = CpuKernel(threads=lambda: 2), plain_softmax(x, x, x, 1, False, None)

        def within(spare):
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))
            try:
                found = kernel.pairwise_forward(problem)
            except MemoryError:
                return True
            return found.out.min() > 0.99

        stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
        for spare in range(0, 400 << 10, 4 << 10):  # beyond the new thread's stack
            in_a_fork(lambda: within(max(stack, 0) + spare))
    """)


@pytest.mark.parametrize(
    ("settings", "threads"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "5"}, 3),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "64"}, 8),
        ({"OMP_NUM_THREADS": "many", "OPENBLAS_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "0"}, 8),
    ],
)
def test_numpy_follows_the_environment_and_the_affinity(monkeypatch, settings, threads):
    monkeypatch.setattr(os, "environ", settings)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert extension.numpy_threads() == threads
    assert (
        f"{extension.INSTRUCTION_SETS[extension.DEFAULT_SET]}, {threads} threads" in cpu.describe()
    )


def test_the_environment_may_choose_a_lesser_instruction_set():
    script = "from arrayattn_backends import cpu; print(cpu.describe(), cpu.CpuKernel()._set)"

    def run(name):
        settings = {**os.environ, "ARRAYATTN_INSTRUCTION_SET": name}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=settings, capture_output=True, text=True, check=False)

    *better, least = extension.INSTRUCTION_SETS
    words = run(least).stdout.split()
    assert (words[0], words[-1]) == (f"{least},", str(len(better)))
    assert "ARRAYATTN_INSTRUCTION_SET is 'mmx', but this processor runs" in run("mmx").stderr
