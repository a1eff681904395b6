"""Arrays whose axes carry labels, as in einsum."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jax_gemm._src.core.aliases import Aval, MeshShape, PyTree, Split

Axes = tuple[int, ...]

T = TypeVar("T")


class Labelled(NamedTuple):
    """An argument's parts, without the axes along which it broadcasts."""

    name: str
    parts: tuple[Any, ...]
    axes: Axes
    text: str  # As the caller passed it, for messages.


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
    """A wanted axis that is not among `axes` is left whole."""
    spec: Any = sharding.spec
    partitions = dict(zip(axes, spec.partitions, strict=False))
    return sharding.update(spec=spec.update(partitions=tuple(map(partitions.get, wanted))))


def select_type(aval: Aval, axes: Axes, wanted: Axes) -> Aval:
    selected: Aval = aval.update(
        shape=select(aval.shape, axes, wanted),
        sharding=select_sharding(aval.sharding, axes, wanted),
    )
    return selected


def explicit_sharding(aval: Aval) -> NamedSharding | None:
    """The sharding in an array's type, if its mesh has explicit axes."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def cotangent_sharding(aval: Aval) -> NamedSharding | None:
    """`explicit_sharding`, for a gradient.

    An array that was made outside the current mesh has no mesh in its type. It counts as whole on
    every device, and so does its gradient.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if aval.sharding.mesh.empty and mesh.explicit_axes:
        return NamedSharding(mesh, jax.P(*[None] * aval.ndim))
    return explicit_sharding(aval)


def on_mesh(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Replicates an array from outside on the mesh of `sharding`.

    If it were split straight away, JAX would leave its gradient split, against its type.
    """
    is_outside = jax.typeof(x).sharding.mesh.empty
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if is_outside else x


def align_to(x: jax.Array, axes: Axes, result: jax.Array, result_axes: Axes) -> jax.Array:
    """`align`, with x sharded as those axes of `result` are, so that the two can be combined."""
    if (sharding := explicit_sharding(jax.typeof(result))) is not None:
        x = jax.sharding.reshard(on_mesh(x, sharding), select_sharding(sharding, result_axes, axes))
    return align(x, axes, result_axes)


def unsplit(x: jax.Array) -> jax.Array:
    """x on every device, if its type has a sharding."""
    sharding = explicit_sharding(jax.typeof(x))
    return x if sharding is None else jax.sharding.reshard(x, sharding.update(spec=jax.P()))


def cast_like(x: jax.Array, aval: Aval) -> jax.Array:
    """Gives x the dtype and the explicit sharding of `aval`."""
    sharding = explicit_sharding(aval)
    if sharding is not None and jax.typeof(x).sharding != sharding:
        x = jax.sharding.reshard(on_mesh(x, sharding), sharding)
    elif aval.sharding.mesh.empty and any(splits_of(jax.typeof(x))):
        x = unsplit(x)
    return x.astype(aval.dtype)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, marks each array as varying over every mesh axis that any of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if axes == union else lax.pcast(x, tuple(sorted(union - axes, key=str)), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def splits(sharding: NamedSharding) -> list[Split]:
    """For each entry of its spec, the mesh axes that really split that axis, outermost first."""
    spec: Any = sharding.spec
    names = (x if isinstance(x, tuple) else () if x is None else (x,) for x in spec.partitions)
    return [tuple(name for name in split if sharding.mesh.shape[name] > 1) for split in names]


def splits_to_rank(sharding: NamedSharding, rank: int) -> list[Split]:
    """`splits`, with one entry for each axis of an array of this rank."""
    return [*splits(sharding), *[()] * rank][:rank]


def splits_of(aval: Aval) -> list[Split]:
    return splits_to_rank(aval.sharding, aval.ndim)


def shards(mesh_shape: MeshShape, split: Split) -> int:
    return math.prod(mesh_shape[axis] for axis in split)


def resharded_freely(
    function: Callable[..., jax.Array], sharding: NamedSharding | None, *args: PyTree
) -> jax.Array:
    """Leaves the steps of `function` to XLA, and gives its result any explicit `sharding`."""
    if sharding is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        axes = sharding.mesh.explicit_axes
        result: jax.Array = jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding)(
            *args
        )
        return result


def freely(
    function: Callable[..., list[jax.Array]], types: Sequence[Aval], *args: PyTree
) -> list[jax.Array]:
    """`resharded_freely` for several results, each of which gets the sharding of one of `types`."""
    arguments = map(jax.typeof, jax.tree.leaves(args))
    found = next(filter(None, map(explicit_sharding, (*types, *arguments))), None)
    if found is None:
        return function(*args)
    wanted = [explicit_sharding(x) or found.update(spec=jax.P()) for x in types]
    with jax.sharding.use_abstract_mesh(found.mesh.abstract_mesh):
        run = jax.sharding.auto_axes(function, axes=found.mesh.explicit_axes, out_sharding=wanted)
        return list(run(*args))


def partition_spec(entries: Iterable[Split]) -> jax.P:
    return jax.P(*(split or None for split in entries))
