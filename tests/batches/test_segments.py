"""A packed call equals separate calls on its documents."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import Call, random_call
from tests.compare import Reference, assert_results_close

# One token alone, at both ends too, and edges inside every kernel's tiles.
LONG = [[1, 70, 1, 1, 76, 1], [150]]
SHORT = [[1, 5, 3], [4, 4, 1]]


def labels(lengths):
    return np.array([np.repeat(np.arange(len(row)) % 2, row) for row in lengths])


def separately(call, lengths):
    """The references of each item's documents, put together like that of one call."""
    by_token = [*call.data_names, *(x for x in ("key_mask", "times") if x in call.options)]
    cotangent = call.cotangent_for(call.args[call.data_names[0]].shape)
    result = {f"grad_{name}": np.zeros_like(x) for name, x in call.inputs.items()}
    result["out"], parts = np.zeros_like(cotangent), []
    for item, row in enumerate(lengths):
        for start, stop in itertools.pairwise(np.cumsum([0, *row])):
            tokens = np.s_[item : item + 1, :, start:stop]
            places = {x: tokens if x in call.args else tokens[::2] for x in by_token}
            if np.ndim(call.args.get("s")) == 2:
                places["s"] = np.s_[start:stop, start:stop]
            part = call.but(**{x: (call.args | call.options)[x][at] for x, at in places.items()})
            parts.append(replace(part, cotangent=cotangent[tokens]).reference())
            for name, x in parts[-1].items():
                at = tokens if name == "out" else places.get(name.removeprefix("grad_"), ...)
                result[name][at] += x
    return Reference.made_of(result, parts)


def check(backend, call, lengths):
    packed = call.but(segments=labels(lengths))
    assert_results_close(backend.run(packed), separately(call, lengths), call.tolerance("float32"))


@pytest.mark.parametrize("causal", [False, True])
def test_every_mechanism(backend, mechanism, causal):
    lengths = SHORT if backend.library.is_slow else LONG
    check(backend, random_call(mechanism, length=sum(lengths[0]), causal=causal), lengths)


@pytest.mark.libraries("numpy", "cupy")
@pytest.mark.parametrize("causal", [False, True])
def test_with_padding_and_shared_heads(backend, mechanism, causal):
    key_mask = np.random.default_rng(0).random((2, 150)) < 0.7
    shared = {} if mechanism == "rpc" else {"kv_heads": 1}
    call = random_call(mechanism, length=150, causal=causal, key_mask=key_mask, **shared)
    check(backend, call, LONG)


@pytest.mark.libraries("numpy", "cupy")
@pytest.mark.parametrize("restart", [False, True])
def test_times_may_restart_or_leap_and_the_far_field_is_per_document(backend, restart):
    rng = np.random.default_rng(0)
    times, key_mask = rng.integers(0, 4, (2, 150)).cumsum(-1), rng.random((2, 150)) < 0.9
    times[0, 73:] += -times[0, 73] if restart else 10**6
    call = random_call("rfa", length=150, causal=True, times=times, key_mask=key_mask)
    check(backend, call.but(mu=np.array([0.01, 2.0])), LONG)


def test_a_matrix_keeps_its_place_in_the_row(backend):
    matrix = np.random.default_rng(0).integers(-4, 5, (9, 9)) / 8
    check(backend, random_call("scaled", length=9).but(s=matrix), SHORT)


def test_rope_restarts(portable):
    check(portable, Call("rope", {"x": random_call("softmax", length=9).args["q"]}), SHORT)


@pytest.mark.libraries("numpy", "cupy")
@pytest.mark.parametrize("causal", [False, True])
def test_a_huge_document_leaves_its_neighbours_alone(backend, mechanism, causal):
    call = random_call(mechanism, length=9, causal=causal, segments=labels(SHORT))
    loud = call.map_data(lambda x: x * np.where(labels(SHORT) == 1, 1e6, 1)[:, None, :, None])
    quiet = np.broadcast_to(labels(SHORT)[:, None] == 0, (2, 2, 9))
    np.testing.assert_allclose(
        backend.forward(loud)[quiet], backend.forward(call)[quiet], rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("kind", ["softmax", "linear", "scaled", "agf", "rfa"])
def test_fewer_queries_are_the_last_and_more_are_refused(kind):
    call = random_call(kind, length=9)

    def run(rows):
        cut = call.but(**{x: call.args[x][:, :, rows] for x in call.query_names})
        args, _ = cut.arrange(cut.args, aa.Dynamics)
        return getattr(aa, call.function)(*args, segments=labels(SHORT))

    np.testing.assert_allclose(run(np.arange(4, 9)), run(np.arange(9))[:, :, 4:], atol=1e-12)
    with pytest.raises(ValueError, match="q has 10 tokens and k only 9"):
        run(np.arange(10) % 9)
