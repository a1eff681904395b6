"""A Flax Linen layer on our kernels."""

from jax_gemm._src.flax import common  # isort: skip

from typing import cast

import jax
from flax import linen

from jax_gemm._src.core.activation import Activation
from jax_gemm._src.core.config import Config
from jax_gemm._src.ops.dense import matmul

__all__ = ["Dense"]


class Dense(linen.Dense):
    """`flax.linen.Dense`, with the bias and any `activation` fused into its product.

    It has the same fields, parameters and initial values, so checkpoints load either way.

    Attributes:
      activation, config: as in `jax_gemm.matmul`.

    >>> from jax_gemm import linen
    >>> layer, x = linen.Dense(4, activation="relu"), jnp.ones((2, 3))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (2, 4)
    """

    activation: Activation = None
    config: Config | None = None

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if common.has_own_product(self):
            return common.activate(self.activation, super().__call__(inputs), "Dense")
        shape = (jax.numpy.shape(inputs)[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = (
            self.param("bias", self.bias_init, shape[1:], self.param_dtype)
            if self.use_bias
            else None
        )
        if self.promote_dtype is linen.dtypes.promote_dtype:
            x, w, b = common.promote(self.dtype, inputs, kernel, bias)
        else:
            promoted = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
            x, w, b = cast(tuple[jax.Array, jax.Array, jax.Array | None], promoted)
        return matmul(
            x, w, b, activation=self.activation, precision=self.precision, config=self.config
        )
