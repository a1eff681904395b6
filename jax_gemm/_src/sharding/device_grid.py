"""Recovers a mesh from the shardings that XLA's partitioner reports.

Those list devices, and name no axes. The caller's own mesh is not always known while lowering, and
a program may use several. But any mesh's axes are made of the prime factors of the number of
devices, in some order, and one grid of those describes every sharding just as well.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_gemm._src.core.aliases import Split

# The devices, in an array with an axis for each of a tensor's, then one of replicas.
Tiling = np.ndarray[Any, Any]


def _prime_grids(count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield ()
    for factor in range(2, count + 1):
        if count % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _prime_grids(count // factor))


def _split(shard: np.ndarray[Any, Any], grid: tuple[int, ...]) -> Split | None:
    """The axes of the grid whose coordinates give each device's `shard` index, if there are any."""
    coordinates = np.indices(grid).reshape(len(grid), -1)
    steps = [shard[np.prod(grid[axis + 1 :], dtype=int)] for axis in range(len(grid))]
    axes = sorted(np.flatnonzero(steps), key=lambda axis: -steps[axis])
    index = np.ravel_multi_index(list(coordinates[axes]), [grid[x] for x in axes]) if axes else 0
    return tuple(map(int, axes)) if np.all(index == shard) else None


def find(count: int, tilings: Sequence[Tiling]) -> tuple[tuple[int, ...], list[list[Split]]]:
    """A grid, and its axes that split each axis of each tiling. A misfit counts as whole."""
    shards = [np.unravel_index(t.argsort(None), t.shape)[:-1] for t in tilings]
    options = [
        (grid, [[_split(shard, grid) for shard in tensor] for tensor in shards])
        for grid in _prime_grids(count)
    ]
    grid, splits = min(options, key=lambda option: sum(axes.count(None) for axes in option[1]))
    return grid, [[split or () for split in axes] for axes in splits]
