"""Expressions with labelled axes, of which `normalization` and `softmax` make their patterns."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from jax_gemm._src.accelerate.joining.expressions import RESTATEMENTS, Node
from jax_gemm._src.backends.norms import Form
from jax_gemm._src.core.axes import Axes

# The label of the axis that is normalised. The others are numbered from 0.
COLUMNS = -1


class Term(NamedTuple):
    """A node, and the axis of the result along which each of its own axes lies.

    Axes of size 1 have no labels. The labels tell a mean that is subtracted from the rows of a
    square matrix from one that is subtracted from its columns.
    """

    node: Node
    axes: Axes

    def _input(self, node: Node, dimensions: Sequence[int]) -> "Term":
        """`dimensions` has our axis for each of the input's."""
        long = [i for i, size in enumerate(self.node.aval.shape) if size != 1]
        pairs = zip(dimensions, node.aval.shape, strict=False)
        return Term(node, tuple(self.axes[long.index(i)] for i, size in pairs if size != 1))

    def restated(self) -> "Term | None":
        """What it only casts, repeats, or gives or takes axes of size 1."""
        node = self.node
        if node.name not in RESTATEMENTS:
            return None
        (source,) = node.inputs
        if node.name == "broadcast_in_dim":
            return self._input(source, node.params["broadcast_dimensions"])
        return Term(source, self.axes) if sizes_of(source) == sizes_of(node) else None

    def core(self) -> "Term":
        term = self
        while (inner := term.restated()) is not None:
            term = inner
        return term

    def operands(self, name: str) -> list["Term"]:
        """Those of an elementwise operation, if that is what it restates, and otherwise none."""
        term = self.core()
        inputs = term.node.inputs if term.node.name == name else ()
        return [term._input(x, range(x.aval.ndim)) for x in inputs]

    def pairs(self, name: str) -> list[tuple["Term", "Term"]]:
        """The operands of a commutative operation, in both orders."""
        operands = self.operands(name)
        return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []

    @property
    def number(self) -> float | None:
        return self.core().node.number

    def array(self, axes: Axes) -> Var | None:
        """The earliest variable with exactly these values, if it has these axes."""
        found, term = None, self
        while True:
            if term.axes == axes and term.node.var is not None:
                found = term.node.var
            if term.node.rounds or (inner := term.restated()) is None:
                return found
            term = inner

    def base(self, exponent: float) -> "Term | None":
        """What it is this power of."""
        named = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
        node = self.core().node
        if named.get(node.name) == exponent or (
            node.name == "integer_pow" and node.params["y"] == exponent
        ):
            return self.operands(node.name)[0]
        operands = self.operands("pow")
        return operands[0] if operands and operands[1].number == exponent else None

    def factors_of_square(self) -> list["Term"]:
        """One that is squared, or else two that may turn out to be equal."""
        return [base] if (base := self.base(2)) else self.operands("mul")

    def reduced(self, name: str) -> "Term | None":
        """What this primitive reduces along the columns, to give it."""
        node, axes = self.core()
        if node.name != name or COLUMNS in axes:
            return None
        (source,) = node.inputs
        long = [i for i, size in enumerate(source.aval.shape) if size != 1]
        if any(map(jax.export.is_symbolic_dim, source.aval.shape)):
            return None
        if not long or [i for i in long if i in node.params["axes"]] != long[-1:]:
            return None
        return Term(source, (*axes, COLUMNS))

    def averaged(self) -> "Term | None":
        """What it is the mean of, along the columns."""
        ways = [(total, x.number, 1) for total, x in self.pairs("div")[:1]]
        ways += [(total, x.number, -1) for total, x in self.pairs("mul")]
        for total, number, power in ways:
            if (summed := total.reduced("reduce_sum")) is not None:
                factor = float(sizes_of(summed.node)[-1]) ** power
                if number in (factor, float(np.float32(factor))):
                    return summed
        return None


def sizes_of(node: Node) -> list[int]:
    return [size for size in node.aval.shape if size != 1]


class Normalization(NamedTuple):
    rows: Var
    form: Form
    parameters: tuple[Var | None, Var | None]


def equations_of(node: Node, found: Normalization) -> set[int]:
    """Those that compute a normalisation, without any that only restate what it reads."""
    indices: set[int] = set()
    given = [x for x in (found.rows, *found.parameters) if x is not None]

    def is_computed(node: Node) -> bool:
        if not node.name or node.var in given:
            return False
        inputs = list(map(is_computed, node.inputs))
        if node.name in RESTATEMENTS and not any(inputs):
            return False
        assert node.index is not None
        indices.add(node.index)
        return True

    is_computed(node)
    return indices
