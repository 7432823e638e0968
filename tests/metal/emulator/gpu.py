"""Stands in for the two calls by which MLX and torch reach Metal. The rest is the real code."""

import functools
import re
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import torch

from arrayattn_backends import mlx as mlx_adapter
from arrayattn_backends import torch as torch_adapter
from arrayattn_backends.mlx import fast
from arrayattn_backends.mlx import metal as mlx_metal
from arrayattn_backends.torch import metal as torch_metal
from tests.emulation.launch import ORDERS
from tests.metal.emulator.library import MLX_PRELUDE, Library

_METAL_KERNEL, _COMPILE = mx.fast.metal_kernel, mx.compile
library_of = functools.cache(Library)


def generated(kernel, inputs, options):
    """The name and source that MLX would compile. It records them for an export, with no GPU."""
    records, blanks = [], [mx.zeros(x.shape, x.dtype) for x in inputs]
    mx.export_function(records.append, lambda *x: kernel(inputs=list(x), **options), *blanks)
    (record,) = [x for x in records if x["type"] == "primitive"]
    return record["arguments"][:2]


def _memory_of(x):
    """NumPy's view of an array, with its strides."""
    if isinstance(x, torch.Tensor):
        return x.detach().view(torch.int16 if x.dtype == torch.bfloat16 else x.dtype).numpy()
    return np.array(x.view(mx.int16) if x.dtype == mx.bfloat16 else x, copy=False)


class EmulatedGpu:
    """Each launch takes the next of the thread orders. `change` may plant a fault in the source."""

    def __init__(self, monkeypatch):
        self.launches, self.change = [], lambda source: source
        self._in_trace = None  # what stands for a launch while `compiled` traces
        monkeypatch.setattr(mx.fast, "metal_kernel", self._metal_kernel)
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        monkeypatch.setattr(mlx_adapter, "_gpu_is_default", lambda: True)
        monkeypatch.setattr(mx, "compile", lambda function: function)  # a trace has no values
        monkeypatch.setattr(mlx_adapter, "differentiable", mlx_adapter.differentiable.__wrapped__)
        monkeypatch.setattr("arrayattn._routing.first_use._failures", {})
        # mx.fast, which a Mac prefers for plain softmax, would leave our kernels untested.
        monkeypatch.setattr(fast, "_MOST_SCORES", 0)
        mps_kernels = (torch_metal.metal_kernel(torch_adapter.BACKEND),)
        monkeypatch.setattr(torch_adapter.TorchBackend, "kernels", lambda *_: mps_kernels)
        monkeypatch.setattr(torch_adapter.TorchBackend, "widest_float", lambda *_: torch.float32)
        monkeypatch.setattr(torch_adapter.TorchBackend, "on_accelerator", lambda *_: True)
        # torch.empty might give zeros by chance, which would pass for an output that was cleared.
        mps = SimpleNamespace(compile_shader=self._compile_shader)
        stand_in = SimpleNamespace(mps=mps, zeros=torch.zeros, empty=torch.ones)
        monkeypatch.setattr(torch_metal, "torch", stand_in)
        monkeypatch.setattr(mlx_metal, "_kernel", mlx_metal._kernel.__wrapped__)
        monkeypatch.setattr(torch_metal, "_library", torch_metal._library.__wrapped__)

    def compiled(self, function, example):
        """The real `mx.compile` of a function of one argument, traced on the example.

        MLX cannot call the emulator from a graph. So each kernel's inputs become results of the
        graph, and its outputs arguments, and the graph is evaluated as far as each kernel in turn.
        """
        launches, blanks = [], []

        def note(run, inputs, options):
            launches.append(functools.partial(run, **options))
            blanks.append(
                list(zip(options["output_shapes"], options["output_dtypes"], strict=True))
            )
            return [mx.zeros(*x) for x in blanks[-1]]

        def cut_open(argument, outputs):
            assert self._in_trace, "it is traced only once"
            taken = []
            self._in_trace = lambda _, inputs, __: taken.append(inputs) or outputs[len(taken) - 1]
            return function(argument), taken

        self._in_trace = note
        _COMPILE(lambda x: function(x))(example)
        graph, unknown = _COMPILE(cut_open), [[mx.ones(*x) for x in own] for own in blanks]
        graph(example, unknown)
        self._in_trace = None

        def evaluate(argument):
            outputs = list(unknown)
            for number, launch in enumerate(launches):
                outputs[number] = launch(graph(argument, outputs)[1][number])
            return graph(argument, outputs)[0]

        return evaluate

    def _run(self, library, inputs, outputs, threads, group_size, zeroed):
        assert threads % group_size == 0
        assert 0 < threads < 2**31
        order = ORDERS[len(self.launches) % len(ORDERS)]
        self.launches.append(library)
        library.run(inputs, outputs, threads // group_size, group_size, order, zeroed)

    def _metal_kernel(self, **described):
        kernel = _METAL_KERNEL(**described)
        assert not described["ensure_row_contiguous"]

        def call(inputs, **options):
            if self._in_trace:
                return self._in_trace(call, inputs, options)
            try:
                mx.eval(inputs)
            except ValueError:  # a trace, which has no values
                nothing = sum(x.sum() for x in inputs) * np.nan
                shapes = zip(options["output_shapes"], options["output_dtypes"], strict=True)
                return [mx.full(shape, nothing, dtype) for shape, dtype in shapes]
            name, source = generated(kernel, inputs, options)
            arrays = {}
            for key, x in zip(described["input_names"], map(_memory_of, inputs), strict=True):
                arrays[key] = x
                arrays[f"{key}_strides"] = np.array(x.strides) // x.itemsize
            kinds = [str(x).rpartition(".")[2] for x in options["output_dtypes"]]
            results = list(map(np.empty, options["output_shapes"], kinds))
            library = library_of(MLX_PRELUDE + self.change(source), name)
            used = {x.name: arrays[x.name] for x in library.buffers if x.name in arrays}
            outputs = dict(zip(described["output_names"], results, strict=True))
            sizes = options["grid"][0], options["threadgroup"][0]
            self._run(library, used, outputs, *sizes, options["init_value"] == 0)
            return list(map(mx.array, results))

        return call

    def _compile_shader(self, source):
        name = re.search(r"\[\[kernel\]\] void (\w+)", source)[1]
        library = library_of(self.change(source), name)

        def call(*arguments, threads, group_size):
            inputs, outputs = {}, {}
            for parameter, x in zip(library.buffers, arguments, strict=True):
                memory = np.array(x, np.int64) if isinstance(x, list) else _memory_of(x)
                assert isinstance(x, list) == ("const constant" in parameter.type)
                assert f" {_TYPES[x.dtype] if torch.is_tensor(x) else 'long'}*" in parameter.type
                (inputs if "const" in parameter.type else outputs)[parameter.name] = memory
            zeroed = not any(x.any() for x in outputs.values())
            self._run(library, inputs, outputs, threads, group_size, zeroed)

        return SimpleNamespace(**{name: call})


_TYPES = {
    **{torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"},
    **{torch.int32: "int", torch.int64: "long", torch.bool: "bool"},
}
