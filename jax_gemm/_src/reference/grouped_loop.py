"""The XLA back end's grouped product: a loop over the tiles of rows that the groups really have.

It serves the platforms without a grouped kernel of their own. There lax.ragged_dot multiplies every
row with every group's weights, and lets one group's NaN reach the others.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.axes import Axes, align, positions, vary_alike
from jax_gemm._src.core.spec import GemmSpec, Parts
from jax_gemm._src.operands import groups as groups_lib

_MIN_TILE, _MAX_TILE = 16, 512


def tile_rows(spec: GemmSpec, operands: Sequence[Shaped]) -> int:
    """The power of two that holds an average group. Each tile reads its group's weights once."""
    assert spec.ragged is not None
    average = spec.config.avg_m if spec.ragged_m else spec.config.avg_k
    if average is None:
        sizes = spec.sizes(operands)
        rows, groups = sizes[spec.ragged.axis], sizes[spec.ragged.group]
        is_symbolic = any(map(jax.export.is_symbolic_dim, (rows, groups)))
        average = _MAX_TILE // 4 if is_symbolic else rows // max(groups, 1)
    return min(max(1 << (average - 1).bit_length(), _MIN_TILE), _MAX_TILE)


def product(
    dense: groups_lib.Product, spec: GemmSpec, a: jax.Array, b: jax.Array, groups: Parts
) -> jax.Array:
    """`dense` computes each tile. No size is 0."""
    ragged = spec.ragged
    assert ragged is not None
    sizes = spec.sizes((a, b, *groups))
    out = jnp.zeros([sizes[label] for label in spec.out], spec.out_dtype)
    rows = sizes[ragged.axis]
    tile = jax.core.min_dim(rows, tile_rows(spec, (a, b, *groups)))
    edges = groups_lib.bounds(groups, rows)
    begins, ends = edges[..., :-1].ravel(), edges[..., 1:].ravel()
    tiles = -((begins - ends) // tile)
    tile_ends = jnp.cumsum(tiles, dtype=np.int32)
    one_group = spec.without(ragged.sizes)

    def visit(i: jax.Array, out: jax.Array) -> jax.Array:
        cell = jnp.sum(tile_ends <= i, dtype=np.int32)
        first = begins[cell] + (i - tile_ends[cell] + tiles[cell]) * tile
        corner = dict(zip(ragged.sizes, jnp.unravel_index(cell, groups[0].shape), strict=True))
        corner[ragged.axis] = jnp.minimum(first, rows - tile)
        extents = {**sizes, **dict.fromkeys(ragged.sizes, 1), ragged.axis: tile}
        row = corner[ragged.axis] + jnp.arange(tile, dtype=np.int32)
        inside = (first <= row) & (row < ends[cell])

        def starts(axes: Axes) -> list[jax.Array]:
            return [jnp.asarray(corner.get(label, 0), np.int32) for label in axes]

        def cut(x: jax.Array, axes: Axes) -> jax.Array:
            return lax.dynamic_slice(x, starts(axes), [extents[label] for label in axes])

        def masked(x: jax.Array, axes: Axes, otherwise: jax.Array) -> jax.Array:
            return jnp.where(align(inside, (ragged.axis,), axes), x, otherwise)

        def operand(x: jax.Array, axes: Axes) -> jax.Array:
            x = cut(x, axes)
            x = x if spec.ragged_m else masked(x, axes, jnp.zeros_like(x))
            return lax.squeeze(x, positions(axes, tuple(set(axes) & set(ragged.sizes))))

        old = cut(out, spec.out)
        new = dense(one_group, operand(a, spec.a), operand(b, spec.b)).reshape(old.shape)
        new = masked(new, spec.out, old) if spec.ragged_m else old + new
        return lax.dynamic_update_slice(out, new, starts(spec.out))

    filled: jax.Array = lax.fori_loop(np.int32(0), tile_ends[-1], visit, vary_alike([out, a])[0])
    return filled
