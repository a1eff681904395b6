"""How a recipe quantises one factor of a product: what shares a scale, and how both are laid out.

A *line* is the elements that one sum runs over. The values end in the summed axes, so that each
line is contiguous, which is how all kernels for 8 bits want them. With blocks, zeros fill a line's
last block, and each group of a ragged sum moves to the start of a block. So the product sees only
equal, whole blocks.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_gemm._src.core.aliases import Aval, DType, Size
from jax_gemm._src.core.axes import Axes, select_sharding, shards, splits_of
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.formats import OperandFormat, Role, Scaling
from jax_gemm._src.core.spec import GemmSpec, Ragged

Sizes = Mapping[int, Size]


class Quantizer(NamedTuple):
    element: DType
    axes: Axes  # Those of the floats.
    summed: Axes  # Outermost first. A ragged one is last.
    block: int
    # With blocks, so many of the summed axes stay as they are, and the rest are merged into one.
    # That one has the label of the first of them.
    outer: int
    tiled: int | None  # The axis along which a block's worth of lines share their scales.
    # If each tensor has a single scale, the axes along which there are several tensors.
    tensors: Axes | None
    ragged: Ragged | None  # If the groups decide what shares a scale.
    config: Config

    @property
    def lines(self) -> Axes:
        return tuple(label for label in self.axes if label not in self.summed)

    @property
    def is_grouped(self) -> bool:
        """Whether each group of a ragged sum has scales of its own."""
        return self.ragged is not None and self.tensors is None

    @property
    def steps(self) -> Axes:
        """The summed axes of the values."""
        return self.summed[: self.outer + 1] if self.block else self.summed

    @property
    def value_axes(self) -> Axes:
        return self.lines + self.steps

    @property
    def scale_axes(self) -> Axes:
        if self.tensors is not None:
            return self.tensors
        if self.block:
            return self.steps + self.lines
        return self.lines if self.ragged is None else (self.ragged.group, *self.lines)

    @property
    def format(self) -> OperandFormat:
        return OperandFormat(
            self.element, scaling=Scaling.GIVEN, axes=self.scale_axes, has_blocks=bool(self.block)
        )

    def sizes(self, x: Aval, *groups: Aval) -> dict[int, Size]:
        """By label, for floats and group operands of these types."""
        sizes = dict(zip(self.axes, x.shape, strict=True))
        if self.ragged is not None:
            sizes[self.ragged.group] = groups[0].shape[-1]
        return sizes

    def blocks(self, sizes: Sizes) -> Size:
        """How many lie along the last axis of the values."""
        steps = math.prod(sizes[label] for label in self.summed[self.outer :])
        if self.ragged is not None:
            # A group that goes on from one index of the outer axes to the next may also begin
            # inside a block.
            goes_on = any(sizes[label] != 1 for label in self.summed[:-1])
            steps += sizes[self.ragged.group] * (self.block - 1) * (1 + goes_on)
        return -(-steps // self.block)

    def types(self, x: Aval, *groups: Aval) -> list[Aval]:
        """Those of the values and the scales. They are split like x, as far as blocks allow."""
        sizes, kept = self.sizes(x, *groups), self.axes
        value_sizes = sizes
        if self.block:
            k, blocks = self.steps[-1], self.blocks(sizes)
            value_sizes, sizes = sizes | {k: blocks * self.block}, sizes | {k: blocks}
            split = splits_of(x)[self.axes.index(k)]
            if split and blocks % shards(x.sharding.mesh.shape, split) != 0:
                kept = tuple(label for label in self.axes if label != k)
        sharding = select_sharding(x.sharding, self.axes, kept)
        return [
            x.update(
                shape=tuple(of[label] for label in axes),
                dtype=dtype,
                weak_type=False,
                sharding=select_sharding(sharding, kept, axes),
            )
            for axes, of, dtype in (
                (self.value_axes, value_sizes, self.element),
                (self.scale_axes, sizes, np.dtype(np.float32)),
            )
        ]

    def mapped(self, label: int, ragged: Ragged | None) -> "Quantizer":
        """The same for a stack of such floats, along a new first axis."""
        tensors = None if self.tensors is None else (label, *self.tensors)
        return self._replace(axes=(label, *self.axes), tensors=tensors, ragged=ragged)


def quantizer_of(spec: GemmSpec, role: Role, sizes: Sizes) -> Quantizer:
    """For a or b of a spec that has a recipe, and at least one summed axis."""
    recipe, ragged = spec.recipe, spec.ragged
    assert recipe is not None
    rule, part, axes = recipe.rule, recipe.part(role), getattr(spec, role)
    summed = spec.summed
    if ragged is not None and not spec.ragged_m:
        summed = (*(label for label in summed if label != ragged.axis), ragged.axis)
        outer = len(summed) - 1
    else:
        # Blocks run through all the summed axes, as if those were one.
        inner = (math.prod(sizes[label] for label in summed[i:]) for i in range(len(summed)))
        outer = max(
            (i for i, n in enumerate(inner) if rule.block and n % rule.block == 0), default=0
        )

    experts = ragged.sizes if ragged is not None and ragged.group in axes else ()
    lines = [label for label in axes if label not in summed]
    tensors = tuple(label for label in lines if label in recipe.mapped + experts)
    other = spec.b if role == "a" else spec.a
    columns = [label for label in lines if label not in tensors and label not in other]
    needs_groups = ragged is not None and ragged.axis in (axes if rule.per_tensor else summed)
    return Quantizer(
        element=jnp.dtype(rule.gradient_element if part == "dy" else rule.element),
        axes=axes,
        summed=summed,
        block=rule.block,
        outer=outer,
        tiled=columns[-1] if columns and part == "w" and rule.tiles_weights else None,
        tensors=tensors if rule.per_tensor else None,
        ragged=ragged if needs_groups else None,
        config=Config(spec.config.backend, sm_count=spec.config.sm_count),
    )
