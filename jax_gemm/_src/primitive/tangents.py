"""The rules of a tangent's product under a recipe, in which quantisation counts as the identity.

In forward mode, the tangent is multiplied as it is by the values that the other factor was rounded
to, so the result is linear in it. In reverse mode the product is transposed into an ordinary call
with the recipe, which quantises both of its factors anew along its own sum.

For the gradient of the weights, that call needs x only in 8 bits. So when JAX separates the forward
pass from the backward one, x is quantised in the former, and its floats need not be kept.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad, batching, partial_eval

from jax_gemm._src.core.aliases import Aval, AxisData
from jax_gemm._src.core.axes import explicit_sharding
from jax_gemm._src.core.formats import Role
from jax_gemm._src.core.quantizer import Quantizer, quantizer_of
from jax_gemm._src.core.spec import GemmSpec, Operands, flatten, typical_size
from jax_gemm._src.primitive import autodiff, transpose
from jax_gemm._src.primitive import batching as batching_lib
from jax_gemm._src.primitive import quantize as quantize_lib
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import product, product_type, tangent_p, tangent_product
from jax_gemm._src.primitive.quantize import Quantized


class Kept(NamedTuple):
    """Says that a is quantised for the weights' gradient. Its scales then come after b."""

    quantizer: Quantizer
    floats: Aval


def evaluate(*flat: jax.Array, spec: GemmSpec, linear: Role, kept: Kept | None) -> list[jax.Array]:
    if kept is not None:
        values, b, scale, *groups = flat
        a = quantize_lib.dequantize(*kept, Quantized(values, scale), tuple(groups))
        return [product(spec.replace(recipe=None), a, b, *groups)]
    operands = spec.operands(flat)
    if 0 not in spec.sizes(flat).values():
        spec, operands = quantize_lib.with_a_sum(spec, operands)
        role: Role = "b" if linear == "a" else "a"
        (x,), quantizer = (
            getattr(operands, role),
            quantizer_of(spec, role, spec.sizes(flatten(operands))),
        )
        rounded = quantize_lib.quantize(quantizer, x, operands.groups)
        x = quantize_lib.dequantize(quantizer, jax.typeof(x), rounded, operands.groups)
        operands = operands._replace(**{role: (x,)})
    return [product(spec.replace(recipe=None), *flatten(operands))]


@tangent_p.def_abstract_eval
def _result_types(*avals: Aval, spec: GemmSpec, linear: Role, kept: Kept | None) -> list[Aval]:
    return [product_type(spec, *((kept.floats, avals[1], *avals[3:]) if kept else avals))]


def _jvp(
    flat: Sequence[jax.Array],
    tangents: Sequence[MaybeZero],
    *,
    spec: GemmSpec,
    linear: Role,
    kept: Kept | None,
) -> tuple[list[jax.Array], list[MaybeZero]]:
    call = functools.partial(tangent_p.bind, spec=spec, linear=linear, kept=kept)
    (y,), (a, b, *rest), (da, db, *_) = call(*flat), flat, autodiff.nonzero(tangents)
    terms = []
    for role, left, right in (("a", da, b), ("b", a, db)):
        if left is not None and right is not None:
            # Where both factors are tangents, neither is rounded.
            floats = functools.partial(product, spec.replace(recipe=None))
            terms.append(
                call(left, right, *rest)[0] if role == linear else floats(left, right, *rest)
            )
    return [y], [sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(y).to_tangent_aval())]


def _transpose(
    cts: Sequence[MaybeZero],
    *flat: Any,
    spec: GemmSpec,
    linear: Role,
    kept: Kept | None,
) -> list[Tangent]:
    (ct,) = autodiff.nonzero(cts)
    if kept is None or ct is None:
        return transpose.cotangents(cts, *flat, spec=spec)
    values, b, scale, *groups = flat
    backward = transpose.toward(spec, b.aval, a="a", b="out", out="b")
    sizes = backward.sizes([kept.floats, ct, *groups])
    operands = Operands((), (ct,), groups=tuple(groups))
    (db,) = quantize_lib.on_values(backward, operands, sizes, Quantized(values, scale))
    return [None, db, *[None] * (1 + len(groups))]


def _batch(
    axis_data: AxisData,
    flat: Sequence[jax.Array],
    dims: Sequence[Dim],
    *,
    spec: GemmSpec,
    linear: Role,
    kept: Kept | None,
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*flat, spec=spec, linear=linear, kept=kept), [None]
    if kept is not None:
        run = functools.partial(evaluate, spec=spec, linear=linear, kept=kept)
        return jax.vmap(run, tuple(dims), spmd_axis_name=axis_data.spmd_name)(*flat), [0]
    (a, b), (a_dim, b_dim) = flat[:2], dims[:2]
    ragged, groups = batching_lib.map_groups(spec, axis_data, tuple(flat[2:]), dims[2:])
    if ragged != spec.ragged:
        (a,), a_dim = batching_lib.to_front(axis_data, (a,), (a_dim,)), 0
        if not spec.ragged_m:
            (b,), b_dim = batching_lib.to_front(axis_data, (b,), (b_dim,)), 0
    whole, dim = batching_lib.map_product(spec, axis_data, a_dim, b_dim)
    return [tangent_product(whole.replace(ragged=ragged), linear, a, b, *groups)], [dim]


def _bytes(types: Sequence[Aval]) -> int:
    return sum(typical_size(x.size) * x.dtype.itemsize for x in types)


def _keeping(spec: GemmSpec, a: Aval, b: Aval, *groups: Aval) -> Kept | None:
    """How a is kept for the gradient of b, if it is an input and that takes less memory."""
    backward, sizes = spec.rearranged("a", "out", "b"), spec.sizes((a, b, *groups))
    if (
        not spec.recipe
        or spec.recipe.part("a") != "x"
        or not backward.summed
        or 0 in sizes.values()
    ):
        return None
    quantizer = quantizer_of(backward, "a", sizes)
    return Kept(quantizer, a) if _bytes(quantizer.types(a, *groups)) < _bytes([a]) else None


# What each of JAX's separations has kept so far. Gate and up thus share one copy of their input.
_kept_in: weakref.WeakKeyDictionary[object, list[tuple[Kept, list[jax.Array], Quantized]]] = (
    weakref.WeakKeyDictionary()
)


def _quantized_once(trace: object, kept: Kept, known: list[jax.Array]) -> Quantized:
    made = _kept_in.setdefault(trace, [])
    for how, source, result in made:
        if how == kept and list(map(id, source)) == list(map(id, known)):
            return result
    made.append((kept, known, quantize_lib.quantize(kept.quantizer, known[0], tuple(known[1:]))))
    return made[-1][-1]


def _separate(trace: Any, *tracers: Any, spec: GemmSpec, linear: Role, kept: Kept | None) -> Any:
    """Known operands belong to the forward pass, and are kept for the backward one."""
    a, b, *groups = tracers
    waits_for_b = not b.is_known() and all(x.is_known() for x in (a, *groups))
    if kept is None and linear == "b" and waits_for_b:
        types = [x.aval for x in tracers]
        if (kept := _keeping(spec, *types)) is not None:
            values, scale = _quantized_once(trace, kept, [x.pval.get_known() for x in (a, *groups)])
            tracers = (values, b, scale, *groups)
            spec = spec.replace(out_sharding=explicit_sharding(product_type(spec, *types)))
    params = {"spec": spec, "linear": linear, "kept": kept}
    return trace.default_process_primitive(tangent_p, tracers, params)


ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.fancy_primitive_batchers[tangent_p] = _batch
partial_eval.custom_partial_eval_rules[tangent_p] = _separate
