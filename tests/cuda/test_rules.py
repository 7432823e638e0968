"""Users' rules on the CUDA kernels."""

from functools import partial

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests.compare import TOLERANCE, assert_close
from tests.cuda.cases import (
    check_against_portable,
    data,
    padding,
    run_with_gradients,
    sorted_times,
)
from tests.emulation.launch import ORDERS
from tests.rules import test_differences
from tests.rules.every_function import every_function, one_function
from tests.rules.random_rules import random_call


@aa.score_rule(cap="head", a="query", b="key", table="lag", bias="pair", kind="key", on="lag")
def every_kind(xp, pair, cap, a, b, table, bias, kind, on):
    logit = cap * xp.tanh(pair.score / cap) * a + b + table + bias + xp.cos(pair.lag)
    logit = logit + 0.05 * (pair.query_norm2 * b - pair.key_norm2) + xp.log(pair.lag + 1)
    hidden = (pair.query_index + 2**40 * kind) % 7 == pair.key_index // 3 % 7
    return xp.where(hidden & on, -xp.inf, logit), xp.exp(-table * table)


@aa.score_rule(table="lag")
def relative(xp, pair, table):
    return pair.score + table


@aa.score_rule(softmax=False, size="head", keep="key")
def sigmoid(xp, pair, size, keep):
    return size * keep / (1 + xp.exp(-pair.score))


@pytest.mark.parametrize(
    "seed",
    [pytest.param(x, marks=[pytest.mark.slow_to_emulate] * (x > 502)) for x in range(500, 508)],
)
def test_random_rules(cuda, seed):
    random_call(seed, keys=70 + 9 * (seed % 8)).check(cuda)


def every_operand(queries, keys):
    rng = np.random.default_rng(4)
    return data(queries, keys, key_heads=1) | {
        "cap": np.array([2.0, 5.0]),
        "a": rng.uniform(0.5, 1.5, (2, 1, queries)),
        "b": rng.standard_normal((2, keys)),
        "table": rng.standard_normal((2, 81)),
        "bias": rng.standard_normal((queries, keys)),
        "kind": rng.integers(0, 5, (2, 2, keys)),
        "on": rng.random(11) < 0.7,
        "omega": rng.uniform(-1, 1, (2, 4)),
        "key_mask": padding(2, keys, 0.1),
    }


@pytest.mark.parametrize(("dtype", "timed"), [("float32", True), ("float16", False)])
def test_every_kind_of_operand_with_nan_at_hidden_pairs(cuda, dtype, timed):
    arrays = every_operand(90, 135)
    if timed:
        arrays |= {"times": sorted_times(2, 135), "key_mask": np.ones((2, 135), bool)}
    rule = partial(every_kind, causal=True, rotate_values=True)
    check_against_portable(cuda, dtype, rule, arrays)


def test_every_order_of_threads_gives_every_gradient_the_same_bits(gpu):
    rule = partial(every_kind, causal=True, rotate_values=True)
    run = partial(run_with_gradients, gpu.torch.library, "float16", "fused", rule)
    first = run(every_operand(70, 100))
    for gpu.cupy.order in ORDERS[1:]:
        for name, x in run(every_operand(70, 100)).items():
            assert x.tobytes() == first[name].tobytes(), name


@pytest.mark.parametrize("shape", [(2, 1), (9,), (2, 129), (2, 3001)], ids=str)
def test_tables_of_any_reach(cuda, shape):
    arrays = data(200, 140) | {"table": np.random.default_rng(0).standard_normal(shape)}
    arrays["query_start"] = np.array([-30, 50])
    check_against_portable(cuda, "bfloat16", relative, arrays)


def test_a_long_tables_gradient_takes_linear_memory(gpu):
    sizes, empty = [], gpu.cupy.empty
    gpu.cupy.empty = lambda shape, dtype: sizes.append(np.prod(shape)) or empty(shape, dtype)

    def largest(length):
        arrays = data(length, length, batch=1) | {"table": np.zeros((2, 2 * length + 1))}
        rule = partial(relative, window=(0, 0))
        run_with_gradients(gpu.torch.library, "bfloat16", "fused", rule, arrays)
        return max(sizes)

    assert 2.2 * largest(1024) > largest(2048)


@pytest.mark.parametrize(("queries", "size"), [(70, 1e-6), (2, 1e6)])
def test_weights_without_a_softmax_may_be_of_any_size(cuda, queries, size):
    """Float16 holds neither weight, but it holds the outputs."""
    arrays = data(queries, 300) | {"keep": padding(2, 300)[:, None]}
    q, k, v, keep = (cuda.library.array(x) for x in arrays.values())
    q, k, v = q.half(), k.half(), (v * (1e3 if size < 1 else 1e-3)).half()
    found = sigmoid(q, k, v, size, keep, impl="fused")
    expected = sigmoid(q.double(), k.double(), v.double(), size, keep, impl="portable")
    assert_close(found.cpu(), expected.cpu(), TOLERANCE["float16"])


def test_only_the_wanted_gradients_are_computed(gpu):
    arrays = data(40, 70) | {"size": np.array([0.5, 2.0]), "keep": padding(2, 70)[:, None]}
    for fixed, sweep in ((["q", "k", "v"], "query_gradients"), (["q", "size"], "key_gradients")):
        gpu.cupy.launches.clear()
        check_against_portable(gpu.torch, "float16", sigmoid, arrays, fixed)
        assert [x.name for x in gpu.cupy.launches if "gradients" in x.name] == [sweep]


def test_decoding_matches_the_whole_call(cuda):
    q, k, v = (cuda.library.array(x, "bfloat16") for x in data(270, 270, key_heads=1).values())
    table = cuda.library.array(np.random.default_rng(0).standard_normal(9), "float32")
    state, outs = aa.DecodeState(), []
    for tokens in (slice(0, 268), slice(268, 269), slice(269, 270)):
        new = (x[:, :, tokens] for x in (q, k, v))
        outs.append(aa.decode(relative, state, *new, table, causal=True, impl="fused"))
    expected = relative(q.double(), k.double(), v.double(), table, causal=True, impl="portable")
    assert_close(torch.cat(outs, 2).float().cpu(), expected.cpu(), TOLERANCE["bfloat16"])


def test_each_function_matches_numpy_over_its_whole_domain(cuda):
    sizes = [0, 1e-30, 1e-5, 0.1, 1, 2.5, 3, 88, 100, 1e10, 1e30, np.inf]
    floats = np.array([np.nan, *sizes, *(-x for x in sizes)], np.float32)
    ints = np.resize([0, 1, -1, 7, -7, 3, 2**40, -(2**63), 2**63 - 1], floats.size)
    a, b, i, j = (x.ravel() for values in (floats, ints) for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = np.array(every_function(np, a, b, i, j), np.float32)
    # With one key whose value is one, the output is the weight.
    heads, put = len(expected), cuda.library.array
    q, k = (put(np.ones((1, heads, n, 1)), "bfloat16") for n in (a.size, 1))
    found = one_function(q, k, k, *map(put, (np.arange(heads), a, b, i, j)), impl="fused")
    found = found[0, :, :, 0].float().cpu().numpy()
    np.testing.assert_allclose(found, expected, rtol=2**-7, atol=1e-37)


def test_a_span_passes_the_first_use_check(checked_gpu):
    gates = np.where(np.arange(40) == 17, -np.inf, test_differences.GATES)
    test_differences.gated(g=gates, causal=True).check(checked_gpu.torch)
