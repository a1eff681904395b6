"""The arithmetic contract of docs/numerics.md, in NumPy float64 and none of our code."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jax_gemm as jg

DTYPES = ("float32", "bfloat16", "float16")
ACTIVATIONS = (None, "relu", "gelu", "gelu_erf", "silu", jg.Clamp(-0.5, 1.25))

# The accumulator's epsilon, the result's unit roundoff, and its smallest normal number.
LIMITS = {
    "float64": (2.0**-52, 2.0**-53, 2.0**-1022),
    "float32": (2.0**-23, 2.0**-24, 2.0**-126),
    "bfloat16": (2.0**-23, 2.0**-8, 2.0**-126),
    "float16": (2.0**-23, 2.0**-11, 2.0**-14),
    "complex64": (2.0**-23, 2.0**-24, 2.0**-126),
    "complex128": (2.0**-52, 2.0**-53, 2.0**-1022),
}


class Random:
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def __call__(self, *shape, dtype="float32", scale=1.0):
        dtype, values = jnp.dtype(dtype), self.generator.standard_normal(shape)
        if dtype.kind == "c":
            values = values + 1j * self.generator.standard_normal(shape)
        return np.asarray(values * scale).astype(dtype)

    def maybe_gated(self, gated, *shape, **options):
        first = self(*shape, **options)
        return jg.Gated(first, self(*shape, **options)) if gated else first


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def parts(x):
    return [wide(x.gate), wide(x.up)] if isinstance(x, jg.Gated) else [wide(x)]


def transposed(w):
    return jax.tree.map(lambda part: np.ascontiguousarray(np.asarray(part).mT), w)


@np.errstate(all="ignore")
def value_and_slope(activation, z):
    if activation is None:
        return z, np.ones_like(z)
    if activation == "relu":
        return np.maximum(z, 0), (z > 0) * 1.0
    if activation == "gelu":
        c = np.sqrt(2 / np.pi)
        t = np.tanh(c * (z + 0.044715 * z**3))
        return z * (1 + t) / 2, (1 + t) / 2 + z * (1 - t * t) * c * (1 + 0.134145 * z * z) / 2
    if activation == "gelu_erf":
        return z * special.ndtr(z), special.ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    if activation == "silu":
        s = special.expit(z)
        return z * s, s * (1 + z * (1 - s))
    lo, hi = activation.lo, activation.hi
    return np.maximum(lo, np.minimum(hi, z)), ((lo < z) & (z < hi)) * 1.0


@np.errstate(all="ignore")
def preactivations(x, w, bias=None):
    """A (value, gauge) pair for each part."""
    biases = [0, 0] if bias is None else parts(bias)
    return [
        (wide(x) @ part + offset, abs(wide(x)) @ abs(part) + abs(offset))
        for part, offset in zip(parts(w), biases, strict=False)
    ]


@np.errstate(all="ignore")
def matmul(x, w, bias=None, activation=None, residual=None):
    (z, gauge), *up = preactivations(x, w, bias)
    y = value_and_slope(activation, z)[0]
    if up:
        y, gauge = y * up[0][0], (gauge + 1) * (up[0][1] + 1)
    elif activation is not None:
        gauge = gauge + 1
    return (y, gauge) if residual is None else (y + wide(residual), gauge + abs(wide(residual)))


@np.errstate(all="ignore")
def gemm(a, b, c=None, alpha=1, beta=1, bias=None, activation=None):
    z, gauge = matmul(a, b)
    is_read = alpha != 0 and np.shape(a)[-1] > 0
    z, gauge = (
        (alpha * z, abs(alpha) * gauge) if is_read else (np.zeros_like(z), np.zeros_like(gauge))
    )
    if bias is not None:
        z, gauge = z + wide(bias), gauge + abs(wide(bias))
    y, gauge = value_and_slope(activation, z)[0], gauge + (activation is not None)
    return (
        (y, gauge) if c is None or beta == 0 else (y + beta * wide(c), gauge + abs(beta * wide(c)))
    )


def matmul_dact(dy, w, z, activation):
    """For each part of z, (value, gauge) pairs of dz and of dbias."""
    ((dh, gauge),) = preactivations(dy, np.swapaxes(w, -1, -2))
    gate, *up = parts(z)
    value, slope = value_and_slope(activation, gate)
    factors = [(slope * up[0], abs(up[0])), (value, abs(value) + 1)] if up else [(slope, 1)]
    rows = tuple(range(dh.ndim - 1))
    dz = [(dh * factor, gauge * size) for factor, size in factors]
    return dz, [(part.sum(rows), size.sum(rows)) for part, size in dz]


def mlp(x, w_in, b_in, w_out, b_out, activation="gelu", residual=None):
    return matmul(matmul(x, w_in, b_in, activation)[0], w_out, b_out, None, residual)[0]


def group_rows(sizes, rows):
    """Each group's slice, in Python's unbounded integers."""
    ends = [0]
    for size in np.asarray(sizes).tolist():
        ends.append(min(rows, ends[-1] + max(size, 0)))
    return list(map(slice, ends, ends[1:]))


def expert(g, *arrays):
    return jax.tree.map(lambda x: x[g], arrays)


def ragged_dot(x, w, sizes, bias=None, activation=None, offset=0):
    (count, _, n) = jax.tree.leaves(w)[0].shape
    value, gauge = (np.zeros((len(x), n), wide(x[:0]).dtype) for _ in range(2))
    for g, rows in enumerate(group_rows(sizes, len(x)), -offset):
        if 0 <= g < count and rows.stop > rows.start:
            value[rows], gauge[rows] = matmul(x[rows], *expert(g, w, bias), activation)
    return value, gauge.real


def ragged_gradients(x, w, sizes, ct):
    """(value, gauge) pairs of dx, dw and dbias."""
    slices = group_rows(sizes, len(x))
    dw = [matmul(x[rows].T, ct[rows]) for rows in slices]
    dbias = [matmul(np.ones(len(ct[rows])), ct[rows]) for rows in slices]
    stacked = ([np.stack(part) for part in zip(*pairs, strict=True)] for pairs in (dw, dbias))
    return ragged_dot(ct, transposed(w), sizes), *stacked


def moe(x, w_in, w_out, ids, weights, b_in=None, b_out=None, activation="silu", offset=0):
    y = np.zeros((*x.shape[:-1], w_out.shape[-1]))
    for g in range(len(w_out)):
        chosen = np.nonzero(np.asarray(ids, np.int64)[None] == g + offset)
        rows = mlp(x[None][chosen[:-1]], *expert(g, w_in, b_in, w_out, b_out), activation)
        np.add.at(y[None], chosen[:-1], wide(weights)[None][chosen][:, None] * rows)
    return y


def moe_gradients(dy, x, w_in, w_out, ids, weights, b_in=None, b_out=None, activation="silu"):
    """Those of `(moe(...) * dy).sum()`, by the names of `jg.moe`'s arguments."""
    given = {"x": x, "w_in": w_in, "w_out": w_out, "weights": weights, "b_in": b_in, "b_out": b_out}
    found = jax.tree.map(lambda x: np.zeros(x.shape), given)
    for g in range(len(w_out)):
        chosen = np.nonzero(np.asarray(ids) == g)
        rows, cts, shares = wide(x)[chosen[:-1]], wide(dy)[chosen[:-1]], wide(weights)[chosen]
        first, bias, second, last = expert(g, w_in, b_in, w_out, b_out)
        found["weights"][chosen] = (mlp(rows, first, bias, second, last, activation) * cts).sum(-1)
        cts = cts * shares[:, None]
        found["w_out"][g] = matmul(rows, first, bias, activation)[0].T @ cts
        if b_out is not None:
            found["b_out"][g] = cts.sum(0)
        z = [value for value, _ in preactivations(rows, first, bias)]
        for i, (dz, _) in enumerate(
            matmul_dact(cts, second, jg.Gated(*z) if z[1:] else z[0], activation)[0]
        ):
            np.add.at(found["x"], chosen[:-1], dz @ parts(first)[i].T)
            jax.tree.leaves(found["w_in"])[i][g] = rows.T @ dz
            if b_in is not None:
                jax.tree.leaves(found["b_in"])[i][g] = dz.sum(0)
    return {name: x for name, x in found.items() if x is not None}


