"""How the parameters of a quantised array cut its axes into blocks.

Equal blocks follow from the shapes, and so survive any split that keeps them whole. A last block
that is partial does not, so the array notes such an axis in its pytree structure. That note is
checked against the shapes whenever it is used, because `jax.tree.map` and `vmap` can change them.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_gemm._src.core.aliases import Shape, Shaped, Size
from jax_gemm._src.core.dtypes import describe

# For each axis, the size of its blocks if the last one is partial, and otherwise 0.
Partial = tuple[int, ...]
# For each such axis: its place, counted from the end, its size, and that of its blocks. Pickled
# tree structures hold these, so they are plain tuples.
Notes = tuple[tuple[int, int, int], ...]


class Cut(NamedTuple):
    """An array of parameters, and along each axis how many values share one of them."""

    array: jax.Array
    block: Shape


def count(size: Size, block: Size) -> Size:
    """How many blocks cover `size` elements."""
    return -(-size // block)


def is_size(x: object) -> bool:
    """Whether it is a positive integer."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool) and int(x) > 0


def notes_of(shape: Shape, block: Sequence[Size]) -> Notes:
    pairs = enumerate(zip(shape, block, strict=True), -len(shape))
    return tuple(
        (axis, int(size), int(steps))
        for axis, (size, steps) in pairs
        if steps not in (0, 1, size) and size % steps != 0
    )


def sizes(values: Shape, params: Shape, partial: Partial) -> Shape:
    """Along each axis, how many values share one of these parameters."""

    def one(size: Size, own: Size, block: int) -> Size:
        if block and own == count(size, block):
            return block
        return 1 if size in (0, own) else size if own == 1 else size // own

    return tuple(map(one, values, params, partial))


def _counts(params: Mapping[str, Shaped], axis: int) -> set[Size]:
    return {x.shape[axis] for x in params.values()} - {1}


def _listed(params: Mapping[str, Shaped]) -> str:
    return " and ".join(describe(name, x) for name, x in params.items())


def located(notes: Notes, values: Shaped, params: Mapping[str, Shaped]) -> Partial:
    """Finds the noted axes again. They may have been transposed, or have gained or lost others."""
    partial = [0] * values.ndim
    for axis, size, block in notes:
        blocks = {count(size, block)} - {1}
        fitting = [
            i
            for i in range(-values.ndim, 0)
            if values.shape[i] == size and _counts(params, i) == blocks and not partial[i]
        ]
        if axis in fitting or len(fitting) == 1:
            partial[axis if axis in fitting else fitting[0]] = block
        elif blocks:
            raise ValueError(
                f"QArray: it was made with blocks of {block} along an axis of {size}, which no "
                f"longer fits {describe('values', values)} with {_listed(params)}. An axis that "
                "ends in a partial block cannot be sliced or mapped. Make a new QArray with block=."
            )
    return tuple(partial)


def check_fit(values: Shaped, params: Mapping[str, Shaped], partial: Partial) -> None:
    """All other axes must have equal blocks."""
    for name, x in params.items():
        if not all(
            block or own in (1, full) or (0 < own < full and full % own == 0)
            for own, full, block in zip(x.shape, values.shape, partial, strict=True)
        ):
            raise misfit(name, x, values)


def misfit(name: str, params: Shaped, values: Shaped) -> ValueError:
    return ValueError(
        f"QArray: {describe(name, params)} does not fit {describe('values', values)}. It needs the "
        "same rank, and along each axis size 1, the full size, or a number of equal blocks. For a "
        "partial last block, pass block=."
    )


def stated(block: object, values: Shaped, params: Mapping[str, Shaped]) -> Notes:
    """Checks the argument `block` of a QArray."""
    if not (
        isinstance(block, Sequence)
        and len(block) == values.ndim
        and all(is_size(x) or jax.export.is_symbolic_dim(x) for x in block)
    ):
        raise ValueError(
            f"QArray: block={block!r} must have one positive integer for each axis of "
            f"{describe('values', values)}, such as (32, 1) for blocks of 32 in [K, N] weights."
        )
    for axis, (size, steps) in enumerate(zip(values.shape, block, strict=True)):
        counts = _counts(params, axis)
        if size == 0 or (steps in (1, size) and counts <= {size if steps == 1 else 1}):
            continue
        if any(map(jax.export.is_symbolic_dim, (size, steps))) and size % steps != 0:
            raise ValueError(
                f"QArray: block={block} leaves a partial block along axis {axis} of "
                f"{describe('values', values)}, which then needs a fixed size."
            )
        wanted = count(size, steps)
        # Parameters may have different equal blocks. `block` then tells the common ones.
        is_equal = size % steps == 0 and len(counts) > 1
        if ({math.lcm(*counts)} if is_equal else counts or {1}) != {wanted}:
            raise ValueError(
                f"QArray: block={tuple(block)} cuts axis {axis} of {describe('values', values)} "
                f"into {wanted} blocks, which does not fit {_listed(params)}."
            )
    notes = notes_of(values.shape, block)
    for _, size, steps in notes:
        twin = size, count(size, steps)
        if twin[1] > 1 and any(
            own != steps and (full, count(full, own)) == twin
            for full, own in zip(values.shape, block, strict=True)
        ):
            raise ValueError(
                f"QArray: block={tuple(block)} cuts two axes of {describe('values', values)} into "
                f"{twin[1]} blocks of different sizes, so a transposition could not be told from "
                "the shapes. Repeat the parameters along one of them, and pass a smaller block."
            )
    return notes


def warn_if_ambiguous(values: Shaped, params: Mapping[str, Shaped]) -> None:
    """Checkpoints cut axes into powers of two, whose number may happen to divide the axis."""
    for name, x in params.items():
        for axis, (size, own) in enumerate(zip(values.shape, x.shape, strict=True)):
            if any(map(jax.export.is_symbolic_dim, (size, own))) or not 1 < own < size:
                continue
            block = size // own
            power = 1 << (block - 1).bit_length()
            if power != block and _counts(params, axis) == {count(size, power)}:
                equal = sizes(values.shape, x.shape, (0,) * values.ndim)
                other = (*equal[:axis], power, *equal[axis + 1 :])
                warnings.warn(
                    f"jax_gemm.QArray: {describe(name, x)} is read as equal blocks of {block} "
                    f"along axis {axis} of {describe('values', values)}, but blocks of {power} "
                    f"with a partial last one would be as many. Say which with block={equal} or "
                    f"block={other}.",
                    stacklevel=3,
                )
                return
