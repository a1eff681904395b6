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
from jax_gemm._src.core.axes import Axes, Labelled, positions
from jax_gemm._src.core.dtypes import BYTES, FP8, held_in
from jax_gemm._src.core.formats import (
    ALL_PLAIN,
    PLAIN,
    Formats,
    OperandFormat,
    Scaling,
    unpacked_shape,
)
from jax_gemm._src.core.promotion import check_dtype, promote, readable_as
from jax_gemm._src.core.spec import PARAMS, Operands, Parts
from jax_gemm._src.operands import codec, qarray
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
    # Unless it is packed: for each axis, the size of its blocks if the last is partial, or else 0.
    partial: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType:
        return held_in(self.format.dtype) if self.format else self.values.dtype

    @property
    def shape(self) -> Shape:
        shape = self.values.shape
        form = self.format
        return unpacked_shape(shape, form.dtype, form.padding) if form else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def form(self) -> Hashable:
        """What gate and up must agree on."""
        blocks = self.has_panels_of_params and self.sizes_of_params(-2)
        inner = [x.dtype for name, x in self.params.items() if f"outer_{name}" in self.params]
        form = self.format and self.format._replace(dtypes=())
        return self.dtype, tuple(self.params), form, str(blocks), self.partial, *inner

    def squeeze(self, axis: Sequence[int]) -> "Stored":
        params = {name: lax.squeeze(x, axis) for name, x in self.params.items()}
        partial = tuple(block for i, block in enumerate(self.partial) if i not in axis)
        return Stored(lax.squeeze(self.values, axis), params, self.format, partial)

    @property
    def has_panels_of_params(self) -> bool:
        return any(x.ndim > self.ndim for x in self.params.values())

    def sizes_of_params(self, axis: int) -> set[Size]:
        return {x.shape[axis] for x in self.params.values()} - {0, 1}

    def dequantize(self) -> jax.Array:
        scale, zero_point, offset = map(self.params.get, ("scale", "zero_point", "offset"))
        return codec.dequantize(self.values, scale, zero_point, offset, block=self.partial)


# How many bytes an element of 4 bits takes depends on the version of JAX. These hold each exactly.
_IN_A_BYTE = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float8_e4m3fn"}


def _unpacked_part(q: QArray) -> Stored:
    q = qarray.rechecked(q)
    values = codec.without_derivative("QArray.values", q.values)
    values = values.astype(_IN_A_BYTE.get(q.dtype.name, q.dtype.name))
    params = {name: qarray.as_array(x) for name, x in qarray.params_of(q).items()}
    if 0 in q.shape:
        params.pop("offset", None)  # It is added to nothing, and a K of 0 has no block for it.
    pairs = zip(qarray.partial_of(q), q.shape, strict=True)
    partial = tuple(block if block and block < size else 0 for block, size in pairs)
    return Stored(values, params, partial=partial)


def _packed_part(panels: jax.Array, params: dict[str, jax.Array], form: Format) -> Stored:
    """Parameters leave their panels if they have no blocks, and a scale can wait for the sum."""
    if panels.shape[-2] == 0:
        # Without steps, the product is 0 however they would be decoded.
        params = {name: x for name, x in params.items() if not name.endswith("offset")}
        activations = None if form.quantizes_blocks else form.activations
        dtype = held_in(form.dtype).name
        form = form._replace(dtype=dtype, activations=activations, quantizes_blocks=False)
    needs_panels = "offset" in params or form.quantizes_blocks or form.dtype == "int6"
    if needs_panels or any(x.shape[-2] != 1 for x in params.values()):
        return Stored(panels, params, form)
    params = {name: codec.params_from_panels(x, form.padding) for name, x in params.items()}
    if "outer_scale" in params:
        params["scale"] = codec.dequantize(params["scale"], params.pop("outer_scale"), None)
    return Stored(panels, params, form)


def stored_parts(part: object) -> Parts:
    """Any other part stays as it is."""
    if isinstance(part, QArray):
        return (_unpacked_part(part),)
    if isinstance(part, Packed) and part.shape:
        return tuple(_packed_part(*own, part.format) for own in parts_of(part))
    return (part,)


def _widened(name: str, x: jax.Array) -> jax.Array:
    return codec.widened(x) if name.endswith(("scale", "offset")) else x.astype(np.int32)


def _in_one_dtype(name: str, parts: Sequence[jax.Array]) -> Parts:
    """Gate and up may have been packed apart, from parameters of different dtypes."""
    is_mixed = len({x.dtype for x in parts}) > 1
    return tuple(_widened(name, x) if is_mixed else x for x in parts)


def _lay_out(
    parts: Sequence[Stored], axes: Axes, k: int, kept: Axes = ()
) -> tuple[Axes, dict[str, Parts]]:
    """The axes that all parameters of these parts share, and by name the parameters with them.

    Only along `k` do blocks stay blocks. The axes in `kept` are there even if nothing varies.
    """
    if parts[0].has_panels_of_params:
        names = parts[0].params
        return axes, {x: _in_one_dtype(x, [part.params[x] for part in parts]) for x in names}
    shape = []
    for axis, (label, size) in enumerate(zip(axes, parts[0].shape, strict=True)):
        sizes = set().union(*(part.sizes_of_params(axis) for part in parts))
        shape.append(math.lcm(*sizes) if label == k else size if sizes or label in kept else 1)
    dropped = [i for i, size in enumerate(shape) if size == 1 and axes[i] not in kept]

    def fit(name: str, x: jax.Array) -> jax.Array:
        return lax.squeeze(codec.spread(_widened(name, x), shape, parts[0].partial), dropped)

    params = {name: tuple(fit(name, p.params[name]) for p in parts) for name in parts[0].params}
    return tuple(label for i, label in enumerate(axes) if i not in dropped), params


