"""Launches the search for live tiles."""

from typing import Any

from arrayattn_backends.metal import programs
from arrayattn_backends.metal.launch import Launcher, groups_for
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.skipping import device

_LANES = 32  # of a SIMD group
_MEASURE_PANELS, _MEASURE_STRIPS, _LIST = range(3)  # the stages of search.metal


def probing(values: dict[str, Any]) -> dict[str, Any]:
    """A sweep's values for only the pairs near the diagonal."""
    return values | {side: min(values[side], device.PROBE_REACH) for side in ("left", "right")}


def list_tiles(
    launch: Launcher,
    problem: Pairwise,
    values: dict[str, Any],
    search: device.Search,
    dtype: str,
    attended: Attended | None,
    cotangents: Cotangents | None = None,
    probed: Gradients | None = None,
) -> list[Array]:
    """The lists of the queries and, going back, of the keys. Only a fade needs the results."""
    grid, wanted = device.grid_of(problem), cotangents and cotangents.wanted
    code = device.search_code(problem.formula, search, wanted)
    program = programs.search(problem.formula, dtype, code, wanted is not None)
    values = values | dict(zip(("out", "peaks", "totals"), attended or (), strict=False))
    values["d_lses"] = cotangents and cotangents.lse
    if code.gradients and probed:
        values["floors"] = device.gradient_floors(launch.xp, problem, code.gradients, probed)

    def run(stage: int, jobs: int, **shapes: tuple[int, int]) -> list[Array]:
        by_lane = {name: (grid.lanes, *shape) for name, shape in shapes.items()}
        groups = groups_for(_LANES * grid.lanes * jobs)
        return launch(program, groups, values | {"stage": stage}, zeroed=False, **by_lane)

    of_queries, of_keys = device.strips(grid.rows), device.strips(grid.columns)
    panels, strips = grid.rows + grid.columns, of_queries + of_keys
    (values["of_panels"],) = run(_MEASURE_PANELS, panels, maxima=(panels, code.fields))
    (values["of_strips"],) = run(_MEASURE_STRIPS, strips, maxima=(strips, code.fields))
    if wanted is None:
        return run(_LIST, grid.rows, by_queries=(grid.rows, of_keys))
    return run(_LIST, panels, by_queries=(grid.rows, of_keys), by_keys=(grid.columns, of_queries))
