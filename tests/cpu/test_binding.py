"""What the extension accepts from Python, and what it refuses."""

import sys

import numpy as np
import pytest

import arrayattn as aa
from arrayattn_backends.cpu import extension
from tests.calls import MECHANISMS, random_call

OWN_ORDER = "<" if sys.byteorder == "little" else ">"


def respelled(x, order):
    return x.view(x.dtype.newbyteorder(order)) if isinstance(x, np.ndarray) else x


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", [OWN_ORDER, "="])
def test_a_dtype_may_spell_out_its_byte_order(fused, mechanism, dtype, order):
    call, backend = random_call(mechanism, key_mask=np.arange(7) < [[7], [5]]), fused()
    if mechanism == "rfa":
        call = call.but(times=np.arange(7.0) ** 2)
    plain = backend.run(call, dtype)
    arguments = [
        {name: respelled(x, order) for name, x in named.items()}
        for named in backend.prepare(call, dtype)
    ]
    cotangent = respelled(call.cotangent_for(plain["out"].shape).astype(dtype), order)
    for via in ("vjp", None):
        found = backend.run_prepared(call, *arguments, dtype, via, cotangent)
        np.testing.assert_equal(found, backend.run(call, dtype, via))


K = np.ones((1, 2, 3, 4))
UNALIGNED = np.zeros(K.nbytes + 1, np.uint8)[1:].view(K.dtype).reshape(K.shape)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"low": K[..., :3]}, "`low` has the wrong shape"),
        ({"low": K[0]}, "`low` has the wrong number of axes"),
        ({"low": K.astype(np.float32)}, "`low` has the wrong dtype"),
        ({"low": K.astype(K.dtype.newbyteorder())}, "`low` has the wrong dtype"),
        ({"low": UNALIGNED}, "`low` is not aligned"),
        ({"k": K[:, :, :0]}, "`k` is empty"),
        ({"threshold": None}, "`threshold` is missing"),
        ({"lwo": K}, "`lwo` does not belong"),
        ({"next": np.empty(K.shape, order="F")}, "`next` is not contiguous"),
        ({"next": np.broadcast_to(K, K.shape)}, "`next` is read-only"),
        ({"next": np.empty((1, 1, 3, 4))}, "`next` has the wrong shape"),
        ({"instruction_set": 3}, "`instruction_set` is too large"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_by_name(change, complaint):
    arguments = {"instruction_set": 0, "threads": 1, "k": K, "threshold": K[..., :1]}
    arguments |= {"cleaned": np.empty(K.shape), "next": np.empty(K.shape)}
    extension.native.pursuit(arguments)
    with pytest.raises(ValueError, match=complaint):
        extension.native.pursuit(arguments | change)


@pytest.mark.parametrize(
    ("starts", "runs", "complaint"),
    [
        ([0, 1], [[0, 3], [0, 3]], "`live_starts` has the wrong shape"),
        ([0, 1, 3], [[0, 3], [0, 3]], "`live_starts` does not divide the runs"),
        ([0, 3, 2], [[0, 3], [0, 3]], "`live_starts` does not divide the runs"),
        ([0, 1, 2], [[0, 3], [-1, 3]], "`live_runs` is not in order"),
        ([0, 2, 2], [[0, 2], [1, 3]], "`live_runs` is not in order"),
    ],
)
def test_a_list_of_tiles_that_does_not_fit_is_refused(monkeypatch, starts, runs, complaint):
    calls, pairwise = [], extension.native.pairwise
    monkeypatch.setattr(extension.native, "pairwise", calls.append)
    aa.softmax_attention(K, K, K, impl="fused")

    def listed(starts, runs):
        starts, runs = np.array(starts, np.int64), np.array(runs, np.int64)
        return calls[0] | {"live_height": 64, "live_starts": starts, "live_runs": runs}

    pairwise(listed([0, 1, 2], [[0, 3], [0, 3]]))
    with pytest.raises(ValueError, match=complaint):
        pairwise(listed(starts, runs))
