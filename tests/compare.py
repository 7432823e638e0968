"""Comparisons of NumPy arrays. None of them lets NaN or infinity pass."""

import numpy as np

# Relative L2 error of each array. The 16-bit bounds are four units of those types' rounding.
TOLERANCE = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
RPC_FLOAT32_TOLERANCE = 1e-3


def assert_close(actual, expected, tolerance, *, floor=0.0, name="array"):
    """‖actual − expected‖ ≤ tolerance·(‖expected‖ + floor), with equal shapes and finite values."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"{name} is {actual.shape}, not {expected.shape}"
    assert np.isfinite(expected).all(), f"the expected {name} is not finite"
    assert np.isfinite(actual).all(), f"{name} has {np.sum(~np.isfinite(actual))} non-finite values"
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected) + floor
    assert error <= tolerance * size, f"{name} is off by {error:.3g} in {size:.3g} (> {tolerance})"


def assert_results_close(actual, expected, tolerance, *, near_zero_gradients=True):
    """Compare results: dictionaries with "out" and a "grad_<argument>" for each argument.

    Some gradients are truly near zero, so by default each also gets an absolute tolerance, scaled
    by the call's largest gradient entry.
    """
    assert actual.keys() == expected.keys()
    gradients = [name for name in expected if name != "out"]
    floor = 0.0
    if near_zero_gradients:
        floor = max((np.abs(expected[name]).max(initial=0) for name in gradients), default=0.0)
    assert_close(actual["out"], expected["out"], tolerance, name="out")
    for name in gradients:
        assert_close(actual[name], expected[name], tolerance, floor=floor, name=name)
