"""Extends a fusion back over a dequantisation, so that its call reads the quantised values.

The new equations rebuild the `QArray` from the program's own arrays, and multiply by it as
`dot_general` would. They come from a `jit` whose static arguments hold no arrays, so equal layers
of a model share one trace. `stored_selection` decides whether they are used.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_gemm._src.accelerate import dequantization, inlining, offsets, rebuild
from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.dequantization import Dequantization, Step
from jax_gemm._src.accelerate.fusion import Fusion
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.axes import resharded_freely, vary_alike
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import elements, is_identity_call, traced_equation, type_of, types_of
from jax_gemm._src.core.spec import GemmSpec
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.ops import contraction
from jax_gemm._src.primitive.primitive import gemm_p


class _Plan(NamedTuple):
    """Its arrays are the values, the parameters' sources, a, and the spec's further operands."""

    spec: GemmSpec  # With the weights as a plain b, whose axes are those of the `QArray`.
    steps: tuple[Step, ...]
    parameters: int

    def _run(self, values: jax.Array, *arrays: jax.Array) -> jax.Array:
        weights = rebuild.rebuild(self.steps, values, arrays[: self.parameters])
        a, *others = arrays[self.parameters :]
        spec = self.spec.replace(out_sharding=None)
        operands = spec.operands([a, weights, *others])
        if weights.offset is not None:
            spec, operands = offsets.as_bias(spec, operands)
        return contraction.contract("accelerate", spec, operands)

    def run(self, *arrays: jax.Array) -> jax.Array:
        """Explicit mesh axes would refuse some reshapes of the parameters, so XLA splits those."""
        return resharded_freely(self._run, self.spec.out_sharding, *vary_alike(arrays))


@functools.lru_cache(maxsize=256)
def _function(plan: _Plan) -> Callable[..., jax.Array]:
    return jax.jit(plan.run)


_rebuilt = jax.jit(rebuild.rebuild, static_argnums=0)


class StoredFusion:
    """One call, which can replace a fusion's equations and those that decode its weights."""

    def __init__(self, flow: Dataflow, fusion: Fusion, side: int, found: Dequantization) -> None:
        """`side` is 0 if the weights are the product's left operand."""
        self.flow, self.fusion, self.side, self.found = flow, fusion, side, found
        self.rows = fusion.factors[1 - side].wide
        self.weights = fusion.given[side]

    @property
    def spec(self) -> GemmSpec:
        """The fusion's, with the weights as b."""
        spec = self.fusion.spec if self.side else contraction.swapped(self.fusion.spec)
        axes = rebuild.stored_axes(self.found.steps, self.weights.axes)
        return spec.replace(a=self.rows.axes, b=axes)

    @functools.cached_property
    def _equations(self) -> list[Equation]:
        plan = _Plan(self.spec, self.found.steps, len(self.found.arrays) - 1)
        arrays = [*self.found.arrays, self.rows.atom, *self.fusion.operands[2:]]
        call = traced_equation(_function(plan), self.fusion.product, arrays, [self.fusion.result])
        # A `QArray` refuses derivatives in its values, with an identity that has a rule of its own.
        # Stock JAX has them for fp8, and so has our primitive.
        return inlining.body_in_place(call, without=is_identity_call)

    @functools.cached_property
    def qarray(self) -> QArray:
        """The weights as the call rebuilds them, with types for leaves."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types_of(self.found.arrays)]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            weights: QArray = _rebuilt.eval_shape(self.found.steps, types[0], types[1:])
            return weights

    def call(self) -> Equation:
        """The call of our primitive on the quantised values."""
        return next(x for x in reversed(self._equations) if x.primitive is gemm_p)

    def equations(self) -> list[Equation]:
        return [*self.fusion.preparations, *self._equations]

    def unused(self) -> list[int]:
        """The equations of the dequantisation whose results nothing needs any more."""
        flow, gone = self.flow, {self.fusion.absorbed[0]}
        needed = {id(x) for equation in self.equations() for x in equation.invars}
        for index in sorted(set(self.found.equations), reverse=True):
            (result,) = flow.equations[index].outvars
            if id(result) not in needed and set(flow.users(result)) <= gone:
                gone.add(index)
        return sorted(gone - {self.fusion.absorbed[0]})


def _share_a_mesh(arrays: Sequence[Atom], operand: Atom) -> bool:
    """An array that is made inside `auto_axes` cannot be read outside."""
    meshes = {x.sharding.mesh for x in types_of([*arrays, operand])}
    return len({mesh for mesh in meshes if not mesh.empty}) <= 1


def find(flow: Dataflow, fusion: Fusion) -> StoredFusion | None:
    """The fusion with its weights read as they are stored, if the program dequantises them.

    The left operand counts as the weights only if it is the larger one, as in `w @ x`.
    """
    spec, (lhs, rhs) = fusion.spec, fusion.product.invars[:2]
    if spec.ragged is not None and not spec.ragged_m:
        return None
    may_be_left = spec.ragged is None and elements(lhs) >= elements(rhs)
    for side in (1, 0) if may_be_left else (1,):
        found = dequantization.find(flow, (lhs, rhs)[side])
        dtypes = {type_of((lhs, rhs)[1 - side]).dtype.name, spec.out_dtype.name}
        if found is not None and dtypes <= set(FLOATS) and _share_a_mesh(found.arrays, lhs):
            return StoredFusion(flow, fusion, side, found)
    return None
