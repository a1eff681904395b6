"""The head's rules for JAX's transformations.

A first derivative in x, plain weights or the bias is the primitive itself, of another kind. Any
other is JAX's derivative of the loop, which may keep each chunk's logits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad, batching

from jax_gemm._src.core.aliases import AxisData
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.spec import flatten
from jax_gemm._src.loss.head import Head, bind, head_p
from jax_gemm._src.loss.lowering import unsplit
from jax_gemm._src.primitive import autodiff
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim, new_label, to_front


def _jvp(
    flat: Sequence[jax.Array], flat_tangents: Sequence[MaybeZero], *, head: Head
) -> tuple[Sequence[jax.Array], Sequence[MaybeZero]]:
    given, tangents = head.arguments(flat), head.arguments(autodiff.nonzero(flat_tangents)).logits
    moving = tuple(
        name for name, parts in tangents._asdict().items() if any(t is not None for t in parts)
    )
    movable = {"a", "bias"} if head.spec.is_encoded else {"a", "b", "bias"}
    if head.kind != "value" or not movable.issuperset(moving):
        return autodiff.jvp_through(functools.partial(unsplit, head), flat, flat_tangents)
    top, log_sum, picked = bind(head, given)
    zero = ad.Zero(jax.typeof(top).to_tangent_aval())
    if not moving:
        return [top, log_sum, picked], [zero] * 3
    linear = head._replace(kind="tangent", moving=moving)
    moved = bind(linear, given._replace(statistics=(top, log_sum), linear=linear.moved(tangents)))
    return [top, log_sum, picked], [zero, *moved]


def _transpose(cts: Sequence[MaybeZero], *flat: Any, head: Head) -> list[Tangent]:
    """The tangent and the cotangent are each other's transposes."""
    given = head.arguments(flat)
    if head.kind == "value" or any(map(ad.is_undefined_primal, given._replace(linear=()).flat())):
        raise ValueError("cross_entropy is not linear, so it has no transpose. Use jax.vjp.")
    other = head._replace(kind="cotangent" if head.kind == "tangent" else "tangent")
    found = bind(other, given._replace(linear=tuple(map(ad.instantiate_zeros, cts))))
    return [None] * (len(flat) - len(found)) + [
        cast_like(ct, x.aval) if ad.is_undefined_primal(x) else None
        for ct, x in zip(found, given.linear, strict=True)
    ]


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], dims: Sequence[Dim], *, head: Head
) -> tuple[list[jax.Array], list[Dim]]:
    count = len(head.result_axes)
    if all(dim is None for dim in dims):
        return head_p.bind(*flat, head=head), [None] * count
    # All of the product's operands but x serve every token, as do their tangents.
    weights = range(1, len(flatten(head.spec.operand_axes)))
    is_shared = [i in weights or head.vocabulary in x for i, x in enumerate(head.operand_axes)]
    maps_weights = any(
        dim is not None for dim, shared in zip(dims, is_shared, strict=True) if shared
    )
    if not maps_weights and not any(head.vocabulary in axes for axes in head.result_axes):
        # The mapped axis is one more of the tokens'.
        spec, label = head.spec, new_label(head.spec)
        head = head._replace(spec=spec.replace(a=(label, *spec.a), out=(label, *spec.out)))
        operands = [
            x if shared else to_front(axis_data, (x,), (dim,))[0]
            for x, dim, shared in zip(flat, dims, is_shared, strict=True)
        ]
        return bind(head, head.arguments(operands)), [0] * count
    if axis_data.explicit_mesh_axis or axis_data.spmd_name:
        run = functools.partial(unsplit, head)
        return jax.vmap(run, tuple(dims), spmd_axis_name=axis_data.spmd_name)(*flat), [0] * count
    # Several heads, or a gradient of the weights for each example, take turns.
    is_mapped = [dim is not None for dim in dims]
    one = autodiff.as_function_of(lambda *x: bind(head, head.arguments(x)), flat, is_mapped)
    mapped = [
        to_front(axis_data, (x,), (d,))[0] for x, d in zip(flat, dims, strict=True) if d is not None
    ]
    return lax.map(lambda operands: one(*operands), mapped), [0] * count


ad.primitive_jvps[head_p] = _jvp
ad.primitive_transposes[head_p] = _transpose
batching.fancy_primitive_batchers[head_p] = _batch
