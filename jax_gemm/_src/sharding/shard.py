"""What one device computes of a placed GEMM. It runs where every mesh axis is manual."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import Split
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.spec import GemmSpec, Parts, flatten
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.primitive.primitive import gemm, product
from jax_gemm._src.reference import encoded, epilogue
from jax_gemm._src.sharding.placement import Layout, Placement, mesh_axes


def _shards(split: Split) -> int:
    return int(lax.axis_size(split)) if split else 1


def _index(split: Split) -> Any:
    return lax.axis_index(split) if split else 0


def _own_groups(spec: GemmSpec, layout: Layout, groups: Parts, rows: Any) -> tuple[GemmSpec, Parts]:
    """This device's groups, cut to its rows, of which it has `rows`."""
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


def _own_hints(spec: GemmSpec, layout: Layout, sizes: dict[int, Any]) -> GemmSpec:
    """The sizes of an average group on one device."""
    hints: dict[str, Any] = {}
    ragged = spec.ragged
    for name, first, second, third in (
        ("avg_m", spec.a, spec.out, spec.b),
        ("avg_n", spec.b, spec.out, spec.a),
        ("avg_k", spec.a, spec.b, spec.out),
    ):
        labels: Axes = tuple(x for x in first if x in second and x not in third)
        hint = getattr(spec.config, name)
        if ragged is None or ragged.axis not in labels:
            hints[name] = hint and -(-hint // _shards(mesh_axes(layout, labels)))
            continue
        # Groups are consecutive, so each boundary between two devices cuts only one of them.
        shards, groups = _shards(layout.get(ragged.axis, ())), sizes[ragged.group]
        rows = sizes[ragged.axis] * shards if hint is None else hint * groups
        hints[name] = -(-rows // max(groups + shards - 1, 1))
    return spec.replace(config=dataclasses.replace(spec.config, **hints))


def _add_up(placement: Placement, x: jax.Array) -> Any:
    if placement.scattered is not None:
        axis = placement.spec.out.index(placement.scattered)
        return lax.psum_scatter(x, placement.reduced, scatter_dimension=axis, tiled=True)
    return lax.psum(x, placement.reduced) if placement.reduced else x


def compute(placement: Placement, *flat: jax.Array) -> list[jax.Array]:
    whole = placement.spec.replace(out_sharding=None)
    operands = whole.operands(flat)
    if not placement.fused:
        whole, operands = encoded.quantize_rows(whole, operands, placement.over_k)
    sizes = dict(zip(whole.a, operands.a[0].shape, strict=True))
    spec, groups = whole, operands.groups
    if whole.ragged is not None:
        sizes[whole.ragged.group] = groups[0].shape[-1]
        spec, groups = _own_groups(whole, placement.product, groups, sizes[whole.ragged.axis])
    spec = _own_hints(spec, placement.product, sizes)

    # No partial sum is narrowed.
    plain, parts = encoded.plain_products(spec, operands._replace(groups=groups))
    wide = plain.out_dtype
    spec = spec.replace(sum_dtype=wide) if placement.summed else spec
    if placement.fused:
        spec = spec.replace(out_dtype=wide) if placement.over_k else spec
        results = gemm(spec, operands._replace(groups=groups))
        results = results._replace(out=tuple(_add_up(placement, x) for x in results.out))
    else:
        products = [_add_up(placement, product(plain, *part)) for part in parts]
        if whole.ragged is not None and whole.ragged_m:
            rows = products[0].shape[whole.out.index(whole.ragged.axis)]
            spec, groups = _own_groups(whole, placement.output, operands.groups, rows)
        results = epilogue.finish(spec, operands._replace(groups=groups), products, product)
    sums = lax.psum(results.sum, placement.summed) if placement.summed else results.sum
    outputs = flatten((results.out, results.aux))
    return [x.astype(whole.out_dtype) for x in outputs] + [x.astype(whole.sum_dtype) for x in sums]
