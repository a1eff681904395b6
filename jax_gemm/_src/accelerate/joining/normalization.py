"""Recognises an RMS or layer normalisation along the last axis.

It matches the mathematics, and not the equations of any one library:

    result    = deviation * 1 / sqrt(variance + epsilon) * scale + bias
    deviation = x, or x - mean(x)
    variance  = mean(deviation²), or mean(x²) - mean(x)², and either may be clipped at 0

The factors may come in any order, epsilon, the scale and the bias may be missing, and any step may
be cast between float32 and 16 bits. The kernels skip those casts, so they round only less often.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from jax_gemm._src.accelerate.joining.expressions import RESTATEMENTS, Node
from jax_gemm._src.core.axes import Axes

# The label of the axis that is normalised. The others are numbered from 0.
_COLUMNS = -1
# The inverse root lies within so many multiplications of the result.
_MAX_FACTORS = 3


class Normalization(NamedTuple):
    rows: Var
    size: int
    centers: bool
    epsilon: float
    scale: Var | None
    bias: Var | None


class _Term(NamedTuple):
    """A node, and the axis of the result along which each of its own axes lies.

    Axes of size 1 have no labels. The labels tell a mean that is subtracted from the rows of a
    square matrix from one that is subtracted from its columns.
    """

    node: Node
    axes: Axes

    def _input(self, node: Node, dimensions: Sequence[int]) -> "_Term":
        """`dimensions` has our axis for each of the input's."""
        long = [i for i, size in enumerate(self.node.aval.shape) if size != 1]
        pairs = zip(dimensions, node.aval.shape, strict=False)
        return _Term(node, tuple(self.axes[long.index(i)] for i, size in pairs if size != 1))

    def restated(self) -> "_Term | None":
        """What it only casts, repeats, or gives or takes axes of size 1."""
        node = self.node
        if node.name not in RESTATEMENTS:
            return None
        (source,) = node.inputs
        if node.name == "broadcast_in_dim":
            return self._input(source, node.params["broadcast_dimensions"])
        return _Term(source, self.axes) if _sizes(source) == _sizes(node) else None

    def core(self) -> "_Term":
        term = self
        while (inner := term.restated()) is not None:
            term = inner
        return term

    def operands(self, name: str) -> list["_Term"]:
        """Those of an elementwise operation, if that is what it restates, and otherwise none."""
        term = self.core()
        inputs = term.node.inputs if term.node.name == name else ()
        return [term._input(x, range(x.aval.ndim)) for x in inputs]

    def pairs(self, name: str) -> list[tuple["_Term", "_Term"]]:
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

    def base(self, exponent: float) -> "_Term | None":
        """What it is this power of."""
        named = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
        node = self.core().node
        if named.get(node.name) == exponent or (
            node.name == "integer_pow" and node.params["y"] == exponent
        ):
            return self.operands(node.name)[0]
        operands = self.operands("pow")
        return operands[0] if operands and operands[1].number == exponent else None

    def factors_of_square(self) -> list["_Term"]:
        """One that is squared, or else two that may turn out to be equal."""
        return [base] if (base := self.base(2)) else self.operands("mul")

    def averaged(self) -> "_Term | None":
        """What it is the mean of, along the columns."""
        ways = [(total, x.number, 1) for total, x in self.pairs("div")[:1]]
        ways += [(total, x.number, -1) for total, x in self.pairs("mul")]
        for total, number, power in ways:
            node, axes = total.core()
            if node.name != "reduce_sum" or _COLUMNS in axes:
                continue
            (source,) = node.inputs
            long = [i for i, size in enumerate(source.aval.shape) if size != 1]
            if not long or [i for i in long if i in node.params["axes"]] != long[-1:]:
                continue
            factor = float(source.aval.shape[long[-1]]) ** power
            if number in (factor, float(np.float32(factor))):
                return _Term(source, (*axes, _COLUMNS))
        return None


def _sizes(node: Node) -> list[int]:
    return [size for size in node.aval.shape if size != 1]


class _Deviation(NamedTuple):
    rows: Var
    centers: bool


