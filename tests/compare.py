"""Comparisons of NumPy arrays. None of them lets NaN or infinity pass."""

import math
from functools import cache

import numpy as np

# Relative L2 error of each array. The 16-bit bounds are four units of those types' rounding.
TOLERANCE = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
RPC_FLOAT32_TOLERANCE = 1e-3
NEAR_ZERO = 1 / 8  # of the size of the terms that a gradient sums


class Reference(dict):
    """An expected result. `term_sizes()` gives, by gradient, the size of the terms that it sums."""

    def __init__(self, result, term_sizes):
        super().__init__(result)
        self.term_sizes = cache(term_sizes)

    @classmethod
    def made_of(cls, result, parts):
        """A result whose gradients join, or add up, those of other references."""

        def term_sizes():
            sizes = [part.term_sizes() for part in parts]
            return {name: math.hypot(*(x[name] for x in sizes)) for name in sizes[0]}

        return cls(result, term_sizes)


def assert_close(actual, expected, tolerance, *, floor=0.0, name="array"):
    """‖actual − expected‖ ≤ tolerance·(‖expected‖ + floor), with equal shapes and finite values."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"{name} is {actual.shape}, not {expected.shape}"
    assert np.isfinite(expected).all(), f"the expected {name} is not finite"
    assert np.isfinite(actual).all(), f"{name} has {np.sum(~np.isfinite(actual))} non-finite values"
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected) + floor
    assert error <= tolerance * size, f"{name} is off by {error:.3g} in {size:.3g} (> {tolerance})"


def assert_results_close(actual, expected, tolerance):
    """Compare results: dictionaries with "out" and a "grad_<argument>" for each argument.

    Each array is judged on its own scale. A gradient whose terms cancel cannot be, so where a
    `Reference` shows it to be near zero, it is judged on the scale of those terms.
    """
    assert actual.keys() == expected.keys()
    for name, right in expected.items():
        size, floor = np.linalg.norm(right), 0.0
        if isinstance(expected, Reference) and name.startswith("grad_"):
            found = np.asarray(actual[name], np.float64)
            # The terms take several backward passes to measure, so only where they matter.
            if found.shape == right.shape and np.linalg.norm(found - right) > tolerance * size:
                floor = _floor(size, expected.term_sizes()[name], tolerance)
        assert_close(actual[name], right, tolerance, floor=floor, name=name)


def _floor(size, terms, tolerance):
    if size >= NEAR_ZERO * terms:
        return 0.0
    # GPU kernels round each term of 16-bit data, and the bound is just four such roundings. The
    # wider types' bounds are hundreds, so a small share of the terms is enough.
    return max((terms / 2 if tolerance >= TOLERANCE["float16"] else terms / 16) - size, 0.0)
