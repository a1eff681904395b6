"""What one device computes of a GEMM that has been placed on a mesh.

The device multiplies its own blocks of a and b. If the placement splits K or the experts, that is
only a partial product, which the devices then add up. An activation of a partial sum would be
wrong, so the epilogue may have to wait for that sum, and then runs in plain JAX. Group sizes and
hints describe the whole product, and are first cut down to this device's share of it.

This code runs where every mesh axis is manual: in a shard_map, or in XLA's partitioner.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import Size, Split
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.spec import GemmSpec, Operands, Results, flatten
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.primitive.primitive import gemm, product
from jax_gemm._src.reference import encoded, epilogue
from jax_gemm._src.sharding.placement import Layout, Placement, mesh_axes

# The sizes of the groups, then the first group's first row if that is not 0.
Groups = tuple[jax.Array, ...]


def _shards(split: Split) -> int:
    return int(lax.axis_size(split)) if split else 1


def _index(split: Split) -> jax.Array | int:
    return lax.axis_index(split) if split else 0


def _own_groups(
    spec: GemmSpec, layout: Layout, groups: Groups, rows: Size
) -> tuple[GemmSpec, Groups]:
    """Keeps the groups that this device has, and cuts them to its `rows` rows."""
    ragged = spec.ragged
    assert ragged is not None
    by_rows, by_groups = (layout.get(label, ()) for label in (ragged.axis, ragged.group))
    if not by_rows + by_groups:
        return spec, groups
    count = groups[0].shape[-1] // _shards(by_groups)
    edges = groups_lib.bounds(groups, rows * _shards(by_rows))
    edges = lax.dynamic_slice_in_dim(edges, _index(by_groups) * count, count + 1, edges.ndim - 1)
    edges = jnp.clip(edges - _index(by_rows) * jnp.asarray(rows, np.int32), 0, rows)
    return spec.replace(ragged=ragged._replace(has_start=True)), (jnp.diff(edges), edges[..., 0])


def _own_hints(spec: GemmSpec, layout: Layout, sizes: dict[int, Size]) -> GemmSpec:
    """Sets the hints to the sizes of an average group on one device, whose axes have `sizes`."""
    ragged, config = spec.ragged, spec.config

    def own_share(hint: int | None, labels: Axes) -> int | None:
        if ragged is None or ragged.axis not in labels:
            return hint and -(-hint // _shards(mesh_axes(layout, labels)))
        # Groups are consecutive, so each boundary between two devices cuts only one of them.
        shards, groups = _shards(layout.get(ragged.axis, ())), sizes[ragged.group]
        rows = sizes[ragged.axis] * shards if hint is None else hint * groups
        return -(-rows // max(groups + shards - 1, 1))

    m = tuple(x for x in spec.a if x in spec.out and x not in spec.b)
    n = tuple(x for x in spec.b if x in spec.out and x not in spec.a)
    k = tuple(x for x in spec.a if x in spec.b and x not in spec.out)
    config = dataclasses.replace(
        config,
        avg_m=own_share(config.avg_m, m),
        avg_n=own_share(config.avg_n, n),
        avg_k=own_share(config.avg_k, k),
    )
    return spec.replace(config=config)


def _own_product(whole: GemmSpec, layout: Layout, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The product of this device's blocks, with its own groups and hints."""
    sizes = dict(zip(whole.a, operands.a[0].shape, strict=True))
    spec, groups = whole, operands.groups
    if whole.ragged is not None:
        sizes[whole.ragged.group] = groups[0].shape[-1]
        spec, groups = _own_groups(whole, layout, groups, sizes[whole.ragged.axis])
    return _own_hints(spec, layout, sizes), operands._replace(groups=groups)


def _add_up(placement: Placement, x: jax.Array) -> jax.Array:
    """Adds up the devices' partial products."""
    total = x
    if placement.scattered is not None:
        axis = placement.spec.out.index(placement.scattered)
        total = lax.psum_scatter(x, placement.reduced, scatter_dimension=axis, tiled=True)
    elif placement.reduced:
        total = lax.psum(x, placement.reduced)
    return total


def _in_result_dtypes(placement: Placement, results: Results) -> list[jax.Array]:
    """Adds up the devices' bias gradients, and rounds every result once."""
    spec = placement.spec
    sums = lax.psum(results.sum, placement.summed) if placement.summed else results.sum
    outputs = flatten((results.out, results.aux))
    return [x.astype(spec.out_dtype) for x in outputs] + [x.astype(spec.sum_dtype) for x in sums]


def compute(placement: Placement, *flat: jax.Array) -> list[jax.Array]:
    """Returns this device's blocks of the results, from its blocks of the operands."""
    whole = placement.spec.replace(out_sharding=None)
    operands = whole.operands(flat)
    if not placement.fused:
        whole, operands = encoded.quantize_rows(whole, operands, placement.over_k)
    spec, own = _own_product(whole, placement.product, operands)

    # Whatever the devices add up stays in the accumulator's dtype until they have done so.
    plain, parts = encoded.plain_products(spec, own)
    wide = plain.out_dtype
    spec = spec.replace(sum_dtype=wide) if placement.summed else spec
    if placement.fused:
        results = gemm(spec.replace(out_dtype=wide) if placement.over_k else spec, own)
        results = results._replace(out=tuple(_add_up(placement, x) for x in results.out))
    else:
        products = [_add_up(placement, product(plain, *part)) for part in parts]
        if whole.ragged is not None and whole.ragged_m:
            # The sum may have left this device with other rows than it multiplied.
            rows = products[0].shape[whole.out.index(whole.ragged.axis)]
            spec, groups = _own_groups(whole, placement.output, operands.groups, rows)
            own = operands._replace(groups=groups)
        results = epilogue.finish(spec, own, products, product)
    return _in_result_dtypes(placement, results)
