"""`mlx.core`, with what it lacks of the part of the array API standard that we use."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from arrayattn_backends.problems import Array


def _without_device(create: Callable[..., Array]) -> Callable[..., Array]:
    """MLX arrays live in unified memory, so they have no device."""

    def wrapped(*args: Any, device: None = None, **options: Any) -> Array:
        return create(*args, **options)

    return wrapped


def _astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    return x.astype(dtype)


def _sum(x: Array, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Array:
    x = x if dtype is None else x.astype(dtype)
    if not isinstance(axis, tuple):
        return mx.sum(x, axis=axis, keepdims=keepdims)
    # On a CPU, MLX adds several axes in one running sum, which loses two digits of float32.
    for one in sorted((one % x.ndim for one in axis), reverse=True):
        x = mx.sum(x, axis=one, keepdims=keepdims)
    return x


def _svd(x: Array, *, full_matrices: bool = True) -> tuple[Array, Array, Array]:
    u, s, vh = mx.linalg.svd(x, stream=mx.cpu)
    return (u, s, vh) if full_matrices else (u[..., : s.shape[-1]], s, vh[..., : s.shape[-1], :])


_CREATORS = ("arange", "asarray", "eye", "full", "ones", "zeros")

xp: Any = SimpleNamespace(
    **{
        **{name: getattr(mx, name) for name in dir(mx) if not name.startswith("_")},
        **{name: _without_device(getattr(mx, name)) for name in _CREATORS},
        "astype": _astype,
        "bool": mx.bool_,
        "sum": _sum,
        # MLX has its decompositions on the CPU alone.
        "linalg": SimpleNamespace(eigh=partial(mx.linalg.eigh, stream=mx.cpu), svd=_svd),
    }
)
