"""The equations that only restate a weight or select from it, and so need not read it.

A `View` says how a value in a jaxpr comes from one leaf of the parameters. The survey of a
function and its later runs both follow views with these rules, so they agree on what a weight is.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import DType, Equation
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import is_move, read_order, type_of
from jax_gemm._src.inference import digits
from jax_gemm._src.inference.digits import Axis

# These change where a value lies, and nothing else.
PLACEMENTS = ("sharding_constraint", "reshard", "mesh_cast")
_IDENTITIES = (*PLACEMENTS, "device_put", "name", "stop_gradient")


class View(NamedTuple):
    axes: tuple[Axis, ...]
    dtypes: tuple[DType, ...]  # That of the leaf, and then that of each cast.

    @property
    def is_rounded(self) -> bool:
        return any(x not in (self.dtypes[0], np.float32) for x in self.dtypes)


def restated(equation: Equation, view: View) -> View | None:
    """The result of an equation that keeps every element of its one operand, or else None."""
    name, params = equation.primitive.name, equation.params
    if len(equation.invars) != 1 or len(equation.outvars) != 1:
        return None
    if name in _IDENTITIES:
        return view
    if name == "convert_element_type" and params["new_dtype"].name in FLOATS:
        return view._replace(dtypes=(*view.dtypes, params["new_dtype"]))
    if not is_move(equation):
        return None
    shape = type_of(equation.outvars[0]).shape
    axes = digits.reshaped([view.axes[i] for i in read_order(equation)], shape)
    return None if axes is None else view._replace(axes=axes)


Index = int | jax.Array


class Selection(NamedTuple):
    """What an equation takes from a view, whose `picked` digits count as one axis."""

    picked: Axis
    view: View  # That of each result.
    # From the equation's other operands, the index along `picked` of each result.
    indices: Callable[[Sequence[jax.Array]], Sequence[Index]]
    # For a gather, the named digits of its array of indices. An index of -1 there gives NaN.
    chosen: Axis | None = None
    fill: float | None = None  # What a lookup of rows gives instead of that NaN.

    @property
    def takes_rows(self) -> bool:
        """Whether less than a matrix is left, as in a lookup in a table."""
        return sum(any(not x.is_named for x in axis) for axis in self.view.axes) < 2


def _parts(view: View, lengths: Sequence[int]) -> tuple[Axis, View, list[int]] | None:
    """Cuts each axis into parts of this length.

    Returns the digits that number the parts, the view of one, and how many each axis has.
    """
    picked, kept, counts = [], [], []
    for axis, length in zip(view.axes, lengths, strict=True):
        size = digits.size_of(axis)
        if length == 0 or size % length != 0:
            return None
        if (halves := digits.reshaped([axis], (size // length, length))) is None:
            return None
        picked.append(halves[0])
        kept.append(halves[1])
        counts.append(size // length)
    return digits.joined(picked), view._replace(axes=tuple(kept)), counts


def _slice(equation: Equation, view: View) -> Selection | None:
    starts, lengths = equation.params["start_indices"], type_of(equation.outvars[0]).shape
    is_strided = any(x != 1 for x in equation.params["strides"] or ())
    if is_strided or (parts := _parts(view, lengths)) is None:
        return None
    picked, kept, counts = parts
    index = 0
    for start, length, count in zip(starts, lengths, counts, strict=True):
        if start % length != 0:
            return None
        index = index * count + start // length
    return Selection(picked, kept, lambda _: [index])


def _split(equation: Equation, view: View) -> Selection | None:
    """For `split` into equal parts, and for `unstack`, which also drops the axis."""
    axis, shapes = equation.params["axis"], {type_of(x).shape for x in equation.outvars}
    count = len(equation.outvars)
    if equation.primitive.name == "unstack":
        kept = view._replace(axes=view.axes[:axis] + view.axes[axis + 1 :])
        return Selection(view.axes[axis], kept, lambda _: range(count))
    if len(shapes) > 1 or (parts := _parts(view, shapes.pop())) is None:
        return None
    return Selection(parts[0], parts[1], lambda _: range(count))


def _single_steps(equation: Equation, view: View) -> tuple[Axis, View, list[int]] | None:
    """`_parts`, if the equation takes either all or one step of each axis."""
    lengths, shape = equation.params["slice_sizes"], type_of(equation.invars[0]).shape
    is_single = all(length in (1, size) for length, size in zip(lengths, shape, strict=True))
    return _parts(view, lengths) if is_single else None


def _clamped_index(starts: Sequence[Index], counts: Sequence[int]) -> jax.Array:
    index = jnp.zeros((), np.int32)
    for start, count in zip(starts, counts, strict=True):
        if count != 1:
            index = index * count + jnp.clip(jnp.asarray(start).astype(int), 0, count - 1)
    return index


def _dynamic_slice(equation: Equation, view: View) -> Selection | None:
    if (parts := _single_steps(equation, view)) is None:
        return None
    picked, kept, counts = parts
    return Selection(picked, kept, lambda starts: [_clamped_index(starts, counts)])


def _gather(equation: Equation, view: View) -> Selection | None:
    numbers, fill = equation.params["dimension_numbers"], equation.params["fill_value"]
    fills = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    *batch, _ = type_of(equation.invars[1]).shape
    if numbers.operand_batching_dims or 0 in batch:
        return None
    if (parts := _single_steps(equation, view)) is None:
        return None
    picked, kept, counts = parts
    names = [() if x.size == 1 else (x,) for x in digits.named(batch, view.axes)]
    of_indices = iter(names)
    of_slices = (x for i, x in enumerate(kept.axes) if i not in numbers.collapsed_slice_dims)
    rank = type_of(equation.outvars[0]).ndim
    axes = tuple(next(of_slices if i in numbers.offset_dims else of_indices) for i in range(rank))

    def indices(operands: Sequence[jax.Array]) -> list[Index]:
        given = {x: operands[0][..., i].astype(int) for i, x in enumerate(numbers.start_index_map)}
        index = _clamped_index([given.get(axis, 0) for axis in range(len(counts))], counts)
        is_inside = jnp.ones((), bool)
        for axis, start in given.items() if fills else ():
            is_inside &= (start >= 0) & (start < counts[axis])
        index = jnp.broadcast_to(jnp.where(is_inside, index, -1), batch)
        return [index.squeeze([i for i, name in enumerate(names) if not name])]

    found = Selection(picked, view._replace(axes=axes), indices, digits.joined(names))
    if fills and not np.isnan(fill):
        return found._replace(fill=float(fill)) if found.takes_rows else None
    return found


_SELECTIONS = {
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}


def selection(equation: Equation, view: View) -> Selection | None:
    """What the equation selects from its first operand, if that is whole steps of some digits."""
    rule = _SELECTIONS.get(equation.primitive.name)
    return None if rule is None else rule(equation, view)
