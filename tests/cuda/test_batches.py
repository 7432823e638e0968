"""Packing, dropout, masks, sinks and the other options of real batches, on the CUDA kernels."""

from functools import partial

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests.calls import DYNAMICS, random_call
from tests.compare import TOLERANCE, assert_close
from tests.cuda.cases import check_against_portable, data, padding, sorted_times

both_paths = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
both_rules = pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
# For an option that has programs of its own.
built_apart = pytest.mark.parametrize(
    ("mechanism", "dtype"),
    [("softmax", "float32"), pytest.param("rfa", "bfloat16", marks=pytest.mark.slow_to_emulate)],
)
# Documents of one token, with edges inside tiles and on them, and with a label that comes back.
SEGMENTS = np.stack(
    [np.repeat([0, 1, 0, 2, 3], x) for x in ([1, 40, 23, 1, 85], [64, 1, 2, 80, 3])]
)


def rfa(q, k, v, **options):
    return aa.rfa_attention(q, k, v, aa.Dynamics(*map(options.pop, DYNAMICS)), **options)


def dynamics(heads=2, **changes):
    return {x: random_call("rfa", heads=heads, width=8).args[x] for x in DYNAMICS} | changes


def check(cuda, dtype, mechanism, arrays, **options):
    if mechanism == "rfa":
        arrays = dynamics(mu=np.array([0.02, 0.5])) | arrays  # one head has a far field
    function = partial(rfa if mechanism == "rfa" else aa.softmax_attention, **options)
    return check_against_portable(cuda, dtype, function, arrays, fixed=["times"])


@both_rules
@both_paths
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (50, 9)}], ids=str)
def test_segments(cuda, mechanism, dtype, options):
    arrays = data(150, 150) | {"segments": SEGMENTS, "key_mask": padding(2, 150, 0.1)}
    check(cuda, dtype, mechanism, arrays, **options)


@pytest.mark.parametrize("restart", [False, True])
def test_packed_times(cuda, restart):
    times = sorted_times(2, 150) % (60 if restart else np.inf)
    arrays = data(150, 150) | {"segments": SEGMENTS, "key_mask": padding(2, 150), "times": times}
    check(cuda, "float32", "rfa", arrays)


@both_rules
@pytest.mark.parametrize("start", [0, -40, 100, 2**33, np.array([-3, 70])], ids=str)
def test_query_start(cuda, mechanism, start):
    arrays, options = data(70, 150), {"causal": True, "query_start": start}
    if isinstance(start, np.ndarray):
        arrays["query_start"] = options.pop("query_start")
    check(cuda, "float32", mechanism, arrays, **options)


def test_a_start_for_each_item_among_documents(cuda):
    arrays = data(70, 150) | {"segments": SEGMENTS, "query_start": np.array([80, 5])}
    check(cuda, "float32", "rfa", arrays)


@built_apart
def test_dropout_takes_the_pairs_that_the_portable_path_takes(cuda, mechanism, dtype):
    arrays = data(70, 150, key_heads=1) | {"segments": SEGMENTS}
    check(cuda, dtype, mechanism, arrays, dropout=0.3, seed=2**40 + 5, return_lse=True)


@both_paths
def test_sinks_and_the_log_sum_exp(cuda, dtype):
    key_mask = padding(2, 90)
    key_mask[1, :40] = False  # so that some rows hold only their sink
    arrays = data(90, 90) | {"sinks": np.array([-1.0, 6.0]), "key_mask": key_mask}
    check(cuda, dtype, "softmax", arrays, causal=True, return_lse=True)


@pytest.mark.parametrize(
    "shape", [(70, 100), (2, 2, 70, 100), (2, 1, 1, 100), (2, 70, 1), (1, 1)], ids=str
)
def test_dense_masks(cuda, shape):
    mask = np.random.default_rng(1).random(shape) < 0.6
    check(
        cuda, "float32", "softmax", data(70, 100) | {"mask": mask}, window=(60, 60), return_lse=True
    )


