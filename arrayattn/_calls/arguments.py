"""Checks of a call's arrays, and their way to the engines' layout and back.

Only shapes and dtypes are read, so a check never waits for a device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayattn._calls.call import Call, Operation
from arrayattn._calls.options import implementation, is_number
from arrayattn._engines.arrays import cast, sum_to, widen, working_dtype
from arrayattn._engines.times import exact_parts
from arrayattn._routing.dispatch import NUMPY, backend_of, type_name
from arrayattn_backends.problems import Array

Shape = tuple[int, ...]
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


def _fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    if len(shape) > len(target):
        return False
    return all(a == 1 or a == b for a, b in zip(shape[::-1], target[::-1], strict=False))


class Arguments:
    """Collects a call's arrays, one method a kind, with all batch axes flattened into one.

    The keywords are the data, `(..., heads, length, width)`. The first sets the number of heads.
    """

    def __init__(self, **data: Array) -> None:
        self.backend = backend = backend_of(**data)
        self.xp = backend.xp
        self.lead_name, self.lead = next(iter(data.items()))
        self.device = backend.device(self.lead)
        self.arrays: dict[str, Array] = {}
        self.sources: dict[str, Source] = {}
        self.variables: list[str] = []  # the caller's own floating arrays
        self.shapes: dict[str, Shape] = {}  # (heads, length, width)
        self.batch: Shape = ()
        self.rank = 2
        for name, x in data.items():
            self.check(name, x, "float")
            if x.dtype != self.lead.dtype:
                raise TypeError(
                    f"{name} has dtype {x.dtype}, but {self.lead_name} has {self.lead.dtype}: "
                    "they must have one dtype"
                )
            self._measure(name, tuple(x.shape))
        self.heads = self.shapes[self.lead_name][0]
        self.working_dtype = working_dtype(self.xp, self.lead.dtype)
        for name, x in data.items():
            self.add_batched(name, x, self.shapes[name], True)

    def check(self, name: str, x: Array, *kinds: str) -> str:
        """Which of the kinds x is, if it is an array beside the data."""
        backend = self.backend
        if not backend.owns(x):
            hint = "; rfa_dynamics takes like= for this" if name.startswith("dynamics") else ""
            raise TypeError(
                f"{name} is {type_name(x)}, but must be a {backend.name} array "
                f"like {self.lead_name}{hint}"
            )
        if (kind := backend.kind(x)) not in kinds:
            check_kind(kind, name, x, kinds)
        if x is not self.lead and backend.device(x) != self.device:
            raise ValueError(
                f"{name} is on device {backend.device(x)}, but {self.lead_name} is on {self.device}"
            )
        return kind

    def _measure(self, name: str, shape: Shape) -> None:
        if len(shape) < 2:
            raise ValueError(f"{name} has shape {shape}; expected (..., heads, length, width)")
        if len(shape) > self.rank:
            self.rank = len(shape)
        self.shapes[name] = shape[-3:] if len(shape) > 2 else (1, *shape)
        batch = shape[:-3]
        if not self.batch:
            self.batch = batch
        elif batch != self.batch:
            size = max(len(batch), len(self.batch))
            old, new = ((1,) * (size - len(x)) + x for x in (self.batch, batch))
            merged = tuple(b if a == 1 else a for a, b in zip(old, new, strict=True))
            if not _fits(new, merged):
                raise ValueError(
                    f"{name} has shape {shape}, whose batch axes do not broadcast with {self.batch}"
                )
            self.batch = merged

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
        if len(batch) == 1 and shape == batch + tail:  # the usual case, in a small call's hot path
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
        return Call(operation, self.backend, implementation(impl), tuple(self.variables)), self

    def require_same(self, axis: str, first: str, second: str) -> None:
        index = ("heads", "length", "width").index(axis)
        expected, found = self.shapes[first][index], self.shapes[second][index]
        if expected != found:
            raise ValueError(
                f"{second} and {first} differ in {axis}: (heads, length, width) is "
                f"{self.shapes[second]} for {second} and {self.shapes[first]} for {first}"
            )

    def require_same_shape(self, first: str, second: str) -> None:
        if self.shapes[first] != self.shapes[second]:
            for axis in ("heads", "length", "width"):
                self.require_same(axis, first, second)

    def require_keys_and_values(self) -> None:
        """The data named k and v suit each other and the queries."""
        self.require_same("width", self.lead_name, "k")
        self.require_same("length", "k", "v")
        if self.shapes["k"][2] == 0:
            raise ValueError(f"{self.lead_name} and k have width 0; expected at least 1")
        for name in ("k", "v"):
            heads = self.shapes[name][0]
            if heads != self.heads and (not 0 < heads < self.heads or self.heads % heads):
                raise ValueError(
                    f"{name} has {heads} heads, which must divide the {self.heads} heads of "
                    f"{self.lead_name}. Arrays are (..., heads, length, width)"
                )

    def require_pairs(self, name: str, reason: str) -> None:
        if self.shapes[name][2] % 2:
            raise ValueError(
                f"{name} has width {self.shapes[name][2]}; {reason}, so it must be even"
            )

    def length(self, name: str) -> int:
        return self.shapes[name][1]

    def _check_per_token(self, name: str, x: Array, length: int) -> None:
        shape = tuple(x.shape)
        if not shape or shape[-1] != length or not _fits(shape[:-1], self.batch):
            hint = "" if self.rank > 3 else ". Data with three axes is (heads, length, width)"
            raise ValueError(
                f"{name} has shape {shape}; expected {(*self.batch, length)}, the batch axes and "
                f"the length, with no head axis{hint}"
            )

    def key_mask(self, key_mask: Array | None, keys: str = "k") -> None:
        if key_mask is not None:
            self._per_key("key_mask", key_mask, "bool", keys)

    def segments(self, segments: Array | None, keys: str = "k") -> None:
        if segments is not None:
            self._per_key("segments", segments, "integer", keys)

    def _per_key(self, name: str, x: Array, kind: str, keys: str) -> None:
        self.check(name, x, kind)
        self._check_per_token(name, x, self.length(keys))
        self.add_batched(name, x, (self.length(keys),), False)

    def require_places(self, start: int | None = None) -> None:
        """With `segments`, each query needs a place among the keys."""
        queries, keys = self.length(self.lead_name), self.length("k")
        if "segments" in self.arrays and (reason := unplaced(queries, keys, start)):
            raise ValueError(f"{reason}, so some have no segment")

    def require_broadcast(
        self, name: str, x: Array, tokens: Shape, heads: int | None = None
    ) -> Shape:
        """x broadcasts to (..., H, *tokens). It returns x's own sizes from the heads on."""
        shape, target = tuple(x.shape), (*self.batch, heads or self.heads, *tokens)
        if not _fits(shape, target):
            raise ValueError(f"{name} has shape {shape}, which does not broadcast to {target}")
        return (1, 1, 1, *shape)[-1 - len(tokens) :]

    def require_batch(self, name: str, x: Array) -> None:
        if not _fits(tuple(x.shape), self.batch):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected the batch axes, {self.batch}"
            )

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

    def times(self, name: str, times: Array | None, tokens: str, label: str | None = None) -> None:
        """Times as (B or 1, N, parts). They may be NumPy on any backend."""
        if times is None:
            return
        backend, dtype = self.backend, self.backend.widest_float(self.lead)
        times, label = backend.adopted(times, self.lead), label or name
        on_host = not backend.owns(times) and NUMPY.owns(times)
        if on_host:
            check_kind(kind := NUMPY.kind(times), label, times, ("float", "integer"))
        else:
            kind = self.check(label, times, "float", "integer")
        self._check_per_token(label, times, self.length(tokens))
        if on_host:
            host_dtype = np.float64 if dtype == self.xp.float64 else np.float32
            parts = backend.from_numpy(exact_parts(NUMPY, times, host_dtype), self.lead)
        else:
            parts = exact_parts(backend, times, dtype)
        self.add_batched(name, parts, tuple(parts.shape[-2:]), False, shareable=True)
        _, _, lifted, spread, _ = self.sources[name]
        self.add(name, self.arrays[name], (label, times, lifted, spread, kind == "float"))

    def unflatten(self, out: Array) -> Array:
        """An engine's result, (B, H, ...) or (B,), with the caller's batch axes."""
        shape = (*self.batch, *out.shape[2 if self.rank == 2 else 1 :])
        return out if tuple(out.shape) == shape else self.xp.reshape(out, shape)

    def unflatten_all(self, outputs: Sequence[Array]) -> Array:
        """A call's one output, or a tuple of them."""
        if len(outputs) == 1:
            return self.unflatten(outputs[0])
        return tuple(self.unflatten(x) for x in outputs)

    def restore_gradient(self, name: str, gradient: Array) -> Array:
        """The gradient of an engine's array, as the gradient of what the caller passed."""
        xp, (_, value, lifted, spread, _) = self.xp, self.sources[name]
        if spread != lifted:
            gradient = sum_to(xp, xp.reshape(widen(xp, gradient), spread), lifted)
        if name in ("times", "query_times"):  # every part has the time's gradient
            gradient = xp.reshape(gradient[..., 0], tuple(value.shape))
        if not self.backend.owns(value):
            return gradient
        return cast(xp, xp.reshape(gradient, tuple(value.shape)), value.dtype)


Checked = tuple[Call, Arguments]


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


_EXPECTED = {
    "float": "real floating point",
    "integer": "integer",
    "bool": "boolean (True means 'may attend')",
}


def check_kind(kind: str, name: str, x: Array, kinds: Sequence[str]) -> None:
    if kind not in kinds:
        expected = " or ".join(_EXPECTED[kind] for kind in kinds)
        found = type(x).__name__
        if kind not in (*_EXPECTED, "other"):
            found = f"a {kind} {found}"
        raise TypeError(f"{name} must be a plain {expected} array, not {found} of dtype {x.dtype}")
