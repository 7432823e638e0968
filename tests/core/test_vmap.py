"""`vmap` gives what a call for each item would, and makes one call where it can."""

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn._calls.call import Job
from examples.state_gallery import gated_deltanet
from tests.compare import assert_close

pytestmark = pytest.mark.libraries("torch", "mlx", "jax")

ITEMS, BATCH, HEADS, LENGTH, WIDTH = 3, 2, 4, 5, 4
DATA, GROUPED = (BATCH, HEADS, LENGTH, WIDTH), (BATCH, 2, LENGTH, WIDTH)
QKV = {"q": DATA, "k": GROUPED, "v": GROUPED}


@aa.score_rule(cap="head", table="lag", gates="span", heat="batch", shift="key", bias="pair")
def every_kind(xp, pair, cap, table, gates, heat, shift, bias):
    return cap * xp.tanh(pair.score * heat) + table - gates + shift * bias


@aa.state_rule(rate="head", mix="like_k")
def fading(xp, state, q, k, v, rate, mix):
    state = xp.exp(-rate) * state + xp.outer(k * mix, v)
    return state, q @ state


def rfa(q, k, v, omega, mu, **options):
    return aa.rfa_attention(q, k, v, aa.Dynamics(omega, mu, 0.2, 1.0, 1.0, 4.0, 1.0), **options)


