"""A call's data, such as q, k and v: its library and shapes, and checks against them."""

from collections.abc import Sequence

from arrayattn._engines.arrays import working_dtype
from arrayattn._routing.dispatch import backend_of, type_name
from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays

Shape = tuple[int, ...]


def _fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    if len(shape) > len(target):
        return False
    return all(a == 1 or a == b for a, b in zip(shape[::-1], target[::-1], strict=False))


class Data:
    """Arrays of shape `(..., heads, length, width)`. The first sets the number of heads."""

    def __init__(self, data: Arrays) -> None:
        self.backend = backend = backend_of(**data)
        self.xp = backend.xp
        self.lead_name, self.lead = next(iter(data.items()))
        self.device, dtype = backend.device(self.lead), self.lead.dtype
        self.shapes: dict[str, Shape] = {}  # (heads, length, width)
        self.batch: Shape = ()
        self.rank = 2
        for name, x in data.items():
            # `backend_of` has checked the library, and a small call has no time to do so again.
            if backend.kind(x) != "float" or backend.device(x) != self.device:
                self.check(name, x, "float")
            if x.dtype != dtype:
                raise TypeError(
                    f"{name} has dtype {x.dtype}, but {self.lead_name} has {dtype}: "
                    "they must have one dtype"
                )
            self._measure(name, tuple(x.shape))
        self.heads = self.shapes[self.lead_name][0]
        self.working_dtype = working_dtype(self.xp, dtype)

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
        keys = self.shapes["k"]
        if keys[2] != self.shapes[self.lead_name][2] or keys[1] != self.shapes["v"][1]:
            self.require_same("width", self.lead_name, "k")
            self.require_same("length", "k", "v")
        if keys[2] == 0:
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

    def require_per_token(self, name: str, x: Array, length: int) -> None:
        shape = tuple(x.shape)
        if not shape or shape[-1] != length or not _fits(shape[:-1], self.batch):
            hint = "" if self.rank > 3 else ". Data with three axes is (heads, length, width)"
            raise ValueError(
                f"{name} has shape {shape}; expected {(*self.batch, length)}, the batch axes and "
                f"the length, with no head axis{hint}"
            )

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

    def unflatten(self, out: Array) -> Array:
        """An engine's result, (B, H, ...) or (B,), with the caller's batch axes."""
        shape = (*self.batch, *out.shape[2 if self.rank == 2 else 1 :])
        return out if tuple(out.shape) == shape else self.xp.reshape(out, shape)

    def unflatten_all(self, outputs: Sequence[Array]) -> Array:
        """A call's one output, or a tuple of them."""
        if len(outputs) == 1:
            return self.unflatten(outputs[0])
        return tuple(self.unflatten(x) for x in outputs)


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
