"""What tracing by JAX could break: small programs, linear memory, and a state that changes."""

import os
import subprocess
import sys

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_close

jax = pytest.importorskip("jax")


def rfa_gradient(impl):
    def loss(x):
        dynamics = aa.rfa_dynamics(2, 4, like=x)
        return aa.rfa_attention(x, x, x, dynamics, causal=True, impl=impl).sum()

    return jax.jit(jax.grad(loss))


@pytest.mark.parametrize("impl", ["auto", "portable"])
def test_the_program_does_not_grow_with_the_length(impl):
    def lines(length):
        x = jax.ShapeDtypeStruct((2, length, 4), "float32")
        return rfa_gradient(impl).lower(x).as_text().count("\n")

    assert lines(16384) <= 1.05 * lines(1024)


def test_memory_is_linear_on_the_portable_path():
    def scratch_bytes(length):
        gradient = jax.grad(lambda x: aa.softmax_attention(x, x, x, impl="portable").sum())
        x = jax.ShapeDtypeStruct((1, length, 2), "float32")
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**16) <= 2.2 * scratch_bytes(2**15)


def test_second_derivatives_and_vmap_pass_through_the_kernel():
    x = np.random.default_rng(0).standard_normal((2, 1, 5, 4)).astype(np.float32)

    def curvature(impl):
        gradient = jax.grad(lambda x: (aa.softmax_attention(x, x, x, impl=impl) ** 2).sum())
        return jax.jit(jax.vmap(jax.grad(lambda x: (gradient(x) ** 2).sum())))(x)

    assert_close(curvature("fused"), curvature("portable"), 2e-5)


def test_a_decoded_token_compiles_nothing_once_warm():
    compilations, state = [], aa.DecodeState()
    x = jax.device_put(np.ones((2, 1, 4), np.float32))
    dynamics = aa.rfa_dynamics(2, 4, like=x)
    aa.decode(aa.rfa_attention, state, x, x, x, dynamics)

    def listen(event, *_, **__):
        compilations.extend([event] if "compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(20):
            aa.decode(aa.rfa_attention, state, x, x, x, dynamics)
        assert not compilations
        jax.jit(lambda x: x + 1)(x)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd])
def test_decoding_refuses_to_be_traced(transform):
    state = aa.DecodeState()
    step = transform(lambda x: aa.decode(aa.softmax_attention, state, x, x, x))
    with pytest.raises(RuntimeError, match=r"jax\.jit"):
        step(jax.numpy.ones((2, 1, 4)))
    assert state.length == 0


ON_ONE_CORE = """
import os

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax
import arrayattn as aa

step = jax.jit(jax.value_and_grad(lambda x: aa.softmax_attention(x, x, x, window=(1, 0)).sum()))
x = jax.numpy.ones((1, 8, 1024, 64))
for _ in range(8):
    x = x - step(x)[1] / 16
print(x[0, 0, 500, 0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_a_training_loop_ends_on_one_core():
    """There JAX's thread pool has one thread, which the kernel's callback occupies."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", ON_ONE_CORE]
    printed = subprocess.check_output(command, env=environment, timeout=120)
    assert float(printed) == 0.5


def test_forward_mode_needs_the_portable_path():
    x, direction = np.random.default_rng(0).standard_normal((2, 1, 5, 4)).astype(np.float32)

    def tangent(impl):
        return jax.jvp(lambda x: aa.softmax_attention(x, x, x, impl=impl), [x], [direction])[1]

    above, below = (x.astype(float) + step * direction for step in (2**-20, -(2**-20)))
    difference = aa.softmax_attention(*[above] * 3) - aa.softmax_attention(*[below] * 3)
    assert_close(jax.jit(lambda: tangent("portable"))(), difference * 2**19, 2e-5)
    with pytest.raises(TypeError, match="forward-mode"):
        tangent("auto")
