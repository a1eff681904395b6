"""What a spec's encoding means, in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_gemm._src.core.axes import Axes, align
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, accumulator, flatten
from jax_gemm._src.operands import codec


def quantize_rows(
    spec: GemmSpec, operands: Operands, over: tuple[Any, ...] = ()
) -> tuple[GemmSpec, Operands]:
    """Does what `quantize_a` asks for. `over` are the mesh axes that split K."""
    if spec.encoding is None or not spec.encoding.quantize_a:
        return spec, operands
    across = functools.partial(lax.pmax, axis_name=over) if over else lambda x: x
    values, scale, zero_point = codec.quantize_range(operands.a[0], (len(spec.a) - 1,), across)
    encoding = spec.encoding._replace(
        quantize_a=False, a_axes=spec.a[:-1], a_scale=True, a_zero_point=True
    )
    return spec.replace(encoding=encoding), operands._replace(
        a=(values,), a_scale=(scale[..., 0],), a_zero_point=(zero_point[..., 0],)
    )


def plain_products(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, list[list[Any]]]:
    """The product with no epilogue and in the accumulator's dtype, and its operands for each part.

    The scales of integers are left to the epilogue, so that their sums stay exact.
    """
    wide = accumulator(operands.a[0].dtype, operands.b[0].dtype, spec.out_dtype)
    encoding = spec.encoding
    if encoding is not None and encoding.is_integer:
        wide, operands = np.dtype(np.int32), operands._replace(a_scale=(), b_scale=())
        encoding = encoding._replace(a_scale=False, b_scale=False, clamp=None)
    of_a = (operands.a_scale, operands.a_zero_point)
    per_part = (operands.b, operands.b_scale, operands.b_zero_point)
    return spec.product(out_dtype=wide, encoding=encoding), [
        flatten((operands.a, b, *of_a, scale, zero_point, operands.groups))
        for b, scale, zero_point in (
            [x[i : i + 1] for x in per_part] for i in range(len(operands.b))
        )
    ]


def _decode(values: Any, axes: Axes, params: list[Parts], params_axes: Axes, dtype: Any) -> Any:
    """`params` are the scale and the zero point, each if there is one."""
    if not any(params) and values.dtype.name in ("bfloat16", "float16"):
        return values
    scale, zero_point = (align(x[0], params_axes, axes) if x else None for x in params)
    return codec.dequantize(values, scale, zero_point, dtype)


def decode(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same product on plain arrays. Rows that it would quantise on the fly stay as they are."""
    encoding = spec.encoding
    assert encoding is not None
    dtype = np.int32 if spec.out_dtype.kind in "iu" else np.float32
    (a,), parts = operands.a, []
    if encoding.a_scale or (encoding.is_integer and not encoding.quantize_a):
        a = _decode(a, spec.a, [operands.a_scale, operands.a_zero_point], encoding.a_axes, dtype)
    for i, stored in enumerate(operands.b):
        b, params = stored, [x[i : i + 1] for x in (operands.b_scale, operands.b_zero_point)]
        if encoding.padding is not None:
            b = codec.from_panels(b, encoding.b_dtype, encoding.padding)
        if encoding.padding is not None and encoding.has_blocks:
            unpack = functools.partial(codec.params_from_panels, padding=encoding.padding)
            params = jax.tree.map(unpack, params)
        parts.append(_decode(b, spec.b, params, encoding.b_axes, dtype))
    plain = Operands((a,), tuple(parts), operands.bias, operands.residual, groups=operands.groups)
    return spec.replace(encoding=None), plain


def scale_sums(
    spec: GemmSpec, operands: Operands, sums: list[jax.Array], aligned: Callable[..., jax.Array]
) -> list[jax.Array]:
    """Turns sums of integers into floats. `aligned(x, axes)` lines x up with them."""
    assert spec.encoding is not None
    scaled = [part.astype(np.float32) for part in sums]
    for scale in operands.a_scale:
        scaled = [part * aligned(scale, spec.encoding.a_axes) for part in scaled]
    for i, scale in enumerate(operands.b_scale):
        scaled[i] *= aligned(scale, spec.encoding.b_axes)
    return scaled
