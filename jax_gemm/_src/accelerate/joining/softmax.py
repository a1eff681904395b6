"""Recognises a softmax along the last axis in float32, with attention's steps before it.

    result = exp(logits - max(logits)) / sum(exp(logits - max(logits)))
    logits = where(mask, rows * factor + bias, fill)

The mask, the factor and the bias may be missing. With `where=mask`, `jax.nn.softmax` fills with
minus infinity, and masks its sum and its result too.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from jax_gemm._src.accelerate.joining.expressions import Node
from jax_gemm._src.accelerate.joining.terms import COLUMNS, Normalization, Term, sizes_of
from jax_gemm._src.backends.norms import Softmax
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.jaxprs import elements, type_of

# XLA need not store a mask or a bias that it computes. So the call takes only those whose bytes are
# at most this share of the rows'.
_MAX_SHARE = 1 / 12


class _Repeated(NamedTuple):
    """An array that has only some axes of the rows."""

    var: Var
    axes: Axes


class _Mask(NamedTuple):
    array: _Repeated
    inverts: bool
    fill: float


class _Logits(NamedTuple):
    rows: Var
    factor: float = 1
    bias: _Repeated | None = None
    mask: _Mask | None = None


def _repeated(term: Term, dtype: type) -> _Repeated | None:
    axes = term.core().axes
    var = term.array(axes)
    if var is None or type_of(var).dtype != dtype or axes[-1:] != (COLUMNS,):
        return None
    return _Repeated(var, axes)


def _masked(term: Term) -> Iterator[tuple[Term, _Mask]]:
    """The ways to read a term as another, of which a mask replaces some elements by a number."""
    operands = term.operands("select_n")
    if len(operands) == 3 and (array := _repeated(operands[0], np.bool_)) is not None:
        for inverts, (other, kept) in ((False, operands[1:]), (True, operands[:0:-1])):
            if (fill := other.number) is not None and not math.isnan(fill):
                yield kept, _Mask(array, inverts, fill)


def _scaled(term: Term, axes: Axes) -> Iterator[_Logits]:
    ways = [(x, other.number) for x, other in term.pairs("mul")]
    ways += [(x, other.number and 1 / other.number) for x, other in term.pairs("div")[:1]]
    for x, factor in (*ways, (term, 1)):
        rows = x.array(axes)
        is_ordinary = factor is not None and 2.0**-64 < abs(factor) < 2.0**64
        if factor and is_ordinary and rows is not None and type_of(rows).dtype == np.float32:
            yield _Logits(rows, factor)


def _biased(term: Term, axes: Axes) -> Iterator[_Logits]:
    for x, other in term.pairs("add"):
        if (bias := _repeated(other, np.float32)) is not None:
            yield from (logits._replace(bias=bias) for logits in _scaled(x, axes))
    yield from _scaled(term, axes)


def _logits(term: Term, axes: Axes) -> list[_Logits]:
    """The ways to read a term as logits, the most complete first."""
    masked = [x._replace(mask=mask) for kept, mask in _masked(term) for x in _biased(kept, axes)]
    return [*masked, *_biased(term, axes)]


def _exponentials(term: Term, axes: Axes) -> list[_Logits]:
    """The logits x for which it is `exp(x - max(x))`."""
    operands = [x for power in term.operands("exp") for x in power.operands("sub")]
    if not operands:
        return []
    logits, peak = operands
    peak = next((x for x, least in peak.pairs("max") if least.number == -math.inf), peak)
    if (reduced := peak.reduced("reduce_max")) is None:
        return []
    return [x for x in _logits(logits, axes) if x in _logits(reduced, axes)]


def _is_zeroed_by(logits: _Logits, mask: _Mask) -> bool:
    return mask.fill == 0 and logits.mask == mask._replace(fill=-math.inf)


def _quotients(term: Term, axes: Axes) -> list[_Logits]:
    """The logits of which it is the softmax."""
    operands = term.operands("div")
    summed = operands[1].reduced("reduce_sum") if operands else None
    if summed is None:
        return []
    # Masking the sum changes it only if it is NaN, and then so is each exponential that is left.
    sums = _exponentials(summed, axes) + [
        logits
        for kept, mask in _masked(summed)
        for logits in _exponentials(kept, axes)
        if _is_zeroed_by(logits, mask)
    ]
    return [x for x in _exponentials(operands[0], axes) if x in sums]


def _is_small(logits: _Logits, array: _Repeated | None) -> bool:
    size = 0 if array is None else elements(array.var) * type_of(array.var).dtype.itemsize
    return size <= _MAX_SHARE * 4 * elements(logits.rows)


def softmaxes(node: Node) -> Iterator[Normalization]:
    """Yields each way in which a value is a softmax, the most complete first."""
    if not (sizes := sizes_of(node)) or 0 in sizes or node.aval.dtype != np.float32:
        return
    axes = (*range(len(sizes) - 1), COLUMNS)
    term = Term(node, axes)
    found = [(logits, False) for logits in _quotients(term, axes)]
    for kept, zeroing in _masked(term):
        found += [(x, True) for x in _quotients(kept, axes) if _is_zeroed_by(x, zeroing)]

    def shape(array: _Repeated | None) -> tuple[int, ...]:
        return tuple(
            n if array and x in array.axes else 1 for x, n in zip(axes, sizes, strict=True)
        )

    for logits, zeroes in found:
        rows, factor, bias, masking = logits
        mask, inverts, fill = masking or (None, False, 0.0)
        if _is_small(logits, mask) and _is_small(logits, bias):
            form = Softmax((tuple(sizes), shape(mask), shape(bias)), factor, fill, inverts, zeroes)
            yield Normalization(rows, form, (mask and mask.var, bias and bias.var))
