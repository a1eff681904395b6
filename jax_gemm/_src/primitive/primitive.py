"""The GEMM primitive and its types. Other modules add its transformations and its lowering."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from jax_gemm._src.core.axes import (
    explicit_sharding,
    select,
    select_sharding,
    select_type,
    splits,
    vary_alike,
)
from jax_gemm._src.core.spec import LANE, GemmSpec, Operands, Results, flatten
from jax_gemm._src.reference import reference

_PRIMITIVES: list[Primitive] = []


def make_gemm_primitive(name: str) -> Primitive:
    """One that runs eagerly through jit, and that `gemms_saveable` saves."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: Any, *flat: jax.Array) -> Any:
        return primitive.bind(*flat, **dict(params))

    @primitive.def_impl
    def run_eagerly(*flat: jax.Array, **params: Any) -> Any:
        # Under disable_jit the call would come straight back here.
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *flat)

    _PRIMITIVES.append(primitive)
    return primitive


gemm_p = make_gemm_primitive("jax_gemm")


def gemm(spec: GemmSpec, operands: Operands, function: Any = None) -> Results:
    """A `function` takes the place of the activation, and leaves the epilogue to JAX."""
    if function is not None:
        return reference.evaluate(spec, operands, product, function)
    return spec.results(gemm_p.bind(*vary_alike(flatten(operands)), spec=spec))


def product(spec: GemmSpec, *flat: jax.Array) -> jax.Array:
    out: jax.Array = gemm(spec, spec.operands(flat)).out[0]
    return out


def unfused(*flat: jax.Array, spec: GemmSpec) -> list[jax.Array]:
    """Equals `gemm_p.bind`, with the products on our kernels and the epilogue in JAX."""
    return flatten(reference.evaluate(spec, spec.operands(flat), product))


def _grouped_type(spec: GemmSpec, group: int, a: Any, b: Any, sizes: Any) -> Any:
    dense = spec.without((group,))
    out = product_type(dense, a, select_type(b, spec.b, dense.b))
    if spec.ragged_m:
        return out
    return out.update(
        shape=select((*out.shape, sizes.shape[-1]), (*dense.out, group), spec.out),
        sharding=select_sharding(
            spec.out_sharding or out.sharding,
            spec.out if spec.out_sharding else dense.out,
            spec.out,
        ),
    )


def product_type(spec: GemmSpec, a: Any, b: Any, *groups: Any) -> Any:
    """Asking dot_general gives JAX's own rules and errors for shardings and varying axes."""
    if spec.out_sharding and any(splits(spec.out_sharding)[len(spec.out) :]):
        raise ValueError(
            f"jax_gemm: out_sharding {spec.out_sharding.spec} splits more axes than the "
            f"{len(spec.out)} of the result. Give it at most one entry for each."
        )
    if spec.padding is not None:
        whole = tuple(LANE if label in spec.padded else label for label in spec.b)
        sharding = select_sharding(b.sharding, spec.b, whole)
        b = b.update(shape=spec.b_shape(b.shape), sharding=sharding)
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
    return select_type(dot, spec.dot_axes, spec.out).update(weak_type=False)


@gemm_p.def_abstract_eval
def result_types(*avals: Any, spec: GemmSpec) -> list[Any]:
    out = product_type(spec, *avals[:2], *spec.operands(avals).groups)
    axes = spec.result_axes
    sums = [select_type(out, spec.out, kept).update(dtype=spec.sum_dtype) for kept in axes.sum]
    if spec.sum_of == "b" and spec.ragged is None and explicit_sharding(avals[1]):
        # It is split like the operand, and not like a fully sharded weight's gradient.
        sums = [sums[0].update(sharding=select_sharding(avals[1].sharding, spec.b, axes.sum[0]))]
    return [out] * len(axes.out + axes.aux) + sums


def gemms_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves the results of our GEMMs and of stock dots.

    JAX's own `dots_saveable` knows only the calls that `accelerate` makes, and recomputes others.

    >>> layer = jax.checkpoint(lambda x, w: jg.matmul(x, w) ** 2, policy=jg.gemms_saveable)
    >>> jax.grad(layer)(jnp.ones(2), jnp.ones(2)).tolist()
    [4.0, 4.0]
    """
    dots_saveable: Callable[..., bool] = jax.checkpoint_policies.dots_saveable
    return primitive in _PRIMITIVES or dots_saveable(primitive, *args, **params)
