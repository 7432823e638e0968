"""A converted layer's place in a Transformers cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from arrayattn import DecodeState


class Tokens(NamedTuple):
    """What a mechanism reads of each token. All have the batch first, and the length at −2."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    x: torch.Tensor | None
    positions: torch.Tensor | None  # (B, N, 1)
    old_q: torch.Tensor | None = None  # for a blend, where the mechanism's lack the model's RoPE
    old_k: torch.Tensor | None = None

    def old_heads(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if self.old_q is None or self.old_k is None:
            return self.q, self.k, self.v
        return self.old_q, self.old_k, self.v

    def map(self, function: Callable[..., torch.Tensor], *others: "Tokens") -> "Tokens":
        fields: Any = zip(self, *others, strict=True)
        mapped: Any = [None if field[0] is None else function(*field) for field in fields]
        return Tokens(*mapped)


class States(NamedTuple):
    new: DecodeState
    old: DecodeState  # a blend's softmax, and otherwise empty


# Takes the tokens, their key mask, and the states if they are to be decoded.
Attend = Callable[[Tokens, torch.Tensor | None, States | None], torch.Tensor]


class MechanismCache(cache_utils.CacheLayerMixin):
    """A `DecodeState` that follows beams and crops.

    Transformers makes a cache for almost every call, and most are never used again. So tokens wait
    as they came, and enter the state only once a call without gradients goes on from them. Where
    the caller asked for the cache, as `generate` does, a prompt enters it at once. It also waits
    until the next call, which may want gradients, or may come after a crop.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reset()

    def reset(self) -> None:
        self._states = States(DecodeState(), DecodeState())
        self._waiting: Tokens | None = None
        self._real: torch.Tensor | None = None  # (B, N), False for padding
        self._is_padded = False
        self.dead_end = ""  # what about the first call rules out a second

    def attend(
        self,
        attend: Attend,
        tokens: Tokens,
        key_mask: torch.Tensor | None,
        may_decode: bool,
        expects_more: bool,
    ) -> torch.Tensor:
        """The output for new tokens. `key_mask` ends with theirs, and may reach further back."""
        earlier, (batch, _, new, _) = self.get_seq_length(), tokens.k.shape
        real = self._extended_mask(key_mask, batch, new, tokens.k.device)
        is_padded = self._is_padded or key_mask is not None
        if not earlier:
            states = self._states if may_decode and expects_more else None
            out = attend(tokens, real if is_padded else None, states)
            self._waiting = tokens
        elif self._waiting is not None and not may_decode:
            tokens = self._waiting.map(lambda *parts: torch.cat(parts, dim=-2), tokens)
            out = attend(tokens, real if is_padded else None, None)[:, :, -new:]
            self._waiting, self._states = tokens, States(DecodeState(), DecodeState())
        else:
            if self._waiting is not None and self._states.new.length == 0:
                waiting = self._waiting.map(torch.Tensor.detach)
                attend(waiting, real[:, :earlier] if is_padded else None, self._states)
            self._waiting = None
            out = attend(tokens, real[:, earlier:] if is_padded else None, self._states)
        self._real, self._is_padded = real, is_padded
        return out

    def _extended_mask(
        self, key_mask: torch.Tensor | None, batch: int, new: int, device: torch.device
    ) -> torch.Tensor:
        if key_mask is None:
            given = torch.ones((batch, new), dtype=torch.bool, device=device)
        else:
            given = key_mask.expand(batch, -1)
        if self._real is None:
            return given[:, -new:]
        real = torch.cat([self._real, given[:, -new:]], dim=1)
        if key_mask is not None and not torch.equal(real[:, -given.shape[1] :], given):
            raise ValueError(
                "attention_mask differs from the one that the cached tokens came with, and a "
                "converted layer cannot change their padding"
            )
        return real

    def get_seq_length(self) -> int:
        return 0 if self._real is None else self._real.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._real is None:
            return
        items = torch.arange(len(self._real), device=self._real.device)
        items = items[torch.as_tensor(indices, device=items.device)]
        for state in self._states:
            state.select(items)
        if self._waiting is not None:
            self._waiting = self._waiting.map(lambda x: x[items])
        self._real = self._real[items]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._real is not None:
            self.batch_select_indices(torch.arange(len(self._real)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the newest tokens. Transformers gives their number as a negative one."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens, got {tokens_to_remove}")
        if self._real is None or tokens_to_remove == 0:
            return
        length = self.get_seq_length() + int(tokens_to_remove)
        if length <= 0:
            self.reset()
            return
        if self._waiting is not None and not self.is_croppable:
            self._states = States(DecodeState(), DecodeState())
        for state in self._states:
            state.truncate(min(length, state.length))
        if self._waiting is not None:
            self._waiting = self._waiting.map(lambda x: x[..., :length, :])
        self._real = self._real[:, :length]

    def update(self, *states: Any, **options: Any) -> Any:
        raise ValueError("this cache was filled by a converted layer, and only that can go on")

    lazy_initialization = update


def place_in(cache: Any, index: int) -> MechanismCache:
    """The layer's entry in the cache, which takes the place of the empty one made for it."""
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        cache = cache.self_attention_cache
    if not isinstance(cache, cache_utils.DynamicCache) or cache.offloading:
        kind = "an offloaded one" if getattr(cache, "offloading", False) else type(cache).__name__
        raise NotImplementedError(f"a converted model needs a plain DynamicCache, not {kind}")
    layers: list[Any] = cache.layers
    while len(layers) <= index:
        layers.append(cache_utils.DynamicLayer())
    if not isinstance(layers[index], MechanismCache):
        if layers[index].get_seq_length():
            raise ValueError(
                f"the cache's layer {index} holds keys that were not made by this one. Of the "
                'converted layers only "softmax" can take them, as prefix tuning needs'
            )
        layers[index] = MechanismCache()
    entry: MechanismCache = layers[index]
    return entry
