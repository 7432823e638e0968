"""The peak memory of a piece of torch code, counted alike on every device.

A process's own peak would not do: it never falls, so one run would pass its peak on to the next.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class PeakMemory(TorchDispatchMode):
    """Within it, `peak` is the most bytes at once in tensors: `held`, and all that ops touch."""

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
