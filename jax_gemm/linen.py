"""A Flax Linen layer on our kernels."""

from jax_gemm._src.flax import common  # isort: skip

import dataclasses
from typing import Any, cast

import jax
from flax import linen

from jax_gemm._src.core.activation import Activation
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.ops.contraction import is_stored
from jax_gemm._src.ops.dense import matmul

__all__ = ["Dense"]


def _kernel(layer: linen.Dense, shape: tuple[int, int]) -> Any:
    """Reads or makes the parameter. Flax would compare a stored one's leaves with `shape`."""
    kernel: Any = layer.get_variable("params", "kernel")
    if isinstance(kernel, linen.Partitioned):
        # Its names are for the axes of the weights, which a stored kernel's leaves do not have.
        kernel = kernel.unbox(apply_constraint=False)
    if not is_stored(kernel):
        return layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    is_transposed = isinstance(kernel, Packed) and kernel.format.transposed
    if kernel.shape != (shape[::-1] if is_transposed else shape):
        raise ValueError(
            f"Dense: {describe('kernel', kernel)} in /{'/'.join(layer.path)} must have {shape[0]} "
            f"inputs and {shape[1]} features. Quantise or pack a kernel of shape {list(shape)}."
        )
    return kernel


class Dense(linen.Dense):
    """`flax.linen.Dense`, with the bias and any `activation` fused into its product.

    It has the same fields, parameters and initial values, so checkpoints load either way. The
    `kernel` among the variables may be a `QArray` or a `Packed`.

    Args:
      activation, config, recipe: as in `jax_gemm.matmul`.

    >>> from jax_gemm import linen
    >>> layer, x = linen.Dense(4, activation="relu"), jnp.ones((2, 3))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (2, 4)
    """

    activation: Activation = None
    config: Config | None = None
    # Flax's `parent` and `name` keep the positions that they have in release 0.1.0.
    recipe: RecipeName | None = dataclasses.field(default=None, kw_only=True)

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if common.has_own_product(self):
            return common.activate(self.activation, super().__call__(inputs), "Dense")
        shape = (jax.numpy.shape(inputs)[-1], self.features)
        kernel = _kernel(self, shape)
        bias = (
            self.param("bias", self.bias_init, shape[1:], self.param_dtype)
            if self.use_bias
            else None
        )
        floats = common.stand_in(kernel, self.param_dtype)
        if self.promote_dtype is linen.dtypes.promote_dtype:
            x, w, b = common.promote(self.dtype, inputs, floats, bias)
        else:
            promoted = self.promote_dtype(inputs, floats, bias, dtype=self.dtype)
            x, w, b = cast(tuple[jax.Array, jax.Array, jax.Array | None], promoted)
        w = kernel if is_stored(kernel) else w
        return matmul(
            x,
            w,
            b,
            activation=self.activation,
            precision=self.precision,
            config=self.config,
            recipe=self.recipe,
        )
