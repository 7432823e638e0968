"""Scratch memory that cannot be had."""

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import random_call
from tests.cpu.oracle import check


@pytest.mark.parametrize("threads", [1, 3])
def test_too_little_memory_is_an_error_that_the_next_call_survives(fused, threads):
    backend = fused(threads=threads)
    q, k = (np.broadcast_to(np.float32(1), (3, length, 2**30)) for length in (8, 2**20))
    with pytest.raises(MemoryError):
        aa.softmax_attention(q, k, k[..., :1], impl="fused")  # the packed keys would take 4 PiB
    check(backend, random_call("softmax", length=300, width=24))
