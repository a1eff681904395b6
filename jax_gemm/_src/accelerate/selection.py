"""Decides which stock products `accelerate` takes. docs/flax.md lists these rules."""

import math
from typing import Any, NamedTuple

import jax

from jax_gemm._src.accelerate.fusion import Fusion
from jax_gemm._src.accelerate.reductions import Reductions, elements
from jax_gemm._src.backends import kernel_types, native
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.jaxprs import open_jaxpr
from jax_gemm._src.core.spec import GemmSpec

# On a CPU, XLA is as fast or faster for a shorter N or K. If it would have to convert 16-bit
# weights, half of that suffices.
_MIN_SIDE = 32
# So it is for a layer that is no wider than this, since memory is then the limit.
_NARROW_LAYER = 64
# And for fewer multiply-adds in all, or in each matrix.
_MIN_WORK, _MIN_MATRIX_WORK = 1 << 21, 1 << 16
# But so many weights we read faster, and fewer still if XLA would convert or transpose them.
_MIN_WEIGHTS, _MIN_COPIED_WEIGHTS = 1 << 18, 1 << 12
# That is no gain in a loop whose arguments stay in the cache. XLA has good kernels for few rows of
# up to so many weights, and transposes them only once.
_CACHED_BYTES, _CACHED_WEIGHTS, _MIN_CACHED_ROWS = 8 << 20, 1 << 19, 32
# Nor is it one for so few rows if the "weights" are computed, which XLA can do as it reads them.
_FEW_ROWS = 8
# A tensor this many times smaller than the weights is worth storing, to read those faster.
_NEGLIGIBLE_RATIO = 8
# On a GPU: from so many elements on, a fused activation saves more than it costs.
_MIN_GPU_RESULT = 1 << 21


class _Shape(NamedTuple):
    matrices: int
    m: int
    n: int
    k: int


def _shape(spec: GemmSpec, avals: list[Any]) -> _Shape:
    sizes = spec.typical_sizes(avals)
    m, n, k = (
        math.prod(sizes[x] for x in axes if x not in lacking)
        for axes, lacking in ((spec.a, spec.b), (spec.b, spec.a), (spec.a, spec.out))
    )
    return _Shape(math.prod(sizes[x] for x in spec.out if x in spec.a and x in spec.b), m, n, k)


def _cuts_a_fusion(product: Any, shape: _Shape, reductions: Reductions) -> bool:
    """Whether XLA would not store one of its tensors, and storing it could raise the peak."""
    matrices, m, n, k = shape
    shortest, middle, _ = sorted((m, n, k))

    def matters(tensor: Any, lacked: int) -> bool:
        """The shorter the one of M, N and K that it lacks, the larger it is beside the others."""
        if lacked < middle or (matrices > 1 and shortest > 1):
            return True
        is_bulky = 2 * elements(tensor) > reductions.largest_product
        return is_bulky and lacked <= _NEGLIGIBLE_RATIO * shortest

    (result,), batches = product.outvars, product.params["dimension_numbers"][1]
    if result in reductions.enclosed or (matters(result, k) and reductions.precedes(result)):
        return True
    # XLA copies an operand whose batch axes do not come first, and so stores it anyway.
    return any(
        matters(x, lacked) and reductions.follows(x) and sorted(batch) == list(range(len(batch)))
        for x, lacked, batch in zip(product.invars, (n, m), batches, strict=True)
    )


def with_near_reduction(fusion: Fusion, reductions: Reductions) -> GemmSpec:
    """Marks attention's weights, since XLA fuses their gradient even where it stores them."""
    spec, (a, b, *_) = fusion.spec, fusion.product.invars
    has_batch = any(x in spec.a and x in spec.b for x in spec.out)
    role = "a" if reductions.follows(a) else "b" if reductions.follows(b) else None
    return spec.replace(near_reduction=role if has_batch else None)


def is_small_loop(equation: Any) -> bool:
    """Whether it is a loop, such as a recurrent cell's, whose every step reads little memory."""
    name = {"scan": "jaxpr", "while": "body_jaxpr"}.get(equation.primitive.name)
    if name is None:
        return False
    types = [x.aval for x in open_jaxpr(equation.params[name]).invars]
    sizes = [x.size * x.dtype.itemsize for x in types if isinstance(x, jax.core.ShapedArray)]
    return not any(map(jax.export.is_symbolic_dim, sizes)) and sum(sizes) <= _CACHED_BYTES


def _too_small(spec: GemmSpec, b: Any, shape: _Shape, in_small_loop: bool) -> Reason | None:
    matrices, m, n, k = shape
    is_converted = b.dtype.itemsize < 4
    if min(n, k) < _MIN_SIDE // (1 + is_converted):
        return Reason.narrow
    if is_converted and n * k >= _MIN_COPIED_WEIGHTS:
        return None
    # With so few columns, reading the rows is the cost, unless XLA would have to transpose them.
    is_thin = sorted((m, n, k))[1] <= _NARROW_LAYER or (n <= _MIN_SIDE and spec.a[-1] in spec.b)
    if matrices == 1 and m >= _MIN_SIDE // 2 and is_thin:
        return Reason.narrow
    if in_small_loop and m < _MIN_CACHED_ROWS and n * k <= _CACHED_WEIGHTS:
        return Reason.loop
    is_transposed = m == 1 and spec.b[-1] in spec.a
    has_weights = n * k >= (_MIN_COPIED_WEIGHTS if is_transposed else _MIN_WEIGHTS)
    has_work = m * n * k >= _MIN_MATRIX_WORK and matrices * m * n * k >= _MIN_WORK
    return None if has_weights or has_work else Reason.small


def objection(
    fusion: Fusion, reductions: Reductions, in_small_loop: bool, platform: str
) -> Reason | None:
    """Why the call would be no better than the equations that it replaces."""
    spec, avals = fusion.spec, [atom.aval for atom in fusion.operands]
    library = native.LIBRARIES.get(spec.config.backend or platform)
    if library is None and not spec.config.backend:
        return Reason.platform
    if kernel_types.objection(spec, avals):
        return Reason.types
    # Stock JAX multiplies every row by every expert.
    if spec.config.backend or spec.ragged:
        return None
    if library is None or library.module is None:
        return Reason.platform
    count, m, n, k = shape = _shape(spec, avals)
    if any(x in spec.a and x in spec.b and x in spec.out for x in (*spec.a[-1:], *spec.b[-1:])):
        return Reason.strided
    if platform == "cuda":
        is_half = all(x.dtype.itemsize == 2 for x in avals[:2]) and min(n, k) >= _MIN_SIDE // 2
        fuses = is_half and spec.activation is not None and count * m * n >= _MIN_GPU_RESULT
        return None if fuses else Reason.cublas
    if reason := _too_small(spec, avals[1], shape, in_small_loop):
        return reason
    if (
        m <= _FEW_ROWS
        and avals[1].dtype.itemsize >= 4
        and reductions.is_computed(fusion.operands[1])
    ):
        return Reason.computed
    return Reason.fused if _cuts_a_fusion(fusion.product, shape, reductions) else None
