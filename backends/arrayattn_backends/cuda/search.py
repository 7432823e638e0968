"""Launches the search for live tiles."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from array_api_compat import array_namespace

from arrayattn_backends.cuda.launch import Launcher, blocks_for
from arrayattn_backends.problems import Array, Gradients, Pairwise
from arrayattn_backends.skipping import device
from arrayattn_backends.skipping.live import Grid

_THREADS, _WARPS = 128, 4


@contextmanager
def probing(arguments: Any) -> Iterator[None]:
    """Sweeps launched meanwhile take only the pairs near the diagonal."""
    band = arguments.left, arguments.right
    arguments.left, arguments.right = (min(x, device.PROBE_REACH) for x in band)
    yield
    arguments.left, arguments.right = band


def list_tiles(
    launcher: Launcher,
    problem: Pairwise,
    arguments: Any,
    search: device.Search,
    grid: Grid,
    probed: Gradients,
) -> Array:
    """Enter the lists in `arguments`, and return the queries'."""
    variant, wanted = launcher.variant, launcher.wanted
    assert variant.rule is not None
    code = device.search_code(problem.formula, search, wanted)
    for name, x in device.numbers(problem, grid).items():
        setattr(arguments, name, x)
    if code.gradients:
        floors = launcher.floats(*grid[:2], len(code.gradients))
        floors[...] = device.gradient_floors(
            array_namespace(floors), problem, code.gradients, probed
        )
        arguments.floors = launcher.address(floors)

    queries, keys = arguments.queries, arguments.keys
    for side, panels in ((queries, grid.rows), (keys, grid.columns)):
        side.panels = panels
        side.maxima = launcher.scratch(grid.lanes * (panels + device.strips(panels)) * code.fields)
    words = launcher.empty(grid.lanes, grid.rows, device.strips(grid.columns), dtype="int32")
    queries.listed = launcher.address(words)
    if wanted is not None:
        keys.listed = launcher.scratch(grid.lanes * grid.columns * device.strips(grid.rows))

    searching = variant._replace(rule=variant.rule._replace(search=search))
    launch = Launcher(launcher.runtime, searching, launcher.like, wanted).launch
    for name, warps in (
        ("measure_panels", grid.rows + grid.columns),
        ("measure_strips", device.strips(grid.rows) + device.strips(grid.columns)),
        ("list_tiles", grid.rows + grid.columns * (wanted is not None)),
    ):
        launch("search", name, blocks_for(grid.lanes * warps, _WARPS), _THREADS, arguments)
    return words
