"""Arrays whose axes carry labels, as in einsum."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

Axes = tuple[int, ...]

T = TypeVar("T")


def select(values: Sequence[T], axes: Axes, wanted: Axes) -> tuple[T, ...]:
    """From one value per axis, those of the wanted axes."""
    return tuple(values[axes.index(label)] for label in wanted)


def positions(axes: Axes, wanted: Axes) -> tuple[int, ...]:
    return tuple(axes.index(label) for label in wanted)


def inserted(axes: Axes, position: int | None, label: int) -> Axes:
    return axes if position is None else (*axes[:position], label, *axes[position:])


def align(x: jax.Array, axes: Axes, target: Axes) -> jax.Array:
    """Orders x's axes as in `target`, with size 1 for those that it lacks."""
    x = jnp.transpose(x, positions(axes, tuple(label for label in target if label in axes)))
    return lax.expand_dims(x, [i for i, label in enumerate(target) if label not in axes])


def sum_to(x: jax.Array, axes: Axes, target: Axes) -> jax.Array:
    """The transpose of `align`: sums over the axes that `target` lacks."""
    summed = tuple(i for i, label in enumerate(axes) if label not in target)
    kept = tuple(label for label in axes if label in target)
    return align(x.sum(summed) if summed else x, kept, target)


def select_sharding(sharding: NamedSharding, axes: Axes, wanted: Axes) -> NamedSharding:
    spec: Any = sharding.spec
    partitions = (*spec.partitions, *[None] * len(axes))
    return sharding.update(spec=spec.update(partitions=select(partitions, axes, wanted)))


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """The sharding in an array's type, if its mesh has explicit axes."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def align_to(x: jax.Array, axes: Axes, result: jax.Array, result_axes: Axes) -> jax.Array:
    """`align`, with x sharded as those axes of `result` are, so that the two can be combined."""
    if (sharding := explicit_sharding(jax.typeof(result))) is not None:
        x = jax.sharding.reshard(x, select_sharding(sharding, result_axes, axes))
    return align(x, axes, result_axes)


def cast_like(x: jax.Array, aval: Any) -> jax.Array:
    """Gives x the dtype and the explicit sharding of `aval`."""
    sharding = explicit_sharding(aval)
    if sharding is not None and jax.typeof(x).sharding != sharding:
        x = jax.sharding.reshard(x, sharding)
    return x.astype(aval.dtype)
