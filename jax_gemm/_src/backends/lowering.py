"""Lowers each GEMM as `choice.decide` has decided. It decides nothing itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gemm._src.backends import blas, choice, joint, joint_call, native, site
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.primitive.primitive import gemm_p
from jax_gemm._src.sharding import partition

# For each primitive with kernels: `decide(site, operand_types, result_types, **parameters)`.
DECIDERS: dict[Primitive, Callable[..., choice.Decision | joint_call.Joined]] = {
    gemm_p: choice.decide,
    blas.blas_p: blas.decide,
    joint.joint_p: joint_call.decide,
}


def _lower(
    primitive: Primitive,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    **params: Any,
) -> Any:
    """A `platform` of None stands for those without a library."""
    if platform is None:
        platforms = ctx.platforms or ctx.module_context.platforms
        platform = next(name for name in platforms if name not in native.LIBRARIES)
    # A joint call has no spec of its own, and is only ever split as its plain program.
    spec = params.get("spec")
    if spec and spec.config.backend is None:
        native.warn_if_missing(platform)
    here = site.while_lowering(ctx, platform)
    decision = DECIDERS[primitive](here, ctx.avals_in, ctx.avals_out, **params)

    def run(*flat: jax.Array) -> list[jax.Array]:
        return list(map(cast_like, decision.run(*flat), ctx.avals_out))

    if isinstance(decision, choice.Choice) and decision.is_split_by_callback:
        return partition.lower_on_auto_axes(ctx, params["spec"], run, *operands)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in DECIDERS:
    for _platform in (None, *native.LIBRARIES):
        _rule = functools.partial(_lower, _primitive, _platform)
        mlir.register_lowering(_primitive, _rule, platform=_platform)
