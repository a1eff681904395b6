"""The calls that `python -m jax_gemm check` makes, each with what NumPy says that it must give.

The shapes are chosen to reach each family of kernels. A case has its exact result, from NumPy in
double precision, and a gauge: for each element, the sum of the magnitudes of the terms that make
it. The error that an element may have is proportional to its gauge.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from jax_gemm._src.core.aliases import NumpyArray

_FLOATS = ("float32", "bfloat16", "float16")
# M, K and N: one row, a few, odd sizes across the blocks, and sizes that suit tensor cores.
_SHAPES = ((1, 1031, 517), (7, 530, 259), (131, 520, 263), (512, 1024, 768))
# On a GPU, only products as large as this leave their epilogue to cuBLASLt.
_LARGE = (2048, 1024, 2048)
_GROUPS = (3, 0, 150, 1, 0, 64, 17)


class Case(NamedTuple):
    """`function(*args, config=...)` must give `exact`, within the bound of docs/numerics.md."""

    topic: str
    name: str
    function: Callable[..., jax.Array]
    args: tuple[NumpyArray | jg.Gated | jg.QArray | jg.Packed, ...]
    exact: NumpyArray
    gauge: NumpyArray
    # What cuBLASLt's approximate tanh may add to a 16-bit result.
    gpu_allowance: NumpyArray | float = 0


def share_of_bound(case: Case, result: jax.Array | NumpyArray, on_gpu: bool) -> float:
    """The worst element's error beyond its one rounding, where 1 or more is wrong."""
    found = np.asarray(result)
    if found.shape != case.exact.shape:
        return np.inf
    if found.dtype.kind in "iu":
        return 0.0 if np.array_equal(found, case.exact) else np.inf
    limits = jnp.finfo(found.dtype)
    rounding = float(limits.eps) / 2 * abs(case.exact) + float(limits.tiny)
    if on_gpu and found.itemsize == 2:
        rounding = rounding + case.gpu_allowance
    excess = np.maximum(abs(_wide(found) - case.exact) - rounding, 0)
    bound = 16 * min(float(limits.eps), 2.0**-23) * np.maximum(case.gauge, float(limits.tiny))
    return float(np.nan_to_num(np.max(excess / bound), nan=np.inf))


def _wide(x: NumpyArray) -> NumpyArray:
    return np.asarray(x).astype(complex if x.dtype.kind == "c" else float)


