"""A call that was captured in a CUDA graph, or traced by mx.compile, is right for new values."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn._routing import first_use
from arrayattn_backends.cuda import pairwise as cuda_pairwise
from arrayattn_backends.metal import pairwise as metal_pairwise
from arrayattn_backends.skipping import device
from arrayattn_backends.torch import TorchBackend
from examples import gallery
from tests.cuda.emulator.graph import CaptureError, capture
from tests.libraries import LIBRARIES
from tests.rules.random_rules import exact
from tests.rules.skipping_on_gpus import pulled_back
from tests.rules.test_skipping import assert_same, call_of, data
from tests.states.cases import case, labels

exhaustive = pytest.mark.exhaustive
N = 200


class Change(NamedTuple):
    """A call's arrays when it is recorded, and those that are new when it is replayed."""

    function: object
    arrays: dict
    new: dict
    options: dict
    moves_tiles: bool = False


def tokens(seed, length=N):
    return {name: x[:, :1] for name, x in data(seed, length=length).items()}


def fade():
    steep, gentle = {"slope": np.array([2.0])}, {"slope": np.array([2.0**-7])}
    return Change(call_of("fades").function, tokens(0) | steep, tokens(1) | gentle, {}, True)


def gates():
    def of(seed, size, *documents):
        log_gates = -size * exact(np.random.default_rng(seed).uniform(0, 1, (1, N)))
        return tokens(seed) | {"log_gates": log_gates, "segments": labels(documents)}

    function = gallery.forgetting_attention
    return Change(function, of(0, 4, 10, N - 10), of(1, 2.0**-5, N - 5, 5), {"causal": True}, True)


def neighbourhood():
    narrow, wide = ({"radius": np.array([x])} for x in (1, 6))
    function = gallery.neighbourhood_attention
    return Change(function, tokens(0) | narrow, tokens(1) | wide, {"columns": 20}, True)


def gated_deltanet():
    call = case("gated_deltanet", 40, 5, 3, 1, 1).with_initial_state()
    old = call.args | call.options | {"segments": labels((40,)), "key_mask": np.ones((1, 40), bool)}
    new = {name: x[:, :, ::-1] for name, x in old.items() if x.dtype.kind == "f"}
    new |= {"segments": labels((7, 33)), "key_mask": np.arange(40)[None] % 5 > 0}
    return Change(call.rule, old, new, {})


def causal_linear():
    return Change(aa.linear_attention, tokens(0, 40), tokens(1, 40), {"causal": True})


@pytest.fixture(autouse=True)
def _short_calls_search(monkeypatch):
    monkeypatch.setattr(device, "fewest_keys", lambda _: 0)


@pytest.fixture
def library(emulator, monkeypatch):
    monkeypatch.setattr(TorchBackend, "on_accelerator", lambda *_: True)
    return LIBRARIES["torch" if emulator.name == "cuda" else "mlx"]


def placed(library, arrays):
    dtypes = {name: "float32" if x.dtype.kind == "f" else None for name, x in arrays.items()}
    return {name: library.array(x, dtypes[name]) for name, x in arrays.items()}


def recorded(emulator, library, change):
    """A function from new arrays to the output and the gradients, with v as the cotangent."""
    names = [name for name, x in change.arrays.items() if x.dtype.kind == "f"]
    given, options = placed(library, change.arrays), change.options | {"impl": "fused"}

    def on_torch():
        out, pullback = aa.vjp(change.function, **given, **options, wrt=names)
        return [out, *pullback(given["v"])]

    def on_mlx(arrays):
        def attend(*varied):
            return change.function(**arrays | dict(zip(names, varied, strict=True)), **options)

        outs, gradients = library.xp.vjp(attend, [arrays[x] for x in names], [arrays["v"]])
        return [*outs, *gradients]

    if emulator.name == "cuda":
        on_torch()  # compiles
        with capture(emulator.gpu) as graph:
            results = on_torch()

        def replay(arrays):
            for name, x in arrays.items():
                given[name].copy_(x)
            graph.replay()
            return results
    else:
        replay = emulator.gpu.compiled(on_mlx, given)

    def on_host(arrays):
        found = map(library.numpy, replay(placed(library, arrays)))
        return dict(zip(["out", *names], found, strict=True))

    return on_host


def check(replay, change):
    new = change.arrays | change.new
    assert_same(replay(new), pulled_back(change.function, new, new["v"], **change.options))


@pytest.mark.parametrize(
    ("checked_emulator", "make"),
    [
        pytest.param(name, make, marks=[exhaustive] * (name == "metal" or number > 1))
        for name in ("cuda", "metal")
        for number, make in enumerate([fade, gated_deltanet, gates, neighbourhood, causal_linear])
    ],
    indirect=["checked_emulator"],
)
def test_a_replay_is_right_for_new_values(emulator, library, make):
    change = make()
    check(recorded(emulator, library, change), change)
    if change.moves_tiles:
        explain = partial(aa.explain, change.function, **change.options, impl="fused")
        old, new = (explain(**placed(library, x)).visited for x in (change.arrays, change.new))
        assert old < new


@exhaustive
def test_a_list_that_is_kept_from_an_earlier_call_gives_a_wrong_replay(
    emulator, library, monkeypatch
):
    change, kept, on_cuda = fade(), [], emulator.name == "cuda"
    module = cuda_pairwise if on_cuda else metal_pairwise
    search = module.list_tiles

    def stale(launcher, problem, arguments, *rest):
        lists = search(launcher, problem, arguments, *rest)
        kept.append(lists if on_cuda else lists[0])
        if on_cuda:
            arguments.queries.listed = kept[0].data_ptr()
        return lists if on_cuda else [kept[0], *lists[1:]]

    monkeypatch.setattr(module, "list_tiles", stale)
    change.function(**placed(library, change.arrays), impl="fused")
    replay = recorded(emulator, library, change)
    with pytest.raises(AssertionError, match=r"^out"):
        check(replay, change)


@pytest.mark.parametrize("checked_emulator", ["cuda"], indirect=True)
def test_capture_refuses_what_a_gpu_would(emulator, library, monkeypatch):
    change, x = fade(), torch.ones(3)
    call = partial(change.function, **placed(library, change.arrays), impl="fused")

    def refuses(reason, work):
        with pytest.raises(CaptureError, match=reason), capture(emulator.gpu):
            work()

    for read in (x.tolist, x.sum().item, lambda: x[x > 0], lambda: bool(x[0])):
        refuses("waits for the device", read)
    for copy in (lambda: torch.asarray(1.0), lambda: x[[0, 1]]):
        refuses("from the host", copy)
    refuses("is compiled", call)
    monkeypatch.setattr("arrayattn._routing.choice.first_use_failure", first_use.first_use_failure)
    refuses("from the host", call)
