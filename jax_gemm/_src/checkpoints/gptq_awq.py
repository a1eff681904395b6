"""GPTQ and AWQ, which store unsigned codes, zero points and scales for groups of inputs.

Both hold `[K, N]` in 32-bit words. GPTQ fills a word along K, and AWQ along N.
"""

import functools
from typing import Literal

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gemm._src.checkpoints import bits
from jax_gemm._src.checkpoints.arguments import (
    WORDS,
    block_size,
    check_shape,
    groups_of_inputs,
    in_order_of,
    matrix_blocks,
    stored_array,
)
from jax_gemm._src.core.dtypes import FLOATS, describe
from jax_gemm._src.operands.qarray import QArray

# Where in its word AWQ keeps each of eight outputs: the even ones first, and then the odd ones.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_GPTQ_VARIANTS = {name: f"GPTQ with pack_dtype={name}" for name in ("int8", "int16", "int64")}
_AWQ_VARIANTS = {"int16": "AWQ's GEMV_FAST layout"}


@functools.partial(jax.jit, static_argnums=(3, 4))
def _decode_gptq(
    qweight: jax.Array, qzeros: jax.Array, order: jax.Array | None, width: int, is_version_1: bool
) -> tuple[jax.Array, jax.Array]:
    if is_version_1:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
        ones = np.uint32((2**32 - 1) // (2**width - 1))
        qzeros = lax.bitcast_convert_type(qzeros, np.uint32) + ones
    codes = in_order_of(order, bits.fields(qweight.mT, width))
    return bits.as_unsigned(codes, width), bits.fields(qzeros, width).mT


@jax.jit
def _decode_awq(qweight: jax.Array, qzeros: jax.Array) -> tuple[jax.Array, jax.Array]:
    codes, zeros = (bits.fields(x.mT, 4, axis=-2, places=_AWQ_PLACES) for x in (qweight, qzeros))
    return bits.as_unsigned(codes, 4), zeros


def from_gptq(
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    g_idx: ArrayLike | None = None,
    *,
    checkpoint_format: Literal["gptq", "gptq_v2"],
    group_size: int | None = None,
    reorder: bool = False,
) -> QArray:
    """Converts a GPTQ layer of 4 or 8 bits to `[..., N, K]`, exactly.

    Args:
      qweight: int32 `[..., K * bits / 32, N]`.
      qzeros: int32 `[..., groups, N * bits / 32]`.
      scales: `[..., groups, N]`.
      g_idx: `[..., K]`, the group of each input. Pass it if the checkpoint has it.
      checkpoint_format: as in the checkpoint's `quantization_config`, and `"gptq"` if that has no
        such entry. `"gptq"` stores each zero point less one, and the arrays do not show it.
      group_size: as in the `quantization_config`. It is needed only without `g_idx`, and only if
        K over the number of groups is not a power of two.
      reorder: whether to sort K by group, which a checkpoint with `desc_act` needs. The result
        then multiplies `x[..., np.argsort(g_idx, stable=True)]`.

    >>> qweight, qzeros = jnp.full((1, 8), 0x76543210), jnp.array([[0x11111111]])
    >>> w = jg.formats.from_gptq(qweight, qzeros, jnp.ones((1, 8)), checkpoint_format="gptq")
    >>> w.dequantize()[0].tolist()
    [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0]
    """
    caller = "from_gptq"
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"{caller}: checkpoint_format={checkpoint_format!r} is not supported. It must be "
            "'gptq', which a config without that entry means, or 'gptq_v2'."
        )
    qweight = stored_array(caller, "qweight", qweight, WORDS, 2, _GPTQ_VARIANTS)
    qzeros = stored_array(caller, "qzeros", qzeros, WORDS, 2)
    scales = stored_array(caller, "scales", scales, FLOATS, 2)
    (*leading, words, n), groups = qweight.shape, scales.shape[-2]
    because = f"to fit {describe('qweight', qweight)}"
    hint = ". These shapes are AWQ's: call from_awq" if scales.shape[-1] == 8 * n else ""
    check_shape(caller, "scales", scales, (*leading, groups, n), because + hint)
    width = 32 * qzeros.shape[-1] / n
    if width not in (4, 8):
        raise ValueError(
            f"{caller}: {describe('qzeros', qzeros)} has {width:g} bits for each of the {n} "
            "outputs. Only GPTQ of 4 or 8 bits is supported."
        )
    because = f"to fit {describe('scales', scales)}"
    check_shape(caller, "qzeros", qzeros, (*leading, groups, qzeros.shape[-1]), because)
    inputs = (*leading, words * 32 // int(width))
    block, order = groups_of_inputs(caller, "g_idx", g_idx, inputs, groups, group_size, reorder)
    values, zeros = _decode_gptq(qweight, qzeros, order, int(width), checkpoint_format == "gptq")
    return QArray(values, scales.mT, zeros, block=matrix_blocks(values, 1, block))


def from_awq(
    qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, *, group_size: int | None = None
) -> QArray:
    """Converts a 4-bit AWQ layer in the GEMM layout to `[..., N, K]`, exactly.

    Args:
      qweight: int32 `[..., K, N / 8]`.
      qzeros: int32 `[..., groups, N / 8]`.
      scales: `[..., groups, N]`.
      group_size: as in the checkpoint's `quantization_config`. It is needed only if K over the
        number of groups is not a power of two.

    >>> qweight, qzeros = jnp.full((8, 1), 0x75316420), jnp.array([[0x11111111]])
    >>> jg.formats.from_awq(qweight, qzeros, jnp.ones((1, 8))).dequantize()[:, 0].tolist()
    [-1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    """
    caller = "from_awq"
    qweight = stored_array(caller, "qweight", qweight, WORDS, 2, _AWQ_VARIANTS)
    qzeros = stored_array(caller, "qzeros", qzeros, WORDS, 2)
    scales = stored_array(caller, "scales", scales, FLOATS, 2)
    (*leading, k, words), groups = qweight.shape, scales.shape[-2]
    because = f"to fit {describe('qweight', qweight)} as 4 bits in the GEMM layout"
    if groups == k:
        because += ". These shapes are those of AWQ's GEMV layout, which is not supported"
    elif scales.shape[-1] == words:
        because += ". These shapes are GPTQ's: call from_gptq"
    check_shape(caller, "scales", scales, (*leading, groups, 8 * words), because)
    check_shape(caller, "qzeros", qzeros, (*leading, groups, words), because)
    block = block_size(caller, "group_size", group_size, k, groups)
    values, zeros = _decode_awq(qweight, qzeros)
    return QArray(values, scales.mT, zeros, block=matrix_blocks(values, 1, block))
