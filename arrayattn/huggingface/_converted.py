"""How a converted attention module runs.

The model's own `forward` still projects and rotates. A hook ahead of it takes the cache away, and
passes that and the module's input down to our attention function, which calls `module.mechanism`.
A blended module also runs its old softmax there, on q and k as the model would have rotated them.
"""

from typing import Any

import torch

from arrayattn import DecodeState, decode, softmax_attention
from arrayattn.analysis import attention_weights
from arrayattn.huggingface._blend import blends, mixed, rotated
from arrayattn.huggingface._cache import States, Tokens, place_in
from arrayattn.huggingface._models import FAMILIES, NAMES
from arrayattn.huggingface._options import Options, cannot_read, with_dropout
from arrayattn.huggingface._patterns import Pattern
from arrayattn.layers._base import Layer
from arrayattn.layers._torch.module import TorchLayer
from arrayattn.layers.torch import SoftmaxAttention

OWN_DROPOUT = "_arrayattn_own_dropout"  # set where the mechanism's rate replaces the model's
REPLACES_ROPE = "_arrayattn_replaces_rope"
WANTS_WEIGHTS = "arrayattn_output_attentions"
_PASSED_DOWN = "arrayattn_inputs"
_COUNTS_UP = "arrayattn_counts_up"
_EXPECTS_MORE = "arrayattn_expects_more"


def is_converted(module: torch.nn.Module) -> bool:
    return REPLACES_ROPE in vars(module)


def mechanism_of(module: Any) -> Any:
    """The layer that runs. PEFT may have put a wrapper there, with a copy for each adapter."""
    held = module.mechanism
    if isinstance(held, Layer):
        return held
    # PEFT hands them to the wrapper's own forward, which never runs, through a hook.
    if any("adapter_names" in getattr(x, "keywords", ()) for x in held._forward_pre_hooks.values()):
        raise NotImplementedError(
            "adapter_names cannot mix adapters in a batch, since each has its own mechanisms"
        )
    return held.attend.__self__


def freeze_unused_queries(model: Any) -> None:
    """Symmetric mechanisms read no query, and DDP waits for the gradient of every live weight."""
    for module in filter(is_converted, model.modules()):
        query = FAMILIES[module.config.model_type].query
        if query and module.mechanism.symmetric and not blends(module):
            getattr(module, query).requires_grad_(False)


def has_own_cache(module: Any) -> bool:
    """Plain softmax needs only keys and values, so it uses the model's cache, whoever filled it."""
    if not is_converted(module):
        return False
    layer = mechanism_of(module)
    is_plain = type(layer) is SoftmaxAttention and not layer.symmetric and layer.window is None
    return blends(module) or not is_plain


def lacks_window(name: str, window: int) -> Exception:
    return NotImplementedError(
        f"{name} has no window, and this model has sliding_window={window}: keep such layers, or "
        "load the model with sliding_window=None"
    )


