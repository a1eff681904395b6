"""Decides how each GEMM runs. Lowering acts on the decision, and `explain` reports it.

There are two steps. The first picks a back end as if there were one device: our kernels, unless the
caller asks for XLA, no kernel takes the dtypes, or XLA would do better. The second fits that to a
program that spans several devices. Neither needs a driver or a device, so a program can be lowered
and explained for a platform that is not present. A GPU that is present may get more workspace.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax

from jax_gemm._src.backends import dispatch, ffi, kernel_types, latency, repack
from jax_gemm._src.backends.native import LIBRARIES, Library
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.axes import explicit_sharding, freely
from jax_gemm._src.core.jaxprs import types_of
from jax_gemm._src.core.spec import GemmSpec, flatten
from jax_gemm._src.primitive import quantize
from jax_gemm._src.primitive.primitive import gemm, gemm_p, product, result_types, unfused
from jax_gemm._src.reference import encoded, grouped_lax, grouped_loop, reference, scaled
from jax_gemm._src.sharding import partition
from jax_gemm._src.sharding.partition import Run


@dataclasses.dataclass(frozen=True)
class Choice:
    """The call runs on this back end. The first four fields are for `explain`."""

    backend: str
    kernel: str
    fused: tuple[str, ...]
    reason: str
    run: Run
    call: ffi.Call | None = None  # If `run` is just that.
    # If XLA's partitioner calls back to have it split. `run` then computes it unsplit.
    callback: partition.Callback | None = None


@dataclasses.dataclass(frozen=True)
class Nested:
    """The call is made of other calls, each of which gets a decision of its own."""

    run: Run
    # The mesh under which `run` must be traced, if any.
    mesh: jax.sharding.AbstractMesh | None = None
    callback: partition.Callback | None = None  # As in a Choice.


Decision = Choice | Nested


def _on_xla(spec: GemmSpec, avals: Sequence[Aval], platform: str, reason: str) -> Choice:
    # On a CPU, XLA fails at run time on some products of bfloat16 with a float32 result.
    widen = platform == "cpu" and not kernel_types.names_algorithm(spec)
    multiply = functools.partial(reference.lax_product, widen=widen)

    def run(*flat: jax.Array) -> list[jax.Array]:
        return flatten(reference.evaluate(spec, spec.operands(flat), multiply))

    kernel = "dot_general"
    if grouped_lax.serves(spec, avals, platform):
        grouped = functools.partial(grouped_lax.product, grouped_lax.kernel_dtype(spec, avals))
        multiply = functools.partial(multiply, grouped=grouped)
        kernel = grouped_lax.kernel(spec)
    elif spec.ragged is not None:
        kernel += f" in a loop, {grouped_loop.tile_rows(spec, avals)} rows a step"
    return Choice("xla", kernel, (), reason, run)


def on_kernels(library: Library, spec: GemmSpec, call: ffi.Call, fused: tuple[str, ...]) -> Choice:
    workspace, kernel = ffi.plan(library, call, spec.config.max_workspace)
    reason = "requested" if spec.config.backend else "native"
    run = functools.partial(ffi.run, library, call, workspace)
    return Choice(library.name, kernel, fused, reason, run, call)


def _product_alone(spec: GemmSpec, avals: Sequence[Aval], platform: str, reason: str) -> Choice:
    """The product runs on our kernels, and the epilogue in JAX."""
    plain, (operands, *_) = encoded.plain_products(spec, spec.operands(avals))
    choice = on_one_device(plain, operands, platform)
    run = functools.partial(unfused, spec=spec)
    return dataclasses.replace(choice, reason=reason, run=run, call=None)


def _restated(
    restate: Callable[..., list[jax.Array]],
    spec: GemmSpec,
    avals: Sequence[Aval],
    platform: str,
    reason: str = "",
) -> Choice:
    """The call runs as `restate(spec, *operands)`, whose first call stands for it in `explain`."""
    run = functools.partial(restate, spec.replace(out_sharding=None))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals))
    inner = next(x for x in jaxpr.eqns if x.primitive is gemm_p)
    choice = on_one_device(inner.params["spec"], types_of(inner.invars), platform)
    run = functools.partial(freely, run, result_types(*avals, spec=spec))
    return dataclasses.replace(choice, reason=reason or choice.reason, run=run, call=None)


def _on_decoded(spec: GemmSpec, *flat: jax.Array) -> list[jax.Array]:
    return flatten(gemm(*encoded.decode(spec, spec.operands(flat))))


def _in_16_bits(spec: GemmSpec, *flat: jax.Array) -> list[jax.Array]:
    operands = spec.operands(flat)
    if spec.formats.a.has_blocks:
        return flatten(gemm(*scaled.widened(spec, operands)))
    return flatten(reference.evaluate(spec, operands, functools.partial(scaled.product, product)))


def _why_16_bits(spec: GemmSpec, avals: Sequence[Aval]) -> str:
    """Why no library can multiply the values of a recipe as they are, or else nothing."""
    if scaled.overflows_int32(spec, avals):
        return "so long a sum could overflow int32"
    sizes = spec.sizes(avals)
    if spec.formats.a.has_blocks and jax.export.is_symbolic_dim(sizes[spec.summed[-1]]):
        return "the number of their blocks is symbolic"
    if spec.ragged and not spec.ragged_m and any(sizes[x] != 1 for x in spec.summed[:-1]):
        return "the kernels take no further sum beside a ragged one"
    return ""


def _why_not_on_gpu(library: Library, spec: GemmSpec, avals: Sequence[Aval]) -> str:
    """Why the GPU's tensor cores would not get this call's 8-bit values, or else nothing."""
    is_plain = not (spec.ragged or spec.derivative or spec.formats.a.has_blocks)
    if avals[0].dtype.name == "int8":
        return "" if is_plain else "no CUDA route multiplies groups of int8"
    capability = ffi.gpu_capability()
    if capability is None:
        return "" if is_plain else "the GPU is not known"
    call = ffi.describe(library, spec, avals)
    if ffi.ask(library, "multiplies_fp8", call, spec.config.max_workspace, capability):
        return ""
    return f"sm_{capability} has no route for fp8 with these scales and sizes"


def _for_recipe(
    library: Library, spec: GemmSpec, avals: Sequence[Aval], platform: str
) -> Choice | None:
    """The choice for a product of a recipe's values, unless the kernels take it as it is."""
    why = _why_16_bits(spec, avals)
    if not why and len(spec.summed) > 1:
        return _restated(quantize.with_one_sum, spec, avals, platform)
    if not why and library.name == "cuda" and _why_not_on_gpu(library, spec, avals):
        plain, (operands, *_) = encoded.plain_products(spec, spec.operands(avals))
        if not (why := _why_not_on_gpu(library, plain, operands)):
            return _product_alone(spec, avals, platform, "on this GPU, the epilogue runs in JAX")
    if not why:
        return None
    reason = f"its 8-bit values are multiplied in 16 bits, because {why}"
    return _restated(_in_16_bits, spec, avals, platform, reason)


