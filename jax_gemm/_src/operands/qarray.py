"""Quantised arrays, and the function that makes them."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType, PyTree, Shape
from jax_gemm._src.core.dtypes import (
    FACTORS,
    FLOATS,
    INNER_FACTORS,
    QUANTIZED,
    UNSIGNED,
    bits_of,
    describe,
)
from jax_gemm._src.operands import blocks, codec
from jax_gemm._src.operands.counts import check_range, is_concrete
from jax_gemm._src.operands.record import Record

# A scale or an offset.
Factor: TypeAlias = "jax.Array | QArray"


def check_blocks(caller: str, what: str, counts: set[int], k: int, k_axis: int) -> None:
    """A scale for every step of K nearly always comes from a wrong `axis`."""
    if k in counts:
        raise ValueError(
            f"{caller}: {what} has a scale or zero point for each of the {k} steps of K. Quantise "
            f"it with axis={k_axis}, which is K here, or check transpose_b."
        )


class QArray(Record):
    """Stands for `(values - zero_point) * scale + offset`, in float32. It is a pytree.

    Args:
      values: int8, uint8, int4, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
      scale: finite floats. It is a scalar or has the rank of `values`, and along each axis size 1,
        the full size, or the number of blocks. In bfloat16, float16, float8_e4m3fn or
        float8_e8m0fnu it stays so, and otherwise becomes float32. It may be a `QArray` itself, of
        int8, uint8 or float8_e4m3fn with only a scale.
      zero_point: integers in the range of integer `values`, shaped by the same rule.
      offset: like `scale`.
      block: the size of a block along each axis, of which the last may be partial. Without it, the
        blocks are equal.

    >>> w = jg.QArray(jnp.array([[2, 4]], jnp.int8), jnp.array([[0.5, 0.25]]))
    >>> w.dequantize().tolist(), jg.matmul(jnp.array([3.0]), w).tolist()
    ([[1.0, 1.0]], [3.0, 3.0])
    >>> jg.QArray(jnp.ones(3, jnp.uint4), jnp.array([1, -2]), offset=8, block=(2,)).dequantize()
    Array([9., 9., 6.], dtype=float32)
    """

    LEAVES = ("values", "scale", "zero_point")
    values: jax.Array
    scale: Any  # A Factor. Most are arrays, and their users need not prove that.
    zero_point: jax.Array | None
    # Release 0.1.0 had none of these. While they have their defaults, they are neither in a pickle
    # nor in the pytree's structure, which therefore equal those that it made.
    offset: Any = None
    _has_offset: bool = False  # `jax.tree.map` may put None in the place of any leaf.
    _notes: blocks.Notes = ()
    _has_six_bits: bool = False

    def __init__(
        self,
        values: ArrayLike,
        scale: "ArrayLike | QArray",
        zero_point: ArrayLike | None = None,
        *,
        offset: "ArrayLike | QArray | None" = None,
        block: Sequence[int] | None = None,
    ) -> None:
        values, params = _as_arrays(values, scale, zero_point, offset)
        notes = () if block is None else blocks.stated(block, values, params)
        blocks.check_fit(values, params, blocks.located(notes, values, params))
        for name, x in params.items():
            if name != "zero_point":
                _check_finite(name, x)
        if block is None:
            blocks.warn_if_ambiguous(values, params)
        self._set(**assemble(values, params, notes).__getstate__())

    def _leaf_names(self) -> tuple[str, ...]:
        return (*self.LEAVES, "offset") if self._has_offset else self.LEAVES

    def _static(self) -> tuple[object, ...]:
        static = self._has_offset, self._notes, self._has_six_bits
        return static if any(static) else ()

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        if not fields:
            return ()
        has_offset, notes, has_six_bits = fields
        return has_offset, tuple(map(tuple, notes)), has_six_bits

    @classmethod
    def tree_unflatten(cls, static: tuple[object, ...], leaves: Iterable[PyTree]) -> Self:
        q = object.__new__(cls)
        given = zip(("_has_offset", "_notes", "_has_six_bits"), static, strict=False)
        q._set(**{name: value for name, value in given if value})
        q._set(**dict(zip(q._leaf_names(), leaves, strict=True)))
        return q

    def __repr__(self) -> str:
        fields = [f"{name}={getattr(self, name)!r}" for name in self._leaf_names()]
        fields += [f"blocks of {block} in {size}" for _, size, block in self._notes]
        return f"QArray({', '.join(fields)})"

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

    @property
    def block(self) -> tuple[int, ...]:
        """Along each axis, how many values share all their parameters."""
        partial = partial_of(self)
        each = (blocks.sizes(self.shape, x.shape, partial) for x in params_of(self).values())
        return tuple(
            block or (sizes[0] if len(set(sizes)) == 1 else math.gcd(*sizes))
            for block, *sizes in zip(partial, *each, strict=True)
        )

    def dequantize(self) -> jax.Array:
        """The values that it stands for, in float32."""
        params = {name: as_array(x) for name, x in params_of(self).items()}
        scale, zero_point, offset = map(params.get, ("scale", "zero_point", "offset"))
        if zero_point is not None:
            # The dtype shows `accelerate` that the kernels can take these zero points.
            limits = jnp.iinfo(self.dtype)
            zero_point = jnp.clip(zero_point.astype(np.int32), limits.min, limits.max)
            zero_point = zero_point.astype(self.dtype)
        return codec.dequantize(self.values, scale, zero_point, offset, block=partial_of(self))


def as_array(factor: Factor) -> jax.Array:
    return factor.dequantize() if isinstance(factor, QArray) else factor


def params_of(q: QArray) -> dict[str, Factor]:
    """Those of the scale, the zero point and the offset that it has."""
    named = {"scale": q.scale, "zero_point": q.zero_point, "offset": q.offset}
    return {name: x for name, x in named.items() if x is not None}


def partial_of(q: QArray) -> blocks.Partial:
    """It raises an error if the leaves no longer fit each other."""
    params = params_of(q)
    for name, x in params.items():
        if x.ndim != q.ndim:
            raise blocks.misfit(name, x, q)
    partial = blocks.located(q._notes, q, params)
    blocks.check_fit(q, params, partial)
    return partial


def element_of(q: QArray) -> str:
    """The row of the table of dtypes as which its values are packed."""
    return "int6" if q._has_six_bits else q.dtype.name


def assemble(
    values: jax.Array,
    params: dict[str, Factor],
    notes: blocks.Notes = (),
    has_six_bits: bool = False,
) -> QArray:
    """A QArray from what is known to fit. It neither checks nor warns."""
    leaves = [values, params["scale"], params.get("zero_point")]
    leaves += [params["offset"]] if "offset" in params else []
    return QArray.tree_unflatten(("offset" in params, notes, has_six_bits), leaves)


def rechecked(q: QArray) -> QArray:
    """Leaves can be replaced behind the constructor's back. This converts and checks them again."""
    values, params = _as_arrays(q.values, q.scale, q.zero_point, q.offset)
    has_six_bits = q._has_six_bits and values.dtype == np.int8 and q.zero_point is None
    q = assemble(values, params, q._notes, has_six_bits)
    return assemble(values, params, blocks.notes_of(q.shape, partial_of(q)), has_six_bits)


