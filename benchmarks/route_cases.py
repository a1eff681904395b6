"""The products on which one CUDA route is timed against another, and their right answers.

The answers are NumPy's, in float64, for every row and a few columns of each result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gemm as jg
from benchmarks.cases import Array, Case, Normal, Tensor
from benchmarks.grouped_cases import GroupedCase

_CONFIG = jg.Config("cuda")
_CHECKED_COLUMNS = 8

# Up to so many rows for each weight, a product is bound by reading its weights.
_FEW_ROWS = 16
# A dense program of few rows reads this many copies of them, which no GPU's cache can hold.
_COPIES = 8

_RAGGED_K = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


class Program(NamedTuple):
    fn: Callable[..., Sequence[Tensor]]
    args: tuple[Tensor, ...]
    wanted: list[Array]  # The `columns` of each result.
    work: float  # Over the seconds of one run, it gives a rate in `unit`.
    unit: str


def columns(x: jax.Array) -> Array:
    # An odd step meets every place in a vector or a fragment.
    return np.asarray(x[..., :: x.shape[-1] // _CHECKED_COLUMNS | 1], np.float64)


def _wide(x: jax.Array) -> Array:
    return np.asarray(x).astype(np.float64)


def _normal(case: Case) -> Normal:
    return Normal(case.dtype, jax.jit(jnp.resize, static_argnums=1))


def _operations(case: Case) -> tuple[float, str]:
    return case.flops * 1e-12, "TFLOP/s"


def _bytes_read(weights: Tensor) -> tuple[float, str]:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) * 1e-12, "TB/s"


def _gelu(z: Array) -> Array:
    y: Array = 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    return y


def _silu(z: Array) -> Array:
    y: Array = z / (1 + np.exp(-z))
    return y


def _like_q4_k(w: jax.Array) -> jg.QArray:
    """uint4, with a byte of scale and of offset for each 32, under two float16 for each 256."""
    k, n = w.shape
    outer = jnp.full((max(k // 256, 1), n), jnp.abs(w).max() / 15 / 32, jnp.float16)
    steps = (jnp.arange(k // 32)[:, None] + jnp.arange(n)) % 16
    scale = jg.QArray((32 + steps).astype(jnp.uint8), outer)
    offset = jg.QArray((47 - steps).astype(jnp.uint8), -8 * outer)
    values = jnp.clip(jnp.round(w / (40 * outer[0])) + 8, 0, 15).astype(jnp.uint4)
    return jg.QArray(values, scale, offset=offset)


def _stored(w: jax.Array, form: str) -> tuple[Tensor, Array]:
    """The weights in that form, and the `columns` of the values that it stands for."""
    if form == "bf16":
        return w, columns(w)
    if form == "Q4_K":
        quantized = _like_q4_k(w)
    elif form == "Q4_0":
        quantized = jg.quantize(w, "int4", block=32)
        quantized = jg.QArray(quantized.values, quantized.scale.astype(jnp.float16))
    else:
        quantized = jg.quantize(w, form, block=32 if form == "int4" else None)
    return jg.pack(quantized), columns(quantized.dequantize())


def _in_int8_blocks(x: jax.Array) -> jax.Array:
    """Whole numbers with a 127 in each block of 32, which quantising leaves as they are."""
    return jnp.clip(jnp.round(32 * x), -127, 127).at[:, ::32].set(127) / 32


def _layer(case: Case, activation: str | None = None) -> Program:
    normal = _normal(case)
    x, w = normal(case.m, case.k), normal(case.k, case.n, fan_in=case.k)
    bias, z = None, _wide(x) @ columns(w)
    if case.kind == "gated":
        w = jg.Gated(w, normal(case.k, case.n, fan_in=case.k))
        wanted = _silu(z) * (_wide(x) @ columns(w.up))
    elif activation:
        bias = normal(case.n)
        wanted = {"gelu": _gelu, "silu": _silu}[activation](z + columns(bias))
    else:
        wanted = z
    layer = functools.partial(jg.matmul, activation=activation, config=_CONFIG)
    return Program(lambda *args: [layer(*args)], (x, w, bias), [wanted], *_operations(case))


def _derivative(case: Case) -> Program:
    normal = _normal(case)
    dy, w, z = normal(case.m, case.k), normal(case.n, case.k, fan_in=case.k), normal(case.m, case.n)
    slope = (_gelu(columns(z) + 1e-6) - _gelu(columns(z) - 1e-6)) / 2e-6
    dz = (_wide(dy) @ columns(w.T)) * slope
    fn = functools.partial(jg.matmul_dact, activation="gelu", config=_CONFIG)
    return Program(fn, (dy, w, z), [dz, dz.sum(0)], *_operations(case))


def _weight_gradient(case: Case) -> Program:
    def gradients(x: jax.Array, dy: jax.Array) -> Sequence[jax.Array]:
        zeros = jnp.zeros((case.k, case.n), x.dtype), jnp.zeros(case.n, x.dtype)
        _, pull = jax.vjp(functools.partial(jg.matmul, x, config=_CONFIG), *zeros)
        return list(pull(dy))

    normal = _normal(case)
    x, dy = normal(case.m, case.k), normal(case.m, case.n)
    wanted = [_wide(x).T @ columns(dy), columns(dy).sum(0)]
    return Program(gradients, (x, dy), wanted, *_operations(case))


def _with_stored_weights(case: Case, form: str, *, quantizes_x: bool = False) -> Program:
    def layers(x: jax.Array, copies: list[Tensor], bias: jax.Array) -> list[jax.Array]:
        return [jg.matmul(x, w, bias, config=_CONFIG) for w in copies]

    normal = _normal(case)
    x, bias = normal(case.m, case.k), normal(case.n)
    w, values = _stored(normal(case.k, case.n, fan_in=case.k), form)
    if quantizes_x:
        x, w = _in_int8_blocks(x), jg.pack(w.unpack(), activations=jnp.int8)
    has_few_rows = case.m <= _FEW_ROWS
    copies = [jax.tree.map(jnp.copy, w) for _ in range(_COPIES if has_few_rows else 1)]
    wanted = [_wide(x) @ values + columns(bias)] * len(copies)
    work = _bytes_read(copies) if has_few_rows else _operations(case)
    return Program(layers, (x, copies, bias), wanted, *work)


def _grouped(case: GroupedCase, form: str = "bf16", *, is_dx: bool = False) -> Program:
    normal = _normal(case)
    w = normal(case.groups, case.k, case.n, fan_in=case.k)
    if is_dx:
        x, values = normal(case.m, case.n), columns(w.mT)
    else:
        x, (w, values) = normal(case.m, case.k), _stored(w, form)
    rows = np.asarray(x)
    wanted = [rows[group].astype(np.float64) @ values[g] for g, group in enumerate(case.slices())]
    layer = functools.partial(jg.ragged_dot, transpose_b=is_dx, config=_CONFIG)
    work = _bytes_read(w) if case.m < 2 * _FEW_ROWS * case.groups else _operations(case)
    args = x, w, jnp.asarray(case.sizes())
    return Program(lambda *args: [layer(*args)], args, [np.concatenate(wanted)], *work)


def _grouped_dw(case: GroupedCase) -> Program:
    def dw(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        return [jg.ragged_dot_general(x, dy, sizes, _RAGGED_K, config=_CONFIG)]

    normal = _normal(case)
    x, dy = normal(case.m, case.k), normal(case.m, case.n)
    rows, values = np.asarray(x), columns(dy)
    wanted = np.stack([rows[group].astype(np.float64).T @ values[group] for group in case.slices()])
    return Program(dw, (x, dy, jnp.asarray(case.sizes())), [wanted], *_operations(case))


def _in_fp8_blocks(case: Case, activation: str | None = None, *, is_dw: bool = False) -> Program:
    """A layer or its dw under a recipe, with the quantisation, which loses nothing of these."""

    def normal(*shape: int, fan_in: int = 1) -> jax.Array:
        return jnp.asarray(draw(*shape, fan_in=fan_in).astype(jnp.float8_e4m3fn), case.dtype)

    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        if isinstance(case, GroupedCase):
            return jg.ragged_dot(x, w, case.sizes(), recipe="fp8_block", config=_CONFIG)
        return jg.matmul(x, w, activation=activation, recipe="fp8_block", config=_CONFIG)

    def dw(x: jax.Array, dy: jax.Array) -> Sequence[jax.Array]:
        return list(jax.vjp(functools.partial(layer, x), jnp.zeros(shape, x.dtype))[1](dy))

    draw = _normal(case)
    groups = case.slices() if isinstance(case, GroupedCase) else [slice(None)]
    shape = (*([case.groups] if isinstance(case, GroupedCase) else []), case.k, case.n)
    x = normal(case.m, case.k)
    rows = np.asarray(x)
    if is_dw:
        values = columns(dy := normal(case.m, case.n))
        wanted = np.stack([rows[group].astype(np.float64).T @ values[group] for group in groups])
        return Program(dw, (x, dy), [wanted], *_operations(case))
    values = columns(w := normal(*shape, fan_in=case.k)).reshape(len(groups), case.k, -1)
    z = np.concatenate(
        [rows[rows_of].astype(np.float64) @ values[g] for g, rows_of in enumerate(groups)]
    )
    wanted = _gelu(z) if activation else z
    return Program(lambda *args: [layer(*args)], (x, w), [wanted], *_operations(case))


class RouteCase(NamedTuple):
    case: Case
    program: Callable[..., Program]  # It takes the case.


def _dense(m: int, k: int, n: int, suffix: str = "") -> Case:
    return Case(f"dense {m}x{k}x{n}{suffix}", "matmul", m, k, n, "bfloat16")


def _groups(m: int, k: int, n: int, groups: int, even: bool, suffix: str = "") -> GroupedCase:
    name = f"grouped {m}x{k}x{n}, {groups} {'even' if even else 'skewed'} groups{suffix}"
    return GroupedCase(name, "ragged", m, k, n, "bfloat16", groups=groups, even=even)


_GELU, _SILU = (functools.partial(_layer, activation=name) for name in ("gelu", "silu"))
_STORED = {x: functools.partial(_with_stored_weights, form=x) for x in ("bf16", "int8", "int4")}
_CHECKPOINTS = {
    "Q4_0 weights": functools.partial(_with_stored_weights, form="Q4_0"),
    "Q4_K weights": functools.partial(_with_stored_weights, form="Q4_K"),
    "Q4_0 weights, x in int8 blocks": functools.partial(
        _with_stored_weights, form="Q4_0", quantizes_x=True
    ),
}
_GROUPED = {x: functools.partial(_grouped, form=x) for x in ("bf16", "int4")}
_PASSES: dict[str, Callable[..., Program]] = {
    "": _GROUPED["bf16"],
    ", dx": functools.partial(_grouped, is_dx=True),
    ", dw": _grouped_dw,
}

_FP8_GELU = functools.partial(_in_fp8_blocks, activation="gelu")
_FP8_PASSES: dict[str, Callable[..., Program]] = {
    ", fp8_block": _in_fp8_blocks,
    ", dw in fp8_block": functools.partial(_in_fp8_blocks, is_dw=True),
}

# Those that have never been timed come first.
CASES = [
    RouteCase(_dense(8192, 4096, 16384, ", fp8_block"), _in_fp8_blocks),
    RouteCase(_dense(8192, 4096, 16384, " + gelu, fp8_block"), _FP8_GELU),
    *(
        RouteCase(_groups(32768, 7168, 4096, 8, False, suffix), program)
        for suffix, program in _FP8_PASSES.items()
    ),
    *(
        RouteCase(_dense(rows, 4096, 14336, f" + bias, {name}"), program)
        for rows in (1, 4096)
        for name, program in _CHECKPOINTS.items()
    ),
    *(
        RouteCase(_dense(rows, 4096, 14336, f" + bias, {form} weights"), program)
        for rows in (1, 16, 4096)
        for form, program in _STORED.items()
    ),
    RouteCase(_groups(131072, 2048, 768, 128, False, ", int4 weights"), _GROUPED["int4"]),
    RouteCase(_dense(8192, 4096, 16384, ", dw and dbias"), _weight_gradient),
    *(
        RouteCase(_groups(128 * rows, 2048, 768, 128, True, f", {form} weights"), program)
        for rows in (1, 16)
        for form, program in _GROUPED.items()
    ),
    RouteCase(_dense(8192, 8192, 8192), _layer),
    RouteCase(_dense(8192, 4096, 16384, " + bias + gelu"), _GELU),
    RouteCase(_dense(8192, 4096, 16384, " + bias + silu"), _SILU),
    RouteCase(_dense(8192, 4096, 16384, ", gelu's derivative and dbias"), _derivative),
    RouteCase(dataclasses.replace(_dense(8192, 4096, 14336, ", gated silu"), kind="gated"), _SILU),
    RouteCase(_dense(8192, 768, 3072, " + bias + gelu"), _GELU),
    *(
        RouteCase(_groups(*shape, even, suffix), program)
        for even in (False, True)
        for shape in ((8192, 4096, 14336, 8), (131072, 2048, 768, 128))
        for suffix, program in _PASSES.items()
    ),
]
