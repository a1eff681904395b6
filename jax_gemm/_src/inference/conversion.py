"""Packs one leaf, a piece at a time, and shards the result as the leaf was.

Quantising and packing a matrix takes several temporaries of its size in float32. So a leaf is cut
into pieces, each some columns of one matrix, whose panels are written into the result in place.
A leaf in NumPy, which may be a mapped file, goes to the device in those pieces too.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding

from jax_gemm._src.core.aliases import DType, PyTree, Shape, Shaped
from jax_gemm._src.core.axes import explicit_sharding, shards, splits, splits_to_rank
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.core.formats import PANEL
from jax_gemm._src.inference import digits, modes
from jax_gemm._src.inference.modes import Mode, Path
from jax_gemm._src.inference.packed_leaf import Layout, PackedLeaf
from jax_gemm._src.operands.packed import Packed, panels_of

# A matrix is cut into about so many pieces, but into none with fewer than so many elements.
_PIECES, _MIN_PIECE = 8, 1 << 16


def dtype_of(leaf: Shaped) -> DType:
    """The dtype that the function sees. JAX reads NumPy's float64 as float32 by default."""
    dtype: DType = jnp.result_type(float) if leaf.dtype == np.float64 else leaf.dtype
    return dtype


@functools.lru_cache(maxsize=256)
def _packed_type(shape: Shape, dtype: str, mode: Mode) -> Packed:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        matrices = jax.ShapeDtypeStruct(shape, dtype)
        packed: Packed = jax.eval_shape(functools.partial(modes.packed_in, mode), matrices)
        return packed


def _sharding_of(leaf: Any) -> NamedSharding | None:
    """A traced leaf shows only its explicit axes."""
    if isinstance(leaf, jax.core.Tracer):
        return explicit_sharding(jax.typeof(leaf))
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A leaf, how it is to be packed, and what that would give."""

    leaf: Any
    layout: Layout
    mode: Mode

    @property
    def types(self) -> Packed:
        """The shapes and dtypes of the packed leaf."""
        return _packed_type(self.layout.shape, dtype_of(self.leaf).name, self.mode)

    @functools.cached_property
    def shardings(self) -> PyTree | None:
        if (sharding := _sharding_of(self.leaf)) is None:
            return None
        axes, given = digits.axes_of(self.leaf.shape), splits_to_rank(sharding, self.leaf.ndim)
        specs = self.layout.specs(self.types, sharding.mesh.shape, axes, given)
        return jax.tree.map(lambda spec: sharding.update(spec=spec), specs)

    @property
    def loses_a_split(self) -> bool:
        """Whether the panels would be split over fewer devices than the leaf."""
        before, after = _sharding_of(self.leaf), self.shardings
        if before is None or after is None:
            return False
        counts = [shards(x.mesh.shape, sum(splits(x), ())) for x in (before, panels_of(after))]
        return counts[1] < counts[0]


def _in_leaf_order(layout: Layout) -> digits.Axis:
    """A leaf can be reshaped to have an axis for each of these digits."""
    return tuple(sorted(digits.joined(layout), reverse=True))


def _pack_box(box: jax.Array, layout: Layout, mode: Mode) -> Packed:
    """Packs all or a part of a leaf, whose axes are the digits in the leaf's order."""
    order = _in_leaf_order(layout)
    box = box.transpose([order.index(digit) for digit in digits.joined(layout)])
    matrices = box.reshape(*box.shape[: len(layout.stack)], digits.size_of(layout.k), -1)
    return modes.packed_in(mode, matrices)


class _Piece(NamedTuple):
    starts: tuple[int, ...]  # Along each digit, in the leaf's order.
    sizes: Shape
    place: tuple[int, ...]  # Where it starts in the packed arrays.


