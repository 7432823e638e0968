"""What MLX makes of the kernels: their source, its transforms, and mx.fast beside them."""

import functools
import itertools

import numpy as np
import pytest

import arrayattn as aa
from arrayattn_backends.gpu.limits import DTYPES
from tests.backends import Backend
from tests.calls import random_call
from tests.compare import TOLERANCE, assert_close
from tests.libraries import LIBRARIES
from tests.metal.comparison import normal

mx = pytest.importorskip("mlx.core")

from arrayattn_backends.metal import programs  # noqa: E402
from arrayattn_backends.mlx import fast, metal  # noqa: E402
from asv_benchmarks.benchmarks._traces import as_on_a_mac, operations  # noqa: E402
from asv_benchmarks.benchmarks.mlx_operations import Operations, traced_call  # noqa: E402


@pytest.fixture
def sources(checker, monkeypatch):
    """Gives the source that MLX generates for each kernel of a call and its backward, by name."""
    from tests.metal.emulator.gpu import generated

    found, real = {}, metal._kernel

    def recording(program):
        def call(inputs, **options):
            name, source = generated(real(program), inputs, options)
            found[name] = source
            return list(map(mx.zeros, options["output_shapes"], options["output_dtypes"]))

        return call

    def of_call(call, dtype):
        found.clear()
        function, args, options = Backend(LIBRARIES["mlx"], "auto").bind(call, dtype)
        with as_on_a_mac():
            out, pullback = aa.vjp(function, *args, **options)
            pullback(out)
        return dict(found)

    monkeypatch.setattr(metal, "_kernel", recording)
    monkeypatch.setattr(fast, "_MOST_SCORES", 0)
    return of_call


@functools.cache
def check_source(name, source):
    from tests.metal.emulator import checker, library

    library.check_once(checker.translate(library.MLX_PRELUDE + source, name).text)


def softmax_with_everything(**sizes):
    alibi = np.ones(sizes["heads"])
    return random_call("softmax", softcap=2.0, alibi=alibi, bias=np.ones((7, 7)), **sizes)


CASES = {
    "softmax": functools.partial(random_call, "softmax"),
    "softmax with everything": softmax_with_everything,
    "rfa": functools.partial(random_call, "rfa"),
    "timed gaussian rfa": functools.partial(
        random_call, "rfa", times=np.arange(7.0), weight="gaussian"
    ),
    "agf": functools.partial(random_call, "agf", segments=np.arange(7) // 3),
}
# A formula changes the source in one place and a dtype and width in another, so each of both runs.
VARIANTS = zip(
    itertools.cycle(CASES), itertools.product(programs.FACTORISED_WIDTHS, DTYPES), strict=False
)


@pytest.mark.parametrize(("case", "variant"), list(VARIANTS), ids=str)
def test_the_generated_source_is_metal_and_the_same_for_any_count_of_heads(sources, case, variant):
    width, dtype = variant
    few, many = (sources(CASES[case](heads=n, width=width, batch=()), dtype) for n in (1, 9))
    assert len(few) >= 3
    assert few == many
    for name, source in few.items():
        check_source(name, source)


@pytest.mark.parametrize("passes", Operations.params[1])
@pytest.mark.parametrize("case", Operations.params[0])
def test_the_count_of_operations_does_not_grow_with_the_length(case, passes):
    short, long = (traced_call(case, passes, length) for length in Operations.params[2])
    assert len(short) == len(long) > 0
    assert ("CustomKernel" in long) == ("whole" not in case)


def test_compiling_keeps_the_search_for_live_tiles():
    def alibi(q):
        return aa.softmax_attention(q, q, q, alibi=mx.ones(2), causal=True)

    with as_on_a_mac():
        short, long = (
            operations(mx.compile(gradient(alibi)), mx.zeros((1, 2, n, 8))).count("CustomKernel")
            for n in (256, 4096)
        )
    assert long == short + (1 + 3) + (2 + 3)  # each pass's probe, and its three stages


def rfa(q, **options):
    return aa.rfa_attention(q, q, q, aa.rfa_dynamics(2, 8, like=q), causal=True, **options)


def gradient(function):
    return mx.grad(lambda q: function(q).square().sum())


def test_compiling_keeps_the_kernels():
    with as_on_a_mac():
        eager, compiled = (
            operations(function, mx.zeros((1, 2, 40, 8))).count("CustomKernel")
            for function in (gradient(rfa), mx.compile(gradient(rfa)))
        )
    assert eager == compiled > 0


@pytest.mark.libraries("mlx")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: mx.vmap(f, in_axes=1),
        lambda f: mx.vmap(gradient(f)),
        lambda f: gradient(mx.vmap(f)),
        lambda f: gradient(gradient(f)),
    ],
    ids=["vmap", "vmap of grad", "grad of vmap", "grad of grad"],
)
def test_transforms(gpu, transform):
    q = mx.array(normal(0, 2, 2, 2, 9, 8), mx.float32)
    found = transform(rfa)(q)
    assert gpu.launches
    with mx.stream(mx.cpu):
        expected = transform(functools.partial(rfa, impl="portable"))(q.astype(mx.float64))
    assert_close(found, expected, TOLERANCE["float32"])


@pytest.fixture
def fast_calls(monkeypatch):
    """The dtype and mask of each call of mx.fast, which has a fused kernel for width 64 alone."""
    calls, real = [], mx.fast.scaled_dot_product_attention

    def attention(q, k, v, *, scale, mask, force_fused=False):
        if force_fused and q.shape[-1] != 64:
            raise ValueError("no fused kernel is available")
        calls.append((q.dtype, mask))
        wide = (x.astype(mx.float32) for x in (q, k, v))
        return real(*wide, scale=scale, mask=mask).astype(q.dtype)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    return calls


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "queries": 3}], ids=str)
def test_plain_softmax_is_one_call_of_mx_fast_and_its_backward_is_ours(gpu, fast_calls, options):
    call = random_call("softmax", width=64, heads=4, kv_heads=2, **options)
    backend = Backend(LIBRARIES["mlx"], "auto")
    backend.check(call, "float16", via=None)
    assert set(fast_calls) == {(mx.float16, "causal" if options else None)}
    assert not gpu.launches
    backend.check(call, "float16", via="autodiff")
    assert [x.name.split("_")[3] for x in gpu.launches] == ["forward", "backward", "backward"]


@pytest.mark.parametrize(
    "options",
    [
        {"width": 16},
        {"causal": True, "queries": 9},
        {"causal": True, "query_start": 0, "queries": 3},
        {"window": (2, 0)},
        {"key_mask": np.arange(7) > 8},
    ],
    ids=str,
)
def test_what_mx_fast_would_get_wrong_or_not_fuse_goes_to_our_kernel(gpu, fast_calls, options):
    call = random_call("softmax", **{"width": 64} | options)
    function, args, given = Backend(LIBRARIES["mlx"], "auto").bind(call, "float16")
    assert aa.explain(function, *args, **given).path == "metal"
    assert not fast_calls
