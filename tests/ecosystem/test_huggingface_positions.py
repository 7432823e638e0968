"""Every converted layer that reads a position or a lag follows `position_ids`."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")
huggingface = pytest.importorskip("arrayattn.huggingface")

from tests.compare import assert_close  # noqa: E402
from tests.ecosystem.tiny_models import TOKENS, assert_same, converted  # noqa: E402

OF_POSITIONS = ["alibi", "scaled:length=9", "fading", "tabled", "indexed", "heated"]
REAL = torch.tensor([[1, 1, 0, 0, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0, 1, 1]]).bool()
POSITIONS = (REAL.cumsum(1) - 1).where(REAL, -7)


@pytest.mark.parametrize("attention", [*OF_POSITIONS, "rope", "sc-rfa", "forgetting"])
def test_padding_inside_a_row_is_no_distance(attention):
    model = converted("llama", attention)
    own = [x for name, x in model.named_parameters() if ".mechanism." in name]
    own.append(model.model.layers[0].self_attn.k_proj.weight)
    found = model(TOKENS, REAL, POSITIONS).logits[REAL]
    rows = zip(TOKENS, REAL, strict=True)
    expected = torch.cat([model(row[real][None]).logits[0] for row, real in rows])
    assert_same(found, expected)
    gradients = (torch.autograd.grad(x.sin().sum(), own) for x in (found, expected))
    for ours, alone in zip(*gradients, strict=True):
        assert_close(ours, alone, 1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("attention", OF_POSITIONS)
def test_a_gap_in_the_positions_is_a_gap_in_the_row(kind, attention):
    model, places = converted(kind, attention), torch.tensor([[0, 1, 5, 6, 8]])
    real = torch.zeros(1, 9).scatter(1, places, 1).bool()
    inputs = {"attention_mask": torch.ones_like(places), "position_ids": places}
    expected = model(TOKENS[:1], attention_mask=real)[0][real]
    assert_same(model(TOKENS[:1][real][None], **inputs)[0][0], expected)


@pytest.mark.parametrize("attention", OF_POSITIONS)
def test_packed_documents_count_from_their_own_start(attention):
    model, positions = converted("llama", attention), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
    packed = model(TOKENS, position_ids=positions, use_cache=False).logits
    assert_same(packed[:, 3:], model(TOKENS[:, 3:]).logits)


@pytest.mark.parametrize("attention", OF_POSITIONS)
@torch.no_grad()
def test_a_cache_follows_positions_that_turn_irregular_later(attention):
    model, cache = converted("llama", attention), transformers.DynamicCache()
    for start, stop in [(0, 1), (1, 2), (2, 6), (6, 7), (7, 9)]:
        inputs = TOKENS[:, start:stop], REAL[:, :stop], POSITIONS[:, start:stop]
        found = model(*inputs, cache=cache).logits
    assert_same(found, model(TOKENS, REAL, POSITIONS).logits[:, 7:])


def test_alibi_follows_positions_under_an_additive_mask():
    model = converted("llama", "alibi")
    allowed = (REAL[:, None, None] & torch.ones(9, 9).tril().bool()) | torch.eye(9).bool()
    found = model(TOKENS, torch.where(allowed, 0.5, -torch.inf), POSITIONS).logits
    assert_same(found[REAL], model(TOKENS, REAL, POSITIONS).logits[REAL])


def test_positions_are_followed_in_one_compiled_graph():
    model = converted("llama", "alibi/heated/indexed/scaled:length=9", num_hidden_layers=4)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(*(m(TOKENS, REAL, POSITIONS).logits[REAL] for m in (compiled, model)))
