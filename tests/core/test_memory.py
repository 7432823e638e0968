"""The portable path needs memory linear in the length, forward and backward."""

import tracemalloc

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._engines.scoring import Scoring
from tests.backends import Backend
from tests.calls import MECHANISMS, random_call
from tests.libraries import LIBRARIES


def long_call(mechanism, length, causal):
    """Narrow and with one head, so that any N×N array would dwarf all else."""
    options = {"causal": causal, "key_mask": np.arange(length) % 9 > 0}
    if mechanism == "softmax":
        options |= {"alibi": np.array([0.01]), "window": (length - 2, length - 2)}
    if mechanism == "rfa" and not causal:
        options["times"] = np.arange(length) * 0.5
    return random_call(mechanism, batch=(), heads=1, length=length, width=2, **options)


def traced_peak(function, *args, **options):
    tracemalloc.start()
    try:
        function(*args, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def numpy_peak(backend, call, via):
    return traced_peak(backend.run, call, via=via)


def mlx_peak(backend, call, via):
    mx = backend.library.xp
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    backend.run(call, via=via)
    return mx.get_peak_memory() - before


def growth(peak, backend, mechanism, causal, via, lengths):
    short, long = (peak(backend, long_call(mechanism, n, causal), via) for n in lengths)
    return long / short


@pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])
def test_numpy(mechanism, causal):
    backend = Backend(LIBRARIES["numpy"], "portable")
    assert growth(numpy_peak, backend, mechanism, causal, "vjp", (1536, 3072)) <= 2.3


@pytest.mark.libraries("mlx")
@pytest.mark.parametrize(
    ("mechanism", "impl"), [("softmax", "fused"), *((name, "portable") for name in MECHANISMS)]
)
def test_mlx_keeps_no_more_tiles_alive_for_being_lazy(library, mechanism, impl, monkeypatch):
    monkeypatch.setattr("arrayattn_backends.mlx._HAS_HOST", False)  # as under mx.compile
    backend = Backend(library, impl)
    # Tiles are longer on a GPU. MLX frees from another thread, so its peak varies by a tile or two.
    length = 1024 if backend.library.is_slow else 4096
    assert growth(mlx_peak, backend, mechanism, True, "autodiff", (length, 3 * length)) <= 4.5


@pytest.mark.libraries("mlx")
@pytest.mark.parametrize("window", [None, (200, 0)], ids=["whole", "window"])
def test_mlx_builds_a_graph_that_is_linear_in_the_length(library, window, monkeypatch):
    """Its tiles grow only if there would be too many, so a local call's work stays linear too."""
    monkeypatch.setattr("arrayattn._engines.walk._FEW_LAZY_TILES", 1)
    score, areas = Scoring.score, []

    def counted(self, tile, q):
        areas.append(tile.shape[0] * tile.shape[1])
        return score(self, tile, q)

    def tiles_and_pairs(length):  # of a result that is never evaluated
        areas.clear()
        x = library.xp.ones((1, 4, length, 2))
        aa.softmax_attention(x, x, x, window=window, impl="portable")
        return np.array([len(areas), sum(areas)])

    monkeypatch.setattr(Scoring, "score", counted)
    tiles, pairs = tiles_and_pairs(2**14) / tiles_and_pairs(2**12)
    assert tiles < 4.5
    assert pairs < 4.5 if window else pairs == 16


@pytest.mark.libraries("torch")
def test_torch_saves_no_tiles_for_its_backward(backend, mechanism):
    torch, length, saved = backend.library.xp, 1024, []

    def remember(x):
        saved.append(x.numel())
        return x

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda x: x):
        backend.run(long_call(mechanism, length, True), via="autodiff")
    assert 0 < sum(saved) < length**2 / 8


@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize("mechanism", ["softmax", "linear", "agf"])
def test_shared_heads_are_not_copied(mechanism, impl):
    """RFA is left out: each query head turns the shared keys by frequencies of its own."""
    call = random_call(mechanism, batch=(), heads=32, kv_heads=1, queries=1, length=8192, width=16)
    function, args, options = Backend(LIBRARIES["numpy"], impl).bind(call)
    keys_for_every_head = 32 * 8192 * 16 * 4
    assert traced_peak(function, *args, **options) < keys_for_every_head


@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
def test_a_sixteen_bit_cache_is_read_in_place(mechanism):
    k, state = np.ones((1, 2, 3000, 32), np.float16), aa.DecodeState()
    own = [aa.rfa_dynamics(2, 32)] if mechanism == "rfa" else []
    function, token = getattr(aa, f"{mechanism}_attention"), k[:, :, :1]
    aa.decode(function, state, k, k, k, *own)
    assert state.nbytes < 3.1 * k.nbytes
    assert traced_peak(aa.decode, function, state, token, token, token, *own) < k.nbytes / 10
