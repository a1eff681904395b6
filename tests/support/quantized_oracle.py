"""The arithmetic of docs/quantization.md, in NumPy and none of our code."""

import json
import pathlib
import unittest

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from tests.support import oracle

VECTORS = pathlib.Path(__file__).parents[3] / "shared" / "data"


def vectors(name):
    """Outputs of other libraries' own code, which are not part of this project."""
    if not (VECTORS / name).exists():
        raise unittest.SkipTest(f"{name} is not here")
    return json.loads((VECTORS / name).read_text())["vectors"]


def integers(random, dtype, *shape):
    limits = jnp.iinfo(dtype)
    return random.generator.integers(limits.min, limits.max + 1, shape).astype(jnp.dtype(dtype))


def spread(params, shape):
    params = np.asarray(params)
    for axis, size in enumerate(shape):
        params = np.repeat(params, size // max(params.shape[axis], 1), axis)
    return params


def dequantize(w):
    """In float32, as the contract has it. Plain arrays stay as they are."""

    def one(part):
        if not isinstance(part, jg.QArray):
            return part
        values = np.asarray(part.values).astype(np.float32)
        if part.zero_point is not None:
            values -= spread(part.zero_point, values.shape).astype(np.float32)
        return values * spread(part.scale, values.shape)

    return jax.tree.map(one, w, is_leaf=lambda x: isinstance(x, jg.QArray))


def integer_matmul(a, b, bias=0, a_zero_point=0, b_zero_point=0):
    a, b = (
        np.asarray(x, np.int64) - np.asarray(z) for x, z in ((a, a_zero_point), (b, b_zero_point))
    )
    return (a @ b + np.asarray(bias, np.int64)).astype(np.int32)


def requantize(x, multiplier, exponent, zero_point, lo, hi):
    x, multiplier, exponent = (np.asarray(v, np.int64) for v in (x, multiplier, exponent))
    return np.clip(((x * multiplier + (1 << 30 - exponent)) >> 31 - exponent) + zero_point, lo, hi)


@np.errstate(all="ignore")
def quantize_rows(x):
    """Values, scales and zero points. Every operation is one of float32."""
    x, f = np.asarray(x).astype(np.float32), np.float32
    lo, hi = (side(x, -1, keepdims=True, initial=0) for side in (np.min, np.max))
    s = f(255) / (hi - lo)
    s = np.where(np.isinf(s), f(1), s)
    p, q = lo * s, hi * s
    t = np.where((f(-128) + p) + (f(127) + q) > 0, f(-128) - p, f(127) - q)
    zero = np.rint(np.clip(t, -128, 127))
    scale = np.where(np.isfinite(hi - lo), f(1) / s, np.nan)
    return np.clip(np.rint(x * s) + zero, -128, 127), scale, zero


def quantized_rows(x):
    """What x stands for once its rows are quantised, in float64."""
    values, scale, zero = quantize_rows(x)
    return oracle.wide(values - zero) * scale


def random_weights(random, kind, *shape, block=24):
    """`kind` is a dtype, with any of "zero", "blocks" and "tensor"; or "dynamic"."""
    dtype = "int8" if kind.startswith("dynamic") else kind.split()[0]
    if dtype in oracle.DTYPES:
        return random(*shape, dtype=dtype, scale=0.3)
    *leading, k, n = shape
    is_float = dtype.startswith("float8")
    values = random(*shape, dtype=dtype, scale=20) if is_float else integers(random, dtype, *shape)
    params = (
        (1,) * len(shape)
        if "tensor" in kind
        else (*leading, max(k // block, 1) if "blocks" in kind else 1, n)
    )
    scale = (abs(random(*params)) + 0.1) * (0.05 if dtype == "int4" else 0.003)
    zero_point = integers(random, dtype, *params) if "zero" in kind else None
    sizes = [max(size // max(own, 1), 1) for size, own in zip(shape, params, strict=True)]
    return jg.QArray(values, scale, zero_point, block=sizes)
