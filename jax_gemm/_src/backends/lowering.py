"""Chooses a back end for each GEMM, and lowers to it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_gemm._src.backends import dispatch, ffi, kernel_types
from jax_gemm._src.backends import native as native_lib
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.spec import GemmSpec, flatten
from jax_gemm._src.primitive.primitive import gemm_p, unfused
from jax_gemm._src.reference import encoded, grouped_lax, grouped_loop, reference
from jax_gemm._src.sharding import partition
from jax_gemm._src.sharding.partition import Run


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    kernel: str
    fused: tuple[str, ...]
    reason: str
    run: Run
    call: ffi.Call | None = None  # If `run` is just that.


def _on_xla(spec: GemmSpec, avals: Sequence[Any], platform: str, reason: str) -> Choice:
    # On a CPU, XLA fails at run time on some products of bfloat16 with a float32 result.
    widen = platform == "cpu" and not kernel_types.names_algorithm(spec)
    product = functools.partial(reference.lax_product, widen=widen)

    def run(*flat: jax.Array) -> list[jax.Array]:
        return flatten(reference.evaluate(spec, spec.operands(flat), product))

    kernel = "dot_general"
    if grouped_lax.serves(spec, avals, platform):
        grouped = functools.partial(grouped_lax.product, grouped_lax.kernel_dtype(spec, avals))
        product = functools.partial(product, grouped=grouped)
        kernel = grouped_lax.kernel(spec)
    elif spec.ragged is not None:
        kernel += f" in a loop, {grouped_loop.tile_rows(spec, avals)} rows a step"
    return Choice("xla", kernel, (), reason, run)


def _objection(
    library: native_lib.Library, spec: GemmSpec, avals: Sequence[Any], platform: str
) -> str:
    """Why a library cannot run a spec. This asks no driver and no device."""
    if library.platform != platform:
        return f"the program is for the {platform} platform"
    if library.module is None:
        return library.problem
    if objection := kernel_types.objection(spec, avals):
        return objection
    if len(spec.labels) > library.module.MAX_AXES:
        return f"it has {len(spec.labels)} axes, and the kernels take {library.module.MAX_AXES}"
    return ""


def _unsplit(spec: GemmSpec, avals: Sequence[Any], platform: str, choice: Choice) -> Choice:
    """Where we cannot split our call over the devices, XLA's dot at least gathers nothing."""
    if spec.config.backend is None and spec.ragged is None:
        return _on_xla(spec, avals, platform, "our call would gather its operands here")
    return choice


def native(
    library: native_lib.Library, spec: GemmSpec, call: ffi.Call, fused: tuple[str, ...]
) -> Choice:
    workspace, kernel = ffi.plan(library, call, spec.config.max_workspace)
    reason = "requested" if spec.config.backend else "native"
    run = functools.partial(ffi.run, library, call, workspace)
    return Choice(library.name, kernel, fused, reason, run, call)


def _product_alone(spec: GemmSpec, avals: Sequence[Any], platform: str, reason: str) -> Choice:
    plain, (operands, *_) = encoded.plain_products(spec, spec.operands(avals))
    run = functools.partial(unfused, spec=spec)
    return dataclasses.replace(choose(plain, operands, platform), reason=reason, run=run, call=None)


def _need_not_be_stored(spec: GemmSpec, avals: Sequence[Any]) -> bool:
    """Whether it is a gradient that is larger than what makes it, and is often summed at once.

    That goes for an outer product, which a loop adds up, for a gradient for each example, and for
    that of a softmax's result.
    """
    if not spec.is_cotangent or spec.ragged or spec.encoding or spec.derivative:
        return False
    sizes = spec.typical_sizes(avals)
    a, b, out = (math.prod(sizes[x] for x in axes) for axes in (spec.a, spec.b, spec.out))
    is_outer = all(sizes[x] == 1 for x in spec.a if x not in spec.out)
    return (is_outer or spec.per_example or spec.near_reduction == "out") and out > a + b


