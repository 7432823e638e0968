"""A signal ends a call that would otherwise run for hours."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._mechanisms.softmax import plain_softmax
from arrayattn_backends.cpu import CpuKernel
from arrayattn_backends.problems import Attended, Cotangents, Factorised, Pursued, Summary


def press_control_c_soon():
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def long_calls(kernel):
    x, rows = ones(1, 1, 2**21, 1), ones(1, 1, 2**21)
    pairwise = plain_softmax(x, x, x, 1.0, False, None)
    short = ones(1, 2, 2**14, 1)
    keys, one = ones(1, 1, 2**40, 8), ones(1, 1, 1, 8)
    tall, wide = ones(1, 1, 2**17, 2048), ones(1, 1, 1, 2048)
    summary = Summary(ones(1, 1, 2048), ones(1, 1, 2048), ones(1, 1, 2048, 2048))
    return {
        "pairwise": lambda: kernel.pairwise_forward(pairwise),
        "pairwise backward": lambda: kernel.pairwise_backward(
            pairwise, Attended(x, rows, rows), Cotangents(x, None, frozenset("qkv"))
        ),
        "rpc": lambda: kernel.pursuit_output(
            Pursued(plain_softmax(short, short, short, 1.0, False, None), 10**9, 1.0, False)
        ),
        "factorised": lambda: kernel.factorised_forward(Factorised(one, keys, keys, None)),
        "factorised backward": lambda: kernel.factorised_backward(
            Factorised(tall, wide, wide, None), summary, tall
        ),
    }


def interrupt_each(threads):
    """The second signal raises, so a kernel that heard none until its end would not be stopped."""
    for name, call in long_calls(CpuKernel(threads=lambda: threads)).items():
        heard = []

        def handle(*_, heard=heard):
            heard.append(True)
            if len(heard) == 1:
                assert np.float32(1e-40) * np.float32(2) > 0, "denormals are flushed"
                assert aa.softmax_attention(*[ones(1, 1, 2, 2)] * 3, impl="fused").min() == 1
                press_control_c_soon()
            else:
                raise KeyboardInterrupt(name)  # noqa: B023

        signal.signal(signal.SIGINT, handle)
        press_control_c_soon()
        with pytest.raises(KeyboardInterrupt):
            call()
    x = ones(1, 4, 300, 32)
    out = (
        CpuKernel(threads=lambda: threads)
        .pairwise_forward(plain_softmax(x, x, x, 1.0, False, None))
        .out
    )
    np.testing.assert_allclose(out, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("prelude", "threads"),
    [("", 1), ("", 3), ("import torch; torch.set_num_threads(3)", 3)],
    ids=["one thread", "own pool", "OpenMP"],
)
def test_a_signal_ends_a_long_call_and_the_next_one_is_right(prelude, threads):
    script = f"{prelude}\nfrom {__name__} import interrupt_each\ninterrupt_each({threads})"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)