def _pieces(layout: Layout, is_split: list[bool]) -> Iterator[_Piece]:
    """`is_split` goes by the packed axes. Cutting one that is split would gather it."""
    columns, *_ = layout.n
    elements = digits.size_of(layout.k + layout.n)
    inner = digits.size_of(layout.n[1:])
    unit = PANEL // math.gcd(PANEL, inner)
    wanted = max(elements // _PIECES, _MIN_PIECE) * columns.size // elements
    steps = dict.fromkeys(layout.stack, 1) | {columns: max(wanted // unit, 1) * unit}
    steps = {x: x.size if is_split[i] else step for i, (x, step) in enumerate(steps.items())}
    order = _in_leaf_order(layout)
    for corner in itertools.product(*(range(0, x.size, step) for x, step in steps.items())):
        starts = dict(zip(steps, corner, strict=True))
        yield _Piece(
            starts=tuple(starts.get(x, 0) for x in order),
            sizes=tuple(min(steps.get(x, x.size), x.size - starts.get(x, 0)) for x in order),
            place=(*corner[:-1], corner[-1] * inner // PANEL, 0, 0),
        )


Shardings = tuple[NamedSharding, ...] | None


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7, 8), donate_argnums=0)
def _write_piece(
    arrays: list[jax.Array],
    source: jax.Array,
    starts: tuple[int, ...],
    place: tuple[int, ...],
    source_shape: Shape,
    sizes: Shape,
    layout: Layout,
    mode: Mode,
    shardings: Shardings,
) -> tuple[list[jax.Array], jax.Array]:
    """Returns the arrays with a box of `source` packed into them, and whether it was finite."""
    starts = tuple(
        0 if size == full else start
        for start, size, full in zip(starts, sizes, source_shape, strict=True)
    )
    # XLA's CPU compiler would widen all of a 16-bit source in order to slice it.
    bits = lax.bitcast_convert_type(source, f"uint{8 * source.dtype.itemsize}")
    box = lax.dynamic_slice(bits.reshape(source_shape), starts, sizes)
    box = lax.bitcast_convert_type(box, source.dtype)
    parts = jax.tree.leaves(_pack_box(box, layout, mode))
    arrays = [_updated(x, part, place, layout.stack) for x, part in zip(arrays, parts, strict=True)]
    if shardings is not None:
        arrays = lax.with_sharding_constraint(arrays, list(shardings))
    return arrays, jnp.isfinite(box).all()


def _updated(array: jax.Array, part: jax.Array, place: Shape, stack: digits.Axis) -> jax.Array:
    """A constant start tells XLA that an axis is written whole, and may stay split."""
    stacked = array.reshape(*(x.size for x in stack), -1, *array.shape[-2:])
    starts = [0 if a == b else x for x, a, b in zip(place, stacked.shape, part.shape, strict=True)]
    return lax.dynamic_update_slice(stacked, part, starts).reshape(array.shape)


def _by_shard(layout: Layout, sharding: NamedSharding) -> tuple[Layout, list[bool]]:
    """Makes each shard of N a matrix of the stack, so that a piece takes columns from every shard.

    Also returns which of the new layout's packed axes are split. `sharding` is that of the panels.
    """
    *stack, n, _, _ = (shards(sharding.mesh.shape, split) for split in splits(sharding))
    is_split = [count > 1 for count in stack]
    halves = digits.reshaped([layout.n], (n, digits.size_of(layout.n) // n))
    if halves is None:
        return layout, [*is_split, True]
    by_shard = layout._replace(stack=layout.stack + halves[0], n=halves[1])
    return by_shard, [*is_split, *[True] * len(halves[0]), False]


def _on_auto_axes(sharding: NamedSharding) -> NamedSharding:
    mesh: Any = sharding.mesh
    auto = jax.sharding.Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)
    return NamedSharding(auto, sharding.spec)


def _in_pieces(path: Path, plan: Plan) -> Packed:
    leaf, layout, mode = plan.leaf, plan.layout, plan.mode
    types, tree = jax.tree.flatten(plan.types)
    wanted = jax.tree.leaves(plan.shardings)
    is_split = [False] * len(layout.panel_axes)
    devices = [leaf.sharding if getattr(leaf, "committed", False) else None] * len(types)
    shardings: Shardings = None
    if wanted:
        leaf = jax.device_put(leaf, _on_auto_axes(leaf.sharding))
        shardings = tuple(map(_on_auto_axes, wanted))
        devices = list(shardings)
        layout, is_split = _by_shard(layout, wanted[0])
    arrays = [jnp.zeros(x.shape, x.dtype, device=y) for x, y in zip(types, devices, strict=True)]
    shape = tuple(digit.size for digit in _in_leaf_order(layout))
    on_host = leaf.reshape(shape) if isinstance(leaf, np.ndarray) else None
    for starts, sizes, place in _pieces(layout, is_split):
        source, source_shape = leaf, shape
        if on_host is not None:
            box = tuple(slice(x, x + size) for x, size in zip(starts, sizes, strict=True))
            source, source_shape = on_host[box], sizes
        arrays, is_finite = _write_piece(
            arrays, source, starts, place, source_shape, sizes, layout, mode, shardings
        )
        # Reading the flag waits for the piece, so no two are in memory at once.
        if not is_finite and mode is not None:
            raise ValueError(
                f"for_inference: {describe(str(path), leaf)} holds NaN or inf, which no scale "
                'stands for. Replace such values, or let quantize give "unpacked" for this path.'
            )
    packed: Packed = jax.tree.unflatten(tree, jax.device_put(arrays, wanted) if wanted else arrays)
    return packed


def _traced(plan: Plan) -> Packed:
    """Inside a trace, the order of the work and its memory are XLA's."""
    layout, mode, shardings = plan.layout, plan.mode, plan.shardings

    def run(leaf: jax.Array) -> Packed:
        return _pack_box(leaf.reshape([x.size for x in _in_leaf_order(layout)]), layout, mode)

    leaf = plan.leaf if isinstance(plan.leaf, jax.Array) else jnp.asarray(plan.leaf)
    if (explicit := explicit_sharding(jax.typeof(leaf))) is None:
        return (
            run(leaf) if shardings is None else lax.with_sharding_constraint(run(leaf), shardings)
        )
    with jax.sharding.use_abstract_mesh(explicit.mesh.abstract_mesh):
        specs = jax.tree.map(lambda x: x.spec, shardings)
        axes = explicit.mesh.explicit_axes
        packed: Packed = jax.sharding.auto_axes(run, axes=axes, out_sharding=specs)(leaf)
        return packed


def _abstract(plan: Plan) -> Packed:
    types, shardings = plan.types, plan.shardings
    if shardings is None:
        shardings = jax.tree.map(lambda _: plan.leaf.sharding, types)
    packed: Packed = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        types,
        shardings,
    )
    return packed


def convert(path: Path, plan: Plan) -> PackedLeaf:
    """Packs an array. For a `jax.ShapeDtypeStruct`, it gives those of the result."""
    leaf = plan.leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        packed = _abstract(plan)
    elif any(isinstance(x, jax.core.Tracer) for x in (leaf, lax.iota(np.int32, 1))):
        packed = _traced(plan)
    else:
        with jax.set_mesh(None):
            packed = _in_pieces(path, plan)
    return PackedLeaf(packed, leaf.shape, dtype_of(leaf), plan.layout)
