"""A grouped product that reads one of its factors through the index of a sort.

It equals `take` and then `gemm`, and nothing builds it directly: `fused` finds that pair in a trace
and puts this primitive in its place. Each of its rules is that of the pair, fused again. Where the
kernels cannot read an index, it is lowered as the pair.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, partial_eval

from jax_gemm._src.backends import choice, ffi, lowering, native, repack
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.aliases import Aval, AxisData, DType, Equation, MeshShape, Shaped, Split
from jax_gemm._src.core.axes import splits_of
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import traced_equation, type_of
from jax_gemm._src.core.spec import GemmSpec, flatten
from jax_gemm._src.experts import rows as rows_lib
from jax_gemm._src.primitive import autodiff, transpose
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import gemm_p, make_gemm_primitive, result_types
from jax_gemm._src.sharding import partition

T = TypeVar("T")

# Its operands are those of `gemm_p`, with the tokens in the place of one factor, and an `Index`.
indexed_p = make_gemm_primitive("jax_gemm_indexed")

# From Blackwell on, cuBLASLt's grouped product is the one to beat, and it takes no index.
_CAPABILITIES = range(80, 100)
# Smaller groups are bound by reading the weights, for which other CUDA kernels are made.
_MIN_CUDA_GROUP = 48


class Read(NamedTuple):
    position: int  # Of the factor among the operands: 0 for a, and 1 for b.
    dtype: DType  # In which it is multiplied.


def definition(*flat: jax.Array, spec: GemmSpec, read: Read) -> list[jax.Array]:
    return list(gemm_p.bind(*_with_rows(flat, read), spec=spec))


def body_of(equation: Equation) -> ClosedJaxpr:
    """The definition of one call."""
    whole = jax.jit(functools.partial(definition, **equation.params))
    body: ClosedJaxpr = traced_equation(whole, equation, equation.invars, equation.outvars).params[
        "jaxpr"
    ]
    return body


def _with_rows(flat: Sequence[jax.Array], read: Read) -> list[jax.Array]:
    *operands, lines, places = flat
    index = rows_lib.Index(lines, places)
    operands[read.position] = rows_lib.take(operands[read.position], index, read.dtype)
    return operands


def _product_types(avals: Sequence[Aval], read: Read) -> list[Aval]:
    """The operands of the `gemm_p` in the definition."""
    *operands, lines, places = avals
    tokens = operands[read.position]
    (operands[read.position],) = rows_lib.taken_type(tokens, lines, places, dtype=read.dtype)
    return operands


def _may_read(spec: GemmSpec, position: int, dtype: DType) -> bool:
    """The rules of docs/ffi.md, for a factor that has the axes of its index and one more."""
    if spec.ragged is None or spec.recipe is not None or dtype.name not in FLOATS:
        return False
    if (spec.a, spec.b)[position][:-1] != spec.ragged.rows:
        return False
    if position == 1:
        return not (spec.is_encoded or spec.fused)
    return spec.formats.a.is_plain and (spec.ragged_m or not spec.is_encoded)


def _with_index(equation: Equation, takes: dict[Var, Equation]) -> Equation:
    for position, factor in enumerate(equation.invars[:2] if equation.primitive is gemm_p else ()):
        if not isinstance(factor, Var) or factor not in takes:
            continue
        spec, read = equation.params["spec"], Read(position, type_of(factor).dtype)
        if _may_read(spec, *read):
            tokens, *index = takes[factor].invars
            operands = [tokens if i == position else x for i, x in enumerate(equation.invars)]
            params = {"spec": spec, "read": read}
            call: Equation = equation.replace(
                primitive=indexed_p, params=params, invars=[*operands, *index]
            )
            return call
    return equation


def fused_jaxpr(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function, whose products read through an index where they can, without dead code."""
    jaxpr = closed.jaxpr
    takes = {x.outvars[0]: x for x in jaxpr.eqns if x.primitive is rows_lib.take_p}
    jaxpr = jaxpr.replace(eqns=[_with_index(equation, takes) for equation in jaxpr.eqns])
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return ClosedJaxpr(live, closed.consts)


