"""What every call of the C++ extension shares. It takes NumPy views of the caller's memory.

A call's arguments go in one dictionary, whose names are read in src/*_binding.cpp. None is absent.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from arrayattn_backends.cpu import extension
from arrayattn_backends.problems import Array

Arguments = dict[str, Any]
Dtype = np.dtype[Any]

FLOAT32, FLOAT64, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
_HALVES = (np.dtype(np.float16), np.dtype(np.uint16))
_SMALL_CALL = 2**12  # elements of q and k, below which one thread is enough
_CACHE_LINE = 128  # bytes, the longest of any processor


def _same(x: Array) -> Array:
    return x


class Binding:
    """16-bit data gives float32 results.

    `to_numpy` and `from_numpy` convert the backend's arrays, without a copy if they can, and
    `to_bits` does so for data that is read in place, giving bfloat16 as uint16. `threads` says how
    many threads a call may use. The underscored options are for tests.
    """

    def __init__(
        self,
        *,
        to_numpy: Callable[[Array], Array] = _same,
        to_bits: Callable[[Array], Array] | None = None,
        from_numpy: Callable[[Array], Array] = _same,
        threads: Callable[[], int] = extension.numpy_threads,
        _instruction_set: str | None = None,
        _far_field: bool = True,
    ) -> None:
        self._to_numpy = to_numpy
        self._to_bits = to_bits or to_numpy
        self._from_numpy = from_numpy
        self._threads = threads
        self._far_field = _far_field
        self._set = extension.DEFAULT_SET
        if _instruction_set:
            self._set = extension.INSTRUCTION_SETS.index(_instruction_set)

    def _view(self, x: Array | None, dtype: Dtype) -> Array:
        if x is None:
            return None
        x = self._to_numpy(x)
        return x if x.dtype == dtype and x.flags.aligned else x.astype(dtype)

    def _data(self, x: Array | None, dtype: Dtype) -> Array:
        """Like `_view`, except that 16-bit numbers stay as they are."""
        x = self._to_bits(x)
        if x.dtype != dtype and x.dtype not in _HALVES:
            return x.astype(dtype)
        return x if x.flags.aligned else x.copy()

    def _results(self, *arrays: Array | None) -> list[Array]:
        return [x if x is None else self._from_numpy(x) for x in arrays]

    def _start(
        self,
        q: Array | None,
        k: Array,
        v: Array | None,
        key_mask: Array | None,
        view: Callable[[Array, Dtype], Array] | None = None,
    ) -> tuple[Arguments, Dtype]:
        """The arguments that every call starts with, and the working dtype."""
        dtype = FLOAT64 if k.dtype.itemsize == 8 else FLOAT32
        view = view or self._view
        q, k = view(q, dtype), view(k, dtype)
        # Asking about threads would take longer than a small call does.
        small = (k if q is None else q).size + k.size < _SMALL_CALL
        arguments = {
            "instruction_set": self._set,
            "hears_signals": not small and threading.get_ident() == threading.main_thread().ident,
            "threads": 1 if small else self._threads(),
            "q": q,
            "k": k,
            "v": view(v, dtype),
            "key_mask": self._view(key_mask, BOOL),
        }
        return arguments, dtype


def aligned(shape: tuple[int, ...], dtype: Dtype) -> Array:
    """An empty array that starts on a cache line, so that no vector is stored across two."""
    size = math.prod(shape)
    room = np.empty(size + _CACHE_LINE // dtype.itemsize, dtype)
    start = -room.__array_interface__["data"][0] % _CACHE_LINE // dtype.itemsize
    return room[start : start + size].reshape(shape)


def add_data_gradients(arguments: Arguments, dtype: Dtype) -> list[Array]:
    """Make room for the gradients of q, k and v, each with all the query heads."""
    leading = arguments["q"].shape[:2]
    room = [np.empty(leading + arguments[name].shape[2:], dtype) for name in "qkv"]
    arguments["d_q"], arguments["d_k"], arguments["d_v"] = room
    return room
