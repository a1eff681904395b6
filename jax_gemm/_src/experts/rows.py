"""The two linear maps between tokens and rows that are sorted by expert.

`take` gives each row its token's line, and `collect` adds up each token's rows. They are each
other's transposes, and both are gathers. So no derivative of any order adds with atomics.

Rows that no token lists are in no group. What `take` puts there is arbitrary, and nothing reads it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jax_gemm._src.backends import lowering
from jax_gemm._src.backends.choice import Nested
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.aliases import Aval, AxisData, DType, MeshShape, Shaped, Split
from jax_gemm._src.core.axes import freely, partition_spec, vary_alike
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent, nonzero
from jax_gemm._src.primitive.batching import Dim, to_front
from jax_gemm._src.primitive.primitive import make_primitive
from jax_gemm._src.sharding import partition

# XLA stores the result of a gather before it reduces it, but not the terms of a written-out sum.
_MAX_WRITTEN_TERMS = 32


class Index(NamedTuple):
    """Both have the leading axes of the arrays that they index."""

    lines: jax.Array  # [..., rows]: the token of each row.
    places: jax.Array  # [..., tokens, top_k]: each token's rows. One past the last stands for none.


# The operands of both are an array and an `Index`, and their result has the given dtype.
take_p = make_primitive("jax_gemm_take")
collect_p = make_primitive("jax_gemm_collect")


def take(x: jax.Array, index: Index, dtype: DType) -> jax.Array:
    """From `[..., tokens, width]` to `[..., rows, width]`."""
    rows: jax.Array = take_p.bind(*vary_alike([x, *index]), dtype=dtype)[0]
    return rows


def collect(rows: jax.Array, index: Index, dtype: DType) -> jax.Array:
    """From `[..., rows, width]` to `[..., tokens, width]`. The sums run in the accumulator."""
    sums: jax.Array = collect_p.bind(*vary_alike([rows, *index]), dtype=dtype)[0]
    return sums


def sum_of_rows(rows: jax.Array, places: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """`collect` in plain JAX, for one matrix. `weights` have the shape of `places`."""
    wide, (tokens, top_k) = accumulator(rows.dtype), places.shape
    if 0 in (*rows.shape, *places.shape):
        return jnp.zeros_like(rows, wide, shape=(tokens, rows.shape[1]))

    def terms(choices: int | slice) -> jax.Array:
        own = places[:, choices]
        found = rows.at[own].get(mode="fill", fill_value=0, unique_indices=True).astype(wide)
        if weights is None:
            return found
        return found * jnp.where(own < rows.shape[0], weights[:, choices], 0)[..., None]

    if jax.export.is_symbolic_dim(top_k) or top_k > _MAX_WRITTEN_TERMS:
        return terms(slice(None)).sum(1)
    return functools.reduce(jnp.add, map(terms, range(top_k)))


def _taken(x: jax.Array, lines: jax.Array, _: jax.Array, *, dtype: DType) -> jax.Array:
    if 0 in (*x.shape, *lines.shape):
        return jnp.zeros_like(x, dtype, shape=(lines.shape[0], x.shape[1]))
    return x.astype(dtype).at[lines].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _collected(rows: jax.Array, _: jax.Array, places: jax.Array, *, dtype: DType) -> jax.Array:
    return sum_of_rows(rows, places).astype(dtype)


def _result_types(x: Aval, count: int, dtype: DType) -> list[Aval]:
    spec: Any = x.sharding.spec
    *leading, _, width = (*spec.partitions, *[None] * x.ndim)[: x.ndim]
    sharding = x.sharding.update(spec=spec.update(partitions=(*leading, None, width)))
    shape = (*x.shape[:-2], count, x.shape[-1])
    return [x.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)]


def taken_type(x: Aval, lines: Aval, _: Aval, *, dtype: DType) -> list[Aval]:
    return _result_types(x, lines.shape[-1], dtype)


def _collected_type(rows: Aval, _: Aval, places: Aval, *, dtype: DType) -> list[Aval]:
    return _result_types(rows, places.shape[-2], dtype)


def _register(primitive: Any, transposed: Any, on_a_matrix: Any, types: Any) -> None:
    def jvp(
        flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], *, dtype: DType
    ) -> tuple[list[jax.Array], list[MaybeZero]]:
        (y,), (dx,) = primitive.bind(*flat, dtype=dtype), nonzero(tangents[:1])
        if dx is None or not jnp.issubdtype(dtype, jnp.inexact):
            return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]
        return [y], primitive.bind(dx, *flat[1:], dtype=dtype)

    def transpose(cts: Sequence[MaybeZero], x: Any, *index: Any, dtype: DType) -> list[Tangent]:
        (ct,) = nonzero(cts)
        return [None if ct is None else transposed(ct, Index(*index), x.aval.dtype), None, None]

    def batch(
        axis_data: AxisData, flat: Sequence[jax.Array], dims: Sequence[Dim], *, dtype: DType
    ) -> tuple[list[jax.Array], list[Dim]]:
        if all(dim is None for dim in dims):
            return primitive.bind(*flat, dtype=dtype), [None]
        return primitive.bind(*to_front(axis_data, tuple(flat), dims), dtype=dtype), [0]

    def decide(
        site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, dtype: DType
    ) -> Nested:
        function = functools.partial(on_a_matrix, dtype=dtype)
        for _ in range(operands[0].ndim - 2):
            function = jax.vmap(function)

        def run(*flat: jax.Array) -> list[jax.Array]:
            return [function(*flat)]

        def share(
            _mesh: MeshShape, _types: Sequence[Shaped], splits: Sequence[Sequence[Split]]
        ) -> partition.Shares:
            whole, leading = partition_spec(splits[-1]), partition_spec(splits[-1][:-2])
            return partition.Shares([whole, leading, leading], [whole], run)

        mesh = partition.explicit_mesh((*operands, *results))
        if mesh is None or any(0 in x.shape for x in operands):
            return Nested(functools.partial(freely, run, results))
        return Nested(partition.on_explicit_axes(share, mesh, operands, results), mesh)

    primitive.def_abstract_eval(types)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    lowering.register(primitive, decide)


_register(take_p, collect, _taken, taken_type)
_register(collect_p, take, _collected, _collected_type)
