"""The transpose rule, which turns the GEMMs of a tangent into those of a backward pass.

The cotangent of a or of b is again a GEMM: the same three tensors in other roles. The weight's also
yields the bias gradient, where it can. Calls that the JVP rule never makes, such as those with an
activation, are transposed through their unfused definition.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.interpreters import ad

from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.axes import Axes, cast_like, cotangent_sharding, sum_to
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.formats import Formats, Role
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent, as_function_of, nonzero
from jax_gemm._src.primitive.primitive import gemm, gemm_p, product, unfused
from jax_gemm._src.reference import encoded

# An operand of a transpose rule. One in which the call is linear has a type, and no value.
MaybeLinear = jax.Array | ad.UndefinedPrimal


def linear_type(parts: Sequence[MaybeLinear]) -> Aval | None:
    """The type of the first part whose cotangent is wanted, if there is one."""
    return next((x.aval for x in parts if isinstance(x, ad.UndefinedPrimal)), None)


def toward(spec: GemmSpec, aval: Aval, *, a: Role, b: Role, out: Role) -> GemmSpec:
    """The spec of a product that yields the cotangent of an operand with type `aval`."""
    return spec.rearranged(a, b, out).replace(
        out_dtype=aval.dtype, out_sharding=cotangent_sharding(aval), is_cotangent=True
    )


def transpose_through(
    whole: Callable[..., list[jax.Array]], cts: Sequence[MaybeZero], flat: Sequence[MaybeLinear]
) -> list[Tangent]:
    """A transpose rule from a function that equals the primitive."""
    linear = [ad.is_undefined_primal(x) for x in flat]
    function = as_function_of(whole, flat, linear)
    types = [x.aval for x in flat if isinstance(x, ad.UndefinedPrimal)]
    found = iter(jax.linear_transpose(function, *types)([ad.instantiate_zeros(ct) for ct in cts]))
    return [next(found) if is_linear else None for is_linear in linear]


def _on_decoded(*flat: jax.Array, spec: GemmSpec) -> list[jax.Array]:
    return flatten(gemm(*encoded.decode(spec, spec.operands(flat))))


def _through_stored_weights(spec: GemmSpec, operands: Operands, ct: jax.Array) -> Tangent:
    """The cotangent of a, from a product that reads quantised or packed weights as they are stored.

    It is None unless a is the one linear operand of a bare product, and b has one axis of N.
    """
    a, *others = flatten(operands)
    is_bare = spec.formats.a.is_plain and not spec.fused
    if not (is_bare and isinstance(a, ad.UndefinedPrimal)) or linear_type(others) is not None:
        return None
    backward = toward(spec, a.aval, a="out", b="b", out="a")
    if len(backward.summed) != 1:
        return None
    (k,) = spec.b_steps
    weights = spec.formats.b._replace(k_axis=None if backward.summed == (k,) else k)
    return product(backward.replace(formats=Formats(b=weights)), ct, *others)


def _a_cotangent(spec: GemmSpec, operands: Operands, ct: jax.Array) -> Tangent:
    (b,), groups = operands.b, operands.groups
    if (aval := linear_type(operands.a)) is None:
        return None
    if groups and not spec.ragged_m:
        # The ragged axis must be in the first operand, and ct has the groups instead.
        return product(toward(spec, aval, a="b", b="out", out="a"), b, ct, *groups)
    return product(toward(spec, aval, a="out", b="b", out="a"), ct, b, *groups)


def _columns(spec: GemmSpec) -> Axes:
    """The axes of b other than K."""
    return tuple(label for label in spec.b if label in spec.out or label not in spec.a)


def _b_cotangent(spec: GemmSpec, operands: Operands, ct: jax.Array) -> tuple[Tangent, Tangent]:
    """Also returns ct summed to `_columns`, if the bias gradient can be had from that.

    The product reads all of ct anyway, so it sums the rows on the way.
    """
    if (aval := linear_type(operands.b)) is None:
        return None, None
    backward, columns = toward(spec, aval, a="a", b="out", out="b"), _columns(spec)
    bias, bias_axes = linear_type(operands.bias), spec.bias or ()
    if bias is not None and set(bias_axes) <= set(columns) and spec.recipe is None:
        dtype = bias.dtype if len(bias_axes) == len(columns) else accumulator(ct.dtype)
        backward = backward.replace(sum=columns, sum_dtype=dtype)
    results = gemm(backward, Operands(operands.a, (ct,), groups=operands.groups))
    return results.out[0], results.sum[0] if results.sum else None


def _addend_cotangent(parts: Parts, kept: Axes | None, ct: jax.Array, axes: Axes) -> Parts:
    """For an optional addend with the axes `kept`, from a cotangent that has those and more."""
    if kept is None or (aval := linear_type(parts)) is None:
        return (None,) * len(parts)
    if axes != kept:
        ct = sum_to(ct.astype(accumulator(ct.dtype)), axes, kept)
    return (cast_like(ct, aval),)


def _bias_cotangent(spec: GemmSpec, operands: Operands, ct: jax.Array, sums: Tangent) -> Parts:
    """`sums` are from `_b_cotangent`."""
    source, axes = (ct, spec.out) if sums is None else (sums, _columns(spec))
    bias_axes = spec.bias or ()
    if linear_type(operands.bias) is not None and not set(bias_axes) <= set(axes):
        # Each group has its own bias.
        wide = ct.astype(accumulator(ct.dtype))
        source = groups_lib.collect(spec, operands.groups, product, wide, spec.out, bias_axes)
        axes = bias_axes
    return _addend_cotangent(operands.bias, spec.bias, source, axes)


def cotangents(cts: Sequence[MaybeZero], *flat: MaybeLinear, spec: GemmSpec) -> list[Tangent]:
    given = [ct for ct in nonzero(cts) if ct is not None]
    if not given:
        return [None] * len(flat)
    if spec.is_encoded:
        da = _through_stored_weights(spec, spec.operands(flat), given[0])
        if da is not None:
            return [da, *[None] * (len(flat) - 1)]
    if not spec.only_adds:
        whole = _on_decoded if spec.is_encoded else unfused
        return transpose_through(functools.partial(whole, spec=spec), cts, flat)

    (ct,), operands = given, spec.operands(flat)
    if all(map(ad.is_undefined_primal, operands.a + operands.b)):
        raise ValueError("jax_gemm: a product is linear in one operand at a time, not in both.")
    da = _a_cotangent(spec, operands, ct)
    db, sums = _b_cotangent(spec, operands, ct)
    found = Operands(
        a=(da,),
        b=(db,),
        bias=_bias_cotangent(spec, operands, ct, sums),
        # A ragged product's residual is always the tangent of another with the same groups. That
        # one does not read the rows outside them, so their cotangents need not be zeroed.
        residual=_addend_cotangent(operands.residual, spec.residual, ct, spec.out),
        groups=(None,) * len(operands.groups),
    )
    return flatten(found)


ad.primitive_transposes[gemm_p] = cotangents
