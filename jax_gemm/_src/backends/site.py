"""What the choice of a back end needs to know of the program around a call."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
from jax.interpreters import mlir

from jax_gemm._src.core.aliases import Aval, MeshAxis, MeshShape


def _has_shardy() -> bool:
    """XLA's old partitioner would need other callbacks. From JAX 0.12.1 on, its flag is ignored."""
    is_ignored = jax.__version_info__ >= (0, 12, 1)
    return is_ignored or bool(jax.config.values["jax_use_shardy_partitioner"])


class Site(NamedTuple):
    platform: str
    # Whether there are several devices, and no shard_map has split the program over all of them.
    spans_devices: bool
    is_in_shard_map: bool
    is_exported: bool
    device_kind: str = ""  # Such as "NVIDIA H200", where it is known.
    metadata: frozenset[str] = frozenset()  # The names that `set_xla_metadata` has given the call.

    @property
    def may_call_back(self) -> bool:
        """Whether XLA's partitioner can ask us how to split the call.

        An exported program cannot hold a callback. Inside a shard_map that has left auto axes, XLA
        numbers the devices along those in a way that it does not tell a callback.
        """
        return _has_shardy() and not self.is_in_shard_map and not self.is_exported


def _spans_devices(mesh_shape: MeshShape, manual_axes: Collection[MeshAxis]) -> bool:
    return any(size > 1 for axis, size in mesh_shape.items() if axis not in manual_axes)


def _device_kind(ctx: mlir.LoweringRuleContext) -> str:
    """All the processes of a program must lower it alike, so none looks at a device of its own."""
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return str(device.device_kind)
    backend = ctx.module_context.backend
    if backend is None or ctx.module_context.lowering_parameters.for_export:
        return ""
    return str(backend.devices()[0].device_kind)


def while_lowering(ctx: mlir.LoweringRuleContext, platform: str) -> Site:
    context = ctx.module_context.axis_context
    is_exported = ctx.module_context.lowering_parameters.for_export
    if isinstance(context, mlir.SPMDAxisContext):
        spans, is_in_shard_map = _spans_devices(context.mesh.shape, context.manual_axes), True
    else:
        spans, is_in_shard_map = context.num_devices > 1, False
    metadata = (ctx.jaxpr_eqn_ctx and ctx.jaxpr_eqn_ctx.xla_metadata) or {}
    device_kind = _device_kind(ctx)
    return Site(platform, spans, is_in_shard_map, is_exported, device_kind, frozenset(metadata))


def visible_mesh(types: Sequence[Aval]) -> jax.sharding.AbstractMesh:
    """The current mesh, or else that of the first of these types that has one."""
    meshes = (jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types))
    return next((x for x in meshes if not x.empty), meshes[0])


def while_tracing(types: Sequence[Aval], platform: str) -> Site:
    """The site under `jit`, as far as the current mesh and a call's types tell."""
    mesh = visible_mesh(types)
    spans = _spans_devices(mesh.shape, mesh.manual_axes)
    return Site(platform, spans, bool(mesh.manual_axes), is_exported=False)