def ask_for_weights(model: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """GPT-2 keeps `output_attentions` from its attention function, so it goes by another name."""
    return args, keywords | {WANTS_WEIGHTS: keywords.get("output_attentions")}


def note_call(model: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """The model makes up the `position_ids` and the cache that it lacks. Its layers cannot tell."""
    by_name, mask = len(args) <= 1, keywords.get("attention_mask")
    has_none = by_name and keywords.get("position_ids") is None
    wants_cache = bool(keywords.get("use_cache")) or keywords.get("cache") is not None
    # A dense mask may not show the window that later calls will have.
    is_plain = by_name and (mask is None or getattr(mask, "ndim", None) == 2)
    return args, keywords | {_COUNTS_UP: has_none, _EXPECTS_MORE: wants_cache and is_plain}


def before_forward(module: Any, args: Any, keywords: dict[str, Any]) -> Any:
    if module.config._attn_implementation not in NAMES.values():
        raise ValueError(
            f"this model is converted, and {module.config._attn_implementation!r} attention would "
            "skip its mechanisms: call model.set_attn_implementation(arrayattn.huggingface."
            "register())"
        )
    x = args[0] if args else keywords["hidden_states"]
    cache = keywords.get("cache") if has_own_cache(module) else None
    rope = keywords.get("position_embeddings") if getattr(module, REPLACES_ROPE) else None
    keywords = keywords | {_PASSED_DOWN: (x, cache, rope)}
    if cache is not None:
        keywords["cache"] = None
    if rope is not None:
        cos, sin = rope
        keywords["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
    return args, keywords


def masked_keys(mask: Any, key: torch.Tensor) -> int:
    """The number of keys that the mask is for. `key` holds only the new ones."""
    if isinstance(mask, Pattern):
        return mask.keys
    return int(mask.shape[-1]) if torch.is_tensor(mask) else key.shape[-2]


def attend(
    module: Any,
    heads: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    options: Options,
    keywords: dict[str, Any],
    wants_weights: bool,
    impl: str,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The mechanism's (B, H, N, D) output, and its weights on request."""
    batch, query_heads, length, _ = heads[0].shape
    held = heads[1].shape[2]
    if _PASSED_DOWN not in keywords or (held != length and has_own_cache(module)):
        raise RuntimeError("call a converted module itself, not its forward, and pass `cache=`")
    (x, cache, rope), layer = keywords[_PASSED_DOWN], mechanism_of(module)
    layer.impl = impl
    if layer.has_penalty:
        for other in module.mechanism.modules():  # other adapters' are from earlier passes
            if isinstance(other, TorchLayer):
                other._last_penalty = None
    positions = keywords.get("position_ids") if layer.reads_positions else None
    if positions is not None:
        positions = positions.expand(batch, length)[..., None]
    tokens = Tokens(*heads, x if layer.reads_input else None, positions)
    if blends(module) and rope is not None:
        tokens = tokens._replace(old_q=rotated(tokens.q, *rope), old_k=rotated(tokens.k, *rope))

    entry = None if cache is None else place_in(cache, module.layer_idx)
    earlier = 0 if entry is None else entry.get_seq_length()
    goes_on = earlier > 0
    # One new token sees the same keys whether or not its mask is called causal.
    options = {"causal": layer.causal and length == 1} | options
    key_mask = options.pop("key_mask", None)
    old_options = with_dropout(options, options["dropout"], heads[0]) if blends(module) else {}
    options = _for_mechanism(module, options, heads[0], earlier + held)

    def inputs(tokens: Tokens, key_mask: Any, state: DecodeState | None = None) -> Options:
        positions = None if tokens.positions is None else tokens.positions[..., 0]
        # A state takes positions in every call or in none, and a later one may need them.
        if state is None and positions is not None and getattr(layer, "time_scale", 1) == 1:
            is_known = keywords.get(_COUNTS_UP) and not goes_on
            if is_known or _are_plain(layer, positions, key_mask, options.get("segments")):
                positions = None
        return options | {"key_mask": key_mask, "positions": positions}

    def for_each_query_head(x: torch.Tensor) -> torch.Tensor:
        group = query_heads // layer.heads
        return x if group == 1 else x.repeat_interleave(group, dim=1)

    def run(tokens: Tokens, key_mask: Any, states: States | None) -> torch.Tensor:
        state = None if states is None else states.new
        q = tokens.q[:, :, -length:] if layer._has_position_table else tokens.q
        out = layer.attend(q, *tokens[1:4], state=state, **inputs(tokens, key_mask, state))
        out = for_each_query_head(out)
        if not blends(module):
            return out
        q, k, v = tokens.old_heads()
        given: Options = old_options | {"key_mask": key_mask, "impl": impl}
        if states is not None:
            return mixed(layer, decode(softmax_attention, states.old, q, k, v, **given), out)
        old = softmax_attention(q[:, :, -length:], k, v, **given)
        return mixed(layer, old, out[:, :, -length:])

    weights = None
    if wants_weights:
        if goes_on:
            raise NotImplementedError("a converted layer has no output_attentions from a cache")
        function, args, bound = layer.bind_heads(*tokens[:4], **inputs(tokens, key_mask))
        weights = for_each_query_head(attention_weights(function, *args, **bound))
        if blends(module):
            given = old_options | {"key_mask": key_mask}
            old = attention_weights(softmax_attention, *tokens.old_heads(), **given)
            weights = mixed(layer, old, weights)
    if entry is None:
        return run(tokens, key_mask, None), weights

    obstacle = entry.dead_end or _obstacle_to_decoding(options)
    if goes_on and obstacle:
        raise NotImplementedError(f"a converted layer cannot go on from a cache with {obstacle}")
    entry.dead_end = obstacle
    # The mechanisms that have weights to drop are those whose state keeps each key.
    has_window = "window" in options | old_options or getattr(layer, "window", None) is not None
    entry.is_croppable = layer.takes("dropout") and not has_window
    arrays = [*heads, *layer.parameters()]
    learns = layer.training or (torch.is_grad_enabled() and any(x.requires_grad for x in arrays))
    may_decode = not (learns or layer._has_position_table)
    expects_more = keywords.get(_EXPECTS_MORE, False) and not (obstacle or cannot_read(tokens.k))
    return entry.attend(run, tokens, key_mask, may_decode, expects_more), weights


def _for_mechanism(module: Any, options: Options, q: torch.Tensor, keys: int) -> Options:
    layer = mechanism_of(module)
    options = dict(options)
    if not layer.takes("scale"):
        del options["scale"]  # `convert` saw that it is the usual one
    if "window" in options and not layer.takes("window"):
        size = options.pop("window")[0] + 1
        if keys > size:
            raise lacks_window(type(layer).__name__, size)
    rate = options.pop("dropout", 0.0)
    if getattr(module, OWN_DROPOUT):
        rate = layer.dropout if layer.training else 0.0
    return with_dropout(options, rate, q) if layer.takes("dropout") else options


def _obstacle_to_decoding(options: Options) -> str:
    if "mask" in options or "bias" in options:
        return "a dense attention mask"
    if "segments" in options:
        return "packed sequences"
    return "" if options["causal"] else "attention that is not causal"


def _are_plain(layer: Any, positions: torch.Tensor, key_mask: Any, segments: Any) -> bool:
    """Whether they count up by one as the mechanism would. It is faster without them."""
    if cannot_read(positions):
        return False
    lead = positions - torch.arange(positions.shape[1], device=positions.device)
    if layer._reads_absolute_positions:
        is_off = lead != 0 if key_mask is None else (lead != 0) & key_mask
        return segments is None and not is_off.any()
    if key_mask is not None:
        first = key_mask.expand_as(lead).int().argmax(dim=1, keepdim=True)
        lead = torch.where(key_mask, lead, lead.gather(1, first))
    jumps = lead.diff() != 0
    if segments is not None:
        jumps = jumps & (segments.diff() == 0)
    return not jumps.any()
