"""Recovers a mesh from the shardings that XLA's partitioner reports.

Those list devices, and name no axes. The caller's own mesh is not always known while lowering, and
a program may use several. But any mesh's axes are made of the prime factors of the number of
devices, in some order, and one grid of those describes every sharding just as well.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# The numbers of the devices, in an array with an axis for each of a tensor's, then one of replicas.
Tiling: TypeAlias = NDArray[np.intp]
# The size of each axis of a mesh.
Grid: TypeAlias = tuple[int, ...]
# The positions of the grid's axes that split one axis of a tensor, outermost first.
GridSplit: TypeAlias = tuple[int, ...]


def _prime_grids(count: int) -> Iterator[Grid]:
    """Yields every order of the prime factors of `count`."""
    if count == 1:
        yield ()
    for factor in range(2, count + 1):
        if count % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _prime_grids(count // factor))


def _split(shard: NDArray[np.intp], grid: Grid) -> GridSplit | None:
    """The axes of the grid whose coordinates give each device's `shard` index, if there are any."""
    coordinates = np.indices(grid).reshape(len(grid), -1)
    # How far the shard index moves with one step from device 0 along each axis of the grid.
    steps = [shard[np.prod(grid[axis + 1 :], dtype=int)] for axis in range(len(grid))]
    axes = sorted(np.flatnonzero(steps), key=lambda axis: -steps[axis])
    index = np.ravel_multi_index(list(coordinates[axes]), [grid[x] for x in axes]) if axes else 0
    return tuple(map(int, axes)) if np.all(index == shard) else None


def find(count: int, tilings: Sequence[Tiling]) -> tuple[Grid, list[list[GridSplit]]]:
    """Returns a grid of `count` devices, and how it splits each axis of each tensor.

    It takes the grid that describes the most of those axes. One that it cannot describe is reported
    as not split.
    """
    # For each axis of each tensor, the index of the shard that each device holds.
    shards = [np.unravel_index(tiling.argsort(None), tiling.shape)[:-1] for tiling in tilings]
    options = {
        grid: [[_split(shard, grid) for shard in tensor] for tensor in shards]
        for grid in _prime_grids(count)
    }
    best = min(options, key=lambda grid: sum(tensor.count(None) for tensor in options[grid]))
    return best, [[split or () for split in tensor] for tensor in options[best]]