@np.errstate(all="ignore")
def assert_accurate(actual, expected, dtype=None, threshold=16):
    """The reference BLAS's ratio test, with allowances for the one rounding and for underflow."""
    value, gauge = (np.asarray(x) for x in expected)
    actual = np.asarray(actual)
    assert actual.shape == value.shape, (actual.shape, value.shape)
    assert dtype is None or actual.dtype == jnp.dtype(dtype), (actual.dtype, dtype)
    eps, roundoff, tiny = LIMITS[actual.dtype.name]
    rounded, actual = wide(value.astype(actual.dtype)), wide(actual)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    excess = np.maximum(0, abs(actual - value) - roundoff * abs(value) - tiny)
    ratio = np.where(excess == 0, 0, excess / (eps * gauge))[finite]
    assert np.all(ratio < threshold), f"ratio {np.max(ratio)} for shape {actual.shape}"


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (actual, expected)))


def derivative(fn, args, directions, step=1e-4):
    """A fourth-order central difference of fn along the directions."""

    def at(t):
        return fn(*jax.tree.map(lambda x, d: wide(x) + t * step * wide(d), args, directions))

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def jacobian(fn, args):
    """A pytree like `args`. Each leaf has the result's axes, then its argument's."""
    leaves, tree = jax.tree.flatten(args)
    shape = np.shape(fn(*args))
    found = []
    for i, leaf in enumerate(leaves):
        columns = np.zeros((*shape, *leaf.shape))
        for index in np.ndindex(leaf.shape):
            directions = [np.zeros(x.shape) for x in leaves]
            directions[i][index] = 1
            columns[..., *index] = derivative(fn, args, tree.unflatten(directions))
        found.append(columns)
    return tree.unflatten(found)


def assert_close(actual, expected, tolerance=2e-5):
    """For chains of several rounded steps: each leaf within `tolerance` of its largest value."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(got) == np.shape(want), (np.shape(got), np.shape(want))
        scale = max(np.max(abs(want), initial=0), 0.1)
        np.testing.assert_allclose(wide(got), want, rtol=0, atol=tolerance * scale)
