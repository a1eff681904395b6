"""Decides which stock products `accelerate` quantises for a recipe.

A recipe changes the results, so unlike the choice of a back end this does not go by what would be
faster, or by the number of rows. It takes the products that are layers: those that multiply all of
their rows by the same matrix, or by their own expert's.
"""

import math

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.fusion import Fusion
from jax_gemm._src.core.aliases import Atom
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import is_move, type_of
from jax_gemm._src.core.recipes import Recipe, RecipeName

# Weights with fewer inputs or outputs gain nothing, and are often no layer, like the frequencies of
# a rotary embedding.
_MIN_SIDE = 16
_READS = ("convert_element_type", "slice", "dynamic_slice", "split")


def _is_only_read(flow: Dataflow, atom: Atom) -> bool:
    """Whether it is an argument or a constant, which at most has been cut, cast or moved."""
    while (maker := flow.any_maker(atom)) is not None:
        if not (is_move(maker) or maker.primitive.name in _READS):
            return False
        atom = maker.invars[0]
    return True


def recipe_of(fusion: Fusion, name: RecipeName) -> Recipe | None:
    """How the recipe applies to a product, if it does."""
    spec, (a, b, *_) = fusion.spec, fusion.operands
    types = [type_of(atom) for atom in fusion.operands]
    has_floats = all(x.name in FLOATS for x in (types[0].dtype, types[1].dtype, spec.out_dtype))
    has_batch = any(label in spec.a and label in spec.b for label in spec.out)
    if not has_floats or has_batch or (spec.ragged and not spec.ragged_m):
        return None
    # Equinox writes `weight @ x`, and einsum may put either factor first.
    is_swapped = spec.ragged is None and (
        _is_only_read(fusion.flow, a) > _is_only_read(fusion.flow, b)
    )
    sizes, weights = spec.typical_sizes(types), spec.a if is_swapped else spec.b
    sides = spec.summed, tuple(label for label in weights if label in spec.out)
    if min(math.prod(sizes[label] for label in side) for side in sides) < _MIN_SIDE:
        return None
    return Recipe(name, ("w", "x", "dy")) if is_swapped else Recipe(name)
