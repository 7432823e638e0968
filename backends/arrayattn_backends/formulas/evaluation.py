"""A graph as array-API calls on a tile. Every value broadcasts to (B, H, height, width).

What depends on the lag alone is computed once a diagonal, and spread when a pair needs it.
"""

import operator
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from arrayattn_backends.formulas.graph import OFFSET, WIDTH, Node, in_order
from arrayattn_backends.problems import Array, Pairwise
from arrayattn_backends.protocols import Backend
from arrayattn_backends.tiles import Tile

# The others are functions of the namespace, under their own names.
_OPERATORS: dict[str, Callable[..., Array]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"divide": operator.truediv, "pow": operator.pow, "negative": operator.neg},
    **{"less": operator.lt, "less_equal": operator.le},
    **{"equal": operator.eq, "not_equal": operator.ne},
    **dict.fromkeys(["logical_and", "bitwise_and"], operator.and_),
    **dict.fromkeys(["logical_or", "bitwise_or"], operator.or_),
    **dict.fromkeys(["logical_not", "bitwise_invert"], operator.invert),
    "multiply_add": lambda a, b, c: a * b + c,
}
_AXES = {"head": (None, ..., None, None), "query": (..., None), "key": (..., None, slice(None))}


class _Step(NamedTuple):
    node: Node | None  # None hands the argument to the caller
    spreads: bool
    args: tuple[int, ...]  # earlier steps
    last_uses: tuple[int, ...] = ()


@lru_cache(maxsize=512)
def _steps(outputs: tuple[Node, ...]) -> list[_Step]:
    steps: list[_Step] = []
    places: dict[Node, int] = {}
    spread: dict[Node, int] = {}

    def place(node: Node, scope: str) -> int:
        if node.scope != "lag" or scope == "lag":
            return places[node]
        if node not in spread:
            spread[node] = len(steps)
            steps.append(_Step(node, True, (places[node],)))
        return spread[node]

    for output in outputs:
        for node in in_order([output], places):
            if node not in places:
                args = tuple(place(x, node.scope) for x in node.args)
                places[node] = len(steps)
                steps.append(_Step(node, False, args))
        steps.append(_Step(None, False, (place(output, "pair"),)))
    last = {arg: index for index, step in enumerate(steps) for arg in step.args}
    return [
        step._replace(last_uses=tuple({x for x in step.args if last[x] == index}))
        for index, step in enumerate(steps)
    ]


class Arithmetic:
    """A graph's elementwise operations and its numbers, beside `like`, with floats of `dtype`."""

    def __init__(self, backend: Backend, like: Array, dtype: Any) -> None:
        self.xp, self.device = backend.xp, backend.device(like)
        self.dtypes = {"float": dtype, "int": backend.index_dtype, "bool": backend.xp.bool}
        self._constants: dict[Node, Array] = {}

    def _apply(self, op: str, args: list[Array]) -> Array:
        if op == "to_float":
            return self.xp.astype(args[0], self.dtypes["float"])
        if op == "floor_divide":  # MLX's own rounds towards zero
            a, b = args
            quotient = a // b
            return self.xp.where((b != 0) & (quotient * b + a % b != a), quotient - 1, quotient)
        if op == "nonnegative":
            return self.xp.where(args[0] < 0, 0.0, args[0])
        return (_OPERATORS.get(op) or getattr(self.xp, op))(*args)

    def _number(self, value: float, dtype: Any) -> Array:
        xp = self.xp
        if dtype == xp.float32:
            with np.errstate(over="ignore"):  # torch refuses to round to infinity
                value = float(np.float32(value))
        elif dtype == xp.int32 and not -(2**31) <= value < 2**31:
            raise ValueError(f"the rule's {value} needs 64-bit integers, which this library lacks")
        return xp.full((), value, dtype=dtype, device=self.device)


class Evaluator(Arithmetic):
    """Computes graphs on the tiles of one problem."""

    def __init__(self, backend: Backend, problem: Pairwise, dtype: Any) -> None:
        super().__init__(backend, problem.q, dtype)
        self.problem = problem

    def values(
        self, outputs: tuple[Node, ...], tile: Tile, given: dict[Node, Array]
    ) -> Iterator[Array]:
        """Each output in turn. Leaves are taken out of `given` only when one needs them."""
        held: dict[int, Array] = {}
        for index, (node, spreads, places, last_uses) in enumerate(_steps(outputs)):
            args = [held[place] for place in places]
            for place in last_uses:
                del held[place]
            if node is None:
                yield args.pop()
            elif spreads:
                held[index] = spread_diagonals(self.xp, args[0], *tile.shape)
            elif args:
                held[index] = self._apply(node.op, args)
            else:
                held[index] = given.pop(node) if node in given else self._leaf(node, tile)

    def _leaf(self, node: Node, tile: Tile) -> Array:
        xp, dtype = self.xp, self.dtypes[node.type]
        if node is OFFSET:
            return self.offsets(tile)
        if node.op != "operand":
            if node not in self._constants:
                value = self.problem.q.shape[3] if node is WIDTH else node.value
                self._constants[node] = self._number(value, dtype)
            return self._constants[node]
        x = self.problem.operands[node.value]
        if node.scope == "lag":
            radius, offsets = x.shape[1] // 2, self.offsets(tile)[:, 0, 0, :]
            entries = radius + xp.where(offsets < -radius, -radius, offsets)
            entries = xp.where(offsets > radius, 2 * radius, entries)
            found = xp.take(x, xp.reshape(entries, (-1,)), axis=1)
            found = xp.reshape(found, (x.shape[0], entries.shape[0], 1, entries.shape[1]))
            return xp.permute_dims(found, (1, 0, 2, 3))
        x = tile.of(x if node.scope == "pair" else x[_AXES[node.scope]])
        return x if x.dtype == dtype else xp.astype(x, dtype)

    def offsets(self, tile: Tile) -> Array:
        """Each diagonal's query position less key position, rising: (B or 1, 1, 1, diagonals)."""
        smallest = tile.query_positions[:, :, :1, :] - tile.key_positions[:, :, :, -1:]
        steps = self.xp.arange(sum(tile.shape) - 1, dtype=smallest.dtype, device=self.device)
        return smallest + steps


def spread_diagonals(xp: Any, table: Array, height: int, width: int) -> Array:
    """The tile whose diagonals hold the (B, H, 1, diagonals) table."""
    falling, (*lead, _, count) = xp.flip(table, axis=3), table.shape
    if height == 1:
        return falling
    # Read in rows that are one shorter, each copy of the table starts one entry earlier.
    copies = xp.reshape(xp.broadcast_to(falling, (*lead, height, count)), (*lead, height * count))
    return xp.reshape(copies[..., height - 1 : -1], (*lead, height, count - 1))[..., :width]


def sum_diagonals(xp: Any, tile: Array) -> Array:
    """The gradient of `spread_diagonals`."""
    *lead, height, width = tile.shape
    count, zeros = height + width - 1, xp.zeros_like(tile[..., :1])
    padded = xp.concat(
        [xp.flip(tile, axis=3), xp.broadcast_to(zeros, (*lead, height, height))], axis=3
    )
    skewed = xp.reshape(padded, (*lead, height * (count + 1)))[..., : height * count]
    return xp.sum(xp.reshape(skewed, (*lead, height, count)), axis=2, keepdims=True)
