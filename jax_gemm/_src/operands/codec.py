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
)
from jax_gemm._src.core.dtypes import bits_of, steps_per_word
from jax_gemm._src.core.formats import PANEL, Padding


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


def repeat_to(params: jax.Array, shape: Shape) -> jax.Array:
    """Repeats each block's entry. An axis of size 1 stays, to broadcast."""
    for axis, (own, full) in enumerate(zip(params.shape, shape, strict=True)):
        if own not in (1, full):
            wide = (*params.shape[: axis + 1], full // own, *params.shape[axis + 1 :])
            spread = jnp.broadcast_to(jnp.expand_dims(params, axis + 1), wide)
            params = lax.collapse(spread, axis, axis + 2)
    return params


def spread(params: jax.Array, shape: Sequence[Size]) -> jax.Array:
    """`repeat_to`, and then the broadcast."""
    if 0 in params.shape:  # Those of no values at all.
        return jnp.zeros(shape, params.dtype)
    return jnp.broadcast_to(repeat_to(params, tuple(shape)), shape)


def dequantize(
    values: jax.Array,
    scale: jax.Array | None,
    zero_point: jax.Array | None,
    dtype: DTypeLike = np.float32,
) -> jax.Array:
    def run(values: jax.Array, scale: jax.Array | None, zero_point: jax.Array | None) -> jax.Array:
        wide = values.astype(dtype)
        if zero_point is not None:
            wide -= repeat_to(zero_point, values.shape).astype(dtype)
        return wide if scale is None else wide * repeat_to(scale, values.shape).astype(dtype)

    return resharded_freely(run, explicit_sharding(jax.typeof(values)), values, scale, zero_point)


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
    x: jax.Array, axes: tuple[int, ...], across: Callable[[jax.Array], jax.Array] = lambda x: x
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """int8 values, scales and zero points. `across` takes a maximum over other devices too."""
    x = x.astype(np.float32)
    below, hi = across(jnp.stack([_greatest(-x, axes), _greatest(x, axes)]))
    lo, is_finite = -below, jnp.isfinite(hi + below)
    s = 255 / (hi - lo)
    s = jnp.where(jnp.isfinite(s) & is_finite, s, 1)
    # The minimum and maximum change no value, but keep XLA from fusing the products into the sums.
    p, q = jnp.minimum(lo * s, 0), jnp.maximum(hi * s, 0)
    left, right = lax.optimization_barrier((-128 + p, 127 + q))
    zero = jnp.round(jnp.clip(jnp.where(left + right > 0, -128 - p, 127 - q), -128, 127))
    values = jnp.where(is_finite, jnp.clip(jnp.round(x * s) + zero, -128, 127), 0)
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


def padding_of(shape: Shape, dtype: DType) -> Padding:
    return -shape[-2] % PANEL, -shape[-1] % steps_per_word(dtype)


def _shifts(shape: Shape) -> jax.Array:
    return jnp.broadcast_to(jnp.arange(0, 32, 32 // shape[-1], dtype=np.uint32), shape)


def to_panels(w: jax.Array, *, as_bits: bool) -> jax.Array:
    """From `[..., N, K]` to `[..., panels, words, 16]`. Without `as_bits`, a word is an element."""
    *leading, n, k = w.shape
    steps, padding = steps_per_word(w.dtype), padding_of(w.shape, w.dtype)
    count, words = (n + padding[0]) // PANEL, (k + padding[1]) // steps

    def run(w: jax.Array) -> jax.Array:
        if w.dtype == jnp.int4:
            w = w.astype(np.int8).astype(np.uint8) & 0xF
        elif as_bits:
            w = lax.bitcast_convert_type(w, _unsigned(w.dtype))
        w = jnp.pad(w, [(0, 0)] * len(leading) + [(0, pad) for pad in padding])
        w = w.reshape(*leading, count, PANEL, words, steps)
        if as_bits:
            return (w.astype(np.uint32) << _shifts(w.shape)).sum(-1, np.uint32).mT
        return w[..., 0].mT

    return _in_whole_panels(run, w, len(leading), (count, words), padding)


def from_panels(panels: jax.Array, dtype: DType, padding: Padding) -> jax.Array:
    """The inverse of `to_panels`."""
    *leading, count, words, _ = panels.shape
    steps = steps_per_word(dtype)

    def run(panels: jax.Array) -> jax.Array:
        w = jnp.broadcast_to(panels.mT[..., None], (*leading, count, PANEL, words, steps))
        if dtype == jnp.int4:
            w = ((w >> _shifts(w.shape) << 4).astype(np.uint8).astype(np.int8) >> 4).astype(dtype)
        elif panels.dtype == np.uint32:
            w = lax.bitcast_convert_type((w >> _shifts(w.shape)).astype(_unsigned(dtype)), dtype)
        w = w.reshape(*leading, count * PANEL, words * steps)
        return w[..., : count * PANEL - padding[0], : words * steps - padding[1]]

    return _in_whole_panels(run, panels, len(leading), (count, words), padding)


def params_from_panels(params: jax.Array, padding: Padding) -> jax.Array:
    return from_panels(params, params.dtype, (padding[0], 0))
