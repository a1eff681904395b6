"""Decides where `accelerate` multiplies quantised values, and not a float copy of them.

Stock JAX nearly always stores that copy, so not making it is a gain. The rules here name the cases
in which XLA makes no copy, or makes it only once, or in which our kernels decode slowly. Such a
product reads floats as before, and `selection` then decides where it runs. docs/accelerate.md lists
the rules.
"""

import numpy as np

from jax_gemm._src.accelerate import selection
from jax_gemm._src.accelerate.loops import Loop
from jax_gemm._src.accelerate.reductions import Reductions
from jax_gemm._src.accelerate.selection import ProductShape
from jax_gemm._src.accelerate.stored_fusion import StoredFusion
from jax_gemm._src.backends import kernel_types, native
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.dtypes import FP8, HALF_FLOATS, bits_of
from jax_gemm._src.core.jaxprs import type_of, types_of
from jax_gemm._src.ops import contraction

# With fewer rows than this, decoding is most of the work. With more, it is a product like any.
_MANY_ROWS = 32
# The least N and K, and the least number of weights, for which our kernels are faster.
_MIN_SIDE, _MIN_WEIGHTS = 32, 1 << 12
# The shortest contiguous run of values, and the shortest block, that they decode quickly.
_MIN_RUN = 16
# Floats that stay in the cache are read as fast as int8, unless there are so many of them.
_MIN_CACHED_WEIGHTS = 1 << 18
# With offsets, K must have so many steps for each of many rows.
_STEPS_FOR_A_ROW = 8


def _block(stored: StoredFusion) -> int:
    """How many consecutive steps of K share their parameters."""
    spec, w, steps = stored.spec, stored.qarray, 1
    for axis in reversed([spec.b.index(label) for label in contraction.summed_axes(spec)]):
        steps *= w.block[axis]
        if w.block[axis] != w.shape[axis]:
            break
    return steps


def _is_as_fast_in_floats(stored: StoredFusion, shape: ProductShape, loop: Loop) -> bool:
    """For a product with few rows."""
    spec, w, values = stored.spec, stored.qarray, stored.found.arrays[0]
    # Only these have a kernel that reads them in place. Others are decoded a block at a time.
    has_own_kernel = w.dtype == np.int8 and _block(stored) == shape.k
    has_own_kernel &= w.zero_point is None and w.offset is None
    is_slice = loop.is_slice(stored.flow, values)
    if loop.is_small and not is_slice:
        # XLA decodes these weights once, before the loop.
        return not has_own_kernel or shape.n * shape.k < _MIN_CACHED_WEIGHTS
    if shape.m == 1 and spec.b[-1] in spec.a and stored.weights.axes[-1] not in spec.a:
        # For one row and `w.T`, XLA decodes the weights as it multiplies them. It is slow at that
        # only with narrow floats.
        is_copied = is_slice or stored.flow.any_maker(values) or bits_of(type_of(values).dtype) < 8
        dtypes = {w.dtype.name, *(step.dtype.name for step in stored.found.steps)}
        if is_copied or not (has_own_kernel or dtypes & {*HALF_FLOATS, *FP8}):
            return True
    return shape.n * shape.k < _MIN_WEIGHTS


def _gains_nothing(stored: StoredFusion, reductions: Reductions, loop: Loop) -> bool:
    """For a dense product on a CPU."""
    spec, w, weights = stored.spec, stored.qarray, type_of(stored.weights.atom)
    avals = [type_of(stored.rows.atom), weights, *types_of(stored.fusion.operands[2:])]
    shape = selection.product_shape(spec.replace(b=stored.weights.axes), avals)
    if min(shape.n, shape.k) < _MIN_SIDE or min(w.shape[-1], _block(stored)) < _MIN_RUN:
        return True
    as_written = shape if stored.side else shape._replace(m=shape.n, n=shape.m)
    if selection.is_strided(spec) or selection.cuts_a_fusion(
        stored.fusion.product, as_written, reductions
    ):
        return True
    if shape.m < _MANY_ROWS:
        return _is_as_fast_in_floats(stored, shape, loop)
    # Weights on the left have their result written across its rows. Offsets cost two passes over an
    # array of the result's size.
    if not stored.side or (w.offset is not None and _STEPS_FOR_A_ROW * shape.m > shape.k):
        return True
    return selection.too_small(spec, weights, shape, loop.is_small) is not None


def objection(
    stored: StoredFusion, reductions: Reductions, loop: Loop, platform: str
) -> Reason | None:
    """Why the product should read a float copy of its weights, or None."""
    spec = stored.spec
    if stored.found.is_shared:
        return Reason.decoded_shared
    library = native.LIBRARIES.get(platform)
    if not spec.config.backend and (library is None or library.problem):
        return Reason.platform
    if not spec.config.backend and platform == "cuda":
        return Reason.decoded_gpu
    if contraction.varies_with_each_step(stored.qarray, spec.b, contraction.summed_axes(spec)):
        return Reason.decoded_steps
    if spec.ragged is not None and stored.qarray.offset is not None:
        return Reason.decoded_form
    if not spec.config.backend and spec.ragged is None and _gains_nothing(stored, reductions, loop):
        return Reason.decoded_slow
    call = stored.call()
    has_objection = kernel_types.objection(call.params["spec"], types_of(call.invars))
    return Reason.decoded_form if has_objection else None
