"""The JVP and transpose rules.

The primal is one fused call that also keeps the pre-activation. The tangent is built from GEMMs
without activations, so only those need a transpose, and that is again a GEMM.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_gemm._src.core.activation import Fused
from jax_gemm._src.core.axes import Axes, align_to, cast_like, cotangent_sharding, sum_to
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, Role, accumulator, flatten
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.primitive.primitive import gemm, gemm_p, product, unfused
from jax_gemm._src.reference import encoded, reference

# None stands for a symbolic zero.
Tangent = jax.Array | None


def nonzero(tangents: Sequence[Any]) -> list[Tangent]:
    zeros = (type(None), ad.Zero, jax.custom_derivatives.SymbolicZero)
    return [None if isinstance(t, zeros) or t.dtype == jax.dtypes.float0 else t for t in tangents]


def add_broadcast(
    total: Tangent, term: Tangent, axes: Axes, spec: GemmSpec, like: jax.Array
) -> Tangent:
    """Adds a term that has some of the result's axes. `like` is an array of the result's type."""
    if term is None:
        return total
    if axes == spec.out:
        term = cast_like(term, jax.typeof(like))
    else:
        # Widened first, so that the transposed sum runs in the accumulator type.
        wide = accumulator(like.dtype)
        term = jnp.zeros_like(like, wide) + align_to(term.astype(wide), axes, like, spec.out)
        term = term.astype(like.dtype)
    return term if total is None else total + term


def _add_bias(total: Tangent, bias: Tangent, spec: GemmSpec, groups: Parts, like: Any) -> Tangent:
    axes = spec.bias or ()
    if bias is not None and spec.ragged_m:
        wide = bias.astype(accumulator(like.dtype))
        bias, axes = groups_lib.spread(spec, groups, product, wide, axes, like)
    return add_broadcast(total, bias, axes, spec, like)


def preactivation_tangents(
    spec: GemmSpec, primals: Operands, tangents: Operands, like: jax.Array, start: Tangent = None
) -> list[Tangent]:
    """`start + da b + a db + dbias`, for each part of the pre-activation."""
    (a,), (da,) = primals.a, tangents.a
    parts = []
    for b, db, dbias in zip(primals.b, tangents.b, tangents.bias or (None, None), strict=False):
        total = start
        # The bias joins the weight's product, whose transpose then yields both gradients at once.
        for left, right, bias in ((da, b, None), (a, db, dbias)):
            if left is None or right is None:
                total = _add_bias(total, bias, spec, primals.groups, like)
                continue
            term = spec.product(
                bias=None if bias is None else spec.bias,
                residual=None if total is None else spec.out,
            )
            addends = {"bias": split(bias), "residual": split(total)}
            (total,) = gemm(term, Operands((left,), (right,), groups=primals.groups, **addends)).out
        parts.append(total)
    return parts


def activation_tangent(activation: Fused, z: Parts, dz: Sequence[Tangent]) -> Tangent:
    wide = accumulator(z[0].dtype)
    slopes = reference.slopes(activation, [part.astype(wide) for part in z])
    terms = [d.astype(wide) * slope for d, slope in zip(dz, slopes, strict=True) if d is not None]
    return functools.reduce(jnp.add, terms).astype(z[0].dtype) if terms else None


def _as_function_of(
    function: Callable[..., Any], arguments: Sequence[Any], chosen: Sequence[bool]
) -> Callable[..., Any]:
    def partial(*values: Any) -> Any:
        given = iter(values)
        return function(*(next(given) if c else x for x, c in zip(arguments, chosen, strict=True)))

    return partial


def jvp_through(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    """A JVP rule from a function that equals the primitive. Symbolic zeros stay symbolic."""
    moving = [tangent is not None for tangent in nonzero(tangents)]
    moved = [[x for x, m in zip(xs, moving, strict=True) if m] for xs in (primals, tangents)]
    return jax.jvp(_as_function_of(function, primals, moving), moved[0], moved[1])


def _on_decoded(*flat: jax.Array, spec: GemmSpec) -> list[jax.Array]:
    return flatten(gemm(*encoded.decode(spec, spec.operands(flat))))


def _encoded_tangents(
    spec: GemmSpec, primals: Operands, tangents: Operands, like: jax.Array
) -> list[Tangent]:
    """`preactivation_tangents`, with quantisation as the identity."""

    def tangent_of(side: str) -> Parts:
        names = (side, f"{side}_scale")
        own = [t if name in names else None for name, ts in tangents._asdict().items() for t in ts]
        if all(tangent is None for tangent in own):
            return (None,) * len(getattr(primals, side))

        def decode(*flat: jax.Array) -> Any:
            return getattr(encoded.decode(spec, spec.operands(flat))[1], side)

        return tuple(jvp_through(decode, flatten(primals), own)[1])

    (da,), db = tangent_of("a"), tangent_of("b")
    decoded = primals if db[0] is None else encoded.decode(spec, primals)[1]
    # In its product with da, b stays encoded. So the backward pass keeps no float copy of it.
    encoding: Any = spec.encoding
    encoding = encoding._replace(
        is_integer=False, quantize_a=False, a_scale=False, a_zero_point=False
    )
    floats = primals._replace(a=(like,), a_scale=(), a_zero_point=())
    on_floats, parts = encoded.plain_products(spec.replace(encoding=encoding), floats)
    on_floats, found = on_floats.replace(out_dtype=spec.out_dtype), []
    for i, (_, *weights) in enumerate(parts):
        start = None if da is None else product(on_floats, da, *weights)
        moving = Operands((None,), db[i : i + 1], tangents.bias[i : i + 1])
        one = decoded._replace(b=decoded.b[i : i + 1])
        found += preactivation_tangents(spec, one, moving, like, start)
    return found


def _jvp(flat: Sequence[Any], flat_tangents: Sequence[Any], *, spec: GemmSpec) -> Any:
    if spec.derivative or spec.sum is not None:
        return jvp_through(functools.partial(unfused, spec=spec), flat, flat_tangents)

    primals, tangents = spec.operands(flat), spec.operands(nonzero(flat_tangents))
    moves_z = any(t is not None for t in flatten(tangents._replace(residual=())))
    results = gemm(spec.replace(aux=spec.aux or (spec.nonlinear and moves_z)), primals)
    (y,) = results.out
    dz = (_encoded_tangents if spec.encoding else preactivation_tangents)(
        spec, primals, tangents, y
    )
    dy = (
        activation_tangent(spec.activation, results.aux, dz)
        if spec.nonlinear and moves_z
        else dz[0]
    )
    if spec.residual is not None:
        dy = add_broadcast(dy, tangents.residual[0], spec.residual, spec, y)

    outputs, out_tangents = ([y, *results.aux], [dy, *dz]) if spec.aux else ([y], [dy])
    zero = ad.Zero(jax.typeof(y).to_tangent_aval())
    return outputs, [zero if tangent is None else tangent for tangent in out_tangents]


def toward(spec: GemmSpec, aval: Any, *, a: Role, b: Role, out: Role) -> GemmSpec:
    """The spec of a product that yields the cotangent of an operand with type `aval`."""
    return spec.rearranged(a, b, out).replace(
        out_dtype=aval.dtype, out_sharding=cotangent_sharding(aval), is_cotangent=True
    )


def _broadcast_cotangent(ct: jax.Array, axes: Axes, kept: Axes, aval: Any) -> jax.Array:
    if axes != kept:
        ct = sum_to(ct.astype(accumulator(ct.dtype)), axes, kept)
    return cast_like(ct, aval)


def transpose_through(
    whole: Callable[..., Any], cts: Sequence[Any], flat: Sequence[Any]
) -> list[Any]:
    """A transpose rule from a function that equals the primitive."""
    linear = [ad.is_undefined_primal(x) for x in flat]
    function = _as_function_of(whole, flat, linear)
    types = [x.aval for x in flat if ad.is_undefined_primal(x)]
    found = iter(jax.linear_transpose(function, *types)([ad.instantiate_zeros(ct) for ct in cts]))
    return [next(found) if is_linear else None for is_linear in linear]


def _transpose(cts: Sequence[Any], *flat: Any, spec: GemmSpec) -> list[Any]:
    if all(ct is None for ct in nonzero(cts)):
        return [None] * len(flat)
    if spec.nonlinear or spec.derivative or spec.encoding or len(cts) > 1:
        whole = unfused if spec.encoding is None else _on_decoded
        return transpose_through(functools.partial(whole, spec=spec), cts, flat)

    (ct,) = cts
    operands = spec.operands(flat)
    (a,), (b,) = operands.a, operands.b
    if ad.is_undefined_primal(a) and ad.is_undefined_primal(b):
        raise ValueError("jax_gemm: a product is linear in one operand at a time, not in both.")
    groups = operands.groups
    da = db = None
    if ad.is_undefined_primal(a) and groups and not spec.ragged_m:
        da = product(toward(spec, a.aval, a="b", b="out", out="a"), b, ct, *groups)
    elif ad.is_undefined_primal(a):
        da = product(toward(spec, a.aval, a="out", b="b", out="a"), ct, b, *groups)

    bias = next((x.aval for x in operands.bias if ad.is_undefined_primal(x)), None)
    bias_axes = spec.bias or ()
    bias_ct, bias_ct_axes = ct, spec.out
    if ad.is_undefined_primal(b):
        weight_spec = toward(spec, b.aval, a="a", b="out", out="b")
        columns = tuple(label for label in spec.b if label in spec.out or label not in spec.a)
        if bias is not None and set(bias_axes) <= set(columns):
            # The weight gradient reads all of ct anyway, so it sums the rows on the way.
            dtype = bias.dtype if len(bias_axes) == len(columns) else accumulator(ct.dtype)
            weight_spec = weight_spec.replace(sum=columns, sum_dtype=dtype)
        results = gemm(weight_spec, Operands((a,), (ct,), groups=groups))
        (db,) = results.out
        if results.sum:
            bias_ct, bias_ct_axes = results.sum[0], columns
    if bias is not None and not set(bias_axes) <= set(bias_ct_axes):
        wide = ct.astype(accumulator(ct.dtype))
        bias_ct = groups_lib.collect(spec, groups, product, wide, spec.out, bias_axes)
        bias_ct_axes = bias_axes

    # A ragged product's residual is always the tangent of another with the same groups. That one
    # does not read the rows outside them, so their cotangents need not be zeroed.
    addends = [
        _broadcast_cotangent(source, source_axes, kept, x.aval)
        if ad.is_undefined_primal(x)
        else None
        for parts, kept, source, source_axes in (
            (operands.bias, bias_axes, bias_ct, bias_ct_axes),
            (operands.residual, spec.residual or (), ct, spec.out),
        )
        for x in parts
    ]
    return [da, db, *addends, *[None] * len(groups)]


ad.primitive_jvps[gemm_p] = _jvp
ad.primitive_transposes[gemm_p] = _transpose
