"""Quantised and packed arguments in one form, and their way into a spec."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.axes import Axes, Labelled
from jax_gemm._src.core.dtypes import BYTES, check_dtype, promote, readable_as
from jax_gemm._src.core.spec import Encoding, Operands, Parts, unpacked_shape
from jax_gemm._src.operands import codec
from jax_gemm._src.operands.packed import Format, Packed, parts_of
from jax_gemm._src.operands.qarray import QArray, check_blocks
from jax_gemm._src.operands.record import without_derivative


@dataclasses.dataclass(frozen=True)
class Stored:
    """One part of such an argument, with an array's shape and dtype. A packed one ends in N, K."""

    values: jax.Array
    params: dict[str, jax.Array]  # Of that shape's rank, but in panels if packed in blocks.
    format: Format | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return jnp.dtype(self.format.dtype) if self.format else self.values.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        shape = self.values.shape
        return unpacked_shape(shape, self.dtype, self.format.padding) if self.format else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def form(self) -> Any:
        """What gate and up must agree on."""
        blocks = self.has_panels_of_params and self.sizes_of_params(-2)
        return self.dtype, tuple(self.params), self.format, str(blocks)

    def squeeze(self, axis: Sequence[int]) -> "Stored":
        values, params = jax.tree.map(lambda x: lax.squeeze(x, axis), (self.values, self.params))
        return Stored(values, params, self.format)

    @property
    def has_panels_of_params(self) -> bool:
        return any(x.ndim > self.ndim for x in self.params.values())

    def sizes_of_params(self, axis: int) -> set[Any]:
        return {x.shape[axis] for x in self.params.values()} - {0, 1}

    def dequantize(self) -> Any:
        return codec.dequantize(self.values, self.params["scale"], self.params.get("zero_point"))


def _params(scale: Any, zero_point: Any) -> dict[str, jax.Array]:
    named = {"scale": scale, "zero_point": zero_point}
    return {name: x for name, x in named.items() if x is not None}


def stored_parts(part: Any) -> Parts:
    """Any other part stays as it is."""
    if isinstance(part, QArray):
        # Leaves can be replaced behind the constructor's back.
        part = QArray(part.values, part.scale, part.zero_point)
        # How many bytes an int4 takes depends on the version of JAX.
        values = part.values.astype(np.int8) if part.dtype == jnp.int4 else part.values
        values = without_derivative("QArray.values", values)
        return (Stored(values, _params(part.scale, part.zero_point)),)
    if isinstance(part, Packed) and part.shape:

        def by_column(x: jax.Array) -> Any:
            return codec.params_from_panels(x, part.format.padding) if x.shape[-2] == 1 else x

        return tuple(
            Stored(panels, jax.tree.map(by_column, _params(*params)), part.format)
            for panels, *params in parts_of(part)
        )
    return (part,)


def _lay_out(parts: Sequence[Stored], axes: Axes, k: int, kept: Axes = ()) -> tuple[Axes, Any]:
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


def _unblocked_dtype(caller: str, operand: Labelled, k: int) -> str:
    """The name of its stored dtype, if it has no blocks along K, so that a sum can be scaled."""
    axis, part = operand.axes.index(k), operand.parts[0]
    if not isinstance(part, Stored):
        return ""
    blocks = set().union(*(p.sizes_of_params(axis) for p in operand.parts))
    check_blocks(caller, operand.text, blocks, part.shape[axis], axis - part.ndim)
    return "" if blocks else part.dtype.name


def encode(
    caller: str, x: Labelled, w: Labelled, k: int, kept: Axes
) -> tuple[Any, Encoding | None, Operands]:
    """The dtype of `x @ w`, and its encoding and operands. `kept` is as for `_lay_out`."""
    (a,), b = x.parts, w.parts[0]
    names = [_unblocked_dtype(caller, operand, k) for operand in (x, w)]
    is_integer = all(name in BYTES for name in names)
    if isinstance(a, Stored) and not (is_integer or all("float8" in name for name in names)):
        a = a.dequantize()
    if not isinstance(b, Stored):
        dtype = promote(caller, (x.text, (a,)), (w.text, w.parts))
        if dtype == np.int32:
            return dtype, None, Operands((a,), w.parts)
        return dtype, None, Operands(readable_as((a,), dtype), readable_as(w.parts, dtype))

    a_axes: Axes = ()
    a_params: dict[str, Parts] = {}
    if isinstance(a, Stored):
        a_axes, a_params = _lay_out([a], x.axes, k)
        dtype, a = np.dtype(np.float32 if "scale" in a_params else np.int32), a.values
    elif jnp.issubdtype(dtype := a.dtype, jnp.floating):
        check_dtype(dtype, f"{caller}: {x.text}")
    else:
        raise TypeError(
            f"{caller}: with quantised or packed weights, {x.text} must be real floats or a "
            "QArray. For exact integers, use integer_matmul."
        )
    b_axes, b_params = _lay_out(w.parts, w.axes, k, kept)
    quantize_a = not is_integer and b.format is not None and b.format.activations is not None
    rule = ("multiplier", "exponent", "out_zero_point")
    operands = Operands(
        (a,),
        tuple(part.values for part in w.parts),
        a_scale=a_params.get("scale", ()),
        a_zero_point=a_params.get("zero_point", ()),
        b_scale=b_params.get("scale", ()),
        b_zero_point=b_params.get("zero_point", ()),
        requantize=tuple(b_params[name][0] for name in rule if name in b_params),
    )
    encoding = Encoding(
        b_dtype=b.dtype,
        padding=b.format and b.format.padding,
        is_integer=is_integer or quantize_a,
        quantize_a=quantize_a,
        a_axes=a_axes,
        a_scale="scale" in a_params,
        a_zero_point="zero_point" in a_params,
        b_axes=b_axes,
        has_blocks=k in b_axes,
        b_scale="scale" in b_params,
        b_zero_point="zero_point" in b_params,
    )
    return dtype, encoding, operands
