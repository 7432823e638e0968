"""Rotation of feature pairs, for RoPE and RFA."""

from typing import Any

from arrayattn_backends.problems import Array


def rotate(xp: Any, x: Array, cos: Array, sin: Array, *, adjacent: bool = True) -> Array:
    """Multiply each pair, read as a complex number, by cos + i·sin."""
    half = x.shape[-1] // 2
    real, imaginary = (x[..., 0::2], x[..., 1::2]) if adjacent else (x[..., :half], x[..., half:])
    turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if not adjacent:
        return xp.concat(turned, axis=-1)
    return xp.reshape(xp.stack(turned, axis=-1), (*turned[0].shape[:-1], 2 * half))


def angle_gradient(turned: Array, d_turned: Array) -> Array:
    """The gradient of the angle by which adjacent pairs were turned."""
    return turned[..., 0::2] * d_turned[..., 1::2] - turned[..., 1::2] * d_turned[..., 0::2]
