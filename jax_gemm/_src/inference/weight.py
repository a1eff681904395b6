"""A value in a running function that is still packed.

Restating it changes only its view. Selecting matrices from it slices the packed arrays, and a
lookup decodes only its rows. Whatever else reads it gets all of it decoded, slowly but correctly.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.axes import explicit_sharding, resharded_freely, splits_to_rank
from jax_gemm._src.core.formats import PANEL
from jax_gemm._src.inference import digits
from jax_gemm._src.inference.digits import Axis, Cuts
from jax_gemm._src.inference.modes import Path
from jax_gemm._src.inference.packed_leaf import Layout
from jax_gemm._src.inference.views import Index, Selection, View
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.operands.qarray import QArray


def _floats(packed: Packed) -> jax.Array:
    weights = packed.unpack()
    floats: jax.Array = weights.dequantize() if isinstance(weights, QArray) else weights
    return floats


def or_nan(x: jax.Array, indices: jax.Array) -> jax.Array:
    """x, whose leading axes are those of `indices`, with NaN where an index is -1."""
    return jnp.where(lax.expand_dims(indices < 0, range(indices.ndim, x.ndim)), np.nan, x)


@jax.jit
def _columns(packed: Packed, indices: jax.Array) -> jax.Array:
    """Decodes these columns of one `[K, N]` matrix, as rows. They first make new panels."""
    (count,) = indices.shape
    panels = (count + PANEL - 1) // PANEL
    padding = panels * PANEL - count
    padded = lax.pad(jnp.maximum(indices, 0), indices.dtype.type(0), [(0, padding, 0)])
    padded = padded.reshape(panels, 1, PANEL)

    def take(x: jax.Array) -> jax.Array:
        # With an index for every axis, XLA has no reason to transpose the table.
        words = jnp.arange(x.shape[1]).reshape(-1, 1)
        return x.at[padded // PANEL, words, padded % PANEL].get(mode="promise_in_bounds")

    form = packed.format._replace(uneven=(0, packed.format.uneven[1]))
    taken, _ = jax.tree.map(take, packed).tree_flatten()
    rows = _floats(Packed.tree_unflatten((form,), taken)).T
    # Unlike a slice, this needs no proof that a symbolic count fits.
    return or_nan(lax.pad(rows, rows.dtype.type(0), [(0, -padding, 0), (0, 0, 0)]), indices)


@jax.custom_jvp
def _layer_of_halves(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]`. To slice 16-bit floats in a loop, XLA's CPU compiler would widen them all."""
    x, index = lax.optimization_barrier((x, index))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint16)[index], x.dtype)


_layer_of_halves.defjvps(lambda tangent, _, x, index: tangent[index], None)


def restacked(packed: Packed, stack: Axis, target: Sequence[Axis]) -> Packed:
    """Gives the packed arrays other leading axes."""

    def regroup(x: jax.Array) -> jax.Array:
        inner = digits.apart(digits.named(x.shape[-3:], [stack]))
        return digits.regrouped(x, (*digits.apart(stack), *inner), (*target, *inner))

    result: Packed = packed
    return result if tuple(target) == digits.apart(stack) else jax.tree.map(regroup, packed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """The `view` of a leaf, of which `packed` holds what `layout` says.

    After a gather, `packed` has one more axis in front, along which `choices` picks. The axes of
    `choices` are the digits `chosen`. The gather itself is put off, since a product can do without.
    """

    packed: Packed
    choices: jax.Array | None
    path: Path = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    view: View = dataclasses.field(metadata={"static": True})
    chosen: Axis = dataclasses.field(default=(), metadata={"static": True})

    def viewed(self, view: View) -> Self:
        return dataclasses.replace(self, view=view)

    def _typed(self, floats: jax.Array) -> jax.Array:
        for dtype in self.view.dtypes:
            floats = floats.astype(dtype)
        return floats

    def decoded(self, aval: Aval) -> jax.Array:
        def run(packed: Packed, choices: jax.Array | None) -> jax.Array:
            if choices is None:
                floats = _floats(packed)
            else:
                floats = or_nan(_floats(jax.tree.map(lambda x: x[choices], packed)), choices)
            source = (*digits.apart(self.chosen), *self.layout.axes)
            return self._typed(digits.regrouped(floats, source, self.view.axes))

        return resharded_freely(run, explicit_sharding(aval), self.packed, self.choices)

    def has_rows(self, picked: Axis) -> bool:
        """Whether these digits number the columns of its only matrix, which are a table's rows."""
        is_one_matrix = self.choices is None and not self.layout.stack
        return is_one_matrix and digits.merged(picked) == self.layout.n

    def rows(self, selection: Selection, index: Index, aval: Aval) -> jax.Array:
        def run(packed: Packed, index: jax.Array) -> jax.Array:
            rows = _columns(packed, index.reshape(-1))
            if selection.fill is not None:
                rows = jnp.where(index.reshape(-1, 1) < 0, selection.fill, rows)
            source = (selection.chosen or (), self.layout.k)
            return self._typed(digits.regrouped(rows, source, selection.view.axes))

        return resharded_freely(run, explicit_sharding(aval), self.packed, jnp.asarray(index))

    def stacked_along(self, picked: Axis) -> Self | None:
        """The same weights with these digits as the first packed axis, and out of the layout.

        It is None unless they number whole matrices.
        """
        cuts = Cuts(picked, *self.layout)
        if self.choices is not None or not cuts.nest:
            return None
        stack, picked = cuts.refine(self.layout.stack), cuts.refine(picked)
        if not set(picked) <= set(stack):
            return None
        rest = tuple(digit for digit in stack if digit not in picked)
        packed = restacked(self.packed, self.layout.stack, (picked, *digits.apart(rest)))
        return dataclasses.replace(self, packed=packed, layout=self.layout._replace(stack=rest))

    def at(self, selection: Selection, index: Index) -> Self:
        """Selects along the first axis of what `stacked_along` returned."""
        if selection.chosen is not None:
            choices, chosen = jnp.asarray(index), selection.chosen
            return dataclasses.replace(self, choices=choices, chosen=chosen, view=selection.view)
        packed = jax.tree.map(lambda x: x[index], self.packed)
        layer = dataclasses.replace(self, packed=packed, view=selection.view)
        return layer if isinstance(index, int) else layer.with_scales_of(self, index)

    def with_scales_of(self, stack: "Weight", index: jax.Array) -> Self:
        """This layer of `stack`, with any 16-bit scales sliced again, in a cheaper way."""

        def sliced(part: jax.Array, whole: jax.Array) -> jax.Array:
            return _layer_of_halves(whole, index) if whole.dtype.itemsize == 2 else part

        return dataclasses.replace(self, packed=jax.tree.map(sliced, self.packed, stack.packed))

    def placed(self, sharding: NamedSharding, *, is_constraint: bool) -> Self:
        """Reshards or constrains the packed arrays as the function would the weights."""
        spec = tuple(sharding.spec)
        if self.choices is not None or any(x is jax.P.UNCONSTRAINED for x in spec):
            return self
        given = splits_to_rank(sharding, len(self.view.axes))
        specs = self.layout.specs(self.packed, sharding.mesh.shape, self.view.axes, given)
        shardings = jax.tree.map(lambda x: sharding.update(spec=x), specs)
        place = lax.with_sharding_constraint if is_constraint else jax.sharding.reshard
        return dataclasses.replace(self, packed=place(self.packed, shardings))
