"""Calls that the CUDA tests share."""

import numpy as np

from tests.calls import random_call, rounded


def call_in(dtype, mechanism, **sizes):
    """A call of one batch item whose data `dtype` holds exactly."""
    call = random_call(mechanism, **{"batch": (1,)} | sizes)
    return call.map_data(lambda x: rounded(x, dtype))


def padding(batch, length, share=0.3):
    return np.random.default_rng(2).random((batch, length)) >= share


def with_garbage(call):
    """The same call, with NaN in every masked key and value."""
    live = call.options["key_mask"][:, None, :, None]
    return call.but(**{name: np.where(live, call.args[name], np.nan) for name in "kv"})


def sorted_times(batch, length):
    return np.random.default_rng(3).exponential(1, (batch, length)).cumsum(-1)
