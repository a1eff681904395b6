"""The modes of quantisation, which `for_inference` and `nnx.for_inference` share."""

import math
import typing
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jax_gemm._src.operands import qarray
from jax_gemm._src.operands.packed import Packed, pack
from jax_gemm._src.operands.scale_search import quantize_searched

_Name = Literal["int8", "int8_weights", "int4", "int4_weights", "unpacked"]
Mode = _Name | None
Path = tuple[str | int, ...]
Quantize = Mode | Callable[[Path], Mode]

_MODES = (None, *typing.get_args(_Name))
_INT4_BLOCK, _INT4_PER_WORD = 32, 8


def mode_at(quantize: Quantize, path: Path) -> Mode:
    mode = quantize(path) if callable(quantize) else quantize
    if not isinstance(mode, str | None) or mode not in _MODES:
        raise ValueError(f"for_inference: quantize gives {mode!r} for {path}. Use one of {_MODES}.")
    return mode


def packed_in(mode: Mode, kernel: jax.Array) -> Packed:
    """Packs `[..., K, N]` weights. No column's arrays depend on another column."""
    if mode is None:
        return pack(kernel)
    if mode == "int4":
        return pack(quantize_searched(kernel, -2, _INT4_BLOCK), activations=jnp.int8)
    if mode != "int4_weights":
        return pack(qarray.quantize(kernel), activations=jnp.int8 if mode == "int8" else None)
    block = math.gcd(kernel.shape[-2], _INT4_BLOCK)
    return pack(qarray.quantize(kernel, jnp.int4, block=None if block % _INT4_PER_WORD else block))


def stays_split(
    packed: Packed, array: jax.Array, n_shards: int, k_shards: int
) -> tuple[bool, bool]:
    """Whether one of the arrays of `packed` can have so many shards along N, and along K.

    Each shard must be whole panels, words and blocks.
    """

    def divides(shards: int, size: int) -> bool:
        return size > 1 and size % shards == 0

    uneven_n, uneven_k = packed.format.uneven
    panels, words = array.shape[-3:-1]
    whole_blocks = packed.format.dtype != "int4" or divides(k_shards, packed.scale.shape[-2])
    return (
        not uneven_n and divides(n_shards, panels),
        not uneven_k and divides(k_shards, words) and whole_blocks,
    )