# A function, the shapes of its data, and those of its parameters, which have no batch axis.
CASES = {
    "softmax": (
        lambda **x: aa.softmax_attention(**x, causal=True, return_lse=True),
        QKV | {"bias": (LENGTH, LENGTH)},
        {"alibi": (HEADS,), "sinks": ()},
    ),
    "rfa": (rfa, QKV, {"omega": (HEADS, WIDTH // 2), "mu": (HEADS,)}),
    "rule": (
        every_kind,
        QKV
        | {"gates": DATA[:3], "heat": (BATCH,), "shift": (LENGTH,)}
        | {"bias": (HEADS, LENGTH, LENGTH)},
        {"cap": (HEADS,), "table": (3,)},
    ),
    "rpc": (lambda **x: aa.rpc_attention(**x, iterations=2, lam=0.1), {"k": DATA, "v": DATA}, {}),
    "scaled": (aa.scaled_attention, QKV, {"s": (HEADS,)}),
    "scaled by a matrix": (aa.scaled_attention, QKV | {"s": (LENGTH, LENGTH)}, {}),
    "linear": (aa.linear_attention, QKV, {}),
    "agf": (
        lambda **x: aa.agf_attention(**x, causal=True),
        {"u": DATA, "s": DATA, "k": GROUPED, "v": GROUPED},
        {"theta": (3,)},
    ),
    "orthogonality": (aa.agf_orthogonality, {"u": DATA, "k": DATA}, {}),
    "state rule": (
        lambda **x: fading(**x, return_state=True),
        QKV | {"mix": (LENGTH, WIDTH), "initial_state": (2, WIDTH, WIDTH)},
        {"rate": (2,)},
    ),
    "delta rule": (
        lambda q, k, v, g, beta, **x: gated_deltanet(q, k, v, -g, beta, **x),
        QKV | {"g": GROUPED[:3], "beta": (LENGTH,)},
        {},
    ),
}
WITH_PARAMETERS = [name for name, case in CASES.items() if case[2]]


class Transforms:
    def __init__(self, library):
        self.library, self.xp = library, library.xp
        self.module = {"torch": torch.func, "mlx": library.xp}.get(library.name) or library.jax
        self.grad, self.vmap = self.module.grad, self.module.vmap

    def run(self, function, *args):
        if self.library.name == "jax":  # eagerly, each operation would be compiled
            function = self.module.jit(function)
        return function(
            *(self.library.array(x, "float32" * (x.dtype == float) or None) for x in args)
        )


@pytest.fixture
def calls(monkeypatch):
    """The lead array's batch items times heads, in each forward and each backward that is made."""
    made = {"forward": [], "backward": []}

    def watch(name, kind):
        method = getattr(Job, name)

        def watched(call, arrays, *rest):
            made[kind].append(np.prod(next(iter(arrays.values())).shape[:2]))
            return method(call, arrays, *rest)

        monkeypatch.setattr(Job, name, watched)

    for name, kind in [("output", "forward"), ("forward", "forward"), ("backward", "backward")]:
        watch(name, kind)
    return made


def outputs(found):
    return found if isinstance(found, tuple) else (found,)


def check(library, case, mapped, order="vmap of grad", **options):
    """Compare with NumPy's calls, item by item, in float64. Arrays in `options` are mapped."""
    (function, data, parameters), rng = CASES[case], np.random.default_rng(0)
    floats = {
        name: rng.uniform(0.125, 1, (ITEMS,) * (name in mapped) + shape).astype(np.float32)
        for name, shape in (data | parameters).items()
    }
    arrays = {name: x.astype(float) for name, x in floats.items()}
    arrays |= {name: options.pop(name) for name, x in [*options.items()] if hasattr(x, "shape")}
    axes = tuple(0 if name in mapped or name not in floats else None for name in arrays)
    learned = tuple(range(len(floats)))

    def loss(xp, *args):
        found = function(**dict(zip(arrays, args, strict=True)), **options)
        return sum(xp.sin(3 * x).sum() for x in outputs(found))

    items = []
    for n in range(ITEMS):
        args = [x if axis is None else x[n] for x, axis in zip(arrays.values(), axes, strict=True)]
        args = [torch.tensor(x, requires_grad=x.dtype == float) for x in args]
        value = loss(torch, *args)
        items.append([value.detach(), *torch.autograd.grad(value, args[: len(floats)])])
    values, *expected = (np.stack(parts) for parts in zip(*items, strict=True))

    transforms = Transforms(library)
    grad, vmap = transforms.grad, transforms.vmap

    def own_loss(*args):
        return loss(library.xp, *args)

    def both(*args):
        if order == "vmap of grad":
            gradients = vmap(lambda *x: tuple(grad(own_loss, learned)(*x)), axes)(*args)
        else:
            gradients = grad(lambda *x: vmap(own_loss, axes)(*x).sum(), learned)(*args)
        return vmap(own_loss, axes)(*args), *gradients

    found_values, *found = transforms.run(both, *arrays.values())
    assert_close(library.numpy(found_values), values, 1e-4)
    for name, ours, right in zip(floats, found, expected, strict=True):
        is_summed = order == "grad of vmap" and name not in mapped
        assert_close(library.numpy(ours), right.sum(0) if is_summed else right, 2e-4, name=name)


def folds(calls):
    return [ITEMS * BATCH * HEADS in calls[kind] for kind in ("forward", "backward")]


@pytest.mark.parametrize("case", CASES)
def test_each_items_gradients_of_what_the_items_share(library, case, calls):
    check(library, case, mapped=[next(iter(CASES[case][1]))])
    if (library.name, case) != ("jax", "orthogonality"):  # array code, which JAX maps itself
        assert folds(calls) == [True, True]


@pytest.mark.parametrize("case", WITH_PARAMETERS)
def test_each_item_has_its_own_parameters(library, case, calls):
    check(library, case, mapped=[*CASES[case][2], "v", "shift", "mix"], order="grad of vmap")
    assert folds(calls) == [True, True]


PADDING = np.random.default_rng(1).random((ITEMS, BATCH, LENGTH)) < [2, 0.5, 0.5, 0.5, 2]


@pytest.mark.parametrize("case", ["softmax", "rule", "linear", "state rule"])
def test_each_item_has_its_own_padding_and_documents(library, case, calls):
    options = {"key_mask": PADDING, "segments": PADDING[::-1].astype(np.int32)}
    check(library, case, mapped=CASES[case][1], order="grad of vmap", **options)
    assert folds(calls)[0]


def test_own_parameters_beside_own_padding_and_times(library):
    times = np.arange(ITEMS * LENGTH, dtype=np.int32).reshape(ITEMS, LENGTH) ** 2 % 7
    check(library, "rfa", mapped=["mu", "k"], key_mask=PADDING, times=times)


@pytest.mark.parametrize("seed", [7, np.array([7, 8, 7], np.int32)], ids=["shared", "own"])
def test_dropout_is_that_of_separate_calls(library, seed):
    check(library, "softmax", mapped=["q"], dropout=0.5, seed=seed)


@pytest.mark.libraries("mlx")
@pytest.mark.parametrize("way", ["jvp", "second derivative", "vjp"])
def test_mlx_is_not_left_to_map_bitwise_operations(library, way):
    """Dropout's hash has some with only one side mapped, which MLX gets wrong."""
    mx, x = library.xp, library.array(np.random.default_rng(0).normal(size=DATA), "float32")

    def derivative(seed):
        def attend(x):
            return aa.softmax_attention(x, x, x, dropout=0.5, seed=seed)

        if way == "vjp":
            return aa.vjp(aa.softmax_attention, x, x, x, dropout=0.5, seed=seed)[1](x)[0]
        if way == "jvp":
            return mx.jvp(attend, [x], [x])[1][0]
        return mx.grad(lambda x: mx.grad(lambda x: attend(x).square().sum())(x).square().sum())(x)

    seeds = mx.arange(ITEMS)
    assert_close(mx.vmap(derivative)(seeds), mx.stack([derivative(n) for n in seeds]), 1e-5)


@pytest.mark.libraries("mlx")
def test_mlx_maps_tangents(library):
    mx, x = library.xp, library.array(np.random.default_rng(0).normal(size=DATA), "float32")

    def tangent(direction):
        return mx.jvp(lambda x: aa.softmax_attention(x, x, x, window=(1, 1)), [x], [direction])[1][
            0
        ]

    assert_close(mx.vmap(tangent)(mx.stack([x, x * x]))[1], tangent(x * x), 1e-5)


def test_vmap_of_vmap_over_other_axes(library, calls):
    x = np.random.default_rng(0).standard_normal((HEADS, ITEMS, LENGTH, BATCH, WIDTH))
    transforms = Transforms(library)
    attend = transforms.vmap(transforms.vmap(lambda x: aa.linear_attention(x, x, x), 2), 1)
    found = library.numpy(transforms.run(attend, x))
    assert folds(calls)[0]
    assert_close(found, aa.linear_attention(*[x.transpose(1, 3, 0, 2, 4)] * 3), 2e-5)


@pytest.mark.libraries("torch")
def test_large_shared_arrays_are_not_copied_for_each_item(library, calls):
    q, k = torch.randn(64, 2, 1, 1, 64), torch.randn(2, 1, 4096, 64)
    found = torch.vmap(lambda q: aa.softmax_attention(q, k, k))(q)
    assert set(calls["forward"]) == {2}
    assert_close(found[5], aa.softmax_attention(q[5], k, k), 1e-6)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_torchs_randomness_modes(randomness):
    x = torch.randn(2, 9, 4).expand(3, 2, 9, 4)
    attend = torch.vmap(lambda x: aa.softmax_attention(x, x, x, dropout=0.5), randomness=randomness)
    found = attend(x)
    assert torch.equal(found[0], found[1]) == (randomness == "same")
