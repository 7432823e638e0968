"""The recurrent kernel on every instruction set and number of threads."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import arrayattn as aa
from tests.backends import Backend
from tests.calls import random_call
from tests.cpu.oracle import SEEDS, check
from tests.libraries import LIBRARIES
from tests.states import random_rules
from tests.states.cases import NAMES, busy_case, case, labels


@pytest.mark.parametrize("name", NAMES)
def test_every_instruction_set(fused, instruction_set, name):
    for dtype in ("float32", "float64"):
        busy_case(name, 50, 37).check(fused(instruction_set), dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_rules(fused, instruction_set, seed):
    random_rules.random_call(seed).check(fused(instruction_set, threads=1 + seed % 4), "float64")


def test_sixteen_bits_are_read_in_place(fused, instruction_set):
    call = case("rwkv7", width=21, value_width=18).rounded("float16")
    call.check(fused(instruction_set), "float16")


@aa.state_rule(g="like_k")
def normalised_gla(xp, state, q, k, v, g):
    """Its output needs all of the state's columns."""
    state = xp.exp(g)[:, None] * state + xp.outer(k, v)
    return state, (q @ state) / xp.sqrt(1 + xp.sum(xp.square(q @ state)))


@cache
def one_long_head(name, packed):
    call = case(name.split()[-1], 900, 40, 70, batch=1, heads=1).with_initial_state()
    if name == "normalised gla":
        call = replace(call, rule=normalised_gla)
    if packed:
        call = call.but(segments=labels((1, 500, 30, 369)), key_mask=np.arange(900) % 7 > 0)
    return call, call.run(Backend(LIBRARIES["numpy"], "portable"), "float64")


@pytest.mark.parametrize("name", ["mamba2", "kda", "normalised gla"])
@pytest.mark.parametrize("packed", [False, True], ids=["whole", "packed"])
@pytest.mark.parametrize("threads", [2, 5, 64])
def test_threads_share_one_head(fused, name, packed, threads):
    call, expected = one_long_head(name, packed)
    first, second = (call.check(fused(threads=threads), expected=expected) for _ in range(2))
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("mechanism", ["agf", "linear"])
def test_far_into_a_sequence(fused, mechanism):
    """There a chunk's writes are summed apart."""
    check(fused(), random_call(mechanism, batch=(), heads=1, length=3300, causal=True))
