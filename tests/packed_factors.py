"""Packed calls of AGF, its penalty and linear attention, and what separate calls give."""

from dataclasses import replace
from functools import cache

import numpy as np

from tests.calls import Call, random_call, rounded
from tests.compare import Reference

# Documents of one token, edges inside and between blocks, and documents that span several.
ROWS = ((1, 1, 30, 33, 70, 1, 2, 162, 30), (256, 1, 73))


def labels(rows):
    """A label comes back, since only a change of value starts a document."""
    return np.array([np.repeat(np.arange(len(row)) % 2, row) for row in rows])


def documents(rows):
    for item, lengths in enumerate(rows):
        for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
            yield slice(item, item + 1), slice(stop - length, stop)


def separately(call, rows):
    """The literal reference on each document, put together."""
    total = {f"grad_{name}": np.zeros(x.shape) for name, x in call.args.items()}
    is_penalty, mask = call.function == "agf_orthogonality", call.options["key_mask"]
    shape = (
        (len(rows),) if is_penalty else (*call.args["u" if "u" in call.args else "q"].shape[:3], 3)
    )
    total["out"], cotangent = np.zeros(shape), call.cotangent_for(shape)
    counts, parts = np.zeros(len(rows)), []
    for item, tokens in documents(rows):
        counts[item] += mask[item, tokens].any()
    for item, tokens in documents(rows):
        if is_penalty and not mask[item, tokens].any():
            continue
        part = (item, slice(None), tokens)
        alone = call.map_data(lambda x, part=part: x[part]).but(key_mask=mask[item, tokens])
        parts.append(replace(alone, cotangent=cotangent[item if is_penalty else part]).reference())
        for name, x in parts[-1].items():
            place = ... if name == "grad_theta" else item if x.ndim == 1 else part
            total[name][place] += x / counts[item] if is_penalty else x
    return total if is_penalty else Reference.made_of(total, parts)


@cache
def packed_case(mechanism, causal=False, rows=ROWS):
    """The call and its result. Keys differ widely between documents, and padding holds NaN."""
    sizes = {"batch": (len(rows),), "kv_heads": 1, "length": sum(rows[0]), "width": 5}
    call = random_call(mechanism.replace("penalty", "agf"), **sizes, value_width=3, causal=causal)
    if mechanism == "penalty":
        call = Call("agf_orthogonality", {"u": 3 * call.args["u"], "k": call.args["k"]})
    k, mask = call.args["k"].copy(), np.random.default_rng(0).random(labels(rows).shape) < 0.8
    for number, (item, tokens) in enumerate(documents(rows)):
        k[item, :, tokens] += (0, 400, 1e30, 0, -60)[number % 5]
        mask[item, tokens] &= number != 3
    call = call.but(k=k, key_mask=mask).map_data(lambda x: rounded(x, "float32"))
    expected = separately(call, rows)
    keys = [name for name in "kv" if name in call.args]
    garbage = {name: np.where(mask[:, None, :, None], call.args[name], np.nan) for name in keys}
    return call.but(**garbage, segments=labels(rows)), expected


def assert_nan_stays_in_its_document(backend, mechanism, causal):
    clean, expected = packed_case(mechanism, causal)
    inside = np.zeros(labels(ROWS).shape, bool)
    inside[0, 2:32] = inside[0, 138:300] = True
    inside = inside[:, None, :, None]
    found = backend.run(clean.map_data(lambda x: np.where(inside, np.nan, x)))
    assert np.isnan(found["out"][0, :, 299]).all()
    for name in found.keys() - {"grad_theta"}:
        outside = (np.where(inside, 0, x[name]) for x in (found, expected))
        np.testing.assert_allclose(*outside, atol=1e-4, equal_nan=False, err_msg=name)
