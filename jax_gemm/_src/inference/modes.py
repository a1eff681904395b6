"""The modes of quantisation, which `for_inference` and `nnx.for_inference` share."""

import math
import typing
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from jax_gemm._src.core.dtypes import unit_of
from jax_gemm._src.operands import qarray
from jax_gemm._src.operands.packed import Packed, pack
from jax_gemm._src.operands.scale_search import quantize_searched

_Name = Literal["int8", "int8_blocks", "int8_weights", "int4", "int4_weights", "unpacked"]
Mode = _Name | None
Path = tuple[str | int, ...]
Quantize = Mode | Callable[[Path], Mode]

_MODES = (None, *typing.get_args(_Name))
_BLOCK = 32
_PATHS_SHOWN = 4


def mode_at(quantize: Quantize, path: Path) -> Mode:
    mode = quantize(path) if callable(quantize) else quantize
    if not isinstance(mode, str | None) or mode not in _MODES:
        raise ValueError(f"for_inference: quantize gives {mode!r} for {path}. Use one of {_MODES}.")
    return mode


def listed(paths: Sequence[Path]) -> str:
    """The first few, for a warning."""
    shown, more = ", ".join(map(str, paths[:_PATHS_SHOWN])), len(paths) - _PATHS_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown


def packed_in(mode: Mode, kernel: jax.Array) -> Packed:
    """Packs `[..., K, N]` weights. No column's arrays depend on another column."""
    if mode is None:
        return pack(kernel)
    if mode == "int4":
        return pack(quantize_searched(kernel, -2, _BLOCK, "int4"), activations=jnp.int8)
    if mode == "int8_blocks":
        return pack(quantize_searched(kernel, -2, _BLOCK, "int8"), activations=jnp.int8)
    if mode != "int4_weights":
        return pack(qarray.quantize(kernel), activations=jnp.int8 if mode == "int8" else None)
    block = math.gcd(kernel.shape[-2], _BLOCK)
    fills_words = block % unit_of("int4").steps == 0
    return pack(qarray.quantize(kernel, jnp.int4, block=block if fills_words else None))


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
    has_blocks = packed.format.dtype == "int4" or packed.format.quantizes_blocks
    whole_blocks = not has_blocks or divides(k_shards, packed.scale.shape[-2])
    return (
        not uneven_n and divides(n_shards, panels),
        not uneven_k and divides(k_shards, words) and whole_blocks,
    )