@built_apart
def test_a_dense_bias_beside_a_mask(cuda, mechanism, dtype):
    rng = np.random.default_rng(0)
    bias = np.where(rng.random((2, 70, 100)) < 0.1, -np.inf, rng.standard_normal((2, 70, 100)))
    bias[0, 3] = -np.inf
    arrays = data(70, 100) | {"bias": bias, "mask": np.tri(70, 100, 10, dtype=bool)}
    check(cuda, dtype, mechanism, arrays)


def test_the_gradient_of_a_shared_bias_is_not_held_for_every_head(gpu):
    gpu.cupy.properties["multiProcessorCount"] = 1
    sizes, empty = [], gpu.cupy.empty
    gpu.cupy.empty = lambda shape, dtype: sizes.append(np.prod(shape)) or empty(shape, dtype)
    bias = np.random.default_rng(0).standard_normal((250, 200))
    check(gpu.torch, "float32", "softmax", data(250, 200) | {"bias": bias}, window=(70, 20))
    assert max(sizes) < 1.1 * 4 * bias.size


def test_a_row_of_the_lowest_bias_in_16_bits_is_uniform(cuda):
    q, k, v = (cuda.library.array(x, "bfloat16") for x in data(40, 100).values())
    bias = cuda.library.array(np.full((40, 100), torch.finfo(torch.bfloat16).min), "bfloat16")
    out = aa.softmax_attention(q, k, v, bias=bias, impl="fused").float().cpu()
    assert_close(out, v.float().mean(2, keepdim=True).expand_as(out).cpu(), TOLERANCE["bfloat16"])


def test_soft_capping_with_alibi(cuda):
    arrays = data(70, 100) | {"alibi": np.array([0.5, 0.03])}
    check(cuda, "float32", "softmax", arrays, softcap=1.5, causal=True)


def test_values_far_from_zero_keep_their_gradients_in_16_bits(cuda):
    arrays = data(70, 70)
    check(cuda, "bfloat16", "softmax", arrays | {"v": arrays["v"] + 4})


@pytest.mark.parametrize("name", ["mask", "key_mask", "segments"])
def test_a_tile_with_no_allowed_pair_costs_no_product(gpu, name):
    def products(**options):
        arrays = data(128, 128, batch=1, heads=1, key_heads=1) | options
        return gpu.products(lambda: check(gpu.torch, "bfloat16", "softmax", arrays))

    side = np.arange(128) // 32 % 2
    value, share = {
        "mask": (side[:, None] == side, 2),
        "key_mask": (side[None] == 0, 2),
        "segments": (side[None], 4),
    }[name]
    assert 0 < share * products(**{name: value}) == products()


@pytest.mark.parametrize("packed", [False, True], ids=["one document", "packed"])
def test_damped_rfa_with_times_and_scattered_padding_is_linear(gpu, packed):
    def tiles(length):
        arrays = data(length, length, batch=1, heads=1, key_heads=1) | dynamics(1, mu=np.ones(1))
        arrays |= {"key_mask": padding(1, length), "times": sorted_times(1, length)}
        if packed:
            arrays["segments"] = np.arange(length)[None] // (length // 2)
        return gpu.waits(lambda: check(gpu.torch, "float32", "rfa", arrays))

    assert 0 < tiles(1024) < 2.4 * tiles(512)


@both_rules
@both_paths
def test_a_few_queries_share_their_keys_between_blocks(cuda, mechanism, dtype):
    arrays = data(3, 530, key_heads=1) | {"key_mask": padding(2, 530)}
    arrays["key_mask"][1, :300] = False  # a whole split
    if mechanism == "softmax":
        arrays["sinks"] = np.array([0.0, 5.0])
    check(cuda, dtype, mechanism, arrays, causal=True, return_lse=True)


def test_decoding_one_token_fills_the_device(gpu):
    q, k, v = (gpu.numpy.library.array(x, "float16") for x in data(1, 4096, batch=1).values())
    aa.softmax_attention(q, k, v, impl="fused")
    assert [x[:2] for x in gpu.cupy.launches] == [("pairwise_forward", 2 * 32), ("merge_splits", 1)]
