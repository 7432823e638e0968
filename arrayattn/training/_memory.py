"""A training step's memory: keeping it for the next step, and counting its peak."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def keep_freed_memory() -> None:
    """Spare each step the page faults of taking back what the last one freed.

    glibc returns free memory to the system once it passes twice the largest block, up to 32 MiB,
    that it has yet freed. So without this, a step's time depends on what ran before it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class PeakMemory(TorchDispatchMode):
    """Within it, `peak` is the most bytes at once in tensors: `held`, and all that ops touch.

    A process's own peak would not do: it never falls, so one run would pass it on to the next.
    """

    def __init__(self, held: Iterable[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._note(held)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self._note([args, result])
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result

    def _note(self, things: Iterable[object]) -> None:
        for thing in things:
            if isinstance(thing, list | tuple):
                self._note(thing)
            elif isinstance(thing, torch.Tensor) and thing.layout == torch.strided:
                storage = thing.untyped_storage()
                self._sizes[storage] = storage.nbytes()
