"""The vmap rule: the mapped axis gets a new label, and each operand stays where it lies."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import batching

from jax_gemm._src.core.axes import Axes, inserted
from jax_gemm._src.core.spec import A_PARAMS, B_PARAMS, GemmSpec, Operands, Parts, flatten
from jax_gemm._src.primitive.primitive import gemm, gemm_p, unfused

Dim = int | None


def to_front(axis_data: Any, parts: Parts, dims: Sequence[Dim]) -> Parts:
    return tuple(
        batching.bdim_at_front(x, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)
        for x, dim in zip(parts, dims, strict=True)
    )


def share_dim(axis_data: Any, parts: Parts, dims: Sequence[Dim]) -> tuple[Parts, Dim]:
    """Gate and up have the same axes, so they must be mapped along the same one."""
    if len(set(dims)) > 1:
        return to_front(axis_data, parts, dims), 0
    return parts, dims[0] if dims else None


def new_label(spec: GemmSpec) -> int:
    return max(spec.labels, default=0) + 1


def map_groups(spec: GemmSpec, axis_data: Any, groups: Parts, dims: Sequence[Dim]) -> Any:
    """The `ragged` field of the mapped spec, and the mapped group operands."""
    if spec.ragged is None or all(dim is None for dim in dims):
        return spec.ragged, groups
    sizes = (new_label(spec), *spec.ragged.sizes)
    return spec.ragged._replace(sizes=sizes), to_front(axis_data, groups, dims)


def map_product(spec: GemmSpec, axis_data: Any, a_dim: Dim, b_dim: Dim) -> tuple[GemmSpec, int]:
    """Adds the mapped axis to a, b and out, and returns its position in out."""
    position = 0
    if b_dim is None:
        # Rows that keep their order merge into one M, and so share one pass over the weights.
        before = [spec.out.index(label) + 1 for label in spec.a[:a_dim] if label in spec.out]
        position = min(max(before, default=0), max(len(spec.out) - 1, 0))
    sharding: Any = spec.out_sharding
    if sharding is not None:
        partitions = [*sharding.spec.partitions, *[None] * len(spec.out)][: len(spec.out)]
        partitions.insert(position, axis_data.explicit_mesh_axis)
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    label = new_label(spec)
    mapped = spec.replace(
        a=inserted(spec.a, a_dim, label),
        b=inserted(spec.b, b_dim, label),
        out=inserted(spec.out, position, label),
        out_sharding=sharding,
        per_example=spec.per_example or (spec.is_cotangent and None not in (a_dim, b_dim)),
    )
    return mapped, position


def _map_encoding(spec: GemmSpec, axis_data: Any, operands: Operands, dims: Operands) -> Any:
    """The mapped encoding, and the operands and dimensions that go with it."""
    encoding: Any = spec.encoding
    # The kernels need these last axes to stay last.
    fixed = {"a": int(encoding.quantize_a), "b": 2 * bool(encoding.padding)}
    for side, names in (("a", A_PARAMS), ("b", B_PARAMS)):
        own, moved = getattr(dims, side), []
        if any(dim is not None for name in names for dim in getattr(dims, name)):
            axes = (new_label(spec), *getattr(encoding, f"{side}_axes"))
            encoding, moved = encoding._replace(**{f"{side}_axes": axes}), list(names)
        last = len(getattr(spec, side)) - fixed[side]
        if (moved and None in own) or any(dim is not None and dim > last for dim in own):
            moved.append(side)
        for name in moved:
            parts = to_front(axis_data, getattr(operands, name), getattr(dims, name))
            operands = operands._replace(**{name: parts})
            dims = dims._replace(**{name: (0,) * len(parts)})
    return encoding, operands, dims


def _batch(axis_data: Any, flat: Sequence[Any], flat_dims: Sequence[Dim], *, spec: GemmSpec) -> Any:
    if all(dim is None for dim in flat_dims):
        results = gemm_p.bind(*flat, spec=spec)
        return results, [None] * len(results)

    operands, dims = spec.operands(flat), spec.operands(flat_dims)
    encoding = spec.encoding
    if encoding is not None:
        encoding, operands, dims = _map_encoding(spec, axis_data, operands, dims)
    ragged, groups = map_groups(spec, axis_data, operands.groups, dims.groups)
    if ragged != spec.ragged:
        # Rows that are grouped in several ways are repeated. A weight has no rows, and stays.
        for name in ("a",) if spec.ragged_m else ("a", "b"):
            if None in (old := getattr(dims, name)):
                repeated = to_front(axis_data, getattr(operands, name), old)
                operands = operands._replace(**{name: repeated})
                dims = dims._replace(**{name: (0,) * len(old)})
    (a_dim,), b_dim = dims.a, dims.b[0]
    if (a_dim is None and b_dim is None) or len(set(dims.b)) > 1:
        # Staying fused would repeat an unmapped product, or copy a weight.
        results = jax.vmap(
            functools.partial(unfused, spec=spec),
            in_axes=tuple(flat_dims),
            spmd_axis_name=axis_data.spmd_name,
        )(*flat)
        return results, [0] * len(results)

    label = new_label(spec)
    mapped, out_dim = map_product(spec, axis_data, a_dim, b_dim)
    extras = {}
    for name in ("bias", "residual", "z"):
        extras[name], dim = share_dim(axis_data, getattr(operands, name), getattr(dims, name))
        axes: Axes | None = getattr(spec, name)
        if axes is not None:
            mapped = mapped.replace(**{name: inserted(axes, dim, label)})
    sum_dim = None if spec.sum_of == "b" and b_dim is None else 0
    if spec.sum is not None:
        mapped = mapped.replace(sum=inserted(spec.sum, sum_dim, label))

    mapped = mapped.replace(ragged=ragged, encoding=encoding)
    results = gemm(mapped, operands._replace(groups=groups, **extras))
    return flatten(results), [out_dim] * len(results.out + results.aux) + [sum_dim] * len(
        results.sum
    )


batching.fancy_primitive_batchers[gemm_p] = _batch