class _Factor(NamedTuple):
    """a or b as a call takes it."""

    format: OperandFormat
    parts: Parts
    params: dict[str, Parts]


def _stated_blocks(w: Stored, k_axis: int) -> tuple[int, int]:
    """The steps in a block and in an outer block, or 0 where the call needs no telling."""
    if w.format is None or not w.has_panels_of_params:
        return w.partial[k_axis] if w.partial else 0, 0
    k, blocks = w.shape[-1], w.params["scale"].shape[-2]
    # A single block may have any length that is whole words and covers K.
    block = k + w.format.padding[1] if blocks == 1 else w.format.block
    if not any(name.startswith("outer") for name in w.params):
        return block, 0
    return block, w.format.outer_block or block * blocks


def _stored_factor(operand: Labelled, k: int, kept: Axes = ()) -> _Factor:
    first: Stored = operand.parts[0]
    axes, params = _lay_out(operand.parts, operand.axes, k, kept)
    k_axis = operand.axes.index(k)
    block, outer_block = _stated_blocks(first, k_axis)
    form = OperandFormat(
        element=first.dtype,
        padding=first.format.padding if first.format else None,
        scaling=Scaling.GIVEN if "scale" in params else Scaling.NONE,
        has_zero_point="zero_point" in params,
        axes=axes,
        has_blocks=k in axes,
        has_offset="offset" in params,
        has_outer_scale="outer_scale" in params,
        has_outer_offset="outer_offset" in params,
        block=block,
        outer_block=outer_block,
        has_partial_block=bool(block and first.shape[k_axis] % (outer_block or block)),
        has_six_bits=first.format is not None and first.format.dtype == "int6",
    )
    return _Factor(form, tuple(part.values for part in operand.parts), params)


def _float_rows(caller: str, x: Labelled, weights: Stored, was_quantized: bool) -> _Factor:
    """An x of floats, which the call quantises if the weights were packed for that."""
    if not jnp.issubdtype(x.parts[0].dtype, jnp.floating):
        raise TypeError(
            f"{caller}: with quantised or packed weights, {x.text} must be real floats or a "
            "QArray. For exact integers, use integer_matmul."
        )
    check_dtype(x.parts[0].dtype, f"{caller}: {x.text}")
    form = weights.format
    if form is None or form.activations is None or (was_quantized and form.quantizes_blocks):
        return _Factor(PLAIN, x.parts, {})
    rows = OperandFormat(
        np.dtype(np.int8), scaling=Scaling.DYNAMIC, has_blocks=form.quantizes_blocks
    )
    return _Factor(rows, x.parts, {})


def _unblocked_dtype(caller: str, operand: Labelled, k: int) -> str:
    """The name of its stored dtype, if a sum can be scaled: without blocks along K or offsets."""
    axis, part = operand.axes.index(k), operand.parts[0]
    if not isinstance(part, Stored):
        return ""
    blocks = set().union(*(p.sizes_of_params(axis) for p in operand.parts))
    check_blocks(caller, operand.text, blocks, part.shape[axis], axis - part.ndim)
    return "" if blocks or part.has_panels_of_params or "offset" in part.params else part.dtype.name


def _are_multiplied_as_stored(caller: str, x: Labelled, w: Labelled, k: int) -> bool:
    """That goes for two operands of 8-bit integers, or two of fp8, without blocks."""
    names = {_unblocked_dtype(caller, operand, k) for operand in (x, w)}
    return names <= set(BYTES) or names <= set(FP8)


class Encoded(NamedTuple):
    dtype: DType  # That of the product.
    formats: Formats
    operands: Operands
    a_axes: Axes


def _plain(caller: str, x: Labelled, w: Labelled) -> Encoded:
    dtype = promote(caller, (x.text, x.parts), (w.text, w.parts))
    if dtype == np.int32:
        return Encoded(dtype, ALL_PLAIN, Operands(x.parts, w.parts), x.axes)
    operands = Operands(readable_as(x.parts, dtype), readable_as(w.parts, dtype))
    return Encoded(dtype, ALL_PLAIN, operands, x.axes)


def encode(caller: str, x: Labelled, w: Labelled, k: int, kept: Axes) -> Encoded:
    """The product `x @ w`, whose summed axis is `k`. `kept` is as for `_lay_out`."""
    was_quantized = isinstance(x.parts[0], Stored)
    if not _are_multiplied_as_stored(caller, x, w, k) and was_quantized:
        x = x._replace(parts=(x.parts[0].dequantize(),))
    if not isinstance(w.parts[0], Stored):
        return _plain(caller, x, w)

    if isinstance(x.parts[0], Stored):
        a = _stored_factor(x, k)
        dtype = np.dtype(np.float32 if a.format.has_scale else np.int32)
    else:
        a, dtype = _float_rows(caller, x, w.parts[0], was_quantized), x.parts[0].dtype
    a_axes = x.axes
    if a.format.is_dynamic and a_axes[-1] != k:
        # The kernels quantise only rows that end in K.
        a_axes = (*(label for label in x.axes if label != k), k)
        a = a._replace(parts=(a.parts[0].transpose(positions(x.axes, a_axes)),))
    b = _stored_factor(w, k, kept)
    operands = Operands(
        a.parts,
        b.parts,
        a_scale=a.params.get("scale", ()),
        a_zero_point=a.params.get("zero_point", ()),
        **{name: b.params.get(name.removeprefix("b_"), ()) for name in PARAMS["b"]},
        requantize=tuple(b.params[name][0] for name in REQUANTIZE if name in b.params),
    )
    return Encoded(dtype, Formats(a.format, b.format), operands, a_axes)
