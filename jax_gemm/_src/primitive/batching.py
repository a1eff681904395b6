"""The vmap rule: the mapped axis gets a new label, and each operand stays where it lies."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import batching

from jax_gemm._src.core.aliases import AxisData
from jax_gemm._src.core.axes import Axes, inserted
from jax_gemm._src.core.formats import Formats, Role
from jax_gemm._src.core.spec import PARAMS, GemmSpec, Operands, Parts, Ragged, flatten
from jax_gemm._src.primitive.primitive import gemm, gemm_p, unfused

Dim = int | None


def to_front(axis_data: AxisData, parts: Parts, dims: Sequence[Dim]) -> Parts:
    return tuple(
        batching.bdim_at_front(x, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)
        for x, dim in zip(parts, dims, strict=True)
    )


def share_dim(axis_data: AxisData, parts: Parts, dims: Sequence[Dim]) -> tuple[Parts, Dim]:
    """Gate and up have the same axes, so they must be mapped along the same one."""
    if len(set(dims)) > 1:
        return to_front(axis_data, parts, dims), 0
    return parts, dims[0] if dims else None


def new_label(spec: GemmSpec) -> int:
    return max(spec.labels, default=0) + 1


def map_groups(
    spec: GemmSpec, axis_data: AxisData, groups: Parts, dims: Sequence[Dim]
) -> tuple[Ragged | None, Parts]:
    """The `ragged` field of the mapped spec, and the mapped group operands."""
    if spec.ragged is None or all(dim is None for dim in dims):
        return spec.ragged, groups
    sizes = (new_label(spec), *spec.ragged.sizes)
    return spec.ragged._replace(sizes=sizes), to_front(axis_data, groups, dims)


def map_product(
    spec: GemmSpec, axis_data: AxisData, a_dim: Dim, b_dim: Dim
) -> tuple[GemmSpec, int]:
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
        recipe=spec.recipe and spec.recipe._replace(mapped=(*spec.recipe.mapped, label)),
        per_example=spec.per_example or (spec.is_cotangent and None not in (a_dim, b_dim)),
    )
    return mapped, position


class _Mapped:
    """The operands of a call under vmap, and the dimension along which each of them is mapped."""

    def __init__(self, axis_data: AxisData, operands: Operands, dims: Operands) -> None:
        self.axis_data, self.operands, self.dims = axis_data, operands, dims

    def dims_of(self, *names: str) -> list[Dim]:
        return [dim for name in names for dim in getattr(self.dims, name)]

    def move_to_front(self, *names: str) -> None:
        """An operand that is not mapped is repeated."""
        for name in names:
            parts = to_front(self.axis_data, getattr(self.operands, name), self.dims_of(name))
            self.operands = self.operands._replace(**{name: parts})
            self.dims = self.dims._replace(**{name: (0,) * len(parts)})

    def shared_dim(self, name: str) -> Dim:
        parts, dim = share_dim(self.axis_data, getattr(self.operands, name), self.dims_of(name))
        self.operands = self.operands._replace(**{name: parts})
        return dim


# Each factor, with the formats whose parameters have one set of axes in a call.
_FACTORS: dict[Role, tuple[Role, ...]] = {"a": ("a",), "b": ("b", "out")}


def _map_formats(spec: GemmSpec, mapped: _Mapped) -> Formats:
    """Parameters are mapped along their first axis, and need a factor that is mapped too."""
    formats = spec.formats._asdict()
    for factor, roles in _FACTORS.items():
        params = [name for role in roles for name in PARAMS[role]]
        has_mapped_params = any(dim is not None for dim in mapped.dims_of(*params))
        if has_mapped_params:
            mapped.move_to_front(*params)
            formats |= {role: formats[role].with_leading_axis(new_label(spec)) for role in roles}
        last = len(getattr(spec, factor)) - spec.formats.of(factor).fixed_last_axes
        if any(has_mapped_params if dim is None else dim > last for dim in mapped.dims_of(factor)):
            mapped.move_to_front(factor)
    return Formats(**formats)


def _map_epilogue(spec: GemmSpec, mapped: _Mapped) -> dict[str, Axes]:
    """The axes of the operands that the epilogue reads."""
    return {
        name: inserted(axes, mapped.shared_dim(name), new_label(spec))
        for name in ("bias", "residual", "z")
        if (axes := getattr(spec, name)) is not None
    }


def batch(
    axis_data: AxisData, flat: Sequence[jax.Array], flat_dims: Sequence[Dim], *, spec: GemmSpec
) -> tuple[list[jax.Array], Sequence[Dim]]:
    if all(dim is None for dim in flat_dims):
        arrays = gemm_p.bind(*flat, spec=spec)
        return arrays, [None] * len(arrays)

    mapped = _Mapped(axis_data, spec.operands(flat), spec.operands(flat_dims))
    formats = _map_formats(spec, mapped)
    ragged, groups = map_groups(spec, axis_data, mapped.operands.groups, mapped.dims.groups)
    if ragged != spec.ragged:
        # Rows that are grouped in several ways are repeated. A weight has no rows, and stays.
        with_rows = ("a",) if spec.ragged_m else ("a", "b")
        mapped.move_to_front(*(name for name in with_rows if None in mapped.dims_of(name)))
    (a_dim,), b_dim = mapped.dims.a, mapped.dims.b[0]
    if (a_dim is None and b_dim is None) or len(set(mapped.dims.b)) > 1:
        # Staying fused would repeat an unmapped product, or copy a weight.
        arrays = jax.vmap(
            functools.partial(unfused, spec=spec),
            in_axes=tuple(flat_dims),
            spmd_axis_name=axis_data.spmd_name,
        )(*flat)
        return arrays, [0] * len(arrays)

    whole, out_dim = map_product(spec, axis_data, a_dim, b_dim)
    whole = whole.replace(ragged=ragged, formats=formats, **_map_epilogue(spec, mapped))
    sum_dim = None if spec.sum_of == "b" and b_dim is None else 0
    if spec.sum is not None:
        whole = whole.replace(sum=inserted(spec.sum, sum_dim, new_label(spec)))
    results = gemm(whole, mapped.operands._replace(groups=groups))
    dims = [out_dim] * len(results.out + results.aux) + [sum_dim] * len(results.sum)
    return flatten(results), dims


batching.fancy_primitive_batchers[gemm_p] = batch
