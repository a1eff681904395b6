"""Quantised and packed arguments in one form, and their way into a spec.

A `QArray` or a `Packed` first becomes a `Stored`, which has an array's shape and dtype, so that a
layer checks and labels it like any array. `encode` then decides in which form the kernels get each
factor, and gives the parameters of each one set of axes.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import DType, Shape, Size
from jax_gemm._src.core.axes import Axes, Labelled
from jax_gemm._src.core.dtypes import BYTES, FP8
from jax_gemm._src.core.formats import (
    ALL_PLAIN,
    PLAIN,
    Formats,
    OperandFormat,
    Scaling,
    unpacked_shape,
)
from jax_gemm._src.core.promotion import check_dtype, promote, readable_as
from jax_gemm._src.core.spec import Operands, Parts
from jax_gemm._src.operands import codec
from jax_gemm._src.operands.packed import Format, Packed, parts_of
from jax_gemm._src.operands.qarray import QArray, check_blocks

# The parameters of a requantised result, which travel with those of the weights.
REQUANTIZE = ("multiplier", "exponent", "out_zero_point")


@dataclasses.dataclass(frozen=True)
class Stored:
    """One part of such an argument, with an array's shape and dtype. A packed one ends in N, K."""

    values: jax.Array
    params: dict[str, jax.Array]  # Of that shape's rank, but in panels if packed in blocks.
    format: Format | None = None

    @property
    def dtype(self) -> DType:
        return jnp.dtype(self.format.dtype) if self.format else self.values.dtype

    @property
    def shape(self) -> Shape:
        shape = self.values.shape
        return unpacked_shape(shape, self.dtype, self.format.padding) if self.format else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def form(self) -> Hashable:
        """What gate and up must agree on."""
        blocks = self.has_panels_of_params and self.sizes_of_params(-2)
        return self.dtype, tuple(self.params), self.format, str(blocks)

    def squeeze(self, axis: Sequence[int]) -> "Stored":
        values, params = jax.tree.map(lambda x: lax.squeeze(x, axis), (self.values, self.params))
        return Stored(values, params, self.format)

    @property
    def has_panels_of_params(self) -> bool:
        return any(x.ndim > self.ndim for x in self.params.values())

    def sizes_of_params(self, axis: int) -> set[Size]:
        return {x.shape[axis] for x in self.params.values()} - {0, 1}

    def dequantize(self) -> jax.Array:
        return codec.dequantize(self.values, self.params["scale"], self.params.get("zero_point"))


def _params(scale: jax.Array | None, zero_point: jax.Array | None) -> dict[str, jax.Array]:
    named = {"scale": scale, "zero_point": zero_point}
    return {name: x for name, x in named.items() if x is not None}


def stored_parts(part: object) -> Parts:
    """Any other part stays as it is."""
    if isinstance(part, QArray):
        # Leaves can be replaced behind the constructor's back.
        part = QArray(part.values, part.scale, part.zero_point)
        # How many bytes an int4 takes depends on the version of JAX.
        values = part.values.astype(np.int8) if part.dtype == jnp.int4 else part.values
        values = codec.without_derivative("QArray.values", values)
        return (Stored(values, _params(part.scale, part.zero_point)),)
    if isinstance(part, Packed) and part.shape:

        def by_column(x: jax.Array) -> jax.Array:
            return codec.params_from_panels(x, part.format.padding) if x.shape[-2] == 1 else x

        return tuple(
            Stored(panels, jax.tree.map(by_column, _params(*params)), part.format)
            for panels, *params in parts_of(part)
        )
    return (part,)


def _lay_out(
    parts: Sequence[Stored], axes: Axes, k: int, kept: Axes = ()
) -> tuple[Axes, dict[str, Parts]]:
    """The axes that all parameters of these parts share, and by name the parameters with them.

    Only along `k` do blocks stay blocks. The axes in `kept` are there even if nothing varies.
    """
    if parts[0].has_panels_of_params:
        return axes, {name: tuple(p.params[name] for p in parts) for name in parts[0].params}
    shape = []
    for axis, (label, size) in enumerate(zip(axes, parts[0].shape, strict=True)):
        sizes = set().union(*(part.sizes_of_params(axis) for part in parts))
        shape.append(math.lcm(*sizes) if label == k else size if sizes or label in kept else 1)
    dropped = [i for i, size in enumerate(shape) if size == 1 and axes[i] not in kept]

    def fit(name: str, x: jax.Array) -> jax.Array:
        x = codec.spread(x, shape)
        return lax.squeeze(x, dropped).astype(np.float32 if name == "scale" else np.int32)

    params = {name: tuple(fit(name, p.params[name]) for p in parts) for name in parts[0].params}
    return tuple(label for i, label in enumerate(axes) if i not in dropped), params


