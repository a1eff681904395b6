"""The one plain-JAX definition of a GEMM.

With `lax_product` it is the XLA back end. With our own primitive as the product, it is what the
transformations fall back on when they cannot keep an epilogue fused.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.axes import (
    align,
    explicit_sharding,
    resharded_freely,
    select_sharding,
    vary_alike,
)
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.spec import GemmSpec, Operands, Results
from jax_gemm._src.operands.groups import Product
from jax_gemm._src.reference import encoded, epilogue, grouped_loop, scaled


def common_dtype(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = a.dtype if a.dtype == b.dtype else accumulator(a.dtype, b.dtype)
    return a.astype(dtype), b.astype(dtype)


def _factors(
    spec: GemmSpec, a: jax.Array, b: jax.Array, widen: bool
) -> tuple[jax.Array, jax.Array]:
    """The operands in a dtype that XLA multiplies."""
    # On a GPU, XLA fails on some products of integers with a float result.
    if widen or (a.dtype.kind in "iub" and (spec.out_dtype.kind == "f" or a.dtype != b.dtype)):
        a, b = a.astype(spec.out_dtype), b.astype(spec.out_dtype)
    return common_dtype(a, b)


def _grouped(spec: GemmSpec, product: Product, flat: Sequence[jax.Array]) -> jax.Array:
    """Calls `product(spec, a, b, groups)` without explicit axes, unless a size is 0."""

    def run(*flat: jax.Array) -> jax.Array:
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
) -> jax.Array:
    """With `widen`, the operands are converted to the result's dtype first.

    `grouped(spec, a, b, groups)` takes the place of our loop over the groups.
    """
    if spec.recipe is not None:
        plain = functools.partial(lax_product, widen=widen, grouped=grouped)
        return scaled.product(plain, spec, *flat, keeps_integers=grouped is None)
    operands = spec.operands(flat)
    if spec.is_encoded:
        spec, operands = encoded.decode(*encoded.round_blocks(spec, operands))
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


def evaluate(
    spec: GemmSpec,
    operands: Operands,
    product: Product,
    function: Unfused | None = None,
) -> Results:
    """Computes a spec. A `function` takes the place of its activation."""
    spec, operands = encoded.quantize_rows(spec, operands)
    plain, parts = encoded.plain_products(spec, operands)
    products = [product(plain, *flat) for flat in parts]
    return epilogue.finish(spec, operands, products, product, function)