def with_six_bits(q: QArray) -> QArray:
    """Marks int8 values as lying in [-32, 31], so that `pack` stores them in 6 bits."""
    if q.dtype != np.int8 or q.zero_point is not None:
        raise TypeError(
            f"QArray: for 6 bits, {describe('values', q)} must be int8 without a zero point."
        )
    return assemble(q.values, params_of(q), q._notes, has_six_bits=True)


def _as_factor(name: str, factor: "ArrayLike | QArray") -> Factor:
    if isinstance(factor, QArray):
        factor = rechecked(factor)
        is_simple = len(params_of(factor)) == 1 and not isinstance(factor.scale, QArray)
        if not is_simple or factor.dtype.name not in INNER_FACTORS:
            raise TypeError(
                f"QArray: as a QArray, {describe(name, factor)} must be one of "
                f"{', '.join(INNER_FACTORS)}, with a plain scale and no zero point or offset. "
                "Pass its dequantize()."
            )
        outer = factor.scale
        outer = outer if outer.dtype.name in FLOATS else codec.widened(outer)
        # An axis with a single outer block needs no note, and `unpack` would give it none.
        notes = tuple((axis, size, block) for axis, size, block in factor._notes if block < size)
        return assemble(factor.values, {"scale": outer}, notes)
    if jnp.iscomplexobj(factor):
        raise TypeError(f"QArray: {name} must be real.")
    array = jnp.asarray(factor)
    # The cast also gives a Python number a dtype that is not weak.
    return array.astype(array.dtype if array.dtype.name in FACTORS else np.float32)


