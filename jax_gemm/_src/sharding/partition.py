"""Splits a GEMM over the devices of a program.

XLA cannot see into an FFI call, and by itself would gather its operands onto every device. So we
split the call: `placement` chooses which mesh axes split which axes of the product, and `shard`
says what one device then computes. This module finds the shardings for the first, and runs the
second on each device.

On explicit axes the types hold the shardings, and a shard_map does the split while lowering. On
auto axes only XLA's partitioner knows them, and calls back while it compiles.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jax_gemm._src.core import compat
from jax_gemm._src.core.aliases import Aval, MeshShape, Shaped, Size, Split
from jax_gemm._src.core.axes import Axes, cast_like, partition_spec, splits_of
from jax_gemm._src.core.spec import GemmSpec, flatten
from jax_gemm._src.core.version import VERSION
from jax_gemm._src.sharding import device_grid, shard
from jax_gemm._src.sharding.placement import Layout, place

if TYPE_CHECKING:
    from jaxlib.mlir import ir

    Value = ir.Value[ir.Type]

Run = Callable[..., list[jax.Array]]

# The name of the metadata that marks the calls in a callback's program.
IN_CALLBACK = "jax_gemm_in_callback"


class Shares(NamedTuple):
    """How the devices share a call: their blocks of its tensors, and what each one computes."""

    operands: list[jax.P]
    results: list[jax.P]
    compute: Run


# Shares out a call, given the size of each mesh axis, the types of the operands and then of the
# results, and the mesh axes that split each of their axes.
Share = Callable[[MeshShape, Sequence[Shaped], Sequence[Sequence[Split]]], Shares]


class Callback(NamedTuple):
    """What XLA's partitioner needs to split a call."""

    share: Share
    rule: SdyShardingRule
    key: str  # All that `share` depends on.
    repeated: tuple[int, ...] = ()  # The operands of which the rule has a copy, after the others.


def specs(layouts: Sequence[Layout], all_axes: Sequence[Axes]) -> list[jax.P]:
    return [
        partition_spec(layout.get(label, ()) for label in axes)
        for layout, axes in zip(layouts, all_axes, strict=True)
    ]


def shares_of(
    spec: GemmSpec, mesh: MeshShape, types: Sequence[Shaped], splits: Sequence[Sequence[Split]]
) -> Shares:
    """With its first argument given, this is the `Share` of a GEMM."""
    placement = place(spec, mesh, types, splits)
    return Shares(
        specs(placement.operand_layouts(), flatten(spec.operand_axes)),
        specs(placement.result_layouts(), flatten(spec.result_axes)),
        functools.partial(shard.compute, placement),
    )


def explicit_mesh(types: Sequence[Aval]) -> AbstractMesh | None:
    """The mesh, if a shard_map can do the split: the types tell all of it, and no size is symbolic.

    JAX cannot resolve a symbolic size inside a shard_map.
    """
    meshes = (x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes)
    mesh: AbstractMesh | None = next(meshes, None)
    is_symbolic = any(jax.export.is_symbolic_dim(size) for x in types for size in x.shape)
    if mesh is None or mesh.auto_axes or mesh.size == 1 or is_symbolic:
        return None
    return mesh


