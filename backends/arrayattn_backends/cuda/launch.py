"""What the launchers share: describing arrays, scratch memory and the launch itself."""

from typing import Any

from arrayattn_backends.cuda import programs
from arrayattn_backends.cuda.arguments import View
from arrayattn_backends.cuda.runtimes import Runtime
from arrayattn_backends.problems import Array


def blocks_for(count: int, size: int) -> int:
    return -(-count // size)


class Launcher:
    """One forward or backward pass, on the device of `like`, which must be current."""

    def __init__(
        self,
        runtime: Runtime,
        variant: programs.Variant,
        like: Array,
        wanted: frozenset[str] | None = None,
    ) -> None:
        self.runtime, self.variant, self.like, self.wanted = runtime, variant, like, wanted
        self.index = runtime.device_index(like)
        # Arguments hold bare addresses, so their arrays must live until the last launch. After
        # that, the allocator reuses memory only in the stream's order.
        self._alive: list[Array] = []

    def empty(self, *shape: int, dtype: str | None = None) -> Array:
        array = self.runtime.empty(shape, self.like, dtype)
        self._alive.append(array)
        return array

    def floats(self, *shape: int) -> Array:
        return self.empty(*shape, dtype="float32")

    def address(self, array: Array) -> int:
        return self.runtime.layout(array)[0]

    def scratch(self, words: int) -> int:
        """The address of so many four-byte words."""
        return self.address(self.floats(words))

    def view(self, array: Array | None, axes: str = "bhrc", heads: int = 0) -> Any:
        """Describe an array whose axes are some of batch, head, row and column, in any order.

        An axis of size one is broadcast. `heads` is the number of query heads, if they may share.
        """
        if array is None:
            return View()
        array = self.runtime.resolved(array)
        self._alive.append(array)
        address, strides = self.runtime.layout(array)
        sizes = dict(zip(axes, array.shape, strict=True))
        steps = {axis: step for axis, step in zip(axes, strides, strict=True) if sizes[axis] > 1}
        batch, head, row, column = [steps.get(axis, 0) for axis in "bhrc"]
        width = sizes.get("c", 1)
        aligned = (address | batch | head | row) % 16 == 0
        packed = aligned and column == array.itemsize and width % 8 == 0
        group = heads // sizes["h"] if heads else 1
        return View(address, batch, head, row, column, group, width, packed, array.itemsize)

    def launch(self, stage: str, name: str, blocks: int, threads: int, arguments: Any) -> None:
        program = self.variant.program(stage, self.wanted)
        self.runtime.launch(program, self.index, name, blocks, threads, bytes(arguments))
