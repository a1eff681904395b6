"""Recognises the arrays that are one of several equal slices of another, along its first axis."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import is_identity_call, is_move, read_order, type_of

_IDENTITIES = ("name", "stop_gradient")
# The primitives that `find` looks through.
SLICINGS = ("dynamic_slice", "slice", "split", "unstack")


class Slice(NamedTuple):
    stack: Atom
    number: Atom | int  # Of the slice, from 0. If it is out of range, it is clamped.


def _keeps_memory(equation: Equation) -> bool:
    """Whether its result has the elements of its operand, in their order."""
    if is_move(equation):
        order = read_order(equation)
        return order == tuple(sorted(order))
    return equation.primitive.name in _IDENTITIES or is_identity_call(equation)


def shapings(flow: Dataflow, atom: Atom) -> Iterator[Atom]:
    """Yields a value, and then each that it comes from with its elements in their order."""
    yield atom
    while (equation := flow.any_maker(atom)) is not None and _keeps_memory(equation):
        (atom,) = equation.invars
        yield atom


def unshaped(flow: Dataflow, atom: Atom) -> Atom:
    *_, first = shapings(flow, atom)
    return first


def _static_start(equation: Equation, result: Atom) -> int | None:
    """Where the result begins along the first axis, if it is contiguous there."""
    params = equation.params
    if equation.primitive.name == "slice":
        return params["start_indices"][0] if set(params["strides"] or ()) <= {1} else None
    position = next(i for i, x in enumerate(equation.outvars) if x is result)
    if params["axis"] != 0:
        return None
    return position if equation.primitive.name == "unstack" else sum(params["sizes"][:position])


def find(flow: Dataflow, atom: Atom) -> Slice | None:
    """The slice that a value is, after any reshapes."""
    atom = unshaped(flow, atom)
    equation = flow.any_maker(atom)
    if equation is None or equation.primitive.name not in SLICINGS:
        return None
    stack, name = equation.invars[0], equation.primitive.name
    whole, part = type_of(stack).shape, type_of(atom).shape
    part = (1, *part) if name == "unstack" else part
    if not whole or not all(type(x) is int and x > 0 for x in (*whole, *part)):
        return None
    if part[1:] != whole[1:] or part[0] == whole[0] or whole[0] % part[0] != 0:
        return None
    if name == "dynamic_slice":
        return Slice(stack, equation.invars[1]) if part[0] == 1 else None
    start = _static_start(equation, atom)
    if start is None or jax.export.is_symbolic_dim(start) or start % part[0] != 0:
        return None
    return Slice(stack, int(start) // part[0])
