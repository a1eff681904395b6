"""A large array that is constant in blocks, held as one entry for each block.

A program repeats its scales until they have the shape of the weights. Doing the same operations on
a `Blocks` finds the size of the blocks, and never makes the large array.
"""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_gemm._src.core.aliases import Shape
from jax_gemm._src.operands.blocks import count


def _counts(shape: Shape, block: Sequence[int]) -> Shape:
    return tuple(count(size, step) for size, step in zip(shape, block, strict=True))


def _first(entries: jax.Array, counts: Shape) -> jax.Array:
    return entries if entries.shape == counts else entries[tuple(map(slice, counts))]


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape turns into each other. Sizes of 1 are left out."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (old, new)]
    cuts = sorted(set(ends[0]) & set(ends[1]))
    runs: dict[int, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, shape in enumerate((old, new)):
        for axis, size in enumerate(shape):
            if size > 1:
                runs[next(cut for cut in cuts if cut >= ends[side][axis])][side].append(axis)
    return list(runs.values())


def _block_within(run: int, sizes: Sequence[int]) -> list[int]:
    """The largest block of these axes that lies within every `run` consecutive elements."""
    block: list[int] = []
    for size in reversed(sizes):
        block.insert(0, math.gcd(run, size))
        run = run // size if block[0] == size else 1
    return block


class Blocks(NamedTuple):
    entries: jax.Array
    shape: Shape
    block: Shape  # The last block of an axis may be partial.

    @classmethod
    def of(cls, array: jax.Array) -> "Blocks":
        return cls(array, array.shape, (1,) * array.ndim)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Blocks":
        return self._replace(entries=function(self.entries))

    def transpose(self, order: Sequence[int]) -> "Blocks":
        shape, block = (tuple(x[i] for i in order) for x in (self.shape, self.block))
        return Blocks(self.entries.transpose(order), shape, block)

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "Blocks":
        block = list(shape)
        for axis, size, step in zip(axes, self.shape, self.block, strict=True):
            block[axis] = step if size > 1 else shape[axis]
        return Blocks(self.entries.reshape(_counts(shape, block)), shape, tuple(block))

    def slice(self, shape: Shape) -> "Blocks":
        """The first elements along each axis."""
        block = tuple(map(min, self.block, shape))
        return Blocks(_first(self.entries, _counts(shape, block)), shape, block)

    def in_blocks_of(self, block: Shape) -> "Blocks":
        """Each size must divide the present one, unless that covers its whole axis."""
        entries, counts = self.entries, _counts(self.shape, block)
        for axis, (old, new) in enumerate(zip(self.block, block, strict=True)):
            if old != new:
                entries = entries.repeat(count(old, new), axis)
        return Blocks(_first(entries, counts), self.shape, block)

    def _run(self, axes: Sequence[int]) -> int:
        """How many consecutive elements of these axes always share an entry."""
        run = 1
        for axis in reversed(axes):
            run *= math.gcd(self.block[axis], self.shape[axis])
            if self.block[axis] != self.shape[axis]:
                break
        return run

    def reshape(self, shape: Shape) -> "Blocks":
        before, after = list(self.block), [1] * len(shape)
        for old, new in _matching_axes(self.shape, shape):
            if len(old) == len(new) == 1:
                after[new[0]] = self.block[old[0]]
                continue
            # The entries can be reshaped once both shapes have blocks of the same elements.
            sizes, run = ([self.shape[i] for i in old], [shape[i] for i in new]), self._run(old)
            while (fitting := min(math.prod(_block_within(run, x)) for x in sizes)) != run:
                run = fitting
            for block, axes, of_axes in zip((before, after), (old, new), sizes, strict=True):
                for axis, step in zip(axes, _block_within(run, of_axes), strict=True):
                    block[axis] = step
        entries = self.in_blocks_of(tuple(before)).entries
        return Blocks(entries.reshape(_counts(shape, after)), shape, tuple(after))


def common_block(arrays: Sequence[Blocks]) -> Shape:
    """The largest block in which all of these, which have one shape, are constant."""
    return tuple(
        math.gcd(*(x.block[axis] for x in arrays if x.block[axis] != size)) or size
        for axis, size in enumerate(arrays[0].shape)
    )


def combine(
    function: Callable[[jax.Array, jax.Array], jax.Array], first: Blocks, second: Blocks
) -> Blocks:
    block = common_block((first, second))
    entries = function(first.in_blocks_of(block).entries, second.in_blocks_of(block).entries)
    return Blocks(entries, first.shape, block)
