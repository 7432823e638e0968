"""The gallery's rules with seeded arguments, at sizes that miss every chunk and vector."""

from functools import cache

import numpy as np

from examples import state_gallery
from tests.states.state_calls import StateCall

NAMES = [rule.__name__ for rule, _ in state_gallery.example_calls(1, 1, 1, 1, 1)]


@cache
def case(name, length=70, width=5, value_width=3, batch=2, heads=2):
    calls = state_gallery.example_calls(batch, heads, length, width, value_width)
    return StateCall.of(*calls[NAMES.index(name)])


def labels(*rows):
    """Each row's documents, from their lengths."""
    return np.array([np.repeat(np.arange(len(row)) % 2, row) for row in rows])


@cache
def busy_case(name, width=5, value_width=3):
    """With every option. One document is wholly masked, and so is the end of a row."""
    mask = np.random.default_rng(0).random((2, 150)) < 0.85
    mask[0, 3:5] = mask[1, 140:] = False
    segments = labels((3, 2, 1, 61, 83), (64, 86))
    call = case(name, 150, width, value_width).with_initial_state()
    return call.but(key_mask=mask, segments=segments)
