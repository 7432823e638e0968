"""Attention over parts of the keys, merged, equals the whole."""

from dataclasses import replace

import numpy as np
import pytest

import arrayattn as aa
from tests.batches.built_in import random_built_in
from tests.compare import assert_close, assert_results_close

CUT = 7


def halves(given):
    """The first keys and the last. The first queries see none of the last."""
    for start, keys in ((0, np.s_[:, :, :CUT, :]), (-CUT, np.s_[:, :, CUT:, :])):
        yield given | {"k": given["k"][keys], "v": given["v"][keys], "query_start": start}


@pytest.mark.parametrize("via", ["autodiff"])
@pytest.mark.parametrize("kind", ["softmax", "rfa"])
def test_by_autodiff(backend, kind, via):
    whole = random_built_in(kind, 0, keys=16, causal=True, return_lse=True)
    attend = whole.function

    def merged(**given):
        return aa.merge_attention(*zip(*(attend(**part) for part in halves(given)), strict=True))

    replace(whole, function=merged).check(backend, via=via)


def test_by_vjp():
    whole = random_built_in("softmax", 0, keys=16, causal=True, return_lse=True)
    parts = [aa.vjp(aa.softmax_attention, **x, wrt=[*"qkv"]) for x in halves(whole.arguments)]
    (out, lse), pullback = aa.vjp(aa.merge_attention, *zip(*(x for x, _ in parts), strict=True))
    cotangents = zip(*pullback(whole.cotangents()), strict=True)
    dq, dk, dv = zip(
        *(back(d) for (_, back), d in zip(parts, cotangents, strict=True)), strict=True
    )
    found = {"out": out, "lse": lse, "grad_q": sum(dq)}
    found |= {"grad_k": np.concatenate(dk, axis=2), "grad_v": np.concatenate(dv, axis=2)}
    assert_results_close(found, whole.reference(), 1e-9)


def test_parts_with_no_key_add_nothing_whatever_they_hold(library):
    outs = [library.array(x, "float32") for x in ([[np.nan], [np.nan]], [[3.0], [0.0]])]
    lses = [library.array(x, "float32") for x in ([-np.inf, -np.inf], [1e30, -np.inf])]
    out, lse = map(library.numpy, aa.merge_attention(outs, lses))
    assert_close(out, [[3], [0]], 0)
    assert lse.tolist() == [np.float32(1e30), -np.inf]


OUT, LSE = np.ones((2, 3, 4)), np.ones((2, 3))


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least one"),
        ([OUT, OUT], [LSE], "2 outs and 1 lses"),
        (OUT, LSE, "must be a list"),
        ([OUT], [LSE[..., None]], r"lses\[0\] has shape"),
        ([OUT, OUT[:1]], [LSE, LSE], r"outs\[1\] has shape"),
        ([OUT, OUT.astype(np.float32)], [LSE, LSE], "dtype"),
    ],
)
def test_wrong_parts_are_named(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aa.merge_attention(outs, lses)
