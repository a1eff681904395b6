"""The one plain-JAX definition of a GEMM.

With `lax_product` it is the XLA back end. With our own primitive as the product, it is what the
transformations fall back on when they cannot keep an epilogue fused.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core import activation as activation_lib
from jax_gemm._src.core.axes import (
    Axes,
    align,
    align_to,
    explicit_sharding,
    resharded_freely,
    select_sharding,
    sum_to,
    vary_alike,
)
from jax_gemm._src.core.spec import GemmSpec, Operands, Results, accumulator
from jax_gemm._src.operands import codec
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.operands.groups import Product
from jax_gemm._src.reference import encoded, grouped_loop


def common_dtype(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = a.dtype if a.dtype == b.dtype else accumulator(a.dtype, b.dtype)
    return a.astype(dtype), b.astype(dtype)


def _factors(spec: GemmSpec, a: jax.Array, b: jax.Array, widen: bool) -> tuple[Any, Any]:
    """The operands in a dtype that XLA multiplies."""
    # On a GPU, XLA fails on some products of integers with a float result.
    if widen or (a.dtype.kind in "iub" and (spec.out_dtype.kind == "f" or a.dtype != b.dtype)):
        a, b = a.astype(spec.out_dtype), b.astype(spec.out_dtype)
    return common_dtype(a, b)


def _grouped(spec: GemmSpec, product: Product, flat: Sequence[jax.Array]) -> Any:
    """Calls `product(spec, a, b, groups)` without explicit axes, unless a size is 0."""

    def run(*flat: jax.Array) -> Any:
        sizes = spec.sizes(flat)
        if 0 in sizes.values():
            return jnp.zeros([sizes[label] for label in spec.out], spec.out_dtype)
        a, b, *groups = vary_alike(flat)
        return product(spec.replace(out_sharding=None), a, b, tuple(groups))

    found = next(filter(None, (explicit_sharding(jax.typeof(x)) for x in flat)), None)
    # Explicit axes do not allow slices at traced positions.
    whole = spec.out_sharding or (found and found.update(spec=jax.P()))
    return resharded_freely(run, whole, *flat)


def lax_product(
    spec: GemmSpec, *flat: jax.Array, widen: bool = False, grouped: Product | None = None
) -> Any:
    """With `widen`, the operands are converted to the result's dtype first.

    `grouped(spec, a, b, groups)` takes the place of our loop over the groups.
    """
    operands = spec.operands(flat)
    if spec.encoding is not None:
        spec, operands = encoded.decode(spec, operands)
    (a,), (b,), groups = operands.a, operands.b, operands.groups
    if groups and grouped is not None:
        return _grouped(spec, grouped, (*_factors(spec, a, b, widen), *groups))
    if groups:
        tile = functools.partial(lax_product, widen=widen)
        return _grouped(spec, functools.partial(grouped_loop.product, tile), (a, b, *groups))
    if spec.is_cotangent and any(x not in spec.b for x in spec.out[-1:]):
        # In this order the result needs no transposing, which would keep XLA from fusing it.
        precision = spec.precision[::-1] if isinstance(spec.precision, tuple) else spec.precision
        spec, a, b = spec.replace(a=spec.b, b=spec.a, precision=precision), b, a
    sharding = spec.out_sharding and select_sharding(spec.out_sharding, spec.out, spec.dot_axes)
    product = lax.dot_general(
        *_factors(spec, a, b, widen),
        spec.dimension_numbers,
        precision=spec.precision,
        preferred_element_type=spec.out_dtype,
        out_sharding=sharding,
    )
    return align(product, spec.dot_axes, spec.out)


def slopes(activation: activation_lib.Fused, z: Sequence[jax.Array]) -> list[jax.Array]:
    """The derivative of `act(z)`, or of `act(gate) * up`, with respect to each part of z."""
    slope = activation_lib.slope(activation, z[0])
    return [slope] if len(z) == 1 else [slope * z[1], activation_lib.value(activation, z[0])]


def _kind(dtype: Any) -> int:
    """Integers, then floats, then complex numbers."""
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.inexact, jnp.complexfloating))


def evaluate(
    spec: GemmSpec,
    operands: Operands,
    product: Product,
    function: Callable[[jax.Array], jax.Array] | None = None,
) -> Results:
    """Computes a spec. A `function` takes the place of its activation."""
    spec, operands = encoded.quantize_rows(spec, operands)
    plain, parts = encoded.plain_products(spec, operands)
    products = [product(plain, *flat) for flat in parts]
    return finish(spec, operands, products, product, function)


def finish(
    spec: GemmSpec,
    operands: Operands,
    pre: list[jax.Array],
    product: Product,
    function: Callable[[jax.Array], jax.Array] | None = None,
) -> Results:
    """Applies the epilogue to the products, which have the accumulator's dtype."""

    def activate(parts: Sequence[jax.Array]) -> jax.Array:
        y = parts[0]
        if function is not None:
            y = function(y)
            if jnp.shape(y) != parts[0].shape:
                raise ValueError(
                    f"jax_gemm: the activation turns shape {parts[0].shape} into {jnp.shape(y)}, "
                    "and must keep it. For gating, pass jax_gemm.Gated weights."
                )
            if _kind(jnp.result_type(y)) > _kind(parts[0].dtype):
                raise TypeError(
                    f"jax_gemm: the activation turns {parts[0].dtype} into {jnp.result_type(y)}, "
                    "which the result cannot hold. Apply it to the result yourself, or for "
                    "integers pass preferred_element_type=jnp.float32."
                )
        elif spec.activation is not None:
            y = activation_lib.value(spec.activation, y)
        return y * parts[1] if spec.gated else y

    encoding, groups = spec.encoding, operands.groups
    scales = encoding is not None and encoding.is_integer and encoding.is_scaled
    dtype = accumulator(np.float32, spec.out_dtype) if scales else pre[0].dtype

    def aligned(x: jax.Array, axes: Axes) -> jax.Array:
        x = x.astype(dtype)
        if not set(axes) <= set(spec.out):
            x, axes = groups_lib.spread(spec, groups, product, x, axes, pre[0])
        return align_to(x, axes, pre[0], spec.out)

    bias, residual, z, requantize = (
        list(map(aligned, getattr(operands, name), getattr(spec.operand_axes, name)))
        for name in ("bias", "residual", "z", "requantize")
    )
    if scales:
        pre = encoded.scale_sums(spec, operands, pre, aligned)
        pre = [groups_lib.zero_ungrouped(spec, groups, part) if groups else part for part in pre]

    if spec.derivative and function is not None:
        out = jax.vjp(activate, z)[1](pre[0])[0]
    elif spec.derivative:
        out = [pre[0] * slope for slope in slopes(spec.activation, z)]
    else:
        if bias:
            pre = [part + offset for part, offset in zip(pre, bias, strict=True)]
        out = [activate(pre) + residual[0] if residual else activate(pre)]

    if encoding is not None and encoding.clamp is not None:
        out = [jnp.clip(codec.requantize(out[0], *requantize), *encoding.clamp)]
    if spec.ragged_m and (spec.nonlinear or function or residual):
        out = [groups_lib.zero_ungrouped(spec, groups, part) for part in out]

    sums = []
    if spec.sum is not None and groups:
        terms = operands.b[0].astype(dtype)
        sums = [groups_lib.collect(spec, groups, product, terms, spec.b, spec.sum)]
    elif spec.sum is not None:
        terms, term_axes = (out, spec.out) if spec.derivative else (operands.b, spec.b)
        sums = [sum_to(jnp.astype(term, dtype), term_axes, spec.sum) for term in terms]
    return Results(
        out=tuple(part.astype(spec.out_dtype) for part in out),
        aux=tuple(part.astype(spec.out_dtype) for part in pre if spec.aux),
        sum=tuple(part.astype(spec.sum_dtype) for part in sums),
    )
