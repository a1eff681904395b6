"""The product of a recipe's 8-bit values, for back ends that cannot multiply them as they are.

bfloat16 holds every value of int8 and fp8 exactly, also times a power of two. So the operands are
widened with the scales of their blocks, and any other scales wait for the sum.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.axes import Axes, align, align_to
from jax_gemm._src.core.formats import ALL_PLAIN, Role
from jax_gemm._src.core.recipes import MAX_INT8_STEPS
from jax_gemm._src.core.spec import GemmSpec, Operands, flatten
from jax_gemm._src.operands import codec
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.operands.groups import Product


def overflows_int32(spec: GemmSpec, operands: Sequence[Shaped]) -> bool:
    """Whether it multiplies int8, and sums too many steps for int32, or may do so."""
    sizes = spec.sizes(operands)
    steps = math.prod(sizes[label] for label in spec.summed)
    is_long = jax.export.is_symbolic_dim(steps) or steps > MAX_INT8_STEPS
    return spec.formats.a.element == np.int8 and is_long


def _without_scales(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    return spec.replace(formats=ALL_PLAIN, recipe=None), operands._replace(a_scale=(), b_scale=())


def _for_16_bits(spec: GemmSpec, axes: Axes) -> Axes:
    """The tensor cores take 16-bit groups only if the ragged axis is not the contiguous one."""
    if spec.ragged is None or axes[-1] != spec.ragged.axis:
        return axes
    return (*axes[:-2], *reversed(axes[-2:]))


def widened(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same call on bfloat16, but for the scales that wait for the sum."""
    # Otherwise XLA could widen what the forward pass has kept long before it is needed.
    a, b = lax.optimization_barrier((operands.a, operands.b))

    axes = {"a": _for_16_bits(spec, spec.a), "b": _for_16_bits(spec, spec.b)}

    def widen(role: Role, values: jax.Array, scale: jax.Array) -> jax.Array:
        form = spec.formats.of(role)
        if form.has_blocks:
            values = codec.dequantize(values, align(scale, form.axes, getattr(spec, role)), None)
        return align(values.astype(jnp.bfloat16), getattr(spec, role), axes[role])

    a = tuple(widen("a", *pair) for pair in zip(a, operands.a_scale, strict=True))
    b = tuple(widen("b", *pair) for pair in zip(b, operands.b_scale, strict=True))
    return _without_scales(spec.replace(a=axes["a"], b=axes["b"]), operands._replace(a=a, b=b))


def product(
    multiply: Product, spec: GemmSpec, *flat: jax.Array, keeps_integers: bool = False
) -> jax.Array:
    """Computes a spec without an epilogue, through one of plain arrays. It may have no recipe."""
    if spec.recipe is None:
        return multiply(spec, *flat)
    operands = spec.operands(flat)
    if keeps_integers and spec.formats.a.element == np.int8 and not overflows_int32(spec, flat):
        plain, factors = _without_scales(spec.replace(out_dtype=np.dtype(np.int32)), operands)
    else:
        plain, factors = widened(spec.replace(out_dtype=np.dtype(np.float32)), operands)
    y = multiply(plain, *flatten(factors)).astype(np.float32)
    if spec.formats.a.has_blocks:
        return y.astype(spec.out_dtype)
    for parts, form in zip((operands.a_scale, operands.b_scale), spec.formats, strict=False):
        (scale,), axes = parts, form.axes
        if not set(axes) <= set(spec.out):  # Each row needs its own expert's.
            scale, axes = groups_lib.spread(spec, operands.groups, multiply, scale, axes, y)
        y *= align_to(scale, axes, y, spec.out)
    if spec.ragged_m:
        y = groups_lib.zero_ungrouped(spec, operands.groups, y)
    return y.astype(spec.out_dtype)
