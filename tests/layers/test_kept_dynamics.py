"""An RFA layer finds its dynamics once a sequence, unless its weights change."""

import torch

import arrayattn as aa
from arrayattn.layers.torch import SCRFAAttention


@torch.no_grad()
def test_decoding_follows_a_changed_or_replaced_weight():
    torch.manual_seed(0)
    layer, x, state = SCRFAAttention(8, 2, causal=True), torch.randn(1, 4, 8), aa.DecodeState()
    layer(x[:, :2], state=state)
    layer.raw_tau.add_(3)
    torch.testing.assert_close(layer(x[:, 2:3], state=state), layer(x)[:, 2:3])
    layer.raw_eta2 = torch.nn.Parameter(layer.raw_eta2 - 3)
    torch.testing.assert_close(layer(x[:, 3:], state=state), layer(x)[:, 3:])


@torch.no_grad()
def test_a_new_sequence_follows_a_change_that_torch_does_not_count():
    torch.manual_seed(0)
    layer, x, state = SCRFAAttention(8, 2, causal=True), torch.randn(1, 4, 8), aa.DecodeState()
    layer(x, state=state)
    layer.raw_tau.data.add_(3)
    state.truncate(0)
    torch.testing.assert_close(layer(x, state=state), layer(x))
