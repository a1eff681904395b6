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

from jax.extend.core import Var

from jax_gemm._src.accelerate.joining.expressions import Node
from jax_gemm._src.accelerate.joining.terms import COLUMNS, Normalization, Term, sizes_of
from jax_gemm._src.backends.norms import Standardization
from jax_gemm._src.core.axes import Axes

# The inverse root lies within so many multiplications of the result.
_MAX_FACTORS = 3


class _Deviation(NamedTuple):
    rows: Var
    centers: bool


def _deviations(term: Term, axes: Axes) -> list[_Deviation]:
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


def _is_mean_square(term: Term, deviation: _Deviation, axes: Axes) -> bool:
    square = term.averaged()
    factors = square.factors_of_square() if square else []
    return bool(factors) and all(deviation in _deviations(x, axes) for x in factors)


def _is_variance(term: Term, deviation: _Deviation, axes: Axes) -> bool:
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


def _over_a_root(term: Term, depth: int) -> Iterator[tuple[Term, list[Term]]]:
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


def _scaled(factors: Sequence[Term]) -> Iterator[tuple[Term, Var | None]]:
    """The ways to read a product as one term and a scale for each column."""
    factors = [x for x in factors if x.number != 1]
    pairs = [(factors[0], factors[1]), (factors[1], factors[0])] if len(factors) == 2 else []
    if len(factors) == 1:
        yield factors[0], None
        pairs = factors[0].pairs("mul")
    for term, other in pairs:
        if (scale := other.array((COLUMNS,))) is not None:
            yield term, scale


def _unbiased(term: Term) -> Iterator[tuple[Term, Var | None]]:
    yield term, None
    for scaled, other in term.pairs("add"):
        if (bias := other.array((COLUMNS,))) is not None:
            yield scaled, bias


def _without_epsilon(radicand: Term) -> tuple[Term, float]:
    sums = ((x, other.number) for x, other in radicand.pairs("add"))
    return next(((x, number) for x, number in sums if number is not None), (radicand, 0.0))


def normalizations(node: Node) -> Iterator[Normalization]:
    """Yields each way in which a value is a normalisation, the most complete first."""
    if not (sizes := sizes_of(node)) or 0 in sizes:
        return
    axes = (*range(len(sizes) - 1), COLUMNS)
    for unbiased, bias in _unbiased(Term(node, axes)):
        for radicand, factors in _over_a_root(unbiased, _MAX_FACTORS):
            variance, epsilon = _without_epsilon(radicand)
            if not 0 <= epsilon < math.inf:
                continue
            for term, scale in _scaled(factors):
                for x in _deviations(term, axes):
                    if _is_variance(variance, x, axes):
                        form = Standardization(math.prod(sizes[:-1]), sizes[-1], x.centers, epsilon)
                        yield Normalization(x.rows, form, (scale, bias))