def choose(spec: GemmSpec, avals: Sequence[Any], platform: str) -> Choice:
    """The decision that lowering acts on and `explain` reports."""
    wanted = spec.config.backend
    if wanted == "xla":
        return _on_xla(spec, avals, platform, "requested")
    library = native_lib.LIBRARIES.get(wanted or platform)
    if library is None:
        return _on_xla(spec, avals, platform, f"there are no kernels for the {platform} platform")
    if objection := _objection(library, spec, avals, platform):
        if wanted is None:
            return _on_xla(spec, avals, platform, objection)
        raise ValueError(
            f"jax_gemm: Config(backend={wanted!r}) cannot run {avals[0].str_short()} @ "
            f"{avals[1].str_short()}: {objection.rstrip('.')}. With backend=None, XLA would."
        )
    if wanted is None and _need_not_be_stored(spec, avals):
        reason = "XLA can sum such gradients without storing each"
        return _on_xla(spec, avals, platform, reason)
    if spec.sum_of == "b" and 0 in avals[0].shape:
        reason = "an empty product does not read the operand that dbias sums"
        return _product_alone(spec, avals, platform, reason)
    if kernel_types.lacks_epilogue(spec, avals):
        return _product_alone(spec, avals, platform, "for this dtype, the epilogue runs in JAX")
    choice = native(library, spec, ffi.describe(library, spec, avals), spec.fused)
    return _unsplit(spec, avals, platform, choice) if partition.is_out_of_reach(avals) else choice


def splits_itself(spec: GemmSpec, choice: Choice) -> bool:
    """XLA can partition its own dots, but neither our calls nor what we build around groups."""
    return choice.backend == "xla" and spec.ragged is None


def dispatched(
    choice: Choice, ctx: mlir.LoweringRuleContext, spec: GemmSpec, avals: Sequence[Any]
) -> Run:
    """`choice.run`, such that a large CPU call does not hold up the caller's thread."""
    is_plain_call = choice.backend == "cpu" and choice.call is not None
    is_stored = ctx.module_context.lowering_parameters.for_export
    if not is_plain_call or is_stored or partition.spans_devices(ctx):
        return choice.run
    return functools.partial(choice.run, waits=dispatch.is_large(spec, avals))


def with_types(run: Run, types: Sequence[Any]) -> Run:
    return lambda *flat: list(map(cast_like, run(*flat), types))


def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, spec: GemmSpec
) -> Any:
    if platform is None:
        platforms = ctx.platforms or ctx.module_context.platforms
        platform = next(name for name in platforms if name not in native_lib.LIBRARIES)
    if spec.config.backend is None:
        native_lib.warn_if_missing(platform)
    avals: Sequence[Any] = ctx.avals_in
    choice = choose(spec, avals, platform)

    def run(*flat: jax.Array) -> list[jax.Array]:
        return list(map(cast_like, dispatched(choice, ctx, spec, avals)(*flat), ctx.avals_out))

    if partition.spans_devices(ctx) and any(0 in x.shape for x in avals):
        # There is nothing to multiply, and XLA cannot compile a shard_map over empty operands.
        choice = _on_xla(spec, avals, platform, "the product is empty")
    elif partition.spans_devices(ctx) and not splits_itself(spec, choice):
        if mesh := partition.explicit_mesh((*avals, *ctx.avals_out)):
            split = partition.on_explicit_axes(spec, mesh, avals, ctx.avals_out)
            return mlir.lower_fun(split, multiple_results=True)(ctx, *operands)
        if partition.may_call_back(ctx):
            return partition.lower_on_auto_axes(ctx, spec, run, *operands)
        choice = _unsplit(spec, avals, platform, choice)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _platform in (None, *native_lib.LIBRARIES):
    mlir.register_lowering(gemm_p, functools.partial(_lower, _platform), platform=_platform)
