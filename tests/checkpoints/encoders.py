"""Random layers in each checkpoint format, written in NumPy from the formats' descriptions.

Each encoder draws codes and parameters, puts every code in its place one index at a time, and
computes in float64 the weights that they stand for.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_gemm as jg

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Layer(NamedTuple):
    converter: str
    arrays: dict
    options: dict
    weights: np.ndarray  # [..., N, K]

    def convert(self, **changes):
        return getattr(jg.formats, self.converter)(**{**self.arrays, **self.options, **changes})


def per_weight(params, shape, rows, steps):
    n, k = shape[-2:]
    return params.astype(np.float64)[..., np.arange(n)[:, None] // rows, np.arange(k) // steps]


def scales(rng, shape, dtype=np.float16, signed=False):
    signs = rng.choice([-1, 1], shape) if signed else 1
    return (rng.uniform(0.002, 0.02, shape) * signs).astype(dtype)


def to_words(codes, bits, axis=-1, dtype=np.int32, order=None):
    """Place p of a word holds the word's code number `order[p]`."""
    codes, count = np.moveaxis(codes, axis, -1), 8 * np.dtype(dtype).itemsize // bits
    words = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // count)), np.int64)
    for i in range(codes.shape[-1]):
        place = order.index(i % count) if order else i % count
        words[..., i // count] |= codes[..., i].astype(np.int64) << bits * place
    return np.ascontiguousarray(np.moveaxis(words.astype(dtype), -1, axis))


def _halves(codes):
    return (codes[..., :16] + 16 * codes[..., 16:]).astype(np.uint8)


def _q4_k(rng, blocks):
    codes = rng.integers(0, 16, (*blocks, 256))
    factors, (scale, minimum) = scales(rng, (*blocks, 2)), rng.integers(0, 64, (2, *blocks, 8))
    small, large = np.zeros((*blocks, 12), int), np.zeros((*blocks, 128), int)
    for j in range(4):
        small[..., j] = scale[..., j] + 64 * (scale[..., j + 4] // 16)
        small[..., j + 4] = minimum[..., j] + 64 * (minimum[..., j + 4] // 16)
        small[..., j + 8] = scale[..., j + 4] % 16 + 16 * (minimum[..., j + 4] % 16)
    for i in range(256):
        large[..., i // 64 * 32 + i % 32] += codes[..., i] << 4 * (i // 32 % 2)
    wide = factors.astype(np.float64)
    weights = wide[..., :1] * scale.repeat(32, -1) * codes - wide[..., 1:] * minimum.repeat(32, -1)
    return [factors, small.astype(np.uint8), large.astype(np.uint8)], weights


def _q6_k(rng, blocks):
    codes, factor = rng.integers(0, 64, (*blocks, 256)), scales(rng, (*blocks, 1), signed=True)
    scale = rng.integers(-128, 128, (*blocks, 16), np.int8)
    low, high = np.zeros((*blocks, 128), int), np.zeros((*blocks, 64), int)
    for i in range(256):
        half, j = divmod(i, 128)
        low[..., 64 * half + j % 64] += codes[..., i] % 16 << 4 * (j // 64)
        high[..., 32 * half + j % 32] += codes[..., i] // 16 << 2 * (j // 32)
    weights = factor.astype(np.float64) * scale.repeat(16, -1) * (codes - 32)
    return [low.astype(np.uint8), high.astype(np.uint8), scale, factor], weights


def _blocks_of_32(rng, blocks, kind):
    codes = rng.integers(0, 16, (*blocks, 32))
    scale, offset = scales(rng, (2, *blocks, 1), signed=True)
    if kind == "Q4_0":
        return [scale, _halves(codes)], (codes - 8.0) * scale
    if kind == "Q4_1":
        return [scale, offset, _halves(codes)], codes * scale.astype(np.float64) + offset
    if kind == "Q8_0":
        values = rng.integers(-128, 128, codes.shape, np.int8)
        return [scale, values], values.astype(np.float64) * scale
    exponent = rng.integers(118, 130, scale.shape, np.uint8)
    return [exponent, _halves(codes)], E2M1[codes] * 2.0 ** (exponent - 127.0)


def gguf(rng, shape, kind):
    *rows, k = shape
    if kind in ("Q4_K", "Q6_K"):
        pieces, weights = (_q4_k if kind == "Q4_K" else _q6_k)(rng, (*rows, k // 256))
    else:
        pieces, weights = _blocks_of_32(rng, (*rows, k // 32), kind)
    data = np.concatenate([x.view(np.uint8) for x in pieces], -1).reshape(*rows, -1)
    return Layer("from_gguf", {"data": data}, {"kind": kind}, weights.reshape(shape))


def _asymmetric(rng, shape, bits, group, dtype=np.float16):
    groups = (*shape[:-1], -(-shape[-1] // group))
    codes, zeros = rng.integers(0, 2**bits, shape), rng.integers(0, 2**bits, groups)
    scale = scales(rng, groups, dtype)
    weights = (codes - per_weight(zeros, shape, 1, group)) * per_weight(scale, shape, 1, group)
    return codes, zeros, scale, weights


def _scattered(rng, shape, group, *matrices):
    """Moves the inputs of each matrix about. Returns their groups, and the matrices."""
    order = rng.permuted(np.broadcast_to(np.arange(shape[-1]), (*shape[:-2], shape[-1])), axis=-1)
    moved = (np.take_along_axis(x, order[..., None, :], -1) for x in matrices)
    return (order // group).astype(np.int32), *moved


def gptq(rng, shape, bits=4, group=128, version=1, scattered=False):
    codes, zeros, scale, weights = _asymmetric(rng, shape, bits, group)
    g_idx = np.broadcast_to(np.arange(shape[-1], dtype=np.int32) // group, shape[:-2] + shape[-1:])
    if scattered:
        g_idx, codes, weights = _scattered(rng, shape, group, codes, weights)
    qzeros = to_words(zeros.mT, bits)
    if version == 1:
        qzeros -= to_words(np.ones_like(zeros.mT), bits)
    arrays = {"qweight": to_words(codes.mT, bits, -2), "qzeros": qzeros, "scales": scale.mT}
    options = {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return Layer("from_gptq", {**arrays, "g_idx": g_idx}, options, weights)


def awq(rng, shape, group=128):
    codes, zeros, scale, weights = _asymmetric(rng, shape, 4, group)
    qweight, qzeros = (to_words(x.mT, 4, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    return Layer(
        "from_awq", {"qweight": qweight, "qzeros": qzeros, "scales": scale.mT}, {}, weights
    )


def packed_integers(rng, shape, bits=4, group=128, symmetric=True, scattered=False):
    codes, zeros, scale, weights = _asymmetric(rng, shape, bits, group, jnp.bfloat16)
    arrays = {"weight_scale": scale, "weight_shape": np.array(shape)}
    if symmetric:
        weights = (codes - 2 ** (bits - 1)) * per_weight(scale, shape, 1, group)
    else:
        arrays["weight_zero_point"] = to_words(zeros, bits, -2)
    if scattered:
        arrays["weight_g_idx"], codes, weights = _scattered(rng, shape, group, codes, weights)
    arrays["weight_packed"] = to_words(codes, bits)
    return Layer("from_compressed_tensors", arrays, {}, weights)


def _tiles(rng, shape, dtype, tile):
    values = rng.uniform(-120, 120, shape).astype(dtype)
    scale = scales(rng, (*shape[:-2], -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1])), "f4")
    return values, scale, values.astype(np.float64) * per_weight(scale, shape, *tile)


def unpacked(rng, shape, dtype, tile=None, symmetric=True, scattered=False):
    """With one scale for a matrix, unless a `tile` is given."""
    values, scale, weights = _tiles(rng, shape, dtype, tile or shape[-2:])
    arrays = {"weight": values, "weight_scale": scale if tile else scale[..., 0]}
    if not symmetric:
        zeros = arrays["weight_zero_point"] = rng.integers(-128, 128, scale.shape, np.int8)
        weights -= per_weight(zeros * scale.astype(np.float64), shape, *tile)
    if scattered:
        arrays["weight_g_idx"], arrays["weight"], weights = _scattered(
            rng, shape, tile[1], values, weights
        )
    return Layer("from_compressed_tensors", arrays, {}, weights)


def block_fp8(rng, shape):
    values, scale, weights = _tiles(rng, shape, jnp.float8_e4m3fn, (128, 128))
    return Layer("from_block_fp8", {"weight": values, "weight_scale_inv": scale}, {}, weights)


def mxfp4(rng, shape, as_compressed_tensors=False):
    codes = rng.integers(0, 16, shape)
    exponents = rng.integers(118, 130, (*shape[:-1], shape[-1] // 32), np.uint8)
    data = to_words(codes, 4, dtype=np.uint8)
    weights = E2M1[codes] * 2 ** (per_weight(exponents, shape, 1, 32) - 127)
    if as_compressed_tensors:
        arrays = {"weight_packed": data, "weight_scale": exponents}
        return Layer("from_compressed_tensors", arrays, {}, weights)
    arrays = {"blocks": data.reshape(*exponents.shape, 16), "scales": exponents}
    return Layer("from_mxfp4", arrays, {}, weights)


def nvfp4(rng, shape):
    """Its global scales are powers of two, whose reciprocals are exact."""
    codes = rng.integers(0, 16, shape)
    scale = rng.uniform(1, 400, (*shape[:-1], shape[-1] // 16)).astype(jnp.float8_e4m3fn)
    divisor = np.float32(2.0 ** rng.integers(8, 14, (*shape[:-2], 1)))
    arrays = {
        "weight_packed": to_words(codes, 4, dtype=np.uint8),
        "weight_scale": scale,
        "weight_global_scale": divisor,
    }
    weights = E2M1[codes] * per_weight(scale, shape, 1, 16) / divisor[..., None]
    return Layer("from_compressed_tensors", arrays, {}, weights)


GGUF_KINDS = ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q6_K", "MXFP4")
_with = functools.partial
FORMATS = {
    **{f"gguf {kind}": _with(gguf, kind=kind) for kind in GGUF_KINDS},
    "gptq": gptq,
    "gptq v2 in groups of 32": _with(gptq, version=2, group=32),
    "gptq of 8 bits": _with(gptq, bits=8),
    "awq": awq,
    "compressed int4": packed_integers,
    "compressed int4 with zero points": _with(packed_integers, group=32, symmetric=False),
    "compressed packed int8": _with(packed_integers, bits=8, symmetric=False),
    "compressed int8": _with(unpacked, dtype=np.int8, tile=(1, 512), symmetric=False),
    "compressed fp8": _with(unpacked, dtype=jnp.float8_e4m3fn),
    "compressed mxfp4": _with(mxfp4, as_compressed_tensors=True),
    "compressed nvfp4": nvfp4,
    "gpt-oss": mxfp4,
    "block fp8": block_fp8,
}


@functools.cache
def layer(name, shape=(2, 32, 512), **options):
    return FORMATS[name](np.random.default_rng(0), shape, **options)


def assert_exact(q, weights):
    """`q` stands for the float32 nearest to each of the weights."""
    np.testing.assert_array_equal(q.dequantize(), np.asarray(weights, np.float32), strict=True)
