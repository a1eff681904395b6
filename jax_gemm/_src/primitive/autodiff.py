"""The JVP rule.

The primal is one fused call that also keeps the pre-activation. The tangent is built from GEMMs
without activations, so only those need the transpose rule of `transpose.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_gemm._src.core.activation import NAMES, Fused
from jax_gemm._src.core.axes import Axes, align_to, cast_like
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.formats import PLAIN, Role
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.spec import PARAMS, GemmSpec, Operands, Parts, flatten
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.primitive.primitive import gemm, gemm_p, product, tangent_product, unfused
from jax_gemm._src.reference import encoded, epilogue

T = TypeVar("T")

# None stands for a symbolic zero.
Tangent = jax.Array | None
# A tangent or a cotangent as JAX hands it to a rule.
MaybeZero = jax.Array | ad.Zero

# A call with any other step is differentiated through its unfused definition.
_KNOWN_STEPS = {
    "quantize",
    "scale",
    "bias",
    "aux",
    *NAMES,
    "clamp",
    "gated",
    "residual",
    "requantize",
}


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


def _add_bias(
    total: Tangent, bias: Tangent, spec: GemmSpec, groups: Parts, like: jax.Array
) -> Tangent:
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
        terms: tuple[tuple[Role, Tangent, Tangent, Tangent], ...]
        terms = ("a", da, b, None), ("b", a, db, dbias)
        for linear, left, right, bias in terms:
            if left is not None and right is not None and spec.recipe is not None:
                # The bias stays apart, since its gradient comes from the unquantised cotangent.
                y = tangent_product(spec.product(), linear, left, right, *primals.groups)
                total = y if total is None else total + y
            if left is None or right is None or spec.recipe is not None:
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
    slopes = epilogue.slopes(activation, [part.astype(wide) for part in z])
    terms = [d.astype(wide) * slope for d, slope in zip(dz, slopes, strict=True) if d is not None]
    return functools.reduce(jnp.add, terms).astype(z[0].dtype) if terms else None


def as_function_of(
    function: Callable[..., T], arguments: Sequence[object], chosen: Sequence[bool]
) -> Callable[..., T]:
    """`function` of the chosen arguments alone. The others keep their values."""

    def partial(*values: jax.Array) -> T:
        given = iter(values)
        return function(*(next(given) if c else x for x, c in zip(arguments, chosen, strict=True)))

    return partial


def jvp_through(
    function: Callable[..., T], primals: Sequence[jax.Array], tangents: Sequence[MaybeZero | None]
) -> tuple[T, T]:
    """A JVP rule from a function that equals the primitive. Symbolic zeros stay symbolic."""
    moving = [tangent is not None for tangent in nonzero(tangents)]
    moved = [[x for x, m in zip(xs, moving, strict=True) if m] for xs in (primals, tangents)]
    out, tangent = jax.jvp(as_function_of(function, primals, moving), moved[0], moved[1])
    return out, tangent


def _encoded_tangents(
    spec: GemmSpec, primals: Operands, tangents: Operands, like: jax.Array
) -> list[Tangent]:
    """`preactivation_tangents`, with quantisation as the identity."""

    def tangent_of(side: Role) -> Parts:
        names = (side, *PARAMS[side])
        own = [t if name in names else None for name, ts in tangents._asdict().items() for t in ts]
        if all(tangent is None for tangent in own):
            return (None,) * len(getattr(primals, side))

        def decode(*flat: jax.Array) -> Parts:
            return tuple(getattr(encoded.decode(spec, spec.operands(flat))[1], side))

        return tuple(jvp_through(decode, flatten(primals), own)[1])

    (da,), db = tangent_of("a"), tangent_of("b")
    decoded = primals if db[0] is None else encoded.decode(spec, primals)[1]
    # In its product with da, b stays encoded. So the backward pass keeps no float copy of it.
    formats = spec.formats._replace(a=PLAIN)
    floats = primals._replace(a=(like,), a_scale=(), a_zero_point=())
    on_floats, parts = encoded.plain_products(spec.replace(formats=formats), floats)
    on_floats, found = on_floats.replace(out_dtype=spec.out_dtype), []
    for i, (_, *weights) in enumerate(parts):
        start = None if da is None else product(on_floats, da, *weights)
        moving = Operands((None,), db[i : i + 1], tangents.bias[i : i + 1])
        one = decoded._replace(b=decoded.b[i : i + 1])
        found += preactivation_tangents(spec, one, moving, like, start)
    return found


def _jvp(
    flat: Sequence[jax.Array], flat_tangents: Sequence[MaybeZero], *, spec: GemmSpec
) -> tuple[Sequence[jax.Array], Sequence[MaybeZero]]:
    if not set(spec.fused) <= _KNOWN_STEPS:
        return jvp_through(functools.partial(unfused, spec=spec), flat, flat_tangents)

    primals, tangents = spec.operands(flat), spec.operands(nonzero(flat_tangents))
    moves_z = any(t is not None for t in flatten(tangents._replace(residual=())))
    results = gemm(spec.replace(aux=spec.aux or (spec.nonlinear and moves_z)), primals)
    (y,) = results.out
    rule = _encoded_tangents if spec.is_encoded else preactivation_tangents
    dz = rule(spec, primals, tangents, y)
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


ad.primitive_jvps[gemm_p] = _jvp
