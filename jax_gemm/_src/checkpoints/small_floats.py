"""Checkpoints of fp4 and fp8 in blocks: gpt-oss's MXFP4, and DeepSeek's block fp8."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_gemm._src.checkpoints import bits
from jax_gemm._src.checkpoints.arguments import (
    EXPONENTS,
    OTHER_FP8,
    check_shape,
    matrix_blocks,
    size_pair,
    stored_array,
)
from jax_gemm._src.core.dtypes import FLOATS, FP8, describe
from jax_gemm._src.operands.blocks import count
from jax_gemm._src.operands.qarray import QArray

MX_BLOCK = 32


@jax.jit
def _decode_mxfp4(blocks: jax.Array) -> jax.Array:
    return bits.as_fp4(bits.fields(lax.collapse(blocks, blocks.ndim - 2), 4))


def from_mxfp4(blocks: ArrayLike, scales: ArrayLike) -> QArray:
    """Converts MXFP4 weights, as gpt-oss stores its experts, to `[..., N, K]`, exactly.

    Args:
      blocks: uint8 `[..., N, K / 32, 16]`. A byte holds two E2M1 numbers, low bits first.
      scales: uint8 or float8_e8m0fnu `[..., N, K / 32]`. A byte stands for `2 ** (byte - 127)`.

    >>> blocks, scales = jnp.full((1, 1, 16), 0xF1, jnp.uint8), jnp.full((1, 1), 128, jnp.uint8)
    >>> jg.formats.from_mxfp4(blocks, scales).dequantize()[0, :2].tolist()
    [1.0, -12.0]
    """
    caller = "from_mxfp4"
    blocks = stored_array(caller, "blocks", blocks, ("uint8",), 3)
    scales = stored_array(caller, "scales", scales, EXPONENTS, 2)
    because = f"which is 32 values for each entry of {describe('scales', scales)}"
    check_shape(caller, "blocks", blocks, (*scales.shape, MX_BLOCK // 2), because)
    values = _decode_mxfp4(blocks)
    return QArray(values, bits.as_scale(scales), block=matrix_blocks(values, 1, MX_BLOCK))


def from_block_fp8(
    weight: ArrayLike, weight_scale_inv: ArrayLike, *, weight_block_size: Sequence[int] = (128, 128)
) -> QArray:
    """Converts fp8 weights with a scale for each tile, as DeepSeek's and Qwen3's, exactly.

    Args:
      weight: float8_e4m3fn or float8_e5m2 `[..., N, K]`.
      weight_scale_inv: `[..., ceil(N / 128), ceil(K / 128)]`. Despite its name, it multiplies.
        A uint8 stands for `2 ** (byte - 127)`.
      weight_block_size: as in the checkpoint's `quantization_config`.

    >>> weight = jnp.ones((1, 130), jnp.float8_e4m3fn)
    >>> w = jg.formats.from_block_fp8(weight, jnp.array([[2.0, 3.0]]))
    >>> w.dequantize()[0, 126:].tolist()
    [2.0, 2.0, 3.0, 3.0]
    """
    caller, name = "from_block_fp8", "weight_scale_inv"
    rows, steps = size_pair(caller, "weight_block_size", weight_block_size)
    weight = stored_array(caller, "weight", weight, FP8, 2, OTHER_FP8)
    scale = stored_array(caller, name, weight_scale_inv, FLOATS + EXPONENTS)
    *leading, n, k = weight.shape
    because = f"to fit {describe('weight', weight)} with weight_block_size={(rows, steps)}"
    check_shape(caller, name, scale, (*leading, count(n, rows), count(k, steps)), because)
    return QArray(weight, bits.as_scale(scale), block=matrix_blocks(weight, rows, steps))
