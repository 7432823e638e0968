"""What a layer's caller gives beside the heads, and the checks of it."""

from typing import NamedTuple

from arrayattn._calls.data import check_kind
from arrayattn._calls.decoding import DecodeState
from arrayattn._routing.dispatch import backend_of
from arrayattn_backends.problems import Array


class Inputs(NamedTuple):
    x: Array | None  # what the queries were projected from
    context: Array | None  # what the keys and values were, if not x
    key_mask: Array | None
    times: Array | None
    query_times: Array | None
    segments: Array | None
    past: int | DecodeState  # the tokens before these, or just their number

    @property
    def start(self) -> int:
        return self.past.length if isinstance(self.past, DecodeState) else self.past


def check_tokens(
    width: int,
    x: Array,
    context: Array | None,
    *,
    key_mask: Array | None = None,
    mask: Array | None = None,
    segments: Array | None = None,
) -> tuple[Array, Array | None]:
    """x and the context, with zeros for whatever the padding held."""
    given = {"context": context, "key_mask": key_mask, "mask": mask, "segments": segments}
    backend = backend_of(x=x, **{name: a for name, a in given.items() if a is not None})
    source = x if context is None else context
    for name, tokens in (("x", x), ("context", source)):
        check_kind(backend.kind(tokens), name, tokens, ["float"])
        if tokens.ndim != 3 or tokens.shape[2] != width:
            raise ValueError(
                f"{name} has shape {tuple(tokens.shape)}; expected (batch, length, {width})"
            )
    batch, length = source.shape[:2]
    if batch != x.shape[0]:
        raise ValueError(f"context has a batch of {batch}, but x has one of {x.shape[0]}")
    if mask is not None and mask.ndim not in (2, 4):
        # A first axis of three could be the batch or the heads.
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; expected (queries, keys) or "
            "(batch or 1, heads or 1, queries, keys)"
        )
    for name, per_token, kind in (
        ("key_mask", key_mask, "bool"),
        ("segments", segments, "integer"),
    ):
        if per_token is not None:
            check_kind(backend.kind(per_token), name, per_token, [kind])
            if (shape := tuple(per_token.shape)) not in ((batch, length), (1, length), (length,)):
                raise ValueError(f"{name} has shape {shape}; expected {(batch, length)}")
    if key_mask is not None:
        source = backend.xp.where(key_mask[..., None], source, 0.0)
    return (source, None) if context is None else (x, source)


def check_inputs(layer: str, inputs: Inputs, *, takes_times: bool, symmetric: bool) -> None:
    if not takes_times and (inputs.times is not None or inputs.query_times is not None):
        raise ValueError(f"{layer} has no use for times; RFA and RoPE layers do")
    if inputs.query_times is not None and inputs.times is None:
        raise ValueError("query_times need times, which put the keys on the same clock")
    if inputs.context is None:
        return
    if symmetric:
        raise ValueError(f"this {layer} takes its keys as queries, so it cannot take a context")
    if isinstance(inputs.past, DecodeState):
        raise ValueError("a state is for self-attention: call without one to attend to a context")
    if inputs.segments is not None:
        raise ValueError("segments are for self-attention: give a context a mask instead")