def _as_arrays(
    values: ArrayLike,
    scale: "ArrayLike | QArray",
    zero_point: ArrayLike | None,
    offset: "ArrayLike | QArray | None",
) -> tuple[jax.Array, dict[str, Factor]]:
    """The values, and by name the parameters in their dtypes and with the rank of the values."""
    if isinstance(values, Record):
        raise TypeError(
            f"QArray: values must be an array, but is a {type(values).__name__}. Only a scale or "
            "an offset may be a QArray itself."
        )
    values = jnp.asarray(values)
    if values.dtype.name not in QUANTIZED:
        raise TypeError(
            f"QArray: {describe('values', values)} must be one of {', '.join(QUANTIZED)}. "
            "To quantise floats, call jax_gemm.quantize."
        )
    if zero_point is not None and not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"QArray: {describe('values', values)} takes no zero point.")

    def ranked(name: str, x: Factor) -> Factor:
        if x.ndim == 0:
            x = jax.tree.map(lambda leaf: leaf.reshape((1,) * values.ndim), x)
        if x.ndim != values.ndim:
            raise blocks.misfit(name, x, values)
        return x

    def factor(name: str, x: "ArrayLike | QArray") -> Factor:
        # Constants stay concrete under jit, so that their values can be checked.
        with jax.ensure_compile_time_eval():
            return ranked(name, _as_factor(name, x))

    params = {"scale": factor("scale", scale)}
    if zero_point is not None:
        limits = jnp.iinfo(values.dtype)
        zero_point = check_range("QArray", "zero_point", zero_point, limits.min, limits.max)
        params["zero_point"] = ranked("zero_point", zero_point)
    if offset is not None:
        params["offset"] = factor("offset", offset)
    return values, params


def _check_finite(name: str, factor: Factor) -> None:
    for x in filter(is_concrete, jax.tree.leaves(factor)):
        if not np.isfinite(np.asarray(x)).all():
            raise ValueError(f"QArray: {describe(name, x)} must be finite, but holds NaN or inf.")


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantize(
    w: jax.Array, dtype: DType, axes: tuple[int, ...], block: int | None, symmetric: bool
) -> QArray:
    w, shape = w.astype(np.float32), w.shape
    sizes: Shape = tuple(block if block and i in axes else 0 for i in range(w.ndim))
    shared = axes
    if block is not None:
        w, shared = codec.in_blocks(w, axes[0], block), (axes[0] + 1,)
    if symmetric:
        values, scale = codec.quantize_symmetric(w, shared, dtype)
        params = {"scale": scale}
    else:
        values, scale, zero_point = codec.quantize_range(w, shared, bits=bits_of(dtype))
        if dtype.name in UNSIGNED:
            shift = 2 ** (bits_of(dtype) - 1)
            values, zero_point = values.astype(np.int32) + shift, zero_point + shift
        params = {"scale": scale, "zero_point": zero_point}
    if block is not None:
        values = codec.from_blocks(values, axes[0], shape[axes[0]])
        params = {name: x.squeeze(shared) for name, x in params.items()}
    return assemble(values.astype(dtype), dict(params), blocks.notes_of(shape, sizes))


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
      dtype: int8, int4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn; or int8, uint8, int4 or uint4
        if not `symmetric`.
      axis: the axes that share a scale, or `None` for all. The default gives `[K, N]` weights one
        scale for each column. For `[N, K]` weights and for activations, pass -1.
      block: if given, each so many elements along the one `axis` have a scale of their own. The
        last block may be partial.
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
    allowed = [
        name
        for name in QUANTIZED
        if (name not in UNSIGNED if symmetric else jnp.issubdtype(jnp.dtype(name), jnp.integer))
    ]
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
        blocks.is_size(block)
        and len(axes) == 1
        and not (jax.export.is_symbolic_dim(w.shape[axes[0]]) and w.shape[axes[0]] % block != 0)
    ):
        raise ValueError(
            f"quantize: block={block} must be a positive integer, for one axis={axis} of "
            f"{describe('w', w)}. If that axis is symbolic, the block must divide it."
        )
    floats = codec.without_derivative("quantize", w)
    result: QArray = _quantize(floats, dtype, axes, block and int(block), symmetric)
    if is_concrete(result.scale) and np.isnan(result.scale).any():
        raise ValueError(
            f"quantize: {describe('w', w)} holds NaN or inf, or spans more than float32 can. No "
            "scale stands for that. Replace such values first, for example with jnp.nan_to_num."
        )
    return result