def _objection(library: Library, spec: GemmSpec, avals: Sequence[Aval], platform: str) -> str:
    """Why a library cannot run a spec, or else nothing."""
    if library.platform != platform:
        return f"the program is for the {platform} platform"
    if library.problem:
        return library.problem
    if objection := kernel_types.objection(spec, avals):
        return objection
    if repack.is_needed(spec) and not repack.is_possible(spec, avals):
        return "an offset or a partial block is packed first, for which K and N must be fixed"
    if len(spec.labels) > library.module.MAX_AXES:
        return f"it has {len(spec.labels)} axes, and the kernels take {library.module.MAX_AXES}"
    return ""


def _need_not_be_stored(spec: GemmSpec, avals: Sequence[Aval]) -> bool:
    """Whether it is a gradient that is larger than what makes it, and is often summed at once.

    That goes for an outer product, which a loop adds up, for a gradient for each example, and for
    that of a softmax's result.
    """
    if not spec.is_cotangent or spec.ragged or spec.is_encoded or spec.derivative:
        return False
    sizes = spec.typical_sizes(avals)
    a, b, out = (math.prod(sizes[x] for x in axes) for axes in (spec.a, spec.b, spec.out))
    is_outer = all(sizes[x] == 1 for x in spec.a if x not in spec.out)
    return (is_outer or spec.per_example or spec.near_reduction == "out") and out > a + b


