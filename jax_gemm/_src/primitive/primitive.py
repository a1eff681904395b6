"""The GEMM primitive and its types.

Every product of ours is a call of this one primitive. Its only parameter is a `GemmSpec`, and its
operands and results are those of `Operands` and `Results`, flattened. The other modules of this
folder add the rules of JAX's transformations, and `backends.lowering` adds the lowering.
"""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Primitive

from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.axes import (
    explicit_sharding,
    select,
    select_sharding,
    select_type,
    splits,
    vary_alike,
)
from jax_gemm._src.core.formats import LANE, Role
from jax_gemm._src.core.spec import GemmSpec, Operands, Results, flatten
from jax_gemm._src.reference import reference

_PRIMITIVES: list[Primitive] = []


def make_primitive(name: str) -> Primitive:
    """One with several results, which runs eagerly through jit."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, object], ...], *flat: jax.Array) -> list[jax.Array]:
        return list(primitive.bind(*flat, **dict(params)))

    @primitive.def_impl
    def run_eagerly(*flat: jax.Array, **params: object) -> list[jax.Array]:
        # Under disable_jit the call would come straight back here.
        with jax.disable_jit(False):
            return list(compiled(tuple(params.items()), *flat))

    return primitive


def make_gemm_primitive(name: str) -> Primitive:
    """One that `gemms_saveable` saves, too."""
    _PRIMITIVES.append(make_primitive(name))
    return _PRIMITIVES[-1]


def is_gemm_primitive(primitive: Primitive) -> bool:
    return primitive in _PRIMITIVES


gemm_p = make_gemm_primitive("jax_gemm")


def gemm(spec: GemmSpec, operands: Operands, function: Unfused | None = None) -> Results:
    """A `function` takes the place of the activation, and leaves the epilogue to JAX."""
    if function is not None:
        return reference.evaluate(spec, operands, product, function)
    return spec.results(gemm_p.bind(*vary_alike(flatten(operands)), spec=spec))


def product(spec: GemmSpec, *flat: jax.Array) -> jax.Array:
    return gemm(spec, spec.operands(flat)).y


# A product with a recipe, one of whose factors is a tangent. `tangents.py` has its rules.
tangent_p = make_gemm_primitive("jax_gemm_tangent")


def tangent_product(spec: GemmSpec, linear: Role, *flat: jax.Array) -> jax.Array:
    """`product`, where the factor `linear` is a tangent."""
    if spec.recipe is None:
        return product(spec, *flat)
    if linear == "a" and spec.recipe.part("b") == "x" and spec.ragged is None:
        # Only a is kept in 8 bits.
        spec, linear, flat = spec.rearranged("b", "a", "out"), "b", flat[::-1]
    y: jax.Array = tangent_p.bind(*vary_alike(flat), spec=spec, linear=linear, kept=None)[0]
    return y


def unfused(*flat: jax.Array, spec: GemmSpec) -> list[jax.Array]:
    """Equals `gemm_p.bind`, with the products on our kernels and the epilogue in JAX."""
    return flatten(reference.evaluate(spec, spec.operands(flat), product))


def _grouped_type(spec: GemmSpec, group: int, a: Aval, b: Aval, sizes: Aval) -> Aval:
    dense = spec.without((group,))
    out = product_type(dense, a, select_type(b, spec.b, dense.b))
    if spec.ragged_m:
        return out
    with_groups: Aval = out.update(
        shape=select((*out.shape, sizes.shape[-1]), (*dense.out, group), spec.out),
        sharding=select_sharding(
            spec.out_sharding or out.sharding,
            spec.out if spec.out_sharding else dense.out,
            spec.out,
        ),
    )
    return with_groups


def product_type(spec: GemmSpec, a: Aval, b: Aval, *groups: Aval) -> Aval:
    """Asking dot_general gives JAX's own rules and errors for shardings and varying axes."""
    if spec.out_sharding and any(splits(spec.out_sharding)[len(spec.out) :]):
        raise ValueError(
            f"jax_gemm: out_sharding {spec.out_sharding.spec} splits more axes than the "
            f"{len(spec.out)} of the result. Give it at most one entry for each."
        )
    if spec.formats.b.is_packed:
        whole = tuple(LANE if label in spec.padded else label for label in spec.b)
        sharding = select_sharding(b.sharding, spec.b, whole)
        b = b.update(shape=spec.formats.b.tensor_shape(b.shape), sharding=sharding)
    if spec.ragged is not None:
        return _grouped_type(spec, spec.ragged.group, a, b, groups[0])
    dot, _ = lax.dot_general_p.abstract_eval(
        a.update(dtype=spec.out_dtype),
        b.update(dtype=spec.out_dtype),
        dimension_numbers=spec.dimension_numbers,
        precision=None,
        preferred_element_type=spec.out_dtype,
        out_sharding=spec.out_sharding
        and select_sharding(spec.out_sharding, spec.out, spec.dot_axes),
    )
    return select_type(dot.update(weak_type=False), spec.dot_axes, spec.out)


def result_types(*avals: Aval, spec: GemmSpec) -> list[Aval]:
    out = product_type(spec, *avals[:2], *spec.operands(avals).groups)
    axes = spec.result_axes
    sums = [select_type(out, spec.out, kept).update(dtype=spec.sum_dtype) for kept in axes.sum]
    if spec.sum_of == "b" and spec.ragged is None and explicit_sharding(avals[1]):
        # It is split like the operand, and not like a fully sharded weight's gradient.
        sums = [sums[0].update(sharding=select_sharding(avals[1].sharding, spec.b, axes.sum[0]))]
    return [out] * len(axes.out + axes.aux) + sums


gemm_p.def_abstract_eval(result_types)


def gemms_saveable(primitive: Primitive, *args: object, **params: object) -> bool:
    """A `jax.checkpoint` policy that saves the results of our GEMMs and of stock dots.

    JAX's own `dots_saveable` knows only the calls that `accelerate` makes, and recomputes others.

    >>> layer = jax.checkpoint(lambda x, w: jg.matmul(x, w) ** 2, policy=jg.gemms_saveable)
    >>> jax.grad(layer)(jnp.ones(2), jnp.ones(2)).tolist()
    [4.0, 4.0]
    """
    dots_saveable: Callable[..., bool] = jax.checkpoint_policies.dots_saveable
    return is_gemm_primitive(primitive) or dots_saveable(primitive, *args, **params)
