"""The operations that MLX would run on an Apple GPU. Tracing them needs no GPU."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from ._libraries import Array, Function, require


@contextmanager
def as_on_a_mac() -> Iterator[None]:
    """Routes calls to the Metal kernels, without the first-use check, which would run them."""
    mx, adapter = require("mlx.core"), require("arrayattn_backends.mlx")
    with (
        patch.object(mx.metal, "is_available", lambda: True),
        patch.object(adapter, "_gpu_is_default", lambda: True),
        patch.object(adapter, "differentiable", adapter.differentiable.__wrapped__),  # no cache
        patch("arrayattn._routing.choice.first_use_failure", lambda *_: None),
    ):
        yield


def operations(function: Function, *arrays: Array) -> list[str]:
    """The name of each operation that a call adds to the graph."""
    mx, graph = require("mlx.core"), io.StringIO()

    # Only while it exports does MLX accept a Metal kernel that it has no GPU for.
    def traced(*arrays: Array) -> Array:
        mx.export_to_dot(graph, function(*arrays))
        return arrays[0]

    mx.export_function(lambda record: None, traced, *arrays)
    return re.findall(r'label ="(\w+)"', graph.getvalue())