def fused(function: Callable[[], T]) -> T:
    """Equals `function()`, which must return a pytree of arrays."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    results: T = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(fused_jaxpr(closed))())
    return results


@indexed_p.def_abstract_eval
def _result_types(*avals: Aval, spec: GemmSpec, read: Read) -> list[Aval]:
    return result_types(*_product_types(avals, read), spec=spec)


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    whole = functools.partial(definition, **params)
    return fused(lambda: autodiff.jvp_through(whole, flat, tangents))


def _transpose(cts: Sequence[MaybeZero], *flat: Any, spec: GemmSpec, read: Read) -> list[Tangent]:
    *operands, lines, places = flat
    tokens, index = operands[read.position], rows_lib.Index(lines, places)

    def rule() -> list[Tangent]:
        if not ad.is_undefined_primal(tokens):
            return transpose.cotangents(cts, *_with_rows(flat, read), spec=spec)
        (rows,) = rows_lib.taken_type(tokens.aval, *map(jax.typeof, index), dtype=read.dtype)
        operands[read.position] = ad.UndefinedPrimal(rows)
        found = transpose.cotangents(cts, *operands, spec=spec)
        if (ct := found[read.position]) is not None:
            found[read.position] = rows_lib.collect(ct, index, tokens.aval.dtype)
        return found

    return [*fused(rule), None, None]


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], dims: Sequence[Dim], **params: Any
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in dims):
        results = indexed_p.bind(*flat, **params)
        return results, [None] * len(results)
    whole = functools.partial(definition, **params)
    mapped = jax.vmap(whole, tuple(dims), spmd_axis_name=axis_data.spmd_name)
    results = fused(lambda: mapped(*flat))
    return results, [0] * len(results)


def _remove_dead_code(used: list[bool], *arguments: Any) -> tuple[list[bool], Equation | None]:
    *_, equation = arguments
    spec, count = equation.params["spec"], len(equation.invars)
    if not any(used):
        return [False] * count, None
    if spec.aux and not any(spec.results(used).aux):
        equation = equation.replace(
            params={**equation.params, "spec": spec.replace(aux=False)},
            outvars=flatten(spec.results(equation.outvars)._replace(aux=())),
        )
    return [True] * count, equation


def _on_kernels(
    site: Site, spec: GemmSpec, read: Read, operands: Sequence[Aval]
) -> choice.Choice | None:
    """The choice on one device, if the kernels that would take the rows take the index as well."""
    types = _product_types(operands, read)
    if repack.is_needed(spec) or any(0 in x.shape for x in operands):
        return None
    plain = choice.on_one_device(spec, types, site.platform)
    if plain.call is None or any(x.dtype.name not in FLOATS for x in plain.call.operands[:1]):
        return None
    library, buffers = native.LIBRARIES[plain.backend], list(plain.call.operands)
    tokens, lines = operands[read.position], operands[-2]
    buffers[read.position] = jax.ShapeDtypeStruct(tokens.shape, buffers[read.position].dtype)
    call = plain.call._replace(
        attributes=plain.call.attributes | {"indexed": np.int32(1 + read.position)},
        operands=[*buffers, jax.ShapeDtypeStruct(lines.shape, lines.dtype)],
        passed=range(len(buffers) + 1),
    )
    if library.name == "cuda" and not _suits_gpu(site, library, spec, types, call):
        return None
    found = choice.priced(
        choice.on_kernels(library, spec, call, plain.fused), spec, plain.call, site
    )
    found = choice.asynchronous(found, spec, types, site)

    def run(*flat: jax.Array) -> list[jax.Array]:
        rounded = (x.astype(read.dtype) if i == read.position else x for i, x in enumerate(flat))
        return found.run(*rounded)

    return choice.Choice(found.backend, found.kernel, found.fused, found.reason, run)


def _suits_gpu(
    site: Site, library: native.Library, spec: GemmSpec, types: Sequence[Aval], call: ffi.Call
) -> bool:
    """An exported program may meet another GPU than JAX's first, so it copies its rows."""
    assert spec.ragged is not None
    capability, sizes = ffi.gpu_capability() or 0, spec.typical_sizes(types)
    hint = spec.config.avg_m if spec.ragged_m else spec.config.avg_k
    average = hint or sizes[spec.ragged.axis] // sizes[spec.ragged.group]
    if site.is_exported or capability not in _CAPABILITIES or average < _MIN_CUDA_GROUP:
        return False
    return ffi.ask(library, "reads_index", call, spec.config.max_workspace, capability)


def _shares(
    spec: GemmSpec,
    read: Read,
    product: Sequence[Aval],
    mesh: MeshShape,
    types: Sequence[Shaped],
    splits: Sequence[Sequence[Split]],
) -> partition.Shares:
    """The product is placed as if it had the rows, which no mesh axis splits."""
    results = slice(len(product) + 2, None)
    shares = partition.shares_of(
        spec, mesh, (*product, *types[results]), (*map(splits_of, product), *splits[results])
    )
    leading = jax.P(*shares.operands[read.position][:-2])

    def compute(*flat: jax.Array) -> list[jax.Array]:
        return fused(lambda: shares.compute(*_with_rows(flat, read)))

    return partition.Shares([*shares.operands, leading, leading], shares.results, compute)


def _decide(
    site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, spec: GemmSpec, read: Read
) -> choice.Decision:
    mesh = partition.explicit_mesh((*operands, *results))
    if not site.spans_devices and (found := _on_kernels(site, spec, read, operands)):
        return found
    if site.spans_devices and mesh and not any(0 in x.shape for x in operands):
        share = functools.partial(_shares, spec, read, _product_types(operands, read))
        return choice.Nested(partition.on_explicit_axes(share, mesh, operands, results), mesh)
    return choice.Nested(functools.partial(definition, spec=spec, read=read), mesh)


ad.primitive_jvps[indexed_p] = _jvp
ad.primitive_transposes[indexed_p] = _transpose
batching.fancy_primitive_batchers[indexed_p] = _batch
partial_eval.dce_rules[indexed_p] = _remove_dead_code
lowering.register(indexed_p, _decide)
