"""What one device does to bring tokens to its experts, and their results back.

A router first makes a plan, which is all the integers that the layer needs. Tokens then travel in
two stages. `send` crosses devices, and gives the lines that the experts will read. If those are not
yet sorted by expert, the plan says in which order the products read them.

This code runs where the mesh axes of its `Dispatch` are manual, or where there are none.
"""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.backends import notes
from jax_gemm._src.core.aliases import Size
from jax_gemm._src.core.axes import vary_alike
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.experts import exchange as exchange_lib
from jax_gemm._src.experts.dispatch import Dispatch
from jax_gemm._src.experts.rows import Index, collect, sum_of_rows, take


class Plan(NamedTuple):
    sizes: jax.Array  # The rows of each of this device's experts.
    order: jax.Array  # The number of the assignment in each sorted row.
    lookup: Index  # Between the tokens and those rows.
    slices: tuple[exchange_lib.Slices, ...] = ()  # If the sorted rows are exchanged.


class Router(Protocol):
    """`send`, `shares` and `receive` are linear. On one device, `receive` and `combine` return
    partial sums over the mesh axes that split the experts and not the tokens.
    """

    @property
    def sorts_lines(self) -> bool:
        """Whether `send` gives sorted rows. Otherwise they are read through the plan's index."""

    def plan(self, ids: jax.Array, first: jax.Array) -> tuple[Plan, jax.Array]:
        """Also returns which assignments are dropped for lack of capacity."""

    def send(self, plan: Plan, x: jax.Array) -> jax.Array: ...

    def shares(self, plan: Plan, weights: jax.Array) -> jax.Array:
        """The router's weight for each of the experts' rows."""

    def receive(self, plan: Plan, lines: jax.Array) -> jax.Array:
        """The transpose of `send`, which gives each token the sum of its lines."""

    def combine(self, plan: Plan, y: jax.Array, weights: jax.Array) -> jax.Array:
        """Gives each token the weighted sum of its experts' results."""


class _Sorted(NamedTuple):
    order: jax.Array
    places: jax.Array
    counts: jax.Array


def _sort(keys: jax.Array, count: Size) -> _Sorted:
    """Equal keys keep their order. Those that are `count` come last, and are not counted."""
    # Inside shard_map, argsort would claim that the order is the same on every device.
    keys, numbers = vary_alike([keys, lax.iota(np.int32, keys.size)])
    _, order = lax.sort_key_val(keys, numbers, is_stable=True)
    places = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    return _Sorted(order, places, jnp.zeros(count, np.int32).at[keys].add(1, mode="drop"))


