"""What takes the place of a leaf in the parameters that `for_inference` returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gemm._src.core.aliases import DType, MeshShape, PyTree, Shape, Split
from jax_gemm._src.core.axes import partition_spec, shards
from jax_gemm._src.inference import digits, modes
from jax_gemm._src.inference.digits import Axis, Digit
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.operands.record import Record


class Layout(NamedTuple):
    """How a leaf's elements make a stack of `[K, N]` matrices."""

    stack: Axis  # Each of its digits is a leading axis.
    k: Axis
    n: Axis

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *digits.apart(self.stack), self.k, self.n

    @property
    def shape(self) -> Shape:
        return tuple(map(digits.size_of, self.axes))

    @property
    def panel_axes(self) -> tuple[Axis, ...]:
        """What the axes of a packed array run over. The columns of a panel come last."""
        return *digits.apart(self.stack), self.n, self.k, ()

    def specs(
        self, packed: Packed, mesh_shape: MeshShape, axes: Sequence[Axis], splits: Sequence[Split]
    ) -> PyTree:
        """A spec for each array of `packed`, if the weights have these axes, split in this way."""
        *stack, n, k, _ = digits.moved_splits(splits, axes, self.panel_axes)
        stack = [
            split if digit.size % shards(mesh_shape, split) == 0 else ()
            for split, digit in zip(stack, self.stack, strict=True)
        ]

        def spec(array: jax.Array) -> jax.P:
            counts = shards(mesh_shape, n), shards(mesh_shape, k)
            keeps_n, keeps_k = modes.stays_split(packed, array, *counts)
            return partition_spec([*stack, n if keeps_n else (), k if keeps_k else (), ()])

        return jax.tree.map(spec, packed)


class PackedLeaf(Record):
    """A leaf as a `Packed`, with the shape and dtype that it had. It is a pytree."""

    LEAVES = ("packed",)
    STATIC = ("shape", "dtype_name", "places")
    packed: Packed
    shape: Shape
    dtype_name: str
    # The layout in plain tuples, so that a pickle names no class for it.
    places: tuple[tuple[tuple[int, int], ...], ...]

    def __init__(self, packed: Packed, shape: Shape, dtype: DType, layout: Layout) -> None:
        places = tuple(tuple((int(x.stride), int(x.size)) for x in axis) for axis in layout)
        self._set(packed=packed, shape=tuple(shape), dtype_name=dtype.name, places=places)

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        shape, dtype_name, places = fields
        return tuple(shape), dtype_name, tuple(tuple(map(tuple, axis)) for axis in places)

    @property
    def dtype(self) -> DType:
        dtype: DType = jnp.dtype(self.dtype_name)
        return dtype

    @property
    def layout(self) -> Layout:
        return Layout(*(tuple(Digit(*x) for x in axis) for axis in self.places))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple[object, ...]]:
        """A checkpoint stores keys and shapes, and all panels look alike.

        So the key says what they hold, and a checkpoint cannot be restored into parameters that
        would misread it.
        """
        (packed,), static = self.tree_flatten()
        places = (
            f"_{role}{size}by{stride}"
            for role, axis in zip("skn", self.places, strict=True)
            for stride, size in axis
        )
        # JAX also builds this node around things that are no `Packed`, such as a sharding.
        element = packed.format.dtype if isinstance(packed, Packed) else "packed"
        return [(jax.tree_util.DictKey(element + "".join(places)), packed)], static
