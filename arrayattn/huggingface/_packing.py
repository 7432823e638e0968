"""Keep the documents of a packed batch apart in every layer of a fused model.

A batch may mark them in three ways. The recurrent layers read `seq_idx`, and Transformers' masks
read `position_ids`, though only without a cache and a padding mask. So a hook gives each its own.
"""

from typing import Any

import torch

from arrayattn.huggingface._options import cannot_read

Keywords = dict[str, Any]


def marked_starts(keywords: Keywords, tokens: torch.Tensor) -> torch.Tensor | None:
    """(B, N), True where `seq_idx` or `cu_seq_lens_q` begins a document after a row's first."""
    (batch, length), device = tokens.shape[:2], tokens.device
    numbers, edges = keywords.get("seq_idx"), keywords.get("cu_seq_lens_q")
    starts = None
    if numbers is not None:
        if tuple(numbers.shape) not in ((batch, length), (1, length)):
            raise ValueError(f"seq_idx has shape {tuple(numbers.shape)}; expected {batch, length}")
        starts = _changes(numbers.to(device), 0).expand(batch, length)
    if edges is not None:  # which count through the whole batch
        places = torch.arange(batch * length, device=device).view(batch, length)
        found = _changes(torch.bucketize(places, edges.to(places), right=True), 0)
        starts = found if starts is None else starts | found
    return starts


def separate_documents(
    names: tuple[str, ...], packs: bool, model: Any, args: Any, keywords: Keywords
) -> Any:
    """A hook on the model that holds the layers. `names` are those of its positional arguments."""
    given = dict(zip(names, args, strict=False)) | keywords
    tokens = (
        given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    )
    if tokens is None:
        return None
    mask, positions = given.get("attention_mask"), _text_positions(given.get("position_ids"))
    marked = marked_starts(given, tokens)
    has_cache = given.get("use_cache") or any(
        given.get(name) is not None for name in ("cache", "past_key_values", "cache_params")
    )
    if marked is not None:
        starts = marked
    elif positions is None or mask is not None or tokens.shape[1] == 1:
        return None
    else:
        starts = _changes(positions, 1).expand(tokens.shape[:2])
    if not cannot_read(starts) and not starts.any():
        return (), given | dict.fromkeys({"seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"} & {*given})

    no_packs = f"{model.config.model_type}'s sparse attention cannot keep packed documents apart"
    no_cache = "a packed batch has no cache: pass use_cache=False"
    if marked is None and cannot_read(starts):  # so most likely not packed at all
        makes_cache = given.get("use_cache") is None and model.config.use_cache
        if has_cache or makes_cache or not packs:
            torch._assert_async(~starts.any(), no_cache if packs else no_packs)
            return None
    if not packs:
        raise NotImplementedError(no_packs)
    if has_cache:
        raise ValueError(no_cache)

    if mask is None or (torch.is_tensor(mask) and mask.ndim == 2):  # or else it is the caller's
        if mask is not None:
            _require(mask.all(), "a packed batch takes no padding: leave attention_mask out")
        given["attention_mask"] = None
        if given.get("position_ids") is None:
            places = torch.arange(starts.shape[1], device=starts.device)
            given["position_ids"] = places - (places * starts).cummax(-1).values
        elif positions is None:
            raise ValueError("a packed batch needs the text's position_ids, as the first of four")
        elif marked is not None:
            agree = (_changes(positions, 1) == marked).all()
            _require(agree, "position_ids must count up by one, and restart with each document")
    return (), given | {"seq_idx": starts.cumsum(-1), "use_cache": False}


def _text_positions(positions: torch.Tensor | None) -> torch.Tensor | None:
    """Models that see images take three more rows of positions, or those three alone."""
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if positions.ndim == 3 and len(positions) == 4 else None


def _changes(x: torch.Tensor, usual_step: int) -> torch.Tensor:
    return torch.diff(x, prepend=x[:, :1] - usual_step) != usual_step


def _require(holds: torch.Tensor, message: str) -> None:
    if cannot_read(holds):
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)