class _Factor(NamedTuple):
    """a or b as a call takes it."""

    format: OperandFormat
    parts: Parts
    params: dict[str, Parts]


def _stored_factor(operand: Labelled, k: int, kept: Axes = ()) -> _Factor:
    first: Stored = operand.parts[0]
    axes, params = _lay_out(operand.parts, operand.axes, k, kept)
    form = OperandFormat(
        element=first.dtype,
        padding=first.format.padding if first.format else None,
        scaling=Scaling.GIVEN if "scale" in params else Scaling.NONE,
        has_zero_point="zero_point" in params,
        axes=axes,
        has_blocks=k in axes,
    )
    return _Factor(form, tuple(part.values for part in operand.parts), params)


def _float_rows(caller: str, x: Labelled, weights: Stored) -> _Factor:
    """An x of floats, which the call quantises if the weights were packed for that."""
    if not jnp.issubdtype(x.parts[0].dtype, jnp.floating):
        raise TypeError(
            f"{caller}: with quantised or packed weights, {x.text} must be real floats or a "
            "QArray. For exact integers, use integer_matmul."
        )
    check_dtype(x.parts[0].dtype, f"{caller}: {x.text}")
    if weights.format is None or weights.format.activations is None:
        return _Factor(PLAIN, x.parts, {})
    return _Factor(OperandFormat(np.dtype(np.int8), scaling=Scaling.DYNAMIC), x.parts, {})


def _unblocked_dtype(caller: str, operand: Labelled, k: int) -> str:
    """The name of its stored dtype, if it has no blocks along K, so that a sum can be scaled."""
    axis, part = operand.axes.index(k), operand.parts[0]
    if not isinstance(part, Stored):
        return ""
    blocks = set().union(*(p.sizes_of_params(axis) for p in operand.parts))
    check_blocks(caller, operand.text, blocks, part.shape[axis], axis - part.ndim)
    return "" if blocks else part.dtype.name


def _are_multiplied_as_stored(caller: str, x: Labelled, w: Labelled, k: int) -> bool:
    """That goes for two operands of 8-bit integers, or two of fp8, without blocks."""
    names = {_unblocked_dtype(caller, operand, k) for operand in (x, w)}
    return names <= set(BYTES) or names <= set(FP8)


class Encoded(NamedTuple):
    dtype: DType  # That of the product.
    formats: Formats
    operands: Operands


def _plain(caller: str, x: Labelled, w: Labelled) -> Encoded:
    dtype = promote(caller, (x.text, x.parts), (w.text, w.parts))
    if dtype == np.int32:
        return Encoded(dtype, ALL_PLAIN, Operands(x.parts, w.parts))
    operands = Operands(readable_as(x.parts, dtype), readable_as(w.parts, dtype))
    return Encoded(dtype, ALL_PLAIN, operands)


def encode(caller: str, x: Labelled, w: Labelled, k: int, kept: Axes) -> Encoded:
    """The product `x @ w`, whose summed axis is `k`. `kept` is as for `_lay_out`."""
    if not _are_multiplied_as_stored(caller, x, w, k) and isinstance(x.parts[0], Stored):
        x = x._replace(parts=(x.parts[0].dequantize(),))
    if not isinstance(w.parts[0], Stored):
        return _plain(caller, x, w)

    if isinstance(x.parts[0], Stored):
        a = _stored_factor(x, k)
        dtype = np.dtype(np.float32 if a.format.has_scale else np.int32)
    else:
        a, dtype = _float_rows(caller, x, w.parts[0]), x.parts[0].dtype
    b = _stored_factor(w, k, kept)
    operands = Operands(
        a.parts,
        b.parts,
        a_scale=a.params.get("scale", ()),
        a_zero_point=a.params.get("zero_point", ()),
        b_scale=b.params.get("scale", ()),
        b_zero_point=b.params.get("zero_point", ()),
        requantize=tuple(b.params[name][0] for name in REQUANTIZE if name in b.params),
    )
    return Encoded(dtype, Formats(a.format, b.format), operands)
