"""A call's arrays, checked and collected in the engines' layout.

Only shapes and dtypes are read, so a check never waits for a device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayattn._calls.call import Call, Job, Operation
from arrayattn._calls.data import Data, Shape
from arrayattn._calls.options import implementation, is_number
from arrayattn._engines.arrays import cast
from arrayattn_backends.problems import Array

# Where an engine's array came from: its label as the caller knows it, the caller's value, the shape
# that this was lifted to, the one that it was then broadcast to, and whether it has a gradient.
# Named fields would add a few percent to a small call's time.
Source = tuple[str, Any, Shape, Shape, bool]


class Continued(NamedTuple):
    """A mask or an operand in a decoding step. Its pairs cover the `earlier` keys too."""

    value: Any
    earlier: int


def opened(x: Any) -> tuple[Any, int]:
    """The value, and the number of keys that came before this call's."""
    return (x.value, x.earlier) if isinstance(x, Continued) else (x, 0)


class Arguments(Data):
    """Collects a call's arrays, one method a kind, with all batch axes flattened into one."""

    def __init__(self, **data: Array) -> None:
        Data.__init__(self, data)
        self.arrays: dict[str, Array] = {}
        self.sources: dict[str, Source] = {}
        self.variables: list[str] = []  # the caller's own floating arrays
        for name, x in data.items():
            shape = self.batch + self.shapes[name]
            if len(shape) == 4 and tuple(x.shape) == shape:  # as usual, it is laid out already
                self.arrays[name], self.sources[name] = x, (name, x, shape, shape, True)
                self.variables.append(name)
            else:
                self.add_batched(name, x, self.shapes[name], True)

    def add(self, name: str, x: Array, source: Source) -> None:
        self.arrays[name], self.sources[name] = x, source
        _, value, _, _, has_gradient = source
        if has_gradient and (value is x or self.backend.owns(value)):
            self.variables.append(name)

    def add_batched(
        self, name: str, x: Array, tail: Shape, has_gradient: bool, shareable: bool = False
    ) -> None:
        """Add x as (B, *tail), or as (1, *tail) if it is `shareable` and the same for all."""
        xp, shape, batch = self.xp, tuple(x.shape), self.batch
        if len(batch) == 1 and shape == batch + tail:
            return self.add(name, x, (name, x, shape, shape, has_gradient))
        own_batch = shape[: max(len(shape) - len(tail), 0)]
        if shareable and math.prod(own_batch) == 1:
            batch = own_batch
        own_tail = ((1,) * len(tail) + shape)[len(shape) :]
        lifted, spread = own_batch + own_tail, batch + tail
        source = (name, x, lifted, spread, has_gradient)
        if lifted != spread:
            x = xp.broadcast_to(xp.reshape(x, lifted), spread)
        flat = (math.prod(batch), *tail)
        return self.add(name, x if tuple(x.shape) == flat else xp.reshape(x, flat), source)

    def checked(self, operation: Operation, impl: str = "portable") -> "Checked":
        return Job(operation, Call(self.backend, implementation(impl)), tuple(self.variables)), self

    def key_mask(self, key_mask: Array | None, keys: str = "k") -> None:
        if key_mask is not None:
            self._per_key("key_mask", key_mask, "bool", keys)

    def segments(self, segments: Array | None, keys: str = "k") -> None:
        if segments is not None:
            self._per_key("segments", segments, "integer", keys)

    def _per_key(self, name: str, x: Array, kind: str, keys: str) -> None:
        self.check(name, x, kind)
        self.require_per_token(name, x, self.length(keys))
        self.add_batched(name, x, (self.length(keys),), False)

    def require_places(self, start: int | None = None) -> None:
        """With `segments`, each query needs a place among the keys."""
        queries, keys = self.length(self.lead_name), self.length("k")
        if "segments" in self.arrays and (reason := unplaced(queries, keys, start)):
            raise ValueError(f"{reason}, so some have no segment")

    def mask(self, mask: Array | None) -> None:
        if mask is not None:
            mask, earlier = opened(mask)
            self.check("mask", mask, "bool")
            pairs = (self.length(self.lead_name), earlier + self.length("k"))
            self.add_batched("mask", mask, self.require_broadcast("mask", mask, pairs), False, True)

    def square(self, name: str, x: Array) -> None:
        """Square matrices of any size, whose other axes broadcast to (..., H)."""
        self.check(name, x, "float")
        if x.shape[-2] != x.shape[-1]:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; a matrix must end in (Nk, Nk)")
        self.add_batched(name, x, self.require_broadcast(name, x, tuple(x.shape[-2:])), True, True)

    def dtype_for(self, kind: str) -> Any:
        """What an engine takes an operand of this kind in."""
        if kind == "float":
            return self.working_dtype
        return self.xp.bool if kind == "bool" else self.backend.index_dtype

    def per_head(
        self,
        name: str,
        x: Any,
        tail: Shape | None = (),
        *,
        label: str | None = None,
        kinds: tuple[str, ...] = ("float",),
        shared: bool = True,
        exact: bool = False,
        heads: int | None = None,
    ) -> str:
        """A parameter of shape (H, *tail) or, if it may be `shared` by all heads, `tail`.

        A `tail` of None is one axis of any size but zero. Floats take the working dtype, unless
        they are float64 and have to stay `exact`. It returns which of the kinds x is.
        """
        xp, label, heads = self.xp, label or name, heads or self.heads
        if tail == () and not self.backend.owns(x) and (kind := _number_kind(x, kinds)):
            value = {"float": float, "integer": int, "bool": bool}[kind](x)
            filled = xp.full((heads,), value, dtype=self.dtype_for(kind), device=self.device)
            self.add(name, filled, (label, x, (), (heads,), kind == "float"))
            return kind
        kind, found = self.check(label, x, *kinds), tuple(x.shape)
        if tail is None:
            tail = found[-1:]
            if tail in ((), (0,)):
                raise ValueError(f"{label} has shape {found}; expected a last axis of 1 or more")
        shape = (heads, *tail)
        if found != shape and not (shared and found == tail):
            other = f" or {tail}" if shared and tail else " or a scalar" if shared else ""
            raise ValueError(f"{label} has shape {found}; expected {shape}{other}")
        dtype = x.dtype
        is_ready = dtype == self.working_dtype or (exact and dtype == xp.float64)
        converted = x if is_ready else cast(xp, x, self.dtype_for(kind))
        converted = converted if found == shape else xp.broadcast_to(converted, shape)
        self.add(name, converted, (label, x, found, shape, kind == "float"))
        return kind


Checked = tuple[Job, Arguments]


def unplaced(queries: int, keys: int, start: int | None) -> str | None:
    """Why not every query stands at a key's position, or None."""
    if start is None:
        return f"q has {queries} tokens and k only {keys}" if queries > keys else None
    if queries and not 0 <= start <= keys - queries:
        return f"query_start={start} puts {queries} queries outside the {keys} keys"
    return None


def _number_kind(x: object, kinds: Sequence[str]) -> str | None:
    if isinstance(x, (bool, np.bool_)):
        return "bool" if "bool" in kinds else None
    if not is_number(x):
        return None
    return "integer" if "integer" in kinds and isinstance(x, (int, np.integer)) else "float"
