"""Random weights in the formats of checkpoints, and their meaning in NumPy and none of our code."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from jax_gemm._src.operands.qarray import with_six_bits
from tests.support.oracle import Random, wide
from tests.support.quantized_oracle import integers


class Recipe(NamedTuple):
    """The dtypes of the parameters are names. A block of 0 is all of K."""

    element: str
    block: int
    scale: str
    zero_point: bool = False
    offset: str = ""
    outer_scale: str = ""
    outer_offset: str = ""
    outer_block: int = 0
    columns: int = 1  # How many share their parameters.

    @property
    def is_integer(self):
        return "int" in self.element


FORMATS = {
    "q4_0": Recipe("int4", 32, "float16"),
    "q4_1": Recipe("uint4", 32, "float16", offset="float16"),
    "q8_0": Recipe("int8", 32, "float16"),
    "q4_k": Recipe("uint4", 32, "uint8", False, "uint8", "float16", "float16", 256),
    "q6_k": Recipe("int6", 16, "int8", outer_scale="float16", outer_block=256),
    "mxfp4": Recipe("float4_e2m1fn", 32, "float8_e8m0fnu"),
    "nvfp4": Recipe("float4_e2m1fn", 16, "float8_e4m3fn", outer_scale="float32"),
    "gptq": Recipe("uint4", 128, "bfloat16", zero_point=True),
    "block_fp8": Recipe("float8_e4m3fn", 128, "float32", columns=16),
    "int4_columns": Recipe("int4", 0, "bfloat16", zero_point=True),
    "fp4_columns": Recipe("float4_e2m1fn", 0, "float32"),
    "offset_columns": Recipe("uint8", 0, "float32", offset="float32"),
    "short_blocks": Recipe("int8", 12, "float8_e4m3fn", True, "int8", "", "bfloat16", 36),
}


def _elements(random, name, *shape):
    if name == "int6":
        return integers(random, "int8", *shape) >> 2
    if "int" in name:
        return integers(random, name, *shape)
    return random(*shape, scale=2).astype(jnp.dtype(name))


def _factors(random, name, size, *shape):
    if "int" in name:
        return integers(random, name, *shape)
    x = (random(*shape) + np.float32(0.01)) * size
    return (abs(x) if name == "float8_e8m0fnu" else x).astype(jnp.dtype(name))


def _count(size, block):
    return max(-(-size // block), 1) if block else 1


def _repeated(x, k, n, block, columns=1):
    return np.repeat(np.repeat(x, block or k, -2)[..., :k, :], columns, -1)[..., :n]


class Weights:
    """`[..., K, N]`. `floats` is what they stand for, and `size` the gauge of each one's terms."""

    def __init__(self, name, *shape, seed=1):
        *leading, k, n = shape
        self.recipe = recipe = FORMATS[name]
        random = Random(seed)
        inner = (*leading, _count(k, recipe.block), _count(n, recipe.columns))
        outer = (*leading, _count(k, recipe.outer_block), inner[-1])
        self.values = _elements(random, recipe.element, *shape)
        unit = 0.3 / float(abs(wide(self.values)).max(initial=1))
        self.params = {}
        for own, size in (("scale", unit), ("offset", 0.1)):
            dtype, outer_dtype = getattr(recipe, own), getattr(recipe, f"outer_{own}")
            if dtype:
                self.params[own] = _factors(random, dtype, 50 if outer_dtype else size, *inner)
            if outer_dtype:
                self.params[f"outer_{own}"] = _factors(random, outer_dtype, size / 50, *outer)
        if recipe.zero_point:
            self.params["zero_point"] = integers(random, recipe.element, *inner)

        def full(own):
            block = recipe.outer_block if own.startswith("outer") else recipe.block
            return _repeated(self.params[own], k, n, block, recipe.columns)

        self.floats, self.size = meaning(self.values, {own: full(own) for own in self.params})

    @functools.cached_property
    def qarray(self):
        recipe, (*leading, k, _) = self.recipe, self.values.shape
        ones = (1,) * len(leading)

        def factor(own):
            x, outer = self.params.get(own), self.params.get(f"outer_{own}")
            if outer is None:
                return x
            return jg.QArray(
                x, outer, block=(*ones, recipe.outer_block // recipe.block or x.shape[-2], 1)
            )

        q = jg.QArray(
            self.values,
            factor("scale"),
            self.params.get("zero_point"),
            offset=factor("offset"),
            block=(*ones, recipe.block or max(k, 1), recipe.columns),
        )
        return with_six_bits(q) if recipe.element == "int6" else q


def meaning(values, params):
    """The weights in float32, and the sizes of their terms. The parameters have their shape."""

    def get(name, otherwise):
        return np.asarray(params.get(name, otherwise)).astype(np.float32)

    steps = np.asarray(values).astype(np.float32) - get("zero_point", 0)
    scaled = steps * (get("scale", 1) * get("outer_scale", 1))
    offset = get("offset", 0) * get("outer_offset", 1)
    return scaled + offset, abs(scaled) + abs(offset)


@np.errstate(all="ignore")
def quantized_blocks(x, block):
    """What x stands for once it is quantised in blocks, in float64. A block of 0 is a whole row."""
    x = np.asarray(x).astype(np.float32)
    seen = np.zeros(x.shape)
    for start in range(0, x.shape[-1], block or max(x.shape[-1], 1)):
        own = np.s_[..., start : start + block if block else None]
        scale = abs(x[own]).max(-1, keepdims=True) / np.float32(127)
        scale = np.where(scale == 0, 1, np.where(np.isfinite(scale), scale, np.nan))
        seen[own] = wide(np.rint(x[own] / scale)) * scale
    return seen


def _by_step(leaf, n):
    """From `[..., panels, words, 16]` to `[..., words, N]`."""
    x = np.moveaxis(np.asarray(leaf), -3, -2)
    return x.reshape(*x.shape[:-2], -1)[..., :n]


def _packed_elements(words, element, k):
    step = np.arange(k)

    def field(word, first_bit, bits):
        return (words[..., word, :].astype(np.int64) >> first_bit[:, None]) % 2**bits

    if element == "int6":
        unit, i = step // 16, step % 16
        low = field(3 * unit + i // 8, 4 * (i % 8), 4)
        byte, pair = i % 8 // 2, 2 * (i // 8) + i % 2
        return low + 16 * field(3 * unit + 2, 8 * byte + 2 * pair, 2) - 32
    bits = 4 if element in ("int4", "uint4", "float4_e2m1fn") else 8
    codes = field(step // (32 // bits), bits * (step % (32 // bits)), bits)
    if element == "float4_e2m1fn":
        return np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    if element == "int4":
        return (codes + 8) % 16 - 8
    return codes.astype(np.uint8).view(jnp.dtype(element))


def decode(leaves, recipe, k, n):
    """The weights that packed leaves stand for, by docs/quantization.md. `leaves` go by name."""
    params = {name: _by_step(x, n) for name, x in leaves.items()}
    (words,) = (params.pop(name) for name in leaves if name.startswith("panels"))
    for name, x in params.items():
        block = recipe.outer_block if name.startswith("outer") else recipe.block
        params[name] = _repeated(x, k, n, block)
    return meaning(_packed_elements(words, recipe.element, k), params)[0]
