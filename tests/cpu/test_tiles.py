"""Every instruction set, at sizes on both sides of each lane, strip, tile, block and chunk."""

import numpy as np
import pytest

from arrayattn._engines.causal_factors import as_recurrent
from arrayattn_backends.cpu import CpuKernel
from arrayattn_backends.problems import Factorised, GraphFilter
from tests.calls import random_call, rounded
from tests.compare import assert_close
from tests.cpu.oracle import check

LENGTHS = (1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 80, 81, 97, 129, 150)
WIDTHS = (2, 4, 6, 8, 14, 16, 18, 32, 48, 50, 64, 66, 82)


def drawn_call(mechanism, seed):
    rng = np.random.default_rng(seed)
    length, width = LENGTHS[seed % len(LENGTHS)], WIDTHS[seed % len(WIDTHS)]

    def perhaps():
        return rng.random() < 0.4

    options = {"causal": perhaps(), "length": length, "width": width, "seed": seed}
    if perhaps():
        options["key_mask"] = rng.random((2, length)) < rng.choice([0.2, 0.9])
    if mechanism == "rpc":
        options |= {"rule": "admm", "lam": 0.25} if perhaps() else {}
        return random_call(mechanism, **options, iterations=1 + seed % 3)
    options["kv_heads"] = 1 if perhaps() else 2
    if perhaps():
        options["queries"] = int(rng.choice([n for n in LENGTHS if n <= length]))
    if perhaps():
        options["value_width"] = int(rng.choice(WIDTHS)) - 1
    if mechanism in ("softmax", "rfa") and perhaps():
        options["window"] = tuple(int(side) for side in rng.choice([0, 1, 15, 16, 50], 2))
    if mechanism == "softmax" and perhaps():
        options["alibi"] = np.array([0.5, 0.03125])
    if mechanism == "rfa":
        options["rotate_values"] = "value_width" not in options
        options["weight"] = "gaussian" if perhaps() else "student"
        if perhaps():
            options["times"] = np.cumsum(rng.exponential(1, (2, length)), axis=-1)
    return random_call(mechanism, **options)


CALLS = {
    mechanism: [drawn_call(mechanism, seed) for seed in range(count * len(LENGTHS))]
    for mechanism, count in {"softmax": 3, "rfa": 4, "agf": 2, "linear": 2, "rpc": 1}.items()
}


@pytest.mark.parametrize("name", CALLS)
def test_edges_match_the_portable_path(fused, instruction_set, name):
    backend = fused(instruction_set)
    for seed, call in enumerate(CALLS[name]):
        try:
            check(backend, call)
        except AssertionError as error:
            error.add_note(f"drawn_call({name!r}, {seed})")
            raise


@pytest.mark.parametrize("extra", [0, 1])
def test_rpc_with_as_many_iterations_as_one_call_keeps_and_more(fused, extra):
    iterations = CpuKernel.most_kept_iterations + extra
    # So small a scale keeps the iterations from amplifying rounding.
    check(fused(), random_call("rpc", iterations=iterations, rule="admm", lam=0.25, scale=2**-10))


@pytest.mark.parametrize("name", ["softmax", "rfa"])
@pytest.mark.parametrize("queries", [1, 2, 4])
def test_few_queries_over_many_left_padded_keys(fused, instruction_set, name, queries):
    key_mask = np.arange(200) >= np.array([[0], [70]])
    call = random_call(name, length=200, queries=queries, width=16, causal=True, key_mask=key_mask)
    check(fused(instruction_set), call)


@pytest.mark.parametrize("name", ["agf", "linear"])
def test_causal_keys_that_climb_and_fall_by_hundreds(fused, instruction_set, name):
    call = random_call(name, length=100, width=6, causal=True)
    steps = np.random.default_rng(0).choice([0, 0, 0, 19, 21, 300, -300], call.args["k"].shape)
    k = rounded(call.args["k"] + np.cumsum(steps, axis=-2), "float32")
    check(fused(instruction_set), call.but(k=k))


@pytest.mark.parametrize("causal", [False, True])
def test_linear_attention_of_very_negative_inputs(fused, instruction_set, causal):
    call = random_call("linear", length=70, width=6, causal=causal)
    q, k = (rounded(call.args[name] - 1000, "float32") for name in "qk")
    check(fused(instruction_set), call.but(q=q, k=k))


@pytest.mark.parametrize("name", ["softmax", "rfa", "agf", "linear", "rpc"])
@pytest.mark.parametrize("causal", [False, True])
def test_nan_reaches_every_row_that_depends_on_it(fused, instruction_set, name, causal):
    backend = fused(instruction_set)
    for queries in [None] if name == "rpc" else [None, 1]:
        call = random_call(name, length=70, queries=queries, width=6, causal=causal)
        clean = backend.forward(call)
        for argument in call.data_names:
            x = call.args[argument].copy()
            x[0, 0, -min(5, x.shape[2]), 3] += 1
            moved = np.abs(backend.forward(call.but(**{argument: x})) - clean) > 1e-5
            x[x != call.args[argument]] = np.nan
            out = backend.forward(call.but(**{argument: x}))
            assert moved.any()
            assert np.isnan(out[moved]).all(), argument
            np.testing.assert_array_equal(out[1], clean[1])


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("threads", [1, 4])
def test_a_scan_goes_on_from_its_summary(instruction_set, filtered, threads):
    kernel = CpuKernel(threads=lambda: threads, _instruction_set=instruction_set)
    data = np.random.default_rng(0).standard_normal((4, 1, 1, 3000, 18))

    def scan(part, past=None):
        q, k, v, s = data[..., part, :]
        graph_filter = GraphFilter(s, np.array([[1.0, 0.5]]), ((1, 0, 0),)) if filtered else None
        problem = as_recurrent(Factorised(q, k, v, graph_filter))
        return kernel.recurrent_forward(problem._replace(initial=past))

    whole, _ = scan(slice(None))
    past = None
    for part in (slice(0, 45), slice(45, 46), slice(46, 2900), slice(2900, None)):
        out, past = scan(part, past)
        assert_close(out, whole[..., part, :], 1e-12)
