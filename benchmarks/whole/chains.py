"""One row through a chain of square layers of packed int8, all in one jitted call.

Every chain has the same bytes, too many for a cache. So what the narrow layers lose to the wide
ones is the cost of a call. The layers are scanned, since JAX takes milliseconds just to pass the
800 arrays of separate ones.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array
from benchmarks.whole.contest import Contest, Options, median_seconds

WIDTHS = {f"{width}^2": width for width in (576, 1152, 4096)}
BYTES = 133e6
TARGET = 0.85  # Of the rate of the widest layers.


def depth(width: int) -> int:
    return round(BYTES / width**2)


@dataclasses.dataclass
class _Chain:
    run: Callable[[], Array]
    expected: Array

    def results(self) -> Array:
        return np.stack([self.run().ravel(), self.expected])

    def turn(self) -> dict[str, float]:
        return {"row": median_seconds(self.run)}


def _start(width: int) -> _Chain:
    import jax
    import jax.numpy as jnp

    import jax_gemm as jg

    # Hartley's transform is orthogonal, so the row keeps its size through hundreds of layers.
    steps, random = np.arange(width, dtype=np.int32), np.random.default_rng(0)
    wave = np.round(127 * np.cos(2 * np.pi * steps / width - np.pi / 4)).astype(np.int8)
    values = wave[np.outer(steps, random.permutation(steps)) % width]
    scales = np.full((1, width), 1 / np.linalg.norm(wave), np.float32)
    x = random.standard_normal((1, width), np.float32)
    expected, floats = x[0], values * scales
    for _ in range(depth(width)):
        expected = expected @ floats

    layer = jg.pack(jg.QArray(jnp.asarray(values), jnp.asarray(scales)), activations="int8")
    stack = jax.tree.map(lambda array: jnp.repeat(array[None], depth(width), 0), layer)

    @jax.jit
    @jg.accelerate
    def run(x: jax.Array, stack: jg.Packed) -> jax.Array:
        return jax.lax.scan(lambda x, weights: (jg.matmul(x, weights), None), x, stack)[0]

    return _Chain(lambda: np.asarray(run(x, stack)), expected)


def _relative_error(results: Array) -> float:
    """Each layer rounds the row to int8, which adds up to about 0.15 in the longest chain."""
    found, expected = results
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not error < 0.3:
        raise ValueError(f"its relative error is {error:.2g}")
    return error


class ChainCase:
    name = "int8 chains"

    def contest(self, options: Options) -> Contest:
        starters = {name: functools.partial(_start, width) for name, width in WIDTHS.items()}
        return Contest(starters, _relative_error, rounds=15)
