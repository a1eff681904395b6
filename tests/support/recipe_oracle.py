"""The training recipes of docs/training.md, in NumPy and none of our code."""

import jax
import numpy as np

from tests.support import oracle
from tests.support.oracle import wide

RECIPES = ("fp8", "fp8_block", "mxfp8", "int8")
BLOCKS = {"fp8_block": 128, "mxfp8": 32}
TINY = np.float32(2.0**-126)


def _magnitudes(exponent_bits, mantissa_bits, most):
    """All that a small float can hold, in the order of their bits."""
    bits = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = bits >> mantissa_bits, (bits % 2**mantissa_bits) / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    values = ((exponent > 0) + mantissa) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return values[values <= most]


E4M3, E5M2, INT8 = _magnitudes(4, 3, 448), _magnitudes(5, 2, 57344), np.arange(128.0)


def grid_of(recipe, part):
    return INT8 if recipe == "int8" else E5M2 if (recipe, part) == ("fp8", "dy") else E4M3


def nearest(x, grid):
    """Ties go to the even position, and what is too large to the last."""
    above = np.clip(np.searchsorted(grid, abs(x)), 1, len(grid) - 1)
    lean = 2 * abs(x) - grid[above] - grid[above - 1]
    return np.sign(x) * grid[above - ((lean < 0) | ((lean == 0) & (above % 2 == 1)))]


@np.errstate(all="ignore")
def _with_one_scale(x, grid, is_power_of_two, greatest=None):
    greatest = np.float32(np.max(abs(x), initial=0) if greatest is None else greatest)
    if not np.isfinite(greatest):
        return np.full(x.shape, np.nan)
    scale = max(greatest / np.float32(grid[-1]), TINY) if greatest >= TINY else np.float32(1)
    if is_power_of_two:
        scale = np.float32(2.0 ** np.ceil(np.log2(np.float64(scale))))
    return nearest(wide(x / scale), grid) * np.float64(scale)


def rounded(x, recipe, part, greatest=None):
    """What `[lines, steps]` stands for once it is quantised, in float64.

    Under "fp8", `greatest` may give the greatest magnitude of a tensor that x is part of.
    """
    x, grid = np.asarray(x).astype(np.float32), grid_of(recipe, part)
    if recipe == "fp8":
        return _with_one_scale(x, grid, False, greatest)
    steps = BLOCKS.get(recipe, max(x.shape[1], 1))
    lines = 128 if (recipe, part) == ("fp8_block", "w") else 1
    result = np.zeros(x.shape)
    for i in range(0, x.shape[0], lines):
        for k in range(0, x.shape[1], steps):
            at = np.s_[i : i + lines, k : k + steps]
            result[at] = _with_one_scale(x[at], grid, recipe in BLOCKS)
    return result


def matmul(x, w, recipe, bias=None, activation=None, residual=None):
    """A (value, gauge) pair. x may have leading axes, and w may be gated."""
    rows = rounded(np.reshape(x, (-1, x.shape[-1])), recipe, "x").reshape(x.shape)
    weights = [rounded(part.T, recipe, "w").T for part in oracle.parts(w)]
    weights = type(w)(*weights) if weights[1:] else weights[0]
    return oracle.matmul(rows, weights, bias, activation, residual)


def gradients(x, w, dy, recipe, of_x=None, of_dy=None):
    """(value, gauge) pairs of dx and dw. The last two are as `greatest` for `rounded`."""
    rows, cts = np.reshape(x, (-1, x.shape[-1])), np.reshape(dy, (-1, dy.shape[-1]))
    dx = oracle.matmul(rounded(cts, recipe, "dy", of_dy), rounded(w, recipe, "w").T)
    dw = oracle.matmul(rounded(rows.T, recipe, "x", of_x), rounded(cts.T, recipe, "dy", of_dy).T)
    return tuple(part.reshape(x.shape) for part in dx), dw


def ragged(x, w, sizes, dy, recipe, offset=0):
    """(value, gauge) pairs of y, dx and dw."""
    groups = oracle.group_rows(sizes, len(x))[offset : offset + len(w)]
    used = slice(groups[0].start, groups[-1].stop)
    of_x, of_dy = (np.max(abs(wide(part[used])), initial=0) for part in (x, dy))
    y, dx, dw = (np.zeros((2, *part.shape)) for part in (dy, x, w))
    for g, rows in enumerate(groups):
        if rows.stop > rows.start:
            factors = rounded(x[rows], recipe, "x", of_x), rounded(w[g].T, recipe, "w").T
            y[:, rows] = oracle.matmul(*factors)
            dx[:, rows], dw[:, g] = gradients(x[rows], w[g], dy[rows], recipe, of_x, of_dy)
    return y, dx, dw


def mlp(x, w_in, b_in, w_out, dy, recipe, activation, sizes=None):
    """y and the gradients of x, w_in, b_in and w_out. With `sizes`, the layers are grouped.

    The first layer's weights, bias and gradients are lists, with two entries if it is gated.
    """

    def layer(x, w, dy):
        if sizes is not None:
            return [part[0] for part in ragged(x, w, sizes, dy, recipe)]
        return [matmul(x, w, recipe)[0], *(part[0] for part in gradients(x, w, dy, recipe))]

    def of_rows(bias):
        return wide(bias) if sizes is None else np.repeat(wide(bias), sizes, 0)

    def summed(dz):
        slices = oracle.group_rows(sizes, len(x)) if sizes is not None else None
        return dz.sum(0) if slices is None else np.stack([dz[rows].sum(0) for rows in slices])

    unused = np.zeros((len(x), w_in[0].shape[-1]))
    gate, *up = (layer(x, w, unused)[0] + of_rows(b) for w, b in zip(w_in, b_in, strict=True))
    value, slope = oracle.value_and_slope(activation, gate)
    y, dh, dw_out = layer(value * up[0] if up else value, w_out, dy)
    dz = [dh * slope * up[0], dh * value] if up else [dh * slope]
    _, dx, dw_in = zip(*(layer(x, w, d) for w, d in zip(w_in, dz, strict=True)), strict=True)
    return y, sum(dx), list(dw_in), list(map(summed, dz)), dw_out


def assert_rounded_alike(actual, expected):
    """For chains of quantised products, in which a last bit can tip an element to its neighbour.

    Any other quantisation, or none, differs by 0.5% of the norm or more.
    """
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(got) == np.shape(want), (np.shape(got), np.shape(want))
        error = np.linalg.norm(wide(got) - want) / np.linalg.norm(want)
        assert error < 2e-3, f"{error} for shape {np.shape(got)}"