def _plan(keys: jax.Array, count: Size, rows: Size) -> Plan:
    """For keys `[tokens, top_k]`, of which at most `rows` are under `count`."""
    order, places, sizes = _sort(keys.ravel(), count)
    order = order if rows == keys.size else order[:rows]
    places = jnp.where(keys < count, places.reshape(keys.shape), jnp.asarray(rows, np.int32))
    top_k = jnp.maximum(jnp.asarray(keys.shape[1], np.int32), 1)
    return Plan(sizes, order, Index(order // top_k, places))


@dataclasses.dataclass(frozen=True)
class _OnDevice:
    dispatch: Dispatch

    def _flat(self, x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(self.dispatch.sizes.tokens), x.shape[-1])

    def _shaped(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.dispatch.sizes.tokens, x.shape[-1])

    def _keys(self, ids: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Numbers the peers' experts, peer by peer. Any other assignment gets their count."""
        dispatch, own = self.dispatch, self.dispatch.sizes.experts
        ids = self._flat(ids)
        expert = ids - first  # A traced offset may be anything, so this may overflow.
        total = own * dispatch.expert_shards
        is_kept = (ids >= 0) & (ids >= first) & (expert >= 0) & (expert < total)
        shard, key = divmod(expert, jnp.maximum(jnp.asarray(own, np.int32), 1))
        overflows = jnp.zeros_like(is_kept)
        if dispatch.capacity is not None:
            shard = jnp.where(is_kept, shard, dispatch.expert_shards)
            _, places, counts = _sort(shard.ravel(), dispatch.expert_shards)
            before = (jnp.cumsum(counts, dtype=np.int32) - counts).at[shard].get(mode="clip")
            overflows = is_kept & (places.reshape(shard.shape) - before >= dispatch.capacity)
        step = own
        for name, size in reversed(dispatch.axes):
            shard, coordinate = divmod(shard, size)
            if name in dispatch.peer_axes:
                key, step = key + coordinate * step, step * size
            else:
                is_kept &= coordinate == lax.axis_index(name)
        keys = jnp.where(is_kept & ~overflows, key, jnp.asarray(step, np.int32))
        return keys, self._shaped(overflows)

    def _noted(self, plan: Plan) -> Plan:
        note = self.dispatch.note
        return plan._replace(sizes=notes.on_dispatch(plan.sizes, note)) if note else plan

    def _sorted_weights(self, plan: Plan, weights: jax.Array) -> jax.Array:
        """Each assignment counts as a token of its own, of width 1."""
        index = Index(plan.order, plan.lookup.places.reshape(weights.size, 1))
        return take(weights.reshape(weights.size, 1), index, weights.dtype)


class Gathering(_OnDevice):
    """Each device gets all its peers' tokens, and picks those of its experts. It may have none."""

    sorts_lines = False

    def _gathered(self, x: jax.Array) -> jax.Array:
        axes = self.dispatch.peer_axes
        return lax.all_gather(x, axes, tiled=True) if axes else x

    def plan(self, ids: jax.Array, first: jax.Array) -> tuple[Plan, jax.Array]:
        keys, overflows = self._keys(ids, first)
        own, axes = self.dispatch.sizes.experts, self.dispatch.peer_axes
        if axes:
            keys = self._gathered(keys) - own * lax.axis_index(axes)
            keys = jnp.where((keys >= 0) & (keys < own), keys, own)
        return self._noted(_plan(keys, own, self.dispatch.rows)), overflows

    def send(self, plan: Plan, x: jax.Array) -> jax.Array:
        return self._gathered(self._flat(x))

    def shares(self, plan: Plan, weights: jax.Array) -> jax.Array:
        return self._sorted_weights(plan, self.send(plan, weights))[:, 0]

    def receive(self, plan: Plan, lines: jax.Array) -> jax.Array:
        axes = self.dispatch.peer_axes
        return self._shaped(lax.psum_scatter(lines, axes, tiled=True) if axes else lines)

    def combine(self, plan: Plan, y: jax.Array, weights: jax.Array) -> jax.Array:
        return self.receive(plan, sum_of_rows(y, plan.lookup.places, self.send(plan, weights)))


class Exchanging(_OnDevice):
    """Each device sorts its own assignments, and sends each peer the rows of its experts."""

    sorts_lines = True

    def plan(self, ids: jax.Array, first: jax.Array) -> tuple[Plan, jax.Array]:
        dispatch, own = self.dispatch, self.dispatch.sizes.experts
        keys, overflows = self._keys(ids, first)
        plan = _plan(keys, dispatch.peers * own, min(dispatch.rows, keys.size))
        slices = exchange_lib.offsets(plan.sizes.reshape(dispatch.peers, own), dispatch.peer_axes)
        sizes = slices[1].sizes.sum(0, np.int32)
        return self._noted(plan._replace(sizes=sizes, slices=slices)), overflows

    def _link(self) -> exchange_lib.Link:
        return exchange_lib.Link(self.dispatch.peer_axes, self.dispatch.rows_per_peer)

    def _to_experts(self, plan: Plan, rows: jax.Array) -> jax.Array:
        of_tokens, of_experts = plan.slices
        return exchange_lib.exchange(rows, of_tokens, of_experts, self._link(), self.dispatch.rows)

    def _to_tokens(self, plan: Plan, rows: jax.Array) -> jax.Array:
        of_tokens, of_experts = plan.slices
        return exchange_lib.exchange(rows, of_experts, of_tokens, self._link(), plan.order.size)

    def send(self, plan: Plan, x: jax.Array) -> jax.Array:
        dtype = self.dispatch.sizes.dtypes[0]
        return self._to_experts(plan, take(self._flat(x), plan.lookup, dtype))

    def shares(self, plan: Plan, weights: jax.Array) -> jax.Array:
        return self._to_experts(plan, self._sorted_weights(plan, weights))[:, 0]

    def receive(self, plan: Plan, lines: jax.Array) -> jax.Array:
        rows = self._to_tokens(plan, lines)
        return self._shaped(collect(rows, plan.lookup, accumulator(rows.dtype)))

    def combine(self, plan: Plan, y: jax.Array, weights: jax.Array) -> jax.Array:
        rows = self._to_tokens(plan, y)
        return self._shaped(sum_of_rows(rows, plan.lookup.places, self._flat(weights)))


def on_a_device(dispatch: Dispatch) -> Router:
    return Exchanging(dispatch) if dispatch.name == "all_to_all" else Gathering(dispatch)
