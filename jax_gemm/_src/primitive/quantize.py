"""The primitive that quantises a factor for a recipe, and the products of its results.

It is bound only once a program has been differentiated: while it is lowered, or while a backward
pass is built. So `vmap` is the one transformation that it needs.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jax_gemm._src.core.aliases import Aval, AxisData
from jax_gemm._src.core.axes import freely, vary_alike
from jax_gemm._src.core.formats import Formats
from jax_gemm._src.core.quantizer import Quantizer, Sizes, quantizer_of
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten
from jax_gemm._src.primitive.batching import Dim, new_label, to_front
from jax_gemm._src.primitive.primitive import gemm, make_primitive
from jax_gemm._src.reference import quantization

# Its operands are the floats, and the group operands if the quantiser has groups.
quantize_p = make_primitive("jax_gemm_quantize")
quantize_p.def_abstract_eval(lambda *avals, quantizer: quantizer.types(*avals))


class Quantized(NamedTuple):
    values: jax.Array
    scale: jax.Array


def quantize(quantizer: Quantizer, x: jax.Array, groups: Parts) -> Quantized:
    operands = vary_alike([x, *(groups if quantizer.ragged else ())])
    return Quantized(*quantize_p.bind(*operands, quantizer=quantizer))


def dequantize(quantizer: Quantizer, like: Aval, x: Quantized, groups: Parts) -> jax.Array:
    """In float32. `like` is the type of the floats."""
    run = functools.partial(quantization.dequantize, quantizer, like)
    operands = vary_alike([*x, *(groups if quantizer.ragged else ())])
    return freely(lambda *flat: [run(*flat)], [like], *operands)[0]


def _refuse(*args: object, **params: object) -> NoReturn:
    raise TypeError(
        "jax_gemm: with a recipe, the gradient of the weights is made of 8-bit values, and cannot "
        "be differentiated again. For second derivatives in the weights, use recipe=None."
    )


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], dims: Sequence[Dim], *, quantizer: Quantizer
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in dims):
        return quantize_p.bind(*flat, quantizer=quantizer), [None, None]
    ragged, groups = quantizer.ragged, tuple(flat[1:])
    label = max(quantizer.axes + (ragged.sizes if ragged else ())) + 1
    if ragged is not None and any(dim is not None for dim in dims[1:]):
        ragged = ragged._replace(sizes=(label, *ragged.sizes))
        groups = to_front(axis_data, groups, dims[1:])
    mapped = quantizer.mapped(label, ragged)
    (x,) = to_front(axis_data, (flat[0],), dims[:1])
    return list(quantize(mapped, x, groups)), [0, mapped.scale_axes.index(label)]


ad.primitive_jvps[quantize_p] = _refuse
ad.primitive_transposes[quantize_p] = _refuse
batching.fancy_primitive_batchers[quantize_p] = _batch


def with_a_sum(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same call. If it is an outer product, it gains a summed axis of size 1."""
    if spec.summed:
        return spec, operands
    k = new_label(spec)
    a, b = (tuple(jnp.expand_dims(x, -1) for x in parts) for parts in operands[:2])
    return spec.replace(a=(*spec.a, k), b=(*spec.b, k)), operands._replace(a=a, b=b)


def on_values(
    spec: GemmSpec, operands: Operands, sizes: Sizes, a: Quantized | None = None
) -> list[jax.Array]:
    """Runs a call with a recipe on the quantised factors. The first may have been made already."""
    of_a, of_b = (quantizer_of(spec, role, sizes) for role in ("a", "b"))
    ragged, groups = spec.ragged, operands.groups
    a = a or quantize(of_a, operands.a[0], groups)
    b, b_scale = zip(*(quantize(of_b, part, groups) for part in operands.b), strict=True)
    if of_a.is_grouped and of_a.block:
        ragged = quantization.padded_ragged(of_a)
        whole = jax.typeof(groups[0]).sharding.update(spec=jax.P())
        like = jax.core.ShapedArray((), groups[0].dtype, sharding=whole)
        groups = tuple(
            freely(lambda *x: [quantization.padded_sizes(of_a, sizes, x)], [like], *groups)
        )
    spec = spec.replace(
        a=of_a.value_axes,
        b=of_b.value_axes,
        formats=Formats(of_a.format, of_b.format),
        ragged=ragged,
        precision=None,
    )
    values = operands._replace(a=(a.values,), a_scale=(a.scale,), b=b, b_scale=b_scale)
    return flatten(gemm(spec, values._replace(groups=groups)))


def with_recipe(spec: GemmSpec, *flat: jax.Array) -> list[jax.Array]:
    """Equals the call of a spec whose factors have yet to be quantised."""
    operands = spec.operands(flat)
    if 0 in spec.sizes(flat).values():
        return flatten(gemm(spec.replace(recipe=None), operands))
    spec, operands = with_a_sum(spec, operands)
    return on_values(spec, operands, spec.sizes(flatten(operands)))


def with_one_sum(spec: GemmSpec, *flat: jax.Array) -> list[jax.Array]:
    """Equals a call on quantised factors, with its summed axes merged as the kernels need them.

    They are adjacent in every operand. Those before a ragged one must have size 1.
    """
    *outer, k = spec.summed

    def merged(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        sizes = dict(zip(axes, x.shape, strict=True))
        steps = math.prod(sizes.get(label, 1) for label in spec.summed)
        return x.reshape([steps if label == k else sizes[label] for label in inner(axes)])

    def inner(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(label for label in axes if label not in outer)

    one = spec.replace(
        a=inner(spec.a),
        b=inner(spec.b),
        formats=Formats(*(form._replace(axes=inner(form.axes)) for form in spec.formats)),
        ragged=spec.ragged and spec.ragged._replace(sizes=inner(spec.ragged.sizes)),
    )
    return flatten(gemm(one, one.operands(list(map(merged, flat, flatten(spec.operand_axes))))))
