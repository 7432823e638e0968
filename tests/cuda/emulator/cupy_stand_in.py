"""The few parts of CuPy that the launchers use, with CUDA's limits enforced."""

import contextlib
import ctypes
import math
import threading
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.cuda.emulator import build
from tests.cuda.emulator.graph import CaptureError
from tests.emulation.launch import ORDERS, KernelFaultError, launch
from tests.emulation.memory import Guarded

H100 = {
    "name": b"Emulated GPU",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 132,
    "sharedMemPerBlockOptin": 227 * 1024,
}


class Launch(NamedTuple):
    name: str
    blocks: int
    device: int
    stream: int


class _Current(threading.local):
    device = 0
    stream = 0

    def __init__(self):
        self.buffers = []  # allocated since the device was last entered

    @contextlib.contextmanager
    def switched(self, **changes):
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def on_device(self, index):
        return self.switched(device=index, buffers=[])


class EmulatedCupy:
    def __init__(self):
        self.order = ORDERS[0]
        self.properties = dict(H100)
        self.edit_source = lambda source: source
        self.pick_blocks = lambda name, blocks: blocks
        self.launches = []
        self.graph = None  # that takes the launches, during a capture
        self.current = current = _Current()
        self.cuda = SimpleNamespace(
            Device=current.on_device,
            Stream=SimpleNamespace(
                from_external=lambda other: current.switched(stream=other.__cuda_stream__()[1])
            ),
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 2,
                getDeviceProperties=lambda index: self.properties,
                setDevice=lambda index: setattr(current, "device", index),
            ),
        )

    def empty(self, shape, dtype):
        buffer = Guarded(math.prod(shape) * np.dtype(dtype).itemsize)
        self.current.buffers.append(buffer)
        return buffer.bytes.view(dtype).reshape(shape)

    def RawModule(self, *, code, options):
        if self.graph:
            raise CaptureError("a module is compiled")
        library = build.program(self.edit_source(code))
        return SimpleNamespace(get_function=lambda name: RawKernel(self, library, name))


class RawKernel:
    def __init__(self, cupy, library, name):
        self.cupy, self.name, self.device = cupy, name, cupy.current.device
        self.entry = library[f"call_{name}"]
        limits = (ctypes.c_int * 2).in_dll(library, f"limits_{name}")
        self.argument_bytes, self.most_threads = limits
        self.max_dynamic_shared_size_bytes = 48 * 1024

    def __call__(self, grid, block, args, *, shared_mem):
        cupy, (count,), (threads,), (argument,) = self.cupy, grid, block, args
        assert cupy.current.device == self.device, "the kernel was set up on another device"
        assert 0 < count < 2**31
        assert 0 < threads <= self.most_threads <= 1024
        assert threads % 32 == 0
        assert argument.size == 1
        assert argument.nbytes == self.argument_bytes <= 4096
        most_shared = cupy.properties["sharedMemPerBlockOptin"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= most_shared
        cupy.launches.append(Launch(self.name, count, self.device, cupy.current.stream))

        blocks = cupy.pick_blocks(self.name, np.arange(count, dtype=np.uint32))
        run = partial(self._run, blocks, threads, argument.copy(), shared_mem, cupy.current.buffers)
        if cupy.graph:
            cupy.graph.add_launch(self.name, cupy.current.stream, run)
        else:
            run()

    def _run(self, blocks, threads, argument, shared_bytes, buffers):
        shared, order = Guarded(max(shared_bytes, 1)), self.cupy.order
        memory = shared.bytes[:shared_bytes]
        launch(self.name, self.entry, argument.ctypes.data, blocks, threads, memory, order)
        if not all(buffer.is_intact() for buffer in (shared, *buffers)):
            raise KernelFaultError(f"{self.name} wrote beside a buffer")
