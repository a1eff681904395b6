"""Lowers each GEMM as `choice.decide` has decided. It decides nothing itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gemm._src.backends import blas, choice, joint, joint_call, native, quantizing, site
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.primitive import tangents
from jax_gemm._src.primitive.primitive import gemm_p, tangent_p
from jax_gemm._src.primitive.quantize import quantize_p
from jax_gemm._src.sharding import partition

# It is called as `decide(site, operand_types, result_types, **parameters)`.
Decide = Callable[..., choice.Decision | joint_call.Joined]

DECIDERS: dict[Primitive, Decide] = {}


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

    if not isinstance(decision, joint_call.Joined) and decision.callback is not None:
        return partition.lower_on_auto_axes(ctx, decision.callback, run, *operands)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


def register(primitive: Primitive, decide: Decide) -> None:
    DECIDERS[primitive] = decide
    for platform in (None, *native.LIBRARIES):
        rule = functools.partial(_lower, primitive, platform)
        mlir.register_lowering(primitive, rule, platform=platform)


register(gemm_p, choice.decide)
register(blas.blas_p, blas.decide)
register(joint.joint_p, joint_call.decide)
register(quantize_p, quantizing.decide)
register(
    tangent_p, lambda *_, **params: choice.Nested(functools.partial(tangents.evaluate, **params))
)
