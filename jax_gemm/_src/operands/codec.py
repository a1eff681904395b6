"""The arithmetic of docs/quantization.md in plain JAX, on bare arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType, Shape, Size
from jax_gemm._src.core.axes import (
    explicit_sharding,
    partition_spec,
    resharded_freely,
    shards,
    splits_of,
    unsplit,
)
from jax_gemm._src.core.dtypes import bits_of, held_in, unit_of
from jax_gemm._src.core.formats import PANEL, Padding

_E8M0 = jnp.dtype(jnp.float8_e8m0fnu)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(caller: str, x: jax.Array) -> jax.Array:
    """The identity. Without it, a derivative through integers would be a silent zero."""
    return x


@without_derivative.defjvp
def _refuse(caller: str, primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        f"jax_gemm.{caller} has no derivative. Train on the floats, or pass it "
        "jax.lax.stop_gradient of them."
    )


def repeat_to(params: jax.Array, shape: Shape, block: Sequence[Size] = ()) -> jax.Array:
    """Repeats each block's entry. An axis of size 1 stays, to broadcast.

    `block` has the size of each axis's blocks. Where it is absent or 0, they are equal.
    """
    for axis, (own, full) in enumerate(zip(params.shape, shape, strict=True)):
        if own not in (1, full):
            times = (block[axis] if block else 0) or full // own
            wide = (*params.shape[: axis + 1], times, *params.shape[axis + 1 :])
            spread = jnp.broadcast_to(jnp.expand_dims(params, axis + 1), wide)
            params = lax.collapse(spread, axis, axis + 2)
            if own * times != full:
                params = lax.slice_in_dim(unsplit(params), 0, full, axis=axis)
    return params


def spread(params: jax.Array, shape: Sequence[Size], block: Sequence[Size] = ()) -> jax.Array:
    """`repeat_to`, and then the broadcast."""
    if 0 in params.shape:  # Those of no values at all.
        return jnp.zeros(shape, params.dtype)
    return jnp.broadcast_to(repeat_to(params, tuple(shape), block), shape)


def widened(factor: jax.Array) -> jax.Array:
    """A scale or an offset in float32."""
    if factor.dtype == _E8M0:
        # A derivative would have that dtype too, which has neither a sign nor a zero.
        factor = without_derivative("QArray's float8_e8m0fnu scale", factor)
    return factor.astype(np.float32)


def _factors_of(scale: jax.Array) -> list[jax.Array]:
    """Arrays of float32 whose product is the scale."""
    if scale.dtype != _E8M0:
        return [widened(scale)]
    # The least E8M0 number is subnormal in float32, and XLA's CPU would read it as 0.
    is_least = lax.bitcast_convert_type(lax.stop_gradient(scale), np.uint8) == 0
    half = jnp.where(is_least, np.float32(0.5), np.float32(1))
    return [half, jnp.where(is_least, np.float32(2.0**-126), widened(scale))]


def dequantize(
    values: jax.Array,
    scale: jax.Array | None,
    zero_point: jax.Array | None,
    offset: jax.Array | None = None,
    *,
    block: Sequence[Size] = (),
    dtype: DTypeLike = np.float32,
) -> jax.Array:
    """`block` is as for `repeat_to`."""

    def full(params: jax.Array) -> jax.Array:
        return repeat_to(params, values.shape, block)

    def run(
        values: jax.Array,
        scale: jax.Array | None,
        zero_point: jax.Array | None,
        offset: jax.Array | None,
    ) -> jax.Array:
        wide = values.astype(dtype)
        if zero_point is not None:
            wide -= full(zero_point.astype(dtype))
        for factor in () if scale is None else _factors_of(scale):
            wide *= full(factor)
        return wide if offset is None else wide + full(widened(offset))

    sharding = explicit_sharding(jax.typeof(values))
    return resharded_freely(run, sharding, values, scale, zero_point, offset)


def in_blocks(x: jax.Array, axis: int, block: int) -> jax.Array:
    """Makes two axes of one: the blocks, and their steps. Zeros fill a partial last block."""
    size = x.shape[axis]
    blocks = 1 if size == 0 else -(-size // block)
    padding = blocks * block - size if size != 0 else 0
    if (sharding := explicit_sharding(jax.typeof(x))) is not None:
        splits = splits_of(jax.typeof(x))
        if padding != 0 or blocks % shards(sharding.mesh.shape, splits[axis]):
            splits[axis] = ()
        x = jax.sharding.reshard(x, sharding.update(spec=partition_spec(splits)))
    if padding != 0:
        x = jnp.pad(x, [(0, padding if i == axis else 0) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], blocks, block if size != 0 else 0, *x.shape[axis + 1 :])


def from_blocks(x: jax.Array, axis: int, size: Size) -> jax.Array:
    """The inverse of `in_blocks`."""
    x = lax.collapse(x, axis, axis + 2)
    return x if x.shape[axis] == size else lax.slice_in_dim(x, 0, size, axis=axis)


def _divide(x: jax.Array, y: ArrayLike) -> jax.Array:
    """XLA would multiply by the reciprocal of a constant, or of a divisor that is broadcast."""
    quotient: jax.Array = x / lax.optimization_barrier(jnp.zeros_like(x) + y)
    return quotient


def _greatest(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """At least 0. XLA's larger maxima drop NaN, so inf stands for it."""
    return jnp.max(jnp.where(jnp.isnan(x), np.inf, x), axes, keepdims=True, initial=0)


