"""Quantised arrays, and the function that makes them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.axes import explicit_sharding, partition_spec, shards, splits_of
from jax_gemm._src.core.dtypes import BYTES, QUANTIZED, UNSIGNED, describe
from jax_gemm._src.operands import codec
from jax_gemm._src.operands.counts import check_range, is_concrete
from jax_gemm._src.operands.record import Record


def _fitted(name: str, params: jax.Array, values: jax.Array) -> jax.Array:
    """The parameters with the rank of the values, once their shape has been checked."""
    if params.ndim == 0:
        params = params.reshape((1,) * values.ndim)
    if params.ndim != values.ndim or not all(
        own in (1, full) or (0 < own < full and full % own == 0)
        for own, full in zip(params.shape, values.shape, strict=True)
    ):
        raise ValueError(
            f"QArray: {describe(name, params)} does not fit {describe('values', values)}. It needs "
            "the same rank, and along each axis size 1, the full size, or a number of equal blocks."
        )
    return params


def check_blocks(caller: str, what: str, blocks: set[int], k: int, k_axis: int) -> None:
    """A scale for every step of K nearly always comes from a wrong `axis`."""
    if k in blocks:
        raise ValueError(
            f"{caller}: {what} has a scale or zero point for each of the {k} steps of K. Quantise "
            f"it with axis={k_axis}, which is K here, or check transpose_b."
        )


class QArray(Record):
    """Stands for `(values - zero_point) * scale`. It is a pytree.

    Args:
      values: int8, uint8, int4, float8_e4m3fn or float8_e5m2.
      scale: finite and not negative. It is a scalar or has the rank of `values`, and along each
        axis size 1, the full size, or the number of equal blocks.
      zero_point: integers in the range of `values`, shaped by the same rule. Not for fp8.

    >>> w = jg.QArray(jnp.array([[2, 4]], jnp.int8), jnp.array([[0.5, 0.25]]))
    >>> w.dequantize().tolist(), jg.matmul(jnp.array([3.0]), w).tolist()
    ([[1.0, 1.0]], [3.0, 3.0])
    """

    LEAVES = ("values", "scale", "zero_point")
    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None

    def __init__(
        self, values: ArrayLike, scale: ArrayLike, zero_point: ArrayLike | None = None
    ) -> None:
        values = jnp.asarray(values)
        if values.dtype.name not in QUANTIZED:
            raise TypeError(
                f"QArray: {describe('values', values)} must be one of {', '.join(QUANTIZED)}. "
                "To quantise floats, call jax_gemm.quantize."
            )
        if jnp.iscomplexobj(scale):
            raise TypeError("QArray: scale must be real.")
        is_integer = jnp.issubdtype(values.dtype, jnp.integer)
        if zero_point is not None and not is_integer:
            raise TypeError(f"QArray: {describe('values', values)} takes no zero point.")
        if zero_point is not None:
            limits = jnp.iinfo(values.dtype)
            zero_point = check_range("QArray", "zero_point", zero_point, limits.min, limits.max)
        with jax.ensure_compile_time_eval():
            scale = jnp.asarray(scale).astype(np.float32)
            if is_concrete(scale) and not jnp.all(jnp.isfinite(scale) & (scale >= 0)):
                raise ValueError(
                    f"QArray: {describe('scale', scale)} must be finite and not negative, but "
                    f"spans {scale.min()} to {scale.max()}. Put a sign into the values."
                )
        self._set(
            values=values,
            scale=_fitted("scale", scale, values),
            zero_point=None
            if zero_point is None
            else _fitted("zero_point", jnp.asarray(zero_point), values),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def __jax_array__(self) -> jax.Array:
        """Lets stock layers and `jax.numpy` read it. `accelerate` recognises the result."""
        return self.dequantize()

    def dequantize(self) -> jax.Array:
        """The values that it stands for, in float32."""
        return codec.dequantize(self.values, self.scale, self.zero_point)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantize(
    w: jax.Array, dtype: DType, axes: tuple[int, ...], block: int | None, symmetric: bool
) -> QArray:
    w, shape = w.astype(np.float32), w.shape
    kept = tuple(1 if i in axes else size for i, size in enumerate(shape))
    if block is not None:
        (axis,) = axes
        kept = (*shape[:axis], max(shape[axis] // block, 1), *shape[axis + 1 :])
        if (sharding := explicit_sharding(jax.typeof(w))) is not None:
            splits = splits_of(jax.typeof(w))
            splits[axis] = (
                () if kept[axis] % shards(sharding.mesh.shape, splits[axis]) else splits[axis]
            )
            w = jax.sharding.reshard(w, sharding.update(spec=partition_spec(splits)))
        w = w.reshape(*kept[: axis + 1], shape[axis] // kept[axis], *shape[axis + 1 :])
        axes = (axis + 1,)
    if symmetric:
        values, scale = codec.quantize_symmetric(w, axes, dtype)
        return QArray.unchecked(values.reshape(shape), scale.reshape(kept), None)
    values, scale, zero_point = codec.quantize_range(w, axes)
    if dtype == np.uint8:
        values, zero_point = (values.astype(np.int32) + 128).astype(dtype), zero_point + 128
    return QArray.unchecked(values.reshape(shape), scale.reshape(kept), zero_point.reshape(kept))


def _shared_axes(w: jax.Array, axis: int | Sequence[int] | None) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(w.ndim))
    given = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    axes = {i % w.ndim for i in given if isinstance(i, int | np.integer) and -w.ndim <= i < w.ndim}
    if len(axes) < len(given):
        raise ValueError(
            f"quantize: axis={axis} must name different axes of {describe('w', w)}: those that "
            "share a scale. That is K for weights, and the last for activations."
        )
    return tuple(sorted(map(int, axes)))


def quantize(
    w: ArrayLike,
    dtype: DTypeLike = jnp.int8,
    *,
    axis: int | Sequence[int] | None = -2,
    block: int | None = None,
    symmetric: bool = True,
) -> QArray:
    """Quantises an array of finite floats. Under `jit`, others get a NaN scale.

    Args:
      dtype: int8, int4, float8_e4m3fn or float8_e5m2; or int8 or uint8 if not `symmetric`.
      axis: the axes that share a scale, or `None` for all. The default gives `[K, N]` weights one
        scale for each column. For `[N, K]` weights and for activations, pass -1.
      block: if given, each so many elements along the one `axis` have a scale of their own.
      symmetric: whether to do without a zero point.

    >>> w = jg.quantize(jnp.array([[254.0], [-1.2]]))
    >>> w.values.tolist(), w.scale.tolist()
    ([[127], [-1]], [[2.0]])
    """
    if not isinstance(w, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"quantize: w must be an array, but is a {type(w).__name__}. For a Gated pair, use "
            "jax.tree.map(jax_gemm.quantize, w)."
        )
    w, dtype = jnp.asarray(w), np.dtype(dtype)
    allowed = tuple(n for n in QUANTIZED if n not in UNSIGNED) if symmetric else BYTES
    if dtype.name not in allowed:
        raise TypeError(
            f"quantize: with symmetric={symmetric}, dtype must be one of {', '.join(allowed)}, "
            f"and not {dtype.name}."
        )
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(
            f"quantize: {describe('w', w)} must hold floats. Wrap integers in a jax_gemm.QArray."
        )
    axes = _shared_axes(w, axis)
    if block is not None and not (
        isinstance(block, int | np.integer)
        and block > 0
        and not isinstance(block, bool)
        and len(axes) == 1
        and w.shape[axes[0]] % block == 0
    ):
        raise ValueError(
            f"quantize: block={block} must divide the one axis={axis} of {describe('w', w)}."
        )
    floats = codec.without_derivative("quantize", w)
    result: QArray = _quantize(floats, dtype, axes, block, symmetric)
    if is_concrete(result.scale) and np.isnan(result.scale).any():
        raise ValueError(
            f"quantize: {describe('w', w)} holds NaN or inf, or spans more than float32 can. No "
            "scale stands for that. Replace such values first, for example with jnp.nan_to_num."
        )
    return result
