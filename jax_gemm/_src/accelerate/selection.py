"""Decides which stock products `accelerate` takes.

An accelerated program must be no slower and no bigger than the stock one. Our call loses where XLA
is already as fast, as for small and narrow products, and where it would force XLA to store an array
that it would otherwise compute on the fly. Each rule here names one such case, and gives the reason
that `explain` prints. docs/accelerate.md lists the rules, and `python -m benchmarks.zoo` measures
them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_gemm._src.accelerate.fusion import Fusion
from jax_gemm._src.accelerate.loops import Loop
from jax_gemm._src.accelerate.reductions import Reductions
from jax_gemm._src.backends import kernel_types, native
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.aliases import Atom, Aval, Equation
from jax_gemm._src.core.jaxprs import elements, is_move, type_of
from jax_gemm._src.core.spec import GemmSpec

# On a CPU, XLA is at least as fast when N or K is shorter than this. If it has to convert 16-bit
# weights, that holds only below half of this.
_MIN_SIDE = 32
# It is also as fast for a layer that is no wider than this, since memory is then the limit.
_NARROW_LAYER = 64
# A product is worth taking from so many multiply-adds in all, and so many in each matrix.
_MIN_WORK, _MIN_MATRIX_WORK = 1 << 21, 1 << 16
# It is also worth taking from so many weights, which we read faster. The second number holds if XLA
# would convert or transpose them.
_MIN_WEIGHTS, _MIN_COPIED_WEIGHTS = 1 << 18, 1 << 12
# In a small loop XLA is as fast for fewer than so many rows and up to so many weights. It has good
# kernels for those, and transposes the weights only once.
_MIN_CACHED_ROWS, _CACHED_WEIGHTS = 32, 1 << 19
# Attention over a cache of keys or values is worth taking from so many of their elements.
_MIN_ATTENDED = 1 << 14
# For up to so many rows, XLA can compute the other operand as it reads it, and need not store it.
_FEW_ROWS = 8
# A tensor this many times smaller than the weights is worth storing, to read those faster.
_NEGLIGIBLE_RATIO = 8
# On a GPU, a fused activation saves more than it costs once the result has so many elements.
_MIN_GPU_RESULT = 1 << 21


class ProductShape(NamedTuple):
    """A product as a batch of `[m, k] @ [k, n]`."""

    matrices: int
    m: int
    n: int
    k: int


def product_shape(spec: GemmSpec, avals: Sequence[Aval]) -> ProductShape:
    sizes = spec.typical_sizes(avals)
    m, n, k = (
        math.prod(sizes[x] for x in axes if x not in lacking)
        for axes, lacking in ((spec.a, spec.b), (spec.b, spec.a), (spec.a, spec.out))
    )
    return ProductShape(
        math.prod(sizes[x] for x in spec.out if x in spec.a and x in spec.b), m, n, k
    )


def cuts_a_fusion(product: Equation, shape: ProductShape, reductions: Reductions) -> bool:
    """Whether our call would store a tensor that XLA would not, and so could need more memory."""
    matrices, m, n, k = shape
    shortest, middle, _ = sorted((m, n, k))

    def matters(tensor: Atom, lacked: int) -> bool:
        """Whether a, b or the result is large enough to count.

        Each has two of M, N and K, and `lacked` is the size of the third. The smaller that is, the
        larger the tensor is beside the other two.
        """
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
    spec, (a, b) = fusion.spec, fusion.product.invars[:2]
    has_batch = any(x in spec.a and x in spec.b for x in spec.out)
    role = "a" if reductions.follows(a) else "b" if reductions.follows(b) else None
    return spec.replace(near_reduction=role if has_batch else None)


def too_small(spec: GemmSpec, b: Aval, shape: ProductShape, in_small_loop: bool) -> Reason | None:
    """Why XLA's CPU kernels are as fast as ours for a product of this shape, if they are."""
    matrices, m, n, k = shape
    is_converted = b.dtype.itemsize < 4
    if min(n, k) < (_MIN_SIDE // 2 if is_converted else _MIN_SIDE):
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


def _gpu_objection(spec: GemmSpec, avals: Sequence[Aval], shape: ProductShape) -> Reason | None:
    """XLA calls cuBLASLt too, so only a large fused activation in 16 bits is a gain."""
    matrices, m, n, k = shape
    is_half = all(x.dtype.itemsize == 2 for x in avals[:2]) and min(n, k) >= _MIN_SIDE // 2
    gains = is_half and spec.activation is not None and matrices * m * n >= _MIN_GPU_RESULT
    return None if gains else Reason.cublas


def _attends_to_a_cache(fusion: Fusion, shape: ProductShape, loop: Loop) -> bool:
    """Whether it is a batch of few rows on an array that the function slices or updates.

    That comes from memory, and XLA would copy and pack it. For a single row it has a fast loop.
    """
    (matrices, m, n, k), flow, b = shape, fusion.flow, fusion.operands[1]
    is_few = matrices > 1 and 1 < m <= _FEW_ROWS and min(n, k) >= _MIN_SIDE
    if not is_few or matrices * n * k < _MIN_ATTENDED:
        return False
    while (maker := flow.any_maker(b)) is not None and is_move(maker):
        (b,) = maker.invars
    if maker is None:
        return loop.is_slice(flow, b)
    return maker.primitive.name in ("dynamic_slice", "dynamic_update_slice", "scatter")


def _cpu_objection(
    fusion: Fusion, shape: ProductShape, reductions: Reductions, loop: Loop
) -> Reason | None:
    b, (result,) = fusion.operands[1], fusion.product.outvars
    # Behind a mask XLA stores the scores too, and their softmax can take their place.
    if _attends_to_a_cache(fusion, shape, loop) and not reductions.precedes(result):
        return None
    in_small_loop = loop.is_small and not loop.is_slice(fusion.flow, b)
    if reason := too_small(fusion.spec, type_of(b), shape, in_small_loop):
        return reason
    if shape.m <= _FEW_ROWS and type_of(b).dtype.itemsize >= 4 and reductions.is_computed(b):
        return Reason.computed
    return Reason.fused if cuts_a_fusion(fusion.product, shape, reductions) else None


def is_strided(spec: GemmSpec) -> bool:
    return any(x in spec.a and x in spec.b and x in spec.out for x in (*spec.a[-1:], *spec.b[-1:]))


def objection(fusion: Fusion, reductions: Reductions, loop: Loop, platform: str) -> Reason | None:
    """Why the call would be no better than the equations that it replaces, or None."""
    spec, avals = fusion.spec, [type_of(atom) for atom in fusion.operands]
    library = native.LIBRARIES.get(spec.config.backend or platform)
    if library is None and not spec.config.backend:
        return Reason.platform
    if kernel_types.objection(spec, avals):
        return Reason.types
    # A grouped product always gains, because stock JAX multiplies every row by every expert.
    if spec.config.backend or spec.ragged:
        return None
    if library is None or library.problem:
        native.warn_if_missing(platform)
        return Reason.platform
    if is_strided(spec):
        return Reason.strided
    shape = product_shape(spec, avals)
    if platform == "cuda":
        return _gpu_objection(spec, avals, shape)
    return _cpu_objection(fusion, shape, reductions, loop)
