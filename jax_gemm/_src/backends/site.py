"""What the choice of a back end needs to know of the program around a call."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.interpreters import mlir

from jax_gemm._src.core.aliases import Aval


def _has_shardy() -> bool:
    """XLA's old partitioner would need other callbacks. From JAX 0.12.1 on, its flag is ignored."""
    return jax.__version_info__ >= (0, 12, 1) or bool(
        jax.config.values["jax_use_shardy_partitioner"]
    )


class Site(NamedTuple):
    platform: str
    # Whether there are several devices, and no shard_map has split the program over all of them.
    spans_devices: bool
    is_in_shard_map: bool
    is_exported: bool

    @property
    def may_call_back(self) -> bool:
        """Whether XLA's partitioner can ask us how to split the call.

        An exported program cannot hold a callback. Inside a shard_map that has left auto axes, XLA
        numbers the devices along those in a way that it does not tell a callback.
        """
        return _has_shardy() and not self.is_in_shard_map and not self.is_exported


def while_lowering(ctx: mlir.LoweringRuleContext, platform: str) -> Site:
    context = ctx.module_context.axis_context
    is_exported = ctx.module_context.lowering_parameters.for_export
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = (n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes)
        return Site(platform, any(n > 1 for n in sizes), True, is_exported)
    return Site(platform, context.num_devices > 1, False, is_exported)


def while_tracing(types: Sequence[Aval], platform: str) -> Site:
    """The site under `jit`, as far as the current mesh and a call's types tell."""
    meshes = (jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types))
    mesh = next((x for x in meshes if not x.empty), meshes[0])
    sizes = (n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
    return Site(platform, any(n > 1 for n in sizes), bool(mesh.manual_axes), is_exported=False)
