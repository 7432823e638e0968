"""One seed gives one result everywhere, and what is kept looks independent."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import arrayattn as aa
from tests import references
from tests.backends import Backend
from tests.batches.built_in import random_built_in, softmax_formula
from tests.calls import random_call
from tests.compare import assert_close, assert_results_close
from tests.libraries import LIBRARIES
from tests.rules import dense

NUMPY = Backend(LIBRARIES["numpy"], "portable")


def kept(seed, rate=0.3, length=192):
    """(2, 2, N, N) of 0 and 1, read from a call whose values are the identity."""
    flat, identity = np.zeros((2, 2, length, 1), np.float32), np.eye(length, dtype=np.float32)
    weights = aa.softmax_attention(flat, flat, identity, dropout=rate, seed=seed)
    assert_close(weights[weights > 0].mean(), 1 / length / (1 - rate), 1e-5)
    return (weights > 0).astype(float)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_the_kept_share(rate):
    found = kept(1, rate)
    assert abs(found.mean() - (1 - rate)) < 4 * np.sqrt(rate * (1 - rate) / found.size)
    # Rows and columns vary as much as independent draws would, and no more.
    for axis in (2, 3):
        assert 0.8 < found.sum(axis).var() / (192 * rate * (1 - rate)) < 1.2


def test_neighbours_heads_items_and_seeds_are_uncorrelated():
    x = kept(7)
    pairs = [(x, np.roll(x, 1, axis)) for axis in (0, 1, 2, 3, (2, 3))]
    pairs += [(x, kept(seed)) for seed in (8, 7 + 2**32, -7)]
    pairs += [(x, x.transpose(1, 0, 2, 3)[:, ::-1]), (x[:, 1], kept(8)[:, 0]), (x[1], kept(8)[0])]
    below = np.tril(np.ones((192, 192), bool), -1)
    pairs += [(x[..., below], x.mT[..., below])]
    # The four corners of a square, which a hash of the form f(row) ^ g(column) would tie together.
    centred = x - 0.7
    across = centred * np.roll(centred, 1, 3)
    pairs += [(across, np.roll(across, 1, 2))]
    for a, b in pairs:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 * np.sqrt(2 / a.size)


@pytest.mark.parametrize("seed", [5, -3, 2**31 + 1, 2**45 + 9, 2**70 + 5])
def test_a_seed_gives_the_documented_hash_on_every_path(backend, seed):
    random_built_in("softmax", 0, keys=19, dropout=0.4, seed=seed).check(backend)


@pytest.mark.parametrize(("dtype", "seed"), [("int32", -3), ("int64", -(2**45)), ("uint8", 200)])
def test_an_array_seed_is_its_integer(library, dtype, seed):
    with library.using("float64"):
        x = library.array(random_call("softmax").args["q"])
        given = [seed, library.array(np.array(seed, dtype))]
        outs = [library.numpy(aa.softmax_attention(x, x, x, dropout=0.5, seed=s)) for s in given]
    assert (outs[0] == outs[1]).all()


@pytest.mark.parametrize("kind", ["rpc", "scaled"])
def test_rpc_drops_anew_in_each_iteration_and_scaled_once(backend, kind, monkeypatch):
    seeds = iter([11, 12 + 2**32])  # RPC adds the iteration to both halves of the seed

    def dropping(q, k, v, **options):
        return dense.attention(
            softmax_formula, {}, q, k, v, {}, dropout=0.25, seed=next(seeds), **options
        )

    call = random_call(kind, causal=True)
    monkeypatch.setattr(references, "softmax_attention", dropping)
    expected = call.reference()
    assert next(seeds, None) == (None if kind == "rpc" else 12 + 2**32)
    found = backend.run(call.but(dropout=0.25, seed=11))
    assert_results_close(found, expected, call.tolerance("float32"))


@pytest.mark.parametrize("kind", ["agf", "linear"])
def test_what_has_no_weights_refuses_it(kind):
    with pytest.raises(TypeError, match="dropout"):
        NUMPY.forward(random_call(kind, dropout=0.1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_draws_a_seed_that_checkpointing_draws_again(reentrant):
    def attend(x):
        return aa.softmax_attention(x, x, x, dropout=0.5)

    def gradient(function, seed):
        torch.manual_seed(seed)
        x = torch.linspace(-1, 1, 72).reshape(2, 9, 4).requires_grad_()
        function(x).square().sum().backward()
        return x.grad

    checkpointed = gradient(lambda x: checkpoint(attend, x, use_reentrant=reentrant), 0)
    assert torch.equal(checkpointed, gradient(attend, 0))
    assert not torch.equal(checkpointed, gradient(attend, 1))


def test_mlx_draws_a_seed_or_checkpoints_with_a_given_one():
    mx = pytest.importorskip("mlx.core")

    def loss(x, seed=None):
        return aa.softmax_attention(x, x, x, dropout=0.5, seed=seed).square().sum()

    def gradient(function, seed):
        mx.random.seed(seed)
        return np.array(mx.grad(function)(mx.linspace(-1, 1, 72).reshape(2, 9, 4)))

    assert_close(gradient(loss, 0), gradient(loss, 0), 0)
    seeded = partial(loss, seed=7)
    assert_close(gradient(mx.checkpoint(seeded), 0), gradient(seeded, 1), 1e-6)
    assert not np.allclose(gradient(loss, 0), gradient(loss, 1))

    def drawing_outside(x):
        return mx.checkpoint(loss)(x, mx.array(7))

    assert_close(gradient(drawing_outside, 0), gradient(seeded, 1), 1e-6)
    with pytest.raises(RuntimeError, match=r"mx\.checkpoint.*seed="):
        gradient(mx.checkpoint(loss), 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlx_layer_refuses_to_drop_anew_under_a_checkpoint(compiled):
    mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    layer = pytest.importorskip("arrayattn.layers.mlx").LAYERS["rope"](8, 2, dropout=0.5)
    gradient = mx.grad(lambda x: nn.utils.checkpoint(layer)(x).square().sum())
    x = mx.linspace(-1, 1, 40).reshape(1, 5, 8)
    layer.eval()
    assert_close(gradient(x), mx.grad(lambda x: layer(x).square().sum())(x), 1e-6)
    layer.train()
    with pytest.raises(RuntimeError, match=r"mx\.checkpoint"):
        (mx.compile(gradient) if compiled else gradient)(x)
