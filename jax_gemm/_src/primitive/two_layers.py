"""Two chained GEMMs whose backward pass fuses the activation's derivative and the bias gradient.

Differentiating the layers one by one would leave both between two GEMMs. So the tangent of the pair
goes through one linear primitive without a kernel,

    chain(u, dbias, z, w) = ((u + dbias) * act'(z)) @ w,

whose transpose is the one fused call. Unlike custom_vjp, this keeps forward mode.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.aliases import Aval, AxisData
from jax_gemm._src.core.axes import align_to, cast_like, inserted, vary_alike
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten, unflatten
from jax_gemm._src.primitive import autodiff, transpose
from jax_gemm._src.primitive import batching as batching_lib
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import gemm, product_type, tangent_product

# Its spec is the second layer's product, with the first layer's activation, gating and bias axes.
chain_p = Primitive("jax_gemm_chain")


class _Chain(NamedTuple):
    z: Parts
    w: Parts
    u: Parts
    dbias: Parts


def _chain(spec: GemmSpec, operands: _Chain) -> jax.Array:
    out: jax.Array = chain_p.bind(*vary_alike(flatten(operands)), spec=spec)
    return out


def _split(spec: GemmSpec, flat: Sequence[object]) -> _Chain:
    parts = (None,) * (1 + spec.gated)
    dbias = () if spec.bias is None else parts
    return _Chain(*unflatten(flat, (parts, (None,), parts, dbias)))


def chain_product(spec: GemmSpec, flat: Sequence[Aval]) -> tuple[GemmSpec, list[Aval]]:
    """The GEMM that `chain_p` runs, with operands of the right types."""
    operands = _split(spec, flat)
    return spec.product(), [operands.z[0], operands.w[0]]


def _evaluate(*flat: jax.Array, spec: GemmSpec) -> jax.Array:
    z, (w,), dz, dbias = _split(spec, flat)
    if spec.bias is not None:
        wide = accumulator(z[0].dtype)
        dz = tuple(
            u.astype(wide) + align_to(offset.astype(wide), spec.bias, u, spec.a)
            for u, offset in zip(dz, dbias, strict=True)
        )
    hidden = autodiff.activation_tangent(spec.activation, z, dz)
    assert hidden is not None
    return tangent_product(spec.product(), "a", hidden, w)


def _result_type(*avals: Aval, spec: GemmSpec) -> Aval:
    layer, operands = chain_product(spec, avals)
    return product_type(layer, *operands)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[MaybeZero], *, spec: GemmSpec
) -> tuple[jax.Array, jax.Array]:
    return autodiff.jvp_through(functools.partial(_evaluate, spec=spec), primals, tangents)


def _transpose(ct: MaybeZero, *flat: transpose.MaybeLinear, spec: GemmSpec) -> list[Tangent]:
    if isinstance(ct, ad.Zero):
        return [None] * len(flat)
    z, w, u, dbias = _split(spec, flat)
    backward = transpose.toward(spec, jax.typeof(z[0]), a="out", b="b", out="a")
    backward = backward.replace(z=spec.a, activation=spec.activation, gated=spec.gated)
    dtypes = {x.aval.dtype for x in dbias if ad.is_undefined_primal(x)}
    if dtypes:
        backward = backward.replace(sum=spec.bias, sum_dtype=dtypes.pop())
    results = gemm(backward, Operands((ct,), w, z=z))
    found = results.out + (results.sum or (None,) * len(dbias))
    linear = [
        cast_like(value, x.aval) if ad.is_undefined_primal(x) else None
        for x, value in zip(u + dbias, found, strict=True)
    ]
    return [*[None] * len(z + w), *linear]


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], flat_dims: Sequence[Dim], *, spec: GemmSpec
) -> tuple[jax.Array, Dim]:
    if all(dim is None for dim in flat_dims):
        return chain_p.bind(*flat, spec=spec), None
    (z, w, u, dbias), dims = _split(spec, flat), _split(spec, flat_dims)
    hidden_dims = dims.z + dims.u
    hidden_dim = hidden_dims[0]
    dbias, bias_dim = batching_lib.share_dim(axis_data, dbias, dims.dbias)
    if len(set(hidden_dims)) > 1 or (hidden_dim is None and bias_dim is not None):
        z, u = (
            batching_lib.to_front(axis_data, z, dims.z),
            batching_lib.to_front(axis_data, u, dims.u),
        )
        hidden_dim = 0
    mapped, out_dim = batching_lib.map_product(spec, axis_data, hidden_dim, dims.w[0])
    if spec.bias is not None:
        mapped = mapped.replace(bias=inserted(spec.bias, bias_dim, batching_lib.new_label(spec)))
    return _chain(mapped, _Chain(z, w, u, dbias)), out_dim


chain_p.def_impl(_evaluate)
chain_p.def_abstract_eval(_result_type)
mlir.register_lowering(chain_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[chain_p] = _jvp
ad.primitive_transposes[chain_p] = _transpose
batching.fancy_primitive_batchers[chain_p] = _batch


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused_layers(first: GemmSpec, second: GemmSpec, inner: Operands, outer: Operands) -> jax.Array:
    """`outer.a` is empty: the first layer's result takes its place."""
    return gemm(second, outer._replace(a=gemm(first, inner).out)).y


def _fused_layers_jvp(
    first: GemmSpec,
    second: GemmSpec,
    primals: tuple[Operands, Operands],
    tangents: tuple[Operands, Operands],
) -> tuple[jax.Array, jax.Array]:
    inner, outer = primals
    d_inner, d_outer = (Operands(*(tuple(autodiff.nonzero(p)) for p in t)) for t in tangents)
    moves_hidden = any(tangent is not None for tangent in flatten(d_inner))
    hidden, z, _ = gemm(first.replace(aux=moves_hidden), inner)
    outer = outer._replace(a=hidden)
    (y,) = gemm(second, outer).out

    dy = None
    if moves_hidden:
        moves_bias = any(tangent is not None for tangent in d_inner.bias)
        rest = d_inner._replace(bias=()) if moves_bias else d_inner
        u = autodiff.preactivation_tangents(first, inner, rest, hidden[0])
        dbias = _instantiate(d_inner.bias, inner.bias) if moves_bias else ()
        spec = second.product(
            activation=first.activation, gated=first.gated, bias=first.bias if moves_bias else None
        )
        dy = _chain(spec, _Chain(z, outer.b, _instantiate(u, z), dbias))
    (dy,) = autodiff.preactivation_tangents(second, outer, d_outer._replace(a=(None,)), y, dy)
    if second.residual is not None:
        dy = autodiff.add_broadcast(dy, d_outer.residual[0], second.residual, second, y)
    return y, jnp.zeros_like(y) if dy is None else dy


def _instantiate(tangents: Sequence[Tangent], like: Parts) -> Parts:
    return tuple(jnp.zeros_like(x) if t is None else t for t, x in zip(tangents, like, strict=True))


_fused_layers.defjvp(_fused_layers_jvp, symbolic_zeros=True)


def two_layers(
    first: GemmSpec, second: GemmSpec, inner: Operands, outer: Operands, function: Unfused | None
) -> jax.Array:
    """`outer.a` is just the type of the second layer's input. `function` is as for `gemm`."""
    dtype = outer.a[0].dtype
    is_plain = not (first.is_encoded or second.is_encoded)
    if function is None and is_plain and dtype == first.out_dtype:
        return _fused_layers(first, second, inner, outer._replace(a=()))
    hidden = gemm(first, inner, function).y.astype(dtype)
    return gemm(second, outer._replace(a=(hidden,))).y