def on_one_device(spec: GemmSpec, avals: Sequence[Aval], platform: str) -> Choice:
    """The first step of `decide`."""
    wanted = spec.config.backend
    if wanted == "xla":
        return _on_xla(spec, avals, platform, "requested")
    library = LIBRARIES.get(wanted or platform)
    if library is None:
        return _on_xla(spec, avals, platform, f"there are no kernels for the {platform} platform")
    if objection := _objection(library, spec, avals, platform):
        if wanted is None:
            return _on_xla(spec, avals, platform, objection)
        raise ValueError(
            f"jax_gemm: Config(backend={wanted!r}) cannot run {avals[0].str_short()} @ "
            f"{avals[1].str_short()}: {objection.rstrip('.')}. With backend=None, XLA would."
        )
    if spec.recipe and (choice := _for_recipe(library, spec, avals, platform)):
        return choice
    if library.name == "cuda" and spec.formats.b.k_axis is not None:
        reason = "no CUDA kernel sums over the columns of stored weights, so XLA decodes them first"
        return _restated(_on_decoded, spec, avals, platform, reason)
    if wanted is None and _need_not_be_stored(spec, avals):
        reason = "XLA can sum such gradients without storing each"
        return _on_xla(spec, avals, platform, reason)
    if spec.sum_of == "b" and 0 in avals[0].shape:
        reason = "an empty product does not read the operand that dbias sums"
        return _product_alone(spec, avals, platform, reason)
    if kernel_types.lacks_epilogue(spec, avals):
        return _product_alone(spec, avals, platform, "for this dtype, the epilogue runs in JAX")
    return on_kernels(library, spec, ffi.describe(library, spec, avals), spec.fused)


def asynchronous(choice: Choice, spec: GemmSpec, avals: Sequence[Aval], site: Site) -> Choice:
    """The same choice on one device, such that a large CPU call does not hold up the caller."""
    if choice.backend != "cpu" or choice.call is None or site.is_exported:
        return choice
    run = functools.partial(choice.run, waits=dispatch.is_large(spec, avals))
    return dataclasses.replace(choice, run=run)


def priced(choice: Choice, spec: GemmSpec, call: ffi.Call | None, site: Site) -> Choice:
    """The same choice, such that XLA knows how long a CUDA call takes. `call` has the sizes."""
    if choice.backend != "cuda" or call is None:
        return choice
    annotate = functools.partial(latency.annotated, spec, call, site)
    return dataclasses.replace(choice, run=functools.partial(choice.run, annotate=annotate))


def decide(
    site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, spec: GemmSpec
) -> Decision:
    """How a call of `gemm_p` runs."""
    if spec.awaits_quantization:
        whole = spec.replace(out_sharding=explicit_sharding(results[0]))
        mesh = partition.explicit_mesh((*operands, *results))
        return Nested(functools.partial(quantize.with_recipe, whole), mesh)
    if repack.is_needed(spec):
        library = LIBRARIES.get(spec.config.backend or site.platform)
        if library is not None and not _objection(library, spec, operands, site.platform):
            run = functools.partial(repack.run, spec)
            return Nested(run, partition.explicit_mesh((*operands, *results)))
    choice = on_one_device(spec, operands, site.platform)
    choice = priced(choice, spec, choice.call, site)
    if not site.spans_devices:
        return asynchronous(choice, spec, operands, site)
    if choice.backend == "xla" and spec.ragged is None:
        # XLA can partition its own dots, but neither our calls nor what we build around groups.
        return choice
    if any(0 in x.shape for x in operands):
        # There is nothing to multiply, and XLA cannot compile a shard_map over empty operands.
        return _on_xla(spec, operands, site.platform, "the product is empty")
    if mesh := partition.explicit_mesh((*operands, *results)):
        share = functools.partial(partition.shares_of, spec)
        return Nested(partition.on_explicit_axes(share, mesh, operands, results), mesh)
    if site.may_call_back:
        return dataclasses.replace(
            choice, callback=partition.callback_of(spec, (*operands, *results))
        )
    if spec.config.backend is None and spec.ragged is None:
        # We cannot split our call here, and XLA's dot at least gathers nothing.
        return _on_xla(spec, operands, site.platform, "our call would gather its operands here")
    return choice
