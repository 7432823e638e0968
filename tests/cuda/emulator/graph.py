"""Capture of a CUDA graph on the emulator, with torch's CPU tensors for its CUDA ones.

A replay repeats torch's operations and the launches, on the same memory, and none of the Python.
"""

import contextlib
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

STREAM = 0xCA9700
_READS = ("tolist", "numpy", "cpu", "__array__", "__dlpack__")
_MAKERS = ("tensor", "as_tensor", "asarray", "new_tensor")
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CaptureError(BaseException):
    """Something that a real capture refuses. It is no Exception, so that nothing swallows it."""


class Graph:
    def __init__(self):
        self.steps = []  # each holds on to its memory, as a graph's own pool does

    def add_launch(self, name, stream, run):
        if stream != STREAM:
            raise CaptureError(f"{name} is launched on another stream")
        self.steps.append(run)

    def replay(self):
        for step in self.steps:
            step()


@contextlib.contextmanager
def capture(gpu):
    """No kernel runs meanwhile, so their results hold poison until the first replay."""
    graph, streams = Graph(), gpu.torch_streams
    gpu.cupy.graph, gpu.torch_streams = graph, {gpu.device: STREAM}
    try:
        with _NoTransfers(), _Recording(graph):
            yield graph
    finally:
        gpu.cupy.graph, gpu.torch_streams = None, streams


class _NoTransfers(TorchFunctionMode):
    """Those that need no operation on a CPU, and so never reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in _READS:
            raise CaptureError(f"{name} waits for the device")
        if name in _MAKERS and not torch.is_tensor(args[-1]):
            raise CaptureError(f"{name} copies from the host")
        return func(*args, **kwargs or {})


class _Recording(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_gather = func is torch.ops.aten.index.Tensor and not _has_mask(args[1])
        if _WAITS & set(func.tags) and not is_gather:
            raise CaptureError(f"{func} waits for the device")
        if func is torch.ops.aten.lift_fresh.default and args[0].ndim:
            raise CaptureError("an array is copied from the host")
        call = partial(func, *args, **kwargs or {})
        results = call()
        self.graph.steps.append(partial(_again, call, tree_leaves(results)))
        return results


def _has_mask(indices):
    return any(x is not None and x.dtype == torch.bool for x in indices)


def _again(call, results):
    for old, new in zip(results, tree_leaves(call()), strict=True):
        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():  # neither a view nor in place
            old.detach().copy_(new)
