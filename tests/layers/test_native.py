"""A layer behaves like its framework's own: how it is built, reset, loaded and exported."""

import copy

import numpy as np
import pytest
import torch

from arrayattn.layers.torch import LAYERS
from tests.compare import assert_close
from tests.layers.frameworks import MLXFramework, TorchFramework, X, every_layer
from tests.processes import printed_by

# Those with arrays of their own, beside the projections.
OWNERS = ("alibi", "scaled", "agf", "sc-rfa")


def own_arrays(layer):
    return {key: x for key, x in layer.state_dict().items() if "_proj." not in key}


def assert_same_arrays(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@every_layer
def test_a_layer_built_on_meta_resets_to_a_fresh_one(name):
    with torch.device("meta"):
        layer = LAYERS[name](16, 2)
    assert all(x.is_meta for x in layer.state_dict().values())
    assert layer(torch.empty(3, 5, 16, device="meta")).shape == (3, 5, 16)
    for x in layer.to_empty(device="cpu").state_dict().values():
        x.fill_(torch.nan)
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    assert_same_arrays(layer.state_dict(), LAYERS[name](16, 2).state_dict())


@pytest.mark.parametrize("name", OWNERS)
def test_skip_init_takes_a_layer(name):
    layer = torch.nn.utils.skip_init(LAYERS[name], 16, 2)
    layer.reset_parameters()
    assert_same_arrays(own_arrays(layer), own_arrays(LAYERS[name](16, 2)))


@pytest.mark.parametrize(("dtype", "own"), [("bfloat16", "float32"), ("float64", "float64")])
def test_dtype_sets_the_projections_and_never_narrows_the_mechanism(framework, dtype, own):
    xp = framework.library.xp
    with framework.library.using(dtype):
        layer = framework.layers["sc-rfa"](16, 2, dtype=getattr(xp, dtype))
        layer.reset_parameters()
        assert layer.q_proj.weight.dtype == layer.out_proj.bias.dtype == getattr(xp, dtype)
        assert layer.raw_omega.dtype == layer.raw_tau.dtype == getattr(xp, own)
        assert layer(framework.library.array(np.ones((1, 3, 16)), dtype)).dtype == getattr(
            xp, dtype
        )


def test_an_mlx_layer_resets_and_copies():
    mlx = MLXFramework("mlx")
    layer, fresh = (
        mlx.build("sc-rfa", dtype=mlx.library.xp.float32),
        mlx.layers["sc-rfa"](10, 2, head_width=4),
    )
    twin, before = copy.deepcopy(layer), mlx.apply(layer)
    layer.reset_parameters()
    assert_close(mlx.apply(twin), before, 0)
    assert_close(layer.raw_tau, fresh.raw_tau, 0)
    assert not np.allclose(layer.q_proj.weight, twin.q_proj.weight)
    assert mlx.trainable(layer).keys() == mlx.trainable(fresh).keys()
    with pytest.raises(ValueError, match="device"):
        mlx.layers["softmax"](8, 2, device="cpu")


def holder_of(names):
    """A user's own Transformers model."""
    transformers = pytest.importorskip("transformers")

    class Holder(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config, layers=None):
            super().__init__(config)
            self.first = torch.nn.Linear(2, 2)
            self.layers = torch.nn.ModuleDict(layers or {x: LAYERS[x](16, 2) for x in names})
            self.post_init()

    return Holder, transformers.PreTrainedConfig()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_keeps_saved_arrays_and_starts_missing_ones(tmp_path, dtype):
    holder, config = holder_of(OWNERS)
    saved = holder(config)
    for layer in saved.layers.values():
        for x in own_arrays(layer).values():
            x += 0.123
    kept = {k: x for k, x in saved.state_dict().items() if "omega" not in k}
    saved.save_pretrained(tmp_path / "some", state_dict=kept)
    saved.save_pretrained(tmp_path / "none", state_dict={"first.weight": saved.first.weight})

    some, none = (holder.from_pretrained(tmp_path / x, dtype=dtype) for x in ("some", "none"))
    for name in OWNERS:
        fresh, moved = own_arrays(LAYERS[name](16, 2)), own_arrays(saved.layers[name])
        assert_same_arrays(own_arrays(none.layers[name]), fresh)
        expected = moved | {key: x for key, x in fresh.items() if "omega" in key}
        assert_same_arrays(own_arrays(some.layers[name]), expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_transformers_model_leaves_a_trained_mechanism_as_it_is(device):
    weights = TorchFramework("torch").build("rfa").state_dict()
    layer = LAYERS["rfa"](10, 2, head_width=4, device=device)
    layer.load_state_dict(copy.deepcopy(weights), assign=True)
    holder, config = holder_of(())
    holder(config, {"trained": layer})
    assert_same_arrays(layer.raw_tau.data, weights["raw_tau"])


_LOAD_EXPORTED = """
import sys, torch, arrayattn.layers.torch
program = torch.export.load(sys.argv[1]).module()
x, expected = torch.load(sys.argv[2])
torch.testing.assert_close(program(x), expected)
"""


def test_an_exported_program_loads_in_a_new_process(tmp_path):
    framework, names = TorchFramework("torch"), ("rope", "rpc", "agf", "sc-rfa")
    model = torch.nn.Sequential(*(framework.build(name, causal=True) for name in names)).eval()
    length = torch.export.Dim("length", min=2, max=4096)
    program = torch.export.export(model, (torch.randn(2, 6, 10),), dynamic_shapes=({1: length},))
    x, paths = torch.randn(2, 9, 10), [tmp_path / "model.pt2", tmp_path / "case.pt"]
    torch.export.save(program, paths[0])
    torch.save((x, model(x).detach()), paths[1])
    printed_by(_LOAD_EXPORTED, *paths)


@pytest.mark.parametrize("training", [False, True])
def test_a_torch_layer_in_place_of_multihead_attention_points_to_convert(training):
    block = torch.nn.TransformerEncoderLayer(8, 2, 8)
    block.self_attn = LAYERS["softmax"](8, 2)
    with pytest.raises((AttributeError, TypeError), match=r"layers\.torch\.convert"):
        block.train(training)(torch.ones(3, 1, 8))


def mlx_masks(mx):
    causal, real = np.tri(6, dtype=bool), np.arange(6) < np.array([[6], [4]])
    padding = real[:, None, None, :]
    return {
        "none": (None, {}),
        "the word": ("causal", {"causal": True}),
        "boolean": (mx.array(causal), {"causal": True}),
        "additive": (mx.where(mx.array(causal), 0, mx.finfo(mx.float32).min), {"causal": True}),
        "padding": (mx.array(padding), {"key_mask": real}),
        "additive padding": (mx.array(np.where(padding, 0, -1e9)), {"key_mask": real}),
        "both": (mx.array(causal & padding), {"causal": True, "key_mask": real}),
    }


def test_an_mlx_softmax_layer_stands_in_for_the_stock_attention():
    mlx = MLXFramework("mlx")
    from mlx import nn

    mx, x = mlx.library.xp, mlx.library.array(X, "float32")
    stock, ours = nn.Transformer(10, 2, 1, 1), nn.Transformer(10, 2, 1, 1)
    ours.update(stock.parameters())
    encoder, decoder = ours.encoder.layers[0], ours.decoder.layers[0]
    places = [(encoder, "attention"), (decoder, "self_attention"), (decoder, "cross_attention")]
    for block, place in places:
        layer, old = mlx.layers["softmax"](10, 2, bias=False), block[place]
        layer.q_proj, layer.k_proj, layer.v_proj = old.query_proj, old.key_proj, old.value_proj
        layer.out_proj = old.out_proj
        setattr(block, place, layer)
    for mask in [mask for mask, _ in mlx_masks(mx).values()] + [mx.random.normal((2, 6, 6))]:
        arguments = (x, x[:, :4] + 1, mask, "causal", None)
        assert_close(ours(*arguments), stock(*arguments), 1e-5)
        assert_close(ours.encoder(x, mask), stock.encoder(x, mask), 1e-5)


@every_layer
def test_every_mlx_layer_reads_the_encoder_layers_masks(name):
    mlx = MLXFramework("mlx")
    from mlx import nn

    block, x = nn.TransformerEncoderLayer(10, 2), mlx.library.array(X, "float32")
    block.attention = mlx.build(name)
    for label, (mask, meaning) in mlx_masks(mlx.library.xp).items():
        layer = mlx.build(name, causal=meaning.get("causal", False))
        mixed = mlx.apply(layer, np.array(block.ln1(x)), key_mask=meaning.get("key_mask"))
        middle = x + mlx.library.array(mixed)
        expected = middle + block.linear2(nn.relu(block.linear1(block.ln2(middle))))
        assert_close(block(x, mask)[:, :4], expected[:, :4], 1e-4, name=label)


def test_a_mask_that_a_compiled_mlx_layer_cannot_read_is_refused_with_advice():
    mlx = MLXFramework("mlx")
    mx, layer, x = mlx.library.xp, mlx.build("agf"), mlx.library.array(X, "float32")
    with pytest.raises(ValueError, match="pass 'causal'"):
        mx.compile(lambda x, mask: layer(x, x, x, mask))(x, mlx_masks(mx)["additive"][0])
