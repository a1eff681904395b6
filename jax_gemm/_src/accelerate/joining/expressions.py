"""The arithmetic of a jaxpr as expressions, in which a normalisation can be looked for.

Libraries wrap parts of a normalisation in `jit`, and compute some of its constants. So an
expression looks through small calls, and knows the value of whatever is made of numbers alone. Only
values matter here, because the equations themselves stay in the jaxpr to be differentiated.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.aliases import Atom, Aval, Equation
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import open_jaxpr, read_order, type_of

_IDENTITIES = ("copy", "name", "stop_gradient")
_SHAPINGS = ("broadcast_in_dim", "reshape", "squeeze")
CAST = "convert_element_type"
# These only cast, repeat or relabel values.
RESTATEMENTS = (*_IDENTITIES, *_SHAPINGS, CAST)
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "gt": np.greater,
}
_ARITHMETIC = (
    *(*_FOLDED, "exp", "max", "integer_pow", "pow", "rsqrt", "sqrt", "square"),
    *("reduce_max", "reduce_sum"),
)
_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# No normalisation has more equations in one jaxpr, or nests its calls more deeply.
_MAX_STEPS, _MAX_DEPTH = 48, 4


@dataclasses.dataclass(eq=False)
class Node:
    """One value. Only simple arithmetic on floats, and their masking, has a name and inputs."""

    aval: Aval
    name: str = ""
    inputs: Sequence["Node"] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    number: float | None = None  # That of all its elements, if it is a constant.
    index: int | None = None  # Of the equation that makes it, or of the call that it lies in.
    var: Var | None = None  # A value inside a call has none.

    @property
    def keeps_elements(self) -> bool:
        """Whether it has its input's elements in their order, if perhaps in another dtype."""
        if self.name not in RESTATEMENTS:
            return False
        return math.prod(self.aval.shape) == math.prod(self.inputs[0].aval.shape)

    @property
    def rounds(self) -> bool:
        return self.name == CAST and self.aval.dtype not in (self.inputs[0].aval.dtype, np.float32)

    def lineage(self) -> Iterator["Node"]:
        """Yields the node, and then each that it comes from while the elements are kept."""
        node = self
        while node.keeps_elements:
            yield node
            (node,) = node.inputs
        yield node


def _is_float(aval: object) -> bool:
    return getattr(getattr(aval, "dtype", None), "name", None) in FLOATS


def _is_mask(aval: object) -> bool:
    return getattr(getattr(aval, "dtype", None), "name", None) == "bool"


def _is_real(aval: Aval) -> bool:
    return _is_float(aval) or getattr(aval.dtype, "kind", None) in ("b", "i", "u", "f")


def _folded(name: str, numbers: Sequence[float], aval: Aval) -> float | None:
    if name not in (*RESTATEMENTS, *_FOLDED) or (name == "div" and not _is_float(aval)):
        return None
    if not _is_real(aval):
        return None
    with np.errstate(all="ignore"):
        value = _FOLDED[name](*numbers) if name in _FOLDED else numbers[0]
        return float(np.asarray(value).astype(aval.dtype))


def _is_simple(name: str, aval: Aval, inputs: Sequence[Node]) -> bool:
    if name in _SHAPINGS and _is_mask(aval):
        return len(inputs) == 1
    if name == "select_n" and _is_mask(inputs[0].aval):
        inputs = inputs[1:]
    elif name not in (*RESTATEMENTS, *_ARITHMETIC):
        return False
    return _is_float(aval) and all(_is_float(x.aval) or x.number is not None for x in inputs)


def _step(equation: Equation, inputs: Sequence[Node]) -> Node:
    """The node of an equation with one result."""
    name, aval = equation.primitive.name, type_of(equation.outvars[0])
    numbers = [x.number for x in inputs if x.number is not None]
    if inputs and len(numbers) == len(inputs):
        return Node(aval, number=_folded(name, numbers, aval))
    if name == "select_n" and inputs[0].number in range(len(inputs) - 1):
        name, inputs = "copy", [inputs[1 + int(numbers[0])]]
    # `jax.nn.dot_product_attention` starts its mask from one that is all true.
    if name == "and" and _is_mask(aval) and numbers == [1]:
        (mask,) = (x for x in inputs if x.number is None)
        return Node(
            aval, "broadcast_in_dim", [mask], {"broadcast_dimensions": range(mask.aval.ndim)}
        )
    if name in (*_SHAPINGS, "transpose"):
        # Moving an axis of size 1 changes nothing.
        order = [i for i in read_order(equation) if inputs[0].aval.shape[i] != 1]
        if order != sorted(order):
            return Node(aval)
        name = "reshape" if name == "transpose" else name
    return (
        Node(aval, name, inputs, equation.params) if _is_simple(name, aval, inputs) else Node(aval)
    )


def _read(atom: Atom, known: dict[Var, Node]) -> Node:
    if isinstance(atom, Literal):
        aval = type_of(atom)
        is_number = aval.shape == () and _is_real(aval)
        return Node(aval, number=float(atom.val) if is_number else None)
    if atom not in known:
        known[atom] = Node(type_of(atom))
    return known[atom]


def _results(equation: Equation, inputs: Sequence[Node], index: int, depth: int) -> list[Node]:
    """New nodes for the results of the equation with this index, or of one inside that."""
    name, avals = equation.primitive.name, [type_of(x) for x in equation.outvars]
    body = open_jaxpr(equation.params[_BODIES[name]]) if name in _BODIES else None
    if body is not None and depth > 0 and len(body.eqns) <= _MAX_STEPS:
        known = dict(zip(body.invars, inputs, strict=True))
        for inner in body.eqns:
            found = _results(inner, [_read(x, known) for x in inner.invars], index, depth - 1)
            known.update(zip(inner.outvars, found, strict=True))
        results = [_read(x, known) for x in body.outvars]
        nodes = [
            Node(aval, "copy", [x])
            if _is_float(aval) and x.number is None
            else Node(aval, number=x.number)
            for aval, x in zip(avals, results, strict=True)
        ]
    else:
        nodes = [_step(equation, inputs)] if len(avals) == 1 else list(map(Node, avals))
    for node in nodes:
        node.index = index
    return nodes


class Expressions:
    """The nodes of one jaxpr. They do not look into its closed equations."""

    def __init__(self, flow: Dataflow) -> None:
        self._known: dict[Var, Node] = {}
        for index, equation in enumerate(flow.equations):
            if index in flow.closed:
                continue
            nodes = _results(equation, list(map(self.of, equation.invars)), index, _MAX_DEPTH)
            for var, node in zip(equation.outvars, nodes, strict=True):
                self._known[var], node.var = node, var

    def of(self, atom: Atom) -> Node:
        node = _read(atom, self._known)
        if not isinstance(atom, Literal):
            node.var = atom
        return node
