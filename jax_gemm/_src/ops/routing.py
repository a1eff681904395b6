"""Sorts tokens by expert, and combines what the experts return."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gemm._src.core import compat
from jax_gemm._src.core.aliases import DType, PyTree, Size, Split
from jax_gemm._src.core.axes import partition_spec, shards, splits, splits_of, vary_alike
from jax_gemm._src.core.spec import PARAMS, GemmSpec, Operands, flatten

T = TypeVar("T")


class Routed(NamedTuple):
    rows: jax.Array  # One for each assignment, by expert, with the dropped ones last.
    sizes: jax.Array
    places: jax.Array  # Where in `rows` each assignment is.
    kept: jax.Array  # Whether it has an expert here.


def _permuted(x: jax.Array, order: jax.Array) -> jax.Array:
    # With unique indices the transpose adds nothing up, and so has no order that could vary.
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sorted_rows(top_k: Size, dtype: DType, x: jax.Array, order: jax.Array) -> jax.Array:
    return x.astype(dtype).at[order // jnp.maximum(top_k, 1)].get(mode="promise_in_bounds")


@_sorted_rows.defjvp
def _sorted_rows_jvp(
    top_k: Size,
    dtype: DType,
    primals: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """The same map as a repetition and a permutation, whose transposes have a fixed order."""
    tokens, width = primals[0].shape
    repeated = lax.broadcast_in_dim(tangents[0], (tokens, top_k, width), (0, 2))
    rows = _permuted(repeated.astype(dtype).reshape(tokens * top_k, width), primals[1])
    return _sorted_rows(top_k, dtype, *primals), rows


def _dispatch(x: jax.Array, ids: jax.Array, first: ArrayLike, count: Size, dtype: DType) -> Routed:
    x, top_k = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), ids.shape[-1]
    ids = ids.ravel()
    local = ids - first  # A traced offset may be anything, so this may overflow.
    is_here = (ids >= 0) & (ids >= first) & (local >= 0) & (local < count)
    expert = jnp.where(is_here, local, count)
    # Inside shard_map, argsort would claim that the order is the same on every device.
    expert, numbers = vary_alike([expert, lax.iota(np.int32, ids.size)])
    _, order = lax.sort_key_val(expert, numbers, is_stable=True)
    places = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    sizes = jnp.zeros(count, np.int32).at[expert].add(1, mode="drop")
    return Routed(_sorted_rows(top_k, dtype, *vary_alike([x, order])), sizes, places, is_here)


def _combine(routed: Routed, weights: jax.Array) -> jax.Array:
    y, _, places, kept = routed
    shares = jnp.where(kept.reshape(weights.shape), weights, 0)
    outputs = _permuted(y, places).reshape(*weights.shape, y.shape[-1])
    return (outputs.astype(weights.dtype) * shares[..., None]).sum(-2)


class Router:
    """Routes all the tokens together.

    x and the router's weights come in the accumulator type, so that every sum over a token's
    assignments runs in it, the transposed ones included.
    """

    def dispatch(
        self, x: jax.Array, ids: jax.Array, first: ArrayLike, count: Size, dtype: DType
    ) -> Routed:
        return _dispatch(x, ids, first, count, dtype)

    def layer(self, spec: GemmSpec, operands: Operands, last: bool) -> tuple[GemmSpec, Operands]:
        """Adapts a grouped layer to what `dispatch` returns."""
        return spec, operands

    def combine(self, routed: Routed, weights: jax.Array) -> jax.Array:
        return _combine(routed, weights)


class ShardedRouter(Router):
    """On explicit mesh axes, each device routes its own tokens to its own experts.

    What it dispatches has two more leading axes, for the shards of the tokens and of the experts.
    The products stay outside the shard_maps, where their partial sums are not narrowed.
    """

    _TOKENS, _EXPERTS = -1, -2  # The labels of those axes.

    def __init__(
        self,
        out: jax.NamedSharding,
        x: jax.Array,
        weights: Sequence[jax.Array],
        hidden_axis: int | None,
    ) -> None:
        """`out` is the sharding that the result should have, and `weights` are w_in and w_out.

        The hidden layer is split like `hidden_axis` of w_out.
        """
        self._mesh = out.mesh.abstract_mesh
        taken = compat.vmapped_mesh_axes()

        def usable(array: jax.Array) -> list[Split]:
            found = (*splits_of(jax.typeof(array)), (), (), ())
            return [tuple(axis for axis in split if axis not in taken) for split in found]

        matrices = list(map(usable, weights))
        self._experts = max((matrix[0] for matrix in matrices), key=len, default=())
        # Tokens that are split like the experts are gathered, and their results scattered again.
        self._tokens = [
            tuple(a for a in s if a not in self._experts) for s in usable(x)[: x.ndim - 1]
        ]
        self._wanted = splits(out)
        self._leading = (tuple(flatten(self._tokens)), self._experts)
        hidden = matrices[-1][hidden_axis] if matrices and hidden_axis else ()
        self._hidden = tuple(axis for axis in hidden if axis not in flatten(self._leading))

    def _per_shard(
        self,
        function: Callable[..., T],
        in_specs: tuple[jax.P, ...],
        out_specs: jax.P,
        *args: PyTree,
    ) -> T:
        mapped = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs)
        return mapped(*jax.sharding.reshard(args, in_specs))

    def dispatch(
        self, x: jax.Array, ids: jax.Array, first: ArrayLike, count: Size, dtype: DType
    ) -> Routed:
        own = count // shards(self._mesh.shape, self._experts)

        def local(x: jax.Array, ids: jax.Array, first: jax.Array) -> Routed:
            if self._experts:
                first += own * lax.axis_index(self._experts)
            return Routed(*(part[None, None] for part in _dispatch(x, ids, first, own, dtype)))

        tokens, leading = partition_spec(self._tokens), partition_spec(self._leading)
        return self._per_shard(local, (tokens, tokens, jax.P()), leading, x, ids, first)

    def layer(self, spec: GemmSpec, operands: Operands, last: bool) -> tuple[GemmSpec, Operands]:
        assert spec.ragged is not None
        count = shards(self._mesh.shape, self._experts)

        def by_shard(x: jax.Array) -> jax.Array:
            rest = [tuple(a for a in s if a not in self._experts) for s in splits_of(jax.typeof(x))]
            sharding = partition_spec((self._experts, (), *rest[1:]))
            shape = (count, x.shape[0] // count, *x.shape[1:])
            return lax.reshape(x, shape, out_sharding=sharding)

        both = (self._TOKENS, self._EXPERTS)
        out = partition_spec((*self._leading, (), () if last else self._hidden))
        per_expert = ("b", "bias", *PARAMS["b"])
        return spec.replace(
            formats=spec.formats._replace(b=spec.formats.b.with_leading_axis(self._EXPERTS)),
            a=both + spec.a,
            b=(self._EXPERTS, *spec.b),
            out=both + spec.out,
            bias=spec.bias and (self._EXPERTS, *spec.bias),
            ragged=spec.ragged._replace(sizes=both + spec.ragged.sizes),
            out_sharding=jax.NamedSharding(self._mesh, out),
        ), operands._replace(
            **{name: tuple(map(by_shard, getattr(operands, name))) for name in per_expert}
        )

    def combine(self, routed: Routed, weights: jax.Array) -> jax.Array:
        # The sum over the experts is scattered along the first axis that is wanted split by some.
        out, axis = [*self._tokens, ()], 0
        scattered: Split = ()
        for i, (own, wanted) in enumerate(zip(out, self._wanted, strict=False)):
            further = itertools.takewhile(self._experts.__contains__, wanted[len(own) :])
            if not scattered and wanted[: len(own)] == own:
                axis, scattered = i, tuple(further)
        out[axis] += scattered
        summed = tuple(name for name in self._experts if name not in scattered)

        def local(routed: Routed, weights: jax.Array) -> jax.Array:
            y = _combine(Routed(*(part[0, 0] for part in routed)), weights)
            if scattered:
                y = lax.psum_scatter(y, scattered, scatter_dimension=axis, tiled=True)
            return lax.psum(y, summed) if summed else y

        in_specs = (partition_spec(self._leading), partition_spec(self._tokens))
        return self._per_shard(local, in_specs, partition_spec(out), routed, weights)
