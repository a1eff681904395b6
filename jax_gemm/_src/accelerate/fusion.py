"""Grows a stock product into one call of our primitive, with what precedes and follows it."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.backends import scopes
from jax_gemm._src.core.axes import Axes, explicit_sharding, positions, select, select_type
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import FLOATS, WIDE
from jax_gemm._src.core.spec import GemmSpec
from jax_gemm._src.ops import dot_general
from jax_gemm._src.ops import ragged as ragged_lib
from jax_gemm._src.primitive import widened
from jax_gemm._src.primitive.primitive import gemm_p


def is_plain(equation: Any) -> bool:
    """Whether the primitive can have the meaning and the types of this product."""
    atoms = (*equation.invars, *equation.outvars)
    specs = [atom.aval.sharding.spec for atom in atoms]
    return (
        all(equation.params.get(name) is None for name in ("group_offset", "reduction_order"))
        and not atoms[-1].aval.weak_type
        and not any(spec.reduced or spec.unreduced for spec in specs)
        and len({atom.aval.dtype.kind == "c" for atom in (*atoms[:2], atoms[-1])}) == 1
    )


class _Factor(NamedTuple):
    """The array that the kernels read, and the one that is differentiated, which may be wider."""

    atom: Any
    axes: Axes
    wide: Any
    wide_axes: Axes


class Fusion:
    """The call replaces the equations in `absorbed`, at the place of the last."""

    def __init__(self, flow: Dataflow, index: int, config: Config) -> None:
        self._flow = flow
        self.product = equation = scopes.with_note(flow.equations[index], None)
        self._helpers: list[Any] = []
        self.absorbed, self._result = [index], equation.outvars[0]

        lhs, rhs, *sizes = equation.invars
        ranks, ragged = (lhs.aval.ndim, rhs.aval.ndim), None
        if sizes:
            numbers = equation.params["ragged_dot_dimension_numbers"]
            a, b, out, ragged = ragged_lib.label(numbers, *ranks, sizes[0].aval.ndim)
        else:
            a, b, out = dot_general.label(equation.params["dimension_numbers"], *ranks)
        self._factors = self._factor(lhs, a), self._factor(rhs, b)
        (lhs, a, *_), (rhs, b, *_) = self._factors
        dtype, precision = self._result.aval.dtype, equation.params["precision"]
        self.spec = GemmSpec(a, b, out, dtype, precision, config, ragged=ragged, replaces_dot=True)
        self.operands = [lhs, rhs]
        while self._absorb_next():
            pass
        self.operands += map(self._as_int32, sizes if ragged else ())
        self.spec = self.spec.replace(out_sharding=explicit_sharding(self._result.aval))

    def equations(self) -> list[Any]:
        wide = [self._like_original(factor) for factor in self._factors]
        call = self.product.replace(
            primitive=gemm_p,
            params={"spec": self.spec},
            invars=[*wide, *self.operands[2:]],
            outvars=[self._result],
        )
        pairs = zip(wide, self.operands, strict=False)
        originals = {x: original for x, original in pairs if x is not original}
        return [*self._helpers, widened.with_originals(call, originals)]

    def _untransposed(self, atom: Any, axes: Axes) -> tuple[Any, Axes]:
        while equation := self._flow.maker(atom, "transpose"):
            atom = equation.invars[0]
            axes = tuple(axes[i] for i in np.argsort(equation.params["permutation"]))
        return atom, axes

    def _factor(self, atom: Any, axes: Axes) -> _Factor:
        """Looks through transposes, and through the widening that the kernels do as they read."""
        wide = atom, axes = self._untransposed(atom, axes)
        if equation := self._flow.maker(atom, "convert_element_type"):
            (narrow,) = equation.invars
            is_exact = (
                narrow.aval.dtype.name in ("bfloat16", "float16") and atom.aval.dtype == np.float32
            )
            has_algorithm = not isinstance(self.product.params["precision"], tuple | None)
            if is_exact and not has_algorithm and narrow.aval.sharding == atom.aval.sharding:
                atom, axes = self._untransposed(narrow, axes)
        return _Factor(atom, axes, *wide)

    def _like_original(self, factor: _Factor) -> Any:
        """The widened array, with its axes in the order of the one that the kernels read."""
        if factor.wide_axes == factor.axes:
            return factor.wide
        aval = select_type(factor.wide.aval, factor.wide_axes, factor.axes)
        order = positions(factor.wide_axes, factor.axes)
        return self._helper(lax.transpose_p, factor.wide, aval, permutation=order)

    def _helper(self, primitive: Any, atom: Any, aval: Any, **params: Any) -> Any:
        changes = {"primitive": primitive, "params": params, "invars": [atom]}
        self._helpers.append(self.product.replace(**changes, outvars=[Var(aval)]))
        return self._helpers[-1].outvars[0]

    def _as_int32(self, sizes: Any) -> Any:
        if sizes.aval.dtype == np.int32:
            return sizes
        int32 = np.dtype(np.int32)
        params = {"new_dtype": int32, "weak_type": False, "sharding": None}
        aval = sizes.aval.update(dtype=int32, weak_type=False)
        return self._helper(lax.convert_element_type_p, sizes, aval, **params)

    def _addend(self, atom: Any) -> tuple[Any, Axes] | None:
        """Without the axes along which it is only repeated.

        The uses of a shared broadcast add their cotangents before these are summed and rounded.
        Summing each by itself would be less accurate, so there the result is None.
        """
        axes, sizes = self.spec.out, dict(zip(self.spec.out, self._result.aval.shape, strict=True))
        while equation := self._flow.maker(atom, "broadcast_in_dim"):
            repeats = math.prod(equation.invars[0].aval.shape) != math.prod(atom.aval.shape)
            if repeats and self._flow.is_shared(atom):
                return None
            axes = tuple(axes[i] for i in equation.params["broadcast_dimensions"])
            atom = equation.invars[0]
        shape = atom.aval.shape
        dropped = tuple(i for i, size in enumerate(shape) if size == 1 and sizes[axes[i]] != 1)
        kept = tuple(axes[i] for i in range(len(shape)) if i not in dropped)
        if dropped:
            aval = select_type(atom.aval, axes, kept)
            atom = self._helper(lax.squeeze_p, atom, aval, dimensions=dropped)
        return atom, kept

    def _absorb(self, indices: list[int], **changes: Any) -> bool:
        self.absorbed += indices
        self._result = self._flow.equations[indices[-1]].outvars[0]
        self.spec = self.spec.replace(**changes)
        return True

    def _absorb_next(self) -> bool:
        spec, flow, z = self.spec, self._flow, self._result
        if spec.residual is not None or spec.out_dtype.name not in FLOATS + WIDE:
            return False
        # Each of these activations keeps the 0 in rows that belong to no group.
        may_activate = spec.activation is None and (spec.ragged is None or spec.ragged_m)
        if may_activate and (found := flow.activation(z)):
            return self._absorb(found[1], activation=found[0])
        index = flow.only_user(z)
        if index is None or spec.ragged is not None:
            return False
        equation = flow.equations[index]
        if equation.primitive is lax.transpose_p:
            out = select(spec.out, tuple(range(len(spec.out))), equation.params["permutation"])
            # The kernels write fastest along M or N.
            return (out[-1] in spec.a) != (out[-1] in spec.b) and self._absorb([index], out=out)
        if equation.primitive is not lax.add_p or equation.outvars[0].aval.shape != z.aval.shape:
            return False
        other = next(x for x in equation.invars if isinstance(x, Literal) or x is not z)
        if other.aval.sharding.spec.reduced or (found_addend := self._addend(other)) is None:
            return False
        addend, axes = found_addend
        self.operands.append(addend)
        is_first = spec.bias is None and spec.activation is None
        is_bias = is_first and (
            len(axes) < len(spec.out) or len(axes) < 2 or flow.activation(equation.outvars[0])
        )
        return self._absorb([index], **{"bias" if is_bias else "residual": axes})
