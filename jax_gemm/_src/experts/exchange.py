"""Sends sorted rows to the devices of their experts, and back.

Each device sends one slice of rows for each peer and each of that peer's experts. The slices land
in the order of the experts, so the receiver sorts nothing. `offsets` works out where they all lie,
once, for both directions and both forms of the collective: `lax.ragged_all_to_all`, which moves
just the rows, and on a CPU, which lacks it, an `all_to_all` of one padded buffer for each peer.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir

from jax_gemm._src.core.aliases import Aval, AxisData, Size, Split
from jax_gemm._src.core.axes import vary_alike
from jax_gemm._src.core.dtypes import HALF_FLOATS
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent, nonzero
from jax_gemm._src.primitive.batching import Dim, to_front
from jax_gemm._src.primitive.primitive import make_primitive


class Slices(NamedTuple):
    """The slices of a buffer on this device. Each field is `[peers, slices for each peer]`."""

    starts: jax.Array
    sizes: jax.Array
    remote_starts: jax.Array  # Where each lies in the buffer on its peer.


class Link(NamedTuple):
    axes: Split
    capacity: Size  # The most rows that one device has for one peer.


def _starts(sizes: jax.Array) -> jax.Array:
    """For slices that follow each other in row-major order."""
    return jnp.cumsum(sizes.ravel(), dtype=np.int32).reshape(sizes.shape) - sizes


def offsets(counts: jax.Array, axes: Split) -> tuple[Slices, Slices]:
    """The slices where the tokens are, and those where the experts are.

    `counts[p, g]` is the number of this device's rows for expert g of peer p.
    """
    starts = _starts(counts)
    told = lax.all_to_all(jnp.stack([counts, starts], 1), axes, 0, 0, tiled=True)
    arriving, origins = told[:, 0], told[:, 1]
    landings = _starts(arriving.T).T
    targets = lax.all_to_all(landings, axes, 0, 0, tiled=True)
    return Slices(starts, counts, targets), Slices(landings, arriving, origins)


# Its operands are the rows, their `Slices`, and the `Slices` of the result, which has `count` rows.
exchange_p = make_primitive("jax_gemm_exchange")
exchange_p.def_abstract_eval(lambda x, *_, link, count: [x.update(shape=(count, *x.shape[1:]))])


def exchange(x: jax.Array, leaving: Slices, arriving: Slices, link: Link, count: Size) -> jax.Array:
    """Moves each slice of x's rows to its peer. Rows of the result in no slice are 0."""
    operands = vary_alike([x, *leaving, *arriving])
    moved: jax.Array = exchange_p.bind(*operands, link=link, count=count)[0]
    return moved


def _sides(flat: Sequence[jax.Array]) -> tuple[Slices, Slices]:
    return Slices(*flat[:3]), Slices(*flat[3:])


def ragged(x: jax.Array, *flat: jax.Array, link: Link, count: Size) -> list[jax.Array]:
    leaving, arriving = _sides(flat)
    zeros = jnp.zeros_like(x, shape=(count, *x.shape[1:]))
    numbers = (leaving.starts, leaving.sizes, leaving.remote_starts, arriving.sizes)
    return [lax.ragged_all_to_all(x, zeros, *(y.ravel() for y in numbers), axis_name=link.axes)]


def _slots(slices: Slices, capacity: Size, none: Size) -> jax.Array:
    """`[peers, capacity]`: the row in each slot of the padded buffers, or `none`."""

    def of_a_peer(starts: jax.Array, sizes: jax.Array) -> jax.Array:
        # Within a slice, rows and slots differ by a constant. It changes at the slice's first slot.
        first_slots, slot = _starts(sizes), lax.iota(np.int32, capacity)
        changes = jnp.diff(starts - first_slots, prepend=np.int32(0))
        shifts = jnp.zeros(capacity, np.int32).at[first_slots].add(changes, mode="drop")
        return jnp.where(
            slot < sizes.sum(dtype=np.int32), slot + jnp.cumsum(shifts, dtype=np.int32), none
        )

    return jax.vmap(of_a_peer)(slices.starts, slices.sizes)


def padded(x: jax.Array, *flat: jax.Array, link: Link, count: Size) -> list[jax.Array]:
    if x.dtype.name in HALF_FLOATS:
        # On a CPU, XLA would widen these floats before it sends them.
        (bits,) = padded(lax.bitcast_convert_type(x, np.uint16), *flat, link=link, count=count)
        return [lax.bitcast_convert_type(bits, x.dtype)]
    leaving, arriving = _sides(flat)
    buffers = x.at[_slots(leaving, link.capacity, x.shape[0])].get(mode="fill", fill_value=0)
    received = lax.all_to_all(buffers, link.axes, 0, 0, tiled=True)
    rows = _slots(arriving, link.capacity, count).ravel()
    # Inverting the slots lets the rows themselves be gathered, which is faster than a scatter.
    sources = jnp.full(count, rows.size, np.int32)
    sources = sources.at[rows].set(lax.iota(np.int32, rows.size), mode="drop")
    return [received.reshape(rows.size, *x.shape[1:]).at[sources].get(mode="fill", fill_value=0)]


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], **params: Any
) -> tuple[list[jax.Array], list[MaybeZero]]:
    (y,), (dx,) = exchange_p.bind(*flat, **params), nonzero(tangents[:1])
    if dx is None:
        return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]
    return [y], exchange_p.bind(dx, *flat[1:], **params)


def _transpose(
    cts: Sequence[MaybeZero], x: Any, *flat: jax.Array, link: Link, count: Size
) -> list[Tangent]:
    (ct,), (leaving, arriving) = nonzero(cts), _sides(flat)
    aval: Aval = x.aval
    dx = None if ct is None else exchange(ct, arriving, leaving, link, aval.shape[0])
    return [dx, *[None] * len(flat)]


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], dims: Sequence[Dim], *, link: Link, count: Size
) -> tuple[list[jax.Array], list[Dim]]:
    """The entries' rows follow each other in one buffer, and all their slices in one list."""
    if all(dim is None for dim in dims):
        return exchange_p.bind(*flat, link=link, count=count), [None]
    x, *numbers = to_front(axis_data, tuple(flat), dims)
    entries, rows = x.shape[:2]
    entry = lax.iota(np.int32, entries)[:, None, None]

    def joined(side: Slices, own: Size, remote: Size) -> Slices:
        moved = side.starts + entry * own, side.sizes, side.remote_starts + entry * remote
        return Slices(*(lax.collapse(y.swapaxes(0, 1), 1) for y in moved))

    leaving, arriving = _sides(numbers)
    sides = joined(leaving, rows, count), joined(arriving, count, rows)
    link = link._replace(capacity=entries * link.capacity)
    y = exchange(lax.collapse(x, 0, 2), *sides, link, entries * count)
    return [y.reshape(entries, count, *y.shape[1:])], [0]


_lower = functools.partial(mlir.lower_fun, multiple_results=True)
mlir.register_lowering(exchange_p, _lower(ragged))
mlir.register_lowering(exchange_p, _lower(padded), platform="cpu")
ad.primitive_jvps[exchange_p] = _jvp
ad.primitive_transposes[exchange_p] = _transpose
batching.fancy_primitive_batchers[exchange_p] = _batch
