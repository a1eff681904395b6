"""The block formats of GGUF, which llama.cpp reads.

A row of a tensor is a run of blocks, and each block holds the scales and the codes of 32 or 256
weights. Each decoder here takes `[..., N, blocks, bytes]` and returns arrays of the form
`[..., N, blocks, entries]`, whose last two axes then merge.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gemm._src.checkpoints import bits
from jax_gemm._src.checkpoints.arguments import matrix_blocks, stored_array
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.operands.qarray import QArray, with_six_bits


class _Parts(NamedTuple):
    values: jax.Array
    scale: jax.Array
    offset: jax.Array | None = None
    # In a block of 256, the scales and offsets are integers, which these two multiply.
    outer_scale: jax.Array | None = None
    outer_offset: jax.Array | None = None


def _float16(blocks: jax.Array, start: int) -> jax.Array:
    low, high = (blocks[..., i : i + 1].astype(np.uint16) for i in (start, start + 1))
    return lax.bitcast_convert_type(low | high << 8, np.float16)


def _planes(data: jax.Array, width: int, run: int) -> jax.Array:
    """Each `run` bytes hold `run` codes in their lowest `width` bits, the next ones above those."""
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, run)
    return lax.collapse(bits.fields(runs, width, axis=-2), data.ndim - 1)


def _q4_0(blocks: jax.Array) -> _Parts:
    return _Parts(bits.centred(_planes(blocks[..., 2:], 4, 16), 4), _float16(blocks, 0))


def _q4_1(blocks: jax.Array) -> _Parts:
    values = bits.as_unsigned(_planes(blocks[..., 4:], 4, 16), 4)
    return _Parts(values, scale=_float16(blocks, 0), offset=_float16(blocks, 2))


def _q8_0(blocks: jax.Array) -> _Parts:
    return _Parts(lax.bitcast_convert_type(blocks[..., 2:], np.int8), _float16(blocks, 0))


def _q4_k(blocks: jax.Array) -> _Parts:
    """Eight scales and eight minima of 6 bits lie in bytes 4 to 15.

    The first four of each have a byte apiece, whose top two bits are the top bits of the last four.
    Those have their low four bits in bytes 12 to 15. The minima are subtracted.
    """

    def six_bits(first: jax.Array, nibbles: jax.Array) -> jax.Array:
        return jnp.concat([first & 63, first >> 6 << 4 | nibbles], axis=-1)

    return _Parts(
        values=bits.as_unsigned(_planes(blocks[..., 16:], 4, 32), 4),
        scale=six_bits(blocks[..., 4:8], blocks[..., 12:16] & 15),
        offset=six_bits(blocks[..., 8:12], blocks[..., 12:16] >> 4),
        outer_scale=_float16(blocks, 0),
        outer_offset=-_float16(blocks, 2),
    )


def _q6_k(blocks: jax.Array) -> _Parts:
    low, high = _planes(blocks[..., :128], 4, 64), _planes(blocks[..., 128:192], 2, 32)
    return _Parts(
        values=bits.centred(low | high << 4, 6),
        scale=lax.bitcast_convert_type(blocks[..., 192:208], np.int8),
        outer_scale=_float16(blocks, 208),
    )


def _mxfp4(blocks: jax.Array) -> _Parts:
    return _Parts(bits.as_fp4(_planes(blocks[..., 1:], 4, 16)), bits.as_scale(blocks[..., :1]))


class _Kind(NamedTuple):
    block_bytes: int
    decode: Callable[[jax.Array], _Parts]


_KINDS = {
    "Q4_0": _Kind(18, _q4_0),
    "Q4_1": _Kind(20, _q4_1),
    "Q8_0": _Kind(34, _q8_0),
    "Q4_K": _Kind(144, _q4_k),
    "Q6_K": _Kind(210, _q6_k),
    "MXFP4": _Kind(17, _mxfp4),
}


@functools.partial(jax.jit, static_argnums=1)
def _decode(data: jax.Array, kind: _Kind) -> _Parts:
    blocks = data.reshape(*data.shape[:-1], data.shape[-1] // kind.block_bytes, kind.block_bytes)
    parts: _Parts = jax.tree.map(lambda x: lax.collapse(x, data.ndim - 1), kind.decode(blocks))
    return parts


def _scaled(
    values: jax.Array, scale: jax.Array | QArray, offset: jax.Array | QArray | None
) -> QArray:
    block = matrix_blocks(values, 1, values.shape[-1] // scale.shape[-1])
    return QArray(values, scale, offset=offset, block=block)


def from_gguf(data: ArrayLike, kind: str | enum.Enum) -> QArray:
    """Converts a tensor of a GGUF file to `[..., N, K]`, exactly.

    Args:
      data: uint8 `[..., N, bytes of a row]`, which is the `data` of a tensor of `gguf.GGUFReader`.
      kind: `"Q4_0"`, `"Q4_1"`, `"Q8_0"`, `"Q4_K"`, `"Q6_K"` or `"MXFP4"`, or the tensor's
        `tensor_type`.

    >>> import numpy as np
    >>> block = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(32, dtype=np.uint8)])
    >>> jg.formats.from_gguf(block[None], "Q8_0").dequantize()[0, :4].tolist()
    [0.0, 0.5, 1.0, 1.5]
    """
    name = kind.name if isinstance(kind, enum.Enum) else kind
    if not isinstance(name, str) or name not in _KINDS:
        raise ValueError(
            f"from_gguf: the kind {name!r} is not one of {', '.join(_KINDS)}. Pass the tensor's "
            "own tensor_type, and for any other kind call gguf.dequantize."
        )
    data = stored_array("from_gguf", "data", data, ("uint8",), rank=2)
    if data.shape[-1] % _KINDS[name].block_bytes:
        raise ValueError(
            f"from_gguf: a row of {describe('data', data)} has {data.shape[-1]} bytes, but {name} "
            f"comes in blocks of {_KINDS[name].block_bytes}. Check the kind, and pass "
            "[..., N, bytes of a row]."
        )
    parts = _decode(data, _KINDS[name])
    scale, offset = parts.scale, parts.offset
    if parts.outer_scale is not None:
        scale = _scaled(scale, parts.outer_scale, None)
    if parts.outer_offset is not None:
        offset = _scaled(offset, parts.outer_offset, None)
    weights = _scaled(parts.values, scale, offset)
    return with_six_bits(weights) if name == "Q6_K" else weights
