"""Grows a stock product into one call of our primitive, with what precedes and follows it.

XLA cannot fuse anything into an FFI call, so whatever we leave outside it costs a pass over memory.
Looking back from the product, a fusion reads each operand from before its transposes and before a
cast to float32. Looking ahead, it takes in one equation after another for as long as the epilogue
has a place for it: a bias, an activation, a transpose of the result, and last a residual.

A fusion only describes the call. `selection` decides whether it is used.
"""

import math
from typing import NamedTuple, cast

import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive, Var

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.backends import scopes
from jax_gemm._src.core.aliases import Atom, Aval, Equation
from jax_gemm._src.core.axes import Axes, explicit_sharding, positions, select, select_type
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import FLOATS, WIDE
from jax_gemm._src.core.jaxprs import type_of
from jax_gemm._src.core.spec import GemmSpec, Ragged
from jax_gemm._src.ops import dot_general
from jax_gemm._src.ops import ragged as ragged_lib
from jax_gemm._src.primitive import widened
from jax_gemm._src.primitive.primitive import gemm_p


def is_plain(equation: Equation) -> bool:
    """Whether our primitive can have the meaning and the types of this stock product."""
    types = [type_of(atom) for atom in (*equation.invars, *equation.outvars)]
    lhs, rhs, *_, result = types
    return (
        all(equation.params.get(name) is None for name in ("group_offset", "reduction_order"))
        and not result.weak_type
        and not any(x.sharding.spec.reduced or x.sharding.spec.unreduced for x in types)
        and len({x.dtype.kind == "c" for x in (lhs, rhs, result)}) == 1
    )


def label(product: Equation) -> tuple[Axes, Axes, Axes, Ragged | None]:
    """The axes of a stock product's a, b and result, and its groups if it has any.

    It may also be a convolution with a window of one element, which `for_inference` takes.
    """
    if product.primitive is lax.conv_general_dilated_p:
        lhs, rhs, result = map(np.argsort, product.params["dimension_numbers"])
        # These are the images, the inputs and the positions; the outputs, inputs and window.
        rank = len(lhs)
        of_lhs, of_rhs = range(rank), (rank, 1, *range(rank + 1, 2 * rank - 1))
        of_result = (0, rank, *of_lhs[2:])
        pairs = (of_lhs, lhs), (of_rhs, rhs), (of_result, result)
        a, b, out = (tuple(labels[i] for i in order) for labels, order in pairs)
        return a, b, out, None
    lhs_rank, rhs_rank, *sizes_rank = (type_of(atom).ndim for atom in product.invars)
    if sizes_rank:
        numbers = product.params["ragged_dot_dimension_numbers"]
        return ragged_lib.label(numbers, lhs_rank, rhs_rank, sizes_rank[0])
    a, b, out = dot_general.label(product.params["dimension_numbers"], lhs_rank, rhs_rank)
    return a, b, out, None


class _Tensor(NamedTuple):
    atom: Atom
    axes: Axes


class _Factor(NamedTuple):
    """One of a and b. The two tensors differ if the program casts it to float32 first."""

    read: _Tensor  # What the kernels read.
    wide: _Tensor  # What is differentiated.


class Growth:
    """A call whose epilogue grows. It can replace those in `absorbed`, at the place of the last."""

    spec: GemmSpec

    def __init__(self, flow: Dataflow, index: int, product: Equation) -> None:
        self.flow, self.product = flow, product
        self.absorbed = [index]
        # The value that the call gives so far, and new equations that prepare its operands.
        self.result = product.outvars[0]
        self.preparations: list[Equation] = []
        self.addends: dict[str, Atom] = {}  # The "bias" and the "residual" that it has taken in.

    def _grow(self) -> None:
        while self._absorb_next():
            pass
        self.spec = self.spec.replace(out_sharding=explicit_sharding(type_of(self.result)))

    def _prepare(self, primitive: Primitive, operand: Atom, aval: Aval, **params: object) -> Var:
        """Adds an equation before the call, and returns its result, whose type is `aval`."""
        result = Var(aval)
        self.preparations.append(
            self.product.replace(
                primitive=primitive, params=params, invars=[operand], outvars=[result]
            )
        )
        return result

    def _addend(self, atom: Atom) -> _Tensor | None:
        """What is added to the result, without the axes along which it is only repeated.

        The uses of a shared broadcast add their cotangents before these are summed and rounded.
        Summing each by itself would be less accurate, so there the result is None.
        """
        axes = self.spec.out
        sizes = dict(zip(axes, type_of(self.result).shape, strict=True))
        while equation := self.flow.maker(atom, "broadcast_in_dim"):
            source, (broadcast,) = equation.invars[0], equation.outvars
            repeats = math.prod(type_of(source).shape) != math.prod(type_of(broadcast).shape)
            if repeats and self.flow.is_shared(broadcast):
                return None
            atom, axes = source, tuple(axes[i] for i in equation.params["broadcast_dimensions"])
        shape = type_of(atom).shape
        dropped = tuple(i for i, size in enumerate(shape) if size == 1 and sizes[axes[i]] != 1)
        kept = tuple(axes[i] for i in range(len(shape)) if i not in dropped)
        if dropped:
            aval = select_type(type_of(atom), axes, kept)
            atom = self._prepare(lax.squeeze_p, atom, aval, dimensions=dropped)
        return _Tensor(atom, kept)

    def _absorb(self, indices: list[int], spec: GemmSpec) -> None:
        """Takes in these equations. `spec` describes the call with them."""
        self.absorbed += indices
        self.result = self.flow.equations[indices[-1]].outvars[0]
        self.spec = spec

    def _absorb_next(self) -> bool:
        """Takes in what follows the result if the epilogue can do it, and says whether it did."""
        spec = self.spec
        if spec.residual is not None or spec.out_dtype.name not in FLOATS + WIDE:
            return False
        if self._absorb_activation():
            return True
        index = self.flow.only_user(self.result)
        if index is None or spec.ragged is not None:
            return False
        primitive = self.flow.equations[index].primitive
        if primitive is lax.transpose_p:
            return self._absorb_transpose(index)
        return primitive is lax.add_p and self._absorb_addition(index)

    def _absorb_activation(self) -> bool:
        spec = self.spec
        # With ragged M, every activation that we recognise keeps the 0 in rows of no group.
        has_place = not spec.nonlinear and (spec.ragged is None or spec.ragged_m)
        if not has_place or (found := self.flow.activation(self.result)) is None:
            return False
        self._absorb(found.equations, spec.replace(activation=found.activation))
        return True

    def _absorb_transpose(self, index: int) -> bool:
        spec, permutation = self.spec, self.flow.equations[index].params["permutation"]
        out = select(spec.out, tuple(range(len(spec.out))), permutation)
        # The kernels write fastest along M or N, so a batch axis may not come last.
        if (out[-1] in spec.a) == (out[-1] in spec.b):
            return False
        self._absorb([index], spec.replace(out=out))
        return True

    def _absorb_addition(self, index: int) -> bool:
        spec, z, equation = self.spec, self.result, self.flow.equations[index]
        (total,) = equation.outvars
        if type_of(total).shape != type_of(z).shape:
            return False
        other = next(x for x in equation.invars if isinstance(x, Literal) or x is not z)
        if type_of(other).sharding.spec.reduced or (addend := self._addend(other)) is None:
            return False
        # A whole matrix is a residual, unless an activation follows: only a bias precedes that.
        is_first = spec.bias is None and not spec.nonlinear
        is_matrix = len(addend.axes) >= max(len(spec.out), 2)
        is_bias = is_first and (not is_matrix or self.flow.activation(total))
        name = "bias" if is_bias else "residual"
        self.addends[name] = addend.atom
        self._absorb([index], spec.replace(**{name: addend.axes}))
        return True


