"""Decides how a recipe's factor is quantised, and makes the call of our handlers for that.

No exported program has such a call, so it is no part of the schema. Its operands are the floats as
`[matrices, rows, cols]`, and with groups their sizes and their start. Its results are the values
and the scales, and its attributes are `transposes`, `block`, `tile` and optionally `sm_count`.
ffi/core/recipe.h says what they mean.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm._src.backends import native
from jax_gemm._src.backends.choice import Nested
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.axes import Axes, freely
from jax_gemm._src.core.quantizer import Quantizer, Sizes
from jax_gemm._src.reference import quantization


class _Stack(NamedTuple):
    """The axes of the floats, as those of a stack of matrices."""

    matrices: Axes
    rows: Axes
    cols: Axes
    transposes: bool


def _as_stack(q: Quantizer, sizes: Sizes) -> _Stack | None:
    """It is None unless the floats lie in an order that the handler reads."""
    ragged = (q.ragged.axis,) if q.ragged else ()
    axes, summed, tensors = (
        tuple(x for x in labels if sizes[x] != 1 or x in (*ragged, q.tiled, q.summed[-1]))
        for labels in (q.axes, q.summed, q.tensors or ())
    )
    first = axes.index(summed[0])
    before, after = axes[:first], axes[first + len(summed) :]
    if axes != before + summed + after:
        return None
    if after or ragged == summed[-1:]:
        stack = _Stack(before, summed, after, transposes=True)
    else:
        count = len(tensors) if q.tiled is None else len(before) - 1
        stack = _Stack(before[:count], before[count:], summed, transposes=False)
    fits = (
        (q.tensors is None or tensors == stack.matrices)
        and (q.tiled is None or (q.tiled,) in (stack.rows, stack.cols))
        and (q.ragged is None or stack.rows == ragged)
        and (q.ragged is None or all(sizes[x] == 1 for x in q.ragged.sizes[:-1]))
    )
    return stack if fits else None


def _on_kernels(
    target: str,
    q: Quantizer,
    stack: _Stack,
    types: Sequence[Aval],
    x: jax.Array,
    *groups: jax.Array,
) -> list[jax.Array]:
    sizes = dict(zip(q.axes, x.shape, strict=True))
    matrices, rows, cols = (math.prod(sizes[label] for label in axes) for axes in stack[:3])
    lines = cols if stack.transposes else rows
    tile = 0 if q.tensors is not None else 1 if q.tiled is None else q.block
    values, scale = types
    scale_lines = lines if tile else 1
    results = [
        jax.ShapeDtypeStruct((matrices, lines, values.size // (matrices * lines)), values.dtype),
        jax.ShapeDtypeStruct(
            (scale.size // (matrices * scale_lines), matrices, scale_lines), scale.dtype
        ),
    ]
    operands = [x.reshape(matrices, rows, cols)]
    if groups:
        start = groups[1].reshape(()) if groups[1:] else jnp.zeros_like(groups[0], shape=())
        operands += [groups[0].ravel(), start]
    hints = {"sm_count": np.int32(min(q.config.sm_count, 2**31 - 1))} if q.config.sm_count else {}
    found = jax.ffi.ffi_call(target, results)(
        *operands,
        transposes=stack.transposes,
        block=np.int32(q.block),
        tile=np.int32(tile),
        **hints,
    )
    return [y.reshape(like.shape) for y, like in zip(found, types, strict=True)]


def decide(
    site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, quantizer: Quantizer
) -> Nested:
    """How a call of `quantize_p` runs.

    On several devices XLA partitions the definition, so that a split cannot change the scales.
    """
    library = native.LIBRARIES.get(quantizer.config.backend or site.platform)
    is_usable = library is not None and library.platform == site.platform and not library.problem
    target = library.quantize_target if library and is_usable else None
    stack = _as_stack(quantizer, quantizer.sizes(*operands))
    if target and stack and not (site.spans_devices or site.is_exported):
        run = functools.partial(_on_kernels, target, quantizer, stack, results)
    else:
        run = functools.partial(quantization.quantize, quantizer)
    return Nested(functools.partial(freely, run, results))
