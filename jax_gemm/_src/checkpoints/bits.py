"""Takes words and bytes apart. Under `jit`, each of these fuses into the loop that reads it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def fields(
    words: jax.Array, bits: int, axis: int = -1, places: Sequence[int] | None = None
) -> jax.Array:
    """Splits each word into unsigned fields, as uint8, which follow each other along `axis`.

    Field i lies at place i of its word, counted from the lowest bits, or else at `places[i]`.
    """
    width = 8 * words.dtype.itemsize
    unsigned, axis = np.dtype(f"uint{width}"), axis % words.ndim
    shifts = bits * np.array(places or range(width // bits), unsigned)
    words = jnp.expand_dims(lax.bitcast_convert_type(words, unsigned), axis + 1)
    shifted = words >> np.expand_dims(shifts, [i for i in range(words.ndim) if i != axis + 1])
    return lax.collapse(shifted.astype(np.uint8) & (2**bits - 1), axis, axis + 2)


def as_unsigned(codes: jax.Array, bits: int) -> jax.Array:
    return codes.astype(f"uint{bits}")


def centred(codes: jax.Array, bits: int) -> jax.Array:
    """The signed integers that were stored with half of their range added."""
    signed: jax.Array = (codes - 2 ** (bits - 1)).astype(np.int8)
    return signed.astype(jnp.int4) if bits == 4 else signed


def as_fp4(codes: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(codes.astype(jnp.uint4), jnp.float4_e2m1fn)


def as_scale(stored: jax.Array) -> jax.Array:
    """A scale that is stored as a byte stands for `2 ** (byte - 127)`."""
    is_byte = stored.dtype == np.uint8
    return lax.bitcast_convert_type(stored, jnp.float8_e8m0fnu) if is_byte else stored