def on_explicit_axes(
    share: Share, mesh: AbstractMesh, operands: Sequence[Aval], results: Sequence[Aval]
) -> Run:
    """Returns a function that computes a call in a shard_map over the mesh's explicit axes."""
    types = (*operands, *results)
    in_specs, out_specs, on_a_device = share(mesh.shape, types, list(map(splits_of, types)))

    def run(*flat: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            compute = jax.shard_map(
                on_a_device,
                in_specs=tuple(in_specs),
                out_specs=out_specs,
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )
            shards = compute(*jax.sharding.reshard(list(flat), in_specs))
            return list(map(cast_like, shards, results))

    return run


def _repeats_b(spec: GemmSpec) -> bool:
    """Whether the partitioned call gets a second copy of b, which it does not read.

    A bias gradient that sums b should be split like b. If it shared the product's axes in the
    sharding rule, it would follow a fully sharded weight's gradient, and be gathered again. So it
    shares the axes of that copy.
    """
    return spec.sum_of == "b" and spec.ragged is None


class _Partitioned(NamedTuple):
    """What `custom_partitioning` expects from its callback."""

    mesh: AbstractMesh
    compute: Run
    result_shardings: list[NamedSharding]
    operand_shardings: tuple[Sharding, ...]


def _partition(
    callback: Callback,
    count: int,
    metadata: dict[str, object],
    _mesh: object,
    operands: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
) -> _Partitioned:
    """XLA calls this once it has propagated shardings over the program's `count` devices.

    `metadata` is what the caller has set with `set_xla_metadata`.
    """
    read = len(operands) - len(callback.repeated)
    types = (*operands[:read], *results)
    tilings = [compat.tiling(x.sharding, len(x.shape), count) for x in types]
    grid, grid_splits = device_grid.find(count, tilings)
    names = tuple(f"jax_gemm_{axis}" for axis in range(len(grid)))
    splits = [[tuple(names[axis] for axis in split) for split in axes] for axes in grid_splits]
    mesh = AbstractMesh(grid, names)
    shares = callback.share(mesh.shape, types, splits)

    def compute(*flat: jax.Array) -> list[jax.Array]:
        # This runs during the caller's compilation, and must not see the caller's mesh.
        with (
            jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
            set_xla_metadata(**metadata, **{IN_CALLBACK: True}),
        ):
            return shares.compute(*flat[:read])

    inputs, outputs = ([NamedSharding(mesh, p) for p in side] for side in shares[:2])
    unread = (x.sharding for x in operands[read:])
    return _Partitioned(
        mesh, compute, result_shardings=outputs, operand_shardings=(*inputs, *unread)
    )


class Factors:
    """Names the factors of a sharding rule. XLA splits all axes alike that have the same factor.

    Where panels, words or blocks give a label several sizes, its axes share only their greatest
    common divisor. A longer axis is a compound of that and a factor of its own.
    """

    def __init__(self, padded: Axes, all_axes: Sequence[Axes], types: Sequence[Aval]) -> None:
        """`padded` are the labels that end inside a panel, a word or a block."""
        pairs = zip(all_axes, types, strict=True)
        tensors = [tuple(zip(axes, x.shape, strict=True)) for axes, x in pairs]
        self._padded, self._dimensions = padded, flatten(tensors)
        self.whole_axes: set[str] = set()  # The shared factors that are all of some axis.
        self.in_compounds: dict[str, Size] = {}  # With their sizes.
        # For each tensor, the factor of each axis.
        self.mappings = [[self._of_axis(*axis) for axis in tensor] for tensor in tensors]

    @property
    def sizes(self) -> dict[str, Any]:
        """JAX reads the other factors' sizes from the shapes, and refuses to be told them."""
        return {name: n for name, n in self.in_compounds.items() if name not in self.whole_axes}

    def _of_axis(self, label: int, size: Size) -> str | CompoundFactor:
        sizes = {n for other, n in self._dimensions if other == label}
        name, common = f"x{label}".replace("-", "_"), math.gcd(*sizes)
        if len(sizes) > 1 and (common == 1 or label in self._padded or 0 in sizes):
            return f"{name}_of_{size}"
        if size == common:
            self.whole_axes.add(name)
            return name
        self.in_compounds.update({name: common, f"{name}_in_{size}": size // common})
        return CompoundFactor(name, f"{name}_in_{size}")


def _rule(spec: GemmSpec, types: Sequence[Aval]) -> SdyShardingRule:
    """Tells XLA's propagation which axes of the operands and results, of these types, are one.

    The sizes of the groups are never split.
    """
    factors = Factors(spec.padded, flatten(spec.operand_axes) + flatten(spec.result_axes), types)
    count = len(flatten(spec.operand_axes))
    operands, results = factors.mappings[:count], factors.mappings[count:]
    summed = (f"x{label}" for label in spec.labels if label not in spec.out)
    if spec.ragged is not None:
        operands[-len(spec.ragged.operand_axes)][-1] = "sizes"
    if _repeats_b(spec):
        operands.append([f"copy{label}" for label in spec.b])
        results[-1] = [f"copy{label}" for label in spec.sum or ()]
    shared = factors.whole_axes | factors.in_compounds.keys()
    return SdyShardingRule(
        tuple(ArrayMapping(*mapping) for mapping in operands),
        tuple(ArrayMapping(*mapping) for mapping in results),
        reduction_factors=tuple(name for name in summed if name in shared),
        need_replication_factors=("sizes",) if spec.ragged else (),
        permutation_factors=(),
        **factors.sizes,
    )


def key_of(spec: GemmSpec) -> str:
    return str([getattr(spec, field.name) for field in dataclasses.fields(spec)])


def callback_of(spec: GemmSpec, types: Sequence[Aval]) -> Callback:
    """For a GEMM whose operands and results have these types."""
    share = functools.partial(shares_of, spec)
    return Callback(share, _rule(spec, types), key_of(spec), (1,) if _repeats_b(spec) else ())


def lower_on_auto_axes(
    ctx: mlir.LoweringRuleContext, callback: Callback, whole: Run, *operands: "Value"
) -> Sequence["Value"]:
    """Lowers a call to one that XLA's partitioner splits. `whole` computes it unsplit."""
    context = ctx.module_context.axis_context
    assert isinstance(context, mlir.ShardingContext)
    count, types = context.num_devices, cast(Sequence[Aval], (*ctx.avals_in, *ctx.avals_out))
    call = custom_partitioning(lambda *flat: whole(*flat[: len(operands)]))
    metadata = dict((ctx.jaxpr_eqn_ctx and ctx.jaxpr_eqn_ctx.xla_metadata) or {})
    call.def_partition(
        functools.partial(_partition, callback, count, metadata),
        decode_shardings=False,
        sharding_rule=callback.rule,
    )

    def run(*flat: jax.Array) -> list[jax.Array]:
        # The program holds only the callback's address, and users can strip even that from the key
        # of the persistent cache. So the key must get from elsewhere all that it depends on.
        with set_xla_metadata(jax_gemm=f"{VERSION} {callback.key}"):
            results = call(*flat, *(flat[i] for i in callback.repeated))
        return list(map(cast_like, results, types[len(operands) :]))

    # custom_partitioning wants the devices, and we only need their number. Really asking JAX for
    # them would limit a program to one mesh, and rule out lowering for an AbstractMesh.
    stand_ins = mlir.ShardingContext(count, (jax.local_devices()[0],) * count)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=stand_ins))
    results: Sequence[Value] = mlir.lower_fun(run, multiple_results=True)(ctx, *operands)
    return results
