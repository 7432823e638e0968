"""Other libraries' attention modules, with one of our mechanisms between their projections.

`convert` changes a module's class to one of these, so they have no constructors of their own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from arrayattn._routing.dispatch import backend_of
from arrayattn.analysis import attention_weights
from arrayattn.layers._definitions import Scaled
from arrayattn.layers._masks import HIDDEN, mask_options
from arrayattn.layers._torch.module import TorchLayer


def _add_mask(
    options: dict[str, Any], layer: TorchLayer, mask: Tensor, q: Tensor, k: Tensor
) -> None:
    """Add a mask, boolean with True to attend or else additive, to the options of `attend`."""
    has_no_values = torch.compiler.is_compiling() or mask.is_meta
    if has_no_values and mask.is_floating_point() and not layer.takes("bias"):
        # torch's Transformer makes every mask additive, and a graph cannot branch on the values.
        hidden = mask <= HIDDEN
        torch._assert_async((hidden | (mask == 0)).all(), "this mechanism cannot take a bias")
        mask = ~hidden
    # An empty slice tells whether there are values to read: under vmap there are not.
    may_read = not has_no_values and backend_of(mask=mask).host_copy(mask[..., :0]) is not None
    new = mask_options(layer, mask, q.shape[2], k.shape[2], may_read=may_read)
    for name, value in new.items():
        if name in options:
            value = options[name] + value if name == "bias" else options[name] & value
        options[name] = value


class ConvertedMultiheadAttention(nn.MultiheadAttention):
    mechanism: TorchLayer

    @staticmethod
    def describe(module: nn.MultiheadAttention) -> dict[str, Any]:
        return {"width": module.embed_dim, "heads": module.num_heads, "dropout": module.dropout}

    @staticmethod
    def check(module: nn.MultiheadAttention, layer: TorchLayer) -> None:
        name = type(layer).__name__
        needs_tokens = layer.symmetric or layer.reads_input or layer.causal_only
        # Scaled Attention's S has rows and columns for such keys too.
        reads_positions = layer.knows_positions or (
            layer.reads_positions and not isinstance(layer, Scaled)
        )
        if (module.bias_k is not None or module.add_zero_attn) and (
            needs_tokens or reads_positions or getattr(layer, "window", None)
        ):
            raise ValueError(
                f"add_bias_kv and add_zero_attn add keys that are no tokens, which {name} needs"
            )
        if module.kdim != module.embed_dim and needs_tokens:
            raise ValueError(f"its keys have a kdim of their own, which {name} cannot take")

    def adopt(self, mechanism: TorchLayer) -> None:
        self.mechanism = mechanism
        # TransformerEncoderLayer's fast path never calls us, and it is not taken without this.
        self._qkv_same_embed_dim = False
        if mechanism.symmetric and self.q_proj_weight is not None:
            self.q_proj_weight.requires_grad_(False)  # or DDP would wait for its gradient

    def _reset_parameters(self) -> None:
        self._qkv_same_embed_dim = self.in_proj_weight is not None
        super()._reset_parameters()
        self._qkv_same_embed_dim = False
        self.mechanism.reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            has_mask = key_padding_mask is not None or attn_mask is not None
            if has_mask or need_weights or not (query is key is value and self.batch_first):
                raise ValueError(
                    "a nested tensor is for batch-first self-attention, with no mask and "
                    "need_weights=False"
                )
            return self._attend_nested(query, is_causal), None
        layer, is_batched = self.mechanism, query.ndim == 3
        is_compiling = torch.compiler.is_compiling()
        # `x.transpose(0, 1)`, written out for each, is self-attention too. Most need not know.
        must_know = layer.symmetric or (
            (layer.reads_input or layer.causal_only) and not is_compiling
        )
        is_self = query is key or (must_know and torch.equal(query, key))
        x, context, value = (self._batch_first(tokens) for tokens in (query, key, value))
        q, k, v = self._project(x, context, value)
        options: dict[str, Any] = {} if is_self else {"context": context}
        # As in torch, the hint stands for the mask only where nothing else needs the mask.
        is_trusted = is_causal and key_padding_mask is None and not need_weights
        is_square = is_causal and q.shape[2] == k.shape[2]
        if is_square and (is_trusted or is_compiling or attn_mask is None):
            options["causal"] = True
        elif attn_mask is not None:
            _add_mask(options, layer, self._pairs(attn_mask, len(x)), q, k)
        elif is_causal:
            raise ValueError("is_causal needs an attn_mask where queries and keys differ in number")
        if key_padding_mask is not None:
            expected = context.shape[:2] if is_batched else context.shape[1:2]
            if key_padding_mask.shape != expected:
                raise ValueError(
                    f"key_padding_mask has shape {tuple(key_padding_mask.shape)}; "
                    f"expected {tuple(expected)}"
                )
            _add_mask(options, layer, _to_attend(key_padding_mask)[..., None, None, :], q, k)
        if not is_trusted:  # torch puts them last, where its hint hides them
            k, v = self._add_keys(k, v, options)
        if layer.causal_only:  # it was built causal, and must refuse a call that is not
            options.setdefault("causal", False)

        out = self.out_proj(layer._join(layer.attend(q, k, v, x, **options)))
        weights = None
        if need_weights:
            function, args, keywords = layer.bind_heads(q, k, v, x, dropout=0.0, **options)
            weights = attention_weights(function, *args, **keywords).to(out.dtype)
            weights = weights.roll(context.shape[1] - k.shape[2], -1)  # torch's own keys come last
            weights = weights.mean(1) if average_attn_weights else weights
        if not is_batched:
            return out[0], None if weights is None else weights[0]
        return out if self.batch_first else out.transpose(0, 1), weights

    def _attend_nested(self, nested: Tensor, is_causal: bool) -> Tensor:
        """In inference, `TransformerEncoder` drops the padding, and later puts zeros there."""
        x, lengths = nested.to_padded_tensor(0.0), [len(tokens) for tokens in nested.unbind()]
        positions = torch.arange(x.shape[1], device=x.device)
        padding = positions >= torch.tensor(lengths, device=x.device)[:, None]
        out, _ = self.forward(x, x, x, padding, need_weights=False, is_causal=is_causal)
        rows = [tokens[:length] for tokens, length in zip(out, lengths, strict=True)]
        return torch.nested.as_nested_tensor(rows, layout=nested.layout)

    def _batch_first(self, tokens: Tensor) -> Tensor:
        if tokens.ndim not in (2, 3):
            raise ValueError(f"expected tokens with 2 or 3 axes, not shape {tuple(tokens.shape)}")
        if tokens.ndim == 2:
            return tokens[None]
        return tokens if self.batch_first else tokens.transpose(0, 1)

    def _project(self, *tokens: Tensor) -> list[Tensor]:
        weights: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        if self.in_proj_weight is not None:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [
            self.mechanism._split(functional.linear(x, weight, bias))
            for x, weight, bias in zip(tokens, weights, biases, strict=True)
        ]

    def _pairs(self, attn_mask: Tensor, batch: int) -> Tensor:
        if attn_mask.ndim == 3 and len(attn_mask) == batch * self.num_heads:
            attn_mask = attn_mask.unflatten(0, (batch, self.num_heads))
        elif attn_mask.ndim != 2:
            raise ValueError(
                f"attn_mask has shape {tuple(attn_mask.shape)}; expected (queries, keys) or "
                f"({batch * self.num_heads}, queries, keys)"
            )
        return _to_attend(attn_mask)

    def _add_keys(self, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Those of `add_bias_kv` and `add_zero_attn`. They go first, where `causal` sees them."""
        added = []
        if self.bias_k is not None and self.bias_v is not None:
            added.append([self.mechanism._split(x).to(k.dtype) for x in (self.bias_k, self.bias_v)])
        if self.add_zero_attn:
            added.append([k.new_zeros(1, self.num_heads, 1, self.head_dim)] * 2)
        if not added:
            return k, v
        for name, allowed in (("key_mask", True), ("mask", True), ("bias", 0.0)):
            if name in options:
                options[name] = functional.pad(options[name], (len(added), 0), value=allowed)
        keys, values = zip(*added, strict=True)
        return (
            torch.cat([*(x.expand(len(k), -1, -1, -1) for x in keys), k], dim=2),
            torch.cat([*(x.expand(len(v), -1, -1, -1) for x in values), v], dim=2),
        )


