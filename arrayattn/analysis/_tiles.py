"""Which tiles of the query-key plane a call visits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arrayattn._calls.public import prepare, problem_as_solved
from arrayattn._routing.choice import live_tiles
from arrayattn_backends.problems import Array


class VisitedTiles(NamedTuple):
    """Tiles of `height` queries and `width` keys. The last of each may be smaller."""

    visited: Array  # (..., H, rows, columns), boolean
    height: int
    width: int


def visited_tiles(function: Callable[..., Array], /, *args: Any, **options: Any) -> VisitedTiles:
    """The tiles that the forward pass of `function(*args, **options)` visits.

    It computes the call if the choice depends on the result, as it does for a rule that fades.
    """
    job, arguments = prepare(function, *args, **options)
    call, problem = problem_as_solved(job, arguments)
    live = live_tiles(call.backend, call.impl, problem)
    if live is None:
        raise ValueError(
            f"this call of {function.__name__} walks no list of tiles: those of softmax and score "
            "rules do, on the CPU kernel, on the portable path where their values can be read, "
            "and on a GPU kernel for a long call of a local rule"
        )
    q, grid = arguments.arrays[arguments.lead_name], live.grid
    visited = np.broadcast_to(live.as_array(), (*q.shape[:2], grid.rows, grid.columns)).copy()
    return VisitedTiles(arguments.unflatten(arguments.backend.from_numpy(visited, q)), *grid[4:])
