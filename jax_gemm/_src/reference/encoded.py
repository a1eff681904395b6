"""What the formats of a spec mean, in plain JAX."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.aliases import Split
from jax_gemm._src.core.axes import Axes, align
from jax_gemm._src.core.dtypes import HALF_FLOATS, accumulator
from jax_gemm._src.core.formats import ALL_PLAIN, Formats, OperandFormat, Scaling
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten
from jax_gemm._src.operands import codec


def quantize_rows(
    spec: GemmSpec, operands: Operands, over: Split = ()
) -> tuple[GemmSpec, Operands]:
    """The same call with any dynamic scaling of a done. `over` are the mesh axes that split K."""
    if not spec.formats.a.is_dynamic:
        return spec, operands
    across = functools.partial(lax.pmax, axis_name=over) if over else lambda x: x
    values, scale, zero_point = codec.quantize_range(operands.a[0], (len(spec.a) - 1,), across)
    rows = spec.formats.a._replace(scaling=Scaling.GIVEN, has_zero_point=True, axes=spec.a[:-1])
    return spec.replace(formats=spec.formats._replace(a=rows)), operands._replace(
        a=(values,), a_scale=(scale[..., 0],), a_zero_point=(zero_point[..., 0],)
    )


def _part(operands: Operands, index: int) -> Operands:
    """The operands of the gate's product or of up's, without those of the epilogue."""
    own = slice(index, index + 1)
    return Operands(
        a=operands.a,
        b=operands.b[own],
        a_scale=operands.a_scale,
        a_zero_point=operands.a_zero_point,
        b_scale=operands.b_scale[own],
        b_zero_point=operands.b_zero_point[own],
        groups=operands.groups,
    )


def plain_products(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, list[Parts]]:
    """The product with no epilogue and in the accumulator's dtype, and its operands for each part.

    The scales of integers are left to the epilogue, so that their sums stay exact.
    """
    wide = accumulator(operands.a[0].dtype, operands.b[0].dtype, spec.out_dtype)
    a, b, _ = spec.formats
    if spec.is_integer:
        wide, operands = np.dtype(np.int32), operands._replace(a_scale=(), b_scale=())
        a, b = a.without_scale(), b.without_scale()
    parts = [tuple(flatten(_part(operands, i))) for i in range(len(operands.b))]
    return spec.product(out_dtype=wide, formats=Formats(a, b)), parts


def _decode(
    form: OperandFormat, axes: Axes, values: jax.Array, params: list[Parts], dtype: DTypeLike
) -> jax.Array:
    """One tensor as a plain array. `params` are its scale and zero point, each if it has one."""
    if form.element is None or form.is_dynamic:
        return values
    if form.padding is not None:
        values = codec.from_panels(values, form.element, form.padding)
        if form.has_packed_params:
            unpack = functools.partial(codec.params_from_panels, padding=form.padding)
            params = jax.tree.map(unpack, params)
    if not any(params) and values.dtype.name in HALF_FLOATS:
        return values
    scale, zero_point = (align(x[0], form.axes, axes) if x else None for x in params)
    return codec.dequantize(values, scale, zero_point, dtype)


def decode(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same product on plain arrays. Rows that it would quantise on the fly stay as they are."""
    dtype = np.int32 if spec.out_dtype.kind in "iu" else np.float32
    of_a = [operands.a_scale, operands.a_zero_point]
    a = _decode(spec.formats.a, spec.a, operands.a[0], of_a, dtype)
    parts = (_part(operands, i) for i in range(len(operands.b)))
    b = tuple(
        _decode(spec.formats.b, spec.b, part.b[0], [part.b_scale, part.b_zero_point], dtype)
        for part in parts
    )
    plain = Operands((a,), b, operands.bias, operands.residual, groups=operands.groups)
    return spec.replace(formats=ALL_PLAIN), plain


def scale_sums(
    spec: GemmSpec,
    operands: Operands,
    sums: list[jax.Array],
    aligned: Callable[[jax.Array, Axes], jax.Array],
) -> list[jax.Array]:
    """Turns sums of integers into floats. `aligned(x, axes)` lines x up with them."""
    scaled = [part.astype(np.float32) for part in sums]
    for scale in operands.a_scale:
        scaled = [part * aligned(scale, spec.formats.a.axes) for part in scaled]
    for i, scale in enumerate(operands.b_scale):
        scaled[i] *= aligned(scale, spec.formats.b.axes)
    return scaled
