"""Decides which mesh axes split which axes of a GEMM.

The operands arrive split in some way, and the results are wanted split in some way. Among the
splits that those tensors have, a search finds the one for the product that needs the fewest
collectives. It is arithmetic on labels and sizes, and touches no array.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from jax_gemm._src.core.aliases import MeshShape, Shaped, Size, Split
from jax_gemm._src.core.axes import Axes, shards
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.spec import GemmSpec, flatten

# By label. An axis that is not listed is whole.
Layout = Mapping[int, Split]


def mesh_axes(layout: Layout, labels: Axes) -> Split:
    return tuple(axis for label in labels for axis in layout.get(label, ()))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each device multiplies its blocks of a and b, and the devices then add up their products."""

    spec: GemmSpec
    product: Layout
    scattered: int | None = None  # The axis of the result along which that sum leaves it split.

    @property
    def over_k(self) -> Split:
        spec = self.spec
        return mesh_axes(self.product, tuple(x for x in spec.a if x not in spec.out))

    @property
    def reduced(self) -> Split:
        """Besides K, the experts: each device leaves 0 in the rows of the experts that it lacks."""
        ragged = self.spec.ragged
        experts = (ragged.group,) if ragged is not None and self.spec.ragged_m else ()
        return self.over_k + mesh_axes(self.product, experts)

    @property
    def fused(self) -> bool:
        """Whether the epilogue runs in each device's kernel, or else in JAX after the sum."""
        spec = self.spec
        if self.over_k:
            return spec.fused in ((), ("dbias",))
        return not self.reduced or not (spec.aux or spec.derivative or spec.residual is not None)

    @property
    def output(self) -> Layout:
        layout = {label: split for label, split in self.product.items() if label in self.spec.out}
        if self.scattered is not None:
            layout[self.scattered] = layout.get(self.scattered, ()) + self.reduced
        return layout

    def operand_layouts(self) -> list[Layout]:
        axes = self.spec.operand_axes
        addends = self.product if self.fused else self.output
        scales = addends if self.spec.is_integer else self.product
        # Where a group starts depends on all the groups before it, so the sizes stay whole.
        leading = self.spec.ragged.sizes[:-1] if self.spec.ragged else ()
        groups = {label: self.product.get(label, ()) for label in leading}
        return (
            [self.product] * len(axes.a + axes.b)
            + [addends] * len(axes.bias + axes.residual + axes.z)
            + [scales] * len(axes.a_scale)
            + [self.product] * len(axes.a_zero_point)
            + [scales] * len(axes.b_scale)
            + [self.product] * len(axes.b_zero_point + axes.b_offset)
            + [self.product] * len(axes.b_outer_scale + axes.b_outer_offset)
            + [addends] * len(axes.requantize)
            + [groups] * len(axes.groups)
        )

    def result_layouts(self) -> list[Layout]:
        axes = self.spec.result_axes
        sums = self.output if self.spec.derivative else self.product
        return [self.output] * len(axes.out + axes.aux) + [sums] * len(axes.sum)

    @property
    def summed(self) -> Split:
        """The mesh axes over which the bias gradient is added up."""
        spec = self.spec
        if spec.sum is None:
            return ()
        rows = tuple(label for label in spec.out if label not in spec.sum)
        return mesh_axes(self.output, rows) if spec.derivative else self.over_k


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An operand as it arrives, or a result as it is wanted."""

    axes: Axes
    itemsize: int
    layout: Layout
    shape: tuple[int, ...]


class _Search:
    def __init__(
        self, spec: GemmSpec, mesh: MeshShape, sizes: dict[int, Size], tensors: list[Tensor]
    ) -> None:
        self.spec, self.sizes, self.tensors = spec, sizes, tensors
        self.operands = len(flatten(spec.operand_axes))
        self.shards = functools.partial(shards, mesh)

    def divides(self, label: int, split: Split) -> bool:
        """Panels, words and blocks stay whole."""
        sizes = [t.shape[t.axes.index(label)] for t in self.tensors if label in t.axes]
        units = 1 if label in self.spec.padded else math.gcd(*sizes)
        return units % self.shards(split) == 0

    def splits(self, label: int) -> list[Split]:
        """Those that some tensor has, also without the mesh axes that other labels have."""
        spec = self.spec
        seen = [t.layout.get(label, ()) for t in self.tensors]
        if spec.ragged is not None and label == spec.ragged.group:
            # The experts stay where they are, however few bytes their weights have.
            experts = seen[1 if spec.ragged_m else self.operands]
            return [experts if self.divides(label, experts) else ()]
        rivals = {x for t in self.tensors for y, xs in t.layout.items() if y != label for x in xs}
        cut = [tuple(itertools.takewhile(lambda x: x not in rivals, split)) for split in seen]
        return [split for split in dict.fromkeys((*seen, *cut, ())) if self.divides(label, split)]

    def placements(self) -> Iterator[Placement]:
        spec, wanted = self.spec, self.tensors[self.operands].layout
        leading = spec.ragged.sizes[:-1] if spec.ragged else ()
        # Whole rows that are quantised on the fly have their scales where the product is.
        pinned = leading + (spec.a if spec.formats.a.is_dynamic and spec.is_integer else ())
        for splits in itertools.product(*map(self.splits, spec.labels)):
            if len(set(flatten(splits))) < len(flatten(splits)):
                continue
            placement = Placement(spec, dict(zip(spec.labels, splits, strict=True)))
            for label in spec.out if placement.reduced else ():
                split = placement.product[label] + placement.reduced
                fits = wanted.get(label, ())[: len(split)] == split and self.divides(label, split)
                if fits and label not in pinned:
                    placement = dataclasses.replace(placement, scattered=label)
            yield placement

    def elements(self, axes: Axes, layout: Layout) -> float:
        whole: int = math.prod(self.sizes.get(label, 1) for label in axes)
        return whole / self.shards(mesh_axes(layout, axes))

    def moves(self, tensor: Tensor, source: Layout, target: Layout) -> list[float]:
        """Roughly the bytes of each collective with which XLA changes a tensor's layout."""
        pairs = [(source.get(label, ()), target.get(label, ())) for label in tensor.axes]
        losing = sum(new[: len(old)] != old for old, new in pairs)
        size = self.elements(tensor.axes, target) * tensor.itemsize
        if losing == 0 or all(old[: len(new)] == new for old, new in pairs):
            return [size] * losing  # Slices are free, and each axis takes a gather.
        before, after = (sorted(map(self.shards, side)) for side in zip(*pairs, strict=True))
        if before == after:
            return [size]  # Shards trade places.
        return [self.elements(tensor.axes, {}) * tensor.itemsize] * sum(n > 1 for n in before)

    def cost(self, placement: Placement) -> tuple[int, float, int]:
        spec = self.spec
        layouts = placement.operand_layouts() + placement.result_layouts()
        moved: list[float] = []
        for i, (tensor, used) in enumerate(zip(self.tensors, layouts, strict=True)):
            way = (tensor.layout, used) if i < self.operands else (used, tensor.layout)
            moved += self.moves(tensor, *way)
        wide = accumulator(spec.out_dtype).itemsize
        if placement.reduced:
            moved += [self.elements(spec.out, placement.product) * wide] * len(spec.operand_axes.b)
        devices = self.shards(mesh_axes(placement.product, spec.labels))
        return len(moved), sum(moved), -devices


def place(
    spec: GemmSpec, mesh: MeshShape, types: Sequence[Shaped], splits: Sequence[Sequence[Split]]
) -> Placement:
    """The placement with the fewest collectives, then the fewest bytes, then the most devices.

    `types` and `splits` describe the operands, then the results. `mesh` has each axis's size.
    """
    all_axes = flatten(spec.operand_axes) + flatten(spec.result_axes)
    tensors = [
        Tensor(axes, x.dtype.itemsize, dict(zip(axes, split, strict=True)), x.shape)
        for axes, x, split in zip(all_axes, types, splits, strict=True)
    ]
    search = _Search(spec, mesh, spec.sizes(types[: len(flatten(spec.operand_axes))]), tensors)
    return min(search.placements(), key=search.cost)
