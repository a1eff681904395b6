"""What the loops around a product say about where its weights are read from."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import open_jaxpr, scan_parts

# The arguments of a loop stay in the cache if they have at most so many bytes.
_CACHED_BYTES = 8 << 20


def is_small_loop(equation: Equation) -> bool:
    """Whether it is a loop, such as a recurrent cell's, whose every step reads little memory."""
    name = {"scan": "jaxpr", "while": "body_jaxpr"}.get(equation.primitive.name)
    if name is None:
        return False
    types = [x.aval for x in open_jaxpr(equation.params[name]).invars]
    sizes = [x.size * x.dtype.itemsize for x in types if isinstance(x, jax.core.ShapedArray)]
    return not any(map(jax.export.is_symbolic_dim, sizes)) and sum(sizes) <= _CACHED_BYTES


class Loop(NamedTuple):
    """What a jaxpr's rewrite must know of the loops around it."""

    is_small: bool = False  # Whether one of them reads little memory in a step.
    # The arguments that are slices, and so change with each step, counted from the end.
    slices: frozenset[int] = frozenset()

    def is_slice(self, flow: Dataflow, atom: Atom) -> bool:
        while (equation := flow.any_maker(atom)) is not None and equation.invars:
            if equation.primitive.name in ("dynamic_slice", "gather"):
                return True
            atom = equation.invars[0]
        return any(atom is flow.arguments[i] for i in self.slices if -i <= len(flow.arguments))

    def inside(self, flow: Dataflow, equation: Equation) -> "Loop":
        """The same for the jaxprs of an equation."""
        name, operands = equation.primitive.name, equation.invars
        slices: Iterable[int] = ()
        if name == "scan":
            slices = range(-len(scan_parts(equation).stacked), 0)
        elif name != "while" and any(jaxprs_in_params(equation.params)):
            slices = (i for i in range(-len(operands), 0) if self.is_slice(flow, operands[i]))
        return Loop(self.is_small or is_small_loop(equation), frozenset(slices))