def _to_attend(mask: Tensor) -> Tensor:
    """In `nn.MultiheadAttention`'s boolean masks, True hides."""
    return ~mask if mask.dtype == torch.bool else mask


class ConvertedViTAttention(nn.Module):
    """timm's `Attention`. Some of its versions have no `norm`, and most no `gate`."""

    mechanism: TorchLayer
    scale: float
    qkv: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module
    proj: nn.Module
    proj_drop: nn.Module

    @staticmethod
    def describe(module: Any) -> dict[str, Any]:
        return {
            "width": module.qkv.in_features,
            "heads": module.num_heads,
            "head_width": module.head_dim,
            "dropout": module.attn_drop.p,
        }

    @staticmethod
    def check(module: Any, layer: TorchLayer) -> None:
        if module.scale != module.head_dim**-0.5:
            raise ValueError("its scale is not 1/√D, and timm's own two paths disagree on it then")

    def adopt(self, mechanism: TorchLayer) -> None:
        self.mechanism = mechanism
        if mechanism.symmetric:  # or DDP would wait for a gradient that never comes
            self.q_norm.requires_grad_(False)

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        layer = self.mechanism
        q, k, v = layer._split(self.qkv(x)).chunk(3, dim=1)
        q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        options: dict[str, Any] = {"causal": is_causal}
        if attn_mask is not None and not is_causal:  # timm lets is_causal win
            options = {}
            _add_mask(options, layer, attn_mask, q, k)
        mixed = layer._join(layer.attend(q, k, v, x, **options))
        norm, gate = getattr(self, "norm", None), getattr(self, "gate", None)
        mixed = mixed if norm is None else norm(mixed)
        mixed = mixed if gate is None else mixed * gate(x).sigmoid()
        out: Tensor = self.proj_drop(self.proj(mixed))
        return out