def quantize_symmetric(
    w: jax.Array, axes: tuple[int, ...], dtype: DType
) -> tuple[jax.Array, jax.Array]:
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    most = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)
    scale = _divide(_greatest(abs(w), axes), most)
    scale = jnp.where(scale == 0, 1, jnp.where(jnp.isfinite(scale), scale, np.nan))
    values = jnp.clip(_divide(w, scale), -most, most)
    return (jnp.round(values) if is_integer else values).astype(dtype), scale


def quantize_range(
    x: jax.Array,
    axes: tuple[int, ...],
    across: Callable[[jax.Array], jax.Array] = lambda x: x,
    bits: int = 8,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Signed values of so many bits, in int8, and their scales and zero points.

    `across` takes a maximum over other devices too.
    """
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    x = x.astype(np.float32)
    below, hi = across(jnp.stack([_greatest(-x, axes), _greatest(x, axes)]))
    lo, is_finite = -below, jnp.isfinite(hi + below)
    s = (most - least) / (hi - lo)
    s = jnp.where(jnp.isfinite(s) & is_finite, s, 1)
    # The minimum and maximum change no value, but keep XLA from fusing the products into the sums.
    p, q = jnp.minimum(lo * s, 0), jnp.maximum(hi * s, 0)
    left, right = lax.optimization_barrier((least + p, most + q))
    zero = jnp.round(jnp.clip(jnp.where(left + right > 0, least - p, most - q), least, most))
    values = jnp.where(is_finite, jnp.clip(jnp.round(x * s) + zero, least, most), 0)
    scale = jnp.where(is_finite, 1 / s, np.nan)
    return values.astype(np.int8), scale, jnp.where(is_finite, zero, 0).astype(np.int32)


def requantize(
    x: jax.Array, multiplier: jax.Array, exponent: jax.Array, zero_point: jax.Array
) -> jax.Array:
    """Exact in 32-bit arithmetic up to 2**19 in size, which is beyond every clamp."""
    m = jnp.maximum(multiplier, 0)
    x_high, x_low, m_high, m_low = x >> 16, x & 0xFFFF, m >> 16, m & 0xFFFF
    lowest = x_low.astype(np.uint32) * m_low.astype(np.uint32)
    first = x_high * m_low + (lowest >> 16).astype(np.int32)
    second = x_low * m_high + (first & 0xFFFF)
    # x * m is high * 2**32 + middle * 2**16, and a rest that no shift keeps.
    high, middle = x_high * m_high + (first >> 16) + (second >> 16), second & 0xFFFF
    shift = 30 - jnp.clip(exponent, -31, 7)
    short = jnp.minimum(shift, 31)
    doubled = jnp.where(
        shift >= 32,
        high >> jnp.maximum(shift - 32, 0),
        jnp.clip(high, -(2**20), 2**20) << (32 - short) | middle >> (short - 16),
    )
    return ((doubled + 1) >> 1) + zero_point


def _unsigned(dtype: DType) -> DType:
    return jnp.dtype(f"uint{bits_of(dtype)}")


def _in_whole_panels(
    run: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    leading: int,
    sizes: Shape,
    padding: Padding,
) -> jax.Array:
    """`run(x)`, split like x along the leading axes, and along N and K where they divide evenly.

    `sizes` count those panels and words.
    """
    aval = jax.typeof(x)
    splits = splits_of(aval)
    splits[leading:] = (
        split if pad == 0 and size % shards(aval.sharding.mesh.shape, split) == 0 else ()
        for split, size, pad in zip(splits[leading:], sizes, padding, strict=False)
    )
    sharding = explicit_sharding(aval)
    return resharded_freely(run, sharding and sharding.update(spec=partition_spec(splits)), x)


def padding_of(shape: Shape, element: str) -> Padding:
    return -shape[-2] % PANEL, -shape[-1] % unit_of(element).steps


def _shifts(shape: Shape) -> jax.Array:
    return jnp.broadcast_to(jnp.arange(0, 32, 32 // shape[-1], dtype=np.uint32), shape)


def _joined(fields: jax.Array) -> jax.Array:
    """Words, from their equal fields along the last axis. The first gets the lowest bits."""
    return (fields.astype(np.uint32) << _shifts(fields.shape)).sum(-1, np.uint32)


def _fields(words: jax.Array, count: int) -> jax.Array:
    """The inverse of `_joined`."""
    words = jnp.broadcast_to(words[..., None], (*words.shape, count))
    return words >> _shifts(words.shape) & np.uint32(2 ** (32 // count) - 1)


def _as_bits(w: jax.Array, element: str) -> jax.Array:
    if element == "int6":
        return (jnp.clip(w, -32, 31) + 32).astype(np.uint8)
    if element in ("int4", "uint4"):
        return w.astype(np.int8).astype(np.uint8) & 0xF
    bits = lax.bitcast_convert_type(w, _unsigned(w.dtype))
    return bits.astype(np.uint8) if bits_of(w.dtype) < 8 else bits


def _from_bits(bits: jax.Array, element: str) -> jax.Array:
    dtype = held_in(element)
    if element == "int6":
        return bits.astype(dtype) - 32
    if element == "int4":
        return ((bits << 4).astype(np.uint8).astype(np.int8) >> 4).astype(dtype)
    return lax.bitcast_convert_type(bits.astype(_unsigned(dtype)), dtype)


def _six_bits_to_words(bits: jax.Array) -> jax.Array:
    """From `[..., 16]` to `[..., 3]`: two words of low nibbles, and one of the high bits."""
    leading = bits.shape[:-1]
    low = _joined((bits & 0xF).reshape(*leading, 2, 8))
    high = (bits >> 4).reshape(*leading, 2, 4, 2).swapaxes(-3, -2).reshape(*leading, 1, 16)
    return jnp.concatenate([low, _joined(high)], -1)


def _six_bits_from_words(words: jax.Array) -> jax.Array:
    leading = words.shape[:-1]
    high = _fields(words[..., 2], 16).reshape(*leading, 4, 2, 2).swapaxes(-3, -2)
    return _fields(words[..., :2], 8).reshape(*leading, 16) | high.reshape(*leading, 16) << 4


def to_panels(w: jax.Array, element: str) -> jax.Array:
    """From `[..., N, K]` to the words `[..., panels, words, 16]`."""
    *leading, n, k = w.shape
    unit, padding = unit_of(element), padding_of(w.shape, element)
    count, units = (n + padding[0]) // PANEL, (k + padding[1]) // unit.steps

    def run(w: jax.Array) -> jax.Array:
        w = jnp.pad(_as_bits(w, element), [(0, 0)] * len(leading) + [(0, pad) for pad in padding])
        w = w.reshape(*leading, count, PANEL, units, unit.steps)
        words = _six_bits_to_words(w) if element == "int6" else _joined(w)
        return words.reshape(*leading, count, PANEL, units * unit.words).mT

    return _in_whole_panels(run, w, len(leading), (count, units), padding)


def from_panels(panels: jax.Array, element: str, padding: Padding) -> jax.Array:
    """The inverse of `to_panels`."""
    *leading, count, words, _ = panels.shape
    unit = unit_of(element)
    units = words // unit.words

    def run(panels: jax.Array) -> jax.Array:
        if element == "int6":
            bits = _six_bits_from_words(panels.mT.reshape(*leading, count, PANEL, units, 3))
        else:
            bits = _fields(panels.mT, unit.steps)
        bits = bits.reshape(*leading, count * PANEL, units * unit.steps)
        n, k = count * PANEL - padding[0], units * unit.steps - padding[1]
        return _from_bits(bits[..., :n, :k], element)

    return _in_whole_panels(run, panels, len(leading), (count, units), padding)


def params_to_panels(params: jax.Array) -> jax.Array:
    """From `[..., N, blocks]` to `[..., panels, blocks, 16]`."""
    if params.dtype == _E8M0:
        # It has no 0 to pad with, and the byte 0 takes its place.
        bits = lax.bitcast_convert_type(without_derivative("pack", params), np.uint8)
        return lax.bitcast_convert_type(params_to_panels(bits), _E8M0)
    *leading, n, blocks = params.shape
    padding = -n % PANEL
    count = (n + padding) // PANEL

    def run(params: jax.Array) -> jax.Array:
        params = jnp.pad(params, [(0, 0)] * len(leading) + [(0, padding), (0, 0)])
        return params.reshape(*leading, count, PANEL, blocks).mT

    return _in_whole_panels(run, params, len(leading), (count, blocks), (padding, 0))


def params_from_panels(params: jax.Array, padding: Padding) -> jax.Array:
    """The inverse of `params_to_panels`."""
    *leading, count, blocks, _ = params.shape

    def run(params: jax.Array) -> jax.Array:
        columns = params.mT.reshape(*leading, count * PANEL, blocks)
        return columns[..., : count * PANEL - padding[0], :]

    return _in_whole_panels(run, params, len(leading), (count, blocks), (padding[0], 0))
