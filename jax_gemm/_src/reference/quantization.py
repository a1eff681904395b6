"""The quantisation of the training recipes in plain JAX, as docs/training.md defines it.

The floats are first laid out like the values, which is a linear map. Then the greatest magnitude
under each scale gives that scale, and each element is divided by its scale and rounded. Nothing
here works on explicit mesh axes, so callers leave those to XLA.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import Aval, Size
from jax_gemm._src.core.axes import Axes, align, positions, vary_alike
from jax_gemm._src.core.quantizer import Quantizer, Sizes
from jax_gemm._src.core.spec import Parts, Ragged
from jax_gemm._src.operands import codec
from jax_gemm._src.operands import groups as groups_lib

_LEAST_NORMAL = np.finfo(np.float32).tiny
_MANTISSA_BITS = 23
_EXPONENT = np.int32(0xFF << _MANTISSA_BITS)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int32)


def _floats(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _inverse(power_of_two: jax.Array) -> jax.Array:
    return _floats((254 << _MANTISSA_BITS) - _bits(power_of_two))


def _quotient(x: jax.Array, y: jax.Array | float) -> jax.Array:
    """XLA would multiply by the reciprocal of a divisor that does not depend on x."""
    return x / jnp.where(jnp.isnan(x), x, y)


def _most(q: Quantizer) -> float:
    return float(jnp.iinfo(q.element).max if q.element == np.int8 else jnp.finfo(q.element).max)


def _scale(q: Quantizer, greatest: jax.Array) -> jax.Array:
    scale = jnp.maximum(_quotient(greatest, _most(q)), _LEAST_NORMAL)
    if q.block:
        scale = _floats((_bits(scale) + (1 << _MANTISSA_BITS) - 1) & _EXPONENT)
    return jnp.where(greatest < _LEAST_NORMAL, 1, jnp.where(jnp.isfinite(greatest), scale, np.nan))


def _rounded(q: Quantizer, x: jax.Array, scale: jax.Array) -> jax.Array:
    x = x * _inverse(scale) if q.block else _quotient(x, scale)
    x = jnp.where(jnp.isnan(scale), 0, jnp.clip(x, -_most(q), _most(q)))
    if q.element == np.int8:
        return jnp.round(x).astype(q.element)
    # XLA's own conversion may round twice, by way of float16, or be fused away.
    info = jnp.finfo(q.element)
    exponent = jnp.maximum(_bits(x) & _EXPONENT, np.float32(info.tiny).view(np.int32))
    last_place = _floats(exponent - (info.nmant << _MANTISSA_BITS))
    return (jnp.round(x * _inverse(last_place)) * last_place).astype(q.element)


def _at(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(table, index, -1, mode="clip")


def _owners(ends: jax.Array, count: Size) -> jax.Array:
    """For each of so many positions, how many of the ends lie at or before it."""
    position = lax.broadcasted_iota(np.int32, (*ends.shape[:-1], count, 1), ends.ndim - 1)
    return jnp.sum(position >= ends[..., None, :], -1, np.int32)


class _Blocks(NamedTuple):
    """Where the groups lie among the blocks. Each array ends in the axis of the groups."""

    skipped: jax.Array  # The steps of its first block that lie at earlier indices of outer axes.
    taken: jax.Array  # How many blocks it has.
    number: jax.Array  # Of its first block, among those of all indices of the outer axes.


class _Groups:
    """The groups of a ragged sum. Their arrays have the axes `leading`, and then one more."""

    def __init__(self, q: Quantizer, sizes: Sizes, groups: Parts) -> None:
        assert q.ragged is not None
        self.q, self.sizes, self.ragged = q, sizes, q.ragged
        self.leading = padded_ragged(q).sizes[:-1]
        self.stacked = tuple(label for label in self.leading if label not in q.summed)
        self.indices = math.prod(sizes[label] for label in q.summed[:-1])  # Of the outer axes.
        edges = groups_lib.bounds(groups, sizes[q.ragged.axis])
        edges = align(edges, q.ragged.sizes, (*self.leading, q.ragged.group))
        self.edges = jnp.broadcast_to(edges, (*(sizes[x] for x in self.leading), edges.shape[-1]))

    def of_rows(self) -> jax.Array:
        """Each row's group. For a row in none, it is the number of groups."""
        group = _owners(self.edges, self.sizes[self.ragged.axis]) - 1
        return jnp.where(group < 0, self.sizes[self.ragged.group], group)

    def blocks(self) -> _Blocks:
        block, rows = self.q.block, jnp.diff(self.edges)
        by_outer = rows.reshape(*rows.shape[: len(self.stacked)], self.indices, rows.shape[-1])
        before = (jnp.cumsum(by_outer, -2) - by_outer).reshape(rows.shape)
        totals = -(-by_outer.sum(-2, np.int32, keepdims=True) // block)
        first = jnp.broadcast_to(jnp.cumsum(totals, -1) - totals, by_outer.shape)
        skipped = before % block
        count = jnp.where(rows > 0, -(-(skipped + rows) // block), 0)
        return _Blocks(skipped, count, first.reshape(rows.shape) + before // block)

    def of_blocks(self) -> tuple[jax.Array, jax.Array]:
        """Each block's group, and its index in that. Unused blocks go on after the last group."""
        count = self.blocks().taken
        ends = jnp.cumsum(count, -1)
        group = _owners(ends[..., :-1], self.q.blocks(self.sizes))
        position = lax.broadcasted_iota(np.int32, group.shape, group.ndim - 1)
        return group, position - _at(ends - count, group)

    def moved_to_blocks(self, x: jax.Array) -> jax.Array:
        """x with its ragged axis as the values have it."""
        (group, index), block = self.of_blocks(), self.q.block
        first = index * block - _at(self.blocks().skipped, group)
        step = first[..., None] + lax.broadcasted_iota(np.int32, (*first.shape, block), first.ndim)
        is_used = (step >= 0) & (step < _at(jnp.diff(self.edges), group)[..., None])
        row = _at(self.edges, group)[..., None] + step
        row, is_used = (
            align(lax.collapse(y, y.ndim - 2), (*self.leading, self.ragged.axis), self.q.axes)
            for y in (row, is_used)
        )
        axis = self.q.axes.index(self.ragged.axis)
        return jnp.where(is_used, jnp.take_along_axis(x, row, axis, mode="clip"), 0)

    @property
    def _rest(self) -> Axes:
        return tuple(label for label in self.q.lines if label not in self.stacked)

    def _for_each_stacked(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        for _ in self.stacked:
            function = jax.vmap(function)
        return function

    def greatest(self, x: jax.Array, owners: jax.Array, count: Size) -> jax.Array:
        """For each line, the greatest of x for each of so many owners, which become the first axis.

        x has the axes of the values, and `owners` has one for each of its steps.
        """

        def scattered(x: jax.Array, owners: jax.Array) -> jax.Array:
            table = jnp.zeros((count, *x.shape[owners.ndim :]), x.dtype)
            return table.at[owners].max(x, mode="drop")

        x = align(x, self.q.value_axes, (*self.leading, self.ragged.axis, *self._rest))
        table = self._for_each_stacked(scattered)(x, owners)
        group = self.ragged.group
        return align(table, (*self.stacked, group, *self._rest), (group, *self.q.lines))

    def spread(self, table: jax.Array, owners: jax.Array) -> jax.Array:
        """Gives each step its owner's entry of such a table."""
        group = self.ragged.group
        table = align(table, (group, *self.q.lines), (*self.stacked, group, *self._rest))
        x = self._for_each_stacked(lambda x, at: x.at[at].get(mode="clip"))(table, owners)
        return align(x, (*self.leading, self.ragged.axis, *self._rest), self.q.value_axes)

    def over_outer_axes(self, greatest: jax.Array) -> jax.Array:
        """Joins the parts of each block that lie at several indices of the outer axes."""
        if self.indices == 1:
            return greatest
        blocks, (group, index) = self.blocks(), self.of_blocks()
        count = self.indices * greatest.shape[-1]
        is_used = index < _at(blocks.taken, group)
        number = jnp.where(is_used, _at(blocks.number, group) + index, count)
        return self.spread(self.greatest(greatest, number, count + 1), number)


def padded_ragged(q: Quantizer) -> Ragged:
    """The groups of values that are quantised in blocks along a ragged axis."""
    assert q.ragged is not None
    stacked = (label for label in q.ragged.sizes[:-1] if label not in q.summed)
    return Ragged(q.ragged.axis, (*stacked, *q.summed[:-1], q.ragged.group))


def padded_sizes(q: Quantizer, sizes: Sizes, groups: Parts) -> jax.Array:
    """The sizes of those groups."""
    return _Groups(q, sizes, groups).blocks().taken * q.block


def _laid_out(q: Quantizer, sizes: Sizes, groups: Parts, x: jax.Array) -> jax.Array:
    """x in the shape of the values, with 0 for the rows of no group."""
    if q.ragged is not None and q.block:
        return align(_Groups(q, sizes, groups).moved_to_blocks(x), q.axes, q.value_axes)
    if q.ragged is not None:
        is_grouped = groups_lib.grouped_rows(groups, sizes[q.ragged.axis])
        x = jnp.where(align(is_grouped, q.ragged.rows, q.axes), x, 0)
    x = align(x, q.axes, q.lines + q.summed)
    if not q.block:
        return x
    x = lax.collapse(x, len(q.value_axes) - 1)
    padding = q.blocks(sizes) * q.block - x.shape[-1]
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)])


def _by_blocks(q: Quantizer, x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // q.block, q.block)


def _greatest(q: Quantizer, sizes: Sizes, groups: Parts, x: jax.Array) -> jax.Array:
    """The greatest magnitude under each scale, for an x that is laid out."""
    x = jnp.where(jnp.isnan(x), np.inf, abs(x))  # XLA's larger maxima drop NaN.
    if not q.block and q.is_grouped:
        found = _Groups(q, sizes, groups)
        return found.greatest(x, found.of_rows(), sizes[found.ragged.group])
    if not q.block:
        return x.max(positions(q.value_axes, tuple(set(q.value_axes) - set(q.scale_axes))))
    greatest = _by_blocks(q, x).max(-1)
    if q.is_grouped:
        greatest = _Groups(q, sizes, groups).over_outer_axes(greatest)
    if q.tiled is not None:
        axis = q.value_axes.index(q.tiled)
        tiles = codec.in_blocks(greatest, axis, q.block)
        tiles = jnp.broadcast_to(tiles.max(axis + 1, keepdims=True), tiles.shape)
        greatest = codec.from_blocks(tiles, axis, sizes[q.tiled])
    return align(greatest, q.value_axes, q.scale_axes)


def _with_scales(
    q: Quantizer,
    sizes: Sizes,
    groups: Parts,
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    scale: jax.Array,
) -> jax.Array:
    """Combines each element of an array that is laid out with its scale."""
    if q.block:
        scale = align(scale, q.scale_axes, q.value_axes)[..., None]
        return combine(_by_blocks(q, x), scale).reshape(x.shape)
    if q.is_grouped:
        found = _Groups(q, sizes, groups)
        return combine(x, found.spread(scale, found.of_rows()))
    return combine(x, align(scale, q.scale_axes, q.value_axes))


def quantize(q: Quantizer, x: jax.Array, *groups: jax.Array) -> list[jax.Array]:
    """The values and their scales. No size is 0."""
    sizes = q.sizes(*map(jax.typeof, (x, *groups)))
    x = _laid_out(q, sizes, groups, x.astype(np.float32))
    scale = _scale(q, _greatest(q, sizes, groups, x))
    return [_with_scales(q, sizes, groups, lambda x, s: _rounded(q, x, s), x, scale), scale]


def dequantize(
    q: Quantizer, like: Aval, values: jax.Array, scale: jax.Array, *groups: jax.Array
) -> jax.Array:
    """What they stand for, in float32 and in the shape of the floats, whose type was `like`."""
    sizes = q.sizes(like, *map(jax.typeof, groups))
    x = _with_scales(q, sizes, groups, jnp.multiply, values.astype(np.float32), scale)
    zeros, _ = vary_alike([jnp.zeros(like.shape, np.float32), x])
    restored: jax.Array = jax.linear_transpose(lambda x: _laid_out(q, sizes, groups, x), zeros)(x)[
        0
    ]
    return restored
