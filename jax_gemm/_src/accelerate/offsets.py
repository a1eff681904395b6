"""Takes the offsets out of unpacked weights, which the kernels would otherwise have to pack first.

An offset is the same for a whole block of K, so its share of a product is the offset times the sum
of that block of a. That small product becomes the call's bias. Large offsets would then cancel most
of the main product, and its accuracy with it. So all that a zero point can hold moves there first.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.spec import GemmSpec, Operands
from jax_gemm._src.operands import codec
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.ops.contraction import summed_axes
from jax_gemm._src.primitive.primitive import gemm

# A float32 with so many bits after its first, times an integer of 8 bits, is exact.
_SHORT_MANTISSA = 15


def _centred(w: QArray) -> tuple[jax.Array | None, jax.Array]:
    """A zero point and an offset for the same weights. All their parameters have one shape."""
    if w.zero_point is not None or not jnp.issubdtype(w.dtype, jnp.integer):
        return w.zero_point, w.offset
    limits = jnp.iinfo(w.dtype)
    nearest = jnp.round(jnp.nan_to_num(lax.stop_gradient(-w.offset / w.scale)))
    zero_point = jnp.clip(nearest, limits.min, limits.max)
    short = lax.reduce_precision(lax.stop_gradient(w.scale), 8, _SHORT_MANTISSA)
    offset = (w.offset + zero_point * short) + zero_point * (w.scale - short)
    return zero_point.astype(np.int32), offset


def as_bias(spec: GemmSpec, operands: Operands) -> tuple[GemmSpec, Operands]:
    """The same dense call without an offset in b, which is a `QArray` of equal blocks."""
    (a,), (w,) = operands.a, operands.b
    zero_point, offset = _centred(w)
    sums, shape = a.astype(np.float32), list(w.shape)
    for label in summed_axes(spec):
        of_a, of_w = spec.a.index(label), spec.b.index(label)
        sums = codec.in_blocks(sums, of_a, w.block[of_w]).sum(of_a + 1)
        shape[of_w] = sums.shape[of_a]
    small = spec.product(
        out_dtype=np.dtype(np.float32),
        precision=(lax.Precision.HIGHEST,) * 2,
        bias=spec.bias,
        replaces_dot=False,
    )
    bias = gemm(small, Operands((sums,), (codec.spread(offset, shape),), operands.bias)).out
    rest = QArray(w.values, w.scale, zero_point, block=w.block)
    return spec.replace(bias=spec.out), operands._replace(b=(rest,), bias=bias)
