"""The pairwise kernels through the real launchers, at sizes that cross the tiles' edges."""

import numpy as np
import pytest

import arrayattn as aa
from tests import spoiled_tokens
from tests.calls import random_call
from tests.compare import TOLERANCE, assert_close, assert_results_close
from tests.core.test_reference_vectors import FILES, load
from tests.metal.comparison import check, normal
from tests.rules import test_differences

B, H, N, D = 2, 2, 75, 12
RNG = np.random.default_rng(0)
Q, K, V = (normal(seed, B, H, N, D) for seed in (3, 4, 5))
KEY_MASK = RNG.random((B, N)) < 0.8
SEGMENTS = np.array([np.repeat([0, 1, 2, 0], [1, 40, 1, 33]), np.repeat([5, 6], [32, 43])])
UNIX_TIMES = 1.7e9 + np.cumsum(RNG.random((B, N)), axis=1)

OPTIONS = {
    "whole": {},
    "causal": {"causal": True, "return_lse": True},
    "window": {"window": (37, 5), "key_mask": KEY_MASK},
    "packed": {"segments": SEGMENTS, "key_mask": KEY_MASK, "return_lse": True},
    "packed and causal": {"segments": SEGMENTS, "causal": True, "window": (20, 0)},
    "mask": {"mask": RNG.random((B, 1, N, N)) < 0.1, "return_lse": True},
    "dropout": {"dropout": 0.3, "seed": 2**40 + 7, "segments": SEGMENTS},
    "earlier start": {"causal": True, "query_start": -40},
    "starts": {"causal": True, "query_start": np.array([50, -3]), "dropout": 0.5, "seed": 1},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


@every_option
def test_softmax(metal, options):
    check(metal, aa.softmax_attention, Q, K, V, **options)
    sinks = np.array([1.5, -np.inf])
    check(metal, aa.softmax_attention, Q, K[:, :1], V, sinks=sinks, wrt=["sinks"], **options)


@every_option
def test_rfa(metal, options):
    call = random_call("rfa", width=D)
    check(metal, aa.rfa_attention, Q, K, V, call.arrange(call.args, aa.Dynamics)[0][3], **options)


@pytest.mark.parametrize(
    "path", [x for x in FILES if not x.stem.startswith("agf")], ids=lambda path: path.stem
)
def test_the_authors_vectors(metal, path):
    call, expected = load(path)
    result = metal.run(call, via="autodiff")
    assert_results_close(result, expected, call.tolerance("float32"))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 700), (33, 64), (64, 65)])
@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
def test_shapes_against_the_literal_references(metal, mechanism, queries, keys):
    sizes = {"batch": (), "heads": 4, "kv_heads": 2, "queries": queries, "length": keys}
    metal.check(random_call(mechanism, causal=True, **sizes), via="autodiff")


@pytest.mark.parametrize(("dtype", "width"), [("float16", 64), ("bfloat16", 100)])
def test_narrow_types_and_wide_heads(metal, dtype, width):
    q, k, v = (normal(seed, 1, 40, size) for seed, size in enumerate([width, width, width - 3]))
    check(metal, aa.softmax_attention, q, k, v, dtype=dtype, causal=True)
    dynamics = aa.rfa_dynamics(H, D)
    check(metal, aa.rfa_attention, Q[0], K[0], V[0], dynamics, dtype=dtype, rotate_values=False)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow_to_emulate)]
)
def test_the_widest_heads(metal, dtype):
    q, k, v = (normal(seed, 1, 40, size) for seed, size in enumerate([256, 256, 250]))
    check(metal, aa.softmax_attention, q, k, v, dtype=dtype, causal=True)


@pytest.mark.slow_to_emulate
def test_the_widest_heads_turned_and_with_a_table(metal):
    rule = aa.score_rule(table="lag")(lambda xp, pair, table: pair.score + table)
    q, k, v = (normal(seed, 1, 40, 256) for seed in range(3))
    options = {"omega": normal(3, 128), "wrt": ["omega"], "rotate_values": True}
    check(metal, rule, q, k, v, normal(4, 21), **options)


@pytest.mark.exhaustive
def test_the_widest_heads_need_their_barrier(gpu, mps):
    gpu.change = lambda x: x.replace("BARRIER;\n        const int seen", "const int seen")
    with pytest.raises(AssertionError, match="out "):
        check(mps, aa.softmax_attention, *[normal(0, 1, 40, 256)] * 3)


def test_phases_keep_their_digits_far_from_the_origin(metal):
    times = UNIX_TIMES + 1e6 * (np.arange(N) > 5)
    check(metal, aa.rfa_attention, Q, K, V, aa.rfa_dynamics(H, D), times=times, window=(9, 0))


