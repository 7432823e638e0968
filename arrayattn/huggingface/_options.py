"""From the mask and the keywords of Transformers' attention call to the options of ours."""

from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

from arrayattn.huggingface._masks import LazyMask
from arrayattn.huggingface._patterns import Pattern

Options = dict[str, Any]


def mask_options(
    mask: Any, query: torch.Tensor, keys: int, is_causal: bool, sliding_window: int | None
) -> tuple[Options, int]:
    """The options that say a mask, and how many of the keys they are for."""
    queries = query.shape[-2]
    if isinstance(mask, LazyMask):
        fits = mask.shape[-2:] == (queries, keys)
        mask = mask.claim.pattern if fits and mask.claim.pattern is not None else mask.dense()
    if mask is None:
        mask = _missing_mask(queries, keys, is_causal, sliding_window)
    if isinstance(mask, Pattern):
        return _spelled_out(mask, query.device), mask.keys
    if not torch.is_tensor(mask) or mask.ndim != 4:
        got = tuple(mask.shape) if torch.is_tensor(mask) else type(mask).__name__
        raise NotImplementedError(
            f"expected an attention mask of shape (batch, 1 or heads, queries, keys), got {got}"
        )
    if mask.dtype == torch.bool:
        return _boolean_options(mask, queries, keys, sliding_window), keys

    allowed = ~(mask < torch.finfo(mask.dtype).min / 2)  # so that NaN stays in the bias
    options = _boolean_options(allowed, queries, keys, sliding_window)
    # Eager gives a wholly hidden row the mean of the values. Unless it is a causal model's left
    # padding, the model may go on to use it.
    hidden_rows = ~allowed.any(dim=-1, keepdim=True)
    if cannot_read(mask) or ("causal" not in options and hidden_rows.any()):
        return {"mask": allowed | hidden_rows, "bias": mask}, keys
    if mask.requires_grad or (allowed & (mask != 0)).any():
        options["bias"] = mask
    return options, keys


def packed_segments(query: torch.Tensor, keys: int, starts: Any, key_starts: Any) -> torch.Tensor:
    """Segments from `cu_seq_lens_q` and `cu_seq_lens_k`, which count through the whole batch."""
    batch, _, queries, _ = query.shape
    same = torch.is_tensor(starts) and torch.is_tensor(key_starts) and queries == keys
    if not same or not (cannot_read(starts) or torch.equal(starts, key_starts)):
        raise NotImplementedError(
            "cu_seq_lens_q and cu_seq_lens_k must be equal, and the cache empty: arrayattn does "
            "not serve continuous batching"
        )
    tokens = torch.arange(batch * queries, device=query.device).view(batch, queries)
    return torch.bucketize(tokens, starts.to(tokens), right=True)


def with_segments(options: Options, segments: torch.Tensor) -> Options:
    """Both kinds of edge hold. Segments only rise along a row, so a sum changes at each."""
    return options | {"segments": segments + options.get("segments", 0)}


def with_dropout(options: Options, rate: float, like: torch.Tensor) -> Options:
    """The seed is drawn here, so that a recorded call and the weights drop the same entries."""
    if not rate:
        return options
    return options | {"dropout": rate, "seed": torch.randint(2**31, (), device=like.device)}


def cannot_read(x: torch.Tensor) -> bool:
    """Whether x has no values, or a choice made from them would be fixed in a trace."""
    return is_tracing(x) or x.is_meta


def _spelled_out(pattern: Pattern, device: torch.device) -> Options:
    options: Options = {"causal": True} if pattern.causal else {}
    if pattern.window is not None:
        options["window"] = pattern.window
    if pattern.key_mask is not None:
        options["key_mask"] = pattern.key_mask.to(device)
    if pattern.segments is not None:
        options["segments"] = pattern.segments.to(device)
    return options


def _missing_mask(queries: int, keys: int, is_causal: bool, sliding_window: int | None) -> Pattern:
    if sliding_window is not None and keys > sliding_window:
        raise NotImplementedError(
            f"the model asks for sliding_window={sliding_window} but passes no mask to say "
            "where the window lies"
        )
    if is_causal and queries not in (1, keys):
        raise NotImplementedError(
            f"the model asks for causal attention of {queries} queries on {keys} keys, but passes "
            "no mask to say where the queries lie"
        )
    return Pattern(keys, is_causal and queries == keys)


def _boolean_options(
    mask: torch.Tensor, queries: int, keys: int, sliding_window: int | None
) -> Options:
    """Say a dense mask with `key_mask`, `causal` and `window` if they give exactly that mask."""
    if mask.shape[1] != 1 or mask.shape[-1] != keys:
        return {"mask": mask}
    if mask.shape[-2] == 1:
        return {"key_mask": mask[:, 0, 0]}
    if cannot_read(mask):
        return {"mask": mask}

    dense = mask[:, 0]
    key_mask = dense.any(dim=-2)
    everything = dense.new_ones((queries, keys))
    offset = keys - queries
    causal = everything.tril(offset)
    patterns: list[tuple[Options, torch.Tensor]] = [({"causal": True}, causal), ({}, everything)]
    if sliding_window is not None:
        reach = sliding_window - 1
        recent = everything.triu(offset - reach)
        patterns += [
            ({"causal": True, "window": (reach, 0)}, recent & causal),
            ({"window": (reach, reach)}, recent.tril(offset + reach)),
        ]
    for options, pattern in patterns:
        if torch.equal(dense, pattern & key_mask[:, None, :]):
            return {**options, "key_mask": key_mask}
    return {"mask": mask}