def _product(a: NumpyArray, b: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """The exact product, and its gauge."""
    return _wide(a) @ _wide(b), abs(_wide(a)) @ abs(_wide(b))


def _sigmoid(z: NumpyArray) -> NumpyArray:
    return np.asarray((1 + np.tanh(z / 2)) / 2)


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[NumpyArray]:
    """Random arrays, scaled so that a product over the first one's last axis has a variance of 1.

    That puts it where the activations bend.
    """
    random, scale = np.random.default_rng(0), shapes[0][-1] ** -0.25
    draws = (random.standard_normal((2, *shape)) * scale for shape in shapes)
    return [(x + 1j * y if "complex" in dtype else x).astype(jnp.dtype(dtype)) for x, y in draws]


def gelu_layer(dtype: str, m: int, k: int, n: int, transpose_b: bool = False) -> Case:
    x, w, bias = _normal(dtype, (m, k), (k, n), (n,))
    z, gauge = _product(x, w)
    z, gauge = z + _wide(bias), gauge + abs(_wide(bias)) + 1
    return Case(
        f"{dtype}, bias and GELU",
        f"{m}x{k}x{n}{' [N,K]' * transpose_b}",
        functools.partial(jg.matmul, activation="gelu", transpose_b=transpose_b),
        (x, w.T.copy() if transpose_b else w, bias),
        z * _sigmoid(np.sqrt(8 / np.pi) * (z + 0.044715 * z * z * z)),
        gauge,
        2.0**-10 * abs(z),
    )


def _backward(dy: jax.Array, w: jax.Array, z: jax.Array, part: int, config: jg.Config) -> jax.Array:
    """Part 0 is the gradient of z, and part 1 that of the bias."""
    gradients = jg.matmul_dact(dy, w, z, activation="silu", transpose_b=True, config=config)
    return cast(jax.Array, gradients[part])


def _gated(x: jax.Array, w: jg.Gated, residual: jax.Array, config: jg.Config) -> jax.Array:
    return jg.matmul(x, w, activation="silu", residual=residual, config=config)


def _epilogues(dtype: str, m: int, k: int, n: int) -> Iterator[Case]:
    name = f"{dtype} {m}x{k}x{n}"
    x, w, up, z = _normal(dtype, (m, k), (k, n), (k, n), (m, n))
    (y, gauge), (factor, factor_gauge) = _product(x, w), _product(x, up)
    exact = y * _sigmoid(y) * factor + _wide(z)
    gated_gauge = (gauge + 1) * (factor_gauge + 1) + abs(_wide(z))
    yield Case("gating and residual", name, _gated, (x, jg.Gated(w, up), z), exact, gated_gauge)
    s = _sigmoid(_wide(z))
    dz = y * s * (1 + _wide(z) * (1 - s))
    for part, wanted in enumerate(((dz, gauge), (dz.sum(0), gauge.sum(0)))):
        function = functools.partial(_backward, part=part)
        yield Case("derivative and dbias", name, function, (x, w, z), *wanted)


def _blas(dtype: str, m: int, k: int, n: int) -> Case:
    a, b, c = _normal(dtype, (m, k), (k, n), (m, n))
    y, gauge = _product(a, b)

    def function(buffer: jax.Array, b: jax.Array, c: jax.Array, config: jg.Config) -> jax.Array:
        return jg.gemm(jg.view(buffer, (m, k), (1, m)), b, c, alpha=2, beta=-1, config=config)

    wanted = 2 * y - _wide(c), 2 * gauge + abs(_wide(c))
    return Case("gemm, all dtypes", f"{dtype} {m}x{k}x{n}", function, (a.T.ravel(), b, c), *wanted)


def _weight_gradient(
    x: jax.Array, w: jax.Array, sizes: jax.Array, dy: jax.Array, config: jg.Config
) -> jax.Array:
    _, pull_back = jax.vjp(lambda w: jg.ragged_dot(x, w, sizes, config=config), w)
    dw: jax.Array = pull_back(dy)[0]
    return dw


def _groups(dtype: str, k: int, n: int) -> Iterator[Case]:
    name, sizes, spare = f"{dtype} K={k} N={n}", np.array(_GROUPS, np.int32), 9
    m = sum(_GROUPS) + spare
    x, w, dy = _normal(dtype, (m, k), (len(sizes), k, n), (m, n))
    # Neither an empty group's weights nor the rows in no group may reach a result.
    w[sizes == 0] = x[-spare:] = np.nan
    xs, dys = (np.split(rows, np.cumsum(sizes))[:-1] for rows in (x, dy))
    ys, gauges = zip(*map(_product, xs, w), strict=True)
    y, gauge = (np.concatenate([*parts, np.zeros((spare, n))]) for parts in (ys, gauges))
    yield Case("ragged_dot", name, jg.ragged_dot, (x, w, sizes), y, gauge)
    products = [_product(rows.T, ct) for rows, ct in zip(xs, dys, strict=True)]
    dw, gauge = np.stack(products, axis=1)
    yield Case("its weight gradient", name, _weight_gradient, (x, w, sizes, dy), dw, gauge)


def _encodings(m: int, k: int, n: int) -> Iterator[Case]:
    name, random = f"{m}x{k}x{n}", np.random.default_rng(0)
    a, b = (random.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    # Each row spans all of int8, so it quantises to itself. The first would saturate 16 bits.
    a[0], b[:, 0], a[:, :2] = -128, -128, (-128, 127)
    for left, right in itertools.product((a, a.view(np.uint8)), (b, jg.pack(b))):
        yield Case("exact integers", name, jg.integer_matmul, (left, right), *_product(left, b))

    scale = random.uniform(0.01, 0.02, (1, n)).astype(np.float32)
    args = a.astype(np.float32), jg.pack(jg.QArray(b, scale), activations=jnp.int8)
    yield Case("dynamic int8", name, jg.matmul, args, *_product(a, b * scale))

    x, w = _normal("bfloat16", (m, k), (k, n))
    yield Case("packed weights", f"bfloat16 {name}", jg.matmul, (x, jg.pack(w)), *_product(x, w))
    # Sums of these fit the 13 bits that a GPU keeps for fp8.
    small_a, small_b = a % 3 - 1, b % 15 - 7
    for dtype in (jnp.int8, jnp.int4, jnp.float8_e4m3fn):
        args = x, jg.pack(jg.QArray(small_b.astype(dtype), scale))
        wanted = _product(x, small_b * scale)
        yield Case("packed weights", f"{jnp.dtype(dtype)} {name}", jg.matmul, args, *wanted)
    pair = tuple(
        jg.QArray(values.astype(jnp.float8_e4m3fn), scales)
        for values, scales in ((small_a, np.ones((1, 1), np.float32)), (small_b, scale))
    )
    yield Case("fp8 operands", name, jg.matmul, pair, *_product(small_a, small_b * scale))


def _checkpoints(m: int, k: int, n: int) -> Iterator[Case]:
    """Weights in blocks of 32, as in the files of other tools."""
    name, random = f"{m}x{k}x{n}", np.random.default_rng(0)
    blocks = (-(-k // 32), n)

    def each_step(params: NumpyArray, block: int = 32) -> NumpyArray:
        return np.repeat(_wide(params), block, 0)[:k]

    # Each block of x reaches 127, so it quantises to itself.
    x = random.integers(-127, 128, (m, k)).astype(np.float32)
    x[:, ::32] = 127
    values, inner = random.integers(0, 16, (k, n)), random.integers(0, 64, (2, *blocks), np.uint8)
    outer = random.uniform(-0.01, 0.01, (2, -(-k // 256), n)).astype(np.float16)
    scale, offset = (jg.QArray(*pair, block=(8, 1)) for pair in zip(inner, outer, strict=True))
    q = jg.QArray(values.astype(jnp.uint4), scale, offset=offset, block=(32, 1))
    factors = [each_step(a) * each_step(b, 256) for a, b in zip(inner, outer, strict=True)]
    wanted = np.add(_product(x, values * factors[0]), _product(x, factors[1]))
    for topic, activations in (("formats of checkpoints", None), ("int8 in blocks", jnp.int8)):
        args = x, jg.pack(q, activations=activations)
        yield Case(topic, f"uint4 with offsets {name}", jg.matmul, args, *wanted)

    fp4 = values.astype(np.uint8).view(jnp.float4_e2m1fn)
    powers = random.integers(120, 128, blocks, np.uint8).view(jnp.float8_e8m0fnu)
    args = x.astype(jnp.bfloat16), jg.pack(jg.QArray(fp4, powers, block=(32, 1)))
    wanted = np.array(_product(x, _wide(fp4) * each_step(powers)))
    yield Case("formats of checkpoints", f"MXFP4 {name}", jg.matmul, args, *wanted)


def cases() -> Iterator[Case]:
    """Yields every case. They must be made and run in 64-bit mode, at the highest precision."""
    for dtype, shape, transpose_b in itertools.product(_FLOATS, _SHAPES, (False, True)):
        yield gelu_layer(dtype, *shape, transpose_b)
    yield gelu_layer("bfloat16", *_LARGE)
    for dtype, shape in itertools.product(_FLOATS, _SHAPES[1:]):
        yield from _epilogues(dtype, *shape)
    for dtype in (*_FLOATS, "float64", "complex64", "complex128"):
        yield from (_blas(dtype, *shape) for shape in _SHAPES[1:3])
    for dtype, (k, n) in itertools.product(_FLOATS, ((75, 131), (256, 384))):
        yield from _groups(dtype, k, n)
    for shape in _SHAPES:
        yield from _encodings(*shape)
    for shape in _SHAPES[:3]:
        yield from _checkpoints(*shape)
