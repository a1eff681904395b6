"""Follows the elements of an array through reshapes and transposes, without moving any.

An element's position in the flat, row-major array is a number, and a *digit* is one place of that
number: the index `position // stride % size`. Each axis of a reshaped or transposed array is then a
sequence of digits, the most significant first. So two arrays with the same elements can be
compared, and one turned into the other, whatever steps made them.

A digit with a negative stride is no part of a position. It only names an axis, such as the rows of
an input, and is never divided or joined.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_gemm._src.core.aliases import Aval, Shape, Size, Split
from jax_gemm._src.core.axes import (
    explicit_sharding,
    partition_spec,
    resharded_freely,
    shards,
    splits_of,
)


class Digit(NamedTuple):
    stride: int
    size: Size

    @property
    def is_named(self) -> bool:
        return self.stride < 0

    def contains(self, other: "Digit") -> bool:
        """Whether the most significant place of `other` lies in this digit."""
        if self.is_named or other.is_named:
            return self == other
        return self.stride < other.stride * other.size <= self.stride * self.size


# An axis of size 1 needs no digit.
Axis = tuple[Digit, ...]


def size_of(axis: Axis) -> Size:
    return math.prod(digit.size for digit in axis)


def joined(axes: Iterable[Axis]) -> Axis:
    return tuple(digit for axis in axes for digit in axis)


def apart(axis: Axis) -> tuple[Axis, ...]:
    """One axis for each digit."""
    return tuple((digit,) for digit in axis)


def axes_of(shape: Shape) -> tuple[Axis, ...]:
    """The axes of the array that positions refer to."""
    return tuple(
        () if size == 1 else (Digit(math.prod(shape[i + 1 :]), size),)
        for i, size in enumerate(shape)
    )


def named(sizes: Iterable[Size], beside: Iterable[Axis]) -> Axis:
    """A digit for each size, with a name that no digit in `beside` has."""
    lowest = min((0, *(digit.stride for digit in joined(beside))))
    return tuple(Digit(lowest - i, size) for i, size in enumerate(sizes, 1))


def merged(axis: Axis) -> Axis:
    """The same axis in as few digits as possible."""
    result: list[Digit] = []
    for digit in axis:
        if result and not digit.is_named and result[-1].stride == digit.stride * digit.size:
            result[-1] = Digit(digit.stride, digit.size * result[-1].size)
        else:
            result.append(digit)
    return tuple(result)


def reshaped(axes: Iterable[Axis], shape: Shape) -> tuple[Axis, ...] | None:
    """The axes after a reshape, or None if one would end inside a digit that it does not divide."""
    waiting, result = list(reversed(merged(joined(axes)))), []
    for size in shape:
        axis, missing = [], size
        while missing != 1:
            digit = waiting.pop()
            if missing % digit.size != 0:
                if digit.is_named or digit.size % missing != 0:
                    return None
                waiting.append(Digit(digit.stride, digit.size // missing))
                digit = Digit(digit.stride * waiting[-1].size, missing)
            axis.append(digit)
            missing //= digit.size
        result.append(tuple(axis))
    return tuple(result)


class Cuts:
    """The places at which any of the digits of some axes begins or ends."""

    def __init__(self, *axes: Axis) -> None:
        digits = [digit for digit in joined(axes) if not digit.is_named]
        self._places = sorted({x for d in digits for x in (d.stride, d.stride * d.size)})

    @property
    def nest(self) -> bool:
        """Whether one set of digits can express all those axes. [6, 4] and [4, 6] have none."""
        return all(high % low == 0 for low, high in itertools.pairwise(self._places))

    def refine(self, axis: Axis) -> Axis:
        """The same axis, with its digits divided at every cut."""
        result: list[Digit] = []
        for digit in axis:
            if digit.is_named:
                result.append(digit)
                continue
            inside = [x for x in self._places if digit.stride <= x <= digit.stride * digit.size]
            result += reversed([Digit(a, b // a) for a, b in itertools.pairwise(inside)])
        return tuple(result)


def moved_splits(
    splits: Sequence[Split], source: Sequence[Axis], target: Sequence[Axis]
) -> list[Split]:
    """Gives the mesh axes of each source axis to the target axis that has its leading digit."""
    return [
        tuple(
            name
            for digit in axis
            for old, split in zip(source, splits, strict=True)
            if old and digit.contains(old[0])
            for name in split
        )
        for axis in target
    ]


def moved_sharding(
    aval: Aval, source: Sequence[Axis], target: Sequence[Axis], shape: Shape | None = None
) -> NamedSharding | None:
    """The explicit sharding of an array with the target's axes, as far as those divide evenly."""
    if (sharding := explicit_sharding(aval)) is None:
        return None
    splits = moved_splits(splits_of(aval), source, target)
    even = (
        split if size % shards(sharding.mesh.shape, split) == 0 else ()
        for split, size in zip(splits, shape or map(size_of, target), strict=True)
    )
    return sharding.update(spec=partition_spec(even))


def _permuted(x: jax.Array, source: Sequence[Axis], target: Sequence[Axis]) -> jax.Array:
    """`regrouped`, for axes that are made of the very same digits."""
    have = joined(source)
    kept = [axis if any(digit in have for digit in axis) else () for axis in target]
    wanted = joined(kept)
    x = x.reshape([digit.size for digit in have])
    x = x.transpose([have.index(digit) for digit in wanted if digit in have])
    x = x.reshape([digit.size if digit in have else 1 for digit in wanted])
    return jnp.broadcast_to(x, [digit.size for digit in wanted]).reshape(list(map(size_of, kept)))


def regrouped(
    x: jax.Array,
    source: Sequence[Axis],
    target: Sequence[Axis],
    sharding: NamedSharding | None = None,
) -> jax.Array:
    """Turns an array whose axes are `source` into one whose axes are `target`.

    It is repeated along the digits that it lacks. An axis of which it has no digit gets size 1.
    On explicit mesh axes, the result has `sharding`, or else is split like x.
    """
    cuts = Cuts(*source, *target)

    def run(x: jax.Array) -> jax.Array:
        if cuts.nest:
            return _permuted(x, *([cuts.refine(axis) for axis in y] for y in (source, target)))
        flat_source, flat_target = (tuple(sorted(joined(y))[::-1]) for y in (source, target))
        return _permuted(_permuted(x, source, [flat_source]), [flat_target], target)

    aval = jax.typeof(x)
    if sharding is None and explicit_sharding(aval):
        shape = jax.eval_shape(run, jax.ShapeDtypeStruct(x.shape, x.dtype)).shape
        sharding = moved_sharding(aval, source, target, shape)
    return resharded_freely(run, sharding, x)