def test_learned_times(metal):
    times, dynamics = np.cumsum(np.abs(normal(6, B, N)) + 1 / 16, axis=1), aa.rfa_dynamics(H, D)
    options = {"times": times, "wrt": ["times"], "causal": True, "key_mask": KEY_MASK}
    check(metal, aa.rfa_attention, Q, K, V, dynamics, **options)


@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
def test_masked_keys_may_hold_anything(metal, mechanism):
    call = random_call(mechanism, length=N, key_mask=KEY_MASK)
    hidden = {x: np.where(KEY_MASK[:, None, :, None], call.args[x], np.nan) for x in "kv"}
    metal.check(call.but(**hidden), expected=call.reference())


def test_large_logits_get_the_same_bits_in_both_passes(metal):
    check(metal, aa.softmax_attention, 64 * Q, 64 * K, V, scale=1.0, causal=True)


@aa.score_rule(cap="head", before="query", upto="key", table="lag", bias="pair", group="key")
def every_kind(xp, pair, cap, before, upto, table, bias, group):
    logit = cap * xp.tanh(pair.score / cap) + before * upto + table + bias - pair.key_norm2 / 16
    is_hidden = (group == 0) & (pair.query_index % 3 == 0)
    return xp.where(is_hidden, -xp.inf, logit), 1 / (1 + pair.query_norm2 + xp.abs(pair.lag) / 8)


@pytest.mark.parametrize(
    ("reach", "options"), [(0, "whole"), (5, "starts"), (40, "packed"), (6000, "earlier start")]
)
def test_a_rule_with_every_kind_of_operand(metal, reach, options):
    tokens = normal(6, B, 1, N), normal(7, H, N), normal(8, H, 2 * reach + 1), normal(9, N, N)
    operands = np.array([3.0, 5.0]), *tokens, np.arange(N) % 4
    check(metal, every_kind, Q, K, V, *operands, **OPTIONS[options])


@aa.score_rule(softmax=False, near="lag", far="lag", allowed="pair", steps="pair")
def unnormalised(xp, pair, near, far, allowed, steps):
    return xp.where(allowed, near * xp.sin(pair.score) + far * (steps // 3), xp.log(pair.lag + 1))


@pytest.mark.parametrize("queries", [2, N])
def test_a_rule_without_a_softmax(metal, queries):
    pairs = RNG.random((H, queries, N)) < 0.7, RNG.integers(-9, 9, (B, 1, 1, N))
    operands = normal(6, 7), normal(7, H, 41), *pairs
    check(metal, unnormalised, Q[:, :, -queries:], K, V, *operands, causal=True)


@pytest.mark.parametrize("mechanism", ["softmax", "rfa", "linear"])
def test_decoding_reads_its_cache_in_place(metal, mechanism):
    call = random_call(mechanism, length=40, kv_heads=1, causal=True)
    function, args, options = metal.bind(call)
    count, state, outs = len(call.data_names), aa.DecodeState(), []
    for rows in (slice(0, 35), slice(35, 36), slice(36, 37), slice(37, 40)):
        tokens = [x[:, :, rows] for x in args[:count]]
        out = aa.decode(function, state, *tokens, *args[count:], impl=options["impl"])
        outs.append(metal.library.numpy(out))
    assert_close(np.concatenate(outs, 2), call.reference(False)["out"], TOLERANCE["float32"])


def test_torch_runs_the_same_kernels(mps):
    check(mps, aa.softmax_attention, Q, K[:, :1], V, dtype="bfloat16", **OPTIONS["starts"])
    tokens = normal(6, B, 1, N), normal(7, H, N), normal(8, 9), normal(9, N, N)
    operands = np.array([3.0, 5.0]), *tokens, np.arange(N) % 4
    options = {"omega": normal(10, H, D // 2), "wrt": ["omega"], **OPTIONS["mask"]}
    check(mps, every_kind, Q, K, V, *operands, rotate_values=True, **options)
    check(mps, aa.linear_attention, Q, K, V, segments=np.arange(N) // 9)


@pytest.mark.parametrize("name", spoiled_tokens.names(pytest.mark.slow_to_emulate))
def test_a_spoiled_token_reaches_only_the_rows_that_see_it(metal, name):
    spoiled_tokens.CASES[name].check(metal)


def test_a_span(mps):
    gates = np.where(np.arange(40) == 17, -np.inf, test_differences.GATES)
    test_differences.gated(g=gates, causal=True).check(mps)