class Fusion(Growth):
    """The call that grows out of a stock product."""

    def __init__(self, flow: Dataflow, index: int, config: Config) -> None:
        super().__init__(flow, index, scopes.with_note(flow.equations[index], None))
        lhs, rhs, *sizes = self.product.invars
        lhs_axes, rhs_axes, out_axes, ragged = label(self.product)
        self.given = _Tensor(lhs, lhs_axes), _Tensor(rhs, rhs_axes)
        a, b = map(self._factor, self.given)
        self.factors = a, b
        self.spec = GemmSpec(
            a.read.axes,
            b.read.axes,
            out_axes,
            out_dtype=type_of(self.result).dtype,
            precision=self.product.params["precision"],
            config=config,
            ragged=ragged,
            replaces_dot=True,
        )
        self._grow()
        groups = map(self._as_int32, sizes)
        self.operands = [a.read.atom, b.read.atom, *self.addends.values(), *groups]

    def equations(self) -> list[Equation]:
        """The call, after the equations that prepare its operands."""
        wide = [self._wide_in_read_order(factor) for factor in self.factors]
        call = self.product.replace(
            primitive=gemm_p,
            params={"spec": self.spec},
            invars=[*wide, *self.operands[len(wide) :]],
            outvars=[self.result],
        )
        pairs = zip(wide, self.operands, strict=False)
        # An operand that differs from what the kernels read comes from a cast, so it is a variable.
        originals = {cast(Var, x): read for x, read in pairs if x is not read}
        return [*self.preparations, widened.with_originals(call, originals)]

    def _untransposed(self, tensor: _Tensor) -> _Tensor:
        while equation := self.flow.maker(tensor.atom, "transpose"):
            axes = tuple(tensor.axes[i] for i in np.argsort(equation.params["permutation"]))
            tensor = _Tensor(equation.invars[0], axes)
        return tensor

    def _factor(self, given: _Tensor) -> _Factor:
        """Looks through transposes, and through the widening that the kernels do as they read."""
        read = wide = self._untransposed(given)
        if equation := self.flow.maker(wide.atom, "convert_element_type"):
            (narrow,) = equation.invars
            before, after = type_of(narrow), type_of(wide.atom)
            is_exact = before.dtype.name in ("bfloat16", "float16") and after.dtype == np.float32
            has_algorithm = not isinstance(self.product.params["precision"], tuple | None)
            if is_exact and not has_algorithm and before.sharding == after.sharding:
                read = self._untransposed(_Tensor(narrow, wide.axes))
        return _Factor(read, wide)

    def _wide_in_read_order(self, factor: _Factor) -> Atom:
        """The widened array, with its axes in the order of the one that the kernels read."""
        read, wide = factor
        if wide.axes == read.axes:
            return wide.atom
        aval = select_type(type_of(wide.atom), wide.axes, read.axes)
        order = positions(wide.axes, read.axes)
        return self._prepare(lax.transpose_p, wide.atom, aval, permutation=order)

    def _as_int32(self, sizes: Atom) -> Atom:
        int32 = np.dtype(np.int32)
        if type_of(sizes).dtype == int32:
            return sizes
        params = {"new_dtype": int32, "weak_type": False, "sharding": None}
        aval = type_of(sizes).update(dtype=int32, weak_type=False)
        return self._prepare(lax.convert_element_type_p, sizes, aval, **params)
