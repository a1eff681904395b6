"""Recognises an operand that a program computes from quantised values, and notes how it does so.

From the operand, it follows the equations back to an array of a quantised dtype. On the way they
may move the elements, cast them, and scale or shift them by other arrays. Those parameters are
followed back too, through whatever repeats them. The result is a list of steps without any arrays,
from which `rebuild` makes a `QArray`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.aliases import Atom, DType, Equation, Shape
from jax_gemm._src.core.dtypes import FLOATS, QUANTIZED
from jax_gemm._src.core.jaxprs import PLACEMENTS, elements, is_move, read_order, type_of

# The operands that may hold the quantised values.
_ARITHMETIC = {"mul": (0, 1), "add": (0, 1), "sub": (0,), "div": (0,)}
# They hold every quantised integer, and its difference from a zero point.
_WIDE_INTEGERS = ("int16", "int32")
_MAX_STEPS = 24


class Step(NamedTuple):
    """One operation on the values, or on a parameter before it meets them."""

    name: str
    shape: Shape  # Of its result.
    dtype: DType
    axes: tuple[int, ...] = ()  # Those of a transpose or a broadcast.
    # For arithmetic, the steps that the other operand has taken, and its value if it is a literal.
    parameter: tuple["Step", ...] = ()
    literal: float | None = None


class Dequantization(NamedTuple):
    steps: tuple[Step, ...]
    arrays: list[Atom]  # The stored values, then the source of each parameter.
    equations: list[int]  # All that it has looked through.
    is_shared: bool  # Whether the program also uses the decoded values for something else.


def is_quantized(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and atom.aval.dtype.name in QUANTIZED


def _step(equation: Equation, name: str, axes: Iterable[int] = ()) -> Step:
    result = type_of(equation.outvars[0])
    return Step(name, result.shape, result.dtype, tuple(axes))


def _keeps_order(equation: Equation) -> bool:
    """A reshape or a broadcast can also transpose."""
    order = read_order(equation)
    return list(order) == sorted(order)


def as_move(equation: Equation) -> Step | None:
    """The step of an equation that keeps every element of its operand, once and unchanged."""
    name, params = equation.primitive.name, equation.params
    if not is_move(equation):
        return None
    if name == "transpose":
        return _step(equation, name, params["permutation"])
    if name in PLACEMENTS:
        return _step(equation, "place")
    return _step(equation, "reshape") if _keeps_order(equation) else None


def _as_parameter_step(equation: Equation) -> Step | None:
    name, params = equation.primitive.name, equation.params
    if name == "broadcast_in_dim" and _keeps_order(equation):
        return _step(equation, "broadcast", params["broadcast_dimensions"])
    if name == "convert_element_type":
        return _step(equation, "convert")
    if name == "slice":
        # That is how a program cuts off the last block.
        is_start = not any(params["start_indices"]) and set(params["strides"] or ()) <= {1}
        return _step(equation, name) if is_start else None
    return as_move(equation)


def _has_fixed_size(atom: Atom) -> bool:
    return all(isinstance(size, int) and size > 0 for size in type_of(atom).shape)


def _parameter(flow: Dataflow, atom: Atom) -> Dequantization:
    """The steps from the smallest array that a scale, a zero point or an offset comes from."""
    steps: list[Step] = []
    indices = []
    while (index := flow.open_maker(atom)) is not None:
        equation = flow.equations[index]
        step = _as_parameter_step(equation)
        if step is None or not _has_fixed_size(equation.invars[0]):
            break
        steps.insert(0, step)
        indices.append(index)
        atom = equation.invars[0]
    return Dequantization(tuple(steps), [atom], indices, is_shared=False)


def _keeps_values(before: DType, after: DType) -> bool:
    """Whether a cast on the way changes the values by no more than the rounding of a float."""
    if after.name in _WIDE_INTEGERS:
        return bool(jnp.issubdtype(before, jnp.integer) and before.itemsize <= after.itemsize)
    return after.name in FLOATS


class _Search:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._dead_ends: set[Atom] = set()

    def back_from(self, atom: Atom, depth: int = 0) -> Dequantization | None:
        if isinstance(atom, Literal) or atom in self._dead_ends or not _has_fixed_size(atom):
            return None
        index, found = self._flow.open_maker(atom), None
        if index is not None and depth < _MAX_STEPS:
            found = self._through(self._flow.equations[index], depth + 1)
        if index is not None and found is not None:
            is_shared = found.is_shared or (self._flow.is_shared(atom) and not is_quantized(atom))
            return found._replace(equations=[*found.equations, index], is_shared=is_shared)
        # Scales may have a quantised dtype too, but they are repeated.
        if is_quantized(atom) and elements(_parameter(self._flow, atom).arrays[0]) >= elements(
            atom
        ):
            return Dequantization((), [atom], [], is_shared=False)
        self._dead_ends.add(atom)
        return None

    def _through(self, equation: Equation, depth: int) -> Dequantization | None:
        name = equation.primitive.name
        if name in _ARITHMETIC:
            ways = (self._through_arithmetic(equation, i, depth) for i in _ARITHMETIC[name])
            return next(filter(None, ways), None)
        step = as_move(equation)
        if name == "convert_element_type":
            before, after = (type_of(x[0]).dtype for x in (equation.invars, equation.outvars))
            step = _step(equation, "convert") if _keeps_values(before, after) else None
        if step is None or (found := self.back_from(equation.invars[0], depth)) is None:
            return None
        return found._replace(steps=(*found.steps, step))

    def _through_arithmetic(
        self, equation: Equation, position: int, depth: int
    ) -> Dequantization | None:
        step = _step(equation, equation.primitive.name)
        own, other = equation.invars[position], equation.invars[1 - position]
        is_shift = step.name in ("add", "sub") and step.dtype.name in _WIDE_INTEGERS
        if not (step.dtype.name in FLOATS or is_shift) or type_of(own).shape != step.shape:
            return None
        if (found := self.back_from(own, depth)) is None:
            return None
        parameter = _parameter(self._flow, other)
        (source,) = parameter.arrays
        is_number = isinstance(source, Literal) and np.ndim(source.val) == 0
        literal = float(np.real(source.val)) if isinstance(source, Literal) and is_number else None
        return found._replace(
            steps=(*found.steps, step._replace(parameter=parameter.steps, literal=literal)),
            arrays=[*found.arrays, source],
            equations=found.equations + parameter.equations,
        )


def find(flow: Dataflow, operand: Atom) -> Dequantization | None:
    """How this operand of a product comes from quantised values, if it does."""
    return _Search(flow).back_from(operand)
