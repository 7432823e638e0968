"""The list of live tiles that an engine walks."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from arrayattn_backends.problems import Pairwise

Numbers = NDArray[Any]


class Grid(NamedTuple):
    """Tiles of `height` queries and `width` keys. A *lane* is one head of one batch item."""

    batch: int  # one if all the items are alike
    heads: int  # likewise
    rows: int
    columns: int
    height: int
    width: int

    @property
    def lanes(self) -> int:
        return self.batch * self.heads


class LiveTiles(NamedTuple):
    """An engine may leave out any other tile. Inside these, it applies every mask itself."""

    grid: Grid
    numbers: Numbers  # rising places in a (batch, heads, rows, columns) array

    @property
    def share(self) -> float:
        return len(self.numbers) / (self.grid.lanes * self.grid.rows * self.grid.columns)

    def as_array(self) -> Numbers:
        found = np.zeros(self.grid[:4], bool)
        found.flat[self.numbers] = True
        return found

    def as_runs(self) -> tuple[Numbers, Numbers]:
        """For each lane's rows in turn, where its runs start; and each run's (first key, stop)."""
        grid, numbers = self
        row, column = np.divmod(numbers, grid.columns)
        opens = (np.diff(numbers, prepend=-2) != 1) | (column == 0)
        runs = np.stack([column[opens], column[np.roll(opens, -1)] + 1], axis=1) * grid.width
        return np.searchsorted(row[opens], np.arange(grid.lanes * grid.rows + 1)), runs

    def shared(self) -> "LiveTiles":
        """For an engine that takes all the lanes at once."""
        grid = self.grid._replace(batch=1, heads=1)
        return LiveTiles(grid, np.unique(self.numbers % (grid.rows * grid.columns)))

    def columns_of(self, row: int) -> list[int]:
        """In the first lane."""
        first = row * self.grid.columns
        begin, end = np.searchsorted(self.numbers, [first, first + self.grid.columns])
        return [int(x) - first for x in self.numbers[begin:end]]

    def within(self, mask: Numbers) -> "LiveTiles":
        """Without those that a dense mask hides whole."""
        grid = self.grid
        lengths = (1, 1, grid.height, grid.width)
        cuts = [n > 1 and (axis > 1 or grid[axis] > 1) for axis, n in enumerate(mask.shape)]

        def shows(*place: int) -> bool:
            parts = zip(place, lengths, cuts, strict=True)
            tile = tuple(slice(i * n, (i + 1) * n) if cut else slice(None) for i, n, cut in parts)
            return bool(mask[tile].any())

        places = np.unravel_index(self.numbers, grid[:4])
        return LiveTiles(grid, self.numbers[np.fromiter(map(shows, *places), bool)])


@runtime_checkable
class WalksTiles(Protocol):
    """What a pairwise kernel may add, for `explain` and `analysis`."""

    def live_tiles(self, problem: Pairwise) -> LiveTiles | None:
        """Those that its forward pass visits, if it can tell."""
