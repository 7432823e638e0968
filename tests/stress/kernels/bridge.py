"""Stands in for the extension, and sends each call to runner.cpp in another process."""

import ctypes
import random
import struct
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from arrayattn_backends.cpu import (
    binding,
    extension,
    factorised,
    pairwise,
    pursuit,
    recurrent,
    tokenwise,
)

NUMBER, ARRAY = range(2)


def integers(*values):
    return struct.pack(f"{len(values)}q", *values)


def sized(data):
    return integers(len(data)) + data


def encode(x, is_result):
    """An array keeps its strides, and the format that the buffer protocol gives it."""
    if not isinstance(x, np.ndarray):
        return integers(NUMBER, 0 if isinstance(x, float) else x) + struct.pack("d", x)
    view, (low, high) = memoryview(x), byte_bounds(x)
    layout = (x.ndim, *view.shape, x.ndim, *view.strides, x.itemsize, x.ctypes.data - low)
    memory = ctypes.string_at(low, high - low) if x.size else b""
    return (
        integers(ARRAY) + sized(view.format.encode()) + integers(*layout, is_result) + sized(memory)
    )


class Bridge:
    def __init__(self, command, seed):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.random = random.Random(seed)
        self.calls = 0
        self.fresh = []  # the arrays made since the last call, which are its results
        self.instruction_sets = tuple(self.receive().decode().split())

    def __getattr__(self, function):
        return partial(self.call, function)

    def install(self):
        extension.native, extension.INSTRUCTION_SETS = self, self.instruction_sets
        extension.MISSING = None
        # A result that the kernel left unwritten might otherwise hold the last call's answer.
        makers = {"empty": partial(self.make, np.nan), "zeros": partial(self.make, 0)}
        for module in (binding, factorised, pairwise, pursuit, recurrent, tokenwise):
            module.np = SimpleNamespace(**vars(np) | makers)

    def make(self, filler, shape, dtype):
        self.fresh.append(np.full(shape, filler, dtype))
        return self.fresh[-1]

    def call(self, function, arguments):
        self.calls += 1
        callers = self.random.choice([1, 1, 1, 1, 2, 3])
        given = {name: x for name, x in arguments.items() if x is not None}
        self.process.stdin.write(sized(function.encode()) + integers(callers, len(given)))
        for name, x in given.items():
            is_result = any(x is made or getattr(x, "base", None) is made for made in self.fresh)
            self.process.stdin.write(sized(name.encode()) + encode(x, is_result))
        self.process.stdin.flush()
        self.fresh.clear()
        if refusal := self.receive():
            raise ValueError(refusal.decode())
        for x in given.values():
            if result := self.receive():
                x[...] = np.frombuffer(result, x.dtype).reshape(x.shape)

    def receive(self):
        size = self.process.stdout.read(8)
        if not size:
            pytest.fail(f"the runner ended with status {self.process.wait()}", pytrace=False)
        return self.process.stdout.read(*struct.unpack("q", size))

    def close(self):
        """The runner's exit status. Leaks are reported only now."""
        self.process.stdin.close()
        return self.process.wait()
