"""What the formats of a spec mean, in plain JAX."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.aliases import Split
from jax_gemm._src.core.axes import Axes, align, explicit_sharding, resharded_freely
from jax_gemm._src.core.dtypes import HALF_FLOATS, accumulator
from jax_gemm._src.core.formats import ALL_PLAIN, PLAIN, Formats, Role, Scaling
from jax_gemm._src.core.spec import PARAMS, GemmSpec, Operands, Parts, flatten
from jax_gemm._src.operands import codec


def quantize_rows(
    spec: GemmSpec, operands: Operands, over: Split = ()
) -> tuple[GemmSpec, Operands]:
    """The same call with any scaling of whole rows done. `over` are the mesh axes that split K."""
    if not spec.formats.a.is_dynamic or spec.formats.a.has_blocks:
        return spec, operands
    across = functools.partial(lax.pmax, axis_name=over) if over else lambda x: x
    values, scale, zero_point = codec.quantize_range(operands.a[0], (len(spec.a) - 1,), across)
    rows = spec.formats.a._replace(scaling=Scaling.GIVEN, has_zero_point=True, axes=spec.a[:-1])
    return spec.replace(formats=spec.formats._replace(a=rows)), operands._replace(
        a=(values,), a_scale=(scale[..., 0],), a_zero_point=(zero_point[..., 0],)
    )


def round_blocks(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same product, with an a that is to be quantised in blocks replaced by what it stands for.

    Every block has scales of its own, so there is no sum of integers for an epilogue to wait for.
    """
    if not (spec.formats.a.is_dynamic and spec.formats.a.has_blocks):
        return spec, operands
    (a,), axis = operands.a, len(spec.a) - 1
    block = spec.formats.b.block or a.shape[axis] // operands.b_scale[0].shape[-2]

    def run(a: jax.Array) -> jax.Array:
        rows = codec.in_blocks(a.astype(np.float32), axis, block)
        values, scale = codec.quantize_symmetric(rows, (axis + 1,), np.dtype(np.int8))
        return codec.from_blocks(values.astype(np.float32) * scale, axis, a.shape[axis])

    rounded = resharded_freely(run, explicit_sharding(jax.typeof(a)), a)
    # The integers' sums are exact, which those of TF32 would not be.
    exact = (lax.Precision.HIGHEST,) * 2
    spec = spec.replace(formats=spec.formats._replace(a=PLAIN), precision=exact)
    return spec, operands._replace(a=(rounded,))


def _part(operands: Operands, index: int) -> Operands:
    """The operands of the gate's product or of up's, without those of the epilogue."""
    own = slice(index, index + 1)
    return Operands(
        a=operands.a,
        b=operands.b[own],
        a_scale=operands.a_scale,
        a_zero_point=operands.a_zero_point,
        groups=operands.groups,
        **{name: getattr(operands, name)[own] for name in PARAMS["b"]},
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


def _decode(spec: GemmSpec, role: Role, operands: Operands, dtype: DTypeLike) -> jax.Array:
    """One part of a or of b as a plain array."""
    form, axes = spec.formats.of(role), getattr(spec, role)
    values: jax.Array = getattr(operands, role)[0]
    if form.is_plain or form.is_dynamic:
        return values
    given = {name.removeprefix(f"{role}_"): getattr(operands, name) for name in PARAMS[role]}
    params = {name: parts[0] for name, parts in given.items() if parts}
    if form.padding is not None:
        values = codec.from_panels(values, form.element_name, form.padding)
        if form.has_packed_params:
            params = {name: codec.params_from_panels(x, form.padding) for name, x in params.items()}
    if not params and values.dtype.name in HALF_FLOATS:
        return values
    params = {name: align(x, form.axes, axes) for name, x in params.items()}

    def along_k(steps: int) -> list[int]:
        return [steps if label in spec.b_steps else 0 for label in axes]

    for name in ("scale", "offset"):
        if (outer := params.get(f"outer_{name}")) is not None:
            inner_blocks = along_k(form.outer_block // form.block)
            params[name] = codec.dequantize(params[name], outer, None, block=inner_blocks)
    scale, zero_point, offset = map(params.get, ("scale", "zero_point", "offset"))
    block = along_k(form.block)
    return codec.dequantize(values, scale, zero_point, offset, block=block, dtype=dtype)


def decode(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same product on plain arrays. Rows that it would quantise on the fly stay as they are."""
    dtype = np.int32 if spec.out_dtype.kind in "iu" else np.float32
    if spec.formats.b.k_axis is not None:
        # Otherwise XLA could decode the weights of all layers before the backward pass begins.
        a, b = lax.optimization_barrier((operands.a, operands.b))
        operands = operands._replace(a=a, b=b)
    a = (_decode(spec, "a", operands, dtype),)
    b = tuple(_decode(spec, "b", _part(operands, i), dtype) for i in range(len(operands.b)))
    plain = Operands(a, b, operands.bias, operands.residual, groups=operands.groups)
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
