"""One program of the zoo, and the ways in which it is run."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg

# Any nest of lists, tuples and dicts.
PyTree: TypeAlias = Any
Function = Callable[..., PyTree]
# A layer's weights and its bias.
Layer = tuple[jax.Array, jax.Array]

# The last two differ in which of `accelerate` and the gradient is outermost.
MODES = ("forward", "grad outside", "grad inside")


@dataclasses.dataclass(frozen=True)
class Normal:
    """Stands for an array of random numbers."""

    shape: tuple[int, ...]
    dtype: str
    scale: float


def data(*shape: int, dtype: str = "float32") -> Normal:
    return Normal(shape, dtype, 1)


def weight(*shape: int, dtype: str = "float32") -> Normal:
    return Normal(shape, dtype, shape[-2] ** -0.5 if len(shape) > 1 else 0.1)


def dense(*sizes: int, dtype: str = "float32") -> list[tuple[Normal, Normal]]:
    """The weights and biases of consecutive layers."""
    pairs = itertools.pairwise(sizes)
    return [(weight(k, n, dtype=dtype), weight(n, dtype=dtype)) for k, n in pairs]


def gradient(fn: Function) -> Function:
    """That of the mean square of `fn`, with respect to its first argument."""
    return jax.grad(lambda *args: jnp.square(fn(*args).astype(jnp.float32)).mean())


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    fn: Function
    args: tuple[PyTree, ...]  # Their leaves are `Normal`.
    differentiate: Callable[[Function], Function] = gradient

    def types(self) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.args)

    def arrays(self) -> PyTree:
        normal = np.random.default_rng(0).standard_normal
        return jax.tree.map(
            lambda x: jnp.asarray(normal(x.shape, np.float32) * x.scale, x.dtype), self.args
        )

    def stock(self, mode: str) -> Function:
        return self.fn if mode == "forward" else self.differentiate(self.fn)

    def accelerated(self, mode: str) -> Function:
        if mode == "grad outside":
            return self.differentiate(jg.accelerate(self.fn))
        return jg.accelerate(self.stock(mode))
