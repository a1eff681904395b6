"""The layers of compressed-tensors, which llm-compressor writes and vLLM reads.

The dtype of the weights tells the formats apart. int32 holds packed integers ("pack-quantized"),
uint8 holds pairs of fp4 ("nvfp4-" and "mxfp4-pack-quantized"), and int8 and fp8 are stored as they
are. All are `[N, K]`, and the shape of the scales tells what shares one.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gemm._src.checkpoints import bits
from jax_gemm._src.checkpoints.arguments import (
    EXPONENTS,
    OTHER_FP8,
    WORDS,
    block_size,
    check_shape,
    concrete,
    groups_of_inputs,
    in_order_of,
    matrix_blocks,
    size_pair,
    stored_array,
)
from jax_gemm._src.checkpoints.small_floats import MX_BLOCK
from jax_gemm._src.core.aliases import Shape
from jax_gemm._src.core.dtypes import FLOATS, FP8, describe
from jax_gemm._src.operands.blocks import count
from jax_gemm._src.operands.qarray import QArray

_CALLER = "from_compressed_tensors"
_NVFP4_BLOCK = 16


def _width_and_k(
    weight: jax.Array, weight_shape: ArrayLike | None, num_bits: int | None
) -> tuple[int, int]:
    """The bits of an element, and K. The last word of a packed row may be partly filled."""
    n, words = weight.shape[-2:]
    word_bits, is_packed = 8 * weight.dtype.itemsize, weight.dtype.name in WORDS
    if is_packed:
        widths = list(range(1, 9)) if num_bits is None else [num_bits]
    elif weight.dtype == np.uint8:
        widths = [4 if num_bits is None else num_bits]
    else:
        widths = [8]  # Integers of fewer bits, if they are not packed, take a byte too.
    k = None
    if weight_shape is not None:
        shapes = np.atleast_1d(concrete(_CALLER, "weight_shape", weight_shape))
        k = int(shapes.flat[-1]) if shapes.size else 0
        widths = [width for width in widths if count(k * width, word_bits) == words]
        if shapes.shape[-1] < 2 or (shapes[..., -2:] != (n, k)).any() or not widths:
            raise ValueError(
                f"{_CALLER}: weight_shape={shapes.tolist()} does not fit "
                f"{describe('the weights', weight)} with num_bits={num_bits}."
            )
    if len(widths) > 1:
        raise ValueError(
            f"{_CALLER}: {describe('weight_packed', weight)} does not tell how many bits a weight "
            f"has. Pass num_bits{', or weight_shape' if k is None else ''}."
        )
    if widths[0] not in ((4,) if weight.dtype == np.uint8 else (4, 8)):
        raise ValueError(
            f"{_CALLER}: {describe('weight_packed', weight)} with {widths[0]} bits for a weight is "
            "not supported. Integers must have 4 or 8 bits, and packed floats 4."
        )
    return int(widths[0]), k or words * word_bits // int(widths[0])


def _with_rank(name: str, params: jax.Array, shape: Shape) -> jax.Array:
    """Gives two axes to the parameter of a whole matrix, which is stored with one or none."""
    leading = shape[:-2]
    if params.size == 1:
        return jnp.broadcast_to(params.reshape(()), (*leading, 1, 1))
    if params.shape in (leading, (*leading, 1)):
        return params.reshape(*leading, 1, 1)
    if params.ndim != len(shape) or params.shape[:-2] != leading or params.size == 0:
        raise ValueError(
            f"{_CALLER}: {describe(name, params)} does not fit weights of the shape {shape}. It "
            "needs one entry for each matrix, or their rank and their leading axes."
        )
    return params


def _fp4_scale(
    weight_scale: ArrayLike | None, global_scale: ArrayLike | None, shape: Shape
) -> tuple[jax.Array | QArray, int]:
    """The scale of NVFP4 or MXFP4, and the size of its groups."""
    stored = stored_array(_CALLER, "weight_scale", weight_scale, ("float8_e4m3fn", *EXPONENTS))
    is_mx = stored.dtype.name in EXPONENTS
    name, steps = ("MXFP4", MX_BLOCK) if is_mx else ("NVFP4", _NVFP4_BLOCK)
    because = f"for {name} weights of the shape {shape}. MXFP6 is not supported"
    wanted = (*shape[:-1], count(shape[-1], steps))
    check_shape(_CALLER, "weight_scale", stored, wanted, because)
    if is_mx != (global_scale is None):
        raise ValueError(
            f"{_CALLER}: {describe('weight_scale', stored)} belongs to {name}, which "
            f"{'has no' if is_mx else 'needs its'} weight_global_scale."
        )
    if is_mx:
        return bits.as_scale(stored), steps
    divisor = stored_array(_CALLER, "weight_global_scale", global_scale, FLOATS)
    divisor = _with_rank("weight_global_scale", divisor, shape)
    check_shape(_CALLER, "weight_global_scale", divisor, (*shape[:-2], 1, 1), "one for a matrix")
    return QArray(stored, 1 / divisor.astype(np.float32)), steps


def _zero_point(
    given: ArrayLike | None, weight: jax.Array, width: int, shape: Shape, scales: Shape
) -> jax.Array | None:
    """Those of packed integers are packed along N, unless a matrix has only one."""
    name = "weight_zero_point"
    if given is None:
        return None
    if weight.dtype.name in (*FP8, "uint8"):
        # Older checkpoints store zeros for symmetric weights too.
        if concrete(_CALLER, name, given).astype(np.float32).any():
            raise ValueError(f"{_CALLER}: fp8 or fp4 with a {name} other than 0 is not supported.")
        return None
    stored = stored_array(_CALLER, name, given, ("int8", *WORDS))
    because = f"to fit scales of the shape {scales}"
    if stored.dtype == np.int8:
        stored = _with_rank(name, stored, shape)
        check_shape(_CALLER, name, stored, scales, because)
        return stored
    *leading, rows, groups = scales
    check_shape(_CALLER, name, stored, (*leading, count(rows * width, 32), groups), because)
    zero_point: jax.Array = _decode_zero_point(stored, width, rows)
    return zero_point


@functools.partial(jax.jit, static_argnums=(1, 2))
def _decode_zero_point(words: jax.Array, width: int, rows: int) -> jax.Array:
    return bits.centred(bits.fields(words, width, axis=-2)[..., :rows, :], width).astype(np.int8)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _decode(
    weight: jax.Array, order: jax.Array | None, width: int, k: int, signed: bool
) -> jax.Array:
    codes = in_order_of(order, bits.fields(weight, width)[..., :k])
    if weight.dtype == np.uint8:
        return bits.as_fp4(codes)
    return bits.centred(codes, width) if signed else bits.as_unsigned(codes, width)


def from_compressed_tensors(
    weight: ArrayLike | None = None,
    weight_scale: ArrayLike | None = None,
    weight_zero_point: ArrayLike | None = None,
    *,
    weight_packed: ArrayLike | None = None,
    weight_shape: ArrayLike | None = None,
    weight_g_idx: ArrayLike | None = None,
    weight_global_scale: ArrayLike | None = None,
    num_bits: int | None = None,
    group_size: int | None = None,
    block_structure: Sequence[int] | None = None,
    reorder: bool = False,
) -> QArray:
    """Converts a layer of compressed-tensors to `[..., N, K]`.

    Pass every array of the layer whose name starts with `weight`, under that name. The result is
    exact, except that NVFP4 multiplies by the float32 reciprocal of its global scale.

    Args:
      weight: int8 or fp8 `[..., N, K]`. `weight_packed` may take this place too.
      weight_scale: one for each matrix, output, group of inputs, or tile.
      weight_zero_point: for asymmetric integers.
      weight_packed: int32 `[..., N, K * num_bits / 32]` with integers of 4 or 8 bits, or uint8
        `[..., N, K / 2]` with NVFP4 or MXFP4.
      weight_shape: N and K. Packed integers need this or `num_bits`.
      weight_g_idx: `[..., K]`, the group of each input.
      weight_global_scale: what NVFP4 divides its scales by.
      num_bits, group_size, block_structure: as under `weights` in the checkpoint's
        `quantization_config`. The last two are needed only if the shapes do not give whole groups
        or tiles whose sizes are powers of two.
      reorder: whether to sort K by group, which a checkpoint with `actorder="group"` needs. The
        result then multiplies `x[..., np.argsort(weight_g_idx, stable=True)]`.

    >>> layer = {"weight_packed": jnp.array([[0x789ABCDE]]), "weight_scale": jnp.array([[0.5]])}
    >>> jg.formats.from_compressed_tensors(**layer, num_bits=4).dequantize().tolist()
    [[3.0, 2.5, 2.0, 1.5, 1.0, 0.5, 0.0, -0.5]]
    """
    if (weight is None) == (weight_packed is None):
        raise TypeError(f"{_CALLER}: pass either weight or weight_packed.")
    name, given = ("weight_packed", weight_packed) if weight is None else ("weight", weight)
    stored = stored_array(_CALLER, name, given, (*WORDS, "uint8", "int8", *FP8), 2, OTHER_FP8)
    width, k = _width_and_k(stored, weight_shape, num_bits)
    shape = (*stored.shape[:-1], k)

    if stored.dtype == np.uint8:
        scale, steps = _fp4_scale(weight_scale, weight_global_scale, shape)
        group_size = steps if group_size is None else group_size
    elif weight_global_scale is not None:
        raise ValueError(f"{_CALLER}: weight_global_scale is supported only for NVFP4.")
    else:
        scale = stored_array(_CALLER, "weight_scale", weight_scale, FLOATS + EXPONENTS)
        scale = _with_rank("weight_scale", bits.as_scale(scale), shape)

    row_count, groups = scale.shape[-2:]
    rows = None
    if block_structure is not None:
        rows, group_size = size_pair(_CALLER, "block_structure", block_structure)
    rows = block_size(_CALLER, "block_structure", rows, shape[-2], row_count)
    if row_count < shape[-2] and group_size is None:
        group_size = block_size(_CALLER, "block_structure", None, k, groups)
    steps, order = groups_of_inputs(
        _CALLER, "weight_g_idx", weight_g_idx, (*shape[:-2], k), groups, group_size, reorder
    )
    zero_point = _zero_point(weight_zero_point, stored, width, shape, scale.shape)
    signed = True
    if zero_point is not None and width == 4:
        # `pack` keeps the zero points of uint4 in bytes, but may widen those of int4.
        signed, zero_point = False, zero_point + 8
    if stored.dtype.name in ("int8", *FP8):
        values = stored if order is None else in_order_of(jnp.asarray(order), stored)
    else:
        values = _decode(stored, order, width, k, signed)
    return QArray(values, scale, zero_point, block=matrix_blocks(values, rows, steps))