def _deviations(term: _Term, axes: Axes) -> list[_Deviation]:
    """The ways to read a term as rows with these axes, or as those less their mean."""
    found = []
    if (operands := term.operands("sub")) and (rows := operands[0].array(axes)) is not None:
        averaged = operands[1].averaged()
        if averaged is not None and averaged.array(axes) is rows:
            found.append(_Deviation(rows, centers=True))
        elif operands[1].number == 0:
            found.append(_Deviation(rows, centers=False))
    if (rows := term.array(axes)) is not None:
        found.append(_Deviation(rows, centers=False))
    return found


def _is_mean_square(term: _Term, deviation: _Deviation, axes: Axes) -> bool:
    square = term.averaged()
    factors = square.factors_of_square() if square else []
    return bool(factors) and all(deviation in _deviations(x, axes) for x in factors)


def _is_variance(term: _Term, deviation: _Deviation, axes: Axes) -> bool:
    term = next((x for x, least in term.pairs("max") if least.number == 0), term)
    if _is_mean_square(term, deviation, axes):
        return True
    if not deviation.centers or not (operands := term.operands("sub")):
        return False
    means = [x.averaged() for x in operands[1].factors_of_square()]
    return (
        _is_mean_square(operands[0], deviation._replace(centers=False), axes)
        and bool(means)
        and all(x is not None and x.array(axes) is deviation.rows for x in means)
    )


def _over_a_root(term: _Term, depth: int) -> Iterator[tuple[_Term, list[_Term]]]:
    """The ways to read a term as some factors over a square root. It yields what is under that."""
    if radicand := term.base(-0.5):
        yield radicand, []
    if (root := term.base(-1)) and (radicand := root.base(0.5)):
        yield radicand, []
    if (operands := term.operands("div")) and (radicand := operands[1].base(0.5)):
        yield radicand, operands[:1]
    for first, second in term.pairs("mul") if depth > 0 else ():
        for radicand, factors in _over_a_root(first, depth - 1):
            yield radicand, [*factors, second]


def _scaled(factors: Sequence[_Term]) -> Iterator[tuple[_Term, Var | None]]:
    """The ways to read a product as one term and a scale for each column."""
    factors = [x for x in factors if x.number != 1]
    pairs = [(factors[0], factors[1]), (factors[1], factors[0])] if len(factors) == 2 else []
    if len(factors) == 1:
        yield factors[0], None
        pairs = factors[0].pairs("mul")
    for term, other in pairs:
        if (scale := other.array((_COLUMNS,))) is not None:
            yield term, scale


def _unbiased(term: _Term) -> Iterator[tuple[_Term, Var | None]]:
    yield term, None
    for scaled, other in term.pairs("add"):
        if (bias := other.array((_COLUMNS,))) is not None:
            yield scaled, bias


def _without_epsilon(radicand: _Term) -> tuple[_Term, float]:
    sums = ((x, other.number) for x, other in radicand.pairs("add"))
    return next(((x, number) for x, number in sums if number is not None), (radicand, 0.0))


def normalizations(node: Node) -> Iterator[Normalization]:
    """Yields each way in which a value is a normalisation, the most complete first."""
    if not (sizes := _sizes(node)) or 0 in sizes:
        return
    axes = (*range(len(sizes) - 1), _COLUMNS)
    for unbiased, bias in _unbiased(_Term(node, axes)):
        for radicand, factors in _over_a_root(unbiased, _MAX_FACTORS):
            variance, epsilon = _without_epsilon(radicand)
            if not 0 <= epsilon < math.inf:
                continue
            for term, scale in _scaled(factors):
                for x in _deviations(term, axes):
                    if _is_variance(variance, x, axes):
                        yield Normalization(x.rows, sizes[-1], x.centers, epsilon, scale, bias)


def equations_of(node: Node, found: Normalization) -> set[int]:
    """Those that compute a normalisation, without any that only restate what it reads."""
    indices: set[int] = set()
    given = [x for x in (found.rows, found.scale, found.bias) if x is not None]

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
