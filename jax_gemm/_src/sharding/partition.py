"""Splits a GEMM over the devices of a program.

On explicit axes the types hold the shardings, and a shard_map does it while lowering. On auto axes
only XLA's partitioner knows them, and calls back while it compiles.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_gemm._src.core import compat
from jax_gemm._src.core.axes import cast_like, partition_spec, splits_of
from jax_gemm._src.core.spec import GemmSpec, flatten
from jax_gemm._src.core.version import VERSION
from jax_gemm._src.sharding import device_grid, shard
from jax_gemm._src.sharding.placement import Placement, place

Run = Callable[..., list[jax.Array]]


def _specs(placement: Placement) -> tuple[list[Any], list[Any]]:
    spec = placement.spec
    operands, results = (
        [
            partition_spec(layout.get(label, ()) for label in axes)
            for layout, axes in zip(layouts, flatten(all_axes), strict=True)
        ]
        for layouts, all_axes in (
            (placement.operand_layouts(), spec.operand_axes),
            (placement.result_layouts(), spec.result_axes),
        )
    )
    return operands, results


def explicit_mesh(types: Sequence[Any]) -> Any:
    """The mesh, if a shard_map can do the split: the types tell all of it, and no size is symbolic.

    JAX cannot resolve a symbolic size inside a shard_map.
    """
    mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)
    is_symbolic = any(jax.export.is_symbolic_dim(size) for x in types for size in x.shape)
    if mesh is None or mesh.auto_axes or mesh.size == 1 or is_symbolic:
        return None
    return mesh


def on_explicit_axes(
    spec: GemmSpec, mesh: Any, operands: Sequence[Any], results: Sequence[Any]
) -> Run:
    types = (*operands, *results)
    placement = place(spec, mesh.shape, types, list(map(splits_of, types)))
    in_specs, out_specs = _specs(placement)

    def run(*flat: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            compute = jax.shard_map(
                functools.partial(shard.compute, placement),
                in_specs=tuple(in_specs),
                out_specs=out_specs,
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )
            shards = compute(*jax.sharding.reshard(list(flat), in_specs))
            return list(map(cast_like, shards, results))

    return run


def _repeats_b(spec: GemmSpec) -> bool:
    """A sum of b should be split like b. If it shared the product's axes, it would follow a fully
    sharded weight's gradient, and be gathered again. So it shares those of an unread copy of b."""
    return spec.sum_of == "b" and spec.ragged is None


def _partition(spec: GemmSpec, count: int, _: Any, operands: Any, results: Any) -> Any:
    read = len(operands) - _repeats_b(spec)
    types = (*operands[:read], *results)
    tilings = [compat.tiling(x.sharding, len(x.shape), count) for x in types]
    grid, splits = device_grid.find(count, tilings)
    names = tuple(f"jax_gemm_{axis}" for axis in range(len(grid)))
    splits = [[tuple(names[axis] for axis in split) for split in axes] for axes in splits]
    mesh = AbstractMesh(grid, names)
    placement = place(spec, mesh.shape, types, splits)

    def compute(*flat: jax.Array) -> list[jax.Array]:
        # This runs during the caller's compilation, and must not see the caller's mesh.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return shard.compute(placement, *flat[:read])

    in_specs, out_specs = ([NamedSharding(mesh, p) for p in specs] for specs in _specs(placement))
    return mesh, compute, out_specs, (*in_specs, *(x.sharding for x in operands[read:]))


def _rule(spec: GemmSpec, types: Sequence[Any]) -> SdyShardingRule:
    """Tells XLA's propagation which axes are one. The sizes of the groups are never split.

    `types` are those of the operands and results. Where panels, words or blocks give a label
    several sizes, the axes share only their greatest common factor.
    """
    all_axes = flatten(spec.operand_axes) + flatten(spec.result_axes)
    dims = [list(zip(axes, x.shape, strict=True)) for axes, x in zip(all_axes, types, strict=True)]
    compound: dict[str, Any] = {}
    plain = set()

    def factor(label: int, size: int) -> Any:
        sizes = {n for dim in dims for other, n in dim if other == label}
        name, common = f"x{label}".replace("-", "_"), math.gcd(*sizes)
        if len(sizes) > 1 and (common == 1 or label in spec.padded or 0 in sizes):
            return f"{name}_of_{size}"
        if size == common:
            plain.add(name)
            return name
        compound.update({name: common, f"{name}_in_{size}": size // common})
        return CompoundFactor(name, f"{name}_in_{size}")

    factors = [[factor(*pair) for pair in dim] for dim in dims]
    count = len(flatten(spec.operand_axes))
    operands, results = factors[:count], factors[count:]
    summed = (f"x{label}" for label in spec.labels if label not in spec.out)
    if spec.ragged is not None:
        operands[-len(spec.ragged.operand_axes)][-1] = "sizes"
    if _repeats_b(spec):
        operands.append([f"copy{label}" for label in spec.b])
        results[-1] = [f"copy{label}" for label in spec.sum or ()]
    return SdyShardingRule(
        tuple(ArrayMapping(*factors) for factors in operands),
        tuple(ArrayMapping(*factors) for factors in results),
        reduction_factors=tuple(name for name in summed if name in plain | compound.keys()),
        need_replication_factors=("sizes",) if spec.ragged else (),
        **{name: size for name, size in compound.items() if name not in plain},
    )


def lower_on_auto_axes(
    ctx: mlir.LoweringRuleContext, spec: GemmSpec, whole: Run, *operands: Any
) -> Any:
    """`whole` computes the GEMM on one device."""
    context: Any = ctx.module_context.axis_context
    count = context.num_devices
    call = custom_partitioning(lambda *flat: whole(*flat[: len(operands)]))
    call.def_partition(
        functools.partial(_partition, spec, count),
        decode_shardings=False,
        sharding_rule=_rule(spec, (*ctx.avals_in, *ctx.avals_out)),
    )
    # The program holds only the callback's address, and users can strip even that from the key of
    # the persistent cache. So the key must get from elsewhere all that the callback depends on.
    fields = [getattr(spec, field.name) for field in dataclasses.fields(spec)]

    def run(*flat: jax.Array) -> list[jax.Array]:
        with set_xla_metadata(jax_gemm=f"{VERSION} {fields}"):
            results = call(*flat, *flat[1:2] * _repeats_b(spec))
        return list(map(cast_like, results, ctx.avals_out))

    # custom_partitioning wants the devices, and we only need their number. Really asking JAX for
    # them would limit a program to one mesh, and rule out lowering for an AbstractMesh.
    stand_ins = mlir.ShardingContext(count, (jax.local_devices()[0],) * count)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=stand_ins))
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)
