"""Edge cases of layout: views, awkward sizes and repeated calls."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.calls import random_call
from tests.compare import assert_close, assert_results_close

either_way = pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])


def reverse_axes(library, x):
    axes = tuple(reversed(range(x.ndim)))
    return x.permute(axes) if isinstance(x, torch.Tensor) else library.xp.permute_dims(x, axes)


def view(kind, library, x, dtype=None):
    """An array equal to NumPy's `x`, as a view with unusual strides."""
    if kind == "transposed":
        return reverse_axes(library, library.array(np.ascontiguousarray(x.T), dtype))
    if kind == "stepped":
        for axis in range(x.ndim):
            x = np.repeat(x, 2, axis)
        return library.array(x, dtype)[(slice(1, None, 2),) * x.ndim]
    if kind == "reversed":
        return library.array(np.flip(x), dtype)[(slice(None, None, -1),) * x.ndim]
    return library.xp.broadcast_to(library.array(x[..., :1], dtype), x.shape)


@either_way
@pytest.mark.parametrize("kind", ["transposed", "stepped", "reversed", "broadcast"])
def test_views_act_as_their_copies(backend, mechanism, causal, kind):
    library = backend.library
    if kind == "reversed" and library.package == "torch":
        kind = "transposed"  # torch has no negative strides
    key_mask = np.random.default_rng(0).random((2, 19)) < 0.8
    call = random_call(mechanism, length=19, causal=causal, key_mask=key_mask)
    cotangent = call.cotangent_for(call.args["v"].shape)
    if kind == "broadcast":
        call = call.map_data(lambda x: np.broadcast_to(x[..., :1], x.shape))
        cotangent = np.broadcast_to(cotangent[..., :1], cotangent.shape)
    call = replace(call, cotangent=cotangent)
    inputs, options = backend.prepare(call)
    for name in call.data_names if kind == "broadcast" else inputs:
        inputs[name] = view(kind, library, call.args[name], "float32")
    if kind != "broadcast":
        options["key_mask"] = view(kind, library, key_mask)
    cotangent = view(kind, library, cotangent, "float32")
    result = backend.run_prepared(call, inputs, options, cotangent=cotangent)
    assert_results_close(result, call.reference(), call.tolerance("float32"))


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("kind", ["unaligned", "swapped"])
def test_numpy_arrays_as_files_leave_them(backend, mechanism, kind):
    def unusual(x):
        if kind == "swapped":
            return x.astype(x.dtype.newbyteorder())
        return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)

    call = random_call(mechanism, width=16)
    function, args, options = backend.bind(call)
    args[: len(call.data_names)] = map(unusual, args[: len(call.data_names)])
    if kind == "swapped":
        message = f"{call.data_names[0]} must be a plain real floating point array, not .* [<>]f4"
        with pytest.raises(TypeError, match=message):
            function(*args, **options)
    else:
        expected = call.reference(gradients=False)["out"]
        assert_close(function(*args, **options), expected, call.tolerance("float32"))


def test_inputs_are_never_written_to(backend, mechanism):
    call = random_call(mechanism, causal=True, key_mask=np.tile(np.arange(7) != 2, (2, 1)))
    if mechanism == "rfa":
        call = call.but(times=np.arange(7.0) + 5)
    inputs, options = backend.prepare(call)
    expected = call.cotangent_for(call.args["v"].shape)
    cotangent = backend.library.array(expected, "float32")
    backend.run_prepared(call, inputs, options, cotangent=cotangent)
    assert (backend.library.numpy(cotangent) == expected).all()
    for name, x in inputs.items():
        assert (backend.library.numpy(x) == call.inputs[name]).all(), name
    assert mechanism != "rfa" or options["times"][0] == 5


@either_way
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 1},
        {"width": 1},
        {"width": 67, "length": 5},
        {"width": 256, "length": 3, "batch": ()},
        {"heads": 301, "length": 2, "width": 2, "batch": ()},
        {"batch": (1, 2, 1, 2), "length": 3},
    ],
    ids=lambda sizes: "{}={}".format(*next(iter(sizes.items()))),
)
def test_awkward_sizes(backend, mechanism, causal, sizes):
    if mechanism == "rfa" and sizes.get("width", 4) % 2:
        sizes = sizes | {"width": sizes["width"] + 1}
    backend.check(random_call(mechanism, causal=causal, **sizes))


@pytest.mark.libraries("numpy", "cupy", "torch_cuda")
def test_more_batch_items_than_sixteen_bits_count(backend, mechanism):
    backend.check(random_call(mechanism, batch=(66_000,), heads=1, length=2, width=2), via=None)


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "length"])
def test_offsets_past_two_to_the_31_elements(backend, mechanism, axis):
    try:
        memory = np.zeros(2**31 + 2**12, np.float32)  # only the pages that are touched exist
    except MemoryError:
        pytest.skip("no room for 8 GiB of address space")
    call = random_call(mechanism, batch=(3,), heads=3, length=3)
    inputs, options = backend.prepare(call)
    for slot, name in enumerate(call.data_names):
        strides = list(inputs[name].strides)
        strides[axis] += 4 * 2**30
        spread = np.lib.stride_tricks.as_strided(memory[slot * 256 :], (3, 3, 3, 4), strides)
        spread[...] = inputs[name]
        inputs[name] = spread
    result = backend.run_prepared(call, inputs, options)
    assert_results_close(result, call.reference(), call.tolerance("float32"))


@either_way
def test_repeated_and_concurrent_calls_give_identical_bits(backend, mechanism, causal):
    length = 20 if backend.library.is_slow else 140
    call = random_call(mechanism, heads=4, kv_heads=4 if mechanism == "rpc" else 2, length=length)
    call = call.but(causal=causal)
    first = backend.run(call)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(backend.run, [call] * 3))
    for result in results:
        for name, x in first.items():
            assert np.isfinite(x).all()
            assert result[name].tobytes() == x.tobytes(), name
