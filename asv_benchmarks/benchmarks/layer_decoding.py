"""A decoding step through a torch layer, against the same projections around SDPA."""

import math
import statistics
from typing import Any

import arrayattn as aa

from ._libraries import Array, require
from ._measure import QUICK, Comparison, interleave
from ._ratio import Ratio
from ._workloads import assert_close

WIDTH, HEADS = 512, 8
_ROOM = 64  # for the steps of a round


def _with_sdpa(torch: Any, layer: Any, prompt: Array) -> Any:
    """The layer's projections in a plain module, whose cache is allocated once."""

    def heads(flat: Array) -> Array:
        return flat.view(*flat.shape[:2], -1, WIDTH // HEADS).transpose(1, 2)

    class WithSdpa(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            for name, projection in layer.named_children():
                self.add_module(name, projection)
            padded = torch.nn.functional.pad(prompt, (0, 0, 0, _ROOM))
            self.k, self.v = (heads(x(padded)).contiguous() for x in (self.k_proj, self.v_proj))
            self.lengths = [prompt.shape[1]]  # a list, since a module's attributes are slow to set

        def forward(self, x: Array) -> Array:
            stop = self.lengths[0] = self.lengths[0] + 1
            self.k[:, :, stop - 1 : stop] = heads(self.k_proj(x))
            self.v[:, :, stop - 1 : stop] = heads(self.v_proj(x))
            mixed = torch.nn.functional.scaled_dot_product_attention(
                heads(self.q_proj(x)), self.k[:, :, :stop], self.v[:, :, :stop], enable_gqa=True
            )
            return self.out_proj(mixed.transpose(1, 2).flatten(2))

    return WithSdpa()


class LayerToken(Ratio):
    """On one thread and without gradients, with 8 heads of 64."""

    params = (["sc-rfa", "rope"], ["2", "8"], ["256"] if QUICK else ["1024", "4096"])
    param_names = ("attention", "key heads", "cached")
    limit, calls, restarts = 1.1, 8, 1 if QUICK else 41

    def setup(self, attention: str, key_heads: str, cached: str) -> None:
        torch, layers = require("torch"), require("arrayattn.layers.torch").LAYERS
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        self.limit = 1.1 if (attention, cached) == ("sc-rfa", "4096") else math.inf
        layer = layers[attention](WIDTH, HEADS, kv_heads=int(key_heads), causal=True, impl="fused")
        self.length, x = int(cached), torch.randn(1, int(cached) + 1, WIDTH)
        prompt, token, self.prompt = x[:, :-1], x[:, -1:], aa.DecodeState()
        layer.eval()(prompt, state=self.prompt)
        self.plain, self.state = _with_sdpa(torch, layer, prompt), self.prompt.copy()
        self.work, self.baseline = lambda: layer(token, state=self.state), lambda: self.plain(token)
        assert_close(self.work().numpy(), layer(token, context=x).numpy(), 1e-4)

    def teardown(self, *case: str) -> None:
        require("torch").set_grad_enabled(True)

    def compare(self) -> Comparison:
        """Each step lengthens the cache, so short rounds start again from the prompt."""
        rounds = []
        for _ in range(self.restarts):
            self.state, self.plain.lengths[0] = self.prompt.copy(), self.length + 1
            self.work()  # a copy may put off its allocation until now
            rounds.append(interleave(self.work, self.baseline, budget=0, calls=self.calls))
        return Comparison(*map(statistics.median, zip(*rounds, strict=True)))
