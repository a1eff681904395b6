"""Quantised weights in every form that release 0.1.0 lacked, and the floats that they stand for."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from tests.release import numbers
from tests.support import oracle

# The outputs end inside a panel of 16.
N = 20


class Weights(NamedTuple):
    qarray: jg.QArray
    floats: np.ndarray  # [K, N]
    transpose_b: bool = False

    def forms(self):
        """Each way in which a user may keep them."""
        forms = {
            "qarray": self.qarray,
            "packed": jg.pack(self.qarray, transpose_b=self.transpose_b),
        }
        if jnp.issubdtype(self.qarray.values.dtype, jnp.integer):
            forms["packed_for_int8"] = jg.pack(
                self.qarray, transpose_b=self.transpose_b, activations=jnp.int8
            )
        return forms


def inputs(k):
    """Every block of 16 has 127 as its greatest magnitude, so int8 holds these rows exactly."""
    x = numbers(5, k) * 9
    x[:, ::16] = 127
    return x


def _for_each_step(params, block, k):
    return np.repeat(oracle.wide(params), block, 0)[:k]


def _powers_of_two(rows, dtype):
    return (2.0 ** (numbers(rows, N) % 4 - 6)).astype(jnp.dtype(dtype))


def _with_narrow_parameters():
    """Version 1 of the layout, with the bfloat16 scales and int8 zero points that 0.1.0 widened."""
    values, zero = numbers(64, N, dtype="int4"), (numbers(2, N) % 3).astype("int8")
    scale = _powers_of_two(2, "bfloat16")
    floats = (oracle.wide(values) - _for_each_step(zero, 32, 64)) * _for_each_step(scale, 32, 64)
    return Weights(jg.QArray(values, scale, zero), floats)


def _with_a_partial_block():
    """Unsigned, with zero points, as GPTQ and AWQ are."""
    values, zero = (numbers(80, N) + 7).astype(jnp.uint4), (numbers(3, N) + 8).astype("uint8")
    scale = -_powers_of_two(3, "float16")
    floats = (oracle.wide(values) - _for_each_step(zero, 32, 80)) * _for_each_step(scale, 32, 80)
    return Weights(jg.QArray(values, scale, zero, block=(32, 1)), floats)


def _with_two_levels():
    """An inner and an outer scale, and likewise two offsets, as Q4_K has."""
    values = (numbers(128, N) + 7).astype(jnp.uint4)
    inner, outer = (numbers(4, N) + 8).astype("uint8"), _powers_of_two(2, "float16")
    scale, offset = jg.QArray(inner, outer), jg.QArray(inner[::-1], -outer)
    scales, offsets = (
        _for_each_step(x, 32, 128) * _for_each_step(outer, 64, 128) for x in (inner, inner[::-1])
    )
    return Weights(jg.QArray(values, scale, offset=offset), oracle.wide(values) * scales - offsets)


def _in_fp4(block, scale_dtype, outer=None):
    values = np.clip(numbers(64, N), -4, 4).astype(jnp.float4_e2m1fn)
    scale = _powers_of_two(64 // block, scale_dtype)
    floats = oracle.wide(values) * _for_each_step(scale, block, 64) * (outer or 1)
    return Weights(jg.QArray(values, jg.QArray(scale, outer) if outer else scale), floats)


def _in_six_bits():
    """GGUF's Q6_K. Each half of a block has 64 bytes of low nibbles and 32 bytes of high pairs."""
    values, scales = numbers(N, 2, 4, 32, dtype="int8") * 4, numbers(N, 16, dtype="int8")
    codes = (values + 32).astype("uint8")
    low = codes[:, :, :2] % 16 + codes[:, :, 2:] % 16 * 16
    high = sum(codes[:, :, i] // 16 * 4**i for i in range(4))
    factor = np.full((N, 1), 2**-8, "float16")
    parts = (low.reshape(N, -1), high.reshape(N, -1), scales, factor)
    data = np.concatenate([part.view("uint8") for part in parts], 1)
    floats = values.reshape(N, 256).T * _for_each_step(scales.T, 16, 256) / 2**8
    return Weights(jg.formats.from_gguf(data, "Q6_K"), floats, transpose_b=True)


def every_kind():
    return {
        "narrow_parameters": _with_narrow_parameters(),
        "partial_block": _with_a_partial_block(),
        "two_levels": _with_two_levels(),
        "mxfp4": _in_fp4(32, "float8_e8m0fnu"),
        "nvfp4": _in_fp4(16, "float8_e4m3fn", 0.75),
        "six_bits": _in_six_bits(),
    }


def stored():
    return {name: weights.forms() for name, weights in every_kind().items()}


def in_a_checkpoint():
    """Orbax has no uint4, so it can save such weights only once they are packed."""
    kinds = stored()
    for forms in kinds.values():
        if forms["qarray"].values.dtype == jnp.uint4:
            del forms["qarray"]
    return kinds


def check(restored):
    for name, weights in every_kind().items():
        x = inputs(len(weights.floats))
        assert "packed" in restored[name], name
        for form, w in restored[name].items():
            y = jg.matmul(x, w, transpose_b=weights.transpose_b and form == "qarray")
            oracle.assert_close(y, oracle.matmul(x, weights.floats)[0])
