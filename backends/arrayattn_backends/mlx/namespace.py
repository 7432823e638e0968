"""`mlx.core`, with what it lacks of the array API standard."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from arrayattn_backends.problems import Array


def _without_device(create: Callable[..., Array]) -> Callable[..., Array]:
    """MLX arrays live in unified memory, so they have no device."""

    def wrapped(*args: Any, device: None = None, **options: Any) -> Array:
        return create(*args, **options)

    return wrapped


def _on_cpu(decompose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, **options: decompose(x, stream=mx.cpu, **options)


def _astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    return x.astype(dtype)


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    return mx.clip(x, min, max)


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


def _vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return mx.sqrt(mx.sum(x * x, axis=axis, keepdims=keepdims))


_CREATORS = ("arange", "asarray", "empty", "eye", "full", "linspace", "ones", "zeros")

xp: Any = SimpleNamespace(
    **{
        **{name: getattr(mx, name) for name in dir(mx) if not name.startswith("_")},
        **{name: _without_device(getattr(mx, name)) for name in _CREATORS},
        "astype": _astype,
        "bool": mx.bool_,
        "clip": _clip,
        "sum": _sum,
        "linalg": SimpleNamespace(
            eigh=_on_cpu(mx.linalg.eigh),
            eigvalsh=_on_cpu(mx.linalg.eigvalsh),
            svd=_svd,
            svdvals=lambda x: mx.linalg.svd(x, compute_uv=False, stream=mx.cpu),
            vector_norm=_vector_norm,
        ),
    }
)
