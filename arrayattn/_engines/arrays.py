"""Small array operations that the engines and mechanisms share."""

from typing import Any

from arrayattn_backends.problems import Array
from arrayattn_backends.tiles import LONGEST_INNER_AXIS


def working_dtype(xp: Any, dtype: Any) -> Any:
    """The dtype that sums run in: never below float32, and never narrower than the data."""
    return dtype if dtype == xp.float64 else xp.float32


def cast(xp: Any, x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else xp.astype(x, dtype)


def widen(xp: Any, x: Array) -> Array:
    return cast(xp, x, working_dtype(xp, x.dtype))


def lowest(xp: Any, dtype: Any) -> float:
    return float(xp.finfo(dtype).min)


def at_least(xp: Any, x: Array, floor: float) -> Array:
    """max(x, floor), keeping NaN."""
    return xp.where(x < floor, floor, x)


def nonzero(xp: Any, total: Array) -> Array:
    """A safe divisor: where a total is zero, so is everything that it divides."""
    return xp.where(total == 0, 1.0, total)


def pulled(xp: Any, cotangent: Array, x: Array) -> Array:
    """cotangent·x, and zero where the cotangent is, whatever x holds."""
    return cotangent * xp.where((cotangent == 0) & ~xp.isfinite(x), 0.0, x)


def sigmoid(xp: Any, x: Array) -> Array:
    # The standard has no sigmoid or softmax, but a library's own takes one pass.
    return xp.sigmoid(x) if hasattr(xp, "sigmoid") else 0.5 + 0.5 * xp.tanh(0.5 * x)


def softplus(xp: Any, x: Array) -> Array:
    if hasattr(xp, "nn"):  # torch, whose logaddexp overflows past 88 on Apple GPUs
        return xp.nn.functional.softplus(x, threshold=40)
    return xp.logaddexp(x, xp.zeros_like(x))


def feature_softmax(xp: Any, x: Array) -> Array:
    """Softmax over the last axis of finite numbers."""
    return xp.softmax(x, -1) if hasattr(xp, "softmax") else softmax(xp, x, -1)


def softmax(xp: Any, x: Array, axis: int) -> Array:
    """Softmax that gives zeros where every entry is −inf."""
    if x.shape[axis] == 0:
        return x
    weights = xp.exp(x - at_least(xp, xp.max(x, axis=axis, keepdims=True), lowest(xp, x.dtype)))
    return weights / nonzero(xp, xp.sum(weights, axis=axis, keepdims=True))


def hide(xp: Any, tokens: Array, key_mask: Array | None, fill: float = 0.0) -> Array:
    """Overwrite the padded ones among (B, H, N, D) tokens, whatever they hold."""
    return tokens if key_mask is None else xp.where(key_mask[:, None, :, None], tokens, fill)


def last_tokens(x: Array, count: int) -> Array:
    extra = x.shape[2] - count
    return x[:, :, extra:, :] if extra else x


def sum_to(xp: Any, x: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of broadcasting from `shape`."""
    extra = x.ndim - len(shape)
    axes = [axis for axis in range(x.ndim) if axis < extra or x.shape[axis] != shape[axis - extra]]
    if not axes:
        return x
    total = xp.sum(x, axis=tuple(axes))
    return total if tuple(total.shape) == shape else xp.reshape(total, shape)


def group_heads(xp: Any, x: Array, groups: int) -> Array:
    """(B, H, N, D) → (B, groups, H/groups, N, D)."""
    return xp.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def ungroup_heads(xp: Any, x: Array) -> Array:
    return xp.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]))


def sum_heads(xp: Any, x: Array, heads: int) -> Array:
    """The gradient of `repeat_heads` from `heads`."""
    return x if x.shape[1] == heads else xp.sum(group_heads(xp, x, heads), axis=2)


def long_matmul(x: Array, y: Array) -> Array:
    """x @ y, for an inner axis that no tile bounds."""
    inner = x.shape[-1]
    if inner <= LONGEST_INNER_AXIS:
        return x @ y
    half = inner // 2
    first = long_matmul(x[..., :half], y[..., :half, :])
    return first + long_matmul(x[..., half:], y[..., half:, :])


def _stack_heads(xp: Any, x: Array, groups: int) -> Array:
    batch, heads, rows, width = x.shape
    return x if heads == groups else xp.reshape(x, (batch, groups, heads // groups * rows, width))


def shared_matmul(xp: Any, x: Array, shared: Array) -> Array:
    """x @ shared, where `shared` may have fewer heads and is not copied."""
    product = _stack_heads(xp, x, shared.shape[1]) @ shared
    return xp.reshape(product, (*x.shape[:3], shared.shape[3]))


def shared_gradient(xp: Any, x: Array, y: Array, heads: int) -> Array:
    """xᵀ @ y, summed over the query heads that share each of `heads` heads."""
    return long_matmul(_stack_heads(xp, x, heads).mT, _stack_heads(xp, y, heads))
