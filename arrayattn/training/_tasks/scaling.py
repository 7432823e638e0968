"""Statistics of the training data that bring values and times near 1."""

from collections.abc import Iterable

import numpy as np

from arrayattn.training._data import Array


def mean_and_deviation(values: Array) -> tuple[list[float], list[float]]:
    """By column, without the missing values. A constant column gets deviation 1."""
    present = np.ma.masked_invalid(values)
    mean = np.ma.filled(present.mean(axis=0), 0)
    deviation = np.ma.filled(present.std(axis=0), 0)
    varies = deviation > 1e-12 * np.abs(mean)
    return mean.tolist(), np.where(varies, deviation, 1).tolist()


def typical_gap(streams: Iterable[Array]) -> float:
    """The median gap between successive distinct times."""
    gaps = np.abs(np.concatenate([np.diff(times) for times in streams]))
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0
