"""The rows of each group, in plain JAX, and the two maps between groups and rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import Size
from jax_gemm._src.core.axes import (
    Axes,
    align_to,
    explicit_sharding,
    select,
    select_sharding,
    sum_to,
)
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.spec import GemmSpec, Parts

MAX_ROWS = 2**31 - 1

# Computes a spec that has no epilogue, from its operands in order.
Product = Callable[..., jax.Array]

_EXACT = (lax.Precision.HIGHEST,) * 2


def bounds(groups: Parts, rows: Size) -> jax.Array:
    """`[..., G + 1]`: the first row of each group, and the end of the last."""
    sizes, *start = groups
    # Unlike new zeros, an empty sum is sharded like the sizes.
    first = start[0] if start else sizes[..., :0].sum(-1, sizes.dtype)
    steps = jnp.clip(jnp.concatenate([first[..., None], sizes], -1), 0, rows).astype(np.uint32)
    # The sum reaches `rows` before it can wrap around, and the running maximum keeps it there.
    ends = jnp.minimum(jnp.cumsum(steps, -1, np.uint32), jnp.asarray(rows, np.uint32))
    return lax.cummax(ends, ends.ndim - 1).astype(np.int32)


def window(sizes: jax.Array, offset: jax.Array, count: Size, rows: Size) -> Parts:
    """The group operands of `count` groups from `offset` on. Those that `sizes` lacks are empty."""
    total = sizes.shape[-1]
    wanted = jnp.clip(offset, -count, total) + jnp.arange(count + 1, dtype=np.int32)
    edges = bounds((sizes,), rows)[..., jnp.clip(wanted, 0, total)]
    return jnp.diff(edges), edges[..., 0]


def grouped_rows(groups: Parts, rows: Size) -> jax.Array:
    """`[..., rows]`: whether each row belongs to a group."""
    edges = bounds(groups, rows)
    row = lax.expand_dims(jnp.arange(rows, dtype=np.int32), range(edges.ndim - 1))
    return (edges[..., :1] <= row) & (row < edges[..., -1:])


def zero_ungrouped(spec: GemmSpec, groups: Parts, y: jax.Array) -> jax.Array:
    """Zeroes the rows of a ragged-M result that belong to no group, whatever they hold."""
    assert spec.ragged is not None
    grouped = grouped_rows(groups, y.shape[spec.out.index(spec.ragged.axis)])
    return jnp.where(align_to(grouped, spec.ragged.rows, y, spec.out), y, 0)


# Both maps are products with a vector of ones. They therefore run on our kernels, keep the groups
# apart, and sum in a fixed order, which a scatter on a GPU does not.
def _times_ones(
    spec: GemmSpec,
    groups: Parts,
    product: Product,
    ones: jax.Array,
    x: jax.Array,
    **changes: object,
) -> jax.Array:
    assert spec.ragged is not None
    config = Config(spec.config.backend, sm_count=spec.config.sm_count)
    plain = spec.product(a=spec.ragged.rows, precision=_EXACT, config=config, out_dtype=x.dtype)
    return product(plain.replace(recipe=None, **changes), ones, x, *groups)


def spread(
    spec: GemmSpec, groups: Parts, product: Product, x: jax.Array, axes: Axes, like: jax.Array
) -> tuple[jax.Array, Axes]:
    """Gives each row its group's entry of x, or 0. `like` has the type of the spec's result."""
    assert spec.ragged is not None
    out = tuple(label for label in spec.out if label in axes + spec.ragged.rows)
    sharding = explicit_sharding(jax.typeof(like))
    sharding = sharding and select_sharding(sharding, spec.out, out)
    ones = jnp.ones(select(like.shape, spec.out, spec.ragged.rows), x.dtype)
    return _times_ones(spec, groups, product, ones, x, b=axes, out=out, out_sharding=sharding), out


def collect(
    spec: GemmSpec, groups: Parts, product: Product, x: jax.Array, axes: Axes, kept: Axes
) -> jax.Array:
    """The transpose of `spread`: sums each group's rows of x, and any other axis not kept."""
    ragged = spec.ragged
    assert ragged is not None
    out = (ragged.group, *(label for label in axes if label in kept or label not in ragged.rows))
    sharding = explicit_sharding(jax.typeof(x))
    sharding = sharding and select_sharding(sharding, axes, out)
    ones = jnp.ones(select(x.shape, axes, ragged.rows), x.dtype)
    sums = _times_ones(spec, groups, product, ones, x, b=axes, out=out, out_sharding=sharding)
    return sum_to(sums, out, kept)
