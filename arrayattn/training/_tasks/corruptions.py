"""Noise and white-box attacks on images whose pixels run from 0 to 1."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from arrayattn.training._data import Array

Classifier = Callable[[Tensor], Tensor]


def gaussian(pixels: Tensor, deviation: float, rng: np.random.Generator) -> Tensor:
    return (pixels + _like(pixels, rng.normal(0, deviation, pixels.shape))).clamp(0, 1)


def impulse(pixels: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """Salt and pepper: a share of the values become 0 or 1, with equal chance."""
    draws = _like(pixels, rng.random(pixels.shape))
    return torch.where(draws < share, (draws < share / 2).to(pixels.dtype), pixels)


def fgsm(classify: Classifier, pixels: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    """One step along the sign of the loss's gradient (Goodfellow et al. 2015)."""
    return (pixels + epsilon * _uphill(classify, pixels, labels)).clamp(0, 1)


def pgd(
    classify: Classifier,
    pixels: Tensor,
    labels: Tensor,
    epsilon: float,
    *,
    steps: int,
    rng: np.random.Generator,
) -> Tensor:
    """Such steps from a random start, each projected back within epsilon (Madry et al. 2018)."""
    low, high = (pixels - epsilon).clamp(min=0), (pixels + epsilon).clamp(max=1)
    moved = (pixels + _like(pixels, rng.uniform(-epsilon, epsilon, pixels.shape))).clamp(low, high)
    for _ in range(steps):
        moved = (moved + 2.5 * epsilon / steps * _uphill(classify, moved, labels)).clamp(low, high)
    return moved


def _uphill(classify: Classifier, pixels: Tensor, labels: Tensor) -> Tensor:
    """The sign of the cross-entropy's gradient.

    The log-odds of a wrong class has a gradient of the same sign, which does not round to zero
    when the model is sure; that would pass for robustness.
    """
    with torch.enable_grad():
        pixels = pixels.detach().requires_grad_()
        logits = classify(pixels)
        wrong = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
        odds = wrong - logits.gather(1, labels[:, None])[:, 0]
        return torch.autograd.grad(odds.sum(), pixels)[0].sign()


def _like(pixels: Tensor, values: Array) -> Tensor:
    return torch.from_numpy(values).to(pixels.dtype).to(pixels.device)
