"""The quantisers of the modes "int4" and "int8_blocks", which search the scale of each block.

int4 reaches -8 but only 7, so a symmetric scale wastes a level. Here a scale may be negative, and a
block's peak, its element of the greatest size, can thus go to either end. The search tries several
places for the peak, some beyond the end, where it is clipped and the rest is rounded more finely.
It keeps the integers that lie at the smallest angle to the block.

The scale is then not the least-squares one, which shrinks every block a little and so biases every
layer in the same direction. It is the one whose error is orthogonal to the block.

int8 is so fine that rounding its scale afterwards would show. So its search goes through scales
that bfloat16 holds, from the one that puts the peak at -128 upwards, and keeps the one with the
least squared error.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.operands import codec
from jax_gemm._src.operands.counts import is_concrete
from jax_gemm._src.operands.qarray import QArray

# Where the peak may go, before it is rounded and clipped. The first wins a tie, and is a power of
# two, so that a block of ones, or a row of the identity, stays exact.
_PLACES = np.array(
    [-8, *np.arange(-9.25, -8, 0.25), *np.arange(-7.75, -6.5, 0.25), *np.arange(6.5, 8.25, 0.25)],
    np.float32,
)
# A fit that is better by less than this factor may owe that to rounding, and counts as a tie.
_MARGIN = 1 + 2.0**-18
# A block with a smaller peak counts as zeros, since dividing by its scale could overflow.
_TINY = 2.0**-118
# How many scales int8 tries, and in what fraction of a step it counts their errors.
_INT8_TRIES, _ERROR_UNITS = 8, 64


def _peaks(blocks: jax.Array, within: int) -> jax.Array:
    """With their signs, and 1 for a block of zeros."""
    lo, hi = (end(blocks, within, keepdims=True, initial=0) for end in (jnp.min, jnp.max))
    peak = jnp.where(hi > -lo, hi, lo).astype(np.float32)
    return jnp.where(abs(peak) < _TINY, 1, peak)


def _sums(first: jax.Array, second: jax.Array, within: int) -> list[jax.Array]:
    """One reduction of both, since XLA would store what two reductions share."""
    zeros = (np.float32(0), np.float32(0))
    sums = lax.reduce((first, second), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (within,))
    return [jnp.expand_dims(x, within) for x in sums]


def _search(blocks: jax.Array, peak: jax.Array, within: int) -> jax.Array:
    """The best integers for each block, as floats. The axis `within` runs through a block."""

    def stretched_and_rounded(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Without the barrier, XLA would store all of a 16-bit array in float32 before the loop.
        stored, place = lax.optimization_barrier((blocks, place))
        stretched = stored.astype(np.float32) * (place / peak)
        return stretched, jnp.clip(jnp.round(stretched), -8, 7)

    def try_place(
        best: tuple[jax.Array, jax.Array], place: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        best_fit, best_place = best
        stretched, q = stretched_and_rounded(place)
        overlap, length = _sums(stretched * q, q * q, within)
        overlap /= place
        fit = overlap * overlap / jnp.maximum(length, 1)
        # The place of the least-squares scale, which rounds at least as well as `place` does.
        refined = length / overlap
        wins = fit > best_fit * _MARGIN
        return (jnp.where(wins, fit, best_fit), jnp.where(wins, refined, best_place)), None

    (_, place), _ = lax.scan(try_place, (jnp.zeros_like(peak),) * 2, jnp.asarray(_PLACES))
    return stretched_and_rounded(place)[1]


def _int4(blocks: jax.Array, within: int) -> tuple[jax.Array, jax.Array]:
    """The integers and the scales of the blocks."""
    peak = _peaks(blocks, within)
    q = _search(blocks, peak, within).astype(np.int8)
    # The squares of these neither overflow nor vanish.
    relative = blocks.astype(np.float32) / peak
    length, overlap = _sums(relative * relative, relative * q.astype(np.float32), within)
    scale = jnp.where(length == 0, 1, peak * (length / overlap))
    # bfloat16 has the range of any weights, and its rounding is lost in that of the values.
    return q, jnp.where(jnp.isfinite(scale), scale, np.nan).astype(jnp.bfloat16)


def _int8(blocks: jax.Array, within: int) -> tuple[jax.Array, jax.Array]:
    """The same for int8. Errors are counted in integers, so the order of a sum has no effect."""
    peak = _peaks(blocks, within)
    first = lax.bitcast_convert_type((peak / -128).astype(jnp.bfloat16), np.uint16)

    def scale_of(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, jnp.bfloat16).astype(np.float32)

    def stretched_and_rounded(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
        stored, factor = lax.optimization_barrier((blocks, 1 / scale_of(bits)))
        stretched = stored.astype(np.float32) * factor
        return stretched, jnp.clip(jnp.round(stretched), -128, 127)

    def try_scale(
        best: tuple[jax.Array, jax.Array], step: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        least, best_bits = best
        bits = first + step
        stretched, q = stretched_and_rounded(bits)
        misses = jnp.round(stretched * _ERROR_UNITS) - q * _ERROR_UNITS
        # The variadic reduction keeps XLA from storing the misses.
        squares, _ = _sums(misses * misses, misses, within)
        error = squares * jnp.square(scale_of(bits) / peak)
        return (jnp.minimum(error, least), jnp.where(error < least, bits, best_bits)), None

    steps = jnp.arange(_INT8_TRIES, dtype=np.uint16)
    (least, bits), _ = lax.scan(try_scale, (jnp.full_like(peak, np.inf), first), steps)
    scale = jnp.where(jnp.isfinite(least), scale_of(bits), np.nan)
    return stretched_and_rounded(bits)[1].astype(np.int8), scale.astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(w: jax.Array, axis: int, block: int, dtype: str) -> tuple[jax.Array, jax.Array]:
    search = {"int4": _int4, "int8": _int8}[dtype]
    q, scale = search(codec.in_blocks(w, axis, block), axis + 1)
    return codec.from_blocks(q, axis, w.shape[axis]).astype(dtype), scale.squeeze(axis + 1)


def quantize_searched(
    w: ArrayLike, axis: int, block: int = 32, dtype: Literal["int4", "int8"] = "int4"
) -> QArray:
    """Integers with a bfloat16 scale for each `block` elements along `axis`; the last may be fewer.

    Under `jit`, a block that holds NaN or inf gets a NaN scale.
    """
    w = jnp.asarray(w)
    axis = range(w.ndim)[axis]
    values, scale = _quantize(codec.without_derivative("quantize", w), axis, block, dtype)
    if is_concrete(scale) and np.isnan(scale).any():
        raise ValueError(
            f"quantize: {describe('w', w)} holds NaN or inf. No scale stands for that. Replace "
            "such values first, for example with jnp.nan_to_num."
        )
    return QArray(values, scale, block=tuple(block if i == axis else 1 for i in range(w.ndim)))
