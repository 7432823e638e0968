"""Calls in which the tokens stand at given positions, rather than at their places in the row."""

from collections.abc import Callable
from typing import Any

from arrayattn._engines.arrays import cast
from arrayattn._mechanisms.score_rule import attention_of, score_rule
from arrayattn._mechanisms.softmax import softmax_rule
from arrayattn._routing.dispatch import backend_of
from arrayattn._rules.recording import Recording
from arrayattn_backends.problems import Array

_INDICES = ("query_index", "key_index")


def _alibi_rule(**more: Any) -> Any:
    return score_rule(softmax_rule, alibi="head", **more)


# `softmax_attention` takes no times, but its rule does. By whether it has a softcap, and a bias.
ALIBI_RULES = {
    (False, False): _alibi_rule(),
    (True, False): _alibi_rule(softcap="head"),
    (False, True): _alibi_rule(bias="pair"),
    (True, True): _alibi_rule(softcap="head", bias="pair"),
}


def reads_indices(recording: Recording) -> bool:
    """Whether it reads a position itself, and not only the difference of two."""
    return any(map(recording.reads, _INDICES))


def rule_at_positions(recording: Recording) -> Callable[..., Array] | None:
    """The rule with a pair operand for each lag table, and the positions as two last operands.

    None if it has no table and reads no index.
    """
    kinds = {name: "pair" if kind == "lag" else kind for name, kind in recording.kinds.items()}
    if kinds == recording.kinds and not (reads_indices(recording) or recording.reads("offset")):
        return None
    # With a dot, they cannot be the names of a user's operands.
    added = {"positions.query": "query", "positions.key": "key"}
    steps: list[tuple[Any, ...]] = [("operand", name) for name in added]
    fields = {"query_index": steps[0], "key_index": steps[1], "offset": ("subtract", 0, 1)}
    for op, *args in recording.steps:
        if op == "pair" and args[0] in fields:
            steps.append(fields[args[0]])
        elif op in ("constant", "operand", "pair", "sum"):
            steps.append((op, *args))
        else:
            steps.append((op, *(index + len(added) for index in args)))
    logit, gain = (None if x is None else x + len(added) for x in (recording.logit, recording.gain))
    return attention_of(
        recording._replace(kinds=kinds | added, steps=steps, logit=logit, gain=gain)
    )


def whole_positions(layer: str, positions: Array, key_mask: Array | None) -> Array:
    """(batch or 1, length) indices, with zeros for whatever the padding held."""
    backend = backend_of(positions=positions)
    if backend.kind(positions) != "integer":
        raise TypeError(f"{layer} indexes by position, so positions must be integers")
    positions = cast(backend.xp, positions, backend.index_dtype)
    if key_mask is not None:
        positions = backend.xp.where(key_mask, positions, 0)
    return positions[None, :] if positions.ndim == 1 else positions


def by_pair(table: Array, indices: Array) -> Array:
    """A (heads, entries) table at (batch, queries, keys) indices: (batch, heads, queries, keys)."""
    xp = backend_of(table=table).xp
    found = xp.take(table, xp.reshape(indices, (-1,)), axis=1)
    return xp.permute_dims(xp.reshape(found, (table.shape[0], *indices.shape)), (1, 0, 2, 3))


def by_lag(table: Array, query_positions: Array, key_positions: Array) -> Array:
    """A rule's "lag" operand as a "pair" operand."""
    radius = table.shape[1] // 2
    lags = query_positions[:, :, None] - key_positions[:, None, :]
    return by_pair(table, radius + backend_of(table=table).xp.clip(lags, -radius, radius))
